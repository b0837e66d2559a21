"""How a run is split, and about how much memory a rank needs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.adapters.adapter import all_linear_config
from ..models.adapters.lora_settings import LoraSettings
from ..models.heads import model_class
from ..models.meta_model import meta_model
from ..models.model import Model
from ..models.peft_methods import attach_adapter
from ..nn import MLP, Attention, DeltaNet, Experts, LatentAttention
from ..nn.options import EngineOptions
from ..planning.batch import Batch
from ..planning.call import Inputs
from ..planning.overlap import Overlap
from ..planning.rows import Rows
from ..scheduler.collectives import Collectives
from ..sharding.ranks import Ranks
from ..sharding.record import owners_of
from ..sharding.sharded_tensor import local_of, local_shape
from ..training.matrices import layer_matrices
from ..training.optimizer import ShardedOptimizer
from ..tuning.plans import default_overlap
from .job import Layout, types_in_words

GIB = 2**30
STATE_USES = {"adamw": "masters and AdamW", "muon": "masters and Muon"}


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


class _MetaRank:
    """A rank's model, optimizer and micro-batch as `train` makes them, on the meta device."""

    def __init__(self, like: Model, layout: Layout, recompute: str) -> None:
        device = torch.device("meta")
        tp = _AbsentPeers(layout.tp, like.ranks.tp.rank)
        ranks = Ranks(tp, _AbsentPeers(layout.dp, 0), device)
        options = EngineOptions(
            recompute=recompute,
            precision=layout.precision,
            shard_weights=layout.shard_weights,
            whole_experts=layout.whole_experts,
        )
        dtype = getattr(torch, layout.dtype)
        self.model = model_class(like.config)(like.config, ranks, dtype, options)
        if like.adapter is not None:
            attach_adapter(self.model.decoder, like.adapter.settings)
        self.optimizer = ShardedOptimizer(self.model)  # Muon has the same buckets.
        self.state_use = STATE_USES[layout.optimizer]
        self.one_moment = _with_one_moment(self.model, layout.optimizer)

        head = self.model.decoder.head
        batch = Batch.of(torch.Size([layout.micro_batch, layout.seq]), None, None, device)
        tokens = layout.micro_batch * layout.seq
        ids = torch.empty(tokens, dtype=torch.long, device=device)
        self.inputs = Inputs(
            rows=Rows(batch, tokens, None),
            ids=ids,
            targets=ids,
            objective=head.log_probability(kept=recompute != "sublayers", details=False),
        )
        self.default_overlap = default_overlap(ranks, recompute, tokens, head.hidden)

    def memory(self, overlap: Overlap | None = None) -> dict[str, int]:
        """Bytes by use at the peak of a step, under this plan or the default one."""
        in_passes = self.model.engine.peak_memory(self.inputs, overlap or self.default_overlap)
        buckets = self.optimizer.buckets
        parameters = list(map(local_of, self.model.parameters()))
        parameters += [bucket.weights for bucket in owners_of(self.model.parameters())]  # a ring
        weights = _storage_bytes(parameters)
        masters = [own.master for own in self.optimizer.slices.values()]
        # An fp32 weight is its own master.
        extra_masters = _storage_bytes([*parameters, *masters]) - weights
        moments = 2 * sum(master.nbytes for master in masters)
        for parameter, own in self.optimizer.slices.items():
            if parameter in self.one_moment:
                moments -= own.master.nbytes
        gradients = _storage_bytes(
            each for bucket in buckets for each in bucket.gradients.accumulators()
        )

        uses = Counter(weights=weights, gradients=gradients)
        uses[self.state_use] = extra_masters + moments
        uses += in_passes
        order = ("weights", self.state_use, "gradients", "activations", "logits")
        return {use: uses[use] for use in order}


def _with_one_moment(model: Model, optimizer: str) -> set[Tensor]:
    """Returns the parameters that have a momentum in place of AdamW's two moments."""
    return layer_matrices(model) if optimizer == "muon" else set()


def _storage_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def memory(model: Model, layout: Layout, recompute: str) -> dict[str, int]:
    """Bytes by use at the peak of a step, on a rank with this model's config, adapter and tp rank.

    It leaves out CUDA's context, NCCL's buffers and what the allocator holds in reserve.
    """
    return _MetaRank(model, layout, recompute).memory()


