"""What `train --dry-run` prints: the split, a rank's memory, and whether that fits."""

from collections.abc import Sequence
from typing import Any

from ..models.model import Model
from ..nn import MLP, Attention, DeltaNet, Experts, LatentAttention
from ..planning.overlap import Overlap
from ..sharding.sharded_tensor import local_shape
from .estimate import CONTEXT, Estimator, parameter_count
from .fitting import choose
from .job import lay_out, search_for
from .layout import Layout, types_in_words
from .machine import GIB, Machine
from .sources import RunSources


def dry_run(sources: RunSources, machine: Machine | None) -> str:
    settings = sources.settings
    layout = lay_out(sources, machine)
    tokens = trained_tokens_if_known(sources)
    if machine is None:
        lines = [describe(Estimator(sources.config, settings.adapter, tokens), layout)]
        if layout.device == "cuda":
            lines.append("this machine has no GPU; to see whether the job fits, give --card-memory")
        return "\n".join(lines)
    search = search_for(sources, layout, machine, tokens)
    choice = choose(search)
    return "\n".join([describe(search.estimator, choice.layout), *choice.lines])


def trained_tokens_if_known(sources: RunSources) -> list[int]:
    """With --seq the data has not been read, and an estimate does not read it for this alone."""
    settings = sources.settings
    has_read_data = bool(settings.data) and not settings.seq
    trains_tokens = settings.lora and settings.objective == "sft"
    return sources.data.control_tokens if trains_tokens and has_read_data else []


def describe(estimator: Estimator, layout: Layout) -> str:
    types = types_in_words(layout.dtype, layout.precision, layout.quantize)
    savings = f"recompute {layout.recompute}"
    if layout.offload != "off":
        savings += f", offload {layout.offload}"
    if layout.shard_weights:
        savings += ", weights sharded over dp"
    lines = [
        f"tp={layout.tp} dp={layout.dp}, {types} on {layout.device}, {savings}",
        f"a replica's step is {layout.micro_batches} micro-batch(es) "
        f"of {layout.batch_in_words(layout.micro_batch)}",
        *_describe_shards(estimator.shards(layout)),
        *_describe_memory(estimator, layout),
    ]
    return "\n".join(lines)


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
    sizes["vocabulary"] = local_shape(model.decoder.embedding.weight)[0]
    sizes["parameters"] = f"{parameter_count(model):,}"
    return {title: str(size) for title, size in sizes.items()}


def _describe_memory(estimator: Estimator, layout: Layout) -> list[str]:
    need = estimator.need(layout)
    sizes = need.uses | {"total": need.tensors}
    if layout.device == "cuda":
        sizes["gaps in the graph" if layout.graph else "gaps"] = need.gaps
        sizes["CUDA's context"] = CONTEXT
        sizes["of the card"] = need.card
    if need.host:
        sizes["of the host"] = need.host
    lines = ["estimated memory of the fullest rank"]
    lines += [f"  {use:18} {size / GIB:8.2f} GiB" for use, size in sizes.items()]

    is_tuned = layout.device == "cuda" and layout.tp > 1 and not layout.chunks
    if is_tuned and layout.recompute == "off":
        more = estimator.need(layout, Overlap(sharded=False)).tensors - need.tensors
        lines.append(
            f"where there is room, the tuner may choose all-reduces, which keep {more / GIB:.2f} "
            "GiB more; --chunks 2 rules them out"
        )
    return lines
