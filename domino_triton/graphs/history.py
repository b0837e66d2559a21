"""What calls of one kind have shown so far: what recurs, what follows, and what memory it takes."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..planning.memory import SavedBytes
from ..planning.passes import BackwardVariant, Buffers
from ..planning.program import Program, recent
from ..planning.rows import sizes_near

NEAR = 2  # A size within this factor of one that has recurred is captured at once.
HEADROOM = 1.25  # of a pool over the sizes so far, where they vary
SIGNATURES_KEPT = 32


@dataclass
class _Sizes:
    launched: set[int] = field(default_factory=set)
    recurred: set[int] = field(default_factory=set)


class History:
    """The past of one kind of call, which is calls that differ only in their size.

    A signature is whatever else a graph would freeze, such as a temperature or the weights'
    addresses. Under each signature a size is first unseen, then launched, then recurred.

    State:
        sizes              Every size so far.
        signatures         The launched and recurred sizes of the latest signatures.
        launched_backward  The sizes and variants of the backward passes that were launched.
        latest_backward    The variant of the latest backward pass.
        expected_backward  The variant to capture with a forward pass, or None while they vary.
                           These two are by whether the forward pass was outside `no_sync()`.
        saved              The memory that the largest launched forward pass has left.
    """

    def __init__(self) -> None:
        self.sizes: set[int] = set()
        self.signatures: OrderedDict[Hashable, _Sizes] = OrderedDict()
        self.launched_backward: set[tuple[int, BackwardVariant]] = set()
        self.latest_backward: dict[bool, BackwardVariant] = {}
        self.expected_backward: dict[bool, BackwardVariant | None] = {}
        self.saved = SavedBytes()

    def recurs(self, signature: Hashable, size: int, at_any_size: bool) -> bool:
        """Notes a call, and returns whether its size, or one near it, has recurred.

        A new size among recurring ones is not waited for, because launching it would need its
        memory a second time, beside the pool.
        """
        self.sizes.add(size)
        sizes = self._sizes_of(signature)
        if size in sizes.launched:
            sizes.recurred.add(size)
        if at_any_size:
            return bool(sizes.recurred)
        return bool(sizes_near(size, sizes.recurred, NEAR))

    def has_launched(self, signature: Hashable, size: int, variant: BackwardVariant | None) -> bool:
        """Whether these very passes have been launched, so that their kernels are all loaded."""
        if size not in self._sizes_of(signature).launched:
            return False
        return variant is None or (size, variant) in self.launched_backward

    def note_launch(self, signature: Hashable, program: Program, buffers: Buffers) -> None:
        """Notes a launched forward pass, which has left `buffers`."""
        size = program.call.size
        self._sizes_of(signature).launched.add(size)
        if size > self.saved.size:
            self.saved = SavedBytes.of(program, buffers)

    def note_backward(self, synced: bool, variant: BackwardVariant) -> None:
        """Notes a backward pass. It is expected again unless it differs from the one before it."""
        steady = self.latest_backward.get(synced, variant) == variant
        self.expected_backward[synced] = variant if steady else None
        self.latest_backward[synced] = variant

    def pool_capacity(self, size: int) -> int:
        """The tokens that a pool should hold, if it is made for a call of this size."""
        near = sizes_near(size, self.sizes, NEAR)
        return int(max(near) * HEADROOM) if len(near) > 1 else size

    def _sizes_of(self, signature: Hashable) -> _Sizes:
        return recent(self.signatures, signature, _Sizes, SIGNATURES_KEPT)
