"""The MLP beside experts, in a stack, against Gemma 4's layers in transformers."""

import itertools
from collections import Counter
from functools import cache

import pytest
import torch
from transformers import Gemma4TextConfig
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextDecoderLayer

import domino_triton as dt
from domino_triton.nn.lora import LoRA, Target
from domino_triton.nn.mlp_and_experts import MLPAndExperts
from domino_triton.sharding.factory import ParameterFactory
from domino_triton.sharding.ranks import ranks_of
from tests.compare import assert_close
from tests.ranks import late, mesh, on_ranks
from tests.reference import assert_same_tensors, same_normal
from tests.shuffling import Shuffled

HIDDEN = 32
WIDTH = 48
MLP_WIDTH = 64
EXPERTS = 4
TOP_K = 2
EPS = 0.01
LORA_SCALE = 0.7
RECOMPUTE = (None, "regather", "sublayers")
THEIR_NAMES = {
    "norm.weight": "pre_feedforward_layernorm.weight",
    "post_norm.weight": "post_feedforward_layernorm.weight",
    "mlp_post_norm.weight": "post_feedforward_layernorm_1.weight",
    "experts_norm.weight": "pre_feedforward_layernorm_2.weight",
    "experts_post_norm.weight": "post_feedforward_layernorm_2.weight",
    "router.weight": "router.proj.weight",
    "router.scale": "router.scale",
    "router.per_expert_scale": "router.per_expert_scale",
    "experts.down.weight": "experts.down_proj",
    "layer_scalar": "layer_scalar",
}


@cache
def their_layer():
    """Its attention adds nothing."""
    config = Gemma4TextConfig(
        hidden_size=HIDDEN,
        intermediate_size=MLP_WIDTH,
        moe_intermediate_size=WIDTH,
        num_experts=EXPERTS,
        top_k_experts=TOP_K,
        enable_moe_block=True,
        rms_norm_eps=EPS,
        hidden_size_per_layer_input=0,
        num_hidden_layers=1,
        layer_types=["full_attention"],
    )
    layer = Gemma4TextDecoderLayer(config.per_layer_config[0], 0)
    layer.self_attn.forward = lambda hidden_states, **_: (torch.zeros_like(hidden_states), None)
    return layer


def their_weights(ours):
    """Takes one sublayer's whole tensors by their pieces' names, and merges in any adapter."""
    theirs = {their_name: ours[name] for name, their_name in THEIR_NAMES.items()}
    for name in "gate", "up", "down":
        weight = ours[f"{name}.weight"]
        if f"{name}.lora_A.weight" in ours:
            low_rank = ours[f"{name}.lora_B.weight"] @ ours[f"{name}.lora_A.weight"]
            weight = weight + LORA_SCALE * low_rank
        theirs[f"mlp.{name}_proj.weight"] = weight
    fused = ours.get("experts.gate_up.weight")
    if fused is None:
        fused = torch.cat([ours["experts.gate.weight"], ours["experts.up.weight"]], 1)
    return theirs | {"experts.gate_up_proj": fused}


def their_stack(weights, x, count):
    """Returns the stream after each layer, and the balancing loss."""
    layer = their_layer()
    streams = [x]
    routed = []
    with layer.router.register_forward_hook(lambda module, given, out: routed.append(out)):
        for n in range(count):
            prefix = f"layers.{n}."
            own = {name.removeprefix(prefix): w for name, w in weights.items() if prefix in name}
            streams.append(torch.func.functional_call(layer, their_weights(own), streams[-1]))
    probabilities, _, chosen = map(torch.cat, zip(*routed, strict=True))
    shares = chosen.flatten().bincount(minlength=EXPERTS) / len(chosen)
    return streams[1:], EXPERTS * (probabilities.mean(0) * shares).sum()


def sublayer(**options):
    return MLPAndExperts(
        HIDDEN,
        WIDTH,
        EXPERTS,
        TOP_K,
        mlp_width=MLP_WIDTH,
        expert_scale=True,
        eps=EPS,
        post_norm="rms",
        layer_scale=True,
        **options,
    )


def stack(link, count=3, whole=False, **options):
    sublayers = [sublayer(whole=whole) for _ in range(count)]
    return randomised(dt.nn.Stack(sublayers, link, seed=0, **options))


def randomised(model):
    """Every gain has zeros."""
    weights = {}
    for n, (name, tensor) in enumerate(dt.full_state_dict(model).items()):
        weights[name] = same_normal(*tensor.shape, seed=n) * 0.3
        if tensor.ndim == 1:
            weights[name] += 0.8
        if tensor.shape == (HIDDEN,):
            weights[name][n % 5 :: 5] = 0
    dt.load_full_state_dict(model, weights)
    return model


