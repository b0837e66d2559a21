"""Where a resumed run stands in its data.

A checkpoint counts the samples seen, which means something only among the same samples. So it also
names the data, the seed, the samples' length and the version of the rules that made them. Under
today's rules, all of those must be as they were. A run that was saved under older rules goes on
exactly if it gets the same samples, and otherwise from the same share of its epoch.
"""

import math
import re
import zlib
from bisect import bisect_left
from typing import Any, NamedTuple

from ..data.packing import pack
from ..data.tokens.cache import PLAIN_TEXT
from ..data.tokens.corpus import Corpus
from ..models.configs import config_from_settings
from ..models.multimodal import WHOLE_CONFIG
from ..training.manifest import Manifest
from ..training.muon import MuonAndAdamW
from .run_folder import RunFolder
from .schedules import rate_factor
from .settings import LARGE, SETTINGS_FILE, Settings, read_toml

DATA_RULES = 4
# Endings of the names in a config that do not bear on what an exported model's weights compute.
_INCIDENTAL = re.compile(
    r"(token_id|dtype|_path|architectures|_version|use_cache|pdrop|dropout|initializer_range"
    r"|router_logits|loss_coef)$"
)


class DataPosition(NamedTuple):
    step: int = 0
    samples: int = 0  # seen so far, among today's samples
    converted: bool = False  # whether those are not the checkpoint's samples


def check_same_run(checkpoint: Manifest, settings: Settings, config: Any) -> None:
    """Refuses what a resumed run may not change, as far as that shows before the data is read."""
    objective = checkpoint.state["extra"].get("objective", "sft")
    if objective != settings.objective:
        raise ValueError(
            f"{checkpoint.folder} is of a run with --objective {objective}, and a resumed run "
            "keeps that; start a new run, with this one's export as its --model"
        )
    lora_rank = _adapter_settings(checkpoint).get("r")
    if lora_rank != settings.lora:
        had = f"--lora {lora_rank}" if lora_rank else "no --lora"
        raise ValueError(
            f"{checkpoint.folder} is of a run with {had}, and a resumed run keeps that; "
            "start a new run"
        )
    is_muon = checkpoint.state["optimizer"]["class"] == MuonAndAdamW.__name__
    optimizer = "muon" if is_muon else "adamw"
    if optimizer != settings.optimizer:
        raise ValueError(
            f"{checkpoint.folder} is of a run with --optimizer {optimizer}, "
            "and a resumed run keeps that; start a new run"
        )
    saved = config_from_settings(checkpoint.state["config"]).to_dict()
    now = config.to_dict()
    for each in saved, now:  # The checkpoint's vision tower must fit the config too.
        if WHOLE_CONFIG in each:
            each["vision_config"] = each.pop(WHOLE_CONFIG).get("vision_config")
    for name in sorted(saved.keys() & now.keys(), key=lambda name: (name != "model_type", name)):
        if saved[name] != now[name] and not _INCIDENTAL.search(name):
            flag = "--model, with its --set," if settings.set else "--model"
            raise ValueError(
                f"{flag} differs from that of {checkpoint.folder}: {name} is {saved[name]!r} "
                f"there, and {now[name]!r} here; start a new run"
            )
    _check_same(checkpoint, "seed", settings.seed, "--seed")
    if _data_rules(checkpoint) == DATA_RULES and settings.seq:
        _check_same(checkpoint, "seq", settings.seq, "--seq")


def position_in(
    checkpoint: Manifest,
    corpus: Corpus,
    seq: int,
    per_epoch: int,
    folder: RunFolder,
) -> DataPosition:
    """Returns the checkpoint's position among today's samples, `per_epoch` of them an epoch."""
    saved = checkpoint.state["extra"]
    if _data_rules(checkpoint) == DATA_RULES:
        _check_same(checkpoint, "seq", seq, "--seq")
        the_data = "--data, or its weights, tokenizer or chat template,"
        _check_same(checkpoint, "data", corpus.fingerprint, the_data)
    if _has_same_samples(checkpoint, corpus, seq):
        return DataPosition(saved["step"], saved["samples"])
    epochs = saved["samples"] / _per_epoch_when_saved(checkpoint, corpus, folder)
    return DataPosition(saved["step"], round(epochs * per_epoch), converted=True)


def trained_tokens_in(checkpoint: Manifest) -> list[int]:
    """Returns the tokens whose embeddings the checkpoint's adapter trains."""
    by_module = _adapter_settings(checkpoint).get("trainable_token_indices") or {}
    return next(iter(by_module.values()), [])


def _adapter_settings(checkpoint: Manifest) -> dict[str, Any]:
    return checkpoint.state.get("adapter") or {}


def _data_rules(checkpoint: Manifest) -> int:
    rules = checkpoint.state["extra"].get("data_rules", 1)
    if rules > DATA_RULES:
        raise ValueError(
            f"the run's data rules have version {rules}, and this release has {DATA_RULES}; upgrade"
        )
    return rules


def _check_same(checkpoint: Manifest, name: str, value: int, what: str) -> None:
    if checkpoint.state["extra"][name] != value:
        raise ValueError(
            f"{what} differs from that of {checkpoint.folder}, "
            "so its position in the data means nothing"
        )


def _has_same_samples(checkpoint: Manifest, corpus: Corpus, seq: int) -> bool:
    saved = checkpoint.state["extra"]
    if saved["seq"] != seq:
        return False
    if _data_rules(checkpoint) > 1:
        return saved["data"] == corpus.fingerprint
    # Version 1 summed only the tokens, and packed examples as it did text.
    fingerprint = zlib.crc32(repr([each["checksum"] for each in corpus.summaries]).encode())
    if saved["data"] != fingerprint or corpus.sets:
        return False
    return bool((corpus.loss_starts() == PLAIN_TEXT).all())


def _per_epoch_when_saved(checkpoint: Manifest, corpus: Corpus, folder: RunFolder) -> float:
    """Returns the samples in an epoch under the checkpoint's rules.

    Versions 1 and 2 did not store that, so there it is an estimate.
    """
    saved = checkpoint.state["extra"]
    if "rows" in saved:
        return saved["rows"]
    if _data_rules(checkpoint) == 1:
        return math.ceil(corpus.tokens / saved["seq"])
    estimate = max(pack(corpus, saved["seq"], None).per_epoch, 1)
    run = Settings(**read_toml(folder.path / SETTINGS_FILE))
    if not run.epochs:
        return estimate
    steps = _planned_steps(run, checkpoint, folder)
    if not steps:
        return estimate
    # These bound the whole run's samples. Its last step took from one sample to a batch.
    most = saved["samples"] + (steps - saved["step"]) * run.batch
    least = max(most - run.batch + 1, saved["samples"])
    return min(max(estimate, least / run.epochs), most / run.epochs)


def _planned_steps(run: Settings, checkpoint: Manifest, folder: RunFolder) -> int | None:
    """Returns how many steps a run was to take, if it has finished or its learning rate tells."""
    step = checkpoint.state["extra"]["step"]
    if folder.finished(step, evaluated=False):
        return step
    saved_factor = checkpoint.state["optimizer"]["groups"][0]["lr"] / (run.lr or math.inf)

    def factor(steps: int) -> float:
        # It rises with the run's length, once the rate has begun to fall.
        return rate_factor(run.schedule, step, run.warmup or 0, steps)

    if not factor(step) - 1e-6 < saved_factor < factor(LARGE) - 1e-5:
        return None
    return bisect_left(range(LARGE), saved_factor - 1e-7, lo=step, key=factor)
