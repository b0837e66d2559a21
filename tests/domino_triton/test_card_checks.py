"""A card checks itself at first use.

It holds each kernel against its reference, and each kind of capture against a launched pass.
"""

import os
from dataclasses import replace

import peft
import pytest
import torch

import domino_triton as dt
from domino_triton.graphs import replay_checks, replays
from domino_triton.kernels import suite
from domino_triton.kernels.comparison import KernelExample
from domino_triton.nn.engine import GraphsAllowed
from domino_triton.planning.cache import WrongResult, _choices
from domino_triton.tuning import suites
from domino_triton.tuning.kernel_checks import KERNELS
from tests.domino_triton.test_experts import DEEPSEEK, GPT_OSS
from tests.domino_triton.test_plain_loop import SGD, SMALL, batches, small_model
from tests.domino_triton.test_replays import gpu_ranks
from tests.ranks import on_ranks, rank
from tests.reference import (
    assert_parity,
    assert_same_tensors,
    config_of,
    ours_like,
    ragged_batch,
    reference_model,
    same_normal,
)

pytestmark = pytest.mark.gpu


def checked_ranks(tp, tmp_path):
    """Each with verdicts of its own, as if it had a card of its own."""
    os.environ.update(DOMINO_TRITON_CHECK="1", DOMINO_TRITON_CACHE=str(tmp_path / str(rank())))
    return gpu_ranks(tp)


def spoil(name, wrong):
    """`wrong` gets the kernel's result, and changes it."""

    def spoilt_suite(*given):
        sound = suite.triton_suite(*given)

        def kernel(*positional, **named):
            result = getattr(sound, name)(*positional, **named)
            wrong(result, *positional)
            return result

        return replace(sound, **{name: kernel})

    suites.triton_suite = spoilt_suite


ERRORS = {
    "matmul": lambda out, *given: out[-1:, -1:].add_(1),  # one value
    "attention_bwd": lambda d_packed, *given: d_packed.mul_(0.95),
    "add_norm_fwd": lambda nothing, blocks, out, *given: out[0].fill_(torch.nan),
}


@pytest.mark.parametrize(
    "name", [pytest.param("matmul", marks=pytest.mark.main), "attention_bwd", "add_norm_fwd"]
)
@on_ranks(2)
def test_a_wrong_kernel_on_one_rank_is_named_with_a_way_round_that_works(name, tmp_path):
    ranks = checked_ranks(2, tmp_path)
    reference = reference_model("mistral", num_hidden_layers=1)
    if rank():
        spoil(name, ERRORS[name])
    message = (
        f"the kernel {name} .* set DOMINO_TRITON_REFERENCE={name}"
        if rank()
        else "on another tp rank"
    )
    for _ in range(2):  # Nothing is trained, and a failure is not forgotten.
        model = ours_like(reference, ranks)
        with pytest.raises(WrongResult, match=f"on {torch.cuda.get_device_name()}.*{message}"):
            model(**ragged_batch([5, 9])).loss.backward()
        assert all(parameter.grad is None for parameter in model.parameters())
    os.environ["DOMINO_TRITON_REFERENCE"] = name
    model = ours_like(reference, ranks)
    for _ in range(3):
        assert_parity(model, reference, ragged_batch([5, 9]))
    if name == "attention_bwd":
        with pytest.raises(
            ValueError, match=r"no graph can hold; take the step without dt\.graphed"
        ):
            dt.graphed(model)(torch.zeros(1, 16, dtype=torch.long, device="cuda"))
    os.environ["DOMINO_TRITON_REFERENCE"] = "matmull"
    with pytest.raises(ValueError, match="'matmull', which is not one of matmul"):
        ours_like(reference, ranks)(**ragged_batch([5, 9]))


@on_ranks(2)
def test_every_kernel_passes_its_check_and_would_fail_it_on_other_inputs(tmp_path):
    def error(example, kernels, real=KernelExample.error):
        if example.name not in seen:
            seen[example.name] = real(
                example, replace(kernels, **{example.name: halved(kernels, example.name)})
            )
        return real(example, kernels)

    ranks = checked_ranks(2, tmp_path)
    seen = {}
    KernelExample.error = error
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    for family, options, adapter in [
        ("olmoe", {}, None),
        ("olmoe", {"quantization_config": nf4}, {}),
        ("llama", {"precision": "fp8"}, None),
        ("gpt2", {"partial_sums": "fp8"}, {"lora_dropout": 0.1}),
    ]:
        model = small_model(ranks, family, dtype=torch.bfloat16, **options)
        if adapter is not None:
            model.add_adapter(peft.LoraConfig(r=4, target_modules="all-linear", **adapter))
        model(**ragged_batch([5, 9])).loss.backward()
    model(**ragged_batch([5, 9]), teacher=model).loss.backward()
    hybrid = dt.from_config(config_of("qwen3_5_text"), ranks, dtype=torch.bfloat16)
    hybrid.generate(ragged_batch([5])["input_ids"], do_sample=True, max_new_tokens=2)
    mixer = dt.nn.DeltaNet(32, 2, 4, key_size=16, value_size=16)
    experts = dt.nn.Experts(
        32, 16, 8, 3, whole=True, **GPT_OSS, **DEEPSEEK | {"shared_width": None}
    )
    x = same_normal(2, 40, 32).to("cuda", torch.bfloat16)
    dt.nn.Stack([mixer], ranks, dtype=x.dtype)(x).sum().backward()
    long = {"overlap": dt.Overlap(5), "recompute": "sublayers"}
    dt.nn.Stack([dt.nn.Attention(32, 2)], ranks, dtype=x.dtype, **long)(x).sum().backward()
    dt.nn.Stack([experts], ranks, dtype=x.dtype, precision="fp8")(x).sum().backward()
    assert seen.keys() == set(KERNELS) and min(seen.values()) > 1, seen


