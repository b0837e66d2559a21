"""A rank's peaks of memory: on the host, and on the card at full size."""

import gc
import os
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import domino_triton as dt
from bench.results_file import RESULTS, read
from bench.workloads import SHAPES, Layers
from domino_triton.graphs.room import RESERVE
from domino_triton.kernels import routing
from domino_triton.models.configs import load_config
from domino_triton.nn import engine
from domino_triton.run import worker
from domino_triton.run.dry_run import describe
from domino_triton.run.estimate import Estimator
from domino_triton.run.job import prepare
from domino_triton.run.settings import combine
from domino_triton.scheduler.emulated import emulate
from domino_triton.scheduler.links import PRESETS
from domino_triton.sharding import factory
from domino_triton.sharding.ranks import ranks_of
from domino_triton.training.unpack import export_checkpoint
from domino_triton.tuning import memory, plans
from tests.memory import allocated, resident
from tests.ranks import mesh, on_ranks, rank

GIB = 2**30
SIZES = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "vocab_size": 2048}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}


def peaks(config, folder, ranks):
    """The growth of this process in each stage, and the bytes of its weights."""
    dt.from_config(config, ranks).save_pretrained(folder / "given")
    with resident() as loading:
        model = dt.from_pretrained(folder / "given", ranks)
    adam = dt.ShardedOptimizer(model)
    ids = torch.arange(8).view(1, 8)
    model(ids, labels=ids).loss.backward()
    adam.step()
    found = {"load": loading}
    with resident() as found["save"]:
        dt.save_checkpoint(folder / "saves", model, adam)
    with resident() as found["save in the background"]:
        dt.save_checkpoint(folder / "saves", model, adam, background=True).result()
    with resident() as found["resume"]:
        dt.load_checkpoint(folder / "saves", model, adam)
    with resident() as found["save_pretrained"]:
        model.save_pretrained(folder / "model")
    with resident() as found["export"]:
        if rank() == 0:
            export_checkpoint(folder / "saves", folder / "export", torch.float32)
    return {stage: each.peak for stage, each in found.items()}, sum(
        p.local.nbytes for p in model.parameters()
    )


@pytest.mark.slow
@on_ranks(4)
def test_loading_saving_and_exporting_keep_a_ranks_host_memory_near_its_shard(tmp_path):
    ranks = mesh(4)
    # What a first call imports does not count.
    peaks(load_config("tiny"), tmp_path / "small", ranks)
    found, shard = peaks(load_config("llama3-8b", **SIZES), tmp_path / "large", ranks)
    shares = {stage: round(peak / shard, 2) for stage, peak in found.items()}
    print(f"rank {rank()}, in shards of {shard / 2**20:.0f} MiB: {shares}")
    # The whole model is 4 shards. A save copies the weights and AdamW's two moments.
    limits = {"load": 1.8, "save": 3.6, "save in the background": 3.6, "resume": 1.2}
    assert not {stage for stage, share in shares.items() if share > limits.get(stage, 0.7)}
    assert shares["load"] >= 1 and shares["save"] >= 2.5  # So the measure sees them.


class Counting(torch.nn.Module):
    def __init__(self, ranks):
        super().__init__()
        self.up = dt.nn.ColumnParallelLinear(32, 64, ranks)
        self.down = dt.nn.RowParallelLinear(64, 32, ranks)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.down(self.up(x).relu())


@on_ranks(2)
def test_asking_whether_memory_is_short_changes_nothing_and_seldom_walks():
    """The walk comes between micro-batches, among kept fp8 casts and gradients that are held."""

    def job(tuned):
        torch.manual_seed(0)
        plans.tunes = lambda ranks: tuned
        own = Counting(ranks)
        sublayers = [
            dt.nn.Attention(32, 2),
            dt.nn.Experts(32, 32, 4, 2),
            dt.nn.MLP(32, 64, residual_dropout=0.1),
            dt.nn.Custom(own),
        ]
        stacks = [
            dt.nn.Stack(sublayers, ranks),
            dt.nn.Stack([dt.nn.MLP(32, 64)], ranks, precision="fp8"),
        ]
        model = torch.nn.Sequential(*stacks)
        optimizer = dt.ShardedOptimizer(model, torch.optim.SGD, lr=0.1)
        for length, free[0] in (16, GIB), (32, GIB), (64, 0):
            model(torch.randn(1, length, 32)).square().sum().backward()
            regathers = [stack.program.call.recompute == "regather" for stack in stacks]
            assert regathers == [tuned and not free[0]] * 2
        optimizer.step()
        return dt.full_state_dict(model), own.calls

    def noting_walks(program, sources, real=engine.peak_memory):
        walked.append(program.call.size)
        return real(program, sources)

    ranks = mesh()
    free = [0]
    walked = []
    engine.peak_memory = noting_walks
    memory.free_bytes = lambda device: free[0]
    plans.choose_overlap = lambda *given: None
    want, calls_without_walks = job(tuned=False)
    got, calls = job(tuned=True)
    assert walked == [16, 16, 64, 64] and calls == calls_without_walks
    assert all(torch.equal(got[name], want[name]) for name in want)


