"""New kinds of projection and sublayer, made from outside; and the options at a boundary."""

import inspect
import itertools
from operator import itemgetter

import pytest
import torch
import torch.nn.functional as F

import domino_triton as dt
from domino_triton.nn.lora import LoRA
from domino_triton.nn.projection import Projecting, Projection, ops_by_columns
from domino_triton.planning.op_context import Buffer, OpContext
from domino_triton.planning.sublayer import Sublayer
from domino_triton.sharding.factory import ParameterFactory
from domino_triton.sharding.ranks import ranks_of
from tests.adapters import lora
from tests.compare import assert_close
from tests.low_rank import BlockwiseLowRank, LowRank, Scaled, WithDelta
from tests.ranks import devices, mesh, on_ranks
from tests.reference import (
    assert_same_tensors,
    gradients_of,
    ours_like,
    reference_model,
    same_normal,
    tokens,
)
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


def plain_experts(w, x, top_k, normalised):
    """Every expert takes every row."""
    w = {name.removeprefix("layers.0.").removesuffix(".weight"): each for name, each in w.items()}
    h = F.rms_norm(x, [HIDDEN], w["norm"], 1e-5)
    p = F.linear(h, w["router"]).softmax(-1)
    p = p * (p >= p.topk(top_k).values[..., -1:])
    if normalised:
        p = p / p.sum(-1, True)
    gates = torch.einsum("bsh,ewh->bsew", h, w["experts.gate"])
    values = torch.einsum("bsh,ewh->bsew", h, w["experts.up"])
    y = torch.einsum("bse,bsew,ehw->bsh", p, F.gelu(gates) * values, w["experts.down"])
    if "shared.up" in w:
        activation = F.gelu(F.linear(h, w["shared.gate"])) * F.linear(h, w["shared.up"])
        shared = F.linear(activation, w["shared.down"])
        y = y + shared * (F.linear(h, w["shared_gate"]).sigmoid() if "shared_gate" in w else 1)
    return x + y


def assert_like(stack, reference):
    shapes = enumerate(dt.full_state_dict(stack).items())
    weights = {
        name: (same_normal(*t.shape, seed=n) * 0.3).requires_grad_() for n, (name, t) in shapes
    }
    dt.load_full_state_dict(stack, weights)
    x, dy = same_normal(2, 1, 13, HIDDEN)
    own = x.to(stack.ranks.device, copy=True).requires_grad_()
    want = reference(weights, x.requires_grad_())
    want.backward(dy)
    got = stack(own)
    got.backward(dy.to(own.device))
    assert_close(got, want, 1e-4)
    assert_close(own.grad, x.grad, 1e-4)
    gradients = {name: t.grad for name, t in weights.items() if t.grad is not None}
    assert_same_tensors(dt.full_gradients(stack), gradients)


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
        # Fused weights share their `down`.
        first = {"k": "q", "v": "q", "up": "gate"}.get(own, own)
        cut = w[f"{name}.weight.cut"]
        whole = w[f"{prefix}.{first}.weight.whole"]
        return w[f"{name}.weight"] + (
            whole.view(-1, 2) @ cut if own in ("out", "down") else cut @ whole.view(2, -1)
        )

    ranks = link_on(device)
    factory = ParameterFactory(ranks, torch.float32)
    for overlap, recompute in PLANS:
        stack = dt.nn.Stack(layers(), ranks, overlap=overlap, recompute=recompute)
        # This call's program must not be used again.
        stack(torch.ones(1, 13, HIDDEN, device=device, requires_grad=True))
        for sublayer, name in itertools.product(stack.layers, ("in", "out")):
            sublayer.projections[name] = LowRank(sublayer.projections[name], factory)
        assert_like(stack, lambda w, x: plain(w, x, weight=merged))


