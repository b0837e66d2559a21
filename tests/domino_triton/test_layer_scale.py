"""The buffer that scales the residual stream, and what a sublayer's buffers go through."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

import domino_triton as dt
from domino_triton.sharding.ranks import ranks_of
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks
from tests.reference import assert_same_tensors, same_normal
from tests.shuffling import Shuffled

HIDDEN = 32
# A layer's scale, one behind a post-norm, and the last sublayer's. bf16 holds none of them.
SCALARS = {0: 0.3, 2: -1.7, 3: 0.6}
POST_NORMED = 2


def scaled_stack(link, **options):
    sublayers = [
        dt.nn.MLP(
            HIDDEN,
            64,
            post_norm="rms" if n == POST_NORMED else None,
            layer_scale=n in SCALARS,
        )
        for n in range(4)
    ]
    model = dt.nn.Stack(sublayers, link, seed=0, **options)
    shapes = {name: tensor.shape for name, tensor in dt.full_state_dict(model).items()}
    weights = {name: 0.3 * same_normal(*shapes[name], seed=n) for n, name in enumerate(shapes)}
    for n, value in SCALARS.items():
        assert model.layers[n].layer_scalar == 1
        weights[f"layers.{n}.layer_scalar"] = torch.tensor([value])
    dt.load_full_state_dict(model, weights)
    return model


def plain_streams(weights, x):
    """The residual stream after each sublayer."""
    streams = []
    for n in range(4):
        prefix = f"layers.{n}."
        y = F.rms_norm(x, [HIDDEN], weights[prefix + "norm.weight"], 1e-5)
        y = F.gelu(y @ weights[prefix + "up.weight"].T, approximate="tanh")
        y = y @ weights[prefix + "down.weight"].T
        if n == POST_NORMED:
            y = F.rms_norm(y, [HIDDEN], weights[prefix + "post_norm.weight"], 1e-5)
        x = (x + y) * weights.get(prefix + "layer_scalar", 1)
        streams.append(x)
    return streams


def assert_as_plain(model, tolerance=1e-4, step=None):
    """Returns the plain streams. `step(x, incoming)` stands in for the model's two passes."""
    weights = {name: tensor.double() for name, tensor in dt.full_state_dict(model).items()}
    trained = {name: w.requires_grad_() for name, w in weights.items() if "scalar" not in name}
    x, incoming = same_normal(2, 2, 16, HIDDEN)
    plain_x = x.double().requires_grad_()
    streams = plain_streams(weights, plain_x)
    streams[-1].backward(incoming.double())

    like = model.layers[0].norm_weight
    x, incoming = (each.to(like.device, like.dtype) for each in (x, incoming))
    y, d_x = step(x, incoming) if step else both_passes(model, x, incoming)
    assert_close(y, streams[-1], tolerance)
    assert_close(d_x, plain_x.grad, tolerance)
    want = {name: w.grad for name, w in trained.items()}
    assert_same_tensors(dt.full_gradients(model), want, tolerance)
    return streams


def both_passes(model, x, incoming):
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = model(x)
    y.backward(incoming)
    return y.detach(), x.grad


@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(lambda given: given["tp"])
def test_the_scale_under_every_plan_with_hooks_and_in_fp8(tp):
    torch.use_deterministic_algorithms(True)  # Makes torch.empty fill with NaN.
    ranks = ranks_of(mesh(tp))
    ranks.lanes = Shuffled(seed=ranks.tp.rank)
    model = scaled_stack(ranks)
    plans = [dt.Overlap(3, 2), dt.Overlap(2, sharded=False)]
    for model.overlap, model.recompute in itertools.product(plans, (None, "regather", "sublayers")):
        assert_as_plain(model)

    seen = []
    model.layers[2].register_forward_hook(lambda module, given, out: seen.append(out))
    streams = assert_as_plain(model)
    assert_close(seen[0], streams[2], 1e-4)
    assert_as_plain(scaled_stack(ranks, precision="fp8"), 0.2)


@on_ranks(1)
def test_a_buffer_through_casts_copies_and_loads():
    def scalar(model):
        value = dt.full_state_dict(model)["layers.0.layer_scalar"]
        assert value.dtype == torch.float32 and model.layers[0].layer_scalar.placement.replicated
        return value

    model = scaled_stack(mesh())
    assert_as_plain(model)
    twin = copy.deepcopy(model)
    twin.layers[0].layer_scalar.fill_(2)
    assert_as_plain(twin)
    for cast in model.half, model.bfloat16, model.float:
        assert scalar(cast()) == torch.tensor(0.3)
    assert_as_plain(model)

    state = twin.state_dict()
    state["layers.0.layer_scalar"] = torch.tensor([0.5], dtype=torch.bfloat16)
    for assign in False, True:
        model.layers[0].layer_scalar = torch.tensor([3.0])
        assert_as_plain(model)
        model.load_state_dict(state, assign=assign)
        assert scalar(model) == 0.5
        assert_as_plain(model)

    y = model(same_normal(1, 4, HIDDEN))
    model.layers[3].layer_scalar.mul_(2)
    with pytest.raises(RuntimeError, match=r"layers\.3\.layer_scalar was modified"):
        y.sum().backward()
    with pytest.raises(ValueError, match=r"layer_scalar is \[1\], and cannot take \[32\]"):
        model.layers[0].layer_scalar = torch.ones(HIDDEN)
    with pytest.raises(TypeError, match="not True or False"):
        dt.nn.MLP(HIDDEN, layer_scale=0.5)

    rehearsed = model.engine.tuned.trial.build(model.ranks, torch.float32, None)
    assert [n for n, each in enumerate(rehearsed.layers) if each.layer_scale] == list(SCALARS)
    assert_as_plain(rehearsed)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:a graphed step ran eagerly")
@on_ranks(1)
def test_graphs_follow_a_buffer_that_is_changed_or_replaced():
    model = scaled_stack(mesh(device="cuda"))
    graphed = dt.graphed(lambda x, incoming: both_passes(model, x, incoming))
    for step in None, graphed:
        for _ in range(4):
            assert_as_plain(model, step=step)
        assert model.engine.replays.replayed
        model.layers[0].layer_scalar.mul_(-2)
        assert_as_plain(model, step=step)
        # The old one is kept, so that a stale graph would find its value.
        old = model.layers[3].layer_scalar
        model.layers[3].layer_scalar = old * 1.5
        assert_as_plain(model, step=step)
    graphed.release()
