"""The causal self-attention sublayer."""

from collections.abc import Callable, Hashable
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..kernels.heads import Heads, Span, row_statistics, stops
from ..kernels.rotary import HeadNorm, turns
from ..planning.call import Inputs
from ..planning.rows import pad_rows
from ..planning.setup import Setup
from ..planning.site import KEY, Buffer, Contribution, Shared
from ..planning.sublayer import Sources, check_probability, check_sizes
from ..scheduler.collectives import Collectives
from ..scheduler.plan import Op
from ..sharding.maker import Maker
from ..sharding.placement import Piece, cuts
from ..sharding.record import placement_of
from .projection import Multiply
from .rope import STILL, Rope
from .sandwich import Sandwich, SandwichSite

Limits = tuple[Tensor, Tensor]  # for each row, the first key that it sees and the last query that sees it


class AttentionSite(SandwichSite):
    packed = Shared()  # Q, K and V of all rows, since a chunk sees the keys of those before it
    lse = Shared()
    d_narrow = Shared()
    delta = Shared()
    raw = Buffer()  # Q and K before their norm
    saved = Buffer()  # what the kernel hands to its backward pass
    sums = Buffer()  # of the Q and K norms' gradients
    projected = Buffer()  # These three only say that the chunk's rows of a shared buffer are filled.
    d_projected = Buffer()
    attended = Buffer()


