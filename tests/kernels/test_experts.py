"""The router and the grouped matmuls, and their twins, against autograd in fp64."""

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
    x, router, real = (
        normal(37, 72, dtype=dtype),
        normal(experts, 72, dtype=dtype, scale=0.2),
        normal(37) > -0.5,
    )
    d_weights, d_p = normal(37, k), normal(37, experts)
    p = (logits := (x.double() @ router.double().T).requires_grad_()).softmax(1)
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
        assert (
            ExpertGroups.of(choice).edges[[0, -1]].tolist() == [0, 9]
            and not choice.weights[1:].isfinite().any()
        )


def check(ways, rows, hidden, width, shares, k, dtype):
    """`shares` are the experts' chances of being chosen."""
    chosen = torch.tensor(shares, device=DEVICE).expand(rows, -1).multinomial(k)
    x, dy, experts = (
        normal(rows, hidden, dtype=dtype),
        normal(rows, hidden, dtype=dtype),
        len(shares),
    )
    up = normal(experts, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5)
    down, weights = normal(experts, hidden, width, dtype=dtype, scale=width**-0.5), normal(rows, k)
    leaves = [t.double().requires_grad_() for t in (x, up, down, weights)]
    gates, values = torch.einsum("rh,ewh->rew", *leaves[:2]).chunk(2, 2)
    mixed = (
        F.silu(gates)
        * values
        * leaves[3].new_zeros(rows, experts).scatter(1, chosen, leaves[3])[..., None]
    )
    (want := torch.einsum("rew,ehw->rh", mixed, leaves[2])).backward(dy.double())

    groups, before = (
        ExpertGroups.of(Routing(x.new_empty(rows, experts), chosen.short(), weights, None)),
        normal(*up.shape),
    )
    for expand, expand_backward, contract, gradient in ways:
        y, d_x = (
            poisoned(rows, k + 1, hidden - 16, dtype=dtype),
            poisoned(rows, k, hidden, dtype=dtype),
        )
        d_up, d_down = before.clone(), poisoned(*down.shape, dtype=dtype)
        wide, narrow = expand(x, up, groups, "silu")
        contract(narrow, down.mT[..., 16:], groups, y[:, 1:])
        d_wide, d_weights = expand_backward(dy, down, groups, "silu", wide)
        contract(d_wide, up, groups, d_x)
        gradient(d_wide, x, groups, True, d_up, d_up)
        gradient(dy, narrow, groups, False, None, d_down)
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
