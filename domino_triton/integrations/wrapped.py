"""The model as a trainer calls it, in the place where DDP's wrapper would be."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..models.model import Model
from .current import Current

# Collators add these beside position_ids, which say the same.
PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def _mask_of_packed(ids: Tensor, positions: Tensor, labels: Tensor, pad_token_id: int) -> Tensor:
    """Packed rows come with no mask. Their padding is a last document that has only pad tokens, and no labels."""
    blank = (ids == pad_token_id) & (labels == -100)
    trailing = blank.flip(1).cumprod(1).flip(1).bool()
    return (trailing & (positions == 0)).cumsum(1) == 0


class Wrapped:
    """A call runs under autocast to `dtype`, and its loss is this replica's own. Other attributes are the model's.

    With `summed`, a trainer that gives `num_items_in_batch` takes the loss for this replica's part of a sum.
    """

    def __init__(
        self,
        module: Model,
        dtype: torch.dtype | None,
        summed: bool = False,
        current: Current | None = None,
    ) -> None:
        self.module = module
        self.autocast_dtype = dtype
        self.summed = summed
        self.current = current or Current()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "module"), name)

    def _mask(self, inputs: dict[str, Any]) -> Tensor | None:
        """Which tokens the experts' balancing loss counts."""
        ids = inputs["input_ids"]
        share = self.current.share
        if share is not None and share.filler:
            return torch.zeros_like(ids)
        mask = inputs.get("attention_mask")
        pad_token_id = self.module.config.pad_token_id
        if mask is None and inputs.get("position_ids") is not None and pad_token_id is not None:
            return _mask_of_packed(ids, inputs["position_ids"], inputs["labels"], pad_token_id)
        return mask

    def __call__(
        self,
        *positional: Any,
        num_items_in_batch: Any = None,
        fused_lm_head: bool = False,
        **inputs: Any,
    ) -> Any:
        """`fused_lm_head` is how TRL asks for results a token, with its names and without the first place."""
        if inputs.get("position_ids") is not None:
            inputs = {name: value for name, value in inputs.items() if name not in PACKING}
        if self.module.decoder.has_experts and not positional and inputs.get("labels") is not None:
            inputs["attention_mask"] = self._mask(inputs)
        with torch.autocast(
            self.module.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None
        ):
            out = self.module(*positional, **inputs, _details=fused_lm_head)
        if out.logits is not None and self.autocast_dtype is not None:
            out.logits = out.logits.float()
        if out.loss is not None:
            count = (
                out._predicted().sum()
                if num_items_in_batch is None
                else torch.as_tensor(num_items_in_batch)
            )
            out.loss = -out.token_logprobs.sum() / count.clamp(min=1)
            if "aux_loss" in out:
                parts = 1
                if (
                    num_items_in_batch is not None
                ):  # The trainer adds such losses up, and this is a mean already.
                    parts = self.current.micro_batches * (
                        self.module.ranks.dp.size if self.summed else 1
                    )
                out.loss = out.loss + self.module.config.router_aux_loss_coef / parts * out.aux_loss
        if not fused_lm_head:
            return out
        likeliest, mean, squares = (each[:, 1:] for each in out._details())
        return SimpleNamespace(
            loss=out.loss,
            aux_loss=out.aux_loss,
            log_probs=out.token_logprobs[:, 1:],
            entropy=out.token_entropy[:, 1:],
            label_mask=out._predicted()[:, 1:],
            is_top1=likeliest == 1,
            mean_logits=mean,
            log_sum_sq_probs=squares,
        )

    forward = __call__


def autocast_dtype(args: Any) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)
