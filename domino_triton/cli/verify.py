"""`domino-triton verify`."""

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..cluster.start import init
from ..models.configs import is_preset
from ..models.hub import WEIGHTS, fetch
from ..models.loading import from_config, from_pretrained, plain_weights
from ..models.multimodal import text_tensors
from ..models.presets import PRESETS
from ..run.job import types_in_words
from ..sharding.full_tensors import full_gradients, full_state_dict
from ..sharding.ranks import Ranks, ranks_of
from ..tuning.suites import describe_kernels
from .rounding import round_to_fp8
from .trial import Trial

FP32_LIMIT = (
    1e-3  # Rounding alone gives up to 6e-5 in distilgpt2, and may give more in a larger model.
)
LOSS_LIMIT = 5e-2  # In fp8 the gradients' limit can be ten times that, and would let any loss pass.


class Result(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]
    router_logits: Tensor | None  # [layers, real tokens, experts]


class SameExperts(TorchFunctionMode):
    """Makes transformers choose the experts that our logits choose, a layer after another, and again for its loss.

    Rounding can send a token at a near tie to another expert, which moves a gradient by far more than rounding does.
    """

    def __init__(self, router_logits: Sequence[Tensor]) -> None:
        self.logits = itertools.cycle(router_logits)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        chosen = next(self.logits).topk(result.indices.shape[-1]).indices
        return args[0].gather(-1, chosen), chosen


def errors(got: Result, want: Result) -> dict[str, float]:
    """Relative. A gradient that should be zero is measured against a small share of the whole norm."""
    floor = (
        1e-4 * sum(gradient.square().sum().item() for gradient in want.gradients.values()) ** 0.5
    )
    pairs = {
        name: (got.gradients[name], gradient, floor) for name, gradient in want.gradients.items()
    }
    if got.router_logits is not None and want.router_logits is not None:
        pairs["router logits"] = got.router_logits, want.router_logits, 1e-30
    found = {"loss": abs(got.loss - want.loss) / abs(want.loss)}
    for name, (ours, theirs, least) in pairs.items():
        found[name] = (
            ((ours.float() - theirs).norm() / theirs.norm().clamp(min=least))
            .nan_to_num(torch.inf)
            .item()
        )
    return found


def _backward(
    out: Any, batch: dict[str, Any], scale: float, gradients: Callable[[], dict[str, Tensor]]
) -> Result:
    out.loss.mul(scale).backward()
    logits, real = out.get("router_logits"), batch["attention_mask"].flatten().bool()
    return Result(
        out.loss.item(),
        gradients(),
        torch.stack(logits).detach()[:, real].float() if logits else None,
    )


def _reference(
    trial: Trial,
    weights: dict[str, Tensor] | None,
    batch: dict[str, Any],
    routing: SameExperts,
    dtype: torch.dtype,
    scale: float,
    fp8: bool = False,
) -> Result:
    """transformers reads the checkpoint and its config for itself, so a fault in our reading of either shows too."""
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # Its other attention leaves out a soft cap, and its other experts need aligned sizes.
    options = {"dtype": dtype, "experts_implementation": "eager"}
    options |= (
        {"attn_implementation": "eager"}
        if getattr(trial.config, "attn_logit_softcapping", None)
        else {}
    )
    if weights is None:
        config = AutoConfig.from_pretrained(folder := fetch(trial.model, list(WEIGHTS)))
        config.get_text_config().update(trial.overrides)
        model = AutoModelForCausalLM.from_pretrained(
            folder, config=config, use_safetensors=True, **options
        )
    else:
        (config := AutoConfig.for_model(**copy.deepcopy(PRESETS[trial.model]))).update(
            trial.overrides
        )
        (model := AutoModelForCausalLM.from_config(config, **options)).load_state_dict(weights)
    parameters = text_tensors(dict(model.to(batch["input_ids"].device).eval().named_parameters()))
    with routing:
        out = (round_to_fp8(model) if fp8 else model)(**batch)
    return _backward(
        out, batch, scale, lambda: {name: p.grad.float().cpu() for name, p in parameters.items()}
    )


