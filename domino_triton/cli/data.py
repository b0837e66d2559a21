"""`domino-triton data`: counts a corpus, and shows what becomes of its first documents."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from rich.console import Console

from ..cluster.start import choose_device
from ..data.packing import MixedSamples, PackingStats, Samples, count_trained_tokens
from ..data.pairs import TOO_LONG, PairSamples, PairStats
from ..data.tokenizer import can_load_tokenizer, load_tokenizer
from ..data.tokens.cache import PLAIN_TEXT
from ..data.tokens.corpus import Corpus
from ..messages import one_line
from ..run.job import samples_of, sequence_length, stats_of
from ..run.settings import Settings
from ..run.sources import RunSources

MOST_SHOWN = 2000  # tokens of one stretch
CONTEXT, TRAINED, CUT = range(3)  # what becomes of a token
LABELS = {CONTEXT: "context", TRAINED: "learnt", CUT: "cut"}
STYLES = {CONTEXT: "", TRAINED: "green", CUT: "red"}

Shown = tuple[str, np.ndarray, int]  # a title, a document, and how many of its tokens are kept


def show_data(settings: Settings, show: int) -> None:
    """Prints the counts, and then the first `show` documents or pairs."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    sources = RunSources(settings)
    length = sequence_length(sources, settings.device or choose_device(None, 1, False))
    samples = samples_of(sources.data, length)
    counts = _pair_counts(samples) if isinstance(samples, PairSamples) else _counts(samples)
    for name, figures in counts.items():
        console.print(f"{name:10} {figures}")
    for line in samples.describe(settings.data):
        console.print(f"{'mix':10} {one_line(line)}")

    tokenizer = None
    if show and can_load_tokenizer(sources.tokenizer_files):
        tokenizer = load_tokenizer(sources.tokenizer_files)
    shown = _pairs(samples, show) if isinstance(samples, PairSamples) else _documents(samples, show)
    for title, document, kept in shown:
        console.print(f"\n{title}: {len(document):,} tokens")
        for use, text in _stretches(document, kept, tokenizer):
            console.print(f"  {LABELS[use]:8} {text}", style=STYLES[use])
    stats_of(samples).check("--data")
    if isinstance(samples, PairSamples) and sources.eval_data:
        held_out = samples_of(sources.eval_data, length, trained_on=sources.data)
        stats_of(held_out).check("--eval-data")


def _documents(samples: Samples, count: int) -> Iterator[Shown]:
    corpus = samples.corpus
    for number, loss_start in enumerate(corpus.loss_starts()[:count]):
        document = corpus.document(number)
        if loss_start == PLAIN_TEXT:
            kept = len(document)
        else:
            kept = samples.length if loss_start < samples.length else 0
        yield f"document {number + 1}", document, kept


def _pairs(samples: PairSamples, count: int) -> Iterator[Shown]:
    for pair, outcome in enumerate(samples.outcomes[:count]):
        kept = 0 if outcome == TOO_LONG else samples.length
        for number, side in enumerate(("chosen", "rejected"), 2 * pair):
            yield f"pair {pair + 1}, {side}", samples.corpus.document(number), kept


def _lengths(corpus: Corpus) -> str:
    least, median, tail, most = np.quantile(corpus.lengths(), [0, 0.5, 0.99, 1], method="higher")
    return f"shortest {least:,}, median {median:,}, 99th percentile {tail:,}, longest {most:,}"


def _pair_counts(samples: PairSamples) -> dict[str, str]:
    corpus = samples.corpus
    stats = PairStats.of(samples)
    chosen, rejected = (corpus.lengths() - corpus.loss_starts()).reshape(-1, 2).T
    return {
        "pairs": f"{stats.pairs:,}, and {stats.samples:,} in an epoch",
        "tokens": f"{corpus.tokens:,}",
        "lengths": _lengths(corpus),
        "replies": (
            f"on average {chosen.mean():,.1f} tokens if chosen, and {rejected.mean():,.1f} if "
            f"rejected; the chosen is longer in {(chosen > rejected).mean():.1%}"
        ),
        "cut": (
            f"at {stats.length:,} tokens, {stats.cut:,} pair(s) lose their end, "
            f"{stats.too_long:,} are left out"
        ),
    }


def _counts(samples: Samples) -> dict[str, str]:
    corpus = samples.corpus
    stats = PackingStats.of(samples)
    total = corpus.tokens
    plain = corpus.documents - stats.examples
    trained = count_trained_tokens(samples)
    sets = samples.sets if isinstance(samples, MixedSamples) else [samples]
    lost = total - sum(each.epoch_tokens for each in sets)
    left_out = stats.prompt_too_long + stats.without_loss
    return {
        "documents": (
            f"{corpus.documents:,}: {stats.examples:,} example(s), {plain:,} of plain text"
        ),
        "tokens": f"{total:,}",
        "lengths": _lengths(corpus),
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
