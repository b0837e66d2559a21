"""A rank's peaks of memory, on a model some hundred times the size of the other tests'."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

import domino_triton as dt
from bench.results_file import RESULTS, read
from bench.workloads import SHAPES, Layers
from domino_triton.kernels.suite import TWINS, triton_suite
from domino_triton.models.configs import load_config
from domino_triton.run import estimate, trainer
from domino_triton.run.job import prepare
from domino_triton.run.settings import combine
from domino_triton.scheduler import emulated, lanes
from domino_triton.scheduler.emulated import emulate
from domino_triton.scheduler.links import PRESETS
from domino_triton.sharding import maker
from domino_triton.sharding.ranks import ranks_of
from domino_triton.training import fused_adam, optimizer
from domino_triton.training.unpack import export_checkpoint
from domino_triton.tuning import suites
from tests.memory import allocated, resident
from tests.ranks import devices, mesh, on_ranks, rank

SIZES = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "vocab_size": 2048}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}


def peaks(config, folder, ranks):
    """The growth of this process in each stage, and the bytes of its weights."""
    dt.from_config(config, ranks).save_pretrained(folder / "given")
    with resident() as loading:
        model = dt.from_pretrained(folder / "given", ranks)
    adam = dt.ShardedOptimizer(model)
    model(ids := torch.arange(8).view(1, 8), labels=ids).loss.backward()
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
    return {stage: each.peak for stage, each in found.items()}, sum(p.nbytes for p in model.parameters())


@on_ranks(4)
def test_loading_saving_and_exporting_keep_a_ranks_host_memory_near_its_shard(tmp_path):
    ranks = mesh(4)
    peaks(load_config("tiny"), tmp_path / "small", ranks)  # What a first call imports does not count.
    found, shard = peaks(load_config("llama3-8b", **SIZES), tmp_path / "large", ranks)
    shares = {stage: round(peak / shard, 2) for stage, peak in found.items()}
    print(f"rank {rank()}, in shards of {shard / 2**20:.0f} MiB: {shares}")
    # The whole model is 4 shards. A save copies the weights and AdamW's two moments.
    limits = {"load": 1.8, "save": 3.6, "save in the background": 3.6, "resume": 1.2}
    assert not {stage for stage, share in shares.items() if share > limits.get(stage, 0.7)}
    assert shares["load"] >= 1 and shares["save"] >= 2.5  # So the measure sees them.


def launch_no_kernels():
    """The GPU's code on a CPU: it allocates what it would there, in the same order, and computes nothing."""

    def in_order(self):
        for step in self.steps:
            step.perform(self.buffers)

    JITFunction.run = InterpretedFunction.run = maker.fill = lambda *given, **named: None
    suites.TWINS, lanes._Threads.run = replace(triton_suite(), route=TWINS.route), in_order
    trainer.ShardedOptimizer, fused_adam.on_gpu = partial(dt.ShardedOptimizer, fused=True), lambda tensor: True
    optimizer.sum_of_squares = lambda tensors, device: torch.zeros(())


@devices
@pytest.mark.parametrize(
    ("model", "tp", "dp", "flags"),
    [
        ("llama3-8b", 4, 1, {}),
        ("llama3-8b", 4, 2, {"recompute": "regather", "micro_batch": 2}),
        ("llama3.2-1b", 1, 4, {"recompute": "sublayers"}),
        ("llama3-8b", 2, 1, {"lora": 16}),
        ("qwen3-30b-a3b", 2, 2, {}),
        pytest.param("llama3-8b", 2, 1, {"precision": "fp8"}, marks=pytest.mark.fp8),
        pytest.param("llama3.2-1b", 1, 1, {"precision": "fp8", "recompute": "sublayers"}, marks=pytest.mark.fp8),
    ],
)
@on_ranks(1)
def test_a_dry_run_is_within_a_tenth_of_the_peak(device, model, tp, dp, flags):
    if device == "cpu":
        launch_no_kernels()
    given = {"device": device, "dtype": "bfloat16", "data": (__file__,), "batch": 4 * dp, "seq": 1024, "tp": 1}
    job = prepare(settings := combine(given | flags, None))
    experts = {"num_experts": 16, "moe_intermediate_size": 256} if "a3b" in model else {}
    config = load_config(model, **SIZES | {"vocab_size": 16000} | experts)
    micro = flags.get("micro_batch", 4)
    job = replace(
        job, config=config, layout=replace(job.layout, tp=tp, dp=dp, micro_batch=micro, micro_batches=4 // micro)
    )
    emulate(tp * dp, PRESETS["none"])
    ranks = ranks_of(dt.init(tp, device=device))
    with allocated(device) as measured:
        steps = trainer.Trainer(job, ranks)
        for _ in range(2):
            inputs = steps.next_inputs()
            steps.advance()
            steps.step(*inputs)
    shown = estimate.describe(config, job.layout, settings.recompute, settings.adapter)
    estimated = float(re.search(r"total +([\d.]+) GiB", shown)[1]) * 2**30
    print(f"estimated {estimated / measured.peak:.2f} of a peak of {measured.peak / 2**20:.0f} MiB")
    assert estimated == pytest.approx(measured.peak, rel=0.1)


@devices
@on_ranks(1)
def test_regathering_keeps_the_benchmarks_layers_near_megatrons_peak(device):
    if device == "cpu":  # Nothing is written either, so those GiB are never resident.
        launch_no_kernels()
        emulated._move, dt.nn.Stack._examine = lambda *given: None, lambda *given: (None, None)
        torch.randn = lambda size, generator, **options: torch.empty(size, **options)
    emulate(8, PRESETS["none"])
    ranks = ranks_of(dt.init(8, device=device))
    bench = SimpleNamespace(ranks=ranks, dtype=torch.bfloat16, device=ranks.device)
    with allocated(device) as measured:
        Layers(bench, SHAPES["llama3-8b"], dt.Overlap(4), "regather")()
    arms = read(RESULTS / "step.json")["layers"]["llama3-8b"]["arms"]
    theirs = min(arm["peak_gib"] for name, arm in arms.items() if name.endswith("sequence parallel"))
    print(f"{(ours := measured.peak / 2**30):.2f} GiB, {ours / theirs:.2f} times Megatron-Core's")
    assert theirs < ours < 1.15 * theirs
