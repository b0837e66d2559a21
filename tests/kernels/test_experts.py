"""The router and the grouped matmuls, and their references, against autograd in fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from domino_triton.kernels import grouped
from domino_triton.kernels.routing import ExpertGroups, Routing, logit_gradient
from domino_triton.kernels.suite import REFERENCE_KERNELS, triton_suite
from tests.compare import ROUNDING, assert_close, device, normal, poisoned
from tests.kernels.cases import main

pytestmark = pytest.mark.gpu
DEVICE = device()
SUITES = triton_suite(), REFERENCE_KERNELS


@pytest.mark.parametrize(
    ("experts", "k", "normalised", "dtype"),
    [(5, 3, True, torch.float32), main(60, 4, False, torch.bfloat16), (1, 1, False, torch.float16)],
    ids=str,
)
def test_routing_and_its_gradient(experts, k, normalised, dtype):
    x = normal(37, 72, dtype=dtype)
    router = normal(experts, 72, dtype=dtype, scale=0.2)
    real = normal(37) > -0.5
    d_weights = normal(37, k)
    d_p = normal(37, experts)
    logits = (x.double() @ router.double().T).requires_grad_()
    p = logits.softmax(1)
    weights, chosen = p.topk(k)
    weights = weights / weights.sum(1, keepdim=True) if normalised else weights
    ((weights * d_weights).sum() + (p * d_p).sum()).backward()
    for suite in SUITES:
        choice = suite.router_fwd(x, router, real, k, normalised)
        assert torch.equal(choice.experts.long(), chosen)
        assert torch.equal(
            choice.usage[1].long(), chosen[real].flatten().bincount(minlength=experts)
        )
        for got, want in (
            (choice.logits, logits),
            (choice.weights, weights),
            (choice.usage[0], p[real].sum(0)),
        ):
            assert_close(got, want)
        assert_close(logit_gradient(choice, normalised, d_weights, d_p), logits.grad, floor=1e-2)


def test_ties_and_nan_still_choose_real_experts():
    x = torch.tensor([0, torch.nan, torch.inf], device=DEVICE)[:, None].repeat(1, 16)
    for suite in SUITES:
        choice = suite.router_fwd(x, normal(5, 16), x[:, 0] == 0, 3, True)
        assert len(set(choice.experts[0].tolist())) == 3 == choice.usage[1].sum()
        assert ExpertGroups.of(choice).edges[[0, -1]].tolist() == [0, 9]
        assert not choice.weights[1:].isfinite().any()


def check(ways, rows, hidden, width, chances, k, dtype):
    """`chances` says how likely each expert is to be chosen."""
    chosen = torch.tensor(chances, device=DEVICE).expand(rows, -1).multinomial(k)
    x = normal(rows, hidden, dtype=dtype)
    dy = normal(rows, hidden, dtype=dtype)
    experts = len(chances)
    up = normal(experts, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5)
    down = normal(experts, hidden, width, dtype=dtype, scale=width**-0.5)
    weights = normal(rows, k)
    leaves = [t.double().requires_grad_() for t in (x, up, down, weights)]
    gates, values = torch.einsum("rh,ewh->rew", *leaves[:2]).chunk(2, 2)
    mixed = (
        F.silu(gates)
        * values
        * leaves[3].new_zeros(rows, experts).scatter(1, chosen, leaves[3])[..., None]
    )
    want = torch.einsum("rew,ehw->rh", mixed, leaves[2])
    want.backward(dy.double())

    groups = ExpertGroups.of(Routing(x.new_empty(rows, experts), chosen.short(), weights, None))
    before = normal(*up.shape)
    for up_fwd, activation_bwd, scatter_matmul, weight_gradient in ways:
        y = poisoned(rows, k + 1, hidden - 16, dtype=dtype)
        d_x = poisoned(rows, k, hidden, dtype=dtype)
        d_up = before.clone()
        d_down = poisoned(*down.shape, dtype=dtype)
        pre, activated = up_fwd(x, up, groups, "silu")
        scatter_matmul(activated, down.mT[..., 16:], groups, y[:, 1:])
        d_pre, d_weights = activation_bwd(dy, down, groups, "silu", pre)
        scatter_matmul(d_pre, up, groups, d_x)
        weight_gradient(d_pre, x, groups, True, d_up, d_up)
        weight_gradient(dy, activated, groups, False, None, d_down)
        assert y[:, 0].isnan().all()
        assert_close(y[:, 1:].sum(1), want[:, 16:])
        for got, leaf in zip((d_x.sum(1), d_up - before, d_down, d_weights), leaves, strict=True):
            assert_close(got, leaf.grad, ROUNDING[dtype])


WAYS = [
    (
        suite.grouped_up_fwd,
        suite.grouped_activation_bwd,
        suite.grouped_scatter_matmul,
        suite.grouped_weight_gradient,
    )
    for suite in SUITES
]


@pytest.mark.parametrize(
    ("hidden", "width", "dtype"),
    [
        (51, 37, torch.float32),
        (51, 37, torch.float16),
        (40, 1, torch.float32),
        main(80, 144, torch.bfloat16),
    ],
    ids=str,
)
def test_grouped_matmuls_with_a_busy_expert_and_idle_ones(hidden, width, dtype):
    check(WAYS, 70, hidden, width, [0.0, 9.0, 0.0, 1.0, 1.0, 0.0], 2, dtype)


def test_every_tile_on_one_sm():
    kernels = (
        grouped.grouped_up_fwd,
        grouped.grouped_activation_bwd,
        grouped.grouped_scatter_matmul,
        grouped.grouped_weight_gradient,
    )
    tiles = grouped.tiles(*normal(2, 8, 256, dtype=torch.float16))
    check(
        [[partial(f, tile=tile, sms=1) for f in kernels] for tile in tiles],
        150,
        64,
        32,
        [9.0, 1.0],
        1,
        torch.float16,
    )


def test_a_group_of_more_than_one_band_of_tiles():
    check(WAYS[:1], 310, 17, 33, [1.0], 1, torch.float32)


@pytest.mark.real_gpu("a trillion operations in fp64")
def test_many_experts():
    check(WAYS[:1], 2048, 2048, 192, [1.0] * 128, 8, torch.bfloat16)
