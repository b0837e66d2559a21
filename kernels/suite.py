"""One implementation of every kernel, so that callers need not know which they have."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from . import (
    activations,
    add_norm,
    add_norm_reference,
    attention,
    attention_reference,
    cross_entropy,
    dropout,
    epilogues,
    fp8,
    fp8_matmul,
    fp8_reference,
    grouped,
    grouped_reference,
    matmul,
    reductions,
    rotary,
    routing,
)
from .attention_tiles import Tiles, default_tiles
from .heads import Heads, Span
from .randomness import Dropout


@dataclass(frozen=True)
class Suite:
    matmul: Callable[..., Tensor]
    fp8_matmul: Callable[..., Tensor]
    cast: Callable[..., fp8.Layouts]
    attend: Callable[..., tuple[Tensor, Any]]
    attend_backward: Callable[..., Tensor]
    rotate: Callable[..., tuple[Tensor, ...] | None]
    measure: Callable[..., Tensor]
    join: Callable[..., None]
    join_backward: Callable[..., add_norm.Gradients]
    summarise: Callable[..., Tensor]
    differentiate: Callable[..., None]
    sum_rows: Callable[..., None]
    scatter_rows: Callable[..., None]
    activate: Callable[..., None]
    drop_rows: Callable[..., Tensor]
    route: Callable[..., routing.Choice]
    expand: Callable[..., tuple[Tensor, Tensor]]
    expand_backward: Callable[..., tuple[Tensor, Tensor]]
    contract: Callable[..., None]
    expert_gradient: Callable[..., None]


TWINS = Suite(
    matmul=epilogues.matmul_twin,
    fp8_matmul=fp8_reference.matmul_twin,
    cast=fp8_reference.cast_twin,
    attend=attention_reference.attend_twin,
    attend_backward=attention_reference.attend_backward_twin,
    rotate=rotary.rotate_twin,
    measure=rotary.measure_twin,
    join=add_norm_reference.join_twin,
    join_backward=add_norm_reference.join_backward_twin,
    summarise=cross_entropy.summarise_twin,
    differentiate=cross_entropy.differentiate_twin,
    sum_rows=reductions.sum_rows_twin,
    scatter_rows=reductions.scatter_rows_twin,
    activate=activations.activate_twin,
    drop_rows=dropout.drop_rows_twin,
    route=routing.route_twin,
    expand=grouped_reference.expand_twin,
    expand_backward=grouped_reference.expand_backward_twin,
    contract=grouped_reference.contract_twin,
    expert_gradient=grouped_reference.weight_gradient_twin,
)


GROUPED: dict[str, Callable[..., Any]] = {
    "expand": grouped.expand,
    "expand_backward": grouped.expand_backward,
    "contract": grouped.contract,
    "expert_gradient": grouped.weight_gradient,
}


def triton_suite(sms: int | None = None) -> Suite:
    """Our kernels with their default tiles."""
    return Suite(
        matmul=partial(matmul.matmul, sms=sms),
        fp8_matmul=partial(fp8_matmul.matmul, sms=sms),
        cast=fp8.cast,
        attend=attention.attend,
        attend_backward=attention.attend_backward,
        rotate=rotary.rotate,
        measure=rotary.measure,
        join=add_norm.join,
        join_backward=add_norm.join_backward,
        summarise=cross_entropy.summarise,
        differentiate=cross_entropy.differentiate,
        sum_rows=reductions.sum_rows,
        scatter_rows=reductions.scatter_rows,
        activate=activations.activate,
        drop_rows=dropout.drop_rows,
        route=routing.route,
        **{name: partial(kernel, sms=sms) for name, kernel in GROUPED.items()},
    )


def with_experts(suite: Suite, launch: Callable[..., Any]) -> Suite:
    """`launch` gets a grouped kernel and its arguments, and chooses the tile."""
    chosen: dict[str, Any] = {name: partial(launch, kernel) for name, kernel in GROUPED.items()}
    return replace(suite, **chosen)


# The tiles for an attention call, or None for SDPA.
AttentionChoice = Callable[[Tensor, Heads, Span, Dropout | None], Tiles | None]


def with_attention(suite: Suite, choose: AttentionChoice) -> Suite:
    """The forward pass chooses, and hands its choice on to the backward pass."""

    def attend(
        packed: Tensor, lse: Tensor, heads: Heads, span: Span, dropout: Dropout | None = None
    ) -> tuple:
        if (shapes := choose(packed, heads, span, dropout)) is None:
            return attention_reference.attend_sdpa(packed, heads, span)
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
        if isinstance(forward[1], Tiles):
            return attention.attend_backward(
                packed, lse, forward, d_out, delta, heads, span, dropout, forward[1]
            )
        return attention_reference.attend_backward_sdpa(forward, d_out, heads, span)

    return replace(suite, attend=attend, attend_backward=attend_backward)


def vendor_suite() -> Suite:
    """cuBLAS, and SDPA wherever it can express the mask. The pointwise kernels, fp8's and the experts' stay ours."""

    def choose(packed: Tensor, heads: Heads, span: Span, dropout: Dropout | None) -> Tiles | None:
        return (
            None
            if attention_reference.suits_sdpa(heads, span, dropout)
            else default_tiles(packed, heads, dropout)
        )

    return with_attention(replace(triton_suite(), matmul=epilogues.matmul_cublas), choose)
