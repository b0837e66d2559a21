"""fp8 models against transformers: in fp32, and with its layers rounded in plain torch."""

import copy
import itertools
import os
from dataclasses import replace
from functools import partial

import pytest
import torch

import domino_triton as dt
from domino_triton.cli.rounding import round_to_fp8
from domino_triton.kernels import cards
from domino_triton.kernels.fp8 import values_of
from domino_triton.kernels.suite import REFERENCE_KERNELS
from domino_triton.planning.overlap import BLOCKING
from domino_triton.tuning import plans, suites, timing
from domino_triton.tuning.kernel_checks import KERNELS
from tests import softcard
from tests.adapters import adapted_pair, lora, peft_gradients
from tests.compare import assert_close
from tests.domino_triton.test_layers import Gated
from tests.domino_triton.test_ordering import batch_of, shuffled
from tests.domino_triton.test_replays import assert_as_eager, gpu_ranks
from tests.kernels.targets import TARGETS
from tests.ranks import devices, mesh, on_ranks, rank
from tests.reference import (
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    padded_batch,
    reference_model,
    same_normal,
    tokens,
)
from tests.softcard import tally
from tests.timeless import without_values

pytestmark = pytest.mark.fp8


def distance(got, want):
    """Of all the gradients as one vector, relative to `want`."""
    squares = [
        ((got[name].cpu().float() - each).square().sum(), each.square().sum())
        for name, each in want.items()
    ]
    return (sum(error for error, _ in squares) / sum(size for _, size in squares)).sqrt().item()


def ours(model, batch, **options):
    model.zero_grad()
    model(**batch, **options).loss.backward()
    return dt.full_gradients(model)


def exact_and_rounded(reference, batch, gradients=gradients_of):
    models = [copy.deepcopy(reference), round_to_fp8(copy.deepcopy(reference))]
    for model in models:
        model(**batch).loss.backward()
    return map(gradients, models)


def assert_as_accurate(got, exact, rounded):
    """Neither worse than the recipe, nor so much better that a product cannot have been in fp8."""
    assert 0.8 < distance(got, exact) / distance(rounded, exact) < 1.1


@on_ranks(1)
def test_one_rank_rounds_exactly_as_the_recipe_does():
    ranks = shuffled(1)
    batch = batch_of(tokens(1, 19))
    for family, recompute in itertools.product(("gpt2", "qwen3"), ("off", "regather", "sublayers")):
        reference = reference_model(family)
        exact, rounded = exact_and_rounded(reference, batch)
        for overlap in BLOCKING, dt.Overlap(3, 2):
            got = ours(
                ours_like(reference, ranks, overlap=overlap, recompute=recompute, precision="fp8"),
                batch,
            )
            assert distance(got, rounded) < 1e-3 < 0.03 < distance(rounded, exact)


@pytest.mark.slow
@on_ranks(3)
def test_the_plan_all_but_never_changes_the_result():
    """On uneven shards, with dropout. Only values far below their column's amax may differ."""
    ranks = shuffled(3)
    batch = batch_of(tokens(2, 19))
    overlaps = dt.Overlap(2), dt.Overlap(3, 2, staggered=True), dt.Overlap(4, sharded=False)
    for config in config_of("gpt2", resid_pdrop=0.1), config_of("olmo2"):
        build = partial(dt.from_config, config, ranks)
        want = ours(build(overlap=BLOCKING, precision="fp8"), batch, dropout_key=3)
        assert distance(want, ours(build(), batch, dropout_key=3)) > 0.02
        for overlap, recompute in zip(overlaps, ("regather", "sublayers", "off"), strict=True):
            model = build(overlap=overlap, recompute=recompute, precision="fp8")
            got = ours(
                model,
                batch,
                dropout_key=3,
            )
            assert distance(got, want) < 1e-3
    inputs = "layers.0.mlp normed", "layers.0.mlp activation"
    kept = [name for name in model.program.saved if name.startswith(inputs)]
    assert {name.split()[1] for name in kept} == {"normed", "activation"}
    assert all("in fp8" in name for name in kept)


