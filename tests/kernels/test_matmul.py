import pytest
import torch

from domino_triton.kernels import cards
from domino_triton.kernels.activations import FUNCTIONS, Activation
from domino_triton.kernels.epilogues import (
    Accumulate,
    Activate,
    ActivateGradient,
    Bias,
    LowRank,
)
from domino_triton.kernels.limits import ROW_STEP, MatmulLimit
from domino_triton.kernels.matmul import SPLIT_WIDTH, matmul, tiles
from domino_triton.kernels.matmul_reference import matmul_cublas, matmul_reference
from domino_triton.kernels.operands import aligned_rows
from tests.compare import ROUNDING, assert_close, device, normal, poisoned
from tests.kernels.cases import dtypes, main

pytestmark = pytest.mark.gpu
DEVICE = device()

# The first suits TMA, the second only pointers.
SHAPES = [(136, 264, 72), (37, 51, 29)]
WAYS = [matmul, matmul_cublas, matmul_reference]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)


def operands(shape, dtype, halves=1):
    m, n, k = shape
    return normal(m, k, dtype=dtype), normal(halves * n, k, dtype=dtype, scale=k**-0.5)


def activated(activation, pre):
    x, *up = pre.chunk(1 + activation.gated, 1)
    return FUNCTIONS[activation.function](x) * (up[0] if up else 1)


@dtypes
@shapes
def test_bias(dtype, shape):
    x, w = operands(shape, dtype)
    bias = normal(shape[1], dtype=dtype)
    for way in WAYS:
        assert_close(
            way(x, w.T, poisoned(*shape[:2], dtype=dtype), Bias(bias)),
            x.double() @ w.double().T + bias,
        )


@dtypes
@shapes
@pytest.mark.parametrize(
    "activation",
    [
        Activation("gelu_tanh"),
        Activation("silu", True),
        Activation("gelu", True),
        Activation("relu"),
    ],
    ids=str,
)
def test_activation_and_its_gradient(dtype, shape, activation):
    m, n, k = shape
    halves = 1 + activation.gated
    x, w = operands(shape, dtype, halves)
    bias = normal(halves * n, dtype=dtype)
    dy = normal(m, k, dtype=dtype)
    down = normal(k, n, dtype=dtype)
    want = x.double() @ w.double().T + bias
    for way in WAYS:
        pre = poisoned(m, halves * n, dtype=dtype)
        out = way(x, w.T, poisoned(m, n, dtype=dtype), Activate(activation, pre, bias))
        assert_close(pre, want)
        assert_close(out, activated(activation, want))
        leaf = pre.double().requires_grad_()
        activated(activation, leaf).backward(dy.double() @ down.double())
        assert_close(
            way(dy, down, poisoned(m, halves * n, dtype=dtype), ActivateGradient(activation, pre)),
            leaf.grad,
        )


@dtypes
@pytest.mark.parametrize(
    ("shape", "rank"), [((136, 40, 72), 8), ((24, 136, 24), 72), ((37, 51, 29), 5)], ids=str
)
def test_a_low_rank_term_joins_the_product_before_each_epilogue(dtype, shape, rank):
    m, n, k = shape
    activation = Activation("silu", True)
    x, w = operands(shape, dtype, 2)
    low, up = operands((m, n, rank), dtype, 2)
    bias = normal(2 * n, dtype=dtype)
    dy = normal(m, k, dtype=dtype)
    down = normal(k, n, dtype=dtype)
    down_low = normal(rank, n, dtype=dtype)
    want = x.double() @ w.double().T + low.double() @ up.double().T + bias
    for way in WAYS:
        pre = poisoned(m, 2 * n, dtype=dtype)
        term = LowRank(low, up.T)
        assert_close(way(x, w.T, poisoned(m, 2 * n, dtype=dtype), Bias(bias, term)), want)
        out = way(x, w.T, poisoned(m, n, dtype=dtype), Activate(activation, pre, bias, term))
        assert_close(out, activated(activation, want))
        leaf = pre.double().requires_grad_()
        epilogue = ActivateGradient(activation, pre, LowRank(low, down_low))
        activated(activation, leaf).backward(
            dy.double() @ down.double() + low.double() @ down_low.double()
        )
        assert_close(way(dy, down, poisoned(m, 2 * n, dtype=dtype), epilogue), leaf.grad)


