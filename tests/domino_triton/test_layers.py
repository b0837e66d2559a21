"""The layer library against the same model in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import domino_triton as dt
from tests.compare import assert_close
from tests.ranks import devices, gathered, late, mesh, on_ranks, rank
from tests.reference import assert_same_tensors, same_normal

HIDDEN = 24


class Gated(nn.Module):
    def __init__(self, link, middle=lambda self, gate, up: gate.tanh() * up, end=lambda self, y: y):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(HIDDEN) + rank())
        self.gate, self.up = (dt.nn.ColumnParallelLinear(HIDDEN, 35, link) for _ in range(2))
        self.down = dt.nn.RowParallelLinear(35, HIDDEN, link)
        self.middle = middle
        self.end = end

    def forward(self, x):
        x = x * self.scale
        return self.end(self, self.down(self.middle(self, self.gate(x), self.up(x))))


def linear(w, name, x):
    return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def plain_gated(w, prefix, x):
    x = x * w[f"{prefix}scale"]
    return linear(
        w, f"{prefix}down", linear(w, f"{prefix}gate", x).tanh() * linear(w, f"{prefix}up", x)
    )


def plain_stack(w, x):
    h = F.layer_norm(x, [HIDDEN], w["layers.0.norm.weight"], w["layers.0.norm.bias"])
    q, k, v = (
        linear(w, f"layers.0.{name}", h).unflatten(-1, (-1, 4)).transpose(1, 2) for name in "qkv"
    )
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + linear(w, "layers.0.out", attended.transpose(1, 2).flatten(2))
    x = x + plain_gated(
        w, "layers.1.module.", F.rms_norm(x, [HIDDEN], w["layers.1.norm.weight"], 1e-5)
    )
    return x + linear(w, "layers.2.down", F.relu(linear(w, "layers.2.up", x)))


def randomised(model):
    weights = {
        name: same_normal(*t.shape, seed=n) * 0.3
        for n, (name, t) in enumerate(dt.full_state_dict(model).items())
    }
    dt.load_full_state_dict(model, weights)
    return {name: t.requires_grad_() for name, t in weights.items()}


def stack(link, **options):
    first = dt.nn.Attention(HIDDEN, 6, 3, bias=True, norm="layer")
    return dt.nn.Stack(
        [first, dt.nn.Custom(Gated(link)), dt.nn.MLP(HIDDEN, activation="relu", norm=None)],
        link,
        **options,
    )


@devices
@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(lambda given: given["tp"])
def test_a_stack_with_a_custom_sublayer(tp, device):
    link = late(mesh(device=device))
    for overlap, recompute in (
        (dt.Overlap(2), "off"),
        (dt.Overlap(3, 2, False), "regather"),
        (dt.Overlap(2), "sublayers"),
    ):
        model = stack(link, overlap=overlap, recompute=recompute)
        weights = randomised(model)
        source = same_normal(HIDDEN, 7, 3)
        incoming = same_normal(3, 7, HIDDEN, seed=1)
        x = source.permute(2, 1, 0).requires_grad_()
        mine = source.to(device, copy=True).permute(2, 1, 0).requires_grad_()
        given = incoming.to(device, copy=True)
        for run, leaf, gradient in (
            (lambda t, w=weights: plain_stack(w, t), x, incoming),
            (model, mine, given),
        ):
            run(leaf).backward(gradient)
            run(leaf).sum().backward()
        assert torch.equal(given.cpu(), incoming) and torch.equal(mine.cpu(), x)
        assert_close(mine.grad, x.grad, 1e-4)
        assert_same_tensors(dt.full_gradients(model), {name: t.grad for name, t in weights.items()})
    with torch.inference_mode():
        assert_close(model(mine), plain_stack(weights, x), 1e-4)
    with torch.autocast(device, torch.bfloat16):
        y = model(mine)
    y.sum().backward()
    assert y.dtype == torch.float32
    assert_close(y, plain_stack(weights, x), 5e-2)


@devices
@on_ranks(4)
def test_the_linear_layers_alone_with_dp(device):
    model = Gated(mesh(2, device)).to(device)
    weights = randomised(model)
    x = same_normal(2, 5, HIDDEN).requires_grad_()
    mine = x[rank() // 2].detach().to(device).requires_grad_()
    want = plain_gated(weights, "", x)
    want.square().sum().div(2).backward()
    got = model(mine)
    got.square().sum().backward()
    assert_close(got, want[rank() // 2])
    assert_close(mine.grad, 2 * x.grad[rank() // 2])
    found = dt.full_gradients(model)
    del found["scale"], weights["scale"]  # The user's own parameter is theirs to average.
    assert_same_tensors(found, {name: t.grad for name, t in weights.items()})


@on_ranks(4)
def test_a_users_model_around_a_stack_under_the_sharded_optimizer():
    link = mesh(2)
    model = nn.ModuleDict({"inner": stack(link), "last": nn.Linear(HIDDEN, 2)})
    weights = randomised(model)
    x = same_normal(2, 7, HIDDEN)
    ours = dt.ShardedOptimizer(model, torch.optim.SGD, lr=0.1, clip=0.5)
    theirs = torch.optim.SGD(weights.values(), 0.1)
    for _ in range(3):
        model["last"](model["inner"](x[rank() // 2, None])).square().mean().backward()
        inner = {name.removeprefix("inner."): t for name, t in weights.items()}
        linear(weights, "last", plain_stack(inner, x)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        for each in ours, theirs:
            each.step()
            each.zero_grad()
    assert_same_tensors(dt.full_state_dict(model), weights)


@on_ranks(4)
def test_ranks_with_different_seeds_build_one_model_and_keep_it_one():
    link = mesh(2)
    layers = [
        dt.nn.Attention(HIDDEN, 6, 1, dropout=0.2),
        dt.nn.Custom(Gated(link), residual_dropout=0.2),
    ]
    model = dt.nn.Stack(layers, link)
    x = same_normal(2, 7, HIDDEN, seed=rank() // 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        y = model(x)
        y.square().mean().backward()
        optimizer.step()
    assert len({*gathered(torch.initial_seed())}) == 4
    assert torch.equal(gathered(y.detach())[rank() ^ 1], y)
    for name, tensor in dt.full_state_dict(model).items():
        assert all(torch.equal(tensor, other) for other in gathered(tensor)), name
    # The whole tensor is the first rank's copy.
    assert torch.equal(*gathered(layers[1].module.scale.detach())[:2])


@on_ranks(2)
def test_a_breach_of_customs_contract_is_an_error_on_first_use():
    link = mesh()
    outside = torch.ones((), requires_grad=True)
    for options, message in [
        ({"end": lambda self, y: y.relu()}, "return exactly"),
        ({"end": lambda self, y: y.add_(1)}, "return exactly"),
        ({"middle": lambda self, gate, up: F.dropout(gate, 0.1)}, "random numbers"),
        ({"middle": lambda self, gate, up: gate - up.mean(0)}, "each row alone"),
        ({"middle": lambda self, gate, up: gate.cumsum(0)}, "each row alone"),
        ({"middle": lambda self, gate, up: gate * outside}, "one of its parameters"),
        ({"middle": lambda self, gate, up: gate.softmax(-1) * up}, "same result at any tp"),
    ]:
        with pytest.raises(ValueError, match=message):
            dt.nn.Stack([dt.nn.Custom(Gated(link, **options))], link)(torch.randn(1, 4, HIDDEN))
    with pytest.raises(ValueError, match="0 RowParallelLinear"):
        dt.nn.Custom(nn.Linear(4, 4))


@on_ranks(1)
def test_the_mesh_can_still_be_copied_as_torch_compile_does():
    link = mesh()
    dt.nn.Stack([dt.nn.MLP(HIDDEN)], link)
    assert copy.deepcopy(link) == link


@on_ranks(1)
def test_misuse_is_named():
    link = mesh()
    mlp = dt.nn.MLP(HIDDEN)
    model = dt.nn.Stack([mlp], link)
    y = model(torch.randn(1, 3, HIDDEN)).sum()
    y.backward(retain_graph=True)
    for call, message in [
        (y.backward, "backward ran twice"),
        (lambda: model(torch.randn(3, HIDDEN)), r"not \[batch, sequence, 24\]"),
        (
            lambda: model(torch.randn(1, 3, HIDDEN), torch.tensor([[1, 0, 1]])),
            "padding between real tokens",
        ),
        (lambda: mlp(torch.randn(3, HIDDEN)), "only inside a dt.nn.Stack"),
        (lambda: dt.nn.Stack([mlp], link), "already in a stack"),
        (lambda: dt.nn.Stack([nn.Linear(2, 2)], link), "wrap it in dt.nn.Custom"),
        (lambda: dt.nn.Stack([dt.nn.MLP(8), dt.nn.MLP(16)], link), "one hidden size"),
        (lambda: dt.nn.Stack([dt.nn.MLP(8)], link, recompute="all"), "recompute='all'"),
        (lambda: dt.nn.Stack([dt.nn.MLP(8)], link, overlap=dt.Overlap(ctas=8)), "ctas=8"),
        (lambda: dt.nn.Attention(32, 4, 3), "3 KV heads"),
        (lambda: dt.Overlap(chunks=0), "chunks=0"),
        (lambda: dt.init(2), "torchrun"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