@devices
@on_ranks(2)
def test_the_error_is_the_recipes_with_outliers_too(device):
    ranks = mesh(2, device)
    batch = padded_batch(8, 32)
    for family, outlier, dtype in (
        ("llama", 1, torch.float32),
        ("gpt2", 1, torch.bfloat16),
        ("qwen3", 30, torch.float16),
    ):
        reference = reference_model(family).to(dtype).float()
        with torch.no_grad():
            reference.get_input_embeddings().weight[::7, 5] *= outlier
        assert_as_accurate(
            ours(ours_like(reference, ranks, dtype, precision="fp8"), batch),
            *exact_and_rounded(reference, batch),
        )


@devices
@on_ranks(2)
def test_adapters_and_frozen_weights(device):
    ranks = mesh(2, device)
    batch = padded_batch(8, 32)
    masked = lora(lora_dropout=1e-9)  # It drops nothing, but takes the ops of a mask.
    for config in lora(), masked, lora(target_modules=["down_proj"], layers_to_transform=[1]):
        model, theirs = adapted_pair(
            "qwen3",
            ranks,
            config,
            precision="fp8",
            recompute="sublayers" if config is masked else None,
        )
        assert_as_accurate(ours(model, batch), *exact_and_rounded(theirs, batch, peft_gradients))
        assert not any("transposed" in name and "[" in name for name in model.program.saved)
    base = ours_like(reference_model("qwen3"), ranks, precision="fp8")
    with model.disable_adapter():
        assert model(**batch).loss == base(**batch).loss
    whole = ours(base, batch)
    for frozen in (
        base.layers[0].mlp.in_weight,
        base.layers[1].mlp.out_weight,
        base.layers[0],
        base.embedding,
    ):
        frozen.requires_grad_(False)
        left = ours(base, batch)
        assert len(left) < len(whole) and distance(whole, left) < 1e-6


@pytest.mark.gpu
@on_ranks(1)
def test_the_triton_kernels_give_the_references_gradients():
    def gradients():
        layers = [dt.nn.Attention(32, 2, bias=True), dt.nn.MLP(32, 24, gated=True)]
        stack = dt.nn.Stack(layers, ranks, precision="fp8", seed=0)
        x = same_normal(1, 16, 32).cuda().requires_grad_()
        stack(x).square().sum().backward()
        return dt.full_gradients(stack) | {"x": x.grad.cpu()}

    ranks = mesh(1, "cuda")
    ours = gradients()
    os.environ["DOMINO_TRITON_REFERENCE"] = ",".join(KERNELS)
    assert distance(ours, gradients()) < 1e-2


@pytest.mark.gpu
@pytest.mark.main
@on_ranks(1)
def test_weight_gradients_over_many_tokens_that_share_a_mean_keep_their_size():
    """Each is a sum of 16,384 products of one sign, which outgrows the matrix units' bits."""
    ranks = mesh(1, "cuda")
    norms = []
    x, dy = (
        (same_normal(1, 16384, 32, seed=seed) + same_normal(32, seed=seed) * 3).cuda().bfloat16()
        for seed in (0, 1)
    )
    for precision in None, "fp8":
        stack = dt.nn.Stack(
            [dt.nn.MLP(32, 64)], ranks, dtype=torch.bfloat16, precision=precision, seed=0
        )
        stack(x).backward(dy)
        norms.append(
            [
                each.float().norm().item()
                for each in dt.full_gradients(stack).values()
                if each.ndim == 2
            ]
        )
    assert norms[1] == pytest.approx(norms[0], rel=0.01) and len(norms[0]) == 2


