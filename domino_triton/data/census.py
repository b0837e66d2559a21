"""What a corpus comes to in rows of one length: how much is learnt, and how much is cut."""

import warnings
from dataclasses import dataclass

import numpy as np

from .packing import Packed
from .tokens.cache import NOTHING, PLAIN
from .tokens.corpus import Corpus


@dataclass(frozen=True)
class Census:
    length: int
    rows: int  # in an epoch
    filled: int  # tokens in those rows
    examples: int
    longest: int  # example
    cut: int  # examples that lose their end
    lost: int  # examples left out, since their first learnt token lies past a row's end
    idle: int  # examples left out, since they have no learnt token

    @classmethod
    def of(cls, samples: Packed) -> "Census":
        lengths, onsets, length = samples.corpus.lengths(), samples.corpus.onsets(), samples.length
        lengths, onsets = lengths[onsets != PLAIN], onsets[onsets != PLAIN]
        return cls(
            length=length,
            rows=samples.per_epoch,
            filled=samples.filled,
            examples=len(lengths),
            longest=int(lengths.max(initial=0)),
            cut=int(((lengths > length) & (onsets < length)).sum()),
            lost=int(((onsets >= length) & (onsets != NOTHING)).sum()),
            idle=int((onsets == NOTHING).sum()),
        )

    @property
    def fill(self) -> float:
        return self.filled / max(self.rows * self.length, 1)

    def check(self, flag: str) -> None:
        """Warns of what is cut or left out, and refuses if that is everything."""
        of_all, way_out = (
            f"of the {self.examples:,} example(s) in {flag}",
            f"the longest needs --seq {self.longest}",
        )
        if not self.rows and self.lost:
            cause = f"{self.lost:,} {of_all} have a prompt longer than --seq {self.length}"
            raise ValueError(f"nothing is left to learn: {cause}; {way_out}")
        if not self.rows:
            raise ValueError(
                f"nothing is left to learn: none {of_all} has a token that carries a loss"
            )
        if self.cut or self.lost:
            fates = [
                *[f"{self.cut:,} cut at the row's end"] * bool(self.cut),
                *[f"{self.lost:,} left out, as the prompt alone fills the row"] * bool(self.lost),
            ]
            too_long = f"{self.cut + self.lost:,} {of_all} are longer than --seq {self.length}"
            warnings.warn(f"{too_long}: {', and '.join(fates)}; {way_out}", stacklevel=1)
        if self.idle:
            warnings.warn(
                f"left out {self.idle:,} {of_all}, which have no token that carries a loss",
                stacklevel=1,
            )


def longest_example(corpus: Corpus) -> int:
    """The tokens of the longest example that has something to learn."""
    onsets = corpus.onsets()
    return int(corpus.lengths()[(onsets != PLAIN) & (onsets != NOTHING)].max(initial=0))


def learnt_tokens(samples: Packed) -> int:
    """In one pass over the corpus. It reads every token, so a run does not ask."""
    corpus, block = samples.corpus, 2**24
    lengths, onsets, count = corpus.lengths(), corpus.onsets(), 0
    for tokens, bounds in corpus.arrays:
        count += sum(
            int(np.count_nonzero(tokens[at : at + block] >= 0))
            for at in range(0, len(tokens), block)
        )
        count -= int(np.count_nonzero(tokens[bounds[:-1]] >= 0))
    for number in np.flatnonzero((onsets != PLAIN) & (lengths > samples.length)):
        count -= int(np.count_nonzero(corpus.document(int(number))[samples.length :] >= 0))
    return count
