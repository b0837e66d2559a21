"""How attention's heads fall to the tp ranks, and how a rank's heads lie in its packed rows."""

from collections.abc import Callable
from itertools import groupby

from torch import Tensor

from ..kernels.heads import HeadLayout
from ..scheduler.collectives import Collectives
from ..sharding.placement import Piece, split_evenly


class HeadSplit:
    """One rank's query heads, and the KV heads that they use.

    A packed row has their queries, keys and values, as kernels/heads.py lays them out.

        all_heads, heads   The layout of the whole model, and of this rank.
        runs               Each rank's query heads.
        query_width        The queries' columns in a packed row, which has `packed_width`.
        output_width       The columns of attention's output on this rank.
    """

    def __init__(self, all_heads: HeadLayout, rank: int, ranks: int) -> None:
        self.runs = split_evenly(all_heads.queries, ranks, "heads", unit=1)
        heads = all_heads._replace(queries=len(self.runs[rank]), first=self.runs[rank].start)
        self.rank = rank
        self.all_heads = all_heads
        self.heads = heads
        self.query_width = heads.queries * heads.size
        self.packed_width = heads.width
        self.output_width = heads.output_width

    def piece(self, name: str, size: int) -> Piece:
        """Returns this rank's part of a tensor that has `size` rows for each query head."""
        heads = self.heads
        length = self.all_heads.queries * size
        return Piece(name, length, heads.first * size, heads.queries * size, (self.rank,))

    def output_piece(self, name: str) -> Piece:
        """Returns this rank's part of a tensor that follows the columns of attention's output."""
        return self.piece(name, self.heads.output_size)

    def by_head(self, rows: Tensor) -> Tensor:
        """Views rows that have columns for each query head as [rows, heads, size]."""
        return rows.unflatten(1, (self.heads.queries, -1))


class QKVSplit(HeadSplit):
    """A split whose Q, K and V come from one projection. Other ranks may hold its KV heads too.

    A projected row is what that projection gives. It is a packed row, except that with `gated` each
    head's query is followed by the gate of its output, and with `k_eq_v` it has no values.

        kv_rows   Where the keys and any values lie in a projected row, which they end.
        key_rows  Where the keys alone do.
        pieces    This rank's rows of "q.weight", "k.weight" and any "v.weight", in order.
        shared    The model's KV heads that several ranks hold.
    """

    def __init__(
        self,
        all_heads: HeadLayout,
        rank: int,
        ranks: int,
        gated: bool = False,
        k_eq_v: bool = False,
    ) -> None:
        super().__init__(all_heads, rank, ranks)
        heads = self.heads
        kv_heads = range(all_heads.kv_count)
        self._holders = [_holders_of(kv, self.runs, heads.group) for kv in kv_heads]
        self.shared = [kv for kv in kv_heads if len(self._holders[kv]) > 1]

        queries = self.piece("q.weight", 2 * heads.size if gated else heads.size)
        self.pieces = [queries, *self._kv_pieces("k.weight")]
        if not k_eq_v:
            self.pieces += self._kv_pieces("v.weight")
        self.projected_width = sum(piece.size for piece in self.pieces)
        self.kv_rows = slice(queries.size, self.projected_width)
        self.key_rows = slice(queries.size, queries.size + heads.kv_count * heads.size)

    def norm_pieces(self, kind: str, name: str) -> list[Piece]:
        """Returns this rank's part of a vector with a value for each column of "q" or of "k"."""
        return [self.piece(name, self.heads.size)] if kind == "q" else self._kv_pieces(name)

    def gated_parts(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views gated rows as queries and gates, each [rows, heads, size], and then the rest."""
        first_key = self.key_rows.start
        by_head = self.by_head(projected[:, :first_key])
        size = self.heads.size
        return by_head[..., :size], by_head[..., size:], projected[:, first_key:]

    def packed_parts(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Views packed rows as queries, [rows, heads, size], and then what `kv_rows` holds."""
        end = self.query_width + self.kv_rows.stop - self.kv_rows.start
        return self.by_head(packed[:, : self.query_width]), packed[:, self.query_width : end]

    def sum_of_shared(self, columns: slice) -> Callable[..., Tensor] | None:
        """Returns `sum(gradient, tp)`, which totals the rows of shared KV heads in place.

        The gradient's rows follow these `columns` of a projected row. If those have no keys or
        values, or no head is shared, there is nothing to sum and it returns None.
        """
        start = max(self.kv_rows.start - columns.start, 0)
        rows = slice(start, columns.stop - columns.start)
        if rows.start >= rows.stop or not self.shared:
            return None
        kv_count = self.heads.kv_count
        first = self.heads.first // self.heads.group
        # For each shared head that this rank holds: its index in `shared`, and on this rank.
        held = [(n, kv - first) for n, kv in enumerate(self.shared) if 0 <= kv - first < kv_count]

        def total(gradient: Tensor, tp: Collectives) -> Tensor:
            # [keys or values or both, KV heads, values a head]
            own = gradient[rows].view(-1, kv_count, self.heads.size * gradient[0].numel())
            exchanged = gradient.new_zeros(len(own), len(self.shared), own.shape[2])
            for index, kv in held:
                exchanged[:, index] = own[:, kv]
            tp.all_reduce(exchanged)
            for index, kv in held:
                own[:, kv] = exchanged[:, index]
            return gradient

        return total

    def _kv_pieces(self, name: str) -> list[Piece]:
        """Returns a piece for each run of this rank's KV heads that have the same holders."""
        count = self.all_heads.kv_count
        size = self.heads.size
        pieces = []
        for holders, group in groupby(range(count), self._holders.__getitem__):
            if self.rank in holders:
                run = list(group)
                pieces.append(Piece(name, count * size, run[0] * size, len(run) * size, holders))
        return pieces


def _holders_of(kv: int, runs: list[range], group: int) -> tuple[int, ...]:
    """Returns the ranks whose run of query heads uses that KV head."""
    return tuple(rank for rank, run in enumerate(runs) if run[0] // group <= kv <= run[-1] // group)
