"""What a call of a language model returns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn.balance import balancing_loss
from ..planning.rows import Rows


@contextmanager
def _as_in_the_call() -> Iterator[None]:
    """The call decides whether a result has a gradient, not its first reader."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class Output(Mapping[str, Tensor]):
    """Read it by attribute, key or number, as transformers' own. All is differentiable, and put together when read.

    `per_token` are the head's results for each row, as chunks; `labelled` says which places predict something.
    `usage` is the experts', and `router_logits` are each such layer's chunks, if they were asked for.
    """

    def __init__(
        self,
        *,
        rows: Rows,
        hidden: Sequence[Tensor],
        loss: Tensor | None = None,
        logits: Tensor | None = None,
        per_token: Sequence[Sequence[Tensor]] = (),
        labelled: Tensor | None = None,
        fault: Tensor | None = None,
        usage: Tensor | None = None,
        router_logits: Sequence[Sequence[Tensor]] = (),
    ) -> None:
        self.loss, self.logits = loss, logits
        self._rows, self._hidden, self._fault = rows, hidden, fault
        self._per_token, self._labelled = per_token, labelled
        self._usage, self._router_logits = usage, router_logits

    @cached_property
    def last_hidden_state(self) -> Tensor:
        """[batch, sequence, hidden], after the final norm."""
        with _as_in_the_call():
            return self._rows.put_back(self._hidden)

    @cached_property
    def token_logprobs(self) -> Tensor | None:
        """With labels: [batch, sequence] in fp32; at place i, of labels[i] given the tokens before it, or 0."""
        return self._by_label(self._per_token[0]) if self._per_token else None

    @cached_property
    def token_entropy(self) -> Tensor | None:
        """Likewise, of the distribution from which labels[i] is predicted."""
        return self._by_label(self._per_token[1]) if self._per_token else None

    @cached_property
    def aux_loss(self) -> Tensor | None:
        """With experts: their balancing loss, over the real tokens; with labels, over those of all dp ranks."""
        with _as_in_the_call():
            return None if self._usage is None else balancing_loss(self._usage)

    @property
    def expert_counts(self) -> Tensor | None:
        """[layers with experts, experts]: how many of those tokens chose each."""
        return None if self._usage is None else self._usage.detach()[:, 1]

    @cached_property
    def router_logits(self) -> tuple[Tensor, ...] | None:
        """With `output_router_logits`: [tokens, experts] in fp32 for each layer that has experts."""
        with _as_in_the_call():
            return (
                tuple(self._rows.put_back(chunks).flatten(0, 1) for chunks in self._router_logits)
                or None
            )

    def _by_label(self, chunks: Sequence[Tensor]) -> Tensor:
        assert self._labelled is not None and self._fault is not None
        with _as_in_the_call():
            values = self._rows.put_back(chunks).where(self._labelled, 0)
            return F.pad(values[:, :-1], (1, 0)).masked_fill(self._fault.bool(), torch.nan)

    def _predicted(self) -> Tensor:
        """The places that have a log-probability."""
        assert self._labelled is not None
        return self._labelled.roll(1, 1)

    def _details(self) -> list[Tensor]:
        """Those of `LogProbability(details=True)`, placed like the log-probabilities."""
        return [
            self._by_label([chunk.detach()[:, n] for chunk in self._per_token[2]]) for n in range(3)
        ]

    def __iter__(self) -> Iterator[str]:
        first = ("loss", "aux_loss", "logits") if self._router_logits else ("loss", "logits")
        yield from (name for name in first if getattr(self, name) is not None)
        yield from ("router_logits",) if self._router_logits else ()
        yield from ("token_logprobs", "token_entropy") if self._per_token else ()
        yield "last_hidden_state"

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return any(key == name for name in self)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        if isinstance(key, str) and key not in self:
            raise KeyError(f"this output has no {key!r}; it has {', '.join(self)}")
        return getattr(self, key if isinstance(key, str) else list(self)[key])

    def to_tuple(self) -> tuple[Tensor, ...]:
        return self[:]

    def __repr__(self) -> str:
        return f"Output(loss={self.loss!r}, logits={self.logits!r})"
