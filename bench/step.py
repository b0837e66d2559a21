"""Times steps against the peers, and writes step.json. Under torchrun it uses the real ranks."""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from argparse import Namespace
from functools import partial
from itertools import product

import torch

from bench import layers, post_training, training
from bench.harness import Bench, parser
from bench.workloads import SHAPES
from domino_triton.scheduler.collectives import Collectives, emulating
from domino_triton.scheduler.links import PRESETS

PARTS = ("layers", "fp8", "plain-loop", "memory", "links", "recompute", "whole", "dp")
PARTS += ("one-gpu", "muon", "lora", "dpo")
SHORT_LAYERS = "megatron"  # a part that is "layers" with only Megatron-Core and the optimum


def on_layers(bench: Bench, given: Namespace) -> None:
    peers = not given.no_peers
    # By part: its name in step.json, and what measures it.
    comparisons = {
        SHORT_LAYERS: ("layers", partial(layers.against_peers, peers=peers, all_arms=False)),
        "layers": ("layers", partial(layers.against_peers, peers=peers)),
        "fp8": ("fp8", partial(layers.in_fp8, peers=peers)),
        "plain-loop": ("plain_loop", layers.in_a_plain_loop),
        "memory": ("memory", partial(layers.in_less_memory, peers=peers)),
    }
    for part, name in product(comparisons, given.shapes):
        if part in given.parts:
            section, compare = comparisons[part]
            details, headline = compare(bench, SHAPES[name].on(bench))
            bench.record_part(section, {bench.key(name): details}, headline=headline)
    llama = SHAPES["llama3-8b"]
    if "recompute" in given.parts:
        bench.record_part("recompute", layers.recomputation(bench, llama.on(bench)))
    if "links" in given.parts and emulating():
        for tokens, link in product(given.tokens, given.links):
            details = layers.over_link(bench, llama, link, tokens)
            bench.record_part("links", {f"{link}, {tokens} tokens": details})


def on_whole_models(bench: Bench, names: list[str]) -> None:
    for name in names:
        if name != "llama3-70b":  # One rank of eight does not fit a card.
            shape = training.full_depth(SHAPES[name]).on(bench)
            bench.record_part("whole", {name: training.whole_steps(bench, shape)})


def on_one_gpu(bench: Bench, parts: list[str]) -> None:
    shape = training.one_gpu_shape(bench)
    if "one-gpu" in parts:
        peer = training.transformers_step(bench, shape, compiled=bench.gpu)
        for name, precision in ("llama3.2-1b", None), ("llama3.2-1b in fp8", "fp8"):
            details, headline = training.one_gpu(bench, shape, precision, peer)
            bench.record_part("one_gpu", {name: details}, headline=headline)
        del peer
        torch.compiler.reset()  # Its caches hold the model.
        bench.forget_arms()
    if "muon" in parts:
        details, headline = training.muon_on_one_gpu(bench, shape)
        bench.record_part("one_gpu", {"llama3.2-1b with Muon": details}, headline=headline)
    for part, compare, its_shape in (
        ("lora", post_training.lora, post_training.LORA_SHAPE),
        ("dpo", post_training.dpo, post_training.DPO_SHAPE),
    ):
        # They use no link, and under torchrun TRL would start DDP.
        if part in parts and emulating():
            details, headline = compare(bench, its_shape.on(bench))
            bench.record_part(part, {"llama3.2-1b": details}, headline=headline)


def parse_arguments() -> Namespace:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=(*PARTS, SHORT_LAYERS), default=PARTS)
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options.add_argument(
        "--links",
        nargs="+",
        choices=PRESETS,
        default=list(PRESETS),
        help="for the part 'links'",
    )
    options.add_argument(
        "--tokens",
        nargs="+",
        type=int,
        default=[512, 16384, 65536],
        help="for the part 'links'",
    )
    options.add_argument(
        "--no-peers",
        action="store_true",
        help="leave out Megatron-Core, PyTorch TP and torchao",
    )
    return options.parse_args()


def main() -> None:
    given = parse_arguments()
    bench = Bench(given, dp=8 if "dp" in given.parts else 1)
    replicas = bench.ranks.dp
    bench.ranks.dp = Collectives(None)  # Only the part "dp" has replicas.

    on_layers(bench, given)
    if "whole" in given.parts:
        on_whole_models(bench, given.shapes)
    on_one_gpu(bench, given.parts)
    if "dp" in given.parts and replicas.size > 1:
        bench.ranks.dp = replicas
        if emulating():
            replicas.group.link = PRESETS["infiniband"]  # type: ignore[union-attr]
        shape = training.full_depth(SHAPES["llama3-8b"]).on(bench)
        bench.record_part("dp", {"llama3-8b": training.data_parallel(bench, shape)})
        details, headline = training.zero_stages(bench, shape)
        bench.record_part("dp", {"llama3-8b with sharded weights": details}, headline=headline)


if __name__ == "__main__":
    main()