def checkpoint_bytes(model: Model, optimizer: str) -> int:
    """A checkpoint's size: a master and the moments of what trains, and the rest as it is."""
    size = sum(12 * p.numel() if p.requires_grad else p.nbytes for p in model.parameters())
    return size - sum(4 * p.numel() for p in _with_one_moment(model, optimizer) if p.requires_grad)


def describe(
    config: Any,
    layout: Layout,
    recompute: str,
    adapter: dict[str, Any] | None = None,
    tokens: Sequence[int] = (),
) -> str:
    """What `--dry-run` prints. `tokens` are those whose rows the adapter trains."""
    models = [
        meta_model(config, layout.tp, rank, whole_experts=layout.whole_experts)
        for rank in range(layout.tp)
    ]
    if adapter:
        for model in models:
            settings = LoraSettings.of(all_linear_config(model.decoder, adapter, tokens))
            attach_adapter(model.decoder, settings)
    types = types_in_words(layout.dtype, layout.precision)
    sharded = ", weights sharded over dp" if layout.shard_weights else ""
    lines = [
        f"tp={layout.tp} dp={layout.dp}, {types} on {layout.device}, "
        f"recompute {recompute}{sharded}",
        f"a replica's step is {layout.micro_batches} micro-batch(es) "
        f"of {layout.micro_batch} x {layout.seq} tokens",
        *_describe_shards(models),
        *_describe_memory(max(models, key=_parameter_count), layout, recompute),
    ]
    return "\n".join(lines)


def _parameter_count(model: Model) -> int:
    return sum(local_shape(parameter).numel() for parameter in model.parameters())


def _describe_shards(models: Sequence[Model]) -> list[str]:
    """A table with a row for each tp rank."""
    shards = [_shard_sizes(model) for model in models]
    rows = [list(shards[0]), *(list(shard.values()) for shard in shards)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _shard_sizes(model: Model) -> dict[str, str]:
    """One rank's row of that table by title, for the model's first sublayer of each kind."""

    def first(kind: Any) -> Any:
        return next((each for each in model.decoder.sublayers if isinstance(each, kind)), None)

    sizes: dict[str, Any] = {"tp rank": model.ranks.tp.rank}
    attention = first(Attention | LatentAttention)
    if attention is not None:
        sizes["heads"] = attention.heads.queries
        sizes["KV heads"] = attention.heads.kv_count
    deltanet = first(DeltaNet)
    if deltanet is not None:
        sizes["DeltaNet key heads"] = deltanet.heads.key_heads
        sizes["value heads"] = deltanet.heads.value_heads
    sizes["MLP columns"] = local_shape(first(MLP | Experts).matrices()[1])[-1]
    experts = first(Experts)
    if experts is not None and experts.whole:
        sizes["whole experts"] = len(experts.own_experts)
    sizes["vocabulary"] = len(model.decoder.head.own)
    sizes["parameters"] = f"{_parameter_count(model):,}"
    return {title: str(size) for title, size in sizes.items()}


def _describe_memory(fullest: Model, layout: Layout, recompute: str) -> list[str]:
    rank = _MetaRank(fullest, layout, recompute)
    uses = rank.memory()
    total = sum(uses.values())
    lines = ["estimated memory of the fullest rank"]
    for use, size in (uses | {"total": total}).items():
        lines.append(f"  {use:18} {size / GIB:8.2f} GiB")
    if layout.device == "cuda" and layout.tp > 1 and recompute == "off":
        more = sum(rank.memory(Overlap(sharded=False)).values()) - total
        lines.append(
            f"the tuner may choose all-reduces, which keep {more / GIB:.2f} GiB more; "
            "--chunks 2 rules them out"
        )
    return lines


def out_of_memory_advice(layout: Layout, recompute: str) -> str:
    options = []
    if layout.micro_batch > 1:
        options.append(f"--micro-batch {layout.micro_batch // 2}")
    if recompute == "off" and layout.tp > 1:
        options.append("--recompute regather")
    if recompute != "sublayers":
        options.append("--recompute sublayers")
    if layout.dp > 1 and not layout.shard_weights:
        options.append("--shard-weights")
    if layout.dtype == "float32":
        options.append("--dtype bfloat16")
    options += [f"--seq {layout.seq // 2}", "a larger --tp or --dp"]
    return f"out of memory; try {', '.join(options)}. --dry-run estimates what a rank needs"
