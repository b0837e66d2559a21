"""Scores completions once for each tp group, so that its ranks train on the same rewards.

A reward may be random, slow or paid for. So the group's first rank alone calls a function, or a
model of transformers'. A model of ours needs all ranks, and so does a function that says
`on_every_rank = True`; of those, the first rank's result counts.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..models.lone_rank import running_alone
from ..models.model import Model
from ..sharding.all_ranks import run_on_all
from .arguments import autocast
from .batches import is_language_model
from .checkpoint_folders import host_random_state, set_host_random_state
from .first_rank import ANY_ERROR, patient_peers
from .tokenizer import own_tokenizer
from .trl_kinds import replaced_in_trl

_ALONE = (
    "a reward function uses a model that is split over tp, and only the first rank of a tp group "
    "calls that function; set its attribute on_every_rank = True"
)


def prepare_reward_models(given: dict[str, Any]) -> None:
    """Gives each reward model of ours the tokenizer and the mode that TRL gives transformers'."""
    rewards = given.get("reward_funcs") or []
    tokenizers = given.get("reward_processing_classes")
    if tokenizers is None:
        tokenizers = [None] * len(rewards)
    tokenizers = list(tokenizers) if isinstance(tokenizers, list) else [tokenizers]
    if len(tokenizers) != len(rewards):
        return  # TRL refuses it.
    for number, model in enumerate(rewards):
        if not isinstance(model, Model):
            continue
        if is_language_model(model):
            raise TypeError(
                "a model among reward_funcs needs a score head, and this is a language model; "
                "load it with num_labels=1"
            )
        if tokenizers[number] is None:
            tokenizers[number] = own_tokenizer(model, given["args"].trust_remote_code)
        tokenizer = tokenizers[number]
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.eos_token
        model.config.pad_token_id = tokenizer.pad_token_id
        model.eval()
    given["reward_processing_classes"] = tokenizers


@dataclass(frozen=True, kw_only=True)
class _Scoring:
    """What the first rank of a tp group has found, and what that has changed on it."""

    rewards: list[list[float]]  # [completions, functions], NaN where one gave None
    metrics: dict[str, list[float]]  # from `log_metric`
    columns: dict[str, list[Any]]  # from `log_extra`
    host_random: dict[str, Any]
    torch_random: bytes


def rewards_of_all_replicas(trainer: Any, calculate: Callable[[], Tensor]) -> Tensor:
    """Returns [all replicas' completions, functions]. If any function fails, every rank raises.

    `calculate` is TRL's method, for this replica's completions.
    """
    ranks = trainer.model.ranks
    peers = patient_peers()
    prefix = f"a reward of dp replica {ranks.dp.rank} failed: "
    functions = list(trainer.reward_funcs)

    def score_on_every_rank(number: int) -> None:
        rewards = _score_by_one(trainer, number, calculate)
        functions[number] = lambda **inputs: rewards

    def score_the_rest() -> _Scoring | None:
        if ranks.tp.rank:
            return None
        with patch.object(trainer, "reward_funcs", functions), running_alone(_ALONE):
            rewards = calculate()
        return _Scoring(
            rewards=rewards.tolist(),
            metrics=dict(trainer._pending_metrics),
            columns=dict(trainer._pending_extra_logs),
            host_random=host_random_state(),
            torch_random=torch.get_rng_state().numpy().tobytes(),
        )

    with replaced_in_trl(trainer, gather=lambda own: own):
        for number, function in enumerate(trainer.reward_funcs):
            if isinstance(function, Model) or getattr(function, "on_every_rank", False):
                score = partial(score_on_every_rank, number)
                run_on_all(peers, score, prefix=prefix, errors=ANY_ERROR)
        by_rank = run_on_all(peers, score_the_rest, prefix=prefix, errors=ANY_ERROR)

    numbers = torch.tensor(peers.rank, device=ranks.device)
    first_ranks = ranks.dp.stack(ranks.tp.broadcast(numbers)).tolist()
    by_replica: list[Any] = [by_rank[rank] for rank in first_ranks]
    if ranks.tp.rank:
        _follow(trainer, by_replica[ranks.dp.rank])
    rows = [row for scoring in by_replica for row in scoring.rewards]
    return torch.tensor(rows, dtype=torch.float32, device=ranks.device)


def _score_by_one(trainer: Any, number: int, calculate: Callable[[], Tensor]) -> list[float]:
    lists = ("reward_funcs", "reward_func_names", "reward_processing_classes")
    only_that: dict[str, Any] = {name: [getattr(trainer, name)[number]] for name in lists}
    is_model = isinstance(trainer.reward_funcs[number], Model)
    precision = autocast(trainer.args) if is_model else nullcontext()
    with patch.multiple(trainer, **only_that), precision:
        return calculate()[:, 0].tolist()


def _follow(trainer: Any, scoring: _Scoring) -> None:
    """Leaves this rank as if it had called the functions.

    They may have drawn random numbers, and TRL shuffles the completions next.
    """
    trainer._pending_metrics.clear()
    trainer._pending_metrics.update(scoring.metrics)
    trainer._pending_extra_logs.clear()
    trainer._pending_extra_logs.update(scoring.columns)
    set_host_random_state(scoring.host_random)
    torch.set_rng_state(torch.frombuffer(bytearray(scoring.torch_random), dtype=torch.uint8))
