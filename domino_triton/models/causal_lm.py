"""A whole language model: embedding, layers and head in one plan."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import cards
from ..nn.balance import expert_usage
from ..nn.experts import Experts
from ..nn.stack import trial_like
from ..planning.batch import Batch, to_device
from ..planning.call import Inputs
from ..planning.hook_warnings import WarnsOfHooks
from ..planning.objective import Logits, Objective
from ..planning.overlap import Overlap
from ..planning.rows import Rows
from ..planning.sublayer import Sublayer, check_sizes
from ..scheduler.collectives import refuse_emulation
from ..sharding.consistency import Activity, require_replicas, share_write_failure
from ..sharding.factory import ParameterFactory
from ..sharding.full_tensors import full_tensors, gather_full, meta_tensors, placements
from ..sharding.placement import Placement, split_evenly
from ..sharding.ranks import Ranks
from ..sharding.record import owners_of, placement_of, set_placement
from . import flattened
from .adaptable import Adaptable
from .adapter_files import adapter_config, adapter_tensors, write_adapter
from .export import write_folder
from .families import family_of
from .family import Family
from .output import Output
from .resizing import resize
from .token_checks import TokenChecks
from .tokenizer_files import after_resize


def _rename(sublayer: Sublayer, role: str, prefix: str, family: Family, layers: int) -> None:
    """Gives the sublayer's pieces the names and the layout that transformers has for them."""
    for parameter in sublayer.parameters():
        placement, offsets, lengths = placement_of(parameter), {}, Counter[str]()
        assert placement is not None
        theirs = {}
        for own, length in {piece.name: piece.length for piece in placement.pieces}.items():
            ours, _, ending = f"{role}.{own}".rpartition(".")
            theirs[own] = name = (
                prefix + family.names[ours] + (f".{ending}" if parameter.ndim < 3 else "")
            )
            offsets[own] = lengths[name]
            lengths[name] += length
        pieces = tuple(
            piece._replace(
                name=theirs[piece.name],
                length=lengths[theirs[piece.name]],
                offset=offsets[piece.name] + piece.offset,
            )
            for piece in placement.pieces
        )
        transposed = family.transposed and bool(prefix) and parameter.ndim == 2
        std = placement.std * ((2 * layers) ** -0.5 if ours in family.scaled else 1)
        set_placement(parameter, replace(placement, pieces=pieces, transposed=transposed, std=std))


def _check_ids(input_ids: Tensor, labels: Tensor | None) -> None:
    for name, tensor in ("input_ids", input_ids), ("labels", labels):
        if tensor is not None and (
            tensor.ndim != 2 or tensor.is_floating_point() or tensor.shape != input_ids.shape
        ):
            raise ValueError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}; it must be integers, [batch, sequence]"
            )


class Layer(WarnsOfHooks, nn.ModuleDict):
    """Its sublayers by role."""