class Attention(Sandwich[AttentionSite]):
    """x + dropout(out(attention(qkv(norm(x))))).

    `rope` is the rotary base, or None for no rotary embedding. `window` limits a token to that many keys, its own
    included. `dropout` acts on the attention weights. `out_bias` defaults to `bias`, which is that of Q, K and V.
    """

    site_type = AttentionSite

    def __init__(
        self,
        hidden: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        head_size: int | None = None,
        rope: float | Rope | None = None,
        window: int | None = None,
        qk_norm: bool = False,
        scale: float | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        norm: str | None = "rms",
        eps: float = 1e-5,
        dropout: float = 0.0,
        residual_dropout: float = 0.0,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(hidden, norm, eps, residual_dropout)
        check_sizes(heads=heads, kv_heads=kv_heads, head_size=head_size, window=window)
        size, kv_heads = head_size or hidden // heads, kv_heads or heads
        if head_size is None and hidden % heads:
            raise ValueError(f"{heads} heads do not divide the hidden size of {hidden}; give head_size")
        if heads % kv_heads:
            raise ValueError(f"{kv_heads} KV heads do not divide {heads} heads")
        if size > 256 or (size % 2 and (rope or qk_norm)):
            raise ValueError(f"a head size of {size} is not supported; use at most 256, and an even one with rope")
        if not (scale is None or scale > 0):
            raise ValueError(f"scale={scale} is not positive")
        self.options, self.window, self.dropout = options, window, check_probability("dropout", dropout)
        self.all_heads = Heads(heads, size, heads // kv_heads, scale or size**-0.5)
        self.rope = Rope(rope) if isinstance(rope, int | float) else rope or (STILL if qk_norm else None)
        self.biased, self.out_biased, self.qk_norm = bias, bias if out_bias is None else out_bias, qk_norm

    def bind(self, maker: Maker) -> None:
        super().bind(maker)
        every, size = self.all_heads, self.all_heads.size
        runs = cuts(every.queries, maker.size, "heads", unit=1)
        own = runs[maker.rank]
        self.heads = every._replace(queries=len(own), first=own.start)
        self.kv_holders = [
            tuple(rank for rank, run in enumerate(runs) if run[0] // every.group <= kv <= run[-1] // every.group)
            for kv in range(every.kv_count)
        ]
        query = Piece("q.weight", every.queries * size, own.start * size, len(own) * size, (maker.rank,))
        rows = [query]
        for name in "k.weight", "v.weight":
            for holders, group in groupby(range(every.kv_count), self.kv_holders.__getitem__):
                if maker.rank in holders:
                    run = list(group)
                    rows.append(Piece(name, every.kv_count * size, run[0] * size, len(run) * size, holders))
        self.in_weight = maker.matrix(rows, self.hidden)
        self.in_bias = maker.bias(rows) if self.biased else None
        self.out_weight = maker.matrix([query._replace(name="out.weight")], self.hidden, dim=1)
        self.out_bias = maker.replicated("out.bias", self.hidden) if self.out_biased else None
        self.query_norm = maker.replicated("q_norm.weight", size, 1.0) if self.qk_norm else None
        self.key_norm = maker.replicated("k_norm.weight", size, 1.0) if self.qk_norm else None
        self.frequencies = self.rope and self.rope.frequencies(size).to(maker.device)  # No buffer: it must stay fp32.

    def choices(self) -> Hashable:
        return super().choices(), self.dropout, self.window

    def shared_rows(self, parameter: Tensor) -> Callable[..., Tensor] | None:
        shared = [kv for kv, holders in enumerate(self.kv_holders) if len(holders) > 1]
        if not shared or (placement := placement_of(parameter)) is None or placement.replicated or placement.dim:
            return None
        heads, first = self.heads, self.heads.first // self.heads.group
        rows, queries = self.projections["in"].rows_of(parameter), heads.queries * heads.size
        if rows.stop <= queries:
            return None
        slots = [(slot, kv - first) for slot, kv in enumerate(shared) if 0 <= kv - first < heads.kv_count]

        def total(gradient: Tensor, tp: Collectives) -> Tensor:
            own = gradient[max(queries - rows.start, 0) :].view(-1, heads.kv_count, heads.size * gradient[0].numel())
            exchanged = gradient.new_zeros(len(own), len(shared), own.shape[2])  # for K, V or both
            for slot, kv in slots:
                exchanged[:, slot] = own[:, kv]
            tp.all_reduce(exchanged)
            for slot, kv in slots:
                own[:, kv] = exchanged[:, slot]
            return gradient

        return total

    @property
    def _limits(self) -> str:
        return f"start and stop, window {self.window}"

    @property
    def _turns(self) -> str:
        return f"turns of {self.rope}, size {self.heads.size}"

    @property
    def _key(self) -> str | None:
        return KEY if self.training and self.dropout else None

    def drops(self) -> bool:
        return super().drops() or self._key is not None

    def sources(self, setup: Setup) -> Sources:
        def limits(inputs: Inputs) -> Limits:
            return (start := inputs.rows.start(setup.rows, self.window)), stops(start)

        found: dict[str, Callable[[Inputs], Any]] = {self._limits: limits}
        if (frequencies := self.frequencies) is not None:
            found[self._turns] = lambda inputs: turns(pad_rows(inputs.rows.position.flatten(), setup.rows), frequencies)
        return found

    def _span(self, site: AttentionSite) -> tuple[Callable[[Limits], Span], list[AttentionSite], list[AttentionSite]]:
        """The chunk's span given the limits; and the chunks whose keys it sees, and whose queries see its keys."""
        setup, chunk, sequence = site.setup, site.chunk, site.setup.call.sequence
        floor, reach = chunk.begin // sequence * sequence, min(-(-chunk.end // sequence) * sequence, setup.rows)
        plain = setup.call.plain and (self.window or sequence) >= sequence
        earlier = [site.at(c) for c in setup.chunks if floor < c.end <= chunk.end]
        later = [site.at(c) for c in setup.chunks if chunk.begin <= c.begin < reach]
        return lambda limits: Span(chunk.begin, chunk.end, reach, sequence, *limits, plain), earlier, later

    def _allocate(self, site: AttentionSite, rows: str, statistics: str, width: int) -> Op:
        def allocate() -> tuple[Tensor, Tensor]:
            buffer = torch.empty(site.setup.rows, width, dtype=site.setup.dtype, device=site.setup.ranks.device)
            return buffer, row_statistics(buffer, self.heads)

        return site.op("buffers", allocate, writes=[rows, statistics])

    def _norm(self, query_norm: Tensor | None, key_norm: Tensor | None, raw: Tensor | None) -> HeadNorm | None:
        if query_norm is None or key_norm is None or raw is None:
            return None
        return HeadNorm(query_norm, key_norm, self.eps, raw)

    def _rotary_reads(self, setup: Setup) -> dict[str, Any]:
        norms = {"query_norm": setup.stored(self.query_norm), "key_norm": setup.stored(self.key_norm)}
        return {"angles": self._turns if self.rope else None, **norms}

    def inner_ops(self, site: AttentionSite) -> list[Op]:
        setup, heads, rows, kernels = site.setup, self.heads, site.chunk.rows, site.setup.kernels
        span, earlier, _ = self._span(site)

        def project(qkv: Multiply, packed: Tensor, angles: Any, query_norm: Any, key_norm: Any) -> tuple:
            qkv(own := packed[rows])
            raw = site.empty((heads.queries + heads.kv_count) * heads.size) if self.qk_norm else None
            if angles is not None:
                kernels.rotate(own, angles[rows], heads, self._norm(query_norm, key_norm, raw))
            return None, raw

        def attend(packed: Tensor, lse: Tensor, limits: Limits, key: Tensor | None) -> tuple:
            return kernels.attend(packed, lse, heads, span(limits), site.dropout(self.dropout, key, 1))

        qkv = self.projections["in"].forward(site, site.normed)
        return [
            *([self._allocate(site, site.packed, site.lse, heads.width)] if site.chunk is setup.chunks[0] else []),
            *qkv.first,
            site.op(
                "qkv",
                project,
                qkv=qkv,
                packed=site.packed,
                writes=[site.projected, site.raw],
                **self._rotary_reads(setup),
            ),
            site.op(
                "attention",
                attend,
                packed=site.packed,
                lse=site.lse,
                limits=self._limits,
                key=self._key,
                writes=[site.narrow, site.saved],
                after=[each.projected for each in earlier],
            ),
        ]

    def backward_ops(self, site: AttentionSite) -> list[Op]:
        setup, heads, rows, kernels = site.setup, self.heads, site.chunk.rows, site.setup.kernels
        span, earlier, later = self._span(site)

        def project(out: Multiply, d_narrow: Tensor) -> None:
            out(d_narrow[rows])

        def attend(
            packed: Tensor,
            lse: Tensor,
            forward: tuple[Tensor, Any],
            d_narrow: Tensor,
            delta: Tensor,
            limits: Limits,
            key: Tensor | None,
            raw: Tensor | None,
            angles: Tensor | None,
            query_norm: Tensor | None,
            key_norm: Tensor | None,
        ) -> tuple:
            dropout = site.dropout(self.dropout, key, 1)
            d_wide = kernels.attend_backward(packed, lse, forward, d_narrow, delta, heads, span(limits), dropout)
            if angles is None:
                return d_wide, None, None
            norm = self._norm(query_norm, key_norm, raw)
            return d_wide, kernels.rotate(d_wide, angles[rows], heads, norm, backward=True), None

        out, last = self.projections["out"].input_gradient(site, site.d_partial), site.chunk is setup.chunks[-1]
        return [
            *([self._allocate(site, site.d_narrow, site.delta, heads.queries * heads.size)] if last else []),
            *out.first,
            site.op("output gradient", project, out=out, d_narrow=site.d_narrow, writes=[site.d_projected]),
            site.op(
                "attention gradient",
                attend,
                packed=site.packed,
                lse=site.lse,
                forward=(site.narrow, site.saved),
                d_narrow=site.d_narrow,
                delta=site.delta,
                limits=self._limits,
                key=self._key,
                raw=site.raw,
                writes=[site.d_wide, site.sums, site.attended],
                after=[site.d_projected, *(s.projected for s in earlier), *(s.attended for s in later[1:])],
                **self._rotary_reads(setup),
            ),
            *self.input_gradient_ops(site),
        ]

    def weight_gradients(self, site: AttentionSite) -> list[Contribution]:
        norms = enumerate((self.query_norm, self.key_norm))
        return super().weight_gradients(site) + [site.row_sum(p, site.sums, itemgetter(n)) for n, p in norms]
