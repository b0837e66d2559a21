"""A whole step of Qwen3.5 on one GPU, beside transformers with fla and Liger."""

from collections import Counter
from contextlib import nullcontext
from types import MethodType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.harness import ROUNDS, Bench, Call, failure, summary
from bench.layers import profile
from bench.training import Ours, peer_step, tokens_for, transformers_step
from bench.workloads import Shape

IGNORED = -100
CONVOLUTION = "transformers.models.qwen3_5.modeling_qwen3_5.causal_conv1d_forward"


class PeerForm(NamedTuple):
    """What a form adds to transformers with fla's delta rule and Liger's patch."""

    # Liger's cross entropy on all logits at once, which are kept as ours are. By default it makes
    # them a few rows at a time, which saves memory and costs time.
    keeps_logits: bool = False
    fla_norm: bool = False  # transformers' gated norm is torch's ops.
    fla_convolution: bool = False  # transformers' is causal-conv1d's if installed, or else torch's.
    compiled: bool = False


FORMS = {
    "transformers + fla + Liger": PeerForm(),
    "logits kept, fla's norm": PeerForm(keeps_logits=True, fla_norm=True),
    "logits kept, fla's norm and convolution": PeerForm(
        keeps_logits=True,
        fla_norm=True,
        fla_convolution=True,
    ),
    "logits kept, compiled": PeerForm(keeps_logits=True, compiled=True),
}


def _liger_cross_entropy(logits: Tensor, labels: Tensor, **unused: Any) -> Tensor:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    following = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    return LigerCrossEntropyLoss(ignore_index=IGNORED)(logits.flatten(0, 1), following.flatten())


def _fla_convolution(conv: Any, x: Tensor, *cache: Any, activation: str, **unused: Any) -> Tensor:
    """Stands for `CONVOLUTION`, whose x is [batch, channels, tokens]."""
    from fla.modules.causal_conv1d import causal_conv1d

    y, _ = causal_conv1d(x.transpose(1, 2), conv.weight.squeeze(1), activation=activation)
    return y.transpose(1, 2)


def _fla_gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, norm.weight, None, eps=norm.variance_epsilon)


def functions_behind(loss: Tensor) -> Counter[str]:
    """Counts the custom autograd functions that made the loss, by their modules' names."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    functions = [node._forward_cls for node in seen if hasattr(node, "_forward_cls")]
    return Counter(function.__module__ for function in functions)


def check_kernels(loss: Tensor, config: Any, form: PeerForm) -> None:
    """Fails unless the loss came through fla and Liger: transformers falls back to torch's ops."""
    linear = config.layer_types.count("linear_attention")
    layers = config.num_hidden_layers
    loss_module = "cross_entropy" if form.keeps_logits else "fused_linear_cross_entropy"
    least = {
        ("fla.ops.gated_delta_rule", "flash_qla"): linear,
        ("liger_kernel.ops.rms_norm",): 2 * layers,
        ("liger_kernel.ops.swiglu",): layers,
        (f"liger_kernel.ops.{loss_module}",): 1,
    }
    if form.fla_norm:
        least[("fla.modules.norm",)] = linear
    if form.fla_convolution:
        least[("fla.modules.causal_conv1d",)] = linear
    found = functions_behind(loss)
    for prefixes, wanted in least.items():
        count = sum(calls for module, calls in found.items() if module.startswith(prefixes))
        if count < wanted:
            raise RuntimeError(
                f"transformers called {prefixes[0]} {count} times, not {wanted}, so it would be "
                f"timed on slower kernels; it called {dict(found)}"
            )


def _peer(bench: Bench, shape: Shape, form: PeerForm) -> Call:
    """Returns the step of a new transformers model, whose weights are fp32 as our masters are."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5
    from transformers import AutoModelForCausalLM
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

    apply_liger_kernel_to_qwen3_5()
    with bench.device:
        model = AutoModelForCausalLM.from_config(shape.config, attn_implementation="sdpa").train()
    ids = tokens_for(bench, shape, 1)
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids}
    if form.keeps_logits:
        batch["skip_logits"] = False
        model.loss_function = _liger_cross_entropy
    if form.fla_norm:
        for module in model.modules():
            if isinstance(module, Qwen3_5RMSNormGated):
                module.forward = MethodType(_fla_gated_norm, module)
    with torch.autocast(bench.device.type, torch.bfloat16):
        check_kernels(model(**batch, use_cache=False).loss, model.config, form)
    return peer_step(bench, model, batch, form.compiled)


def _times(bench: Bench, step: Call) -> list[float]:
    return [bench.sustained_ms(step, window_ms=500) for _ in range(ROUNDS)]


def _peer_times(bench: Bench, shape: Shape, form: PeerForm) -> list[float]:
    if not bench.gpu:
        return _times(bench, transformers_step(bench, shape, compiled=False))
    with patch(CONVOLUTION, _fla_convolution) if form.fla_convolution else nullcontext():
        return _times(bench, _peer(bench, shape, form))


def _our_times(bench: Bench, shape: Shape) -> tuple[list[float], dict[str, Any]]:
    """Times a new model of ours, and profiles it."""
    ours = Ours(bench, shape, bench.alone)
    step = bench.captured(ours, shared=False)
    times = _times(bench, step)
    details = {"skipped_steps": int(ours.optimizer.notice.count)}
    if bench.gpu:
        details["profile"] = profile(step)
    step.release()
    return times, details


def hybrid_step(bench: Bench, shape: Shape) -> tuple[dict[str, Any], float | None]:
    """Returns the details, and on a GPU our speed over that of the peer's fastest form.

    No two arms fit 80 GB together. So ours is timed before the peers and again after them, which
    shows any drift in its spread. The compiled form may fail, and the results then say why.
    """
    forms = FORMS if bench.gpu else {"transformers alone": PeerForm()}
    before, _ = _our_times(bench, shape)
    arms: dict[str, dict[str, Any]] = {}
    for name, form in forms.items():
        bench.forget_arms()
        try:
            arms[name] = summary(_peer_times(bench, shape, form))
        except Exception as error:
            if not form.compiled:
                raise
            arms[name] = failure(error)
        print(name, arms[name], flush=True)
    torch.compiler.reset()  # Its caches may hold the compiled model.
    bench.forget_arms()
    after, details = _our_times(bench, shape)

    fastest = min(arm["ms"] for arm in arms.values() if "ms" in arm)
    arms["ours"] = summary(before + after)
    details |= {"link": "none needed", "arms": arms}
    return details, fastest / arms["ours"]["ms"] if bench.gpu else None
