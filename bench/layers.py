"""Forward and backward of a few layers: against the peers, over other links and sizes, and with recomputation."""

import importlib.util
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist

import domino_triton as dt
from bench.harness import Bench, Call
from bench.peers import megatron_core, pytorch_tp
from bench.workloads import Layers, Shape, on_vendor, reference_plans
from domino_triton.planning.overlap import BLOCKING
from domino_triton.scheduler.collectives import emulating
from domino_triton.scheduler.links import PRESETS
from domino_triton.scheduler.measure import gpu_timeline

OPTIMUM, FLOOR = "Megatron's plan, no communication", "sharded norms, no communication"


def profile(step: Call) -> dict[str, Any]:
    """Where a replay's time goes."""
    timeline, kernels = gpu_timeline(step), dict[str, float]()
    for each in timeline.intervals:
        kind = each.name.partition(" ")[2] if "weight" not in each.name else "weight gradient"
        kernels[kind] = kernels.get(kind, 0.0) + each.end - each.start
    figures = {name: getattr(timeline, name) for name in ("step_ms", "compute_ms", "collective_ms", "exposed_ms")}
    return figures | {"kernel_ms": dict(sorted(kernels.items(), key=lambda pair: -pair[1])[:14])}


def against_peers(bench: Bench, shape: Shape, peers: bool) -> tuple[dict[str, Any], dict[str, float]]:
    """The arms' figures, and the headline ratios."""
    arms: dict[str, Call] = {}
    memory: dict[str, float | None] = {}

    def enter(name: str, build: Callable[[], Call], eager: bool = False, peer: bool = False) -> Any:
        base, call = bench.allocated_gib(), build()
        arms[name] = bench.bare_graph(call) if peer else bench.captured(call)
        memory[name] = bench.peak_gib(call, base)
        if eager:
            arms[f"{name}, no graph"] = call
        return call

    began = time.perf_counter()
    ours = enter("ours", partial(Layers, bench, shape, None), eager=True)
    first_steps_s = time.perf_counter() - began
    for name, plan in reference_plans(bench).items():
        enter(name, partial(Layers, bench, shape, plan))
    if emulating() and bench.gpu:  # The link is fixed when an arm is captured.
        with bench.over(PRESETS["none"]):
            enter(OPTIMUM, partial(Layers, bench, shape, on_vendor(bench, BLOCKING)))
            enter(FLOOR, partial(Layers, bench, shape, on_vendor(bench, replace(BLOCKING, sharded=True))))
    if peers:
        enter("PyTorch TP + torch.compile", partial(pytorch_tp, bench, shape), eager=True, peer=True)
    if peers and bench.gpu and importlib.util.find_spec("megatron"):
        enter("Megatron-Core", partial(megatron_core, bench, shape, False), eager=True, peer=True)
        enter("Megatron-Core, sequence parallel", partial(megatron_core, bench, shape, True), eager=True, peer=True)
    elif peers and dist.get_rank() == 0:
        print("Megatron-Core is left out: it needs a GPU and this package's [bench] extra")

    times = bench.in_turns(arms)
    ms = {name: each["ms"] for name, each in times.items()}
    peer_times = {
        "over_megatron": [t for name, t in ms.items() if name.startswith("Megatron-Core")],
        "over_pytorch": [t for name, t in ms.items() if name.startswith("PyTorch")],
        "over_domino": [ms["released Domino's plan"]],
        "of_optimum": [t for name, t in ms.items() if name == OPTIMUM],
        "eager_over_graphed_time": [ms["ours, no graph"]],
    }
    details = {"shape": str(shape), "plan": repr(ours.plan), "first_steps_s": first_steps_s}
    details |= {"arms": {name: each | {"peak_gib": memory.get(name)} for name, each in times.items()}}
    if bench.gpu:
        details |= {"profile": {name: profile(arms[name]) for name in ("ours", OPTIMUM) if name in arms}}
    return details, {f"{shape.preset}.{key}": min(t) / ms["ours"] for key, t in peer_times.items() if t}


def over_link(bench: Bench, shape: Shape, link: str, tokens: int) -> dict[str, Any]:
    """The tuned plan against the blocking one."""
    shape = replace(shape, layers=4, batch=max(tokens // shape.seq, 1), seq=min(tokens, shape.seq)).on(bench)
    with bench.over(PRESETS[link]):
        ours, blocking = Layers(bench, shape, None), Layers(bench, shape, on_vendor(bench, BLOCKING))
        times = bench.in_turns({"tuned": bench.captured(ours), "blocking": bench.captured(blocking)}, window_ms=100)
    ms = times["tuned"]["ms"]
    return {"over_blocking": times["blocking"]["ms"] / ms, "ms": ms, "plan": repr(ours.plan)}


def recomputation(bench: Bench, shape: Shape) -> dict[str, Any]:
    arms, memory = {}, {}
    for mode in "off", "regather", "sublayers":
        base, layers = bench.allocated_gib(), Layers(bench, shape, dt.Overlap(), mode)
        arms[mode] = bench.captured(layers)
        memory[mode] = bench.peak_gib(layers, base)
    return {mode: each | {"peak_gib": memory[mode]} for mode, each in bench.in_turns(arms).items()}
