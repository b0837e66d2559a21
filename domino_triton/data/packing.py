"""Packs documents end to end into samples. Sample n follows from the seed alone, so no layout changes the data."""

from collections.abc import Sequence

import numpy as np

from .corpus import Corpus


class Samples:
    """Each epoch shuffles the documents, cuts them into samples, and shuffles those. With no seed, nothing moves."""

    def __init__(self, corpus: Corpus, length: int, seed: int | None) -> None:
        self.corpus, self.length, self.seed = corpus, length, seed
        self.per_epoch, self._epoch = -(-corpus.tokens // length), -1

    def _enter(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._order, self._turns = epoch, np.arange(self.corpus.documents), np.arange(self.per_epoch)
            if self.seed is not None:
                random = np.random.RandomState([self.seed % 2**32, epoch])  # Its stream is fixed across numpy releases.
                random.shuffle(self._order)
                random.shuffle(self._turns)
            self._ends = self.corpus.lengths()[self._order].cumsum()

    def _fill(self, number: int, tokens: np.ndarray, positions: np.ndarray) -> None:
        epoch, turn = divmod(number, self.per_epoch)
        self._enter(epoch)
        begin, filled = int(self._turns[turn]) * self.length, 0
        place = int(np.searchsorted(self._ends, begin, "right"))
        while filled < self.length and place < len(self._order):
            document = self.corpus.document(self._order[place])
            part = document[begin + filled - (self._ends[place] - len(document)) :][: self.length - filled]
            tokens[filled : filled + len(part)], positions[filled : filled + len(part)] = part, np.arange(len(part))
            filled, place = filled + len(part), place + 1

    def batch(self, numbers: Sequence[int], rows: int) -> np.ndarray:
        """[3, rows, length]: ids, positions and labels. Rows past `numbers` are empty.

        Positions restart with each document, which keeps documents from seeing one another.
        """
        tokens, positions = np.full((rows, self.length), ~0), np.zeros((rows, self.length), np.int64)
        for row, number in enumerate(numbers):
            self._fill(number, tokens[row], positions[row])
        return np.stack(
            [np.maximum(tokens, ~tokens), positions, np.where((tokens >= 0) & (positions > 0), tokens, -100)]
        )
