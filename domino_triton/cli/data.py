"""`domino-triton data`: counts a corpus, and shows what becomes of its first documents."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from rich.console import Console

from ..cluster.start import choose_device
from ..data.packing import MixedSamples, PackingStats, Samples, count_trained_tokens, pack
from ..data.tokenizer import can_load_tokenizer, load_tokenizer
from ..data.tokens.cache import PLAIN_TEXT
from ..messages import one_line
from ..run.job import sequence_length
from ..run.settings import Settings
from ..run.sources import RunSources

MOST_SHOWN = 2000  # tokens of one stretch
CONTEXT, TRAINED, CUT = range(3)  # what becomes of a token
LABELS = {CONTEXT: "context", TRAINED: "learnt", CUT: "cut"}
STYLES = {CONTEXT: "", TRAINED: "green", CUT: "red"}


def show_data(settings: Settings, show: int) -> None:
    """Prints the counts, and then the first `show` documents."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    sources = RunSources(settings)
    length = sequence_length(sources, settings.device or choose_device(None, 1, False))
    corpus = sources.data
    samples = pack(corpus, length, None)
    stats = PackingStats.of(samples)
    for name, figures in _counts(samples, stats).items():
        console.print(f"{name:10} {figures}")
    for line in samples.describe(settings.data):
        console.print(f"{'mix':10} {one_line(line)}")

    tokenizer = None
    if show and can_load_tokenizer(sources.tokenizer_files):
        tokenizer = load_tokenizer(sources.tokenizer_files)
    for number, loss_start in enumerate(corpus.loss_starts()[:show]):
        document = corpus.document(number)
        if loss_start == PLAIN_TEXT:
            kept = len(document)
        else:
            kept = length if loss_start < length else 0
        console.print(f"\ndocument {number + 1}: {len(document):,} tokens")
        for use, text in _stretches(document, kept, tokenizer):
            console.print(f"  {LABELS[use]:8} {text}", style=STYLES[use])
    stats.check("--data")


def _counts(samples: Samples, stats: PackingStats) -> dict[str, str]:
    corpus = samples.corpus
    total = corpus.tokens
    plain = corpus.documents - stats.examples
    least, median, tail, most = np.quantile(corpus.lengths(), [0, 0.5, 0.99, 1], method="higher")
    trained = count_trained_tokens(samples)
    sets = samples.sets if isinstance(samples, MixedSamples) else [samples]
    lost = total - sum(each.epoch_tokens for each in sets)
    left_out = stats.prompt_too_long + stats.without_loss
    return {
        "documents": (
            f"{corpus.documents:,}: {stats.examples:,} example(s), {plain:,} of plain text"
        ),
        "tokens": f"{total:,}",
        "lengths": (
            f"shortest {least:,}, median {median:,}, 99th percentile {tail:,}, longest {most:,}"
        ),
        "rows": (
            f"{stats.samples:,} of {stats.length:,} tokens in an epoch, {stats.fill:.1%} filled"
        ),
        "learnt": f"{trained / total:.1%} of the tokens ({trained:,})",
        "cut": (
            f"{lost / total:.1%} of the tokens ({lost:,}): "
            f"{stats.cut:,} example(s) lose their end, {left_out:,} are left out"
        ),
    }


def _stretches(document: np.ndarray, kept: int, tokenizer: Any) -> Iterator[tuple[int, str]]:
    """Yields each run of tokens that has one use, and its text.

    The text is quoted as a Python string, so that nothing in it can pass for a label.
    """
    uses = np.where(document >= 0, np.int8(TRAINED), np.int8(CONTEXT))
    uses[0] = CONTEXT
    uses[kept:] = CUT
    changes = np.flatnonzero(np.diff(uses)) + 1
    for start, end in pairwise([0, *changes, len(uses)]):
        tokens = document[start:end]
        ids = [max(token, ~token) for token in tokens[:MOST_SHOWN].tolist()]
        if tokenizer is None:
            text = repr(ids)
        else:
            text = repr(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        if len(tokens) > MOST_SHOWN:
            text += f" and {len(tokens) - MOST_SHOWN:,} more tokens"
        yield int(uses[start]), text
