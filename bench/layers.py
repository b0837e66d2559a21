"""Forward and backward of a few layers: beside the peers, in fp8, over links, in less memory."""

import importlib.util
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist

import domino_triton as dt
from bench.harness import Bench, Call
from bench.peers import RECIPES, megatron_core, pytorch_tp
from bench.workloads import Layers, Shape, on_vendor, reference_plans
from domino_triton.graphs.step import WARM_UP
from domino_triton.planning.overlap import BLOCKING
from domino_triton.profiling.measure import gpu_timeline
from domino_triton.scheduler.collectives import emulating
from domino_triton.scheduler.links import PRESETS, Still
from domino_triton.sharding.ranks import Ranks

OPTIMUM = "Megatron's plan, no communication"
FLOOR = "sharded norms, nothing moved"
PLAIN_LOOP = "ours, plain loop"
SEQUENCE_PARALLEL = "Megatron-Core in bf16, sequence parallel"


def profile(step: Call) -> dict[str, Any]:
    """Returns where a replay's time goes."""
    timeline = gpu_timeline(step)
    kernels: dict[str, float] = {}
    for each in timeline.intervals:
        first, _, rest = each.name.partition(" ")
        kind = f"weight {rest}" if first.endswith("weight") else rest or first
        kernels[kind] = kernels.get(kind, 0.0) + each.end - each.start
    names = ("step_ms", "compute_ms", "collective_ms", "exposed_ms")
    figures = {name: getattr(timeline, name) for name in names}
    longest = sorted(kernels.items(), key=lambda pair: -pair[1])[:14]
    return figures | {"kernel_ms": dict(longest)}


class Arms:
    """Ways to do one job, captured as they are entered, and then timed in rounds."""

    def __init__(self, bench: Bench, shape: Shape) -> None:
        self.bench = bench
        self.shape = shape
        self.calls: dict[str, Call] = {}
        self.memory: dict[str, float | None] = {}
        self.times: dict[str, dict[str, float]] = {}

    def enter(
        self,
        name: str,
        build: Callable[[], Call],
        eager: bool = False,
        peer: bool = False,
    ) -> Any:
        """Builds an arm and captures it. With `eager` it is also timed without a graph."""
        bench = self.bench
        base = bench.allocated_gib()
        call = build()
        self.calls[name] = bench.bare_graph(call) if peer else bench.captured(call)
        self.memory[name] = bench.peak_gib(call, base)
        if eager:
            self.calls[f"{name}, no graph"] = call
        return call

    def ours(
        self,
        name: str,
        plan: dt.Overlap | None = None,
        eager: bool = False,
        **options: Any,
    ) -> Layers:
        return self.enter(name, partial(Layers, self.bench, self.shape, plan, **options), eager)

    def plain_loop(self) -> None:
        """Enters our layers as a user gets them, with no decorator and no option."""
        layers = Layers(self.bench, self.shape, None, graphs=True)
        self.calls[PLAIN_LOOP] = layers
        for _ in range(WARM_UP + 1):
            layers()
        if self.bench.gpu and not layers.stack.engine.replays.replayed:
            raise RuntimeError("the plain loop was not captured")

    def megatron(self, forms: tuple[bool, ...] = (False, True)) -> None:
        """Enters Megatron-Core. Each of `forms` says whether it is sequence parallel."""
        if self.bench.gpu and importlib.util.find_spec("megatron"):
            for sharded in forms:
                name = SEQUENCE_PARALLEL if sharded else "Megatron-Core in bf16"
                build = partial(megatron_core, self.bench, self.shape, sharded)
                self.enter(name, build, eager=True, peer=True)
        elif dist.get_rank() == 0:
            print("Megatron-Core is left out: it needs a GPU and this package's [bench] extra")

    def race(self, profiled: tuple[str, ...]) -> dict[str, Any]:
        self.times = self.bench.in_turns(self.calls)
        arms = {
            name: each | {"peak_gib": self.memory.get(name)} for name, each in self.times.items()
        }
        profiles = {
            name: profile(self.calls[name])
            for name in profiled
            if name in self.calls and self.bench.gpu
        }
        return {"shape": str(self.shape), "arms": arms, "profile": profiles}

    def ratios(self, ours: str, **prefixes: str) -> dict[str, float]:
        """For each prefix, the least time of the arms whose names have it, over that of `ours`."""
        model = self.bench.key(self.shape.preset)
        ratios = {}
        for key, prefix in prefixes.items():
            times = [each["ms"] for name, each in self.times.items() if name.startswith(prefix)]
            if times:
                ratios[f"{model}.{key}"] = min(times) / self.times[ours]["ms"]
        return ratios


Results = tuple[dict[str, Any], dict[str, float]]  # the arms' figures, and the headline ratios


def _enter_other_plans(arms: Arms, peers: bool) -> None:
    """Enters the arms that the ratios to Megatron-Core and to the optimum do not need."""
    bench = arms.bench
    for name, plan in reference_plans(bench).items():
        arms.ours(name, plan)
    if emulating():
        still = Ranks(Still(bench.ranks.tp.group), bench.alone.dp, bench.device)
        arms.ours(FLOOR, on_vendor(bench, replace(BLOCKING, sharded=True)), ranks=still)
    if peers:
        build = partial(pytorch_tp, bench, arms.shape)
        arms.enter("PyTorch TP + torch.compile", build, eager=True, peer=True)


