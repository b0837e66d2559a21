"""Whole training steps: embedding, layers, loss, clipping and AdamW on fp32 masters."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils import is_flash_attn_2_available

import domino_triton as dt
from bench.harness import ROUNDS, Bench, Call, failure, summary
from bench.layers import profile
from bench.workloads import Shape, reference_plans
from domino_triton.cli.trial import made_up_tokens
from domino_triton.models.configs import load_config
from domino_triton.profiling.measure import gpu_timeline
from domino_triton.scheduler.collectives import emulating
from domino_triton.scheduler.plan import DATA
from domino_triton.sharding.ranks import Ranks
from domino_triton.sharding.sharded_tensor import local_shape

MUON_STEP_TOKENS = 2**16


def full_depth(shape: Shape) -> Shape:
    return replace(shape, layers=load_config(shape.preset).num_hidden_layers)


def tokens_for(bench: Bench, shape: Shape, tp: int) -> Tensor:
    return made_up_tokens(shape.config.vocab_size, (shape.batch, shape.seq), tp).to(bench.device)


class Ours:
    """A model of ours, whose call takes one training step."""

    def __init__(
        self,
        bench: Bench,
        shape: Shape,
        ranks: Ranks,
        precision: str | None = None,
        optimizer: Callable[..., dt.ShardedOptimizer] = dt.ShardedOptimizer,
        adapter: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.model = dt.from_config(
            shape.config, ranks, dtype=bench.dtype, precision=precision, **options
        )
        if adapter is not None:
            self.model.add_adapter(adapter)
        self.ids = tokens_for(bench, shape, ranks.tp.size)
        self.optimizer = optimizer(self.model, lr=1e-5, clip=1.0)

    def __call__(self, micro_batches: int = 1) -> Tensor:
        for _ in range(micro_batches):
            loss = self.model(self.ids, labels=self.ids, keep_logits=True).loss
            loss.backward()
        self.optimizer.step()
        return loss


def captured_in_turns(bench: Bench, arms: dict[str, Callable[[], Ours]]) -> dict[str, Any]:
    """Times each arm's step there and back. Two graphs do not fit 80 GB, so each is made anew."""
    times: dict[str, list[float]] = {name: [] for name in arms}
    for name in [*arms, *reversed(arms)]:
        step = bench.captured(arms[name](), shared=False)
        times[name].append(bench.sustained_ms(step, window_ms=500))
        step.release()
        bench.forget_arms()
    return {name: summary(each) for name, each in times.items()}


def whole_steps(bench: Bench, shape: Shape) -> dict[str, Any]:
    """Times each plan on one model."""

    def under(plan: dt.Overlap | None) -> Ours:
        ours.model.overlap = plan
        return ours

    ours = Ours(bench, shape, bench.ranks)
    plans = {"ours": None, **reference_plans(bench)}
    arms = captured_in_turns(bench, {name: partial(under, plan) for name, plan in plans.items()})
    return {"shape": str(shape), "arms": arms, "skipped_steps": int(ours.optimizer.notice.count)}


def data_parallel(bench: Bench, shape: Shape) -> dict[str, Any]:
    """Measures how much dp traffic is hidden, and what the optimizer and the gradients keep."""
    base = bench.allocated_gib()
    ours = Ours(bench, shape, bench.ranks)
    parameters = sum(local_shape(parameter).numel() for parameter in ours.model.parameters())
    step = bench.captured(ours)
    kept = [t for own in ours.optimizer.slices.values() for t in (own.master, own.gradient)]
    kept += [t for state in ours.optimizer.inner.state.values() for t in state.values()]
    results = {
        "shape": str(shape),
        "dp": bench.ranks.dp.size,
        "ms": bench.sustained_ms(step, window_ms=500),
    }
    results["dp_link"] = "emulated link infiniband" if emulating() else bench.link_name
    results["skipped_steps"] = int(ours.optimizer.notice.count)
    results["state_bytes_per_parameter"] = sum(t.nbytes for t in kept) / parameters
    if bench.gpu:
        results["resident_gib"] = bench.allocated_gib() - base
        traffic = gpu_timeline(step).only(DATA)
        results |= {
            "dp_collective_ms": traffic.collective_ms,
            "dp_hidden_fraction": traffic.hidden_fraction,
        }
    return results


def zero_stages(bench: Bench, shape: Shape) -> tuple[dict[str, Any], dict[str, float]]:
    """Times steps with and without sharded weights. The target for "zero3.of_zero2" is 0.95."""
    models = {
        "ZeRO-2": Ours(bench, shape, bench.ranks),
        "ZeRO-3": Ours(bench, shape, bench.ranks, shard_weights=True),
    }
    arms = captured_in_turns(bench, {name: lambda ours=ours: ours for name, ours in models.items()})
    details = {
        "shape": str(shape),
        "dp": bench.ranks.dp.size,
        "dp_link": "emulated link infiniband" if emulating() else bench.link_name,
        "arms": arms,
        "skipped_steps": sum(int(ours.optimizer.notice.count) for ours in models.values()),
    }
    return details, {"llama3-8b.zero3.of_zero2": arms["ZeRO-2"]["ms"] / arms["ZeRO-3"]["ms"]}


