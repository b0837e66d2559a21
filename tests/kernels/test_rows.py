"""The kernels that work row by row, and their twins, against autograd in fp64."""

import pytest
import torch
import torch.nn.functional as F

from domino_triton.kernels.boundary import Norm
from domino_triton.kernels.cross_entropy import merge
from domino_triton.kernels.heads import Heads
from domino_triton.kernels.operands import aligned_rows
from domino_triton.kernels.randomness import Dropout, dropout_factors, random_bits
from domino_triton.kernels.rotary import HeadNorm, turns
from domino_triton.kernels.suite import TWINS, triton_suite
from tests.compare import DTYPES, ROUNDING, assert_close, device, normal, poisoned

pytestmark = pytest.mark.kernel
DEVICE = device()

suites = pytest.mark.parametrize("suite", [triton_suite(), TWINS], ids=["triton", "twin"])
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def leaves(*tensors):
    return [t.double().requires_grad_() for t in tensors]


def count(n):
    return torch.arange(n, device=DEVICE)


@suites
@dtypes
@pytest.mark.parametrize(("centred", "p", "width"), [(True, 0.3, 40), (False, 0, 100), (None, 0.3, 100)])
def test_boundary(suite, dtype, centred, p, width):
    rows, hidden = 19, 100
    partial, residual, d_out, later = (normal(rows, hidden, dtype=dtype) for _ in range(4))
    bias, weight, shift = (normal(hidden, dtype=dtype) for _ in range(3))
    dropout = Dropout(p, torch.tensor([99, 5], device=DEVICE), 2, 4100) if p else None
    norm = None if centred is None else Norm(weight, shift if centred else None, 1e-5, centred)
    out, joined, d_partial = (poisoned(rows, hidden, dtype=dtype) for _ in range(3))
    suite.join([t.contiguous() for t in partial.split(width, 1)], out, bias, dropout, residual, joined, norm)
    got = suite.join_backward([t.contiguous() for t in d_out.split(width, 1)], d_partial, joined, dropout, later, norm)

    x, r, w, b = leaves(partial, residual, weight, shift)
    total = r + (x + bias) * (dropout_factors(dropout, count(rows)[:, None], count(hidden)) if p else 1)
    want = (
        total
        if norm is None
        else F.layer_norm(total, [hidden], w, b)
        if centred
        else F.rms_norm(total, [hidden], w, 1e-5)
    )
    torch.autograd.backward([want, total], [d_out.double(), later.double()])
    for pair in (out, want), (joined, total), (d_partial, x.grad), (got.residual, r.grad):
        assert_close(*pair)
    for sums, leaf in zip(got.sums if norm else [], (w, b), strict=False):
        assert_close(sums.sum(0), leaf.grad, ROUNDING[dtype])