def against_peers(bench: Bench, shape: Shape, peers: bool, all_arms: bool = True) -> Results:
    """Times ours beside every form of Megatron-Core and the optimum, and perhaps all the others."""
    arms = Arms(bench, shape)
    began = time.perf_counter()
    ours = arms.ours("ours", eager=all_arms)
    first_steps_s = time.perf_counter() - began
    if emulating():
        with bench.over(PRESETS["none"]):  # The link is fixed when an arm is captured.
            arms.ours(OPTIMUM, on_vendor(bench, BLOCKING))
    if all_arms:
        _enter_other_plans(arms, peers)
    if peers:
        arms.megatron()

    details = arms.race(("ours", OPTIMUM))
    details |= {"plan": repr(ours.plan), "first_steps_s": first_steps_s}
    ratios = arms.ratios(
        "ours",
        over_megatron="Megatron-Core",
        over_pytorch="PyTorch",
        over_domino="released Domino's plan",
        of_optimum=OPTIMUM,
        of_floor=FLOOR,
        eager_over_graphed_time="ours, no graph",
    )
    return details, ratios


def in_a_plain_loop(bench: Bench, shape: Shape) -> Results:
    """Times the layers as a user's loop gets them, beside the same inside `dt.graphed`."""
    arms = Arms(bench, shape)
    ours = arms.ours("graphed")
    arms.plain_loop()
    details = arms.race(()) | {"plan": repr(ours.plan)}
    return details, arms.ratios(PLAIN_LOOP, plain_loop_of_graphed="graphed")


def beside_optimum(bench: Bench, shape: Shape) -> tuple[dict[str, Any], float]:
    """Times the layers as one tp rank. The optimum is the faster of two plans with no link."""
    ours = Layers(bench, shape, None)
    arms = {"ours": bench.captured(ours)}
    free = {OPTIMUM: on_vendor(bench, BLOCKING), "our plan, no communication": ours.plan}
    with bench.over(PRESETS["none"]):  # The link is fixed when an arm is captured.
        arms |= {name: bench.captured(Layers(bench, shape, plan)) for name, plan in free.items()}
    times = bench.in_turns(arms)
    details = {"plan": repr(ours.plan), "arms": times}
    if bench.gpu:
        details["profile"] = profile(arms["ours"])
    return details, min(times[name]["ms"] for name in free) / times["ours"]["ms"]


def in_fp8(bench: Bench, shape: Shape, peers: bool) -> Results:
    """Times fp8 with the weights cast in every pass, as they are after an optimizer's step."""
    arms = Arms(bench, shape)
    name = "ours in fp8"
    ours = arms.ours(name, precision="fp8")
    arms.ours("ours in bf16")
    if peers and importlib.util.find_spec("torchao"):
        for recipe in RECIPES:
            peer = f"PyTorch TP + torchao's {recipe} fp8 + torch.compile"
            arms.enter(peer, partial(pytorch_tp, bench, shape, recipe), eager=True, peer=True)
    elif peers and dist.get_rank() == 0:
        print("torchao is left out: it needs this package's [bench] extra")
    if peers:
        arms.megatron()
    details = arms.race((name,)) | {"plan": repr(ours.plan)}
    ratios = arms.ratios(
        name,
        fp8_over_megatron="Megatron-Core",
        fp8_over_torchao="PyTorch",
        fp8_over_bf16="ours in bf16",
    )
    return details, ratios


def in_less_memory(bench: Bench, shape: Shape, peers: bool) -> Results:
    """Times the plan that regathers, tuned for itself, beside our best and the leanest peer."""
    arms = Arms(bench, shape)
    name = "regathering"
    plans = {
        "plan": repr(arms.ours("ours").plan),
        "regathering_plan": repr(arms.ours(name, recompute="regather").plan),
    }
    if peers:
        arms.megatron((True,))
    details = arms.race((name,)) | plans
    ratios = arms.ratios("ours", regather_over_best_time=name)
    our_peak = arms.memory[name]
    their_peak = arms.memory.get(SEQUENCE_PARALLEL)
    if our_peak and their_peak:
        ratios[f"{bench.key(shape.preset)}.regather_peak_over_megatron"] = our_peak / their_peak
    return details, ratios


def over_link(bench: Bench, shape: Shape, link: str, tokens: int) -> dict[str, Any]:
    """Times the tuned plan against the blocking one."""
    batch = max(tokens // shape.seq, 1)
    shape = replace(shape, layers=4, batch=batch, seq=min(tokens, shape.seq)).on(bench)
    with bench.over(PRESETS[link]):
        ours = Layers(bench, shape, None)
        blocking = Layers(bench, shape, on_vendor(bench, BLOCKING))
        arms = {"tuned": bench.captured(ours), "blocking": bench.captured(blocking)}
        times = bench.in_turns(arms, window_ms=100)
    ms = times["tuned"]["ms"]
    return {
        "over_blocking": times["blocking"]["ms"] / ms,
        "ms": ms,
        "plan": repr(ours.plan),
        "link": f"emulated link {link}",
    }


def recomputation(bench: Bench, shape: Shape) -> dict[str, Any]:
    arms = {}
    memory = {}
    for mode in "off", "regather", "sublayers":
        base = bench.allocated_gib()
        layers = Layers(bench, shape, dt.Overlap(), mode)
        arms[mode] = bench.captured(layers)
        memory[mode] = bench.peak_gib(layers, base)
    return {mode: each | {"peak_gib": memory[mode]} for mode, each in bench.in_turns(arms).items()}
