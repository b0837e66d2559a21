"""Turns records into int32 tokens. A token that carries no loss is its complement, ~id."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...models.files.tokenizer_files import Files
from ..chats.marks import Span
from ..readers.files import DataRecord
from ..stop_tokens import end_with_stop
from ..tokenizer import NO_TOKENIZER
from .cache import NO_LOSS, PLAIN_TEXT, EncodedBatch
from .examples import Parsed, RecordParser, SkippedRecord, TextExample, TokenExample
from .pair_examples import PairExample, PairParser, align_replies, first_difference

T = TypeVar("T")

BATCH_CHARACTERS = 2**18
# A long text is tokenized in stretches of one to two times so many characters, since a tokenizer
# takes some 200 bytes for each.
STRETCH = 2**16
# Where to cut it, best first: between words, after a new line, before a tag, anywhere.
_CUTS = [re.compile(cut) for cut in (r"(?<=\S)(?= \S)", r"(?<=\n)(?=\S)", r"(?=<)", r"")]

PAIR_NOT_READ = (
    "without --objective dpo or reward, only one reply is trained on in {} record(s) that also "
    "have a preference pair"
)
NO_TEMPLATE_APPLIED = (
    "the chat template is for messages, or a 'question' in place of the 'prompt'; as in TRL, it is "
    "not applied to {} pair(s) of plain text"
)


class Tokenizing(NamedTuple):
    """All that a file's tokens depend on, besides the file. Its repr is part of the cache's key."""

    tokenizer_files: Files
    vocabulary: int
    column: str | None = None  # --text-column
    # The tokens at which generation will stop, if the run cannot add to them. See stop_tokens.py.
    fixed_stops: tuple[int, ...] = ()
    objective: str = "sft"  # Any other reads preference pairs.


class _Stretch(NamedTuple):
    """A part of an example's text."""

    example: int  # its index in the batch
    start: int  # in that example's text
    # Tokenized before the text and then dropped, lest the text be read as a document's beginning.
    prefix: str
    text: str


