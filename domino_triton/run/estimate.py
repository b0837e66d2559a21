"""How much memory a rank of `train` needs, on its card and on its host."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..kernels.cards import ceil_div
from ..models.adapters.adapter import all_linear_config
from ..models.adapters.lora_settings import LoraSettings
from ..models.configs import load_config
from ..models.heads import model_class
from ..models.meta_model import meta_model
from ..models.model import Model
from ..models.peft_methods import attach_adapter
from ..nn.options import EngineOptions
from ..planning.batch import Batch
from ..planning.call import Inputs
from ..planning.host_memory import SLAB_BYTES
from ..planning.overlap import Overlap
from ..planning.rows import Rows, token_bucket
from ..scheduler.collectives import Collectives
from ..sharding.nf4_shard import nf4_shard_of
from ..sharding.ranks import Ranks
from ..sharding.record import owners_of
from ..sharding.sharded_tensor import local_of, local_shape
from ..sharding.weight_ring import RingBucket
from ..training.matrices import layer_matrices
from ..training.muon import Muon
from ..training.optimizer import ShardedOptimizer
from ..tuning.plans import default_overlap
from .layout import Layout
from .machine import GIB

STATE_USES = {"adamw": "masters and AdamW", "muon": "masters and Muon"}
HOST = "host"  # Beside the uses of the card, a count has these three.
IN_STEP = "the optimizer's step"
LARGEST = "the largest gradient that dp reduces"  # Its lane keeps that much memory to itself.
CONTEXT = GIB  # CUDA's, with its kernels and NCCL's buffers
# What the allocator reserves beyond the tensors: so much in any job, and a share of the passes'. A
# capture can give nothing back, and no lane can use another's gaps.
LEAST_GAPS = GIB // 2
GAPS = {"graphed": 0.35, "eager": 0.15}
FEW_LAYERS = 4  # From this depth on, each further layer adds as much as the one before.


@dataclass(frozen=True)
class Need:
    """A rank's bytes at the peak of a step."""

    uses: dict[str, int]  # of its tensors on the card
    gaps: int  # that the allocator leaves between those
    host: int  # pinned

    @classmethod
    def of(cls, layout: Layout, lasting: Counter[str], in_passes: Counter[str]) -> Self:
        """Takes what `_MetaRank` has counted."""
        state = STATE_USES[layout.optimizer]
        passing = Counter({use: size for use, size in in_passes.items() if use != HOST})
        if lasting[IN_STEP] > passing.total():  # It comes when the passes' tensors are gone.
            passing = Counter({state: lasting[IN_STEP]})
        share = GAPS["graphed" if layout.graph else "eager"]
        order = ("weights", state, "gradients", "activations", "logits")
        return cls(
            uses={use: lasting[use] + passing[use] for use in order},
            gaps=LEAST_GAPS + lasting[LARGEST] + int(share * passing.total()),
            host=lasting[HOST] + ceil_div(in_passes[HOST], SLAB_BYTES) * SLAB_BYTES,
        )

    @property
    def tensors(self) -> int:
        return sum(self.uses.values())

    @property
    def card(self) -> int:
        return self.tensors + self.gaps + CONTEXT


class _AbsentPeers(Collectives):
    """One rank of a group whose other ranks do not exist."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__(None)
        self.size = size
        self.rank = rank

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        return tensor

    def transfer(self, kind: str, out: Tensor, source: Tensor, op: Any = None) -> None:
        """Moves nothing."""


Adapt = Callable[[Model], Model]  # gives a model the run's adapter, if it has one


class _MetaRank:
    """A rank's model and optimizer as `train` makes them, on the meta device."""

    def __init__(self, config: Any, adapter: Adapt, layout: Layout, tp_rank: int) -> None:
        tp = _AbsentPeers(layout.tp, tp_rank)
        ranks = Ranks(tp, _AbsentPeers(layout.dp, 0), torch.device("meta"))
        options = EngineOptions(**layout.engine_options())
        dtype = getattr(torch, layout.dtype)
        self.layout = layout
        self.model = adapter(model_class(config)(config, ranks, dtype, options))
        optimizer_class = Muon if layout.optimizer == "muon" else ShardedOptimizer
        self.optimizer = optimizer_class(self.model, offload=layout.offloads_optimizer)

    def lasting(self) -> Counter[str]:
        """Counts what is there between steps, by use."""
        tensors = [*map(local_of, self.model.parameters()), *self.model.buffers()]
        for bucket in owners_of(self.model.parameters()):
            if isinstance(bucket, RingBucket):
                bucket.prepare(training=True)
            tensors.append(bucket.weights)
        buckets = self.optimizer.buckets
        gradients = (each for bucket in buckets for each in bucket.gradients.accumulators())
        state = self.optimizer.memory()
        trained = [local_shape(each) for each in self.model.parameters() if each.requires_grad]
        largest = 4 * max(shape.numel() for shape in trained) if self.layout.dp > 1 else 0
        return Counter(
            {
                "weights": _storage_bytes(tensors),
                STATE_USES[self.layout.optimizer]: state.card,
                "gradients": _storage_bytes(gradients),
                IN_STEP: state.step,
                HOST: state.host,
                LARGEST: largest,
            }
        )

    def in_passes(self, overlap: Overlap | None) -> Counter[str]:
        """Counts the passes' peak by use, under this plan or else the layout's."""
        return self.model.engine.peak_memory(self._inputs(), overlap or self._overlap())

    def _inputs(self) -> Inputs:
        layout = self.layout
        device = self.model.ranks.device
        batch = Batch.of(torch.Size([layout.sequences, layout.seq]), None, None, device)
        ids = torch.empty(self._rows(), dtype=torch.long, device=device)
        kept = layout.recompute != "sublayers"
        objective = None
        if layout.objective != "reward":
            objective = self.model.decoder.head.mean_loss(kept, summed=True)
        rows = Rows(batch, self._rows(), None)
        return Inputs(rows=rows, ids=ids, targets=ids, objective=objective)

    def _rows(self) -> int:
        layout = self.layout
        return layout.tokens if layout.captures_steps else token_bucket(layout.tokens)

    def _overlap(self) -> Overlap:
        model = self.model
        hidden = model.decoder.head.hidden
        pinned = model.engine.options.overlap
        return pinned or default_overlap(model.ranks, self.layout.recompute, self._rows(), hidden)


