"""What a call of a model returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn.balance import balancing_loss
from ..planning.rows import Rows

Chunks = Sequence[Tensor]  # one result of the engine, [chunk rows, ...] each


@contextmanager
def _as_in_the_call() -> Iterator[None]:
    """Lets the call decide whether a result has a gradient, and not the result's first reader."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class Output(Mapping[str, Tensor]):
    """A model's results, to be read by attribute, key or number as transformers' own are.

    All are differentiable. Most are put together from the engine's chunks when first read.

    rows           Puts a result's rows back into [batch, sequence, ...].
    hidden         Gives the hidden states after the final norm. A long call must gather them.
    own_loss       This replica's term of a language model's `loss_without_aux`.
    per_token      With labels: the log-probabilities, the entropies and perhaps the details.
    labelled       With labels: [batch, sequence], whether the token predicts one.
    error          With labels: the batch's error code. Any but 0 makes those results NaN.
    usage          With experts: [layers with experts, 2, experts]; see nn/balance.py.
    own_usage      This replica's term of it, where it is a sum over dp.
    loss_usage     The usage that `aux_loss` is taken from, where that is another.
    router_logits  Those of each layer with experts, if they were asked for.
    lists_aux_loss Whether `aux_loss` is among the keys, and with labels a part of `loss`.

    `on_token_gradient` is called if a result for each token gets a gradient.
    """

    def __init__(
        self,
        *,
        rows: Rows,
        hidden: Callable[[], Chunks],
        loss: Tensor | None = None,
        own_loss: Tensor | None = None,
        logits: Tensor | None = None,
        per_token: Sequence[Chunks] = (),
        labelled: Tensor | None = None,
        error: Tensor | None = None,
        usage: Tensor | None = None,
        own_usage: Tensor | None = None,
        loss_usage: Tensor | None = None,
        router_logits: Sequence[Chunks] = (),
        lists_aux_loss: bool = False,
        on_token_gradient: Callable[[Tensor], None] | None = None,
    ) -> None:
        self.loss = loss
        self.loss_without_aux = loss  # The model may add to `loss`.
        self.own_loss = own_loss
        self.logits = logits
        self._on_token_gradient = on_token_gradient
        self._rows = rows
        self._hidden = hidden
        self._per_token = per_token
        self._labelled = labelled
        self._error = error
        self._usage = usage
        self._own_usage = usage if own_usage is None else own_usage
        self._loss_usage = usage if loss_usage is None else loss_usage
        self._router_logits = router_logits
        self._lists_aux_loss = lists_aux_loss

    @property
    def computed_rows(self) -> int:
        """The rows that the call took: a bucket of its real tokens, with a shared prompt's once."""
        return self._rows.size

    @cached_property
    def last_hidden_state(self) -> Tensor:
        """The hidden states after the final norm, [batch, sequence, hidden]."""
        with _as_in_the_call():
            return self._rows.put_back(self._hidden())

    @cached_property
    def token_logprobs(self) -> Tensor | None:
        """Each label's log-probability given the tokens before it, [batch, sequence] in fp32.

        It is 0 where there is no label, and None for a call without labels.
        """
        return self._at_labels(self._per_token[0]) if self._per_token else None

    @cached_property
    def token_entropy(self) -> Tensor | None:
        """The entropy of each label's prediction, laid out like `token_logprobs`."""
        return self._at_labels(self._per_token[1]) if self._per_token else None

    @cached_property
    def aux_loss(self) -> Tensor | None:
        """The experts' balancing loss over the real tokens: with labels, those of all dp ranks."""
        with _as_in_the_call():
            return None if self._loss_usage is None else balancing_loss(self._loss_usage)

    @property
    def expert_counts(self) -> Tensor | None:
        """How many of `aux_loss`'s tokens chose each expert, [layers with experts, experts]."""
        return None if self._usage is None else self._usage.detach()[:, 1]

    def own_expert_counts(self) -> Tensor:
        """Returns the `expert_counts` of this replica's tokens alone."""
        assert self._own_usage is not None
        return self._own_usage.detach()[:, 1]

    @cached_property
    def router_logits(self) -> tuple[Tensor, ...] | None:
        """Each router's logits, [tokens, experts] in fp32, if `output_router_logits` was set."""
        if not self._router_logits:
            return None
        with _as_in_the_call():
            return tuple(self._rows.put_back(each).flatten(0, 1) for each in self._router_logits)

    def _at_labels(self, chunks: Chunks) -> Tensor:
        """Moves each token's value one position on, to the label that it predicts."""
        assert self._labelled is not None
        assert self._error is not None
        with _as_in_the_call():
            values = self._rows.put_back_predictions(chunks).where(self._labelled, 0)
            if values.requires_grad and self._on_token_gradient is not None:
                values.register_hook(self._on_token_gradient)
            return F.pad(values[:, :-1], (1, 0)).masked_fill(self._error.bool(), torch.nan)

    def predicted_tokens(self) -> Tensor:
        """Returns whether each position has a log-probability, [batch, sequence]."""
        assert self._labelled is not None
        return self._labelled.roll(1, 1)

    def token_details(self) -> list[Tensor]:
        """Returns the three details of `LogProbability`, each laid out like `token_logprobs`."""
        chunks = [chunk.detach() for chunk in self._per_token[2]]
        return [self._at_labels([chunk[:, column] for chunk in chunks]) for column in range(3)]

    def __iter__(self) -> Iterator[str]:
        optional = ["loss", "aux_loss", "logits"] if self._lists_aux_loss else ["loss", "logits"]
        yield from (name for name in optional if getattr(self, name) is not None)
        if self._router_logits:
            yield "router_logits"
        if self._per_token:
            yield "token_logprobs"
            yield "token_entropy"
        yield "last_hidden_state"

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return any(key == name for name in self)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in list(self)[key])
        if not isinstance(key, str):
            return getattr(self, list(self)[key])
        if key not in self:
            raise KeyError(f"this output has no {key!r}; it has {', '.join(self)}")
        return getattr(self, key)

    def to_tuple(self) -> tuple[Tensor, ...]:
        return self[:]

    def __repr__(self) -> str:
        return f"Output(loss={self.loss!r}, logits={self.logits!r})"
