"""Whole steps of a plain loop on ragged batches, beside transformers with and without Liger.

Every arm runs on one GPU, with bf16 weights, clipping and torch's fused AdamW, in a new process
with nothing compiled or tuned. Each batch has another shape.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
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
from transformers.utils import is_flash_attn_2_available

import domino_triton as dt
from bench.harness import REHEARSAL, Bench, failure, parser
from bench.workloads import Shape

SHAPE = Shape("llama3.2-1b", 16, 8, 900)
SHORTEST = 40
WINDOW = 30  # steps
WINDOWS = 5  # The first window's steps are not counted.
OURS = "ours"
PLAIN = "transformers"
LIGER = "transformers + Liger"
PADDING_FREE = "transformers + Liger, padding-free"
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
    found[LIGER] = Arm("sdpa", liger=True)
    kinds = ["varlen", "sdpa"]
    if is_flash_attn_2_available():
        kinds.append("flash_attention_2")
    for kind in kinds:
        found[f"{PADDING_FREE}, {kind}"] = Arm(kind, liger=True, flattened=True)
    return found


def batches(shape: Shape, steps: int, flattened: bool) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields each batch with its count of real tokens. They are the same in every arm."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = shape.config.vocab_size
    shortest = 2 if shape.small else SHORTEST
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    for _ in range(steps):
        lengths = torch.randint(shortest, shape.seq + 1, (shape.batch,), generator=generator)
        sequences = [torch.randint(vocabulary, (n,), generator=generator) for n in lengths.tolist()]
        if flattened:
            batch = flatten([{"input_ids": ids.tolist()} for ids in sequences])
        else:
            labels = pad_sequence(sequences, batch_first=True, padding_value=-100)
            batch = {
                "input_ids": labels.clamp(min=0),
                "attention_mask": (labels >= 0).long(),
                "labels": labels,
            }
        yield batch, int(lengths.sum())


def _varlen(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    scaling: float,
    **given: Any,
) -> Any:
    """torch's own FlashAttention over documents, so that the peer needs no flash-attn package."""
    options: dict[str, Any] = {}
    if GROUPED:
        options["enable_gqa"] = True
    else:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))  # [tokens, heads, size]
    out = varlen_attn(
        q,
        k,
        v,
        given["cu_seq_lens_q"],
        given["cu_seq_lens_k"],
        given["max_length_q"],
        given["max_length_k"],
        scale=scaling,
        window_size=(-1, 0),
        **options,
    )
    return out[None], None


def build(bench: Bench, shape: Shape, arm: Arm) -> tuple[Any, Callable[[float], Any]]:
    """Returns the model, and what clips its gradients."""
    if arm.attention is None:
        model = dt.from_config(shape.config, bench.alone, dtype=bench.dtype)
        return model, partial(dt.clip_grad_norm_, model)
    if arm.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    transformers.AttentionInterface.register("varlen", _varlen)
    with bench.device:
        model = transformers.AutoModelForCausalLM.from_config(
            shape.config,
            attn_implementation=arm.attention,
            dtype=bench.dtype,
        )
    return model.train(), partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()))


def loop(given: Namespace, arm: Arm) -> Figures:
    bench = Bench(given)
    shape = SHAPE.on(bench)
    # A peer captures nothing, so all its steps are alike to a rehearsal.
    brief = bench.small or (REHEARSAL and arm.attention is not None)
    window = 2 if brief else WINDOW
    work = list(batches(shape, window * WINDOWS, arm.flattened))
    began = time.perf_counter()
    model, clip = build(bench, shape, arm)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    ends = []
    peaks: dict[str, list[float]] = {"reserved_gib": [], "allocated_gib": []}
    for number, (batch, _) in enumerate(work, 1):
        batch = {
            name: value.to(bench.device) if isinstance(value, Tensor) else value
            for name, value in batch.items()
        }
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        clip(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite() and not REHEARSAL:  # This also waits for the device.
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
        "median_ms": statistics.median(ms),
        "slowest_ms": max(ms),
        **peaks,
    }
    if arm.attention is None:
        figures["captures"] = model.engine.replays.captures
    return figures


def headline(found: dict[str, Figures]) -> dict[str, float]:
    """Compares ours with the best arm of each kind."""
    ours = found[OURS]
    ran = {name: each for name, each in found.items() if "failed" not in each}
    ratios = {
        "ragged.slowest_over_median": ours["slowest_ms"] / ours["median_ms"],
        "ragged.over_transformers": ours["tokens_per_s"] / found[PLAIN]["tokens_per_s"],
    }
    speeds = [each["tokens_per_s"] for name, each in ran.items() if name.startswith(PADDING_FREE)]
    if speeds:
        ratios["ragged.over_liger_padding_free"] = ours["tokens_per_s"] / max(speeds)
    if LIGER in ran:
        # A graph's pool counts as reserved, but not as allocated.
        our_gib = max(ours["reserved_gib"][1:])
        ratios["ragged.memory_of_liger"] = our_gib / max(ran[LIGER]["reserved_gib"][1:])
    return ratios


def in_a_new_process(given: Namespace, arm: Arm) -> Figures:
    # A fork cannot use CUDA.
    start = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, start) as process:
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", DOMINO_TRITON_CACHE=f"{folder}/ours")
        return process.submit(loop, given, arm).result()


def main() -> None:
    given = parser(__doc__).parse_args()
    if "RANK" in os.environ:
        raise SystemExit("it starts processes of its own; run it without torchrun")
    found = {}
    for name, arm in arms().items():
        try:
            found[name] = in_a_new_process(given, arm)
        except Exception as error:
            if not arm.flattened:
                raise
            found[name] = failure(error)
        print(name, found[name], flush=True)
    bench = Bench(given)
    details = {"shape": str(SHAPE.on(bench)), "link": "none needed", "arms": found}
    bench.record_part("ragged", {SHAPE.preset: details}, headline=headline(found))


if __name__ == "__main__":
    main()
