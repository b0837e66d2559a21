"""The causal self-attention sublayer."""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..kernels.epilogues import Bias
from ..kernels.heads import Heads, Span, row_statistics, stops
from ..kernels.rotary import HeadNorm, turns
from ..scheduler.collectives import Collectives
from ..scheduler.plan import Op
from .placement import Maker, Piece, cuts
from .rope import STILL, Rope
from .rows import Rows, pad_rows
from .site import Contribution, Setup, Site
from .sublayer import Sandwich, check_probability, check_sizes, row_sum


class Attention(Sandwich):
    """x + dropout(out(attention(qkv(norm(x))))).

    `rope` is the rotary base, or None for no rotary embedding. `window` limits a token to that many keys, its own
    included. `dropout` acts on the attention weights. `out_bias` defaults to `bias`, which is that of Q, K and V.
    """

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

    def drops(self) -> bool:
        return super().drops() or (self.training and self.dropout > 0)

    def shared_rows(self, parameter: Tensor) -> Callable[..., Tensor] | None:
        shared = [kv for kv, holders in enumerate(self.kv_holders) if len(holders) > 1]
        if not shared or (parameter is not self.in_weight and parameter is not self.in_bias):
            return None
        heads, first = self.heads, self.heads.first // self.heads.group
        slots = [(slot, kv - first) for slot, kv in enumerate(shared) if 0 <= kv - first < heads.kv_count]

        def total(gradient: Tensor, tp: Collectives) -> Tensor:
            own = gradient[heads.queries * heads.size :].view(2, heads.kv_count, -1)
            exchanged = gradient.new_zeros(2, len(shared), own.shape[2])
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

    def prepare(self, rows: Rows, setup: Setup, buffers: dict[str, Any]) -> None:
        if self._limits not in buffers:
            buffers[self._limits] = (start := rows.start(setup.rows, self.window)), stops(start)
        if self.frequencies is not None and self._turns not in buffers:
            buffers[self._turns] = turns(pad_rows(rows.position.flatten(), setup.rows), self.frequencies)

    def _span(self, site: Site) -> tuple[Callable[[tuple[Tensor, Tensor]], Span], list[Site], list[Site]]:
        """The chunk's span given the limits; and the chunks whose keys it sees, and whose queries see its keys."""
        setup, chunk, sequence = site.setup, site.chunk, site.setup.sequence
        floor, reach = chunk.begin // sequence * sequence, min(-(-chunk.end // sequence) * sequence, setup.rows)
        plain = setup.plain and (self.window or sequence) >= sequence
        earlier = [site.at(c) for c in setup.chunks if floor < c.end <= chunk.end]
        later = [site.at(c) for c in setup.chunks if chunk.begin <= c.begin < reach]
        return lambda limits: Span(chunk.begin, chunk.end, reach, sequence, *limits, plain), earlier, later

    def _allocate(self, site: Site, rows: str, statistics: str, width: int) -> Op:
        def allocate() -> tuple[Tensor, Tensor]:
            buffer = torch.empty(site.setup.rows, width, dtype=site.setup.dtype, device=self.in_weight.device)
            return buffer, row_statistics(buffer, self.heads)

        return site.op("buffers", allocate, [], [site.whole(rows), site.whole(statistics)])

    def _norm(self, query_weight: Tensor | None, key_weight: Tensor | None, raw: Tensor | None) -> HeadNorm | None:
        if query_weight is None or key_weight is None or raw is None:
            return None
        return HeadNorm(query_weight, key_weight, self.eps, raw)

    def inner_ops(self, site: Site) -> list[Op]:
        setup, heads, rows, kernels = site.setup, self.heads, site.chunk.rows, site.setup.kernels
        span, earlier, _ = self._span(site)

        def project(x: Tensor, packed: Tensor, weight: Tensor, bias: Tensor | None, *rotary: Any) -> tuple:
            kernels.matmul(x, weight.T, packed[rows], Bias(bias))
            raw = x.new_empty(len(x), (heads.queries + heads.kv_count) * heads.size) if self.qk_norm else None
            if rotary:
                kernels.rotate(packed[rows], rotary[0][rows], heads, self._norm(rotary[1], rotary[2], raw))
            return None, raw

        def attend(packed: Tensor, lse: Tensor, limits: tuple[Tensor, Tensor], key: Tensor | None) -> tuple:
            return kernels.attend(packed, lse, heads, span(limits), site.dropout(self.dropout, key, 1))

        packed = site.whole("packed")
        weights = [setup.weight(self.in_weight), setup.stored(self.in_bias), *self._rotary_reads(setup)]
        reads = [packed, site.whole("lse"), self._limits, site.key(self.dropout)]
        return [
            *([self._allocate(site, "packed", "lse", heads.width)] if site.chunk is setup.chunks[0] else []),
            site.op("qkv", project, [site["normed"], packed, *weights], [site["projected"], site["raw"]]),
            site.op("attention", attend, reads, [site["narrow"], site["saved"]], [s["projected"] for s in earlier]),
        ]

    def _rotary_reads(self, setup: Setup) -> list[str | None]:
        return [self._turns, setup.stored(self.query_norm), setup.stored(self.key_norm)] if self.rope else []

    def backward_ops(self, site: Site) -> list[Op]:
        setup, heads, rows, kernels = site.setup, self.heads, site.chunk.rows, site.setup.kernels
        span, earlier, later = self._span(site)

        def project(dy: Tensor, weight: Tensor, d_narrow: Tensor) -> None:
            kernels.matmul(dy, weight, d_narrow[rows])

        def attend(
            packed: Tensor, lse: Tensor, out: Tensor, saved: Any, d_out: Tensor, delta: Tensor, *rest: Any
        ) -> tuple:
            limits, key, raw, *rotary = rest
            dropout = site.dropout(self.dropout, key, 1)
            d_wide = kernels.attend_backward(packed, lse, (out, saved), d_out, delta, heads, span(limits), dropout)
            if not rotary:
                return d_wide, None, None
            norm = self._norm(rotary[1], rotary[2], raw)
            return d_wide, kernels.rotate(d_wide, rotary[0][rows], heads, norm, backward=True), None

        d_narrow, last = site.whole("d narrow"), site.chunk is setup.chunks[-1]
        reads = [site.whole("packed"), site.whole("lse"), site["narrow"], site["saved"], d_narrow, site.whole("delta")]
        extras = [self._limits, site.key(self.dropout), site["raw"], *self._rotary_reads(setup)]
        after = [site["d projected"], *(s["projected"] for s in earlier), *(s["attended"] for s in later[1:])]
        return [
            *([self._allocate(site, "d narrow", "delta", heads.queries * heads.size)] if last else []),
            site.op(
                "output gradient", project, [site["d partial"], setup.weight(self.out_weight), d_narrow], [after[0]]
            ),
            site.op(
                "attention gradient", attend, reads + extras, [site["d wide"], site["sums"], site["attended"]], after
            ),
            *self.input_gradient_ops(site),
        ]

    def weight_gradients(self, site: Site) -> list[Contribution]:
        norms = enumerate((self.query_norm, self.key_norm))
        return super().weight_gradients(site) + [row_sum(site, p, site["sums"], itemgetter(n)) for n, p in norms]