class Encoder:
    """Encodes a batch of records, in whichever process it is called.

    Records that are all tokens need no tokenizer, so that may be None.
    """

    def __init__(self, tokenizer: Any, settings: Tokenizing) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self.parser: RecordParser | PairParser = RecordParser(tokenizer, settings.column)
        if settings.objective != "sft":
            self.parser = PairParser(tokenizer, settings.objective)
        self.opening: list[int] = []  # what stands before a document of text: a BOS, or nothing
        self.closing: list[int] = []  # what stands after it: an EOS, or nothing
        self._special: set[int] = set()
        self._control: set[int] = set()  # those, and the other added tokens that a template has
        self._prefix_lengths: dict[str, int] = {}  # in tokens
        if tokenizer is None:
            return
        self.opening = _opening_tokens(tokenizer)
        if tokenizer.eos_token_id is not None:
            self.closing = [tokenizer.eos_token_id]
        templates = str(tokenizer.chat_template or "")
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                self._special.add(token_id)
            if token.special or (token.content.strip() and token.content in templates):
                self._control.add(token_id)
        for prefix in "", "a", "\n":
            ids = tokenizer(prefix, add_special_tokens=False)["input_ids"]
            self._prefix_lengths[prefix] = len(ids)

    def __call__(self, records: list[DataRecord]) -> EncodedBatch:
        examples = [self._parse(record) for record in records]
        texts = [text for example in examples for text in _texts_of(example)]
        text_ids = iter(self._tokenize_texts(texts))
        batch = EncodedBatch()
        for example in examples:
            if isinstance(example, SkippedRecord):
                batch.skip(example.why, example.where)
            elif isinstance(example, TextExample):
                self._add_text(batch, example, next(text_ids))
            elif isinstance(example, PairExample):
                self._add_pair(batch, example, next(text_ids), next(text_ids))
            else:
                self._add_tokens(batch, example)
        return batch

    def _parse(self, record: DataRecord) -> Parsed | PairExample:
        try:
            example = self.parser.parse(record)
        except RecursionError:
            raise ValueError(f"{record.where}: the record is nested too deeply") from None
        if self.tokenizer is None and _texts_of(example):
            raise ValueError(NO_TOKENIZER)
        if isinstance(example, PairExample):
            chosen, rejected = map(self._without_bos_and_eos, _texts_of(example))
            return example._replace(chosen=chosen, rejected=rejected)
        return self._without_bos_and_eos(example) if isinstance(example, TextExample) else example

    def _without_bos_and_eos(self, example: TextExample) -> TextExample:
        """Drops what `_framed` would double: an EOS at the end, and any BOS too many."""
        if example.templated:
            return example
        text = example.text
        bos = self.tokenizer.bos_token
        eos = self.tokenizer.eos_token
        start = 0
        if bos and example.first:
            too_many = bos if self.opening else bos + bos
            while text.startswith(too_many, start):
                start += len(bos)
        end = len(text)
        if eos and example.last and text.rstrip().endswith(eos):
            end = len(text.rstrip())
            while text.endswith(eos, 0, end):
                end -= len(eos)
        spans = example.trained
        if spans:
            spans = [(max(first - start, 0), last - start) for first, last in spans]
        return example._replace(text=text[start:end], trained=spans)

    def _tokenize_texts(self, texts: list[TextExample]) -> list[np.ndarray]:
        stretches = (each for index, text in enumerate(texts) for each in _stretches(index, text))
        parts = defaultdict(list)
        for some in in_batches(stretches, lambda stretch: len(stretch.text)):
            for stretch, ids in zip(some, self._tokenize(some, texts), strict=True):
                parts[stretch.example].append(ids)
        return [np.concatenate(parts[index]) for index in range(len(texts))]

    def _tokenize(
        self,
        stretches: list[_Stretch],
        texts: list[TextExample],
    ) -> Iterator[np.ndarray]:
        has_spans = any(texts[stretch.example].trained is not None for stretch in stretches)
        encoded = self.tokenizer(
            [stretch.prefix + stretch.text for stretch in stretches],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=has_spans,
        )
        for number, stretch in enumerate(stretches):
            skipped = self._prefix_lengths[stretch.prefix]
            ids = np.array(encoded["input_ids"][number][skipped:], np.int32)
            spans = texts[stretch.example].trained
            if spans is not None:
                offsets = np.array(encoded["offset_mapping"][number][skipped:], np.int64)
                offsets = offsets.reshape(-1, 2) + stretch.start - len(stretch.prefix)
                ids = np.where(_in_spans(offsets, spans), ids, ~ids)
            yield ids

    def _framed(self, batch: EncodedBatch, example: TextExample, ids: np.ndarray) -> np.ndarray:
        """Puts any BOS and EOS around a text's tokens, checks them, and notes its stops."""
        if example.stops:
            batch.stops.update(self.tokenizer.convert_tokens_to_ids(list(example.stops)))
        if not example.templated:
            opening = self.opening if example.first else []
            closing = self.closing if example.last else []
            ids = np.concatenate([opening, ids, closing]).astype(np.int32)
        self._check_vocabulary(ids, example.where)
        return ids

    def _add_text(self, batch: EncodedBatch, example: TextExample, ids: np.ndarray) -> None:
        if example.first and not len(ids):
            return
        if example.has_pair:
            batch.note(PAIR_NOT_READ, example.where)
        ids = self._framed(batch, example, ids)
        if example.trained is None:
            batch.add(ids, PLAIN_TEXT, example.last)
        else:
            self._add_example(batch, ids, example.templated)

    def _add_pair(
        self,
        batch: EncodedBatch,
        pair: PairExample,
        chosen: np.ndarray,
        rejected: np.ndarray,
    ) -> None:
        where = pair.chosen.where
        is_rendered = pair.chosen.templated or self._control.intersection((~chosen).tolist())
        chosen = self._framed(batch, pair.chosen, chosen)
        rejected = self._framed(batch, pair.rejected, rejected)
        difference = first_difference(chosen, rejected)
        if difference is None:
            batch.skip("whose two sides are the same", where)
            return
        if self.tokenizer.chat_template and not is_rendered:
            batch.note(NO_TEMPLATE_APPLIED, where)
        if not pair.prompt_hash:
            batch.note("there is no prompt in {} pair(s)", where)
        for side in () if pair.chosen.templated else (chosen, rejected):
            side[: len(self.opening)] = np.invert(np.array(self.opening, np.int32))
        loss_start = align_replies(chosen, rejected, difference)
        batch.add(chosen, loss_start)
        batch.add(rejected, loss_start)
        batch.pairs.append((pair.prompt_hash, pair.margin, difference))

    def _add_tokens(self, batch: EncodedBatch, example: TokenExample) -> None:
        ids = example.ids
        if not len(ids):
            return
        self._check_vocabulary(ids, example.where)
        if example.trained is None:
            batch.add(ids, PLAIN_TEXT)
            return
        if not example.trained.all():
            ending = ids[example.trained][-2:]  # A "\n" may follow the stop.
            batch.stops |= self._special.intersection(ending.tolist())
        self._add_example(batch, np.where(example.trained, ids, ~ids), templated=False)

    def _add_example(self, batch: EncodedBatch, ids: np.ndarray, templated: bool) -> None:
        """Adds a document that stays whole, and notes the control tokens in it."""
        control = self._control.intersection(np.maximum(ids, ~ids).tolist())
        if not templated:  # These two stand around plain text too.
            control = control.difference(self.opening, self.closing)
        batch.control |= control
        if templated and self.settings.fixed_stops:
            ids = end_with_stop(ids, self.settings.fixed_stops)
        # Nothing comes before a document's first token, so that is never trained on.
        trained = np.flatnonzero(ids[1:] >= 0) + 1
        batch.add(ids, trained[0] if len(trained) else NO_LOSS)

    def _check_vocabulary(self, ids: np.ndarray, where: str) -> None:
        highest = np.maximum(ids, ~ids).max(initial=0)
        if highest >= self.settings.vocabulary:
            raise ValueError(
                f"{where}: token {highest} is outside the model's vocabulary of "
                f"{self.settings.vocabulary}"
            )


