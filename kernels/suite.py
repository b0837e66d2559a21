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
from .heads import HeadLayout, Span
from .randomness import Dropout


@dataclass(frozen=True)
class KernelSuite:
    matmul: Callable[..., Tensor]
    fp8_matmul: Callable[..., Tensor]
    fp8_quantize: Callable[..., fp8.Fp8Layouts]
    attention_fwd: Callable[..., tuple[Tensor, Any]]
    attention_bwd: Callable[..., Tensor]
    apply_rotary: Callable[..., tuple[Tensor, ...] | None]
    qk_norm_sums: Callable[..., Tensor]
    add_norm_fwd: Callable[..., None]
    add_norm_bwd: Callable[..., add_norm.Gradients]
    cross_entropy_fwd: Callable[..., Tensor]
    cross_entropy_bwd: Callable[..., None]
    sum_rows: Callable[..., None]
    scatter_rows: Callable[..., None]
    apply_activation: Callable[..., None]
    apply_dropout: Callable[..., Tensor]
    router_fwd: Callable[..., routing.Routing]
    grouped_up_fwd: Callable[..., tuple[Tensor, Tensor]]
    grouped_activation_bwd: Callable[..., tuple[Tensor, Tensor]]
    grouped_scatter_matmul: Callable[..., None]
    grouped_weight_gradient: Callable[..., None]


REFERENCE_KERNELS = KernelSuite(
    matmul=epilogues.matmul_reference,
    fp8_matmul=fp8_reference.matmul_reference,
    fp8_quantize=fp8_reference.fp8_quantize_reference,
    attention_fwd=attention_reference.attention_fwd_reference,
    attention_bwd=attention_reference.attention_bwd_reference,
    apply_rotary=rotary.apply_rotary_reference,
    qk_norm_sums=rotary.qk_norm_sums_reference,
    add_norm_fwd=add_norm_reference.add_norm_fwd_reference,
    add_norm_bwd=add_norm_reference.add_norm_bwd_reference,
    cross_entropy_fwd=cross_entropy.cross_entropy_fwd_reference,
    cross_entropy_bwd=cross_entropy.cross_entropy_bwd_reference,
    sum_rows=reductions.sum_rows_reference,
    scatter_rows=reductions.scatter_rows_reference,
    apply_activation=activations.apply_activation_reference,
    apply_dropout=dropout.apply_dropout_reference,
    router_fwd=routing.router_fwd_reference,
    grouped_up_fwd=grouped_reference.grouped_up_fwd_reference,
    grouped_activation_bwd=grouped_reference.grouped_activation_bwd_reference,
    grouped_scatter_matmul=grouped_reference.grouped_scatter_matmul_reference,
    grouped_weight_gradient=grouped_reference.grouped_weight_gradient_reference,
)


GROUPED: dict[str, Callable[..., Any]] = {
    "grouped_up_fwd": grouped.grouped_up_fwd,
    "grouped_activation_bwd": grouped.grouped_activation_bwd,
    "grouped_scatter_matmul": grouped.grouped_scatter_matmul,
    "grouped_weight_gradient": grouped.grouped_weight_gradient,
}


def triton_suite(sms: int | None = None) -> KernelSuite:
    """Our kernels with their default tiles."""
    return KernelSuite(
        matmul=partial(matmul.matmul, sms=sms),
        fp8_matmul=partial(fp8_matmul.matmul, sms=sms),
        fp8_quantize=fp8.fp8_quantize,
        attention_fwd=attention.attention_fwd,
        attention_bwd=attention.attention_bwd,
        apply_rotary=rotary.apply_rotary,
        qk_norm_sums=rotary.qk_norm_sums,
        add_norm_fwd=add_norm.add_norm_fwd,
        add_norm_bwd=add_norm.add_norm_bwd,
        cross_entropy_fwd=cross_entropy.cross_entropy_fwd,
        cross_entropy_bwd=cross_entropy.cross_entropy_bwd,
        sum_rows=reductions.sum_rows,
        scatter_rows=reductions.scatter_rows,
        apply_activation=activations.apply_activation,
        apply_dropout=dropout.apply_dropout,
        router_fwd=routing.router_fwd,
        **{name: partial(kernel, sms=sms) for name, kernel in GROUPED.items()},
    )


def with_experts(suite: KernelSuite, launch: Callable[..., Any]) -> KernelSuite:
    """`launch` gets a grouped kernel and its arguments, and chooses the tile."""
    chosen: dict[str, Any] = {name: partial(launch, kernel) for name, kernel in GROUPED.items()}
    return replace(suite, **chosen)


# The tiles for an attention call, or None for SDPA.
AttentionChoice = Callable[[Tensor, HeadLayout, Span, Dropout | None], Tiles | None]


def with_attention(suite: KernelSuite, choose: AttentionChoice) -> KernelSuite:
    """The forward pass chooses, and hands its choice on to the backward pass."""

    def attention_fwd(
        packed: Tensor, lse: Tensor, heads: HeadLayout, span: Span, dropout: Dropout | None = None
    ) -> tuple:
        if (shapes := choose(packed, heads, span, dropout)) is None:
            return attention_reference.sdpa_fwd(packed, heads, span)
        return attention.attention_fwd(packed, lse, heads, span, dropout, shapes)[0], shapes

    def attention_bwd(
        packed: Tensor,
        lse: Tensor,
        forward: tuple[Tensor, Any],
        d_out: Tensor,
        delta: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None = None,
    ) -> Tensor:
        if isinstance(forward[1], Tiles):
            return attention.attention_bwd(
                packed, lse, forward, d_out, delta, heads, span, dropout, forward[1]
            )
        return attention_reference.sdpa_bwd(forward, d_out, heads, span)

    return replace(suite, attention_fwd=attention_fwd, attention_bwd=attention_bwd)


def vendor_suite() -> KernelSuite:
    """cuBLAS, and SDPA wherever it can express the mask. The pointwise kernels, fp8's and the experts' stay ours."""

    def choose(
        packed: Tensor, heads: HeadLayout, span: Span, dropout: Dropout | None
    ) -> Tiles | None:
        return (
            None
            if attention_reference.suits_sdpa(heads, span, dropout)
            else default_tiles(packed, heads, dropout)
        )

    return with_attention(replace(triton_suite(), matmul=epilogues.matmul_cublas), choose)
