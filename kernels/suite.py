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
    decode_attention,
    decode_deltanet,
    deltanet,
    deltanet_reference,
    dropout,
    fp8,
    fp8_matmul,
    fp8_reference,
    fp8_sums,
    grouped,
    grouped_factors,
    grouped_fp8,
    grouped_gradient,
    grouped_reference,
    kl_divergence,
    matmul,
    matmul_reference,
    nf4,
    reductions,
    rotary,
    rotary_reference,
    routing,
    sampling,
    signatures,
)
from .attention_tiles import AttentionTiles, default_tiles
from .heads import HeadLayout, Span
from .randomness import Dropout


@dataclass(frozen=True, kw_only=True)
class KernelSuite:
    """The kernels that a plan's ops call. signatures.py gives their shapes and types."""

    matmul: signatures.MatmulFn
    fp8_matmul: signatures.Fp8MatmulFn
    fp8_quantize: signatures.Fp8QuantizeFn
    quantize_partial: signatures.QuantizePartialFn
    sum_partials: signatures.SumPartialsFn
    nf4_expand: signatures.Nf4ExpandFn
    attention_fwd: signatures.AttentionFwdFn
    attention_bwd: signatures.AttentionBwdFn
    chunk_attention_fwd: signatures.ChunkAttentionFwdFn
    chunk_attention_bwd: signatures.ChunkAttentionBwdFn
    deltanet_fwd: signatures.DeltaNetFwdFn
    deltanet_bwd: signatures.DeltaNetBwdFn
    decode_attention: signatures.DecodeAttentionFn
    decode_deltanet: signatures.DecodeDeltaNetFn
    draw_tokens: signatures.DrawTokensFn
    apply_rotary: signatures.ApplyRotaryFn
    qk_norm_sums: signatures.QkNormSumsFn
    add_norm_fwd: signatures.AddNormFwdFn
    add_norm_bwd: signatures.AddNormBwdFn
    cross_entropy_fwd: signatures.CrossEntropyFwdFn
    cross_entropy_bwd: signatures.CrossEntropyBwdFn
    kl_fwd: signatures.KlFwdFn
    kl_bwd: signatures.KlBwdFn
    sum_rows: signatures.SumRowsFn
    sum_terms: signatures.SumTermsFn
    scatter_rows: signatures.ScatterRowsFn
    apply_activation: signatures.ApplyActivationFn
    apply_dropout: signatures.ApplyDropoutFn
    router_fwd: signatures.RouterFwdFn
    grouped_up_fwd: signatures.GroupedUpFwdFn
    grouped_activation_bwd: signatures.GroupedActivationBwdFn
    grouped_scatter_matmul: signatures.GroupedScatterMatmulFn
    grouped_weight_gradient: signatures.GroupedWeightGradientFn
    grouped_factor_matmul: signatures.GroupedFactorMatmulFn
    grouped_factor_gradient: signatures.GroupedFactorGradientFn
    grouped_fp8_quantize: signatures.GroupedFp8QuantizeFn
    grouped_fp8_weight_gradient: signatures.GroupedFp8WeightGradientFn


