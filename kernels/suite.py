"""One implementation of every kernel, so that callers need not know which they have."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from . import (
    activations,
    attention,
    attention_torch,
    boundary,
    cross_entropy,
    dropout,
    epilogues,
    matmul,
    reductions,
    rotary,
)
from .heads import Heads, Span
from .randomness import Dropout


@dataclass(frozen=True)
class Suite:
    matmul: Callable[..., Tensor]
    attend: Callable[..., tuple[Tensor, Any]]
    attend_backward: Callable[..., Tensor]
    rotate: Callable[..., tuple[Tensor, Tensor] | None]
    join: Callable[..., None]
    join_backward: Callable[..., boundary.Gradients]
    summarise: Callable[..., Tensor]
    differentiate: Callable[..., None]
    sum_rows: Callable[..., None]
    scatter_rows: Callable[..., None]
    activate: Callable[..., None]
    drop_rows: Callable[..., Tensor]


TWINS = Suite(
    epilogues.matmul_twin,
    attention_torch.attend_twin,
    attention_torch.attend_backward_twin,
    rotary.rotate_twin,
    boundary.join_twin,
    boundary.join_backward_twin,
    cross_entropy.summarise_twin,
    cross_entropy.differentiate_twin,
    reductions.sum_rows_twin,
    reductions.scatter_rows_twin,
    activations.activate_twin,
    dropout.drop_rows_twin,
)


def triton_suite(sms: int | None = None) -> Suite:
    """Our kernels with their default tiles."""
    return Suite(
        partial(matmul.matmul, sms=sms),
        attention.attend,
        attention.attend_backward,
        rotary.rotate,
        boundary.join,
        boundary.join_backward,
        cross_entropy.summarise,
        cross_entropy.differentiate,
        reductions.sum_rows,
        reductions.scatter_rows,
        activations.activate,
        dropout.drop_rows,
    )


# The tiles for an attention call, or None for SDPA.
AttentionChoice = Callable[[Tensor, Heads, Span, Dropout | None], attention.Tiles | None]


def with_attention(suite: Suite, choose: AttentionChoice) -> Suite:
    """The forward pass chooses, and hands its choice on to the backward pass."""

    def attend(packed: Tensor, lse: Tensor, heads: Heads, span: Span, dropout: Dropout | None = None) -> tuple:
        if (shapes := choose(packed, heads, span, dropout)) is None:
            return attention_torch.attend_sdpa(packed, heads, span)
        return attention.attend(packed, lse, heads, span, dropout, shapes)[0], shapes

    def attend_backward(
        packed: Tensor,
        lse: Tensor,
        forward: tuple[Tensor, Any],
        d_out: Tensor,
        delta: Tensor,
        heads: Heads,
        span: Span,
        dropout: Dropout | None = None,
    ) -> Tensor:
        if isinstance(forward[1], attention.Tiles):
            return attention.attend_backward(packed, lse, forward, d_out, delta, heads, span, dropout, forward[1])
        return attention_torch.attend_backward_sdpa(forward, d_out, heads, span)

    return replace(suite, attend=attend, attend_backward=attend_backward)


def vendor_suite() -> Suite:
    """cuBLAS, and SDPA wherever it can express the mask. The pointwise kernels stay ours."""

    def choose(packed: Tensor, heads: Heads, span: Span, dropout: Dropout | None) -> attention.Tiles | None:
        return (
            None
            if attention_torch.suits_sdpa(heads, span, dropout)
            else attention.default_tiles(packed, heads, dropout)
        )

    return with_attention(replace(triton_suite(), matmul=epilogues.matmul_cublas), choose)