@suites
@dtypes
@pytest.mark.parametrize(("size", "normed"), [(16, False), (80, True)])
def test_rotary(suite, dtype, size, normed):
    heads, rows = Heads(3, size, 2, 1.0), 21
    source, gradient = (normal(rows, heads.width, dtype=dtype) for _ in range(2))
    weights = normal(size, dtype=dtype), normal(size, dtype=dtype)
    frequencies = 100.0 ** -(count(size // 2) / (size // 2))
    norm = HeadNorm(*weights, 1e-6, poisoned(rows, 5 * size, dtype=dtype)) if normed else None
    packed, d_packed, table = source.clone(), gradient.clone(), turns(count(rows), frequencies)
    suite.rotate(packed, table, heads, norm)
    sums = suite.rotate(d_packed, table, heads, norm, backward=True)

    x, *gains = leaves(source, *weights)
    *turned, v = heads.split(x)
    if normed:
        turned = [F.rms_norm(t, [size], gain, 1e-6) for t, gain in zip(turned, gains, strict=True)]
    z = torch.complex(*torch.cat(turned, 1).chunk(2, -1)) * torch.exp(1j * count(rows)[:, None, None] * frequencies)
    want = torch.cat([torch.cat([z.real, z.imag], -1), v], 1).flatten(1)
    want.backward(gradient.double())
    assert_close(packed, want)
    assert_close(d_packed, x.grad)
    for got, gain in zip(sums or [], gains if normed else [], strict=True):
        assert_close(got.sum(0), gain.grad, ROUNDING[dtype])


@suites
@dtypes
def test_cross_entropy_over_two_shards(suite, dtype):
    logits, weights = normal(5, 4200, dtype=dtype, scale=4), normal(5)
    targets = torch.tensor([0, 4199, 4100, 4101, 17], device=DEVICE)
    shards = [
        (aligned_rows(t, t.shape[1]).copy_(t), targets - at)
        for t, at in zip(logits.split(4101, 1), (0, 4101), strict=True)
    ]
    levels, picked, _ = torch.stack([suite.summarise(*shard) for shard in shards], 1)
    lse = levels.logsumexp(0)
    for shard in shards:
        suite.differentiate(*shard, lse, weights)

    (leaf,) = leaves(logits)
    losses = F.cross_entropy(leaf, targets, reduction="none")
    losses.backward(weights.double())
    assert_close(lse - picked.sum(0), losses)
    assert_close(torch.cat([shard for shard, _ in shards], 1), leaf.grad)


@suites
@dtypes
def test_entropy_and_details_at_a_temperature(suite, dtype):
    logits, weights, spread, scale = normal(5, 4200, dtype=dtype, scale=4), normal(5), normal(5), 1 / 0.7
    targets = torch.tensor([0, 4199, 4100, 4101, 17], device=DEVICE)
    logits[0, 0] = logits[0, 4150] = logits[1, 4199] = logits[3, 4101] = logits[3, 5] = 30  # Of equals the first wins.
    parts = zip(logits.split(4101, 1), (0, 4101), strict=True)
    shards = [(aligned_rows(t, t.shape[1]).copy_(t), targets - at) for t, at in parts]
    summaries = torch.stack([suite.summarise(*shard, scale, True) for shard in shards])
    lse, picked, mean, top, hit, total, squares = merge(summaries)
    for shard in shards:
        suite.differentiate(*shard, lse, weights, scale, (lse - mean, spread))

    z = (leaf := leaves(logits)[0]) * scale
    losses, entropy = F.cross_entropy(z, targets, reduction="none"), torch.distributions.Categorical(logits=z).entropy()
    (losses * weights + entropy * spread).sum().backward()
    pairs = (lse - picked, losses), (lse - mean, entropy), (top, z.amax(1)), (total, z.sum(1))
    for got, want in *pairs, (squares, (2 * z).logsumexp(1)):
        assert_close(got, want)
    assert hit.tolist() == [1, 1, 0, 0, 0]
    assert_close(torch.cat([shard for shard, _ in shards], 1), leaf.grad)


@suites
@dtypes
def test_dropping_some_columns_of_rows(suite, dtype):
    x, before = normal(11, 300, dtype=dtype), normal(11, 300, dtype=dtype)
    dropout = Dropout(0.3, torch.tensor([5, 40], device=DEVICE), 2**20, 7)
    want = x.double() * dropout_factors(dropout, count(11)[:, None], count(320))[:, 20:]
    assert_close(suite.drop_rows(x, poisoned(11, 300, dtype=dtype), dropout, 20), want)
    assert_close(suite.drop_rows(x, before.clone(), dropout, 20, add=True), before + want)


@pytest.mark.gpu
def test_logits_past_two_to_the_31():
    suite, rows, width = triton_suite(), 16384, 151936
    x, w = normal(rows, 64, dtype=torch.bfloat16), normal(width, 64, dtype=torch.bfloat16, scale=0.2)
    logits, targets = suite.matmul(x, w.T, x.new_empty(rows, width)), count(rows) * 9
    assert_close(logits[-1], w.double() @ x[-1].double())
    (leaf,) = leaves(logits[-1])
    loss = F.cross_entropy(leaf, targets[-1])
    loss.backward()
    lse, picked, _ = suite.summarise(logits, targets)
    suite.differentiate(logits, targets, lse, torch.ones_like(lse))
    assert_close((lse - picked)[-1], loss)
    assert_close(logits[-1], leaf.grad)


@suites
@dtypes
def test_row_sums(suite, dtype):
    rows, total, table = normal(300, 37, dtype=dtype), normal(37), normal(6, 37)
    out, ids = poisoned(37), torch.randint(-2, 9, (300,), device=DEVICE)
    suite.sum_rows(rows, total, out)
    assert_close(out, total + rows.double().sum(0))
    want = table + (count(6)[:, None] == ids).double() @ rows.double()
    suite.scatter_rows(rows, ids, table)
    assert_close(table, want)


def test_random_bits_are_uniform_and_unrelated():
    def draw(seed=1, salt=0, first=0, head=0):
        return (
            random_bits(torch.tensor(seed), salt, first + torch.arange(400)[:, None], torch.arange(400), head) / 2**24
        )

    base = draw()
    assert torch.histc(base, 10, 0, 1).sub(16000).abs().max() < 500
    for other in draw(seed=2), draw(seed=1 + 2**32), draw(salt=1), draw(first=1), draw(head=1), base.roll(1, 1):
        assert torch.corrcoef(torch.stack([base.flatten(), other.flatten()]))[0, 1].abs() < 0.01