# Plain torch: the CPU's path, and what the tests and a card's checks compare with.
REFERENCE_KERNELS = KernelSuite(
    matmul=matmul_reference.matmul_reference,
    fp8_matmul=fp8_reference.fp8_matmul_reference,
    fp8_quantize=fp8_reference.fp8_quantize_reference,
    quantize_partial=fp8_sums.quantize_partial_reference,
    sum_partials=fp8_sums.sum_partials_reference,
    nf4_expand=nf4.nf4_expand_reference,
    attention_fwd=attention_reference.attention_fwd_reference,
    attention_bwd=attention_reference.attention_bwd_reference,
    chunk_attention_fwd=attention_reference.chunk_attention_fwd_reference,
    chunk_attention_bwd=attention_reference.chunk_attention_bwd_reference,
    deltanet_fwd=deltanet_reference.deltanet_fwd_reference,
    deltanet_bwd=deltanet_reference.deltanet_bwd_reference,
    decode_attention=decode_attention.decode_attention_reference,
    decode_deltanet=decode_deltanet.decode_deltanet_reference,
    draw_tokens=sampling.draw_tokens_reference,
    apply_rotary=rotary_reference.apply_rotary_reference,
    qk_norm_sums=rotary_reference.qk_norm_sums_reference,
    add_norm_fwd=add_norm_reference.add_norm_fwd_reference,
    add_norm_bwd=add_norm_reference.add_norm_bwd_reference,
    cross_entropy_fwd=cross_entropy.cross_entropy_fwd_reference,
    cross_entropy_bwd=cross_entropy.cross_entropy_bwd_reference,
    kl_fwd=kl_divergence.kl_fwd_reference,
    kl_bwd=kl_divergence.kl_bwd_reference,
    sum_rows=reductions.sum_rows_reference,
    sum_terms=reductions.sum_terms_reference,
    scatter_rows=reductions.scatter_rows_reference,
    apply_activation=activations.apply_activation_reference,
    apply_dropout=dropout.apply_dropout_reference,
    router_fwd=routing.router_fwd_reference,
    grouped_up_fwd=grouped_reference.grouped_up_fwd_reference,
    grouped_activation_bwd=grouped_reference.grouped_activation_bwd_reference,
    grouped_scatter_matmul=grouped_reference.grouped_scatter_matmul_reference,
    grouped_weight_gradient=grouped_reference.grouped_weight_gradient_reference,
    grouped_factor_matmul=grouped_reference.grouped_factor_matmul_reference,
    grouped_factor_gradient=grouped_reference.grouped_factor_gradient_reference,
    grouped_fp8_quantize=grouped_reference.grouped_fp8_quantize_reference,
    grouped_fp8_weight_gradient=grouped_reference.grouped_fp8_weight_gradient_reference,
)

# The launchers are given bare, since mypy would take a `partial` for any signature.
TRITON_KERNELS = KernelSuite(
    matmul=matmul.matmul,
    fp8_matmul=fp8_matmul.fp8_matmul,
    fp8_quantize=fp8.fp8_quantize,
    quantize_partial=fp8_sums.quantize_partial,
    sum_partials=fp8_sums.sum_partials,
    nf4_expand=nf4.nf4_expand,
    attention_fwd=attention.attention_fwd,
    attention_bwd=attention.attention_bwd,
    chunk_attention_fwd=attention.chunk_attention_fwd,
    chunk_attention_bwd=attention.chunk_attention_bwd,
    deltanet_fwd=deltanet.deltanet_fwd,
    deltanet_bwd=deltanet.deltanet_bwd,
    decode_attention=decode_attention.decode_attention,
    decode_deltanet=decode_deltanet.decode_deltanet,
    draw_tokens=sampling.draw_tokens,
    apply_rotary=rotary.apply_rotary,
    qk_norm_sums=rotary.qk_norm_sums,
    add_norm_fwd=add_norm.add_norm_fwd,
    add_norm_bwd=add_norm.add_norm_bwd,
    cross_entropy_fwd=cross_entropy.cross_entropy_fwd,
    cross_entropy_bwd=cross_entropy.cross_entropy_bwd,
    kl_fwd=kl_divergence.kl_fwd,
    kl_bwd=kl_divergence.kl_bwd,
    sum_rows=reductions.sum_rows,
    sum_terms=reductions.sum_terms,
    scatter_rows=reductions.scatter_rows,
    apply_activation=activations.apply_activation,
    apply_dropout=dropout.apply_dropout,
    router_fwd=routing.router_fwd,
    grouped_up_fwd=grouped.grouped_up_fwd,
    grouped_activation_bwd=grouped.grouped_activation_bwd,
    grouped_scatter_matmul=grouped.grouped_scatter_matmul,
    grouped_weight_gradient=grouped_gradient.grouped_weight_gradient,
    grouped_factor_matmul=grouped_factors.grouped_factor_matmul,
    grouped_factor_gradient=grouped_factors.grouped_factor_gradient,
    grouped_fp8_quantize=grouped_fp8.grouped_fp8_quantize,
    grouped_fp8_weight_gradient=grouped_gradient.grouped_fp8_weight_gradient,
)

