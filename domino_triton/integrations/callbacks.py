"""Lets a trainer's callback use the model on some ranks alone, where that can work, and refuses it where it cannot.

Around each event that a user's callback handles on any rank:

1. All ranks gather the updated weights. A call without labels then needs only its own tp group.
2. In the callback, each use of the model begins with a meeting, at which the ranks say what they are about to do.
3. After the callback a rank goes to those meetings until all ranks are done. So it learns what the others do alone. It
   takes part in their calls with labels, with no tokens of its own, and anything else is refused on every rank.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from ..models.model import Model
from ..sharding.announcements import listening
from ..sharding.consistency import Activity, require_replicas
from .lending import lent

EVENTS = sorted(name for name in vars(TrainerCallback) if name.startswith("on_"))


class Intent(IntEnum):
    DONE = 0
    WITHIN_TP = 1  # something that needs only this replica
    LABELLED = 2  # a call with labels and no gradients, whose loss is summed over the replicas
    COLLECTIVE = 3  # something that every rank must do
    DIVIDED = 4  # The ranks of this tp group disagree.


def _is_users(callback: Any, event: str) -> bool:
    module = getattr(getattr(callback, event, None), "__module__", None) or ""
    return not module.startswith("transformers.")


class _Event:
    """One rank's way through one event."""

    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.name = name
        self.plain_forward = model.forward
        self.plain_make_room = model.make_room
        self.refusal: ValueError | None = None

    def forward(self, *positional: Any, **named: Any) -> Any:
        labels = positional[3] if len(positional) > 3 else named.get("labels")
        if torch.is_grad_enabled() and (labels is not None or self.model.training):
            self.join_rendezvous(Intent.COLLECTIVE)
        else:
            self.join_rendezvous(Intent.WITHIN_TP if labels is None else Intent.LABELLED)
        return self.plain_forward(*positional, **named)

    def make_room(self) -> None:
        """It comes before whole weights are put together."""
        self.join_rendezvous(Intent.WITHIN_TP)
        self.plain_make_room()

    def join_rendezvous(self, intent: Intent) -> None:
        """Returns once this rank may go ahead."""
        if self.refusal is not None:  # The callback has caught it, and the other ranks have left.
            raise self.refusal
        ranks = self.model.ranks
        while True:
            in_group = set(ranks.tp.stack(torch.tensor(intent, device=ranks.device)).tolist())
            if in_group == {Intent.WITHIN_TP}:
                return
            said = intent if len(in_group) == 1 else Intent.DIVIDED
            replicas = set(ranks.dp.stack(torch.tensor(said, device=ranks.device)).tolist())
            if Intent.DIVIDED in replicas:
                self._refuse(
                    f"uses the model on only some ranks of a tp group, and each of the {ranks.tp.size} holds a part "
                    "of it; use it on every rank, and leave only the printing or writing to the first"
                )
            if replicas == {intent} or intent == Intent.LABELLED:
                return
            if Intent.LABELLED not in replicas:
                self._refuse(
                    "saves, evaluates or calls the model with gradients on only some dp replicas; "
                    "do that on every rank, or put the call under torch.no_grad()"
                )
            self._join_with_no_tokens()

    def _refuse(self, what: str) -> NoReturn:
        self.refusal = ValueError(f"a callback's {self.name} {what}")
        raise self.refusal

    def _join_with_no_tokens(self) -> None:
        padding = torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
        with torch.no_grad():
            self.plain_forward(padding, attention_mask=padding, labels=padding, dropout_key=0)


class Callbacks(CallbackHandler):
    """The trainer's handler, with the meetings around the events in `watched`."""

    watched: frozenset[str] = frozenset()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Every rank enters it. A callback that was added on one rank alone counts on all."""
        ranks = self.model.ranks
        require_replicas(ranks.dp, ranks.device, Activity.TRAINER)
        handled = [
            any(_is_users(callback, event) for callback in self.callbacks) for event in EVENTS
        ]
        anywhere = torch.tensor(handled, dtype=torch.long, device=ranks.device)
        ranks.dp.all_reduce(ranks.tp.all_reduce(anywhere, dist.ReduceOp.MAX), dist.ReduceOp.MAX)
        with lent(
            self,
            watched=frozenset(e for e, flag in zip(EVENTS, anywhere.tolist(), strict=True) if flag),
        ):
            yield

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any], **named: Any
    ) -> Any:
        """A user may log on one rank alone. The trainer's own logs are scheduled, or report the time of a loop."""
        on_every_rank = control.should_log or any(name.endswith("_runtime") for name in logs)
        with lent(self, watched=self.watched if on_every_rank else frozenset()):
            return super().on_log(args, state, control, logs, **named)

    def call_event(self, event: str, *positional: Any, **named: Any) -> Any:
        call: Callable[[], Any] = partial(super().call_event, event, *positional, **named)
        model = self.model
        if event not in self.watched or model.ranks.tp.size * model.ranks.dp.size == 1:
            return call()
        model.finish_pending()
        own = _Event(model, event)
        with (
            lent(model, forward=own.forward, make_room=own.make_room),
            lent(
                self, watched=frozenset()
            ),  # An event that a callback sets off may be this rank's alone.
            listening(partial(own.join_rendezvous, Intent.COLLECTIVE)),
        ):
            control = call()
        own.join_rendezvous(Intent.DONE)
        return control