class CausalLM(Adaptable):
    """Made by `from_pretrained`, `from_config` and `from_transformers`, which fill its weights."""

    names_its_tensors = True

    def __init__(
        self,
        config: Any,
        ranks: Ranks,
        dtype: torch.dtype,
        overlap: Overlap | None,
        recompute: str | None,
        precision: str | None = None,
        graphs: bool = True,
    ) -> None:
        if ranks.pp.size > 1:
            raise ValueError(
                f"a whole model cannot be one of pp={ranks.pp.size} stages; make each of a dt.nn.Stack"
            )
        family, checks = (
            family_of(config),
            TokenChecks(config.vocab_size, config.max_position_embeddings, ranks),
        )
        super().__init__(
            ranks, overlap, recompute, precision, graphs, {**checks.messages, **flattened.MESSAGES}
        )
        self.config, self.family, self.checks = config, family, checks
        self.take_tokenizer_files({})
        self.made_at = time.time()
        factory = ParameterFactory(
            ranks.tp.rank, ranks.tp.size, ranks.device, dtype, config.initializer_range
        )
        embedding, layers, head = family.build(config)
        self.embedding = embedding
        self.layers = nn.ModuleList(
            Layer({"attention": attention, "mlp": mlp}) for attention, mlp in layers
        )
        self.head, self.has_experts = head, any(isinstance(mlp, Experts) for _, mlp in layers)
        inner: dict[str, Sublayer] = {}
        for number, pair in enumerate(layers):
            for role, sublayer in dict[str, Sublayer](attention=pair[0], mlp=pair[1]).items():
                sublayer.bind(factory)
                _rename(sublayer, role, family.layer.format(number), family, len(layers))
                inner[f"layers.{number}.{role}"] = sublayer
        for role, end in ("embedding", embedding), ("head", head):
            end.bind(factory)
            _rename(end, role, "", family, len(layers))
        self.tied_names = {}
        if config.tie_word_embeddings:
            head.weight = embedding.weight
            self.tied_names = {
                f"{family.names['head']}.weight": f"{family.names['embedding']}.weight"
            }
        self.arrange({"embedding": embedding, **inner, "head": head}, trial_like)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        *,
        temperature: float = 1.0,
        keep_logits: bool = False,
        dropout_key: Tensor | int | None = None,
        first_row: Tensor | int | None = None,
        output_logits: bool | None = None,
        output_router_logits: bool | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        max_length_q: int | None = None,
        max_length_k: int | None = None,
        seq_idx: Tensor | None = None,
        _details: bool = False,
    ) -> Output:
        """With labels, the loss is the mean over all dp ranks' labelled tokens, or their sum / `num_items_in_batch`.

        Such a call holds a block of logits at a time, and makes them again in the backward pass; `keep_logits` spends
        the memory of this rank's logits to save that matmul. `temperature` divides them.
        Dropout masks follow from `dropout_key` and each token's row in the global batch, counted from `first_row`.
        A call without labels gives logits, unless `output_logits=False` spares it the vocabulary's matmul.
        With `output_router_logits`, which defaults to the config's, the loss includes the experts' balancing loss.
        `cu_seq_lens_q`, `cu_seq_lens_k` and `seq_idx` say where documents begin, as transformers' flattening collator
        gives them. Its two `max_length`s size other kernels' grids, and ours need no such bound.
        """
        _check_ids(input_ids, labels)
        if use_cache or return_dict is False:
            name, value = ("use_cache", use_cache) if use_cache else ("return_dict", return_dict)
            raise ValueError(f"{name}={value!r} is not supported; leave it out")
        if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
            raise ValueError(f"temperature={temperature!r} is not a positive number")
        if labels is None and num_items_in_batch is not None:
            raise ValueError("num_items_in_batch divides the loss, so it needs labels")
        if labels is None and (temperature != 1 or keep_logits):
            raise ValueError(
                "temperature and keep_logits bear on the labels' log-probabilities, so they need labels"
            )
        if labels is not None and output_logits:
            raise ValueError(
                "output_logits=True needs a call without labels; one with labels never gathers the logits"
            )
        if output_router_logits and not self.has_experts:
            raise ValueError("output_router_logits=True needs a model with experts")
        routers = self.has_experts and (
            self.config.output_router_logits
            if output_router_logits is None
            else output_router_logits
        )
        self.errors.check()
        device, shape = self.ranks.device, input_ids.shape
        documents, unsound = flattened.documents_of(
            shape, cu_seq_lens_q, cu_seq_lens_k, seq_idx, device
        )
        batch, ids = (
            Batch.of(shape, attention_mask, position_ids, device, documents),
            to_device(input_ids, device).long(),
        )
        targets = (
            torch.full_like(ids, -100)
            if labels is None
            else batch.targets(to_device(labels, device).long())
        )
        labelled = targets != -100
        ids, fault, real = self.checks.examine(ids, targets, labelled, batch, unsound)
        rows = Rows.of(batch, real)
        objective: Objective | None = None if output_logits is False else Logits()
        if labels is not None:
            objective = self.head.log_probability(
                kept=keep_logits and torch.is_grad_enabled(), details=_details
            )
        inputs = Inputs(
            rows=rows,
            ids=rows.take(ids, -100),
            targets=rows.take(targets, -100),
            objective=objective,
            router_logits=bool(routers),
            temperature=temperature,
            dropout_key=dropout_key,
            first_row=first_row,
        )
        call = self.describe(inputs)
        fault, count = self.agree(call, fault, None if labels is None else labelled.sum())
        (hidden, *results), side = self.run(call, inputs)
        usages, router_logits = (side[::2], side[1::2]) if routers else (side, [])
        usage = expert_usage(usages) if usages else None
        make = partial(Output, rows=rows, hidden=hidden, router_logits=router_logits)
        if labels is None:
            return make(
                logits=self.head.shaped(rows.put_back(results[0])) if results else None, usage=usage
            )

        count = count if num_items_in_batch is None else num_items_in_batch
        count = (
            to_device(count, device).reshape(()).clamp(min=1)
            if isinstance(count, Tensor)
            else max(count, 1)
        )
        loss = self._of_all_replicas(
            rows.put_back(results[0]).where(labelled, 0).sum() / -count, fault
        )
        usage = None if usage is None else self._of_all_replicas(usage, fault)
        out = make(loss=loss, usage=usage, per_token=results, labelled=labelled, fault=fault)
        if routers:
            out.loss = loss + self.config.router_aux_loss_coef * out.aux_loss
        return out

    def _of_all_replicas(self, share: Tensor, fault: Tensor) -> Tensor:
        """The sum. Gradients are averaged over dp, so this rank's share counts dp times in them."""
        total = (
            self.ranks.dp.all_reduce(share.detach().clone())
            + (share - share.detach()) * self.ranks.dp.size
        )
        return total.masked_fill(fault.bool(), torch.nan)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads, or the adapter's for peft. Every rank calls it; the first writes."""
        refuse_emulation("export a model")
        tp, dp = self.ranks.tp, self.ranks.dp
        require_replicas(dp, self.ranks.device, Activity.SAVING)
        tp.any(
            False, self.ranks.device
        )  # Whichever rank has been saving a tokenizer to the folder has now finished.
        origin = self.origin()
        failure = None
        write: Callable[..., None]
        if self.adapter is None:
            write, config = partial(write_folder, outline=meta_tensors(self)), self.config
            tensors = full_tensors(self)
        else:
            write, config = write_adapter, adapter_config(self, self.adapter)
            tensors = adapter_tensors(self, self.adapter)
        if tp.rank == dp.rank == 0:
            try:
                write(Path(folder), config, tensors, origin)
            except OSError as error:
                failure = error
        for _ in tensors:  # The other ranks take part in the gathers.
            pass
        share_write_failure(tp, dp, self.ranks.device, folder, failure)
        if self.adapter is None:
            self.base_folders |= {Path(folder).resolve()}

    def stream_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole weights on the device, one at a time, with transformers' names and any adapter merged in.

        Every rank takes all of them, since each is gathered as it is asked for.
        """
        self.finish_pending()
        self.make_room()
        shards: Iterator[tuple[Tensor, Placement]]
        if self.adapter is None:
            used = {
                parameter
                for sublayer in self.sublayers.values()
                for parameter in sublayer.own_parameters()
            }
            shards = (
                (parameter, each)
                for parameter, each in placements(self).items()
                if parameter in used
            )
        else:
            shards = self.adapter.merged_weights(self)
        for shard, placement in shards:
            yield from gather_full(placement.boxes(shard), self.ranks.tp)

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> nn.Module:
        """As in transformers. Every rank calls it, before there is an adapter or an optimizer."""
        check_sizes(new_num_tokens=new_num_tokens, pad_to_multiple_of=pad_to_multiple_of)
        unit, embedding, head = pad_to_multiple_of or 1, self.embedding, self.head
        tokens = new_num_tokens or self.vocab_size
        size = cards.ceil_div(tokens, unit) * unit
        tokenizer_files = (
            self.tokenizer_files
            if tokens == self.vocab_size
            else after_resize(self.tokenizer_files, tokens)
        )
        if size == self.vocab_size:
            self.tokenizer_files = tokenizer_files
            return self.get_input_embeddings()
        if self.adapter is not None or owners_of([embedding.weight, head.weight]):
            raise ValueError(
                "resize the embeddings before adding an adapter or making an optimizer"
            )
        split_evenly(
            size, self.ranks.tp.size, "vocabulary entries"
        )  # It may refuse, and nothing has changed yet.
        seed, tied = (
            None if mean_resizing else self.ranks.common_seed(),
            head.weight is embedding.weight,
        )
        for end in embedding, head:
            resize(end, size, self.ranks, seed)
        if tied:
            head.weight = embedding.weight
        self.config.vocab_size, self.resized = size, True
        self.tokenizer_files = tokenizer_files
        self.checks = TokenChecks(size, self.config.max_position_embeddings, self.ranks)
        self.errors.messages = {**self.errors.messages, **self.checks.messages}
        self.restructure()
        return self.get_input_embeddings()