@on_ranks(2)
def test_weights_are_cast_once_a_step_and_never_stale():
    def cast(source, *rest):
        casts.append(values_of(source).data_ptr() == model.layers[0].mlp.in_weight.local.data_ptr())
        return REFERENCE_KERNELS.fp8_quantize(source, *rest)

    def loss():
        casts.clear()
        found = model(**batch).loss
        found.backward()
        return found.item(), sum(casts)

    # Each returns a tensor whose writes change the weight, and not its version.
    def from_state_dict(weight):
        return model.state_dict()["layers.0.mlp.in_weight"].data

    def given_as_data(weight):
        vector = weight.local.flatten().clone()
        torch.nn.utils.vector_to_parameters(vector, [weight])
        return vector

    def shared_with_another_parameter(weight):
        other = weight.detach().clone()
        weight.data = other
        return other

    ranks = mesh(1)
    batch = batch_of(tokens(2, 9))
    casts = []
    suites.REFERENCE_KERNELS = replace(REFERENCE_KERNELS, fp8_quantize=cast)
    model = dt.from_config(config_of("llama"), ranks, precision="fp8")
    first = loss()
    weight = model.layers[0].mlp.in_weight
    weight.data.mul_(2)
    second = loss()
    assert second != first and second[1] == 1 and loss() == (second[0], 0)
    for alias_of in from_state_dict, given_as_data, shared_with_another_parameter:
        alias = alias_of(weight)
        before, _ = loss()
        alias.mul_(1.25)
        during, _ = loss()
        alias.mul_(1.25)
        del alias
        after, _ = loss()
        assert len({before, during, after}) == 3 and loss() == (after, 0)
    model.zero_grad()
    optimizer = dt.ShardedOptimizer(model, lr=0.01)
    for _ in range(2):
        now = loss()
        assert now[1] == 1 and loss() == loss() == (now[0], 0)
        for values in weight.detach, lambda: weight.data, lambda: weight.data:
            values().mul_(1.5)
            before = now
            now = loss()
            assert now[1] == 1 and now[0] != before[0]
        optimizer.step()


@pytest.mark.gpu
@pytest.mark.parametrize("dp", [1, 2])
@on_ranks(lambda p: p["dp"])
def test_replayed_passes_cast_a_trained_weight_once_a_step_and_a_frozen_one_once(dp):
    def job(wrap, graphs):
        def train(ids):
            for part in ids.split(1):
                model(part, labels=part).loss.backward()
            optimizer.step()

        model = dt.from_config(config, ranks, precision="fp8", graphs=graphs, seed=0)
        frozen = model.layers[0].mlp.in_weight.requires_grad_(False)
        optimizer = dt.ShardedOptimizer(model, torch.optim.SGD, lr=0.125, fused=True)
        step = wrap(train)
        for number in range(6):
            step(tokens(2, 16, 2 * number + rank()).cuda())
            if number == 3:
                frozen.mul_(2)
        counted.clear()
        step(tokens(2, 16).cuda())
        for (name, caller), line in counted.lines.items():
            if name == "_fp8_quantize_kernel" and "fp8_weights" in caller:
                casts.append(line["launched"] + line["replayed"])
        return dt.full_state_dict(model)

    ranks = gpu_ranks(1)
    config = config_of("llama", num_hidden_layers=1)
    casts = []
    with tally.counting() as counted:
        want = job(partial, graphs=False)
        for wrap in partial, dt.graphed:
            assert_same_tensors(job(wrap, graphs=True), want, 1e-6)
    assert casts == [3, 3, 3] or not softcard.active()  # Only the simulated card counts.


@pytest.mark.gpu
@on_ranks(1)
def test_a_weight_that_only_a_graph_changes_is_never_stale():
    model = dt.from_config(config_of("llama", num_hidden_layers=1), gpu_ranks(1), precision="fp8")
    weight = model.requires_grad_(False).layers[0].mlp.in_weight
    ids = tokens(2, 16).cuda()
    grow = dt.graphed(lambda factor: weight.mul_(factor).numel() * factor)
    losses = []
    for _ in range(6):
        grow(torch.tensor(1.5, device="cuda"))
        losses.append(model(ids, labels=ids).loss.item())
    assert grow.replays == 4 and len(set(losses)) == 6


