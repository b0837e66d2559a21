"""Lets a trainer's callback use the model on some ranks alone, or refuses it where that cannot be.

Around each event that a user's callback handles on any rank:

1. All ranks gather the updated weights. A call without labels then needs only its own tp group.
2. In the callback, each use of the model begins with a rendezvous, at which the ranks say what
   they are about to do.
3. After the callback a rank joins each further rendezvous until all ranks are done, and so sees
   what the others do alone. It takes part in a language model's calls with labels, with no tokens
   of its own. Anything else is refused on every rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from ..models.model import Model
from ..scheduler.collectives import Collectives
from ..sharding.all_ranks import ModelPeers
from ..sharding.announcements import listening
from ..sharding.consistency import Activity, require_replicas
from ..sharding.store_vote import values_among
from .batches import is_language_model

EVENTS = [name for name in dir(TrainerCallback) if name.startswith("on_")]


class Intent(IntEnum):
    """What a rank is about to do."""

    DONE = 0
    WITHIN_TP = 1  # something that needs only this replica
    LABELLED = 2  # a call with labels and no gradients, whose loss is summed over the replicas
    COLLECTIVE = 3  # something that every rank must do
    DIVIDED = 4  # The ranks of this tp group disagree.


def _is_users(callback: Any, event: str) -> bool:
    module = getattr(getattr(callback, event, None), "__module__", None) or ""
    return not module.startswith("transformers.")


class _Event:
    """One rank's way through one event. Its `stand_ins` take the place of the model's methods."""

    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.name = name
        self.plain_forward = model.forward
        self.plain_make_room = model.make_room
        self.refusal: ValueError | None = None
        self.stand_ins: dict[str, Any] = {"forward": self.forward, "make_room": self.make_room}
        if model.can_generate():
            self.stand_ins["generate"] = partial(self.generate, model.generate)

    def forward(self, *positional: Any, **named: Any) -> Any:
        labels = positional[3] if len(positional) > 3 else named.get("labels")
        if torch.is_grad_enabled() and (labels is not None or self.model.training):
            self.join_rendezvous(Intent.COLLECTIVE)
        else:
            self.join_rendezvous(Intent.WITHIN_TP if labels is None else Intent.LABELLED)
        return self.plain_forward(*positional, **named)

    def generate(self, plain: Any, *positional: Any, **named: Any) -> Any:
        self.join_rendezvous(Intent.WITHIN_TP)
        return plain(*positional, **named)

    def make_room(self) -> None:
        """The model calls this before it gathers full weights."""
        self.join_rendezvous(Intent.WITHIN_TP)
        self.plain_make_room()

    def join_rendezvous(self, intent: Intent) -> None:
        """Returns once this rank may go ahead."""
        if self.refusal is not None:  # The callback has caught it, and the other ranks have left.
            raise self.refusal
        ranks = self.model.ranks
        while True:
            in_tp_group = self._intents_in(ranks.tp, intent)
            if in_tp_group == {Intent.WITHIN_TP}:
                return
            agreed = intent if len(in_tp_group) == 1 else Intent.DIVIDED
            of_replicas = self._intents_in(ranks.dp, agreed)
            if of_replicas == {intent}:
                return
            self._refuse_unless_joinable(of_replicas)
            if intent == Intent.LABELLED:
                return
            self._join_with_no_tokens()

    def _intents_in(self, group: Collectives, own: Intent) -> set[int]:
        return values_among(group, self.model.ranks.device, own)

    def _refuse_unless_joinable(self, of_replicas: set[int]) -> None:
        """Of replicas that disagree, only a language model's calls with labels can be joined."""
        if Intent.DIVIDED in of_replicas:
            self._refuse(
                "uses the model on only some ranks of a tp group, and each of the "
                f"{self.model.ranks.tp.size} holds a part of it; use it on every rank, and leave "
                "only the printing or writing to the first",
            )
        if Intent.LABELLED not in of_replicas:
            self._refuse(
                "saves, evaluates or calls the model with gradients on only some dp replicas; "
                "do that on every rank, or put the call under torch.no_grad()",
            )
        if not is_language_model(self.model):  # A regression target cannot be marked as missing.
            self._refuse(
                "gives labels to a score head on only some dp replicas; do that on every rank, "
                "or call the model without them and use model.sequence_losses(logits, labels)",
            )

    def _refuse(self, what: str) -> NoReturn:
        self.refusal = ValueError(f"a callback's {self.name} {what}")
        raise self.refusal

    def _join_with_no_tokens(self) -> None:
        padding = torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
        with torch.no_grad():
            self.plain_forward(padding, attention_mask=padding, labels=padding, dropout_key=0)


class Callbacks(CallbackHandler):
    """The trainer's handler, with a rendezvous around each event in `watched`."""

    watched: frozenset[str] = frozenset()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context that watches the events of users' callbacks. Every rank enters it.

        A callback that was added on one rank alone counts on all.
        """
        ranks = self.model.ranks
        require_replicas(ranks.dp, ranks.device, Activity.TRAINER)
        handled = {event for event in EVENTS for each in self.callbacks if _is_users(each, event)}
        with self._watching_only(frozenset().union(*ModelPeers(ranks).exchange(handled))):
            yield

    @contextmanager
    def _watching_only(self, events: frozenset[str]) -> Iterator[None]:
        before = self.watched
        self.watched = events
        try:
            yield
        finally:
            self.watched = before

    def on_log(
        self,
        args: Any,
        state: Any,
        control: Any,
        logs: dict[str, Any],
        **named: Any,
    ) -> Any:
        """Watches only the trainer's own logs, since a user may log on one rank alone.

        The trainer's are scheduled, or report the time of a loop.
        """
        on_every_rank = control.should_log or any(name.endswith("_runtime") for name in logs)
        with self._watching_only(self.watched if on_every_rank else frozenset()):
            return super().on_log(args, state, control, logs, **named)

    def call_event(self, event: str, *positional: Any, **named: Any) -> Any:
        model = self.model
        if event not in self.watched or model.ranks.tp.size * model.ranks.dp.size == 1:
            return super().call_event(event, *positional, **named)
        model.finish_pending()
        own = _Event(model, event)
        with (
            patch.multiple(model, **own.stand_ins),
            # An event that a callback sets off may be this rank's alone.
            self._watching_only(frozenset()),
            listening(partial(own.join_rendezvous, Intent.COLLECTIVE)),
        ):
            control = super().call_event(event, *positional, **named)
        own.join_rendezvous(Intent.DONE)
        return control