def assert_as_theirs(model, tolerance=1e-4, tokens=19):
    """Compares the output, the balancing loss and every gradient. Returns their streams."""
    weights = {name: tensor.float() for name, tensor in dt.full_state_dict(model).items()}
    frozen = {
        f"layers.{n}.{piece.name}"
        for n, each in enumerate(model.layers)
        for tensor in [*each.parameters(), *each.buffers()]
        for piece in tensor.placement.pieces
        if not tensor.requires_grad
    }
    trained = {name: w.requires_grad_() for name, w in weights.items() if name not in frozen}
    x, incoming = same_normal(2, 1, tokens, HIDDEN)
    their_x = x.clone().requires_grad_()
    streams, their_loss = their_stack(weights, their_x, len(model.layers))
    ((streams[-1] * incoming).sum() + 9 * their_loss).backward()

    like = model.layers[0].norm_weight
    x = x.to(like.device, like.dtype).requires_grad_()
    model.zero_grad()
    y, loss = model(x, return_aux_loss=True)
    ((y * incoming.to(y.device)).sum() + 9 * loss).backward()
    for got, want in (y, streams[-1]), (loss, their_loss), (x.grad, their_x.grad):
        assert_close(got, want, tolerance)
    want = {name: w.grad for name, w in trained.items()}
    assert_same_tensors(dt.full_gradients(model), want, tolerance)
    return streams


def add_adapter(model):
    """On the MLP, whose own matrices are frozen, as are the experts'."""
    factory = ParameterFactory(model.ranks, torch.float32)
    numbers = itertools.count()
    for each in model.layers:
        for matrix in each.matrices():
            matrix.requires_grad_(False)
        for side, modules in ("in", ["gate", "up"]), ("out", ["down"]):
            targets = [
                Target(module=module, rank=3, scale=LORA_SCALE, number=next(numbers))
                for module in modules
            ]
            each.projections[side] = LoRA(each.projections[side], targets, 0.0, factory)
    model.engine.forget_programs()
    return randomised(model)


def shuffled(tp):
    torch.use_deterministic_algorithms(True)  # Makes torch.empty fill with NaN.
    ranks = ranks_of(mesh(tp))
    ranks.lanes = Shuffled(seed=ranks.tp.rank)
    return ranks


@pytest.mark.parametrize("tp", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
@on_ranks(lambda given: given["tp"])
def test_every_plan_in_shuffled_orders_with_hooks_and_an_adapter(tp):
    model = stack(shuffled(tp))
    plans = [dt.Overlap(3, 2, staggered=True), dt.Overlap(2, 2, False), dt.Overlap(1, 1, False)]
    # Each count of ranks pairs them in another way.
    for model.overlap, model.recompute in zip(plans[tp:] + plans[:tp], RECOMPUTE, strict=True):
        assert_as_theirs(model)

    model.overlap = dt.Overlap(2)
    seen = []
    with model.layers[1].register_forward_hook(lambda module, given, out: seen.append(out)):
        streams = assert_as_theirs(model)
    assert_close(seen[0], streams[1], 1e-4)

    add_adapter(model)
    model.recompute = RECOMPUTE[tp - 1]
    assert_as_theirs(model)


@on_ranks(2)
def test_what_travels_and_what_is_kept():
    def collectives(schedule):
        names = [step.op.name for step in schedule.steps if step.op.chunk == 0]
        return Counter(name.split()[-1] for name in names if name.startswith("layers.1 "))

    model = stack(late(mesh()), overlap=dt.Overlap(2))
    assert_as_theirs(model)
    # Forward, its two outputs become the next one's input. Backward, it is the reverse.
    forward = collectives(model.program.forward())
    backward = collectives(model.program.backward().schedule)
    assert (forward["reduce_scatter"], forward["all_gather"]) == (2, 1)
    assert (backward["reduce_scatter"], backward["all_gather"]) == (1, 2)
    kept = [name for name in model.program.saved if name.endswith("normed [0]")]
    assert sorted(kept) == [f"layers.{n} normed [0]" for n in range(3)]

    assert_as_theirs(randomised(model.engine.tuned.trial.build(model.ranks, torch.float32, None)))
    with pytest.raises(ValueError, match="norm='layer' is not 'rms'"):
        sublayer(norm="layer")


@on_ranks(2)
def test_in_16_bits_and_in_fp8():
    """One layer, so that no earlier rounding turns the router's choices."""
    ranks = shuffled(2)
    assert_as_theirs(stack(ranks, 1, dtype=torch.bfloat16, overlap=dt.Overlap(2, 2)), 5e-2)
    assert_as_theirs(stack(ranks, 1, precision="bf16"), 5e-2)
    model = stack(ranks, 1, precision="fp8")
    # The norm behind the experts nearly cancels this gradient, and fp8's noise is a third of it.
    model.layers[0].expert_scale.requires_grad_(False)
    for model.recompute in RECOMPUTE:
        assert_as_theirs(model, 0.2)
    with pytest.raises(AssertionError, match="RMS error"):
        assert_as_theirs(model, 1e-2)
    assert_as_theirs(add_adapter(model), 0.2)


@pytest.mark.slow
@on_ranks(4)
def test_whole_experts_and_sharded_weights():
    ranks = shuffled(2)
    for whole, recompute in (True, None), (False, "sublayers"):
        assert_as_theirs(stack(ranks, whole=whole, recompute=recompute, shard_weights=True))


@pytest.mark.gpu
@on_ranks(2)
def test_launched_and_replayed_on_a_card():
    model = stack(mesh(device="cuda"), 2, overlap=dt.Overlap(2))
    for _ in range(4):
        assert_as_theirs(model, tokens=32)
    assert model.engine.replays.replayed
    model.overlap = dt.Overlap(2, sharded=False)
    model.recompute = "regather"
    assert_as_theirs(model, tokens=32)