@pytest.mark.gpu
@on_ranks(2)
def test_replays_cast_the_weights_of_their_own_step():
    def job(whole_step, wrap, batches):
        model = dt.from_config(config_of("gpt2", n_layer=1), ranks, precision="fp8")
        optimizer = dt.ShardedOptimizer(model, torch.optim.SGD, lr=0.125, fused=True)

        @wrap
        def step(ids):
            for part in ids.split(1):
                model(part, labels=part).loss.backward()
            if whole_step:
                optimizer.step()

        for number in range(7):
            step(next(batches))
            if not whole_step and number in (3, 5):  # So the capture finds a step under way.
                optimizer.step()
        return step, dt.full_state_dict(model)

    ranks = gpu_ranks(1)
    for whole_step in True, False:
        assert assert_as_eager(partial(job, whole_step), ranks).replays == 5


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 4])
@on_ranks(lambda p: p["count"])
def test_a_captured_run_with_micro_batches_follows_an_eager_one_and_bf16(count, tmp_path):
    """One rank tunes its tiles. Four share the card, at tp=2 and dp=2."""

    def losses(precision, wrap):
        model = dt.from_config(
            "tiny", link, dtype=torch.bfloat16, precision=precision, num_hidden_layers=1
        )
        model.graphs = False
        optimizer = dt.ShardedOptimizer(model, lr=1e-3, clip=1.0)

        @wrap
        def step(ids):
            for part in ids.chunk(2):
                loss = model(part, labels=part).loss
                loss.backward()
            optimizer.step()
            return loss.detach()

        return torch.stack([step(tokens(4, 32, seed % 2).cuda()) for seed in range(6)]), step

    os.environ.update(DOMINO_TRITON_CACHE=str(tmp_path), DOMINO_TRITON_TUNE="1")
    timing.elapsed_ms = plans.elapsed_ms = without_values(timing.elapsed_ms)
    plans.Rehearsal.measure = without_values(plans.Rehearsal.measure, but_first=2)
    link = mesh(min(count, 2), "cuda")
    eager, _ = losses("fp8", partial)
    replayed, step = losses("fp8", dt.graphed)
    os.environ["DOMINO_TRITON_TUNE"] = "0"
    plain, _ = losses(None, partial)
    assert step.replays == 4 and eager[-1] < eager[0] - 0.3
    assert_close(replayed, eager, 2e-3)
    assert_close(eager, plain, 1e-2)


@on_ranks(2)
def test_checkpoints_move_between_precisions_and_an_overflow_skips_the_step(tmp_path):
    ranks = mesh(2)
    batch = batch_of(tokens(2, 9))
    saved = None
    for precision in None, "fp8", "bf16":
        model = dt.from_config(config_of("llama"), ranks, precision=precision)
        optimizer = dt.ShardedOptimizer(model, lr=0.01)
        if saved:
            dt.load_checkpoint(tmp_path, model, optimizer)
            assert distance(dt.full_state_dict(model), saved) == 0
        model(**batch).loss.mul(torch.inf).backward()
        with pytest.warns(UserWarning, match="skipped"):
            optimizer.step()
        model(**batch).loss.backward()
        optimizer.step()
        dt.save_checkpoint(tmp_path, model, optimizer)
        saved = dt.full_state_dict(model)
        assert model.precision == precision and model.program.call.dtype == {
            "bf16": torch.bfloat16
        }.get(precision, torch.float32)
    assert all(state["step"] == 3 for state in optimizer.state.values())


@on_ranks(1)
def test_what_fp8_does_not_cover_is_refused_by_name():
    ranks = mesh()
    with pytest.raises(ValueError, match="not Custom"):
        dt.nn.Stack([dt.nn.Custom(Gated(ranks))], ranks, precision="fp8")
    with pytest.raises(ValueError, match="precision='fp4'"):
        dt.from_config("tiny", ranks, precision="fp4")
    with pytest.raises(ValueError, match="contradicts"):
        dt.from_config("tiny", ranks, precision="bf16", dtype=torch.float16)(tokens(1, 4))
    cards.of = lambda device: TARGETS["sm_80"].card
    with pytest.raises(ValueError, match="this card is sm_80"):
        dt.from_transformers(reference_model("llama"), ranks, precision="fp8")
