"""Attention's output gate and backward phases against plain torch, and the layout of its heads."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import domino_triton as dt
from domino_triton.cli.rounding import round_to_fp8
from domino_triton.kernels.heads import HeadLayout
from domino_triton.nn.head_split import QKVSplit
from domino_triton.nn.lora import LoRA, Target
from domino_triton.sharding.factory import ParameterFactory
from domino_triton.sharding.ranks import ranks_of
from tests.domino_triton.test_extending import HIDDEN, PLANS, link_on
from tests.domino_triton.test_fp8 import assert_as_accurate, distance
from tests.low_rank import WithDelta
from tests.ranks import devices, mesh, on_ranks
from tests.reference import assert_same_tensors, same_normal

HEADS = 6
KV_HEADS = 3  # At tp=2 both ranks hold the middle one.
SIZE = 8
BETA = 0.3
LENGTH = 4
ADAPTED = {"in": ["q", "v"], "out": ["out"]}


class PlainGatedAttention(nn.Module):
    """With norms over all heads, scaled queries, and LoRA on the layers named in `adapted`."""

    def __init__(self, adapted=()):
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN, 1e-5)
        self.q = nn.Linear(HIDDEN, HEADS * 2 * SIZE)
        self.k = nn.Linear(HIDDEN, KV_HEADS * SIZE)
        self.v = nn.Linear(HIDDEN, KV_HEADS * SIZE)
        self.q_norm = nn.RMSNorm(HEADS * SIZE, 1e-5)
        self.k_norm = nn.RMSNorm(KV_HEADS * SIZE, 1e-5)
        self.out = nn.Linear(HEADS * SIZE, HIDDEN)
        for name in adapted:
            layer = getattr(self, name)
            layer.lora_A = nn.Linear(layer.in_features, 2, bias=False)
            layer.lora_B = nn.Linear(2, layer.out_features, bias=False)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = same_normal(*parameter.shape, seed=seed) * 0.3

    def get_output_embeddings(self):
        return None

    def project(self, layer, x):
        if hasattr(layer, "lora_A"):
            return layer(x) + 0.5 * layer.lora_B(layer.lora_A(x))
        return layer(x)

    def forward(self, x):
        h = self.norm(x)
        q, gate = self.project(self.q, h).unflatten(-1, (HEADS, 2, SIZE)).unbind(-2)
        scale = 1 + BETA * (1 + torch.arange(x.shape[1]) // LENGTH).log()
        q = self.q_norm(q.flatten(2)) * scale[:, None]
        k = self.k_norm(self.project(self.k, h))
        v = self.project(self.v, h)
        q, k, v = (each.unflatten(-1, (-1, SIZE)).transpose(1, 2) for each in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        gated = attended.transpose(1, 2).flatten(2) * gate.flatten(2).sigmoid()
        return x + self.project(self.out, gated)


def gated_pair(ranks, adapted=(), **options):
    """Returns a stack and its reference, with an adapter on the projections named in `adapted`."""
    attention = dt.nn.Attention(
        HIDDEN,
        HEADS,
        KV_HEADS,
        head_size=SIZE,
        qk_norm="all",
        bias=True,
        output_gate=True,
        llama_4_scaling=(BETA, LENGTH),
    )
    stack = dt.nn.Stack([attention], ranks, **options)
    factory = ParameterFactory(ranks, torch.float32)
    for key in adapted:
        targets = [Target(module=name, rank=2, scale=0.5, number=0) for name in ADAPTED[key]]
        attention.projections[key] = LoRA(attention.projections[key], targets, 0.0, factory)
    reference = PlainGatedAttention([name for key in adapted for name in ADAPTED[key]])
    weights = {f"layers.0.{name}": value for name, value in reference.state_dict().items()}
    dt.load_full_state_dict(stack, weights)
    return stack, reference


def results(module, device="cpu"):
    """Returns the branch's output and all gradients, under the stack's names."""
    x, dy = same_normal(2, 1, 13, HIDDEN).to(device)
    module.zero_grad()
    y = module(x.requires_grad_())
    y.backward(dy)
    if isinstance(module, dt.nn.Stack):
        gradients = dt.full_gradients(module)
    else:
        gradients = {f"layers.0.{name}": each.grad for name, each in module.named_parameters()}
    return gradients | {"branch": (y - x).detach(), "x": x.grad}


@devices
@on_ranks(2)
def test_the_output_gate_under_every_plan_and_with_lora(device):
    ranks = link_on(device)
    plans = [*PLANS, (dt.Overlap(3, staggered=True), "off"), (dt.Overlap(1, sharded=False), "off")]
    adapters = [(), ("in",), tuple(ADAPTED), tuple(ADAPTED), ()]
    for (overlap, recompute), adapted in zip(plans, adapters, strict=True):
        stack, reference = gated_pair(ranks, adapted, overlap=overlap, recompute=recompute)
        assert_same_tensors(results(stack, device), results(reference))


@pytest.mark.slow
@on_ranks(2)
def test_the_output_gate_in_fp8_rounds_as_the_recipe_does():
    """At tp=2 each rank rounds its own term of a shared head's gradient, so the bits differ."""
    both = link_on("cpu")
    alone = ranks_of(mesh(1)["tp"].get_group())
    for (overlap, recompute), adapted in zip(PLANS, [(), ("in",), ()], strict=True):
        options = {"overlap": overlap, "recompute": recompute, "precision": "fp8"}
        stack, reference = gated_pair(alone, adapted, **options)
        exact = results(reference)
        rounded = results(round_to_fp8(reference))
        assert distance(results(stack), rounded) < 1e-3 < 0.03 < distance(rounded, exact)
        stack, _ = gated_pair(both, adapted, **options)
        assert_as_accurate(results(stack), exact, rounded)