def halved(kernels, name):
    """The kernel on a first input of half the size."""

    def kernel(*positional, **named):
        first = positional[name == "apply_activation"]
        first = getattr(first, "levels", first)  # of nf4, whose codes are bytes
        tensor = first[0] if isinstance(first, list | tuple) else getattr(first, "scales", first)
        tensor.mul_(0.5)
        result = getattr(kernels, name)(*positional, **named)
        if name not in ("apply_rotary", "cross_entropy_bwd"):  # These work in place.
            tensor.mul_(2)
        return result

    return kernel


@pytest.mark.main
@on_ranks(2)
def test_verdicts_are_cached_and_a_check_changes_no_result(tmp_path):
    """The first replay comes on one replica only, mid-step, when the optimizer holds gradients."""

    def job():
        torch.manual_seed(0)
        model = small_model(ranks, "gpt2")
        optimizer = dt.ShardedOptimizer(model, SGD)
        counts = []
        stream = batches(ranks, *([SMALL], [SMALL, [[30, 30, 9]] * 3])[rank()])
        for _ in range(2):
            for _ in range(3):
                model(**next(stream)).loss.backward()
            optimizer.step()
            counts.append(len(checks))
        _choices.cache_clear()
        return dt.full_state_dict(model), counts

    def counting(real):
        return lambda *given: (checks.append(real.__name__), real(*given))[1]

    ranks = checked_ranks(1, tmp_path)
    checks = []
    KernelExample.error = counting(KernelExample.error)
    replays.launched_trial = counting(replays.launched_trial)
    cold, (first, second) = job()
    assert first == second and checks.count("launched_trial") == 1 and checks.count("error") > 10
    warm, counts = job()
    assert counts == [second] * 2
    os.environ["DOMINO_TRITON_CHECK"] = "0"
    unchecked, _ = job()
    for weights in cold, warm:
        assert_same_tensors(weights, unchecked, 1e-9)


@pytest.mark.parametrize("skipped", [0, 1], ids=["forward", "backward"])
@pytest.mark.parametrize("whole_step", [pytest.param(False, marks=pytest.mark.main), True])
@on_ranks(1)
def test_a_replay_that_goes_wrong_is_refused_before_it_is_used(whole_step, skipped, tmp_path):
    def replay(graph, real=torch.cuda.CUDAGraph.replay):
        replayed.append(graph)
        if len(replayed) != skipped + 1:
            real(graph)

    def step(ids):
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    ranks = checked_ranks(1, tmp_path)
    replayed = []
    torch.cuda.CUDAGraph.replay = replay
    GraphsAllowed.__call__ = lambda self: False  # So the only graphs are the two passes.
    model = dt.from_config(config_of("mistral", num_hidden_layers=1), ranks)
    optimizer = dt.ShardedOptimizer(model, SGD)
    ids = torch.arange(16, device="cuda")[None]
    if not whole_step:
        step(ids)
    before = dt.full_state_dict(model)
    way_round = "--no-graph" if whole_step else "graphs=False"
    with pytest.raises(
        WrongResult, match=f"on {torch.cuda.get_device_name()}.*replay differs.*{way_round}"
    ):
        (dt.graphed(step) if whole_step else step)(ids)
    assert not model.engine.replays.kept and not any(
        lease.pool for lease in model.engine.replays.leases
    )
    assert_same_tensors(dt.full_state_dict(model), before, 1e-9)
    assert not any(gradient.any() for gradient in dt.full_gradients(model).values())
    assert not any("'replay'" in path.read_text() for path in tmp_path.rglob("*.json"))


def test_an_overflow_in_both_passes_is_no_mismatch():
    launched = torch.tensor([[1.0, torch.inf], [2.0, torch.inf]])
    assert not replay_checks._differs(launched, launched * 1.01, 0.1)
    assert replay_checks._differs(launched, launched * 1.2, 0.1)
    assert replay_checks._differs(launched, launched.nan_to_num(), 0.1)