GROUPED_MATMULS = (
    "grouped_up_fwd",
    "grouped_activation_bwd",
    "grouped_scatter_matmul",
    "grouped_weight_gradient",
    "grouped_fp8_weight_gradient",
)


def triton_suite(sms: int | None = None) -> KernelSuite:
    """Our kernels with their default tiles, and their matmuls on at most `sms` SMs."""
    budgeted: dict[str, Any] = {
        name: partial(getattr(TRITON_KERNELS, name), sms=sms)
        for name in ("matmul", "fp8_matmul", *GROUPED_MATMULS)
    }
    return replace(TRITON_KERNELS, **budgeted)


def with_experts(suite: KernelSuite, launch: Callable[..., Any]) -> KernelSuite:
    """The suite with its grouped matmuls behind `launch`, which chooses their tiles.

    `launch` gets the launcher, and then the call's arguments.
    """
    launches: dict[str, Any] = {
        name: partial(launch, getattr(TRITON_KERNELS, name)) for name in GROUPED_MATMULS
    }
    return replace(suite, **launches)


# Gives the tiles for an attention call, or None for SDPA.
AttentionChoice = Callable[
    [Tensor, HeadLayout, Span, Dropout | None, Tensor | None], AttentionTiles | None
]


def with_attention(suite: KernelSuite, choose: AttentionChoice) -> KernelSuite:
    """The suite with attention as `choose` says. The backward pass follows the forward's choice."""

    def attention_fwd(
        packed: Tensor,
        lse: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        tiles = choose(packed, heads, span, dropout, sinks)
        if tiles is None:
            return attention_reference.sdpa_fwd(packed, heads, span)
        out, _ = attention.attention_fwd(packed, lse, heads, span, dropout, sinks, tiles)
        return out, tiles

    def attention_bwd(
        packed: Tensor,
        lse: Tensor,
        forward: tuple[Tensor, Any],
        d_out: Tensor,
        delta: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None = None,
        sinks: Tensor | None = None,
        sink_terms: Tensor | None = None,
    ) -> Tensor:
        _, saved = forward
        if not isinstance(saved, AttentionTiles):
            return attention_reference.sdpa_bwd(forward, d_out, heads, span)
        return attention.attention_bwd(
            packed,
            lse,
            forward,
            d_out,
            delta,
            heads,
            span,
            dropout,
            sinks,
            sink_terms,
            tiles=saved,
        )

    def chunk_attention_fwd(
        packed: Tensor,
        kv: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        tiles = choose(packed, heads, span.as_first(), dropout, sinks)
        return attention.chunk_attention_fwd(packed, kv, heads, span, dropout, sinks, tiles)

    return replace(
        suite,
        attention_fwd=attention_fwd,
        attention_bwd=attention_bwd,
        chunk_attention_fwd=chunk_attention_fwd,
    )


def vendor_suite() -> KernelSuite:
    """cuBLAS, and SDPA wherever it can express the mask.

    The pointwise kernels, fp8's and the experts' stay ours.
    """

    def choose(
        packed: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None,
        sinks: Tensor | None,
    ) -> AttentionTiles | None:
        if attention_reference.suits_sdpa(heads, span, dropout, sinks):
            return None
        return default_tiles(packed, heads, dropout)

    suite = replace(TRITON_KERNELS, matmul=matmul_reference.matmul_cublas)
    return with_attention(suite, choose)
