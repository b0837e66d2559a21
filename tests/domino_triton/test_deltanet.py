"""dt.nn.DeltaNet in a stack, against the plain recurrence on each document alone."""

import math

import pytest
import torch
import torch.nn.functional as F

import domino_triton as dt
from tests.compare import assert_close
from tests.domino_triton.test_replays import gpu_ranks
from tests.ranks import devices, late, mesh, on_ranks
from tests.recurrence import parts_of, recurrence
from tests.reference import assert_same_tensors, same_normal

HIDDEN = 24
SIZES = {"key_size": 8, "value_size": 12}
# Two sequences of documents. The second has padding on its left.
DOCUMENTS = [[1, 2, 14, 3], [11, 4]]
LENGTH = 20


def stack(link, grouped=False, **options):
    layers = [dt.nn.DeltaNet(HIDDEN, 3, 6, grouped=grouped, **SIZES) for _ in range(2)]
    return dt.nn.Stack(layers, link, **options)


def with_long_memory(model):
    """Gives the model random weights under which a state lasts, and returns them."""
    weights = {}
    for n, (name, tensor) in enumerate(dt.full_state_dict(model).items()):
        mean = -3.0 if name.endswith("A_log") else float(name.endswith("norm.weight"))
        weights[name] = same_normal(*tensor.shape, seed=n) * 0.3 + mean
    dt.load_full_state_dict(model, weights)
    return {name: tensor.double().requires_grad_() for name, tensor in weights.items()}


def plain_stack(weights, x, grouped):
    for prefix in "layers.0.", "layers.1.":
        w = {name.removeprefix(prefix): each for name, each in weights.items()}
        matrix = torch.cat(
            [w[f"{name}.weight"] for name in (["qkvz", "ba"] if grouped else "qkvzba")]
        )
        projected = F.rms_norm(x, [HIDDEN], w["norm.weight"], 1e-5) @ matrix.T
        parts = parts_of(projected, 3, 2, grouped=grouped, **SIZES)
        small = [w[name] for name in ("conv.weight", "A_log", "dt_bias", "out_norm.weight")]
        x = x + recurrence(*parts, *small, 1e-5) @ w["out.weight"].T
    return x


def packed_batch(documents=DOCUMENTS, seed=0):
    """x, its mask and its positions."""
    positions = [torch.cat([torch.arange(length) for length in row]) for row in documents]
    positions = torch.stack([F.pad(row, (LENGTH - len(row), 0), value=-1) for row in positions])
    return same_normal(2, LENGTH, HIDDEN, seed=seed), positions >= 0, positions.clamp(min=0)


def expected(weights, x, mask, documents, incoming, grouped=False):
    """The real tokens' output, x's gradient and the weights'."""
    x = x.double().requires_grad_()
    alone = x[mask].split([length for row in documents for length in row])
    out = torch.cat([plain_stack(weights, document, grouped) for document in alone])
    d_x, *gradients = torch.autograd.grad(out, [x, *weights.values()], incoming[mask].double())
    return out, d_x, dict(zip(weights, gradients, strict=True))


@devices
@pytest.mark.parametrize(("tp", "grouped"), [(1, True), (2, False)])
@on_ranks(lambda given: given["tp"])
def test_no_plan_lets_state_cross_a_document_or_padding(tp, grouped, device):
    """tp=2 splits the three key heads unevenly. Of 24 chunks, each is shorter than the taps."""
    link = late(mesh(device=device))
    x, mask, positions = packed_batch()
    incoming = same_normal(*x.shape, seed=1) * mask[..., None]
    plans = [(dt.Overlap(2), "off"), (dt.Overlap(3, 2, False), "regather")]
    plans += [(dt.Overlap(24 if device == "cpu" else 2), "sublayers")]
    for overlap, recompute in plans:
        model = stack(link, grouped, overlap=overlap, recompute=recompute)
        weights = with_long_memory(model)
        out, d_x, gradients = expected(weights, x, mask, DOCUMENTS, incoming, grouped)
        mine = x.masked_fill(~mask[..., None], 1e4).to(device).requires_grad_()
        got = model(mine, mask, positions)
        got.backward(incoming.to(device))
        assert_close(got.cpu()[mask], out, 1e-4)
        assert_close(mine.grad, d_x, 1e-4)
        assert_same_tensors(dt.full_gradients(model), gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("whole_step", [True, False])
@on_ranks(2)
def test_one_graph_serves_documents_of_any_lengths(whole_step):
    def step(x, mask, positions, incoming):
        model.zero_grad()
        x = x.detach().requires_grad_()
        y = model(x, mask, positions)
        y.backward(incoming)
        return y.detach(), x.grad

    model = stack(gpu_ranks(2), overlap=dt.Overlap(2))
    weights = with_long_memory(model)
    run = dt.graphed(step) if whole_step else step
    layouts = [DOCUMENTS, [[20], [1] * 15], [[7, 7, 6], [2, 14]], [[19], [3, 3, 10]]]
    for seed, documents in enumerate(layouts + layouts[1:3]):
        x, mask, positions = packed_batch(documents, seed)
        incoming = same_normal(*x.shape, seed=10 + seed) * mask[..., None]
        out, d_x, gradients = expected(weights, x, mask, documents, incoming)
        got, got_d_x = run(*[each.cuda() for each in (x, mask, positions, incoming)])
        assert_close(got.cpu()[mask], out, 1e-4)
        assert_close(got_d_x, d_x, 1e-4)
        assert_same_tensors(dt.full_gradients(model), gradients)
    assert run.captured if whole_step else model.engine.replays.replayed >= 4


@on_ranks(2)
def test_initial_values_are_transformers_and_the_same_at_any_tp():
    whole = []
    for tp in 1, 2:
        torch.manual_seed(0)
        layer = dt.nn.DeltaNet(HIDDEN, 101, 303, key_size=2, value_size=2)
        whole.append(dt.full_state_dict(dt.nn.Stack([layer], mesh(tp=tp))))
    assert all(torch.equal(whole[0][name], whole[1][name]) for name in whole[0])
    rates = whole[0]["layers.0.A_log"].exp()
    assert 0.01 < rates.min() < 0.5 and 15.5 < rates.max() < 16
    assert math.isclose(rates.mean(), 8, abs_tol=1)
    assert math.isclose(whole[0]["layers.0.conv.weight"].std(), 0.02, rel_tol=0.05)
    for name in "dt_bias", "out_norm.weight":
        assert (whole[0][f"layers.0.{name}"] == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value_heads": 3}, "key_heads=2 does not divide value_heads=3"),
        ({"key_size": 256}, "key_size=256 is not supported"),
        ({"value_size": 0}, "value_size=0 is not a whole number"),
        ({"conv_size": 5}, "conv_size=5 is not supported"),
        ({"activation": "tanh"}, "activation='tanh' is not one of"),
    ],
)
def test_what_the_kernels_lack_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dt.nn.DeltaNet(HIDDEN, 2, **options)


@on_ranks(2)
def test_more_ranks_than_key_heads_are_refused():
    with pytest.raises(ValueError, match="tp=2 is more than this model's 1 DeltaNet key heads"):
        dt.nn.Stack([dt.nn.DeltaNet(HIDDEN, 1, 2)], mesh())
