"""How attention's heads fall to the tp ranks, and how a rank's heads lie in its packed rows."""

from collections.abc import Callable
from itertools import groupby

from torch import Tensor

from ..kernels.heads import HeadLayout
from ..scheduler.collectives import Collectives
from ..sharding.placement import Piece, split_evenly


class HeadSplit:
    """One rank's query heads, and the KV heads that they use, which other ranks may hold too.

    A packed row is this rank's queries, then its keys, then its values. Queries and keys have
    `heads.size` columns a head. Values, and so attention's output, have `value_size`.

    A projected row is what the "in" projection gives. It is a packed row, except that with `gated`
    each head's query is followed by the gate of its output.

        all_heads, heads   The layout of the whole model, and of this rank.
        query_width        The queries' columns in a packed row, which has `packed_width`.
        key_columns        Where the keys lie in a packed row.
        key_rows           Where they lie in a projected row, as do the `value_rows`.
        projected_width    The columns of a projected row.
        output_width       The columns of attention's output on this rank.
        pieces             This rank's rows of "q.weight", "k.weight" and "v.weight", in order.
        shared             The model's KV heads that several ranks hold.
    """

    def __init__(
        self,
        all_heads: HeadLayout,
        rank: int,
        ranks: int,
        value_size: int | None = None,
        gated: bool = False,
    ) -> None:
        runs = split_evenly(all_heads.queries, ranks, "heads", unit=1)
        heads = all_heads._replace(queries=len(runs[rank]), first=runs[rank].start)
        self.rank = rank
        self.all_heads = all_heads
        self.heads = heads
        self.value_size = value_size or heads.size

        key_width = heads.kv_count * heads.size
        value_width = heads.kv_count * self.value_size
        self.query_width = heads.queries * heads.size
        self.packed_width = self.query_width + key_width + value_width
        self.output_width = heads.queries * self.value_size
        self.key_columns = slice(self.query_width, self.query_width + key_width)

        rows_a_head = heads.size + self.value_size if gated else heads.size
        first_key = heads.queries * rows_a_head
        self.projected_width = first_key + key_width + value_width
        self.key_rows = slice(first_key, first_key + key_width)
        self.value_rows = slice(first_key + key_width, self.projected_width)

        self._holders = [_holders_of(kv, runs, heads.group) for kv in range(all_heads.kv_count)]
        self.shared = [kv for kv, holders in enumerate(self._holders) if len(holders) > 1]
        self.pieces = [
            self._query_piece("q.weight", rows_a_head),
            *self._kv_pieces("k.weight", heads.size),
            *self._kv_pieces("v.weight", self.value_size),
        ]

    def output_piece(self, name: str) -> Piece:
        """Returns this rank's part of a tensor that follows the columns of attention's output."""
        return self._query_piece(name, self.value_size)

    def norm_pieces(self, kind: str, name: str) -> list[Piece]:
        """Returns this rank's part of a vector with a value for each column of "q" or of "k"."""
        if kind == "q":
            return [self._query_piece(name, self.heads.size)]
        return self._kv_pieces(name, self.heads.size)

    def gated_parts(self, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views gated rows as queries and gates, each [rows, heads, size], and then the rest."""
        first_key = self.key_rows.start
        by_head = self.by_head(projected[:, :first_key])
        size = self.heads.size
        return by_head[..., :size], by_head[..., size:], projected[:, first_key:]

    def packed_parts(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Views packed rows as queries, [rows, heads, size], and then the keys and values."""
        return self.by_head(packed[:, : self.query_width]), packed[:, self.query_width :]

    def by_head(self, rows: Tensor) -> Tensor:
        """Views rows that have columns for each query head as [rows, heads, size]."""
        return rows.unflatten(1, (self.heads.queries, -1))

    def sum_of_shared(self, columns: slice) -> Callable[..., Tensor] | None:
        """Returns `sum(gradient, tp)`, which totals the rows of shared KV heads in place.

        The gradient's rows follow these `columns` of a projected row. If those have no keys or
        values, or no head is shared, there is nothing to sum and it returns None.
        """
        runs = self._kv_runs(columns)
        if not runs or not self.shared:
            return None
        kv_count = self.heads.kv_count
        first = self.heads.first // self.heads.group
        # For each shared head that this rank holds: its index in `shared`, and on this rank.
        held = [(n, kv - first) for n, kv in enumerate(self.shared) if 0 <= kv - first < kv_count]

        def total(gradient: Tensor, tp: Collectives) -> Tensor:
            for rows, size in runs:
                # [keys or values or both, KV heads, values a head]
                own = gradient[rows].view(-1, kv_count, size * gradient[0].numel())
                exchanged = gradient.new_zeros(len(own), len(self.shared), own.shape[2])
                for index, kv in held:
                    exchanged[:, index] = own[:, kv]
                tp.all_reduce(exchanged)
                for index, kv in held:
                    own[:, kv] = exchanged[:, index]
            return gradient

        return total

    def _kv_runs(self, columns: slice) -> list[tuple[slice, int]]:
        """Returns where the keys and values lie within these columns, each with its head size."""
        keys = self.key_rows
        values = self.value_rows
        runs = [(keys, self.heads.size), (values, self.value_size)]
        runs = [each for each in runs if columns.start <= each[0].start < columns.stop]
        if len(runs) == 2 and self.value_size == self.heads.size:  # One all-reduce serves both.
            runs = [(slice(keys.start, values.stop), self.value_size)]
        offset = columns.start
        return [(slice(run.start - offset, run.stop - offset), size) for run, size in runs]

    def _query_piece(self, name: str, size: int) -> Piece:
        heads = self.heads
        length = self.all_heads.queries * size
        return Piece(name, length, heads.first * size, heads.queries * size, (self.rank,))

    def _kv_pieces(self, name: str, size: int) -> list[Piece]:
        """Returns a piece for each run of this rank's KV heads that have the same holders."""
        count = self.all_heads.kv_count
        pieces = []
        for holders, group in groupby(range(count), self._holders.__getitem__):
            if self.rank in holders:
                run = list(group)
                pieces.append(Piece(name, count * size, run[0] * size, len(run) * size, holders))
        return pieces


def _holders_of(kv: int, runs: list[range], group: int) -> tuple[int, ...]:
    """Returns the ranks whose run of query heads uses that KV head."""
    return tuple(rank for rank, run in enumerate(runs) if run[0] // group <= kv <= run[-1] // group)
