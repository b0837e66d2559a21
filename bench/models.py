"""Times Gemma 3 and experts beside transformers, and experts over an emulated link. It adds to step.json."""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any

import torch

from bench.harness import NVLS, Bench, Call, parser
from bench.layers import OPTIMUM, profile
from bench.training import Ours, attention_kinds, beside, transformers_step
from bench.workloads import Layers, Shape, on_vendor
from domino_triton.planning.overlap import BLOCKING
from domino_triton.scheduler.collectives import emulating
from domino_triton.scheduler.links import PRESETS

GEMMA, MOE = Shape("gemma3-1b", 26, 2, 2048), Shape("qwen3-30b-a3b", 4, 4, 4096)
TP = 4
Results = tuple[dict[str, Any], float]  # the details, and the headline


def _profiled(
    bench: Bench, ours: Call, peers: Mapping[str, Callable[[], Call]], needed: int
) -> Results:
    """The first `needed` peers must run."""
    details, speed = beside(bench, ours, peers, optional=list(peers)[needed:])
    return details | ({"profile": profile(ours)} if bench.gpu else {}), speed


def gemma3(bench: Bench, shape: Shape) -> Results:
    """Whole steps. SDPA needs a mask for a window, so the peer also gets the kernels that do not."""
    kinds = attention_kinds(bench)
    peers = {
        f"{kind}, compiled": partial(transformers_step, bench, shape, bench.gpu, kind)
        for kind in kinds
    }
    return _profiled(bench, bench.captured(Ours(bench, shape, bench.alone)), peers, needed=1)


def _transformers_layers(
    bench: Bench, shape: Shape, ours: Layers, experts: str, compiled: bool
) -> Call:
    """The same work as `Layers`, on the same rows."""
    from transformers import AutoModel

    options = {
        "attn_implementation": "sdpa",
        "experts_implementation": experts,
        "dtype": bench.dtype,
    }
    with bench.device:
        model = AutoModel.from_config(shape.config, **options).train()
    model.norm, model.config.output_router_logits = torch.nn.Identity(), False
    weights, forward = (
        list(model.layers.parameters()),
        torch.compile(model, dynamic=False, disable=not compiled),
    )

    def step() -> None:
        y = forward(
            inputs_embeds=(x := ours.x.detach().requires_grad_()), use_cache=False
        ).last_hidden_state
        torch.autograd.grad(y, [x, *weights], ours.dy)

    step()
    return step


def moe(bench: Bench, shape: Shape) -> Results:
    """Forward and backward of the layers. "batched_mm" is left out: it copies an expert's weights for each row."""
    ours, peers = Layers(bench, shape, None, ranks=bench.alone), {}
    forms = [("eager", False), ("grouped_mm", False)]
    if bench.gpu:
        forms += [("grouped_mm", True), *product(("sonicmoe", "deepgemm"), (False, True))]
    for experts, compiled in forms:
        peers[experts + ", compiled" * compiled] = partial(
            _transformers_layers, bench, shape, ours, experts, compiled
        )
    return _profiled(bench, bench.captured(ours), peers, needed=2)


def moe_link(bench: Bench, shape: Shape) -> Results:
    """The same layers as one tp rank. With no link they run under two plans, and the faster is the optimum."""
    arms = {"ours": bench.captured(ours := Layers(bench, shape, None))}
    free = {OPTIMUM: on_vendor(bench, BLOCKING), "our plan, no communication": ours.plan}
    with bench.over(PRESETS["none"]):  # The link is fixed when an arm is captured.
        arms |= {name: bench.captured(Layers(bench, shape, plan)) for name, plan in free.items()}
    times = bench.in_turns(arms)
    details = {"link": bench.link_name, "ranks": TP, "plan": repr(ours.plan), "arms": times}
    details |= {"profile": profile(arms["ours"])} if bench.gpu else {}
    return details, min(times[name]["ms"] for name in free) / times["ours"]["ms"]


PARTS = {
    "gemma3": (gemma3, GEMMA, "gemma3.over_compile"),
    "moe": (moe, MOE, "moe.over_transformers"),
    "moe-link": (moe_link, MOE, "qwen3-30b-a3b.nvls.of_optimum"),
}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    bench = Bench(given := options.parse_args(), TP)
    if not emulating():
        raise SystemExit("these figures are of one GPU; run it without torchrun")
    for part in given.parts:
        measure, shape, key = PARTS[part]
        details, figure = measure(bench, shape := shape.on(bench))
        headline = {key if given.link == NVLS else key.replace("nvls", bench.link.name): figure}
        bench.record_part(
            part.replace("-", "_"),
            {shape.preset: {"shape": str(shape), **details}},
            headline=headline,
        )


if __name__ == "__main__":
    main()
