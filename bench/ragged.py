"""Whole steps of a plain loop on one GPU, each on a batch of another shape, beside transformers with and without Liger.

Every arm has bf16 weights, clipping and torch's fused AdamW, and a new process with nothing compiled or tuned.
"""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

import inspect
import multiprocessing
import os
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.utils.rnn import pad_sequence

import domino_triton as dt
from bench.harness import Bench, parser
from bench.workloads import Shape

SHAPE, SHORTEST = Shape("llama3.2-1b", 16, 8, 900), 40
WINDOW, WINDOWS = 30, 5  # The first window's steps are not counted.
OURS, PLAIN, LIGER, PADDING_FREE = (
    "ours",
    "transformers",
    "transformers + Liger",
    "transformers + Liger, padding-free",
)
GROUPED = "enable_gqa" in inspect.signature(varlen_attn).parameters  # from torch 2.12
Figures = dict[str, Any]


class Arm(NamedTuple):
    attention: str | None = None  # transformers' name for it; None for our model
    liger: bool = False
    flattened: bool = False


def arms() -> dict[str, Arm]:
    found = {OURS: Arm(), PLAIN: Arm("sdpa")}
    if not (torch.cuda.is_available() and find_spec("liger_kernel")):
        print("Liger is left out: it needs a GPU and this package's [bench] extra")
        return found
    kinds = ["varlen", "sdpa", *["flash_attention_2"] * bool(find_spec("flash_attn"))]
    return (
        found
        | {LIGER: Arm("sdpa", True)}
        | {f"{PADDING_FREE}, {kind}": Arm(kind, True, True) for kind in kinds}
    )


def batches(shape: Shape, steps: int, flattened: bool) -> Iterator[tuple[dict[str, Any], int]]:
    """Each with its count of real tokens. They are the same in every arm."""
    generator, vocabulary = torch.Generator().manual_seed(0), shape.config.vocab_size
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    for _ in range(steps):
        lengths = torch.randint(
            2 if shape.small else SHORTEST, shape.seq + 1, (shape.batch,), generator=generator
        )
        rows = [
            torch.randint(vocabulary, (length,), generator=generator) for length in lengths.tolist()
        ]
        labels = pad_sequence(rows, True, -100)
        padded = {
            "input_ids": labels.clamp(min=0),
            "attention_mask": (labels >= 0).long(),
            "labels": labels,
        }
        yield (
            flatten([{"input_ids": row.tolist()} for row in rows]) if flattened else padded,
            int(lengths.sum()),
        )


def _varlen(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **given: Any
) -> Any:
    """torch's own FlashAttention over documents, so that the peer does not depend on the flash-attn package."""
    options: dict[str, Any] = {"enable_gqa": True}
    if not GROUPED:
        options, (k, v) = {}, (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    bounds = (
        given[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    )
    out = varlen_attn(
        *(t[0].transpose(0, 1) for t in (q, k, v)),
        *bounds,
        scale=scaling,
        window_size=(-1, 0),
        **options,
    )
    return out[None], None


def build(bench: Bench, shape: Shape, arm: Arm) -> tuple[Any, Callable[[float], Any]]:
    """The model, and what clips its gradients."""
    if arm.attention is None:
        model = dt.from_config(shape.config, bench.alone, dtype=bench.dtype)
        return model, partial(dt.clip_grad_norm_, model)
    if arm.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    transformers.AttentionInterface.register("varlen", _varlen)
    with bench.device:
        model = transformers.AutoModelForCausalLM.from_config(
            shape.config, attn_implementation=arm.attention, dtype=bench.dtype
        )
    return model.train(), partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()))


def loop(given: Namespace, arm: Arm) -> Figures:
    bench = Bench(given)
    shape, window = SHAPE.on(bench), 2 if bench.small else WINDOW
    work, began = list(batches(shape, window * WINDOWS, arm.flattened)), time.perf_counter()
    model, clip = build(bench, shape, arm)
    optimizer, ends = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), []
    peaks: dict[str, list[float]] = {"reserved_gib": [], "allocated_gib": []}
    for number, (batch, _) in enumerate(work, 1):
        batch = {
            name: value.to(bench.device) if isinstance(value, Tensor) else value
            for name, value in batch.items()
        }
        (loss := model(**batch, use_cache=False).loss).backward()
        clip(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():  # This also waits for the device.
            raise RuntimeError(f"the loss of step {number} is {loss}")
        ends.append(time.perf_counter())
        if bench.gpu and number % window == 0:
            peaks["reserved_gib"].append(round(torch.cuda.max_memory_reserved() / 2**30, 2))
            peaks["allocated_gib"].append(round(torch.cuda.max_memory_allocated() / 2**30, 2))
            torch.cuda.reset_peak_memory_stats()
    ms = [1e3 * (ends[number] - ends[number - 1]) for number in range(window, len(ends))]
    figures = {
        "tokens_per_s": sum(real for _, real in work[window:]) / sum(ms) * 1e3,
        "first_step_s": ends[0] - began,
    }
    figures |= {"median_ms": statistics.median(ms), "slowest_ms": max(ms), **peaks}
    return figures | ({"captures": model.engine.replays.captures} if arm.attention is None else {})


def headline(found: dict[str, Figures]) -> dict[str, float]:
    """Against the best of the arms whose names begin so. A graph's pool counts as reserved, but not as allocated."""
    ours, ran = found[OURS], {name: each for name, each in found.items() if "failed" not in each}
    ratios = {"ragged.slowest_over_median": ours["slowest_ms"] / ours["median_ms"]}
    ratios["ragged.over_transformers"] = ours["tokens_per_s"] / found[PLAIN]["tokens_per_s"]
    if speeds := [
        each["tokens_per_s"] for name, each in ran.items() if name.startswith(PADDING_FREE)
    ]:
        ratios["ragged.over_liger_padding_free"] = ours["tokens_per_s"] / max(speeds)
    if LIGER in ran:
        ratios["ragged.memory_of_liger"] = max(ours["reserved_gib"][1:]) / max(
            ran[LIGER]["reserved_gib"][1:]
        )
    return ratios


def in_a_new_process(given: Namespace, arm: Arm) -> Figures:
    start = multiprocessing.get_context(
        "spawn" if torch.cuda.is_available() else "fork"
    )  # A fork cannot use CUDA.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, start) as process:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", DOMINO_TRITON_CACHE=f"{folder}/ours")
        return process.submit(loop, given, arm).result()


def main() -> None:
    given, found = parser(__doc__).parse_args(), {}
    if "RANK" in os.environ:
        raise SystemExit("it starts processes of its own; run it without torchrun")
    for name, arm in arms().items():
        try:
            found[name] = in_a_new_process(given, arm)
        except Exception as error:
            if not arm.flattened:
                raise
            found[name] = {"failed": f"{type(error).__name__}: {error}"[:200]}
        print(name, found[name], flush=True)
    details = {"shape": str(SHAPE.on(bench := Bench(given))), "link": "none needed", "arms": found}
    bench.record_part("ragged", {SHAPE.preset: details}, headline=headline(found))


if __name__ == "__main__":
    main()