def in_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Groups items into lists of about `BATCH_CHARACTERS`."""
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += size_of(item) + 64
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _texts_of(example: Parsed | PairExample) -> list[TextExample]:
    if isinstance(example, PairExample):
        return [example.chosen, example.rejected]
    return [example] if isinstance(example, TextExample) else []


def _opening_tokens(tokenizer: Any) -> list[int]:
    """Returns what the tokenizer puts before a text: its BOS, or nothing."""
    framed = tokenizer("a")["input_ids"]
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    return framed[: framed.index(bare[0])]


def _stretches(index: int, example: TextExample) -> Iterator[_Stretch]:
    text = example.text
    start = 0
    while True:
        end = len(text)
        if end - start > 2 * STRETCH:
            cuts = (cut.search(text, start + STRETCH, start + 2 * STRETCH) for cut in _CUTS)
            end = next(filter(None, cuts)).start()
        if example.first and start == 0:
            prefix = ""
        elif text[start : start + 1].isspace():
            prefix = "a"
        else:
            prefix = "\n"
        yield _Stretch(index, start, prefix, text[start:end])
        if end == len(text):
            return
        start = end


def _in_spans(offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
    """For each token, returns whether any of its characters lie in a span.

    `offsets` is [tokens, 2]: where each token's characters begin and end.
    """
    token_starts, token_ends = offsets.T
    ordered = sorted(span for span in spans if span[0] < span[1])
    beyond_all = (2**62, 2**62)
    span_starts, span_ends = np.array([*ordered, beyond_all]).T
    next_span = np.searchsorted(span_ends, token_starts, "right")
    return span_starts[next_span] < np.maximum(token_ends, token_starts + 1)
