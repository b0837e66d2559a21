"""At tp=1, recomputation keeps every other sublayer's input, and takes a chunk at a time."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import domino_triton as dt
from domino_triton.nn.engine import Engine
from domino_triton.nn.options import EngineOptions
from domino_triton.nn.stack import trial_like
from domino_triton.planning.overlap import BLOCKING
from domino_triton.scheduler.plan import Step
from tests.adapters import adapted_pair, assert_like_peft, lora
from tests.domino_triton.test_layers import Gated
from tests.domino_triton.test_ordering import batch_of, shuffled
from tests.ranks import devices, mesh, on_ranks
from tests.reference import (
    assert_parity,
    assert_same_tensors,
    config_of,
    ours_like,
    reference_model,
    same_normal,
    tokens,
)

PLANS = BLOCKING, dt.Overlap(4, streams=False), dt.Overlap(3, 2)


@devices
@on_ranks(1)
def test_one_rank_remakes_inputs_and_has_the_references_gradients(device):
    ranks = shuffled(1) if device == "cpu" else mesh(1, device)
    batch = batch_of(tokens(1, 19))
    for family, overlap in itertools.product(("gpt2", "qwen3"), PLANS):
        options = {"overlap": overlap, "recompute": "sublayers"}
        reference = reference_model(family)
        assert_parity(ours_like(reference, ranks, **options), reference, batch)
        for config in lora(), lora(target_modules=["c_fc", "down_proj"], layers_to_transform=[1]):
            assert_like_peft(*adapted_pair(family, ranks, config, **options), batch)


@on_ranks(1)
def test_remade_inputs_have_the_dropout_of_the_forward_pass():
    def gradients(**options):
        model = dt.from_config(
            config_of("gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1), link, **options
        )
        model(**batch_of(tokens(2, 11)), dropout_key=7).loss.backward()
        return dt.full_gradients(model)

    link = mesh()
    for overlap in PLANS:
        assert_same_tensors(gradients(overlap=overlap, recompute="sublayers"), gradients())


@on_ranks(1)
def test_the_peak_is_one_input_a_layer_and_a_chunk_of_the_mlp():
    def perform(step, buffers):
        before = list(buffers.values())
        plain(step, buffers)
        tensors = [
            each for each in tree_leaves([before, buffers]) if isinstance(each, torch.Tensor)
        ]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        peaks[-1] = max(peaks[-1], sum(size for at, size in storages.items() if at not in weights))

    link = mesh()
    ids = tokens(8, 64)
    plain = Step.perform
    peaks = []
    patch = pytest.MonkeyPatch()
    patch.setattr(Step, "perform", perform)
    patch.setattr("domino_triton.tuning.plans.CHUNK_VALUES", 1024)
    for layers, width in (2, 256), (4, 256), (2, 512):
        config = config_of("llama", num_hidden_layers=layers, intermediate_size=width)
        model = dt.from_config(config, link, recompute="sublayers")
        model.add_adapter(lora(r=1, target_modules=["q_proj"]))
        weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        peaks.append(0)
        model(**batch_of(ids)).loss.backward()
    small, deeper, wider = (peak / (4 * ids.numel()) for peak in peaks)  # values a token
    assert deeper - small == pytest.approx(2 * config.hidden_size, rel=0.1)
    # Gate, up, their gradients and their product.
    assert wider - small == pytest.approx(5 * 256 / 4, rel=0.25)
    model(**batch_of(ids[:1, :8]))
    assert model.program.call.overlap == BLOCKING


@on_ranks(1)
def test_any_sublayer_can_remake_any_others_input():
    def gradients(order, **options):
        stack = dt.nn.Stack([kinds[name]() for name in order], ranks, **options)
        x = same_normal(1, 13, 24).requires_grad_()
        stack(x).square().sum().backward()
        return dt.full_gradients(stack) | {"x": x.grad}

    ranks = shuffled(1)
    kinds = {
        "a": lambda: dt.nn.Attention(24, 2),
        "m": lambda: dt.nn.MLP(24, norm=None),
        "c": lambda: dt.nn.Custom(Gated(ranks)),
    }
    for order in "maaam", "cmcamm":
        torch.manual_seed(0)
        want = gradients(order)
        torch.manual_seed(0)
        assert_same_tensors(gradients(order, overlap=dt.Overlap(3), recompute="sublayers"), want)


@on_ranks(2)
def test_layers_of_one_and_of_three_sublayers():
    def gradients(ranks, layer_sizes, **options):
        sublayers = [dt.nn.MLP(24) if n % 3 else dt.nn.Attention(24, 2) for n in range(6)]
        stack = dt.nn.Stack(sublayers, ranks, seed=0)
        named = iter(stack.engine.sublayers.items())
        layers = [dict(itertools.islice(named, size)) for size in (1, *layer_sizes, 1)]
        stack.engine = Engine(stack, layers, stack.ranks, EngineOptions(**options), trial_like)
        x = same_normal(1, 13, 24).requires_grad_()
        stack(x).square().sum().backward()
        kept = [n for n in range(6) if f"layers.{n} residual [0]" in stack.program.saved]
        return dt.full_gradients(stack) | {"x": x.grad}, kept

    alone = mesh(1)["tp"].get_group()
    want, _ = gradients(alone, [6])
    options = {"overlap": dt.Overlap(3), "recompute": "sublayers"}
    for ranks, layer_sizes, kept_inputs in [
        (alone, [1] * 6, [0, 1, 2, 3, 4, 5]),
        (alone, [3, 3], [0, 2, 3, 5]),
        (alone, [1, 3, 2], [0, 1, 3, 4]),
        (shuffled(2), [3, 3], [0, 1, 2, 3, 4, 5]),
    ]:
        got, kept = gradients(ranks, layer_sizes, **options)
        assert kept == kept_inputs
        assert_same_tensors(got, want)


@on_ranks(1)
def test_an_unknown_recompute_is_refused_by_name():
    for value in False, True, "full":
        with pytest.raises(
            ValueError, match=f"recompute={value!r} is not 'off', 'regather' or 'sublayers'"
        ):
            dt.from_config("tiny", mesh(1), recompute=value)
