"""`domino-triton data`."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from rich.console import Console

from ..cluster.start import choose_device
from ..data.census import Census, learnt_tokens
from ..data.mixture import Mixture, pack
from ..data.packing import Packed
from ..data.tokenizer import is_tokenizer, load_tokenizer
from ..data.tokens.cache import PLAIN
from ..messages import one_line
from ..run.job import sequence_length
from ..run.settings import Settings
from ..run.sources import Sources

SHOWN = 2000  # tokens of one stretch
STYLES = {"context": "", "learnt": "green", "cut": "red"}


def _counts(samples: Packed, census: Census) -> dict[str, str]:
    corpus, length = samples.corpus, samples.length
    lengths, learnt = corpus.lengths(), learnt_tokens(samples)
    lost = corpus.tokens - sum(
        each.filled for each in (samples.sets if isinstance(samples, Mixture) else [samples])
    )
    least, median, tail, most = np.quantile(lengths, [0, 0.5, 0.99, 1], method="higher")
    plain = corpus.documents - census.examples
    fates = f"{census.cut:,} example(s) lose their end, {census.lost + census.idle:,} are left out"
    return {
        "documents": f"{corpus.documents:,}: {census.examples:,} example(s), {plain:,} of plain text",
        "tokens": f"{corpus.tokens:,}",
        "lengths": f"shortest {least:,}, median {median:,}, 99th percentile {tail:,}, longest {most:,}",
        "rows": f"{census.rows:,} of {length:,} tokens in an epoch, {census.fill:.1%} filled",
        "learnt": f"{learnt / corpus.tokens:.1%} of the tokens ({learnt:,})",
        "cut": f"{lost / corpus.tokens:.1%} of the tokens ({lost:,}): {fates}",
    }


def _stretches(document: np.ndarray, kept: int, tokenizer: Any) -> Iterator[tuple[str, str]]:
    """Each run of tokens with one fate, as a Python string, so that nothing in it can pass for a mark."""
    fates = (document >= 0).astype(np.int8)
    fates[0], fates[kept:] = 0, 2
    edges = [0, *np.flatnonzero(np.diff(fates)) + 1, len(fates)]
    for begin, end in pairwise(edges):
        ids = [max(token, ~token) for token in document[begin : min(end, begin + SHOWN)].tolist()]
        more = f" and {end - begin - SHOWN:,} more tokens" if end - begin > SHOWN else ""
        shown = (
            ids if tokenizer is None else tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        )
        yield list(STYLES)[fates[begin]], repr(shown) + more


def show_data(settings: Settings, show: int) -> None:
    sources, console = (
        Sources(settings),
        Console(markup=False, highlight=False, emoji=False, soft_wrap=True),
    )
    length = sequence_length(sources, settings.device or choose_device(None, 1, False))
    corpus = sources.data
    samples = pack(corpus, length, None)
    for name, figures in _counts(samples, census := Census.of(samples)).items():
        console.print(f"{name:10} {figures}")
    for line in samples.describe(settings.data):
        console.print(f"{'mix':10} {one_line(line)}")
    tokenizer = (
        load_tokenizer(sources.tokenizer_files)
        if show and is_tokenizer(sources.tokenizer_files)
        else None
    )
    for number, onset in enumerate(corpus.onsets()[:show]):
        document = corpus.document(number)
        kept = len(document) if onset == PLAIN else length if onset < length else 0
        console.print(f"\ndocument {number + 1}: {len(document):,} tokens")
        for fate, text in _stretches(document, kept, tokenizer):
            console.print(f"  {fate:8} {text}", style=STYLES[fate])
    census.check("--data")
