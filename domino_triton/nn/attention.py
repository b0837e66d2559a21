"""The causal self-attention sublayer: its options, its parameters, and the order of its parts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..kernels.heads import HeadLayout
from ..kernels.rotary_epilogue import suits_strips
from ..planning.op_context import BackwardOp, PartialGradient
from ..planning.setup import Setup
from ..planning.sublayer import (
    Sources,
    check_positive,
    check_probability,
    check_sizes,
    gain_offset,
)
from ..scheduler.plan import Op
from ..sharding.factory import ParameterFactory
from ..sharding.record import placement_of
from .attention_core import AttentionCore
from .attention_parts import (
    AttentionContext,
    GatedQKVProjection,
    OutputGate,
    OutputProjection,
    QKVProjection,
    RotaryQKVProjection,
)
from .attention_transforms import QKNorm, QKTransform, QueryScale
from .head_split import QKVSplit
from .parallel_block import ParallelBlock
from .rope import Rope

LARGEST_HEAD = 512


class AttentionParts(NamedTuple):
    """Attention's parts, in the order of the forward pass."""

    qkv: QKVProjection
    transform: QKTransform
    query_scale: QueryScale | None
    core: AttentionCore
    gate: OutputGate | None
    output: OutputProjection


class Attention(ParallelBlock[AttentionContext]):
    """x + dropout(out(attention(qkv(norm(x))))).

    rope:        the rotary base, transformers' `rope_parameters`, or None for no rotary embedding.
    interleaved: rotates neighbouring columns together, in place of one from each half.
    window:      limits a token to that many keys, with its own.
    qk_norm:     True for an RMSNorm of each head, or "all" for one over all heads.
    k_eq_v:      takes the values from K's projection, before its norm and rope. There is no V.
    v_norm:      gives each head's value an RMSNorm with no gain.
    sinks:       gives each head a trained score that joins its softmax, and has no value.
    output_gate: multiplies attention's output by a sigmoid of more rows of "q.weight", which is
                 then [heads, (query, gate), head size].
    llama_4_scaling: (beta, length). Multiplies a query by 1 + beta * log(1 + position // length).
    bias:        of Q, K, V and the gate. `out_bias` defaults to it.
    dropout:     acts on the attention weights.
    boundary:    any of `norm`, `eps`, `residual_dropout`, `post_norm` and `residual_scale`.
    """

    context_type = AttentionContext
    recomputes_by_chunk = True

    def __init__(
        self,
        hidden: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        head_size: int | None = None,
        rope: float | Mapping[str, Any] | None = None,
        interleaved: bool = False,
        window: int | None = None,
        qk_norm: bool | str = False,
        k_eq_v: bool = False,
        v_norm: bool = False,
        sinks: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        output_gate: bool = False,
        llama_4_scaling: tuple[float, int] | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        dropout: float = 0.0,
        **boundary: Any,
    ) -> None:
        super().__init__(hidden, **boundary)
        self.keep_options(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rope=rope,
            interleaved=interleaved,
            window=window,
            qk_norm=qk_norm,
            k_eq_v=k_eq_v,
            v_norm=v_norm,
            sinks=sinks,
            scale=scale,
            softcap=softcap,
            output_gate=output_gate,
            llama_4_scaling=llama_4_scaling,
            bias=bias,
            out_bias=out_bias,
            dropout=dropout,
        )
        check_sizes(heads=heads, kv_heads=kv_heads, head_size=head_size, window=window)
        size = head_size or hidden // heads
        kv_heads = kv_heads or heads
        if head_size is None and hidden % heads:
            raise ValueError(
                f"{heads} heads do not divide the hidden size of {hidden}; give head_size"
            )
        if heads % kv_heads:
            raise ValueError(f"{kv_heads} KV heads do not divide {heads} heads")
        if size > LARGEST_HEAD or (size % 2 and (rope or qk_norm or k_eq_v or v_norm)):
            raise ValueError(
                f"a head size of {size} is not supported; "
                f"use at most {LARGEST_HEAD}, and an even one with rope, a norm or k_eq_v"
            )
        if qk_norm not in (None, False, True, "all"):
            raise ValueError(f"qk_norm={qk_norm!r} is not False, True or 'all'")
        check_positive(scale=scale, softcap=softcap)
        check_probability("dropout", dropout)
        if llama_4_scaling is not None:
            _check_llama_4_scaling(llama_4_scaling)
        if interleaved and rope is None:
            raise ValueError("interleaved says which columns rotate together, so it needs rope")

        group = heads // kv_heads
        self.all_heads = HeadLayout(heads, size, group, scale or size**-0.5, cap=softcap)
        self.rope = None if rope is None else Rope(rope, size)
        self.interleaved = interleaved
        self.window = window
        self.qk_norm = qk_norm
        self.k_eq_v = k_eq_v
        self.v_norm = v_norm
        self.has_sinks = sinks
        self.output_gate = output_gate
        self.llama_4_scaling = llama_4_scaling
        self.biased = bias
        self.out_biased = bias if out_bias is None else out_bias
        self.dropout = dropout

    def bind(self, factory: ParameterFactory) -> None:
        super().bind(factory)
        split = QKVSplit(self.all_heads, factory.rank, factory.size, self.output_gate, self.k_eq_v)
        self.split = split
        self.heads = split.heads
        self.in_weight = factory.matrix(split.pieces, self.hidden)
        self.in_bias = factory.bias(split.pieces) if self.biased else None
        self.out_weight = factory.matrix([split.output_piece("out.weight")], self.hidden, dim=1)
        self.out_bias = factory.replicated("out.bias", self.hidden) if self.out_biased else None
        self.query_norm = self._make_norm_weight(factory, "q")
        self.key_norm = self._make_norm_weight(factory, "k")
        self.sinks = factory.vector([split.piece("sinks", 1)]) if self.has_sinks else None
        if self.rope:
            self.rope.move(factory.device)

    def parts(self) -> AttentionParts:
        """Returns its parts, with its present projections, mode and settings."""
        split = self.split
        norm = None
        if self.query_norm is not None and self.key_norm is not None:
            norm = QKNorm(
                query_weight=self.query_norm,
                key_weight=self.key_norm,
                eps=self.eps,
                offset=gain_offset(self.norm),
                over_all_heads=self.qk_norm == "all",
            )
        transform = QKTransform(
            split=split,
            norm=norm,
            rope=self.rope,
            interleaved=self.interleaved,
            k_eq_v=self.k_eq_v,
            value_eps=self.eps if self.v_norm else None,
            in_projection=self._rotates_in_projection(),
        )
        query_scale = None
        if self.llama_4_scaling is not None:
            beta, length = self.llama_4_scaling
            query_scale = QueryScale(split=split, beta=beta, length=length)
        qkv: QKVProjection
        if transform.in_projection:
            qkv = RotaryQKVProjection(self.projections["in"], split, transform.epilogue)
        elif self.output_gate:
            qkv = GatedQKVProjection(self.projections["in"], split)
        else:
            qkv = QKVProjection(self.projections["in"], split)
        dropout = self.dropout if self.training else 0.0
        output = self.projections["out"]
        return AttentionParts(
            qkv=qkv,
            transform=transform,
            query_scale=query_scale,
            core=AttentionCore(split=split, window=self.window, dropout=dropout, sinks=self.sinks),
            gate=OutputGate(split) if self.output_gate else None,
            output=OutputProjection(projection=output, split=split, behind_gate=self.output_gate),
        )

    def choices(self) -> Hashable:
        return super().choices(), self.dropout, self.window

    def drops(self) -> bool:
        return super().drops() or (self.training and self.dropout > 0)

    def shared_rows(self, parameter: Tensor) -> Callable[..., Tensor] | None:
        placement = placement_of(parameter)
        cut_by_rows = placement is not None and not placement.replicated and placement.dim == 0
        follows_queries = parameter is self.query_norm or parameter is self.sinks
        if not self.split.shared or not cut_by_rows or follows_queries:
            return None
        if parameter is self.key_norm:
            return self.split.sum_of_shared(self.split.key_rows)
        for name, projection in self.projections.items():
            if any(parameter is each for each in projection.parameters()):
                packs = name == "in"
                return self.split.sum_of_shared(projection.rows_of(parameter)) if packs else None
        name = next(name for name, each in self.named_parameters() if each is parameter)
        raise TypeError(
            f"{name} is in no projection's parameters(), so nothing says whether it follows "
            "KV heads that several ranks hold"
        )

    def sources(self, setup: Setup) -> Sources:
        parts = self.parts()
        sources = {**parts.core.sources(setup), **parts.transform.sources(setup)}
        if parts.query_scale is not None:
            sources.update(parts.query_scale.sources(setup))
        return sources

    def inner_ops(self, ctx: AttentionContext) -> list[Op]:
        parts = self.parts()
        ops = parts.qkv.forward_ops(ctx) + parts.transform.forward_ops(ctx)
        return ops + _from_rotated(parts, ctx)

    def key_ops(self, ctx: AttentionContext) -> list[Op]:
        parts = self.parts()
        ops = parts.qkv.forward_ops(ctx) + parts.transform.forward_ops(ctx)
        return [*ops, parts.core.store_op(ctx)]

    def outer_ops(self, ctx: AttentionContext) -> list[Op]:
        return self.parts().output.forward_ops(ctx)

    def forward_phases(self, ctx: AttentionContext) -> Sequence[Sequence[Op]]:
        """Returns two phases if the Q/K norm is over all heads. Its all-reduce ends the first."""
        parts = self.parts()
        first = parts.qkv.forward_ops(ctx) + parts.transform.forward_sum_ops(ctx)
        second = parts.transform.forward_ops(ctx)
        if ctx.setup.bounded:
            second.append(parts.core.store_op(ctx))
        second += _from_rotated(parts, ctx) + parts.output.forward_ops(ctx)
        return [first, second] if parts.transform.sums_over_heads else [first + second]

    def backward_phases(self, ctx: AttentionContext) -> Sequence[Sequence[BackwardOp]]:
        """Returns two phases if the Q/K norm has an all-reduce, which ends the first.

        All chunks' `d_packed` then exist at once. That fits where the later sublayers' activations
        were. Recomputation leaves no such room, and so takes one phase.
        """
        parts = self.parts()
        first = parts.output.backward_ops(ctx)
        if parts.gate is not None:
            first += parts.gate.backward_ops(ctx)
        first += parts.core.backward_ops(ctx)
        if parts.query_scale is not None:
            first += parts.query_scale.backward_ops(ctx)
        first += parts.transform.backward_sum_ops(ctx)
        second = parts.transform.backward_ops(ctx) + parts.qkv.backward_ops(ctx)

        setup = ctx.setup
        reduces = parts.transform.sums_over_heads and setup.tp.size > 1
        return [first, second] if reduces and not setup.call.recompute else [first + second]

    def weight_gradients(self, ctx: AttentionContext) -> list[PartialGradient]:
        parts = self.parts()
        terms = parts.output.weight_gradients(ctx) + parts.qkv.weight_gradients(ctx)
        return terms + parts.transform.weight_gradients(ctx) + parts.core.weight_gradients(ctx)

    def _rotates_in_projection(self) -> bool:
        """Whether the Q/K norm and the rotary embedding are the QKV matmul's epilogue.

        That sees one tile of the product, and only changes each query and key by itself.
        """
        if self.rope is None or self.qk_norm == "all":
            return False
        if self.output_gate or self.k_eq_v or self.v_norm:
            return False
        return suits_strips(self.heads.size, pairs=len(self.rope.frequencies))

    def _make_norm_weight(self, factory: ParameterFactory, kind: str) -> Tensor | None:
        """Makes the weight of the norm of "q" or of "k"."""
        name = f"{kind}_norm.weight"
        initial = 1 - gain_offset(self.norm)
        if self.qk_norm == "all":
            return factory.vector(self.split.norm_pieces(kind, name), initial)
        if self.qk_norm:
            return factory.replicated(name, self.heads.size, initial)
        return None


def _check_llama_4_scaling(scaling: Any) -> None:
    if not isinstance(scaling, tuple | list) or len(scaling) != 2 or None in scaling:
        raise ValueError(f"llama_4_scaling={scaling!r} is not a pair, (beta, length)")
    beta, length = scaling
    check_positive(llama_4_scaling_beta=beta)
    check_sizes(llama_4_scaling_length=length)


def _from_rotated(parts: AttentionParts, ctx: AttentionContext) -> list[Op]:
    """Returns the forward ops from the transformed `packed` to the output projection's input."""
    ops = []
    if parts.query_scale is not None:
        ops += parts.query_scale.forward_ops(ctx)
    ops += parts.core.forward_ops(ctx)
    if parts.gate is not None:
        ops += parts.gate.forward_ops(ctx)
    return ops
