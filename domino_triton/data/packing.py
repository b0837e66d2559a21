"""Packs a corpus's documents into samples, and counts what that keeps and cuts.

A sample is one sequence of a batch. Sample n follows from the seed alone, so no layout of the
ranks changes the data.
"""

import math
import warnings
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from .tokens.cache import NO_LOSS, PLAIN_TEXT
from .tokens.corpus import Corpus


class Samples:
    """An endless series of samples, each of documents that fill up to `length` tokens."""

    corpus: Corpus
    length: int
    per_epoch: int  # samples
    epoch_tokens: int  # in those samples, without their padding

    def documents_in(self, number: int) -> Iterator[np.ndarray]:
        """Yields a sample's documents, or as much of each as it has."""
        raise NotImplementedError

    def describe(self, names: Sequence[str]) -> list[str]:
        """Returns a line for each data set of a mix."""
        return []

    def tokens_in(self, numbers: Sequence[int]) -> int:
        """Counts the samples' tokens, without their padding."""
        return sum(len(part) for number in numbers for part in self.documents_in(number))

    def batch(self, numbers: Sequence[int], sequences: int) -> np.ndarray:
        """Returns [3, sequences, length]: ids, positions and labels.

        The sequences past `numbers` are empty. Positions restart with each document, which keeps
        documents from seeing one another.
        """
        tokens = np.full((sequences, self.length), ~0)
        positions = np.zeros((sequences, self.length), np.int64)
        for sequence, number in enumerate(numbers):
            start = 0
            for part in self.documents_in(number):
                end = start + len(part)
                tokens[sequence, start:end] = part
                positions[sequence, start:end] = np.arange(len(part))
                start = end
        ids = np.maximum(tokens, ~tokens)
        labels = np.where((tokens >= 0) & (positions > 0), tokens, -100)
        return np.stack([ids, positions, labels])


def pack(corpus: Corpus, length: int, seed: int | None) -> Samples:
    """Returns a corpus's samples. With no seed, nothing is shuffled."""
    if corpus.sets:
        return MixedSamples(corpus, length, [pack(each, length, seed) for each in corpus.sets])
    return PackedSamples(corpus, length, seed)


