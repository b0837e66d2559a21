"""A corpus: the documents of some files, tokenized once on all cores and then memory-mapped."""

import multiprocessing
import os
import signal
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...processes import die_with_parent
from ..fields import field_name
from ..preferences import PROMPTS
from ..readers.files import DataFile, indexed_file
from ..readers.indexed import check_indexed, open_indexed
from ..readers.records import read_records
from ..tokenizer import can_load_tokenizer, load_tokenizer
from .cache import PAIR, PLAIN_TEXT, Summary, cached, write_batches
from .encoder import Encoder, Tokenizing, in_batches
from .examples import COLUMNS

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Corpus:
    """Documents of tokens, in the form that cache.py describes.

    Its fields hold no tokens, so it can be handed to other processes. Each maps the files anew.
    """

    parts: list[Path]  # entries of the cache, and .idx files
    summaries: list[Summary]  # of each part
    # For a mix: the same parts by data set, and each set's weight.
    sets: list["Corpus"] = field(default_factory=list)
    weights: Sequence[float] = ()

    @classmethod
    def mixed(cls, sets: list["Corpus"], weights: Sequence[float]) -> "Corpus":
        parts = [part for each in sets for part in each.parts]
        summaries = [summary for each in sets for summary in each.summaries]
        return cls(parts, summaries, sets, weights)

    def __getstate__(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def fingerprint(self) -> int:
        """A checksum of the tokens, their documents and their mix, wherever the files lie."""
        contents: list[Any]
        if self.sets:
            shares = [round(weight / sum(self.weights), 12) for weight in self.weights]
            contents = [[each.fingerprint for each in self.sets], shares]
        else:
            contents = [(each["checksum"], each.get("layout")) for each in self.summaries]
        return zlib.crc32(repr(contents).encode())

    @property
    def stops(self) -> list[int]:
        """The tokens that end what the model is trained to write."""
        stops = (token for each in self.summaries for token in each.get("stops", ()))
        return list(dict.fromkeys(stops))

    @property
    def control_tokens(self) -> list[int]:
        """The chat template's own tokens, as far as the examples have them."""
        return sorted({token for each in self.summaries for token in each.get("control", ())})

    @property
    def objective(self) -> str:
        """What the documents were made for. For any but "sft", each two are a preference pair."""
        return self.summaries[0].get("objective", "sft")

    @cached_property
    def pairs(self) -> np.ndarray:
        """Each preference pair's `PAIR`."""
        return np.concatenate([np.fromfile(part / "pairs", PAIR) for part in self.parts])

    @cached_property
    def arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each part's tokens, [tokens], and its documents' bounds, [documents + 1]."""
        return [_map_part(part) for part in self.parts]

    @cached_property
    def _first_documents(self) -> np.ndarray:
        """The number of each part's first document, and the count of all documents."""
        counts = [len(bounds) - 1 for _, bounds in self.arrays]
        return np.cumsum([0, *counts])

    @property
    def tokens(self) -> int:
        return sum(len(tokens) for tokens, _ in self.arrays)

    @property
    def documents(self) -> int:
        return int(self._first_documents[-1])

    def lengths(self) -> np.ndarray:
        """Returns each document's count of tokens."""
        return np.concatenate([np.diff(bounds) for _, bounds in self.arrays])

    def loss_starts(self) -> np.ndarray:
        """Returns the position of each document's first trained token, or PLAIN_TEXT or NO_LOSS."""
        starts = []
        for part, (_, bounds) in zip(self.parts, self.arrays, strict=True):
            if part.is_dir():
                starts.append(np.fromfile(part / "onsets", "<i4"))
            else:
                starts.append(np.full(len(bounds) - 1, PLAIN_TEXT, np.int32))
        return np.concatenate(starts)

    def document(self, number: int) -> np.ndarray:
        part = int(np.searchsorted(self._first_documents, number, "right")) - 1
        tokens, bounds = self.arrays[part]
        index = number - self._first_documents[part]
        return tokens[bounds[index] : bounds[index + 1]]


def _map_part(part: Path) -> tuple[np.ndarray, np.ndarray]:
    if not part.is_dir():
        return open_indexed(part)
    return np.memmap(part / "tokens", "<i4", "r"), np.memmap(part / "bounds", "<i8", "r")


def prepare_corpus(files: Sequence[DataFile], settings: Tokenizing) -> Corpus:
    """Reads and checks everything, so that a bad record stops the run before it starts."""
    corpus = Corpus([], [])
    to_encode = [file for file in files if file.kind != "indexed"]
    for file in files:
        if file.kind == "indexed" and settings.objective != "sft":
            raise ValueError(
                f"{file.path} holds single documents, and --objective {settings.objective} needs "
                "records with 'chosen' and 'rejected'"
            )
    if to_encode:
        entry, summary = cached(
            [file.path for file in to_encode],
            _cache_key(to_encode, settings),
            partial(_write_tokens, to_encode, settings),
        )
        corpus.parts.append(entry)
        corpus.summaries.append(summary)
        for note in summary["notes"]:
            warnings.warn(note, stacklevel=1)
    for file in files:
        if file.kind == "indexed":
            corpus.parts.append(file.path)
            corpus.summaries.append(_check_indexed_once(file.path, settings.vocabulary))
    return corpus


def _cache_key(files: Sequence[DataFile], settings: Tokenizing) -> object:
    tokenizer_files = sorted(settings.tokenizer_files.items())
    checksums = [(name, zlib.crc32(data)) for name, data in tokenizer_files]
    return settings._replace(tokenizer_files={}), checksums, [file.kind for file in files]


def _check_indexed_once(index: Path, vocabulary: int) -> Summary:
    """Checks an indexed data set. Its entry in the cache only records that the check was made."""
    open_indexed(index)  # Names a missing file before the cache looks for it.
    _, summary = cached(
        [index, indexed_file(index, ".bin")],
        vocabulary,
        lambda entry: {"checksum": check_indexed(index, vocabulary)},
    )
    return summary


def _write_tokens(files: Sequence[DataFile], settings: Tokenizing, entry: Path) -> Summary:
    tokenizer = None
    if can_load_tokenizer(settings.tokenizer_files):
        tokenizer = load_tokenizer(settings.tokenizer_files)
    encoder = Encoder(tokenizer, settings)
    columns = [field_name(settings.column)] if settings.column else [*COLUMNS]
    if settings.objective != "sft":
        columns += PROMPTS
    alone = len(files) == 1
    records = (record for file in files for record in read_records(file, columns, alone))
    batches = in_batches(records, lambda record: record.size)
    try:
        summary = write_batches(map_on_all_cores(encoder, batches), entry)
    except RecursionError:  # on a record's way to a worker
        raise ValueError(
            f"a record of {files[0].path}, or of a file after it, is nested too deeply"
        ) from None
    if summary["tokens"] < 2:
        cause = f"{files[0].path} holds no text to train on"
        raise ValueError("; ".join([cause, *summary["notes"]]))
    stops = list(dict.fromkeys(summary["stops"] + encoder.closing))
    return summary | {"stops": stops, "objective": settings.objective}


# Worker processes

_WORKER_FUNCTION: ContextVar[Callable[[Any], Any]] = ContextVar("worker function")


def map_on_all_cores(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Maps a function over items, in their order and with only a few of them in memory.

    The workers are forks, so each has the loaded tokenizer at once. They never touch torch or a
    GPU.
    """
    items = iter(items)
    first_items = list(islice(items, len(os.sched_getaffinity(0))))
    workers = len(first_items)
    items = chain(first_items, items)
    if workers < 2:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (function,))
    try:
        for item in items:
            pending.append(pool.submit(_call_in_worker, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
    except BrokenProcessPool:
        raise MemoryError(
            "a process that tokenizes was killed, most likely for want of memory"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    _WORKER_FUNCTION.set(function)
    # The tokenizer's threads do not survive a fork, and each core has a worker already.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    die_with_parent()


def _call_in_worker(item: Any) -> Any:
    return _WORKER_FUNCTION.get()(item)
