"""Deals a corpus's preference pairs out as samples, and counts what that keeps and cuts.

Documents 2n and 2n + 1 are pair n's chosen and rejected side. A sample is one pair. Each side has a
row of the batch to itself, so that the model finds the prompt that they share.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .packing import MixedSamples, Samples
from .tokens.corpus import Corpus

# What becomes of a pair
WHOLE, CUT, TOO_LONG, TRAINED_ON = range(4)


class PairSamples(Samples):
    """An endless series of pairs, whose sides have up to `length` tokens."""

    outcomes: np.ndarray  # [pairs]: what becomes of each pair of the corpus

    def pair_at(self, number: int) -> int:
        """Returns which of the corpus's pairs a sample is."""
        raise NotImplementedError

    def documents_in(self, number: int) -> Iterator[np.ndarray]:
        pair = self.pair_at(number)
        for document in 2 * pair, 2 * pair + 1:
            yield self.corpus.document(document)[: self.length]

    def rows(self, pairs: Sequence[int]) -> np.ndarray:
        """Returns [3, 2 * pairs, longest side]: ids, attention mask and labels.

        Rows 2n and 2n + 1 are a pair, padded on the right. With no pairs, there is an empty one.
        """
        documents = (number for pair in pairs for number in (2 * pair, 2 * pair + 1))
        sides = [self.corpus.document(number)[: self.length] for number in documents]
        shape = (max(len(sides), 2), max(map(len, sides), default=2))
        tokens = np.full(shape, ~0)
        mask = np.zeros(shape, np.int64)
        for row, side in enumerate(sides):
            tokens[row, : len(side)] = side
            mask[row, : len(side)] = 1
        return np.stack([np.maximum(tokens, ~tokens), mask, np.where(tokens >= 0, tokens, -100)])


def pair_up(
    corpus: Corpus,
    length: int,
    seed: int | None,
    trained_on: Corpus | None = None,
) -> PairSamples:
    """Returns a corpus's samples. With no seed, nothing is shuffled.

    Held-out pairs are left out if `trained_on` has their prompt.
    """
    if corpus.sets:
        return _MixedPairs(corpus, length, seed)
    return _ShuffledPairs(corpus, length, seed, trained_on)


class _ShuffledPairs(PairSamples):
    """The pairs of one data set, in a new order for each epoch.

    DPO cuts a side that is too long, as TRL does, if the sides still differ then. A reward is read
    at a side's end, so there such a pair is left out.
    """

    def __init__(
        self,
        corpus: Corpus,
        length: int,
        seed: int | None,
        trained_on: Corpus | None = None,
    ) -> None:
        self.corpus = corpus
        self.length = length
        self.seed = seed
        self._epoch = -1

        lengths = corpus.lengths().reshape(-1, 2)
        pairs = corpus.pairs
        self.outcomes = np.where(lengths.max(1) > length, TOO_LONG, WHOLE)
        if corpus.objective == "dpo":
            self.outcomes[(self.outcomes == TOO_LONG) & (pairs["difference"] < length)] = CUT
        if trained_on is not None:
            is_known = np.isin(pairs["prompt"], trained_on.pairs["prompt"])
            self.outcomes[is_known & (pairs["prompt"] != 0)] = TRAINED_ON
        self._kept = np.flatnonzero(self.outcomes <= CUT)
        self.per_epoch = len(self._kept)
        self.epoch_tokens = int(np.minimum(lengths[self._kept], length).sum())

    def pair_at(self, number: int) -> int:
        epoch, index = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = self._kept.copy()
            if self.seed is not None:
                np.random.RandomState([self.seed % 2**32, epoch]).shuffle(self._order)
        return int(self._order[index])


class _MixedPairs(PairSamples, MixedSamples):
    def __init__(self, corpus: Corpus, length: int, seed: int | None) -> None:
        self._sets = [_ShuffledPairs(each, length, seed) for each in corpus.sets]
        super().__init__(corpus, length, self._sets)
        self.outcomes = np.concatenate([each.outcomes for each in self._sets])
        self._first_pairs = np.cumsum([0, *(len(each.outcomes) for each in self._sets)])

    def pair_at(self, number: int) -> int:
        index, number = self.locate(number)
        return int(self._first_pairs[index]) + self._sets[index].pair_at(number)


@dataclass(frozen=True)
class PairStats:
    """What a corpus of pairs comes to at one length."""

    length: int
    samples: int  # in an epoch
    pairs: int
    longest: int  # side
    cut: int  # pairs of which a side loses its end
    too_long: int  # pairs left out for their length
    trained_on: int  # held-out pairs left out for their prompt
    why_too_long: str

    @classmethod
    def of(cls, samples: PairSamples) -> "PairStats":
        counts = np.bincount(samples.outcomes, minlength=TRAINED_ON + 1).tolist()
        reasons = {
            "dpo": "their sides would be the same once cut",
            "reward": "a reward is read at a reply's end",
        }
        return cls(
            length=samples.length,
            samples=samples.per_epoch,
            pairs=len(samples.outcomes),
            longest=int(samples.corpus.lengths().max()),
            cut=counts[CUT],
            too_long=counts[TOO_LONG],
            trained_on=counts[TRAINED_ON],
            why_too_long=reasons[samples.corpus.objective],
        )

    def check(self, flag: str) -> None:
        """Warns of what is cut or left out, and refuses if that is everything."""
        of_all = f"of the {self.pairs:,} pair(s) in {flag}"
        problems = []
        outcomes = [f"{self.cut:,} cut at the sequence's end"] if self.cut else []
        if self.too_long:
            outcomes.append(f"{self.too_long:,} left out, as {self.why_too_long}")
        if outcomes:
            problems.append(
                f"{self.cut + self.too_long:,} {of_all} are longer than --seq {self.length}: "
                f"{', and '.join(outcomes)}; the longest needs --seq {self.longest}"
            )
        if self.trained_on:
            problems.append(
                f"left out {self.trained_on:,} {of_all}, whose prompt is in --data too, "
                "and so is not held out"
            )
        if not self.samples:
            raise ValueError(f"nothing is left of {flag}: {'; '.join(problems)}")
        for problem in problems:
            warnings.warn(problem, stacklevel=1)