def first_rank_of(tp, dp=1):
    """Over the emulated link, on a simulated card that allocates but computes nothing large."""
    os.environ["SOFTCARD_VALUES"] = "0"
    factory.fill_random = lambda *given, **named: None
    # The router then names expert 0, where it would leave junk.
    routing.compiling_only = lambda: True
    emulate(tp * dp, PRESETS["none"])
    return ranks_of(dt.init(tp, device="cuda"))


LARGEST = {"shard_weights": True, "recompute": "sublayers", "micro_batch": 1, "batch": 8}
ONE_SEQUENCE = {"micro_batch": 1, "batch": 1}


@pytest.mark.softcard
@pytest.mark.parametrize(
    ("model", "tp", "dp", "flags"),
    [
        pytest.param("llama3-8b", 8, 1, {}, marks=pytest.mark.main),
        ("llama3-8b", 4, 2, {"recompute": "regather", "micro_batch": 2}),
        ("llama3-70b", 8, 4, {"recompute": "regather", "micro_batch": 1, "batch": 4}),
        ("llama3.2-1b", 1, 4, {"recompute": "sublayers"}),
        ("llama3-8b", 2, 1, {"lora": 16, "micro_batch": 2}),
        ("qwen3-30b-a3b", 4, 4, {"micro_batch": 1, "batch": 4}),
        ("qwen3.5-27b", 8, 1, {"micro_batch": 1, "batch": 1}),
        ("qwen3-235b-a22b", 8, 8, LARGEST),
        ("llama3-8b", 8, 1, {"precision": "fp8"}),
        ("llama3.2-1b", 1, 1, {"precision": "fp8", "recompute": "sublayers"}),
        # At full width, with a layer or two of each kind.
        ("gpt-oss-20b", 4, 1, ONE_SEQUENCE | {"layers": 2}),
        ("gemma4-26b-a4b", 8, 1, ONE_SEQUENCE | {"layers": 2, "whole_experts": True}),
        ("deepseek-v3", 8, 1, ONE_SEQUENCE | {"layers": 4}),
    ],
)
@on_ranks(1)
def test_a_dry_run_is_within_3_percent_of_the_peak(model, tp, dp, flags):
    given = {
        "model": model,
        "device": "cuda",
        "dtype": "bfloat16",
        "data": (__file__,),
        "batch": 4 * dp,
        "seq": 4096,
        "steps": 2,
        "tp": 1,
    } | flags
    depth = {"num_hidden_layers": given.pop("layers")} if "layers" in given else {}
    settings = combine(given, None)
    job = prepare(settings)
    config = load_config(model, **depth)
    micro = flags.get("micro_batch", 4)
    layout = replace(
        job.layout, tp=tp, dp=dp, micro_batch=micro, micro_batches=given["batch"] // dp // micro
    )
    job = replace(job, config=config, layout=layout)
    ranks = first_rank_of(tp, dp)
    with allocated() as measured:
        steps = worker.Worker(job, ranks)
        for _ in range(2):
            batches, key = steps.next_inputs()
            # A model with experts would drop the padding, and the estimate is for full batches.
            batches[:, 1] = torch.arange(layout.seq)
            steps.advance()
            steps.step(batches, key)
    shown = describe(Estimator(config, job.adapter), job.layout)
    estimated = float(re.search(r"total +([\d.]+) GiB", shown)[1]) * GIB
    print(f"estimated {estimated / measured.peak:.2f} of a peak of {measured.peak / GIB:.1f} GiB")
    assert estimated == pytest.approx(measured.peak, rel=0.03)
    # An 80 GB card has 79.6 GiB, of which CUDA and NCCL take a few.
    assert torch.cuda.max_memory_reserved() < 76 * GIB


