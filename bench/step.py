"""Times steps against the peers, and writes step.json. Under torchrun it runs on the real ranks."""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from itertools import product

import torch

from bench import layers, post_training, training
from bench.harness import Bench, parser
from bench.workloads import SHAPES, Shape
from domino_triton.scheduler.collectives import Collectives, emulating
from domino_triton.scheduler.links import PRESETS

PARTS = ("layers", "fp8", "memory", "links", "recompute", "whole", "dp", "one-gpu", "lora", "dpo")


def on_one_gpu(bench: Bench, parts: list[str]) -> None:
    if "one-gpu" in parts:
        roomy = (
            bench.gpu and torch.cuda.mem_get_info()[1] > 120 * 2**30
        )  # Four rows of both sides do not fit 80 GB.
        for precision in None, "fp8":
            details, headline = training.one_gpu(
                bench, Shape("llama3.2-1b", 16, 4 if roomy else 2, 2048).on(bench), precision
            )
            bench.record_part(
                "one_gpu", {"llama3.2-1b" + " in fp8" * bool(precision): details}, headline=headline
            )
    for part, compare, rows in ("lora", post_training.lora, 2), ("dpo", post_training.dpo, 8):
        if (
            part in parts and emulating()
        ):  # They use no link, and under torchrun TRL would start DDP.
            details, headline = compare(bench, Shape("llama3.2-1b", 16, rows, 2048).on(bench))
            bench.record_part(part, {"llama3.2-1b": details}, headline=headline)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options.add_argument(
        "--links", nargs="+", choices=PRESETS, default=list(PRESETS), help="for the part 'links'"
    )
    options.add_argument(
        "--tokens", nargs="+", type=int, default=[512, 16384, 65536], help="for the part 'links'"
    )
    options.add_argument(
        "--no-peers", action="store_true", help="leave out Megatron-Core, PyTorch TP and torchao"
    )
    given = options.parse_args()
    bench, llama = Bench(given, dp=8 if "dp" in given.parts else 1), SHAPES["llama3-8b"]
    replicas, bench.ranks.dp = bench.ranks.dp, Collectives(None)
    record = bench.record_part

    compared = {
        "layers": layers.against_peers,
        "fp8": layers.in_fp8,
        "memory": layers.in_less_memory,
    }
    for part, name in product((part for part in compared if part in given.parts), given.shapes):
        details, headline = compared[part](bench, SHAPES[name].on(bench), not given.no_peers)
        record(part, {bench.key(name): details}, headline=headline)
    if "recompute" in given.parts:
        record("recompute", layers.recomputation(bench, llama.on(bench)))
    for tokens, link in (
        product(given.tokens, given.links) if "links" in given.parts and emulating() else ()
    ):
        record("links", {f"{link}, {tokens} tokens": layers.over_link(bench, llama, link, tokens)})
    for name in given.shapes if "whole" in given.parts else ():
        if name != "llama3-70b":  # One rank of eight does not fit a card.
            record(
                "whole",
                {name: training.whole_steps(bench, training.full_depth(SHAPES[name]).on(bench))},
            )
    on_one_gpu(bench, given.parts)
    if "dp" in given.parts and replicas.size > 1:
        bench.ranks.dp = replicas
        if emulating():
            replicas.group.link = PRESETS["infiniband"]  # type: ignore[union-attr]
        record(
            "dp", {"llama3-8b": training.data_parallel(bench, training.full_depth(llama).on(bench))}
        )


if __name__ == "__main__":
    main()
