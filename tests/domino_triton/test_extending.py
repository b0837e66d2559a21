"""A new kind of projection or sublayer needs no change to what is there; and the options at a boundary."""

import itertools
from operator import itemgetter

import pytest
import torch
import torch.nn.functional as F

import domino_triton as dt
from domino_triton.planning.op_context import Buffer, OpContext
from domino_triton.planning.sublayer import Sublayer
from domino_triton.sharding.factory import ParameterFactory
from domino_triton.sharding.ranks import ranks_of
from tests.compare import assert_close
from tests.low_rank import LowRank
from tests.ranks import devices, mesh, on_ranks
from tests.reference import assert_same_tensors, same_normal
from tests.shuffling import Shuffled

HIDDEN = 24
PLANS = (
    (dt.Overlap(2), "off"),
    (dt.Overlap(3, 2, sharded=False), "regather"),
    (dt.Overlap(2, 2), "sublayers"),
)


def layers(**options):
    options["bias"] = True
    return [
        dt.nn.Attention(HIDDEN, 6, 1, **options),
        dt.nn.MLP(HIDDEN, 35, activation="silu", gated=True, **options),
    ]


def plain(w, x, weight=lambda w, name: w[f"{name}.weight"], branch=lambda w, layer, y: y):
    def linear(name, x):
        return F.linear(x, weight(w, f"layers.{name}"), w[f"layers.{name}.bias"])

    h = F.rms_norm(x, [HIDDEN], w["layers.0.norm.weight"], 1e-5)
    q, k, v = (linear(f"0.{name}", h).unflatten(-1, (-1, 4)).transpose(1, 2) for name in "qkv")
    h = (
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        .transpose(1, 2)
        .flatten(2)
    )
    x = x + branch(w, 0, linear("0.out", h))
    h = F.rms_norm(x, [HIDDEN], w["layers.1.norm.weight"], 1e-5)
    return x + branch(w, 1, linear("1.down", F.silu(linear("1.gate", h)) * linear("1.up", h)))


def assert_like(stack, reference):
    shapes = enumerate(dt.full_state_dict(stack).items())
    weights = {
        name: (same_normal(*t.shape, seed=n) * 0.3).requires_grad_() for n, (name, t) in shapes
    }
    dt.load_full_state_dict(stack, weights)
    x, dy = same_normal(2, 1, 13, HIDDEN)
    own = x.to(stack.ranks.device, copy=True).requires_grad_()
    (want := reference(weights, x.requires_grad_())).backward(dy)
    (got := stack(own)).backward(dy.to(own.device))
    assert_close(got, want, 1e-4)
    assert_close(own.grad, x.grad, 1e-4)
    assert_same_tensors(dt.full_gradients(stack), {name: t.grad for name, t in weights.items()})


def link_on(device):
    ranks = ranks_of(mesh(device=device))
    if device == "cpu":
        ranks.lanes = Shuffled(seed=0)
    return ranks


@devices
@on_ranks(2)
def test_a_new_kind_of_projection(device):
    def merged(w, name):
        prefix, _, own = name.rpartition(".")
        first = {"k": "q", "v": "q", "up": "gate"}.get(
            own, own
        )  # Fused weights share their `down`.
        cut, whole = w[f"{name}.weight.cut"], w[f"{prefix}.{first}.weight.whole"]
        return w[f"{name}.weight"] + (
            whole.view(-1, 2) @ cut if own in ("out", "down") else cut @ whole.view(2, -1)
        )

    ranks = link_on(device)
    factory = ParameterFactory(ranks.tp.rank, ranks.tp.size, ranks.device, torch.float32)
    for overlap, recompute in PLANS:
        stack = dt.nn.Stack(layers(), ranks, overlap=overlap, recompute=recompute)
        stack(
            torch.ones(1, 13, HIDDEN, device=device, requires_grad=True)
        )  # This program must not be used again.
        for sublayer, name in itertools.product(stack.layers, ("in", "out")):
            sublayer.projections[name] = LowRank(sublayer.projections[name], factory)
        assert_like(stack, lambda w, x: plain(w, x, weight=merged))


@devices
@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(itemgetter("tp"))
def test_options_at_the_boundary(tp, device):
    def branch(w, layer, y):
        return 0.3 * F.rms_norm(y, [HIDDEN], w[f"layers.{layer}.post_norm.weight"], 1e-5)

    ranks = link_on(device)
    for overlap, recompute in *PLANS, (dt.Overlap(1), "off"):
        sublayers = layers(post_norm="rms", residual_scale=0.3)
        assert_like(
            dt.nn.Stack(sublayers, ranks, overlap=overlap, recompute=recompute),
            lambda w, x: plain(w, x, branch=branch),
        )


class SquareSite(OpContext):
    never_written = Buffer()


class Square(Sublayer[SquareSite]):
    context_type = SquareSite

    def __init__(self, reads):
        super().__init__(HIDDEN, "rms")
        self.reads = reads

    def outer_ops(self, ctx):
        return [ctx.op("square", lambda x: x * x, writes=ctx.partial, **self.reads(ctx))]


@on_ranks(1)
def test_a_wrong_name_fails_when_the_plan_is_built():
    link, x = mesh(), same_normal(1, 3, HIDDEN)
    with pytest.raises(TypeError, match=r"reads 'layers\.0 d normed 0"):  # It has no backward pass.
        dt.nn.Stack([Square(lambda ctx: {"x": ctx.normed})], link)(x)
    torch.set_grad_enabled(False)
    assert_close(
        dt.nn.Stack([Square(lambda ctx: {"x": ctx.normed})], link)(x),
        x + F.rms_norm(x, [HIDDEN], eps=1e-5).square(),
    )
    for reads, error, message in [
        (lambda ctx: {"x": ctx.nromed}, AttributeError, "nromed"),
        (lambda ctx: {"y": ctx.normed}, TypeError, "takes x, but is given y"),
        (
            lambda ctx: {"x": ctx.normed, "y": ctx.normed},
            TypeError,
            "takes x, but is given x, y",
        ),
        (lambda ctx: {}, TypeError, "takes x, but is given nothing"),
        (
            lambda ctx: {"x": ctx.never_written},
            TypeError,
            "never written .*, which no earlier op writes",
        ),
    ]:
        with pytest.raises(error, match=message):
            dt.nn.Stack([Square(reads)], link)(x)
