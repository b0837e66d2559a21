"""Packs documents into samples. Sample n follows from the seed alone, so no layout changes the data."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from .tokens.cache import PLAIN
from .tokens.corpus import Corpus


def best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """For each of `sizes`, which fall, the sample that it goes into: the fullest that still has room for it."""
    homes, rooms, by_room, opened = (
        np.empty(len(sizes), np.int64),
        list[int](),
        defaultdict[int, list[int]](list),
        0,
    )
    for number, size in enumerate(map(int, sizes)):
        if (at := bisect_left(rooms, size)) == len(rooms):
            room, home, opened = length, opened, opened + 1
        else:
            home = by_room[room := rooms[at]].pop()
            if not by_room[room]:
                del rooms[at]
        if not by_room[room - size]:
            insort(rooms, room - size)
        by_room[room - size].append(home)
        homes[number] = home
    return homes


class Packed:
    """An endless sequence of samples, each of documents that fill up to `length` tokens."""

    corpus: Corpus
    length: int
    per_epoch: int
    filled: int  # tokens in an epoch's samples

    def documents_in(self, number: int) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def describe(self, names: Sequence[str]) -> list[str]:
        """A line for each data set of a mix."""
        return []

    def tokens_in(self, numbers: Sequence[int]) -> int:
        """How many tokens the samples have, without their padding."""
        return sum(len(part) for number in numbers for part in self.documents_in(number))

    def batch(self, numbers: Sequence[int], rows: int) -> np.ndarray:
        """[3, rows, length]: ids, positions and labels. Rows past `numbers` are empty.

        Positions restart with each document, which keeps documents from seeing one another.
        """
        tokens, positions = (
            np.full((rows, self.length), ~0),
            np.zeros((rows, self.length), np.int64),
        )
        for row, number in enumerate(numbers):
            at = 0
            for part in self.documents_in(number):
                tokens[row, at : at + len(part)], positions[row, at : at + len(part)] = (
                    part,
                    np.arange(len(part)),
                )
                at += len(part)
        return np.stack(
            [
                np.maximum(tokens, ~tokens),
                positions,
                np.where((tokens >= 0) & (positions > 0), tokens, -100),
            ]
        )


class Samples(Packed):
    """Plain text is shuffled, put end to end and cut into samples. Examples stay whole, and are packed by best fit.

    An example that is longer than a sample loses its end, and is left out if nothing learnt remains. Each epoch deals
    the examples of one size anew among that size's places, and shuffles the samples. With no seed, nothing moves.
    """

    def __init__(self, corpus: Corpus, length: int, seed: int | None) -> None:
        self.corpus, self.length, self.seed, self._epoch = corpus, length, seed, -1
        lengths, onsets = corpus.lengths(), corpus.onsets()
        self._plain, self._kept = (
            np.flatnonzero(onsets == PLAIN),
            np.flatnonzero((onsets != PLAIN) & (onsets < length)),
        )
        self._sizes = np.minimum(lengths[self._kept], length)
        homes = best_fit(np.sort(self._sizes)[::-1], length)
        self._places, self._firsts = (
            np.argsort(homes, kind="stable"),
            np.r_[0, np.bincount(homes).cumsum()],
        )
        self._of_text = -(-(text := int(lengths[self._plain].sum())) // length)
        self.per_epoch, self.filled = (
            self._of_text + len(self._firsts) - 1,
            text + int(self._sizes.sum()),
        )

    def _enter(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._order, self._turns = (
                epoch,
                self._plain.copy(),
                np.arange(self.per_epoch),
            )
            dealt = np.arange(len(self._kept))
            if self.seed is not None:
                random = np.random.RandomState(
                    [self.seed % 2**32, epoch]
                )  # Its stream is fixed across numpy releases.
                for each in self._order, self._turns, dealt:
                    random.shuffle(each)
            self._ends = self.corpus.lengths()[self._order].cumsum()
            self._examples = self._kept[
                dealt[np.argsort(-self._sizes[dealt], kind="stable")][self._places]
            ]

    def documents_in(self, number: int) -> Iterator[np.ndarray]:
        epoch, turn = divmod(number, self.per_epoch)
        self._enter(epoch)
        if (sample := int(self._turns[turn]) - self._of_text) >= 0:
            for example in self._examples[self._firsts[sample] : self._firsts[sample + 1]]:
                yield self.corpus.document(example)[: self.length]
            return
        at = int(self._turns[turn]) * self.length
        end, place = at + self.length, int(np.searchsorted(self._ends, at, "right"))
        while at < end and place < len(self._order):
            document = self.corpus.document(self._order[place])
            yield (part := document[at - (self._ends[place] - len(document)) :][: end - at])
            at, place = at + len(part), place + 1
