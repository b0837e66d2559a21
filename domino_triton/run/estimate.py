"""How a run is split, and about how much memory a rank needs."""

from typing import Any

from ..models.adapter import Adapter, everywhere
from ..models.causal_lm import CausalLM
from ..models.lora_settings import LoraSettings
from ..models.outline import outline
from ..sharding.buckets import BUCKET_BYTES
from ..tuning.plans import default_overlap
from .job import Layout


def memory(model: CausalLM, layout: Layout, recompute: str) -> dict[str, float]:
    """Bytes, by use. It leaves out CUDA's context, NCCL's buffers and what the allocator holds in reserve."""
    size, hidden = 4 if layout.dtype == "float32" else 2, model.head.hidden
    frozen, learning = ([p.numel() for p in model.parameters() if p.requires_grad == flag] for flag in (False, True))
    parameters, tokens = sum(learning), layout.micro_batch * layout.seq
    own = 4 if model.adapter else size  # An adapter is fp32, and so its own master.
    sublayers = list(model.sublayers.values())[1:-1]
    inside, working_widths = zip(*(each.footprint() for each in sublayers), strict=True)
    post_norms = sum(each.post_norm is not None for each in sublayers)  # Each keeps its input.
    kept = len(inside) * hidden * (1 / layout.tp + (recompute == "off")) + post_norms * hidden / layout.tp
    kept += max(inside) if recompute == "sublayers" else sum(inside)
    working: float = max(working_widths)
    if recompute == "sublayers" and layout.tp == 1:  # One input a layer, attention's inside, and a chunk of the MLP's.
        kept = (len(inside) + post_norms) * hidden / 2 + inside[0]
        working *= 2 / default_overlap(model.ranks, recompute, tokens, hidden).chunks
    largest, vocabulary = 4 * max(learning), len(model.head.own)
    return {
        "weights": parameters * own + sum(frozen) * size,
        "masters and AdamW": parameters * (8 if own == 4 else 12) / layout.dp,
        "gradients": parameters * 4 / layout.dp + (layout.dp > 1) * min(largest + 3 * BUCKET_BYTES, parameters * 4),
        "activations": tokens * size * (kept + working + 4 * hidden),
        "logits": tokens * size * (model.head.block if recompute == "sublayers" else vocabulary),
    }


def checkpoint_bytes(model: CausalLM) -> int:
    """Over all ranks: a master and two moments of what learns, and the rest as it is."""
    return model.ranks.tp.size * sum(12 * p.numel() if p.requires_grad else p.nbytes for p in model.parameters())


def describe(config: Any, layout: Layout, recompute: str, adapter: dict[str, Any] | None = None) -> str:
    models = [outline(config, layout.tp, rank) for rank in range(layout.tp)]
    if adapter:
        for model in models:
            model.peft = Adapter(model, LoraSettings.of(everywhere(model, adapter)))
    lines = [
        f"tp={layout.tp} dp={layout.dp}, {layout.dtype} on {layout.device}, recompute {recompute}",
        f"a replica's step is {layout.micro_batches} micro-batch(es) of {layout.micro_batch} x {layout.seq} tokens",
        "tp rank   heads  KV heads  MLP columns  vocabulary     parameters",
    ]
    for rank, model in enumerate(models):
        attention, mlp = list(model.sublayers.values())[1:3]
        shares: list[Any] = [attention.heads.queries, attention.heads.kv_count, mlp.matrices()[1].shape[-1]]  # type: ignore[union-attr]
        shares += [len(model.head.own), sum(p.numel() for p in model.parameters())]
        lines.append("{:7} {:7} {:9} {:12} {:11} {:14,}".format(rank, *shares))
    uses = max((memory(model, layout, recompute) for model in models), key=lambda each: sum(each.values()))
    lines.append("estimated memory of the fullest rank")
    lines += [f"  {use:18} {size / 2**30:8.2f} GiB" for use, size in (uses | {"total": sum(uses.values())}).items()]
    return "\n".join(lines)


def out_of_memory_advice(layout: Layout, recompute: str) -> str:
    options = [
        layout.micro_batch > 1 and f"--micro-batch {layout.micro_batch // 2}",
        recompute == "off" and layout.tp > 1 and "--recompute regather",
        recompute != "sublayers" and "--recompute sublayers",
        layout.dtype == "float32" and "--dtype bfloat16",
        f"--seq {layout.seq // 2}",
        "a larger --tp or --dp",
    ]
    ways = ", ".join(option for option in options if isinstance(option, str))
    return f"out of memory; try {ways}. --dry-run estimates what a rank needs"
