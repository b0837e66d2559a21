"""Draws a run's samples from several data sets, in the shares that their weights give."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from .packing import Packed, Samples
from .tokens.corpus import Corpus


class Mixture(Packed):
    """Each sample is of one data set. An epoch ends when every set has been seen once, so the others repeat.

    The sets take turns as evenly as their shares allow, and each goes through epochs of its own.
    """

    def __init__(self, corpus: Corpus, length: int, seed: int | None) -> None:
        self.corpus = corpus
        self.length = length
        self.sets = [Samples(each, length, seed) for each in corpus.sets]
        for number, samples in enumerate(self.sets, 1):
            if not samples.per_epoch:
                raise ValueError(
                    f"data set {number} of --data has nothing to learn in rows of {length} tokens"
                )
        weights = [Fraction(str(weight)) for weight in corpus.weights]
        scale = max(
            samples.per_epoch / weight for samples, weight in zip(self.sets, weights, strict=True)
        )
        self.counts = [
            math.ceil(weight * scale) for weight in weights
        ]  # of each set's samples in an epoch
        self.per_epoch = sum(self.counts)
        self.passes = [
            count / each.per_epoch for count, each in zip(self.counts, self.sets, strict=True)
        ]
        self.filled = round(
            sum(passes * each.filled for passes, each in zip(self.passes, self.sets, strict=True))
        )

    def describe(self, names: Sequence[str]) -> list[str]:
        return [
            f"{count / self.per_epoch:.1%} {name}, seen {passes:.3g} time(s) in an epoch"
            for name, count, passes in zip(names, self.counts, self.passes, strict=True)
        ]

    def documents_in(self, number: int) -> Iterator[np.ndarray]:
        """The first set takes its share of the turns, the second its share of those that are left, and so on."""
        remaining = self.per_epoch
        for samples, count in zip(self.sets, self.counts, strict=True):
            taken = number * count // remaining  # before this turn
            if (number + 1) * count // remaining > taken:
                return samples.documents_in(taken)
            number -= taken
            remaining -= count
        raise AssertionError("the last set takes every turn that is left")


def pack(corpus: Corpus, length: int, seed: int | None) -> Packed:
    return Mixture(corpus, length, seed) if corpus.sets else Samples(corpus, length, seed)