@dtypes
def test_what_lies_beside_an_operands_rows_does_not_count(dtype):
    x = normal(26, 53, dtype=dtype)
    w = normal(53, 72, dtype=dtype)
    cut = poisoned(26, 64, dtype=dtype)[:, :53].copy_(x)
    want = x.double() @ w.double()
    for way in WAYS:
        assert_close(way(cut, w, poisoned(26, 72, dtype=dtype), Accumulate(None)), want)
        assert_close(
            way(cut, w, poisoned(26, 72, dtype=dtype), Bias(None, LowRank(cut, w))), 2 * want
        )


@dtypes
@shapes
def test_weight_gradients_add_up_in_fp32(dtype, shape):
    m, n, k = shape
    dy = normal(k, m, dtype=dtype)
    x = normal(k, n, dtype=dtype)
    product = dy.double().T @ x.double()
    for way in WAYS:
        total = way(dy.T, x, poisoned(m, n), Accumulate(None))
        assert_close(way(dy.T, x, total, Accumulate(total)), 2 * product)
        assert_close(way(dy.T, x, poisoned(m, n, dtype=dtype), Accumulate(total)), 3 * product)


@pytest.mark.parametrize("sms", [1, main(2), 5])
def test_every_tile_on_a_budget(sms):
    # Ten rows of tiles: one full band and a short one.
    x, w = operands((1160, 264, 16), torch.bfloat16)
    for tile in tiles(cards.of(torch.device(DEVICE)), 2, tma=True):
        out = matmul(x, w.T, poisoned(1160, 264, dtype=x.dtype), tile=tile, sms=sms)
        assert_close(out, x.double() @ w.double().T)


@pytest.mark.softcard
def test_the_tiles_of_other_cards(other_card):
    x, w = operands((264, 264, 72), torch.float16)
    want = x.double() @ w.double().T
    for tile in tiles(other_card, 2, other_card.tma):
        assert_close(matmul(x, w.T, poisoned(264, 264, dtype=x.dtype), tile=tile), want)
        total = torch.ones(264, 264, device=DEVICE)
        assert_close(matmul(x, w.T, total, Accumulate(total), tile), want + 1)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 8), (8, 1, 8), (8, 8, 1)], ids=str)
def test_single_rows_and_columns(shape):
    x, w = operands(shape, torch.float16)
    for a in x, x.T.contiguous().T:
        for b in w.T, w.T.contiguous():
            assert_close(
                matmul(a, b, poisoned(*shape[:2], dtype=x.dtype)), x.double() @ w.double().T
            )


@pytest.mark.main
@pytest.mark.parametrize("width", [4, 131, SPLIT_WIDTH + 3])
def test_a_result_that_ends_inside_a_tma_unit_leaves_its_neighbours_alone(width):
    x, w = operands((40, width, 32), torch.bfloat16)
    want = x.double() @ w.double().T
    rows = aligned_rows(x, width + 8).fill_(7)
    assert_close(matmul(x, w.T, rows[:, :width]), want)
    assert (rows[:, width:] == 7).all()


def test_an_odd_width_with_aligned_rows():
    x, w = operands((40, 131, 32), torch.bfloat16)
    logits = matmul(x, w.T, aligned_rows(x, 131))
    assert_close(logits, x.double() @ w.double().T)
    assert_close(
        matmul(logits, w, torch.empty_like(x)), logits.double() @ w.double(), ROUNDING[x.dtype]
    )


@dtypes
@pytest.mark.parametrize("n", [72, 29])
def test_rows_past_a_limit_are_neither_read_nor_written(dtype, n):
    rows = 2 * ROW_STEP + 40
    x, w = operands((rows, n, 40), dtype)
    for way in matmul, matmul_reference:
        for count in 0, ROW_STEP, rows:
            limit = torch.tensor(count, dtype=torch.int32, device=DEVICE)
            spoiled = x.clone()
            spoiled[count:] = torch.nan
            y = torch.full((rows, n), 7.0, dtype=dtype, device=DEVICE)
            way(spoiled, w.T, y, Bias(limit=MatmulLimit(limit)))
            want = x.double() @ w.double().T
            want[count:] = 7
            assert_close(y, want)

            total = torch.ones(n, 40, device=DEVICE)
            way(y.T, spoiled, total, Accumulate(total, MatmulLimit(limit, summed=True)))
            assert_close(total, 1 + y[:count].double().T @ x[:count].double())
