"""How a run is split, and about how much memory a rank needs."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from ..models.adapter import all_linear_config
from ..models.lora_settings import LoraSettings
from ..models.meta_model import meta_model
from ..models.model import Model
from ..models.peft_methods import attach_adapter
from ..sharding.buckets import BUCKET_BYTES
from ..tuning.plans import default_overlap
from .job import Layout, types_in_words


def _size(layout: Layout) -> int:
    return 4 if layout.dtype == "float32" else 2


def _column(layout: Layout) -> int:
    """The bytes of one value for each token of a forward pass."""
    return layout.micro_batch * layout.seq * _size(layout)


def _streams(model: Model) -> int:
    """How often the boundaries keep their rows: the residual, and the input of any norm of the output."""
    return sum(1 + (each.post_norm is not None) for each in model.decoder.sublayers[1:-1])


def _rows(model: Model, layout: Layout, recompute: str) -> tuple[float, float]:
    """Values a token: those that the layers keep for the backward pass, and those that one of them works with."""
    hidden, sublayers = model.decoder.head.hidden, model.decoder.sublayers[1:-1]
    inside, working = zip(*(each.footprint() for each in sublayers), strict=True)
    if (
        recompute == "sublayers" and layout.tp == 1
    ):  # One input a layer, attention's inside, and a chunk of the MLP's.
        chunks = default_overlap(
            model.ranks, recompute, layout.micro_batch * layout.seq, hidden
        ).chunks
        return _streams(model) * hidden / 2, inside[0] + 2 * max(working) / chunks
    shrunk = (
        layout.precision == "fp8" and not model.adapter
    )  # An adapter needs its rows as they are.
    share = 1 / _size(layout) if shrunk else 1
    inputs = (
        _streams(model) * hidden / layout.tp + (recompute == "off") * len(inside) * hidden * share
    )
    if recompute == "sublayers":
        return inputs, max(inside) + max(working)
    # In fp8, the input of "out" is kept as a byte a value: beside attention's own result, and in place of the MLP's.
    narrow = [
        each.matrices()[1].shape[-1] * (share - each.row_wise) for each in sublayers if shrunk
    ]
    return inputs + sum(inside) + sum(narrow), max(working)


def _buckets(model: Model, dp: int) -> tuple[float, float]:
    """Bytes of whole gradients on their way over dp: while the head runs backward, and while a layer does."""
    if dp == 1:
        return 0, 0
    _, *layers, head = (
        4 * sum(p.numel() for p in s.matrices() if p.requires_grad) for s in model.decoder.sublayers
    )
    tied = head if model.config.tie_word_embeddings else 0  # Its bucket waits for the embedding.
    shared = min(
        BUCKET_BYTES, sum(layers)
    )  # Small matrices lie in one bucket with their neighbours.
    pair = max(a + b + max(a, b) / dp for a, b in pairwise(layers))
    return head * (1 + 1 / dp) + max(layers[-1], shared), tied + max(
        pair, min(shared * (2 + 1 / dp), sum(layers))
    )


def memory(model: Model, layout: Layout, recompute: str) -> dict[str, float]:
    """Bytes, by use, at the fuller of two moments: in the head's backward pass, or in the last layer's.

    It leaves out CUDA's context, NCCL's buffers and what the allocator holds in reserve.
    """
    size, hidden = _size(layout), model.decoder.head.hidden
    frozen, learning = (
        sum(p.numel() for p in model.parameters() if p.requires_grad == on) for on in (False, True)
    )
    own = 4 if model.adapter else size  # An adapter is fp32, and so its own master.
    (kept, working), (at_head, in_layer) = (
        _rows(model, layout, recompute),
        _buckets(model, layout.dp),
    )
    logits = model.decoder.head.block if recompute == "sublayers" else len(model.decoder.head.own)
    replaced = (
        logits * hidden * size if model.decoder.head.chosen else 0
    )  # those rows of the head, with trained tokens put in
    layers = model.decoder.sublayers[1:-1] if layout.precision == "fp8" else []
    casts = 2 * sum(
        matrix.numel() for each in layers for matrix in each.matrices()
    )  # in both layouts

    def moment(buckets: float, values: float, logits: int, copied: int) -> dict[str, float]:
        return {
            "weights": learning * own + frozen * size + casts + copied,
            "masters and AdamW": learning * (8 if own == 4 else 12) / layout.dp,
            "gradients": learning * 4 / layout.dp + buckets,
            "activations": _column(layout) * (kept + values),
            "logits": _column(layout) * logits,
        }

    return _fullest(
        [
            moment(at_head, 3 * hidden, logits, replaced),
            moment(in_layer, working + 4 * hidden, 0, 0),
        ]
    )


def _fullest(candidates: Iterable[dict[str, float]]) -> dict[str, float]:
    return max(candidates, key=lambda uses: sum(uses.values()))


def checkpoint_bytes(model: Model) -> int:
    """Over all ranks: a master and two moments of what learns, and the rest as it is."""
    return model.ranks.tp.size * sum(
        12 * p.numel() if p.requires_grad else p.nbytes for p in model.parameters()
    )


def describe(
    config: Any,
    layout: Layout,
    recompute: str,
    adapter: dict[str, Any] | None = None,
    tokens: Sequence[int] = (),
) -> str:
    models = [meta_model(config, layout.tp, rank) for rank in range(layout.tp)]
    if adapter:
        for model in models:
            attach_adapter(
                model.decoder, LoraSettings.of(all_linear_config(model.decoder, adapter, tokens))
            )
    types = types_in_words(layout.dtype, layout.precision)
    lines = [
        f"tp={layout.tp} dp={layout.dp}, {types} on {layout.device}, recompute {recompute}",
        f"a replica's step is {layout.micro_batches} micro-batch(es) of {layout.micro_batch} x {layout.seq} tokens",
        "tp rank   heads  KV heads  MLP columns  vocabulary     parameters",
    ]
    for rank, model in enumerate(models):
        attention: Any = model.decoder.sublayers[1]
        mlp = model.decoder.sublayers[2]
        shares: list[Any] = [
            attention.heads.queries,
            attention.heads.kv_count,
            mlp.matrices()[1].shape[-1],
        ]
        shares += [len(model.decoder.head.own), sum(p.numel() for p in model.parameters())]
        lines.append("{:7} {:7} {:9} {:12} {:11} {:14,}".format(rank, *shares))
    uses = _fullest(memory(model, layout, recompute) for model in models)
    lines.append("estimated memory of the fullest rank")
    lines += [
        f"  {use:18} {size / 2**30:8.2f} GiB"
        for use, size in (uses | {"total": sum(uses.values())}).items()
    ]
    if layout.device == "cuda" and layout.tp > 1 and recompute == "off":
        rows = _streams(models[0]) * models[0].decoder.head.hidden * (1 - 1 / layout.tp)
        lines.append(
            f"the tuner may choose all-reduces, which keep {rows * _column(layout) / 2**30:.2f} GiB more"
        )
        lines[-1] += "; --chunks 2 rules them out"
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
