"""Records as int32 tokens. A token that carries no loss is stored as its complement, ~id."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..chats.marks import Span
from ..readers.record import Record
from ..tokenizer import NO_TOKENIZER, Files
from .cache import NOTHING, PLAIN, Batch
from .examples import Example, Examples, NoExample, Tokenized

T = TypeVar("T")
BATCH_CHARACTERS = 2**18
PIECE = 2**16  # characters; a tokenizer takes some 200 bytes for each
_SEAMS = [
    re.compile(pattern) for pattern in (r"(?<=\S)(?= \S)", r"(?<=\n)(?=\S)", r"(?=<)", r"")
]  # best first


class Tokenizing(NamedTuple):
    """All that a file's tokens depend on, besides the file."""

    tokenizer_files: Files
    vocabulary: int
    column: str | None = None  # --text-column
    fixed_stops: tuple[
        int, ...
    ] = ()  # the tokens at which generation will stop, where the run cannot add to them


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item) + 64) >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Piece(NamedTuple):
    """Of an example's text. One that goes on from another is put behind a `lead`, lest it be read as a beginning."""

    number: int
    begins: int
    lead: str
    text: str


def _pieces(number: int, example: Example) -> Iterator[_Piece]:
    text, begins = example.text, 0
    while True:
        ends = len(text)
        if ends - begins > 2 * PIECE:
            seams = (seam.search(text, begins + PIECE, begins + 2 * PIECE) for seam in _SEAMS)
            ends = next(filter(None, seams)).start()
        lead = (
            ""
            if example.first and not begins
            else "a"
            if text[begins : begins + 1].isspace()
            else "\n"
        )
        yield _Piece(number, begins, lead, text[begins:ends])
        if (begins := ends) == len(text):
            return


