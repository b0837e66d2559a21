"""Where a resumed run stands in its data.

A checkpoint counts samples, which means something only among the same rows. So it names the data, the seed, the rows'
length and the version of the rules that made them. Under today's rules, all of those must be as they were. A run
that was saved under older ones goes on exactly if it gets the same rows, and otherwise from the same share of its
epoch.
"""

import math
import re
import zlib
from bisect import bisect_left
from typing import Any, NamedTuple

from ..data.mixture import pack
from ..data.tokens.cache import PLAIN
from ..data.tokens.corpus import Corpus
from ..models.configs import config_from_settings
from ..training.manifest import Manifest
from .run_folder import RunFolder
from .schedules import rate_factor
from .settings import LARGE, SAVED, Settings, read_toml

DATA_RULES = 3
# Endings of the names in a config that do not bear on what an exported model's weights compute.
_INCIDENTAL = re.compile(
    r"(token_id|dtype|_path|architectures|_version|use_cache|pdrop|dropout|initializer_range|router_logits|loss_coef)$"
)


class Position(NamedTuple):
    step: int = 0
    samples: int = 0  # seen so far, among today's rows
    moved: bool = False  # whether those are not the rows of the checkpoint


def _rules_of(manifest: Manifest) -> int:
    rules = manifest.state["extra"].get("data_rules", 1)
    if rules > DATA_RULES:
        raise ValueError(
            f"the run's data rules have version {rules}, and this release has {DATA_RULES}; upgrade"
        )
    return rules


def _check_same(manifest: Manifest, name: str, value: int, what: str) -> None:
    if manifest.state["extra"][name] != value:
        raise ValueError(
            f"{what} differs from that of {manifest.folder}, so its place in the data means nothing"
        )


def check_same_run(manifest: Manifest, settings: Settings, config: Any) -> None:
    """Refuses what a resumed run may not change, as far as that shows before the data is read."""
    rank = (manifest.state.get("adapter") or {}).get("r")
    if rank != settings.lora:
        had = f"--lora {rank}" if rank else "no --lora"
        raise ValueError(
            f"{manifest.folder} is of a run with {had}, and a resumed run keeps that; start a new run"
        )
    saved = config_from_settings(manifest.state["config"]).to_dict()
    now = config.to_dict()
    for name in sorted(saved.keys() & now.keys(), key=lambda name: (name != "model_type", name)):
        if saved[name] != now[name] and not _INCIDENTAL.search(name):
            difference = f"{name} is {saved[name]!r} there, and {now[name]!r} here"
            raise ValueError(
                f"--model differs from that of {manifest.folder}: {difference}; start a new run"
            )
    _check_same(manifest, "seed", settings.seed, "--seed")
    if _rules_of(manifest) == DATA_RULES and settings.seq:
        _check_same(manifest, "seq", settings.seq, "--seq")


def trained_tokens(manifest: Manifest) -> list[int]:
    """The tokens whose rows the checkpoint's adapter trains."""
    by_module = (manifest.state.get("adapter") or {}).get("trainable_token_indices") or {}
    return next(iter(by_module.values()), [])


def _has_same_rows(manifest: Manifest, corpus: Corpus, seq: int) -> bool:
    saved = manifest.state["extra"]
    if _rules_of(manifest) > 1:
        return (saved["data"], saved["seq"]) == (corpus.fingerprint, seq)
    # Version 1 summed only the tokens, and packed examples as it did text.
    fingerprint = zlib.crc32(repr([each["checksum"] for each in corpus.summaries]).encode())
    return (
        (saved["data"], saved["seq"]) == (fingerprint, seq)
        and not corpus.sets
        and (corpus.onsets() == PLAIN).all()
    )


def _planned_steps(run: Settings, manifest: Manifest, folder: RunFolder) -> int | None:
    """How many steps a run was to take, if it has finished or its last learning rate tells."""
    step = manifest.state["extra"]["step"]
    if folder.finished(step, evaluated=False):
        return step
    reached = manifest.state["optimizer"]["groups"][0]["lr"] / (run.lr or math.inf)

    def factor(
        steps: int,
    ) -> float:  # It rises with the run's length, once the rate has begun to fall.
        return rate_factor(run.schedule, step, run.warmup or 0, steps)

    if not factor(step) - 1e-6 < reached < factor(LARGE) - 1e-5:
        return None
    return bisect_left(range(LARGE), reached - 1e-7, lo=step, key=factor)


def _rows_when_saved(manifest: Manifest, corpus: Corpus, folder: RunFolder) -> float:
    """The rows in an epoch under the checkpoint's rules. Versions 1 and 2 did not store that."""
    saved = manifest.state["extra"]
    if "rows" in saved:
        return saved["rows"]
    if _rules_of(manifest) == 1:
        return math.ceil(corpus.tokens / saved["seq"])
    rows = max(pack(corpus, saved["seq"], None).per_epoch, 1)
    run = Settings(**read_toml(folder.path / SAVED))
    steps = _planned_steps(run, manifest, folder) if run.epochs else None
    if not run.epochs or not steps:
        return rows
    most = (
        saved["samples"] + (steps - saved["step"]) * run.batch
    )  # The last step took from one sample to a batch.
    least = max(most - run.batch + 1, saved["samples"])
    return min(max(rows, least / run.epochs), most / run.epochs)


def position_in(
    manifest: Manifest, corpus: Corpus, seq: int, rows: int, folder: RunFolder
) -> Position:
    """The checkpoint's place among today's `rows` an epoch."""
    saved = manifest.state["extra"]
    if _rules_of(manifest) == DATA_RULES:
        _check_same(manifest, "seq", seq, "--seq")
        _check_same(
            manifest,
            "data",
            corpus.fingerprint,
            "--data, or its weights, tokenizer or chat template,",
        )
    if _has_same_rows(manifest, corpus, seq):
        return Position(saved["step"], saved["samples"])
    epochs = saved["samples"] / _rows_when_saved(manifest, corpus, folder)
    return Position(saved["step"], round(epochs * rows), moved=True)
