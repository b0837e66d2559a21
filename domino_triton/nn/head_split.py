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

        all_heads, heads   The layout of the whole model, and of this rank.
        key_columns        Where the keys lie in a packed row, as do the `value_columns`.
        packed_width       The columns of a packed row.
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
    ) -> None:
        runs = split_evenly(all_heads.queries, ranks, "heads", unit=1)
        heads = all_heads._replace(queries=len(runs[rank]), first=runs[rank].start)
        self.rank = rank
        self.all_heads = all_heads
        self.heads = heads
        self.value_size = value_size or heads.size

        query_width = heads.queries * heads.size
        key_stop = query_width + heads.kv_count * heads.size
        self.packed_width = key_stop + heads.kv_count * self.value_size
        self.output_width = heads.queries * self.value_size
        self.key_columns = slice(query_width, key_stop)
        self.value_columns = slice(key_stop, self.packed_width)

        self._holders = [_holders_of(kv, runs, heads.group) for kv in range(all_heads.kv_count)]
        self.shared = [kv for kv, holders in enumerate(self._holders) if len(holders) > 1]
        self.pieces = [
            self._query_piece("q.weight", heads.size),
            *self._kv_pieces("k.weight", heads.size),
            *self._kv_pieces("v.weight", self.value_size),
        ]

    def output_piece(self, name: str) -> Piece:
        """Returns this rank's part of a tensor that follows the columns of attention's output."""
        return self._query_piece(name, self.value_size)

    def sum_of_shared(self, columns: slice) -> Callable[..., Tensor] | None:
        """Returns `sum(gradient, tp)`, which totals the rows of shared KV heads in place.

        The gradient's rows follow these `columns` of a packed row. If those have no keys or values,
        or no head is shared, there is nothing to sum and it returns None.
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
        keys = self.key_columns
        values = self.value_columns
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