@on_ranks(2)
def test_new_kinds_of_projection_around_all_of_the_experts():
    factors = {
        "router": 1.5,
        "experts_in": 0.7,
        "experts_out": -1.2,
        "shared_in": 1.3,
        "shared_out": 0.6,
        "shared_gate": -2.0,
    }

    def reference(w, x):
        merged = dict(w)
        for key, factor in factors.items():
            module = key.replace("_in", ".gate").replace("_out", ".down")
            for each in {module, module.replace(".gate", ".up")}:
                name = f"layers.0.{each}.weight"
                merged[name] = factor * (w[name] + w[f"{name}.delta"])
        return plain_experts(merged, x, top_k=2, normalised=True)

    ranks = link_on("cpu")
    factory = ParameterFactory(ranks, torch.float32)
    for overlap, recompute in PLANS:
        options = {"activation": "gelu", "shared_width": 10, "shared_gate": True}
        experts = dt.nn.Experts(HIDDEN, 11, 3, 2, **options)
        stack = dt.nn.Stack([experts], ranks, overlap=overlap, recompute=recompute)
        for key, projection in experts.projections.items():
            experts.projections[key] = Scaled(WithDelta(projection), factors[key])
        assert_like(stack, reference)
    with pytest.raises(ValueError, match="experts_in_weight is a grouped one"):
        LoRA(experts.projections["experts_in"], [], 0.0, factory)


def low_rank_head(kind, ranks):
    """Returns a model whose head has that kind of projection, its reference, and the factors."""
    reference = reference_model("qwen3", vocab_size=1100, num_hidden_layers=1)
    model = ours_like(reference, ranks, overlap=dt.Overlap(2))
    assert len(model.head.own) > 2 * model.head.block
    factory = ParameterFactory(ranks, torch.float32)
    model.head.projections["logits"] = kind(model.head.projections["logits"], factory)
    factors = {
        "lm_head.weight.cut": same_normal(1100, 2) * 0.3,
        "lm_head.weight.whole": same_normal(2 * model.head.hidden, seed=1) * 0.3,
    }
    dt.load_full_state_dict(model, reference.state_dict() | factors)
    return model, reference, {name: each.requires_grad_() for name, each in factors.items()}


@on_ranks(2)
def test_new_kinds_of_projection_on_the_head_keep_no_logits():
    def assert_like_reference(**options):
        for each in *factors.values(), *reference.parameters():
            each.grad = None
        cut, whole = factors.values()
        hidden = reference.model(ids).last_hidden_state
        logits = F.linear(hidden, reference.lm_head.weight + cut @ whole.view(2, -1))
        want = F.cross_entropy(logits[0, :-1], ids[0, 1:]) + hidden.sin().mean()
        want.backward()
        model.zero_grad()
        out = model(ids, labels=ids, **options)
        got = out.loss + out.last_hidden_state.sin().mean()
        got.backward()
        assert_close(got, want, 1e-4)
        wanted = gradients_of(reference) | {name: each.grad for name, each in factors.items()}
        assert_same_tensors(dt.full_gradients(model), wanted)

    ranks = link_on("cpu")
    ids = tokens(1, 19) * 10
    for kind in LowRank, BlockwiseLowRank:
        model, reference, factors = low_rank_head(kind, ranks)
        assert_like_reference(keep_logits=True)
        assert "head logits [0]" in model.program.saved
        assert_like_reference()
        assert "head logits [0]" not in model.program.saved
        # Only a kind without `block_gradients` has a chunk's logits whole in the backward pass.
        assert ("head logits" in str(model.program)) == (kind is LowRank)

        # The op over the blocks then adds to one of its two gradients, and to that in a bucket.
        model.head.weight.requires_grad_(False)
        reference.lm_head.weight.requires_grad_(False)
        optimizer = dt.ShardedOptimizer(model)
        assert_like_reference()
        optimizer.zero_grad()

        model(ids).last_hidden_state.sum().backward()
        assert "lm_head.weight.cut" not in dt.full_gradients(model)

    model = ours_like(reference, ranks)
    model.add_adapter(lora(trainable_token_indices={"lm_head": [5]}))
    model.head.projections["logits"] = Scaled(model.head.projections["logits"], 2.0)
    with pytest.raises(TypeError, match="plain matrix, and this head has a Scaled"):
        model(ids, labels=ids)


class LinearContext(OpContext):
    middle = Buffer()
    d_middle = Buffer()


