"""Puts the completions of a prompt into one micro-batch, where the model computes it once.

TRL shuffles a generation batch, and then sorts each optimizer step's rows by length to spare
padding, which costs us nothing. We keep each step's rows, and sort them by prompt.
"""

from typing import Any

import torch
from torch import Tensor


def _depends_on_micro_batches(trainer: Any) -> bool:
    """Whether a step's loss changes if two of its micro-batches swap rows."""
    args = trainer.args
    return bool(
        trainer.aux_loss_enabled
        or getattr(args, "loss_type", None) == "bnpo"
        or getattr(args, "top_entropy_quantile", 1.0) < 1
        or getattr(args, "entropy_coef", 0.0)
        or getattr(args, "use_adaptive_entropy", False)
    )


def _pools(trainer: Any) -> list[int]:
    """Numbers the micro-batches of a generation batch, so that those that may swap rows are equal.

    They may if they are in the same optimizer step on every pass over the batch.
    """
    args = trainer.args
    count = args.steps_per_generation
    if _depends_on_micro_batches(trainer):
        return list(range(count))
    length = count * args.num_iterations
    first = trainer._step // length * length
    steps = [each // args.gradient_accumulation_steps for each in range(first, first + length)]
    visits = [steps[number::count] for number in range(count)]
    return [visits.index(each) for each in visits]


def grouped_order(trainer: Any, batch: dict[str, Any], order: Tensor) -> Tensor:
    """Changes `order`, which is TRL's permutation of the batch's rows, within each pool."""
    prompts = batch["prompt_ids"].masked_fill(batch["prompt_mask"] == 0, -1).cpu()
    _, groups = prompts.unique(dim=0, return_inverse=True)  # [rows]
    pools = torch.tensor(_pools(trainer))
    pool_of_row = pools.repeat_interleave(len(order) // len(pools))
    return order[(pool_of_row * len(order) + groups[order]).argsort(stable=True)]
