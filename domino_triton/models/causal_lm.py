"""A whole language model: embedding, layers and head in one plan."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.planned import PlannedModule
from ..nn.stack import trial_like
from ..nn.vocabulary import Embedding
from ..planning.call import Inputs
from ..planning.objective import Logits, LogProbability
from ..planning.overlap import Overlap
from ..planning.rows import Rows, to_device
from ..planning.sublayer import Sublayer
from ..planning.uncalled import Uncalled
from ..scheduler.collectives import refuse_emulation
from ..sharding.agreement import Activity, require_replicas
from ..sharding.maker import Maker
from ..sharding.ranks import Ranks
from ..sharding.record import place, placement_of
from ..sharding.whole import whole_tensors
from .export import write_folder
from .families import Family, family_of
from .token_checks import TokenChecks


@dataclass
class Output:
    loss: Tensor | None  # with labels
    logits: Tensor | None  # without
    _hidden: Sequence[Tensor] = field(repr=False)
    _shape: torch.Size = field(repr=False)

    @cached_property
    def last_hidden_state(self) -> Tensor:
        """[batch, sequence, hidden] after the final norm; differentiable, and put together only when read."""
        with torch.inference_mode(False), torch.enable_grad():  # The call decides that, not the first reader.
            return _unflatten(self._hidden, self._shape)


def _unflatten(chunks: Sequence[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat(list(chunks))[: shape.numel()].unflatten(0, shape)


def _rename(sublayer: Sublayer, role: str, prefix: str, family: Family, layers: int) -> None:
    """Gives the sublayer's pieces the names and the layout that transformers has for them."""
    for parameter in sublayer.parameters():
        placement, pieces = placement_of(parameter), []
        assert placement is not None
        for piece in placement.pieces:
            ours, _, ending = f"{role}.{piece.name}".rpartition(".")
            if ours in family.fused:
                offset = family.fused.index(ours) * piece.length + piece.offset
                piece = piece._replace(length=len(family.fused) * piece.length, offset=offset)
            pieces.append(piece._replace(name=f"{prefix}{family.names[ours]}.{ending}"))
        transposed = family.transposed and bool(prefix) and parameter.ndim == 2
        std = placement.std * ((2 * layers) ** -0.5 if ours in family.scaled else 1)
        place(parameter, replace(placement, pieces=tuple(pieces), transposed=transposed, std=std))


class Layer(Uncalled, nn.ModuleDict):
    """Its sublayers by role."""


class CausalLM(PlannedModule):
    """Made by `from_pretrained` and `from_config`, which fill its weights."""

    names_its_tensors = True

    def __init__(
        self, config: Any, ranks: Ranks, dtype: torch.dtype, overlap: Overlap | None, recompute: str | None
    ) -> None:
        family, checks = family_of(config), TokenChecks(config.vocab_size, config.max_position_embeddings, ranks)
        super().__init__(ranks, overlap, recompute, checks.messages)
        self.config, self.family, self.checks = config, family, checks
        self.companions: dict[str, bytes] = {}  # the tokenizer's files, for an export
        maker = Maker(ranks.tp.rank, ranks.tp.size, ranks.device, dtype, config.initializer_range)
        embedding, layers, head = family.build(config)
        self.embedding = embedding
        self.layers = nn.ModuleList(Layer({"attention": attention, "mlp": mlp}) for attention, mlp in layers)
        self.head = head
        inner: dict[str, Sublayer] = {}
        for number, pair in enumerate(layers):
            for role, sublayer in dict[str, Sublayer](attention=pair[0], mlp=pair[1]).items():
                sublayer.bind(maker)
                _rename(sublayer, role, family.layer.format(number), family, len(layers))
                inner[f"layers.{number}.{role}"] = sublayer
        for role, end in ("embedding", embedding), ("head", head):
            end.bind(maker)
            _rename(end, role, "", family, len(layers))
        self.tied_names = {}
        if config.tie_word_embeddings:
            head.weight = embedding.weight
            self.tied_names = {f"{family.names['head']}.weight": f"{family.names['embedding']}.weight"}
        self.arrange({"embedding": embedding, **inner, "head": head}, trial_like)

    def get_input_embeddings(self) -> Embedding:
        return self.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        *,
        dropout_key: Tensor | int | None = None,
        first_row: Tensor | int | None = None,
        output_logits: bool | None = None,
    ) -> Output:
        """With labels, the loss is the mean over all dp ranks' labelled tokens, or their sum / `num_items_in_batch`.

        Dropout masks follow from `dropout_key` and each token's row in the global batch, counted from `first_row`.
        A call without labels gives logits, unless `output_logits=False` spares it the vocabulary's matmul.
        """
        for name, tensor in ("input_ids", input_ids), ("labels", labels):
            if tensor is not None and (
                tensor.ndim != 2 or tensor.is_floating_point() or tensor.shape != input_ids.shape
            ):
                raise ValueError(
                    f"{name} is {tensor.dtype} {list(tensor.shape)}; it must be integers, [batch, sequence]"
                )
        if labels is None and num_items_in_batch is not None:
            raise ValueError("num_items_in_batch divides the loss, so it needs labels")
        if labels is not None and output_logits:
            raise ValueError("output_logits=True needs a call without labels; one with labels never gathers the logits")
        self.faults.check()
        device, dp, shape = self.ranks.device, self.ranks.dp, input_ids.shape
        rows, ids = Rows.of(shape, attention_mask, position_ids, device), to_device(input_ids, device).long()
        targets = torch.full_like(ids, -100) if labels is None else rows.targets(to_device(labels, device).long())
        labelled = targets != -100
        ids, fault = self.checks.examine(ids, targets, labelled, rows, masked=attention_mask is not None)
        inputs = Inputs(
            rows=rows,
            ids=ids.flatten(),
            targets=targets.flatten(),
            objective=LogProbability() if labels is not None else None if output_logits is False else Logits(),
            dropout_key=dropout_key,
            first_row=first_row,
        )
        call = self.describe(inputs)
        fault, count = self.agree(call, fault, None if labels is None else labelled.sum())
        hidden, *result = self.run(call, inputs)
        if labels is None:
            return Output(None, _unflatten(result[0], shape) if result else None, hidden, shape)

        count = count if num_items_in_batch is None else num_items_in_batch
        count = to_device(count, device).reshape(()).clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
        share = _unflatten(result[0], shape).where(labelled, 0).sum() / -count
        # Gradients are averaged over dp, so each rank's share of the mean counts dp times.
        loss = dp.all_reduce(share.detach().clone()) + (share - share.detach()) * dp.size
        return Output(loss.masked_fill(fault.bool(), torch.nan), None, hidden, shape)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads. Every rank calls it; the first one writes."""
        refuse_emulation("export a model")
        require_replicas(self.ranks.dp, self.ranks.device, Activity.SAVING)
        tp, dp, tensors, failure = self.ranks.tp, self.ranks.dp, whole_tensors(self), None
        if tp.rank == dp.rank == 0:
            try:
                write_folder(Path(folder), self.config, tensors, self.companions)
            except OSError as error:
                failure = error
        for _ in tensors:  # The other ranks take part in the gathers.
            pass
        failed = torch.tensor(int(failure is not None), device=self.ranks.device)
        if dp.broadcast(tp.broadcast(failed)):
            raise failure or OSError(f"the first rank could not write {folder}")
