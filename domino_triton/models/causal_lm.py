"""A whole language model: embedding, layers and head in one plan."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.faults import HOLES, flag
from ..nn.overlap import Overlap
from ..nn.pipeline import Pipeline
from ..nn.placement import Maker, place, placement_of
from ..nn.ranks import Ranks
from ..nn.rows import Rows, to_device
from ..nn.sublayer import Sublayer
from ..nn.vocabulary import IDS, POSITIONS, TARGETS, Embedding
from ..nn.whole import whole_tensors
from ..scheduler.collectives import refuse_emulation
from .export import write_folder
from .families import Family, family_of


@dataclass
class Output:
    loss: Tensor | None  # with labels
    logits: Tensor | None  # without
    _hidden: Sequence[Tensor] = field(repr=False)
    _shape: torch.Size = field(repr=False)

    @cached_property
    def last_hidden_state(self) -> Tensor:
        """[batch, sequence, hidden] after the final norm; differentiable, and put together only when read."""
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


class CausalLM(Pipeline):
    """Made by `from_pretrained` and `from_config`, which fill its weights."""

    names_its_tensors = True
    outputs = (("result", "d result"), ("normed", "d hidden"))

    def __init__(
        self, config: Any, ranks: Ranks, dtype: torch.dtype, overlap: Overlap | None, recompute: str | None
    ) -> None:
        family, size, positions = family_of(config), config.vocab_size, config.max_position_embeddings
        faults = [
            f"token id {{}} is outside this model's vocabulary of {size}",
            f"label {{}} is outside this model's vocabulary of {size}; -100 marks a token with no label",
            f"position {{}} is outside this model's {positions} positions; use shorter sequences",
            HOLES,
        ]
        super().__init__(ranks, overlap, recompute, faults)
        self.config, self.family = config, family
        self.companions: dict[str, bytes] = {}  # the tokenizer's files, for an export
        maker = Maker(ranks.tp.rank, ranks.tp.size, ranks.device, dtype, config.initializer_range)
        embedding, layers, head = family.build(config)
        self.embedding = embedding
        self.layers = nn.ModuleList(nn.ModuleDict({"attention": attention, "mlp": mlp}) for attention, mlp in layers)
        self.head = head
        inner = {}
        for number, pair in enumerate(layers):
            for role, sublayer in zip(("attention", "mlp"), pair, strict=True):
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
        self.sublayers = {"embedding": embedding, **inner, "head": head}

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
    ) -> Output:
        """With labels, the loss is the mean over all dp ranks' labelled tokens, or their sum / `num_items_in_batch`.

        Dropout masks follow from `dropout_key` and each token's row in the global batch, counted from `first_row`.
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
        self.faults.check()
        device, dp, size = self.ranks.device, self.ranks.dp, self.config.vocab_size
        rows, ids = Rows.of(input_ids.shape, attention_mask, position_ids, device), to_device(input_ids, device).long()
        targets = torch.full_like(ids, -100) if labels is None else rows.targets(to_device(labels, device).long())
        labelled, beyond = targets != -100, (rows.position < 0) | (rows.position >= self.config.max_position_embeddings)
        flags = [
            flag(ids, ((ids < 0) | (ids >= size)) & rows.real),
            flag(targets, ((targets < 0) | (targets >= size)) & labelled),
            flag(rows.position, beyond),
            flag(torch.arange(rows.batch, device=device), rows.holes()),
        ]
        inputs = {IDS: ids.flatten(), POSITIONS: rows.position.flatten()}
        if labels is None:
            self.faults.record(torch.stack(flags))
            logits, hidden = self.run(rows, inputs, None, dropout_key, first_row)
            return Output(None, _unflatten(logits, ids.shape), hidden, ids.shape)

        # The count travels with the flags, so that one dp rank's bad batch is an error on all of them.
        everyone = dp.stack(torch.stack([labelled.sum(), *flags]))
        self.faults.record(found := everyone[:, 1:].amax(0))
        losses, hidden = self.run(rows, inputs | {TARGETS: targets.flatten()}, None, dropout_key, first_row)
        count = everyone[:, 0].sum() if num_items_in_batch is None else num_items_in_batch
        count = to_device(count, device).reshape(()).clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
        share = _unflatten(losses, ids.shape).where(labelled, 0).sum() / count
        # Gradients are averaged over dp, so each rank's share of the mean counts dp times.
        loss = dp.all_reduce(share.detach().clone()) + (share - share.detach()) * dp.size
        return Output(loss.masked_fill(found.any(), torch.nan), None, hidden, ids.shape)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads. Every rank calls it; the first one writes."""
        refuse_emulation("export a model")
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