def overlapping(offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
    """For each token, whether any of its characters lie in a span."""
    starts, ends = offsets.T
    firsts, lasts = np.array(
        [*sorted(span for span in spans if span[0] < span[1]), (2**62, 2**62)]
    ).T
    return firsts[np.searchsorted(lasts, starts, "right")] < np.maximum(ends, starts + 1)


def opening_of(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text: its BOS, or nothing."""
    marked = tokenizer("a")["input_ids"]
    return marked[: marked.index(tokenizer("a", add_special_tokens=False)["input_ids"][0])]


def check_vocabulary(ids: np.ndarray, vocabulary: int, where: str) -> None:
    if (highest := np.maximum(ids, ~ids).max(initial=0)) >= vocabulary:
        raise ValueError(
            f"{where}: token {highest} is outside the model's vocabulary of {vocabulary}"
        )


class Encoder:
    """Called with a batch of records, in whichever process. Records that are all tokens need no tokenizer."""

    def __init__(self, tokenizer: Any, how: Tokenizing) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = how.vocabulary
        self.fixed_stops = how.fixed_stops
        self.examples = Examples(tokenizer, how.column)
        self.closing: list[int] = []
        self._special: set[int] = set()
        self._control: set[int] = (
            set()
        )  # the special tokens, and the other added ones that a template spells out
        self._usual: set[int] = set()  # those that stand around plain text too
        if tokenizer is None:
            return
        self.opening = opening_of(tokenizer)
        self.closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        added, templates = (
            tokenizer.added_tokens_decoder.items(),
            str(tokenizer.chat_template or ""),
        )
        self._special = {number for number, token in added if token.special}
        self._control = self._special | {
            n for n, token in added if token.content.strip() and token.content in templates
        }
        self._usual = {*self.opening, *self.closing}
        self.leads = {
            lead: tokenizer(lead, add_special_tokens=False)["input_ids"] for lead in ("", "a", "\n")
        }

    def _bare(self, example: Example) -> Example:
        """Less the EOS at its end, which `_framed` adds, and any BOS at its start that is one too many."""
        if example.templated:
            return example
        text, bos, eos = example.text, self.tokenizer.bos_token, self.tokenizer.eos_token
        ends, begins = len(text), 0
        if eos and example.last and (bare := text.rstrip()).endswith(eos):
            ends = len(bare)
            while bare.endswith(eos, 0, ends):
                ends -= len(eos)
        while bos and example.first and text.startswith(bos if self.opening else 2 * bos, begins):
            begins += len(bos)
        spans = example.learnt and [
            (max(first - begins, 0), last - begins) for first, last in example.learnt
        ]
        return example._replace(text=text[begins:ends], learnt=spans)

    def _tokenize(
        self, pieces: list[_Piece], examples: list[Any]
    ) -> Iterator[tuple[int, np.ndarray]]:
        ranged = any(examples[piece.number].learnt is not None for piece in pieces)
        options = {
            "add_special_tokens": False,
            "return_attention_mask": False,
            "return_offsets_mapping": ranged,
        }
        encoded = self.tokenizer([piece.lead + piece.text for piece in pieces], **options)
        for at, piece in enumerate(pieces):
            skip = len(self.leads[piece.lead])
            ids = np.array(encoded["input_ids"][at][skip:], np.int32)
            if (spans := examples[piece.number].learnt) is not None:
                offsets = np.array(encoded["offset_mapping"][at][skip:], np.int64).reshape(-1, 2)
                ids = np.where(
                    overlapping(offsets + piece.begins - len(piece.lead), spans), ids, ~ids
                )
            yield piece.number, ids

    def _framed(self, example: Example, ids: np.ndarray) -> np.ndarray:
        if example.templated or (example.first and not len(ids)):
            return ids
        return np.concatenate(
            [self.opening * example.first, ids, self.closing * example.last]
        ).astype(np.int32)

    def _example(self, record: Record) -> Example | Tokenized | NoExample:
        try:
            example = self.examples.of(record)
        except RecursionError:
            raise ValueError(f"{record.where}: the record is nested too deeply") from None
        if not isinstance(example, Example):
            return example
        if self.tokenizer is None:
            raise ValueError(NO_TOKENIZER)
        return self._bare(example)

    def _with_a_fixed_stop(self, ids: np.ndarray) -> np.ndarray:
        """A chat whose last reply goes on to a token at which generation stops, if it does not end in one."""
        learnt = np.flatnonzero(ids >= 0)
        if not len(learnt) or np.isin(ids[learnt[-2:]], self.fixed_stops).any():
            return ids
        return np.insert(ids, learnt[-1] + 1, self.fixed_stops[0])

    def _add(self, batch: Batch, example: Example | Tokenized, ids: np.ndarray) -> None:
        """Adds a document, or a part of one. An empty one is left out."""
        first, last = (
            (True, True) if isinstance(example, Tokenized) else (example.first, example.last)
        )
        if first and not len(ids):
            return
        check_vocabulary(ids, self.vocabulary, example.where)
        if example.learnt is None:
            batch.add(ids, PLAIN, last)
            return
        control = self._control.intersection(np.maximum(ids, ~ids).tolist())
        if isinstance(example, Example) and example.templated:
            batch.control |= control
            if self.fixed_stops:
                ids = self._with_a_fixed_stop(ids)
        else:
            batch.control |= control - self._usual
        learnt = np.flatnonzero(
            ids[1:] >= 0
        )  # Nothing comes before a document's first token, so it is never learnt.
        batch.add(ids, learnt[0] + 1 if len(learnt) else NOTHING, last)

    def __call__(self, records: list[Record]) -> Batch:
        examples, batch = [self._example(each) for each in records], Batch()
        pieces = (
            p
            for n, example in enumerate(examples)
            if isinstance(example, Example)
            for p in _pieces(n, example)
        )
        parts = (
            part
            for some in in_batches(pieces, lambda p: len(p.text))
            for part in self._tokenize(some, examples)
        )
        made = {
            n: np.concatenate([ids for _, ids in own])
            for n, own in groupby(parts, lambda part: part[0])
        }
        for number, example in enumerate(examples):
            if isinstance(example, NoExample):
                batch.note(example.why, example.where)
            elif isinstance(example, Example):
                if example.stops:
                    batch.stops.update(self.tokenizer.convert_tokens_to_ids(list(example.stops)))
                self._add(batch, example, self._framed(example, made[number]))
            elif example.learnt is None or example.learnt.all():
                self._add(batch, example, example.ids)
            else:
                ending = example.ids[example.learnt][-2:]  # A "\n" may follow the stop.
                batch.stops |= self._special.intersection(ending.tolist())
                self._add(batch, example, np.where(example.learnt, example.ids, ~example.ids))
        return batch