def peer_step(
    bench: Bench,
    model: Any,
    batch: dict[str, Tensor],
    compiled: bool,
) -> Callable[[], Tensor]:
    """Returns a transformers model's step, with our recipe: 16-bit matmuls, clipping and AdamW."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-5, fused=True)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def step() -> Tensor:
        with torch.autocast(bench.device.type, torch.bfloat16, enabled=bench.gpu):
            loss = forward(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step()
    return step


def transformers_step(
    bench: Bench,
    shape: Shape,
    compiled: bool,
    attention: str = "sdpa",
) -> Callable[[], Tensor]:
    """Returns the step of a new transformers model, whose weights are fp32 as our masters are."""
    from transformers import AutoModelForCausalLM

    with bench.device:
        model = AutoModelForCausalLM.from_config(shape.config, attn_implementation=attention)
    ids = tokens_for(bench, shape, 1)
    return peer_step(bench, model.train(), {"input_ids": ids, "labels": ids}, compiled)


def attention_kinds(bench: Bench) -> list[str]:
    """Returns transformers' kinds of attention that can run here, SDPA first."""
    kinds = ["sdpa"]
    if bench.gpu:
        kinds.append("flex_attention")
        if is_flash_attn_2_available():
            kinds.append("flash_attention_2")
    return kinds


def beside(
    bench: Bench,
    ours: Call,
    peers: Mapping[str, Callable[[], Call]],
    optional: Container[str] = (),
) -> tuple[dict[str, Any], float]:
    """Times each form of the peer beside ours, and returns our speed over the fastest.

    An optional form may fail, and the results then say why.
    """
    arms: dict[str, dict[str, Any]] = {}
    for name, build in peers.items():
        torch.cuda.empty_cache()
        try:
            times = bench.in_turns({"ours": ours, "peer": build()})
            arms[name] = {"ms": times["peer"]["ms"], "ours_ms": times["ours"]["ms"]}
        except Exception as error:
            if name not in optional:
                raise
            arms[name] = failure(error)
    speed = min(arm["ms"] / arm["ours_ms"] for arm in arms.values() if "ms" in arm)
    return {"link": "none needed", "arms": arms}, speed


def one_at_a_time(
    bench: Bench,
    ours: Callable[[], Call],
    peers: Mapping[str, Callable[[], Call]],
    optional: Container[str] = (),
) -> tuple[dict[str, Any], float]:
    """As `beside`, where no two arms fit the card together. `ours` builds our arm.

    That is timed before the peers and again after them, which shows any drift in its spread.
    """

    def times_of(step: Call) -> list[float]:
        return [bench.sustained_ms(step, window_ms=500) for _ in range(ROUNDS)]

    def our_times() -> list[float]:
        arm = ours()
        step = bench.captured(arm, shared=False)
        times = times_of(step)
        if isinstance(arm, Ours):
            details["skipped_steps"] = int(arm.optimizer.notice.count)
        if bench.gpu:
            details["profile"] = profile(step)
        step.release()
        return times

    arms: dict[str, dict[str, Any]] = {}
    details: dict[str, Any] = {"link": "none needed", "arms": arms}
    before = our_times()
    for name, build in peers.items():
        bench.forget_arms()
        try:
            arms[name] = summary(times_of(build()))
        except Exception as error:
            if name not in optional:
                raise
            arms[name] = failure(error)
        print(name, arms[name], flush=True)
        torch.compiler.reset()  # Its caches may hold a compiled model.
    bench.forget_arms()
    fastest = min(arm["ms"] for arm in arms.values() if "ms" in arm)
    arms["ours"] = summary(before + our_times())
    return details, fastest / arms["ours"]["ms"]


def one_gpu_shape(bench: Bench) -> Shape:
    """Four sequences on both sides do not fit 80 GB."""
    roomy = bench.gpu and torch.cuda.mem_get_info()[1] > 120 * 2**30
    return Shape("llama3.2-1b", 16, 4 if roomy else 2, 2048).on(bench)


def one_gpu(
    bench: Bench,
    shape: Shape,
    precision: str | None,
    compiled_peer: Call,
) -> tuple[dict[str, Any], dict[str, float]]:
    """Times whole steps with nothing emulated, beside `transformers_step`."""
    ours = bench.captured(Ours(bench, shape, bench.alone, precision))
    peers = {"transformers in bf16 + torch.compile": lambda: compiled_peer}
    details, speed = beside(bench, ours, peers)
    details |= {"shape": str(shape), "profile": profile(ours) if bench.gpu else {}}
    key = "one_gpu.fp8_over_compile" if precision else "one_gpu.over_compile"
    return details, {key: speed}


def muon_on_one_gpu(bench: Bench, shape: Shape) -> tuple[dict[str, Any], dict[str, float]]:
    """Times our steps with Muon and with AdamW. The target for "one_gpu.muon_of_adamw" is 0.9.

    Muon's work is the same however many tokens a step has. So the target's step accumulates
    `MUON_STEP_TOKENS`, and a step of one batch is timed too.
    """
    muon = partial(dt.Muon, adjust_lr_fn="match_rms_adamw")
    models = {
        "AdamW": Ours(bench, shape, bench.alone),
        "Muon": Ours(bench, shape, bench.alone, optimizer=muon),
    }
    batch_tokens = shape.batch * shape.seq
    steps = {
        "one_gpu.muon_of_adamw": 2 if bench.small else MUON_STEP_TOKENS // batch_tokens,
        "one_gpu.muon_of_adamw_one_batch": 1,
    }
    arms = {}
    headline = {}
    for key, count in steps.items():
        graphs = {name: bench.captured(partial(ours, count)) for name, ours in models.items()}
        times = bench.in_turns(graphs)
        headline[key] = times["AdamW"]["ms"] / times["Muon"]["ms"]
        arms |= {f"{name}, {count * batch_tokens} tokens": each for name, each in times.items()}
    skipped = sum(int(ours.optimizer.notice.count) for ours in models.values())
    details = {"link": "none needed", "shape": str(shape), "arms": arms, "skipped_steps": skipped}
    return details, headline
