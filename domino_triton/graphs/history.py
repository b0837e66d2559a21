"""What calls that differ only in their size have shown so far: what recurs, what follows, what memory they take."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from itertools import compress
from typing import NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from ..planning.passes import BackwardVariant, Buffers
from ..planning.program import Program, recent
from ..planning.rows import sizes_near

NEAR = 2  # A size within this factor of one that has recurred is not waited for.
HEADROOM = 1.25  # of a pool over the sizes so far, where they vary
FAMILIES_KEPT = 32


class _Sizes(NamedTuple):
    launched: set[int]
    recurred: set[int]


class History:
    """A family is those of the calls that also agree in what only their graphs depend on, such as a temperature."""

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        self.families: OrderedDict[Hashable, _Sizes] = OrderedDict()
        self.latest: dict[
            bool, BackwardVariant
        ] = {}  # These two go by whether the forward pass was outside no_sync().
        self.expected: dict[bool, BackwardVariant | None] = {}
        self.launched_backward: set[tuple[int, BackwardVariant]] = set()  # each with its size
        self.measured, self.fixed, self.by_rows = 0, Counter[str](), Counter[str]()

    def _family(self, family: Hashable) -> _Sizes:
        return recent(self.families, family, lambda: _Sizes(set(), set()), FAMILIES_KEPT)

    def recurs(self, family: Hashable, size: int, at_any_size: bool) -> bool:
        """Once sizes do, a new one among them is captured at once: launching it would need its memory a second time."""
        self.sizes.add(size)
        if size in (sizes := self._family(family)).launched:
            sizes.recurred.add(size)
        return bool(sizes.recurred if at_any_size else sizes_near(size, sizes.recurred, NEAR))

    def has_launched(self, family: Hashable, size: int, variant: BackwardVariant | None) -> bool:
        """If so, a capture of those passes meets no kernel that has not been loaded."""
        return size in self._family(family).launched and (
            variant is None or (size, variant) in self.launched_backward
        )

    def launched(self, family: Hashable, program: Program, buffers: Buffers) -> None:
        """Notes the bytes that the forward pass has left on each lane. The main output comes with a gradient."""
        self._family(family).launched.add(program.call.size)
        if program.call.size <= self.measured:
            return
        schedule, counted = program.forward(), set[int]()
        chunked = {
            name for step in schedule.steps if step.op.chunk is not None for name in step.op.writes
        }
        usual = BackwardVariant.usual(program)
        with_gradient = set(compress(program.outputs, usual.given if usual else ()))
        self.measured, self.fixed, self.by_rows = program.call.size, Counter(), Counter()
        for name in sorted(buffers.keys() & schedule.homes.keys()):
            for leaf in pytree.tree_leaves(buffers[name]):
                if (
                    isinstance(leaf, Tensor)
                    and (storage := leaf.untyped_storage()).data_ptr() not in counted
                ):
                    counted.add(storage.data_ptr())
                    total = self.by_rows if name in chunked else self.fixed
                    total[schedule.homes[name]] += storage.nbytes() * (
                        2 if name in with_gradient else 1
                    )

    def followed_by(self, synced: bool, variant: BackwardVariant) -> None:
        """A backward pass is expected again unless it differs from the one before it."""
        self.expected[synced] = variant if self.latest.get(synced, variant) == variant else None
        self.latest[synced] = variant

    def capacity(self, size: int) -> int:
        """The rows that a pool should hold, if it is made for a call of this size."""
        near = sizes_near(size, self.sizes, NEAR)
        return int(max(near) * HEADROOM) if len(near) > 1 else size

    def slabs(self, rows: int) -> Counter[str]:
        return self.fixed + Counter(
            {lane: size * rows // self.measured for lane, size in self.by_rows.items()}
        )
