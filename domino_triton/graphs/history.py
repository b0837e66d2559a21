"""What calls of one kind have shown so far: what recurs, what follows, and what memory it takes."""

import statistics
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..planning.memory import SavedBytes
from ..planning.passes import BackwardVariant, Buffers
from ..planning.program import Program, recent
from ..planning.rows import sizes_near, token_bucket

NEAR = 2  # A size within this factor of one that has recurred is captured at once.
HEADROOM = 1.25  # of a pool over the sizes so far, where they vary
SIGNATURES_KEPT = 32
SAMPLE = 24  # calls, whose sizes show which others are to be expected


@dataclass
class _Sizes:
    launched: set[int] = field(default_factory=set)
    recurred: set[int] = field(default_factory=set)


class History:
    """The past of one kind of call, which is calls that differ only in their size.

    A signature is whatever else a graph would freeze, such as a temperature or the weights'
    addresses. Under each signature a size is first unseen, then launched, then recurred.

    State:
        calls, sizes       How many there have been, and every size so far.
        signatures         The launched and recurred sizes of the latest signatures.
        launched_backward  The sizes and variants of the backward passes that were launched.
        latest_backward    The variant of the latest backward pass.
        expected_backward  The variant to capture with a forward pass, or None while they vary.
                           These two are by whether the forward pass was outside `no_sync()`.
        saved              The memory that the largest launched forward pass has left.
    """

    def __init__(self) -> None:
        self.calls = 0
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
        self.calls += 1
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

    def expected_sizes(self) -> list[int]:
        """Returns the token buckets that are likely to come, the likeliest first.

        Those are the sizes so far, and most of their range again on either side. There are none
        until the sizes have shown that they vary.
        """
        if self.calls < SAMPLE or len(self.sizes) < 3:
            return []
        least = min(self.sizes)
        most = max(self.sizes)
        margin = (most - least) * 3 // 4
        sizes = [token_bucket(max(least - margin, least // 2))]
        while token_bucket(sizes[-1] + 1) <= min(most + margin, most * HEADROOM):
            sizes.append(token_bucket(sizes[-1] + 1))
        middle = statistics.median(self.sizes)
        return sorted(sizes, key=lambda size: abs(size - middle))

    def pool_capacity(self, size: int) -> int:
        """The tokens that a pool should hold, if it is made for a call of this size."""
        near = sizes_near(size, self.sizes, NEAR)
        return int(max(near) * HEADROOM) if len(near) > 1 else size

    def _sizes_of(self, signature: Hashable) -> _Sizes:
        return recent(self.signatures, signature, _Sizes, SIGNATURES_KEPT)
