"""A model's call with hooks, which may also be on `get_input_embeddings()`.

transformers' module there looks the tokens up, and in some families scales them. Our embedding is
also what follows: any other scale, the learned positions and dropout. Here those are plain torch.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.randomness import Dropout, dropout_factors
from ..nn.embedding import IDS, Embedding, LookupTable
from ..nn.ends import StackOutput
from ..nn.engine_parts import EnginePart
from ..nn.hooks import HookedCall, HookPoint, call_with, first_ranks
from ..planning.batch import Batch
from ..planning.call import Inputs
from ..planning.rows import Rows
from ..scheduler.capturing import capturing


class Lookup(Embedding):
    """One table of an embedding, with no scale and no dropout."""

    def __init__(self, embedding: Embedding, table: LookupTable) -> None:
        super().__init__(embedding.hidden, embedding.size)
        self.token_table = table._replace(weight="weight", ids=IDS)
        self.position_table = None
        of_tokens = table is embedding.token_table
        self.chosen = embedding.chosen if of_tokens else None
        # Not `register_parameter`, since under `functional_call` they are plain tensors.
        self._parameters["weight"] = getattr(embedding, table.weight)
        self._parameters["token_rows"] = embedding._parameters["token_rows"] if of_tokens else None


class HookedModelCall(HookedCall):
    """`ids` are the padded [batch, sequence]. `input_requires_grad` is as in `Decoder`."""

    def __init__(self, *args: Any, ids: Tensor, input_requires_grad: bool) -> None:
        super().__init__(*args)
        embedding = self.sublayers[0]
        assert isinstance(embedding, Embedding)
        self.embedding = embedding
        self.ids = ids
        self.input_requires_grad = input_requires_grad and torch.is_grad_enabled()

    def call_module(self, point: HookPoint) -> Tensor:
        if point.start > 0:
            assert self.x is not None
            if self.input_requires_grad:
                self.x.requires_grad_()
            return super().call_module(point)

        embedding = self.embedding
        shape = (*self.ids.shape, embedding.hidden)
        # With the padding, whose embeddings transformers shows too.
        rows = Rows.of(Batch.of(self.ids.shape, None, None, self.ids.device), None)

        def forward(input: Tensor) -> Tensor:
            ids = self._ids_from_hooks(point, input) if point.module._forward_pre_hooks else input
            found = rows.put_back([self._look_up(embedding.token_table, rows, rows.take(ids, -1))])
            if embedding.scales_lookup:
                found = found * embedding.output_scale()
            return found.requires_grad_() if self.input_requires_grad else found

        point.module.training = embedding.training  # `train()` reaches only the model's children.
        result = call_with(point.module, forward, self.ids)
        return self._after_lookup(self.inputs.rows.take(self.from_hooks(point, result, shape)))

    def _after_lookup(self, x: Tensor) -> Tensor:
        """Returns the first layer's input from the tokens' embeddings, [rows, hidden] each."""
        embedding = self.embedding
        rows = self.inputs.rows
        if embedding.position_table is not None:
            x = x + self._look_up(embedding.position_table, rows, rows.position)
        if embedding.residual_scale != 1 and not embedding.scales_lookup:
            x = x * embedding.output_scale()
        if embedding.drops():
            key = self.inputs.key(self.engine.ranks, rows.size)
            factors = dropout_factors(
                Dropout(embedding.residual_dropout, key, salt=0),
                rows=torch.arange(rows.size, device=x.device)[:, None],
                columns=torch.arange(embedding.hidden, device=x.device),
            )
            x = (x * factors).to(x.dtype)
        return x

    def _look_up(self, table: LookupTable, rows: Rows, ids: Tensor) -> Tensor:
        """From [rows] to [rows, hidden]."""
        embedding = self.embedding

        def make() -> EnginePart:
            name = "embedding" if table is embedding.token_table else "embedding.position"
            sublayers = {name: Lookup(embedding, table), "exit": StackOutput(embedding.hidden)}
            return EnginePart(self.engine, sublayers, layer_starts=[0, 1], first_number=0)

        # A `Lookup` holds the parameters themselves, which a load may replace.
        part = self.hooks.part((table, *map(id, embedding.own_parameters())), make)
        outputs, _ = part.run_as_part(self.call, Inputs(rows=rows, ids=ids))
        return self.leave_part(outputs[0])[: rows.size]

    def _ids_from_hooks(self, point: HookPoint, ids: Any) -> Tensor:
        """Checks the ids that pre-hooks have left, and returns the first tp rank's."""
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.shape != self.ids.shape:
            raise ValueError(
                f"a pre-hook on {point.name} must leave integer ids of {list(self.ids.shape)}"
            )
        ids = first_ranks(self.tp, ids.to(self.ids))
        outside = ((ids < 0) | (ids >= self.embedding.size)) & self.inputs.rows.batch.real
        if not capturing() and outside.any():
            raise ValueError(
                f"token id {int(ids[outside][0])} is outside this model's vocabulary of "
                f"{self.embedding.size}, after the pre-hooks on {point.name}"
            )
        return ids