def agrees(
    trial: Trial,
    ranks: Ranks,
    dtype_name: str,
    recompute: str,
    say: Callable[[str], None],
    listed: int,
) -> bool:
    """Collective. Only the first rank compares; it names the `listed` worst gradients."""
    dtype, preset = getattr(torch, dtype_name), is_preset(trial.model)
    if not preset:
        plain_weights(
            trial.model, trial.config
        )  # It refuses a folder that holds more than the config describes.
    options: dict[str, Any] = {
        "dtype": dtype,
        "overlap": trial.overlap,
        "recompute": recompute,
        **trial.overrides,
    }
    model = (from_config if preset else from_pretrained)(
        trial.model, ranks, precision=trial.precision, **options
    )
    ids, scale = trial.tokens(ranks.device), 256.0 if dtype == torch.float16 else 1.0
    mask = torch.ones_like(ids)
    mask[-1, max(ids.shape[1] * 2 // 3, 2) :] = 0
    batch: dict[str, Any] = {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.masked_fill(mask == 0, -100),
    }
    batch |= {"output_router_logits": True} if model.decoder.has_experts else {}
    ours = _backward(out := model.eval()(**batch), batch, scale, partial(full_gradients, model))
    routing = SameExperts([logits.detach() for logits in out.router_logits or ()])
    weights = full_state_dict(model) if preset else None
    if dist.get_rank():
        return True

    assert model.program is not None
    plan = model.program.setup.overlap
    types = types_in_words(dtype_name, trial.precision)
    say(f"{trial.config.num_hidden_layers} layer(s), {types} on {ranks.device.type}, tp={trial.tp}")
    say(f"plan: {plan}; kernels: {describe_kernels(plan, ranks)}")
    del model, out
    want, limit = _reference(trial, weights, batch, routing, torch.float32, scale), FP32_LIMIT
    if trial.precision == "fp8":
        theirs = max(
            errors(
                _reference(trial, weights, batch, routing, dtype, scale, fp8=True), want
            ).values()
        )
        say(
            f"transformers' worst error with its layers rounded to fp8 is {theirs:.1e}; ours may be 1.5 times that"
        )
        limit = 1.5 * theirs
    elif (narrow := "bfloat16" if trial.precision else dtype_name) != "float32":
        theirs = max(
            errors(
                _reference(trial, weights, batch, routing, getattr(torch, narrow), scale), want
            ).values()
        )
        say(
            f"transformers' own worst error in {narrow} is {theirs:.1e}; ours may be three times that"
        )
        limit = max(3 * theirs, limit)
    found = errors(ours, want)
    say(f"loss {ours.loss:.6f}, and {want.loss:.6f} in transformers")
    if "router logits" in found:
        say(
            f"relative error of the router logits {found['router logits']:.1e}; both sides take our experts"
        )
    say(f"worst relative errors of {len(want.gradients)} gradients:")
    for name in sorted(want.gradients, key=found.__getitem__, reverse=True)[:listed]:
        say(f"  {found[name]:.1e}  {name}")
    passed = (
        all(error <= limit < float("inf") for error in found.values())
        and found["loss"] <= LOSS_LIMIT
    )
    of_loss = f", and {LOSS_LIMIT:.0e} for the loss" * (limit > LOSS_LIMIT)
    say(f"{'passed' if passed else 'FAILED'}: the limit is {limit:.1e}{of_loss}")
    return passed


def compare(trial: Trial, dtype_name: str, recompute: str, device: str, share_gpu: bool) -> int:
    ranks = ranks_of(init(trial.tp, device=device, share_gpu=share_gpu))
    return 0 if agrees(trial, ranks, dtype_name, recompute, print, listed=5) else 1
