"""`domino-triton verify`."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..models.configs import is_preset
from ..models.hub import WEIGHTS, fetch
from ..models.loading import from_config, from_pretrained
from ..models.multimodal import text_tensors
from ..models.presets import PRESETS
from ..sharding.ranks import ranks_of
from ..sharding.start import init
from ..sharding.whole import full_gradients, full_state_dict
from ..tuning.suites import describe_kernels
from .trial import Trial

FP32_LIMIT = 1e-3  # Rounding alone gives up to 6e-5 in distilgpt2, and may give more in a larger model.
Result = tuple[float, dict[str, Tensor]]


def errors(got: Result, want: Result) -> dict[str, float]:
    """Relative. A gradient that should be zero is measured against a small share of the whole norm."""
    floor = 1e-4 * sum(gradient.square().sum().item() for gradient in want[1].values()) ** 0.5
    found = {"loss": abs(got[0] - want[0]) / abs(want[0])}
    for name, gradient in want[1].items():
        error = (got[1][name].float() - gradient).norm() / gradient.norm().clamp(min=floor)
        found[name] = error.nan_to_num(torch.inf).item()
    return found


def _backward(model: Any, batch: dict[str, Tensor], scale: float) -> float:
    (loss := model.eval()(**batch).loss).mul(scale).backward()
    return loss.item()


def _reference(
    trial: Trial, weights: dict[str, Tensor] | None, batch: dict[str, Tensor], dtype: torch.dtype, scale: float
) -> Result:
    """transformers reads the checkpoint and its config for itself, so a fault in our reading of either shows too."""
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # Its other attention leaves out a soft cap, and its other experts need aligned sizes.
    options = {"dtype": dtype, "experts_implementation": "eager"}
    options |= {"attn_implementation": "eager"} if getattr(trial.config, "attn_logit_softcapping", None) else {}
    if weights is None:
        config = AutoConfig.from_pretrained(folder := fetch(trial.model, list(WEIGHTS)))
        config.get_text_config().update(trial.overrides)
        model = AutoModelForCausalLM.from_pretrained(folder, config=config, use_safetensors=True, **options)
    else:
        (config := AutoConfig.for_model(**copy.deepcopy(PRESETS[trial.model]))).update(trial.overrides)
        (model := AutoModelForCausalLM.from_config(config, **options)).load_state_dict(weights)
    loss = _backward(model.to(batch["input_ids"].device), batch, scale)
    return loss, {name: p.grad.float().cpu() for name, p in text_tensors(dict(model.named_parameters())).items()}


def compare(trial: Trial, dtype_name: str, recompute: str, device: str, share_gpu: bool) -> int:
    ranks = ranks_of(init(trial.tp, device=device, share_gpu=share_gpu))
    dtype, preset = getattr(torch, dtype_name), is_preset(trial.model)
    options: dict[str, Any] = {"dtype": dtype, "overlap": trial.overlap, "recompute": recompute, **trial.overrides}
    model = (from_config if preset else from_pretrained)(trial.model, ranks, **options)
    ids, scale = trial.tokens(ranks.device), 256.0 if dtype == torch.float16 else 1.0
    mask = torch.ones_like(ids)
    mask[-1, max(ids.shape[1] * 2 // 3, 2) :] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    ours = _backward(model, batch, scale), full_gradients(model)
    weights = full_state_dict(model) if preset else None
    if dist.get_rank():
        return 0

    assert model.program is not None
    plan = model.program.setup.overlap
    print(f"{trial.config.num_hidden_layers} layers, {dtype_name} on {device}, tp={trial.tp}")
    print(f"plan: {plan}; kernels: {describe_kernels(plan, ranks)}")
    del model
    want, limit = _reference(trial, weights, batch, torch.float32, scale), FP32_LIMIT
    if dtype != torch.float32:
        theirs = max(errors(_reference(trial, weights, batch, dtype, scale), want).values())
        print(f"transformers' own worst error in {dtype_name} is {theirs:.1e}; ours may be three times that")
        limit = max(3 * theirs, limit)
    found = errors(ours, want)
    print(f"loss {ours[0]:.6f}, and {want[0]:.6f} in transformers\nworst relative errors of {len(want[1])} gradients:")
    for name in sorted(want[1], key=found.__getitem__, reverse=True)[:5]:
        print(f"  {found[name]:.1e}  {name}")
    passed = all(error <= limit < float("inf") for error in found.values())
    print(f"{'passed' if passed else 'FAILED'}: the limit is {limit:.1e}")
    return 0 if passed else 1