@on_ranks(2)
def test_no_chunks_norm_waits_behind_another_chunks_boundary():
    def collectives(schedule):
        labels = [step.op.label.removeprefix("layers.0 ") for step in schedule.steps]
        return [label for label in labels if label.startswith("norm all") or "scatter" in label]

    ranks = link_on("cpu")
    stack, _ = gated_pair(ranks, overlap=dt.Overlap(2))
    results(stack)
    assert collectives(stack.program.forward()) == [
        "norm all_reduce [0]",
        "norm all_reduce [1]",
        "forward reduce_scatter [0]",
        "forward reduce_scatter [1]",
    ]
    assert collectives(stack.program.backward().schedule) == [
        "norm all_reduce [1]",
        "norm all_reduce [0]",
        "backward reduce_scatter [1]",
        "backward reduce_scatter [0]",
    ]
    # To save memory, recomputation finishes one chunk's backward pass before the next one's.
    stack.recompute = "sublayers"
    results(stack)
    assert collectives(stack.program.backward().schedule) == [
        "norm all_reduce [1]",
        "backward reduce_scatter [1]",
        "norm all_reduce [0]",
        "backward reduce_scatter [0]",
    ]

    # A parameter that follows shared KV heads must be summed, so one of unknown rows is refused.
    attention = stack.layers[0]
    WithDelta(attention.projections["in"])
    with pytest.raises(TypeError, match=r"in_weight_delta is in no projection's parameters\(\)"):
        results(stack)


@on_ranks(2)
def test_only_the_rows_of_shared_kv_heads_are_summed():
    tp = link_on("cpu").tp
    for k_eq_v in False, True:
        split = QKVSplit(HeadLayout(HEADS, SIZE, HEADS // KV_HEADS, 1.0), tp.rank, 2, k_eq_v=k_eq_v)
        # Each row is numbered within its whole tensor. Those of the middle KV head must double.
        rows = torch.cat([each.offset + torch.arange(each.size) for each in split.pieces])
        queries = torch.arange(3 * SIZE) + 3 * SIZE * tp.rank
        kv = (torch.arange(2 * SIZE) + SIZE * tp.rank).repeat(1 if k_eq_v else 2)
        assert torch.equal(rows, torch.cat([queries, kv]))
        want = torch.cat([queries, kv.where(kv // SIZE != 1, 2 * kv)])[:, None].repeat(1, 5)
        last = slice(len(rows) - 2 * SIZE, len(rows))
        for columns in slice(0, len(rows)), split.key_rows, last:
            gradient = rows[columns, None].repeat(1, 5)
            assert torch.equal(split.sum_of_shared(columns)(gradient, tp), want[columns])
        assert split.sum_of_shared(slice(0, 3 * SIZE)) is None