class TwoLinear(Projecting[LinearContext]):
    """x + down(up(norm(x))): a sublayer that is neither attention nor an MLP."""

    context_type = LinearContext

    def bind(self, factory):
        super().bind(factory)
        own = factory.cut("up.weight", 2 * HIDDEN, "columns")
        self.up = factory.matrix([own], HIDDEN)
        self.down = factory.matrix([own._replace(name="down.weight")], HIDDEN, dim=1)
        self.projections = {name: Projection(self, name) for name in ("up", "down")}

    def middle_ops(self, ctx, product, buffer):
        def project(multiply):
            return multiply(ctx.empty(self.projections["up"].shape[0]))

        return [
            *product.prerequisites,
            ctx.op("middle", project, multiply=product, writes=[buffer]),
        ]

    def inner_ops(self, ctx):
        return self.middle_ops(ctx, self.projections["up"].forward(ctx, ctx.normed), ctx.middle)

    def outer_ops(self, ctx):
        down = self.projections["down"].forward(ctx, ctx.middle)
        return ops_by_columns(ctx, "output", down, ctx.partial)

    def backward_ops(self, ctx):
        down = self.projections["down"].input_gradient(ctx, ctx.d_partial)
        up = self.projections["up"].input_gradient(ctx, ctx.d_middle)
        return [
            *self.middle_ops(ctx, down, ctx.d_middle),
            *ops_by_columns(ctx, "input gradient", up, ctx.d_normed),
        ]

    def weight_gradients(self, ctx):
        return [
            *self.projections["down"].weight_gradients(ctx, dy=ctx.d_partial, x=ctx.middle),
            *self.projections["up"].weight_gradients(ctx, dy=ctx.d_middle, x=ctx.normed),
        ]


@on_ranks(2)
def test_a_new_sublayer_with_projections_gets_fp8():
    def reference(w, x):
        h = F.rms_norm(x, [HIDDEN], w["layers.0.norm.weight"], 1e-5)
        return x + h @ w["layers.0.up.weight"].T @ w["layers.0.down.weight"].T

    ranks = link_on("cpu")
    exact = dt.nn.Stack([TwoLinear(HIDDEN)], ranks)
    assert_like(exact, reference)
    want = dt.full_gradients(exact)
    x, dy = same_normal(2, 1, 13, HIDDEN)
    for recompute in "off", "sublayers":
        stack = dt.nn.Stack([TwoLinear(HIDDEN)], ranks, precision="fp8", recompute=recompute)
        dt.load_full_state_dict(stack, dt.full_state_dict(exact))
        stack(x).backward(dy)
        for name, got in dt.full_gradients(stack).items():
            # Each has four operands rounded to fp8, by 2.7% each: about 5% in all.
            assert 0.02 < (got - want[name]).norm() / want[name].norm() < 0.09, name


def test_a_sublayers_options_have_every_argument_and_make_another_like_it():
    shared = {"norm": "layer", "eps": 0.1, "residual_dropout": 0.2, "post_norm": "rms"}
    for kind, sizes in (dt.nn.Attention, [2]), (dt.nn.MLP, []), (dt.nn.Experts, [8, 4, 2]):
        options = kind(HIDDEN, *sizes, **shared).options
        names = {*inspect.signature(kind).parameters, *inspect.signature(Sublayer).parameters}
        assert options.keys() == names - {"boundary"}
        assert options.items() >= shared.items()
        assert kind(**options).options == options
        with pytest.raises(TypeError, match="'nrom'"):
            kind(HIDDEN, *sizes, nrom="rms")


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


class SquareContext(OpContext):
    never_written = Buffer()


class Square(Sublayer[SquareContext]):
    context_type = SquareContext

    def __init__(self, reads):
        super().__init__(HIDDEN)
        self.reads = reads

    def outer_ops(self, ctx):
        return [ctx.op("square", lambda x: x * x, writes=ctx.partial, **self.reads(ctx))]


@on_ranks(1)
def test_a_wrong_name_fails_when_the_plan_is_built():
    link = mesh()
    x = same_normal(1, 3, HIDDEN)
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