@pytest.mark.softcard
@on_ranks(1)
def test_the_tuner_counts_a_real_models_peak_and_allocates_none_of_it():
    def noting_peak(program, sources, real=engine.peak_memory):
        with allocated() as walk:
            peak = real(program, sources)
        counted.append((peak.total(), walk.peak))
        return peak

    counted = []
    engine.peak_memory = noting_peak
    plans.tunes = lambda ranks: True
    plans.choose_overlap = lambda *given: memory.LARGEST_PLAN
    options = {"dtype": torch.bfloat16, "graphs": False, "num_hidden_layers": 2}
    model = dt.from_config("llama3-8b", first_rank_of(8), **options)
    ids = torch.zeros(4, 4096, dtype=torch.long)
    for _ in range(2):
        model.zero_grad()
        with allocated() as measured:
            model(ids, labels=ids).loss.backward()
    [(estimated, allocated_by_walk)] = counted
    assert estimated == pytest.approx(measured.peak, rel=0.03) and allocated_by_walk == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "limit"), [("llama3-8b", 1.15), ("gpt3-13b", 1.15), ("llama3-70b", 1.4)]
)
@on_ranks(1)
def test_regathering_keeps_the_benchmarks_layers_near_megatrons_peak(model, limit):
    ranks = first_rank_of(8)
    bench = SimpleNamespace(ranks=ranks, dtype=torch.bfloat16, device=ranks.device)
    with allocated() as measured:
        Layers(bench, SHAPES[model], dt.Overlap(4), "regather")()
    arms = read(RESULTS / "step.json")["layers"][model]["arms"]
    theirs = min(
        arm["peak_gib"] for name, arm in arms.items() if name.endswith("sequence parallel")
    )
    ours = measured.peak / GIB
    print(f"{ours:.2f} GiB, {ours / theirs:.2f} times Megatron-Core's")
    assert theirs < ours < limit * theirs


def plain_loop(ranks, name, sharded, batches, graphs, **sizes):
    """Returns the model's `Replays`, after it has let go of everything."""
    model = dt.from_config(name, ranks, dtype=torch.bfloat16, graphs=graphs, **sizes)
    optimizer = (
        dt.ShardedOptimizer(model) if sharded else torch.optim.AdamW(model.parameters(), fused=True)
    )
    for rows, length in batches:
        ids = torch.zeros(rows, length, dtype=torch.long)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    replays = SimpleNamespace(
        **{name: getattr(model.engine.replays, name) for name in ("replayed", "captures", "tight")}
    )
    model.graphs = False
    del model, optimizer
    gc.collect()
    torch.cuda.empty_cache()
    return replays


@pytest.mark.softcard
@pytest.mark.parametrize(
    ("name", "tp", "dp", "sharded", "batches"),
    [
        ("llama3-8b", 8, 1, True, [(8, 4096)] * 2),
        ("llama3-8b", 8, 1, False, [(8, 4096)] * 2),
        ("llama3-8b", 8, 8, True, [(8, 4096)] * 2),
        pytest.param(
            "llama3.2-1b",
            1,
            1,
            True,
            [(8, n) for n in (3000, 3000, 4000, 500, 3500)],
            marks=pytest.mark.main,
        ),
    ],
    ids=["8B", "8B, torch's AdamW", "8B, dp=8", "1B, ragged"],
)
@on_ranks(1)
def test_a_plain_loop_replays_on_a_card_a_tenth_larger_than_it_needs_without_graphs(
    name, tp, dp, sharded, batches
):
    ranks = first_rank_of(tp, dp)
    with allocated() as launched:
        plain_loop(ranks, name, sharded, batches, graphs=False)
    os.environ["SOFTCARD_MIB"] = str(int((1.1 + RESERVE) * launched.peak) >> 20)
    torch.cuda.reset_peak_memory_stats()
    replays = plain_loop(ranks, name, sharded, batches, graphs=True)
    reserved = torch.cuda.max_memory_reserved()
    print(f"{launched.peak / GIB:.1f} GiB launched, {reserved / GIB:.1f} reserved with graphs")
    assert replays.tight and replays.replayed == len(batches) - 1


@pytest.mark.softcard
@on_ranks(1)
def test_a_pool_is_no_larger_under_a_limit_on_the_blocks_that_are_split():
    ranks = first_rank_of(1)
    batches = [(4, length) for length in (3000, 3000, 2000, 3500, 2500)]
    peaks = []
    for settings in "roundup_power2_divisions:8", "max_split_size_mb:64,roundup_power2_divisions:8":
        torch._C._accelerator_setAllocatorSettings(settings)
        torch.cuda.reset_peak_memory_stats()
        assert (
            plain_loop(
                ranks, "llama3.2-1b", True, batches, graphs=True, num_hidden_layers=4
            ).captures
            == 4
        )
        peaks.append(torch.cuda.max_memory_reserved())
    assert peaks[1] < 1.05 * peaks[0]
    assert torch.cuda.memory._snapshot()["allocator_settings"]["max_split_size"] == 64 * 2**20