class Estimator:
    """Counts the needs of one model and adapter under any layout, and keeps what it has counted.

    Walking the passes of a large model takes seconds. So it counts models of a few layers, and
    follows the line through their counts. `tokens` are those whose rows the adapter trains.
    """

    def __init__(
        self,
        config: Any,
        adapter: dict[str, Any] | None = None,
        tokens: Sequence[int] = (),
    ) -> None:
        self.config = config
        self.adapter = adapter
        self.tokens = tokens
        self.depth = config.num_hidden_layers
        self._config = cache(self._cut_config)
        self._fullest = cache(self._find_fullest)
        self._lasting = cache(self._count_lasting)
        self._in_passes = cache(self._count_passes)

    def need(self, layout: Layout, overlap: Overlap | None = None) -> Need:
        """That of the rank with the most parameters. `overlap` is a plan other than the default."""
        if not self._follows_a_line(layout, overlap):
            return self.need_in_full(layout, overlap)
        in_passes = self._extended_passes(layout, self._few_layers[1:], overlap)
        return Need.of(layout, self.lasting(layout), in_passes)

    def need_in_full(self, layout: Layout, overlap: Overlap | None = None) -> Need:
        """The same, from a walk through all the layers."""
        return Need.of(layout, self.lasting(layout), self.in_passes(layout, self.depth, overlap))

    def bounds(self, layout: Layout) -> Iterator[Need]:
        """Yields bounds from below that take ever longer to count, and last the need itself."""
        lasting = self.lasting(layout)
        yield Need.of(layout, lasting, Counter())
        depths = self._few_layers
        if depths:
            yield Need.of(layout, lasting, self.in_passes(layout, depths[0]))
            # A peak is the largest of several sums that each grow in step with the layers.
            extended = self._extended_passes(layout, depths[:2], None)
            if layout.offloads_activations:  # Only the host's bytes do so, and not quite evenly.
                extended = Counter({HOST: extended[HOST] * 9 // 10})
            yield Need.of(layout, lasting, extended)
        yield self.need(layout)

    def lasting(self, layout: Layout) -> Counter[str]:
        """What is there between steps, by use. It refuses options that no model could have."""
        offload = "optimizer" if layout.offloads_optimizer else "off"
        layout = replace(layout, seq=1, micro_batch=1, micro_batches=1)  # These do not bear on it.
        layout = replace(layout, recompute="off", offload=offload)
        depths = self._few_layers[1:]
        # Muon's rounds and the buffers for offloading grow to a limit, and so follow no line.
        if not depths or layout.optimizer == "muon":
            return self._lasting(layout, self.depth)
        first, second = (self._lasting(layout, depth) for depth in depths)
        lasting = self._extended(first, second, depths)
        state = STATE_USES[layout.optimizer]
        if layout.offloads_optimizer and second[state] > 1.01 * first[state]:
            return self._lasting(layout, self.depth)
        return lasting

    def in_passes(self, layout: Layout, depth: int, overlap: Overlap | None = None) -> Counter[str]:
        """The passes' peak by use, for a model of that many layers."""
        offload = "activations" if layout.offloads_activations else "off"
        layout = replace(layout, micro_batches=1, optimizer="adamw", offload=offload)
        return self._in_passes(layout, depth, overlap)

    def shards(self, layout: Layout) -> list[Model]:
        """Returns each tp rank's model, on the meta device."""
        return [
            self._adapted(
                meta_model(self.config, layout.tp, rank, whole_experts=layout.whole_experts)
            )
            for rank in range(layout.tp)
        ]

    @cached_property
    def whole_model(self) -> Model:
        """The model on one rank."""
        return self._adapted(meta_model(self.config, 1))

    @cached_property
    def _few_layers(self) -> tuple[int, ...]:
        """Three depths, a period of the layers' kinds apart. A shallow model has none."""
        kinds = [
            [matrix.shape for each in layer.values() for matrix in each.matrices()]
            for layer in self.whole_model.decoder.layers
        ]
        least = max(FEW_LAYERS, *(kinds.index(kind) + 1 for kind in kinds))
        for period in range(1, least + 1):
            if all(kinds[n] == kinds[n - period] for n in range(least, self.depth)):
                first = least + (self.depth - least) % period
                depths = (first, first + period, first + 2 * period)
                return depths if depths[-1] < self.depth and self._can_cut(depths) else ()
        return ()

    def _can_cut(self, depths: Sequence[int]) -> bool:
        """A config may have lists for its layers that cannot be cut to fit."""
        try:
            for depth in depths:
                meta_model(self._config(depth), 1)
        except ValueError:
            return False
        return True

    def _follows_a_line(self, layout: Layout, overlap: Overlap | None) -> bool:
        """Whether the passes' peak lies at the same place in few layers as in all of them."""
        if not self._few_layers:
            return False
        counts = [self.in_passes(layout, depth, overlap) for depth in self._few_layers]
        first, second, third = map(_on_card, counts)
        one_input = layout.tokens * self.config.hidden_size / layout.tp  # at a byte a value
        if layout.offloads_activations:  # It has levelled off.
            return third - second < one_input
        is_even = math.isclose(second - first, third - second, rel_tol=0.01, abs_tol=2**20)
        return is_even and third - second >= one_input

    def _extended_passes(
        self,
        layout: Layout,
        depths: Sequence[int],
        overlap: Overlap | None,
    ) -> Counter[str]:
        first, second = (self.in_passes(layout, depth, overlap) for depth in depths)
        return self._extended(first, second, depths)

    def _extended(
        self,
        first: Counter[str],
        second: Counter[str],
        depths: Sequence[int],
    ) -> Counter[str]:
        """Follows the line through the counts at two depths, to the model's own."""
        periods = (self.depth - depths[1]) // (depths[1] - depths[0])
        uses = first.keys() | second.keys()
        return Counter({use: second[use] + periods * (second[use] - first[use]) for use in uses})

    def _adapted(self, model: Model) -> Model:
        if self.adapter:
            fields = all_linear_config(model.decoder, self.adapter, self.tokens)
            attach_adapter(model.decoder, LoraSettings.of(fields))
        return model

    def _cut_config(self, depth: int) -> Any:
        if depth == self.depth:
            return self.config
        return load_config(self.config, num_hidden_layers=depth)

    def _find_fullest(self, tp: int, whole_experts: bool) -> int:
        config = self._config(min(self._few_layers, default=self.depth))
        models = (meta_model(config, tp, rank, whole_experts=whole_experts) for rank in range(tp))
        return max(models, key=parameter_count).ranks.tp.rank

    def _meta_rank(self, layout: Layout, depth: int) -> _MetaRank:
        tp_rank = self._fullest(layout.tp, layout.whole_experts)
        return _MetaRank(self._config(depth), self._adapted, layout, tp_rank)

    def _count_lasting(self, layout: Layout, depth: int) -> Counter[str]:
        return self._meta_rank(layout, depth).lasting()

    def _count_passes(self, layout: Layout, depth: int, overlap: Overlap | None) -> Counter[str]:
        return self._meta_rank(layout, depth).in_passes(overlap)


def _on_card(in_passes: Counter[str]) -> int:
    return in_passes.total() - in_passes[HOST]


def parameter_count(model: Model) -> int:
    """Counts those of this rank."""
    return sum(local_shape(parameter).numel() for parameter in model.parameters())


def _storage_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def checkpoint_bytes(model: Model, optimizer: str) -> int:
    """A checkpoint's size: a master and the moments of what trains, and the rest as it is."""
    size = sum(12 * p.numel() if p.requires_grad else _frozen_bytes(p) for p in model.parameters())
    with_one_moment = layer_matrices(model) if optimizer == "muon" else ()
    return size - sum(4 * p.numel() for p in with_one_moment if p.requires_grad)


def _frozen_bytes(parameter: Tensor) -> int:
    return parameter.numel() * 9 // 16 if nf4_shard_of(parameter) else parameter.nbytes


def out_of_memory_advice(layout: Layout) -> str:
    options = []
    if layout.micro_batch > 1:
        options.append(f"--micro-batch {layout.micro_batch // 2}")
    if layout.recompute == "off" and layout.tp > 1:
        options.append("--recompute regather")
    if layout.recompute != "sublayers":
        options.append("--recompute sublayers")
    if layout.dp > 1 and not (layout.shard_weights or layout.quantize):
        options.append("--shard-weights")
    if layout.device == "cuda" and layout.offload != "both":
        options.append("--offload both")
    if layout.device == "cuda" and layout.graph:
        options.append("--no-graph")
    if layout.dtype == "float32":
        options.append("--dtype bfloat16")
    options += [f"--seq {layout.seq // 2}", "a larger --tp or --dp"]
    return f"out of memory; try {', '.join(options)}. --dry-run estimates what a rank needs"