class PackedSamples(Samples):
    """The samples of one data set.

    Plain text is shuffled, put end to end and cut into samples. Examples stay whole, and are
    packed by best fit. One that is longer than a sample loses its end, and is left out if no
    trained token remains.

    Fixed for the run:
        _texts, _examples  The numbers of the documents of each kind that are kept.
        _sizes             Of each of `_examples`, once it is cut.
        _text_samples      How many samples are of plain text. They come first before the shuffle.
        _packing           Sample after sample, its examples' indices in order of falling size.
        _sample_starts     Where each of those samples begins in `_packing`.

    Drawn anew for each `_epoch`:
        _sample_order      The shuffle of all samples.
        _text_order        The shuffle of `_texts`. `_text_ends` says where each then ends.
        _packed_examples   `_packing` as documents' numbers. Those of one size trade samples.
    """

    def __init__(self, corpus: Corpus, length: int, seed: int | None) -> None:
        self.corpus = corpus
        self.length = length
        self.seed = seed
        self._epoch = -1

        lengths = corpus.lengths()
        loss_starts = corpus.loss_starts()
        self._texts = np.flatnonzero(loss_starts == PLAIN_TEXT)
        text_tokens = int(lengths[self._texts].sum())
        self._text_samples = -(-text_tokens // length)

        self._examples = np.flatnonzero((loss_starts != PLAIN_TEXT) & (loss_starts < length))
        self._sizes = np.minimum(lengths[self._examples], length)
        sample_of = best_fit(np.sort(self._sizes)[::-1], length)
        examples_per_sample = np.bincount(sample_of)
        self._packing = np.argsort(sample_of, kind="stable")
        self._sample_starts = np.r_[0, examples_per_sample.cumsum()]

        self.per_epoch = self._text_samples + len(examples_per_sample)
        self.epoch_tokens = text_tokens + int(self._sizes.sum())

    def documents_in(self, number: int) -> Iterator[np.ndarray]:
        epoch, index = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        sample = int(self._sample_order[index])
        if sample < self._text_samples:
            yield from self._text_in(sample)
        else:
            yield from self._examples_in(sample - self._text_samples)

    def _shuffle(self, epoch: int) -> None:
        self._epoch = epoch
        self._text_order = self._texts.copy()
        self._sample_order = np.arange(self.per_epoch)
        example_order = np.arange(len(self._examples))
        if self.seed is not None:
            # RandomState's stream is fixed across numpy's releases.
            random = np.random.RandomState([self.seed % 2**32, epoch])
            for order in self._text_order, self._sample_order, example_order:
                random.shuffle(order)
        self._text_ends = self.corpus.lengths()[self._text_order].cumsum()
        by_size = example_order[np.argsort(-self._sizes[example_order], kind="stable")]
        self._packed_examples = self._examples[by_size[self._packing]]

    def _text_in(self, sample: int) -> Iterator[np.ndarray]:
        position = sample * self.length  # in all the text, end to end
        end = position + self.length
        index = int(np.searchsorted(self._text_ends, position, "right"))
        while position < end and index < len(self._text_order):
            document = self.corpus.document(self._text_order[index])
            document_start = self._text_ends[index] - len(document)
            part = document[position - document_start : end - document_start]
            yield part
            position += len(part)
            index += 1

    def _examples_in(self, sample: int) -> Iterator[np.ndarray]:
        start, end = self._sample_starts[sample : sample + 2]
        for number in self._packed_examples[start:end]:
            yield self.corpus.document(number)[: self.length]


def best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """For each of the falling `sizes`, returns its sample: the fullest that has room for it."""
    sample_of = np.empty(len(sizes), np.int64)
    samples_by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # rising: each amount of room that some sample has
    opened = 0
    for number, size in enumerate(map(int, sizes)):
        index = bisect_left(rooms, size)
        if index == len(rooms):
            room = length
            sample = opened
            opened += 1
        else:
            room = rooms[index]
            sample = samples_by_room[room].pop()
            if not samples_by_room[room]:
                del rooms[index]
        room -= size
        if not samples_by_room[room]:
            insort(rooms, room)
        samples_by_room[room].append(sample)
        sample_of[number] = sample
    return sample_of


class MixedSamples(Samples):
    """The samples of several data sets, in the shares that their weights give.

    Each sample is of one set. The sets alternate as evenly as their shares allow, and each goes
    through epochs of its own. An epoch of the mix ends when every set has been seen once, so the
    others repeat.
    """

    def __init__(self, corpus: Corpus, length: int, sets: Sequence[Samples]) -> None:
        self.corpus = corpus
        self.length = length
        self.sets = sets
        for number, samples in enumerate(self.sets, 1):
            if not samples.per_epoch:
                raise ValueError(
                    f"data set {number} of --data has nothing to train on in sequences of "
                    f"{length} tokens"
                )
        sizes = [samples.per_epoch for samples in self.sets]
        weights = [Fraction(str(weight)) for weight in corpus.weights]
        scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
        # In an epoch of the mix: each set's samples, and its own epochs.
        self.counts = [math.ceil(weight * scale) for weight in weights]
        self.passes = [count / size for count, size in zip(self.counts, sizes, strict=True)]
        self.per_epoch = sum(self.counts)
        tokens = [n * each.epoch_tokens for n, each in zip(self.passes, self.sets, strict=True)]
        self.epoch_tokens = round(sum(tokens))

    def describe(self, names: Sequence[str]) -> list[str]:
        return [
            f"{count / self.per_epoch:.1%} {name}, seen {passes:.3g} time(s) in an epoch"
            for name, count, passes in zip(names, self.counts, self.passes, strict=True)
        ]

    def documents_in(self, number: int) -> Iterator[np.ndarray]:
        index, number = self.locate(number)
        return self.sets[index].documents_in(number)

    def locate(self, number: int) -> tuple[int, int]:
        """Returns a sample's set, and its number among that set's samples."""
        # The first set takes its share of the samples, the second its share of the rest, and so on.
        remaining = self.per_epoch
        for index, count in enumerate(self.counts):
            taken_before = number * count // remaining
            if (number + 1) * count // remaining > taken_before:
                return index, taken_before
            number -= taken_before
            remaining -= count
        raise AssertionError("the last set takes every sample that is left")


@dataclass(frozen=True)
class PackingStats:
    """What a corpus comes to in samples of one length."""

    length: int
    samples: int  # in an epoch
    tokens: int  # in those samples, without their padding
    examples: int
    longest: int  # example
    cut: int  # examples that lose their end
    prompt_too_long: int  # examples left out: their first trained token lies past a sample's end
    without_loss: int  # examples left out: they have no trained token

    @classmethod
    def of(cls, samples: Samples) -> "PackingStats":
        length = samples.length
        loss_starts = samples.corpus.loss_starts()
        is_example = loss_starts != PLAIN_TEXT
        loss_starts = loss_starts[is_example]
        lengths = samples.corpus.lengths()[is_example]
        return cls(
            length=length,
            samples=samples.per_epoch,
            tokens=samples.epoch_tokens,
            examples=len(lengths),
            longest=int(lengths.max(initial=0)),
            cut=int(((lengths > length) & (loss_starts < length)).sum()),
            prompt_too_long=int(((loss_starts >= length) & (loss_starts != NO_LOSS)).sum()),
            without_loss=int((loss_starts == NO_LOSS).sum()),
        )

    @property
    def fill(self) -> float:
        """The share of the samples that is not padding."""
        return self.tokens / max(self.samples * self.length, 1)

    def check(self, flag: str) -> None:
        """Warns of what is cut or left out, and refuses if that is everything."""
        of_all = f"of the {self.examples:,} example(s) in {flag}"
        advice = f"the longest needs --seq {self.longest}"
        if not self.samples and self.prompt_too_long:
            raise ValueError(
                f"nothing is left to train on: {self.prompt_too_long:,} {of_all} have a prompt "
                f"longer than --seq {self.length}; {advice}"
            )
        if not self.samples:
            raise ValueError(
                f"nothing is left to train on: none {of_all} has a token that carries a loss"
            )
        outcomes = []
        if self.cut:
            outcomes.append(f"{self.cut:,} cut at the sequence's end")
        if self.prompt_too_long:
            outcomes.append(
                f"{self.prompt_too_long:,} left out, as the prompt alone fills the sequence"
            )
        if outcomes:
            warnings.warn(
                f"{self.cut + self.prompt_too_long:,} {of_all} are longer than "
                f"--seq {self.length}: {', and '.join(outcomes)}; {advice}",
                stacklevel=1,
            )
        if self.without_loss:
            warnings.warn(
                f"left out {self.without_loss:,} {of_all}, which have no token that carries a loss",
                stacklevel=1,
            )


def longest_example(corpus: Corpus) -> int:
    """Returns the length of the longest example that has a trained token."""
    loss_starts = corpus.loss_starts()
    has_loss = (loss_starts != PLAIN_TEXT) & (loss_starts != NO_LOSS)
    return int(corpus.lengths()[has_loss].max(initial=0))


def count_trained_tokens(samples: Samples) -> int:
    """Counts the tokens with a loss in one pass over the corpus. That reads every token."""
    corpus = samples.corpus
    block = 2**24
    count = 0
    for tokens, bounds in corpus.arrays:
        for start in range(0, len(tokens), block):
            count += _count_trained(tokens[start : start + block])
        count -= _count_trained(tokens[bounds[:-1]])  # A document's first token has no loss.
    too_long = (corpus.loss_starts() != PLAIN_TEXT) & (corpus.lengths() > samples.length)
    for number in np.flatnonzero(too_long):
        count -= _count_trained(corpus.document(int(number))[samples.length :])
    return count


def _count_trained(tokens: np.ndarray) -> int:
    return int(np.count_nonzero(tokens >= 0))
