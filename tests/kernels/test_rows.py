"""The kernels that work row by row, and their references, against autograd in fp64."""

import pytest
import torch
import torch.nn.functional as F

from domino_triton.kernels.add_norm import Branch, Norm
from domino_triton.kernels.cross_entropy import merge_softmax_stats
from domino_triton.kernels.heads import HeadLayout
from domino_triton.kernels.operands import aligned_rows
from domino_triton.kernels.randomness import Dropout, dropout_factors, random_bits
from domino_triton.kernels.rotary import CosSin, HeadNorm, cos_sin
from domino_triton.kernels.suite import REFERENCE_KERNELS, triton_suite
from tests.compare import DTYPES, ROUNDING, assert_close, device, normal, poisoned, scattered_key
from tests.kernels.cases import dtypes, main

DEVICE = device()

# The references also serve a machine with no card.
SUITES = [
    pytest.param(triton_suite(), id="triton", marks=pytest.mark.gpu),
    pytest.param(REFERENCE_KERNELS, id="reference"),
]
suites = pytest.mark.parametrize("suite", SUITES)


def leaves(*tensors):
    return [t.double().requires_grad_() for t in tensors]


def count(n):
    return torch.arange(n, device=DEVICE)


@suites
@dtypes
@pytest.mark.parametrize(
    ("centred", "p", "width"), [(True, 0.3, 40), (False, 0, 100), (None, 0.3, 100)]
)
def test_boundary(suite, dtype, centred, p, width):
    rows = 19
    hidden = 100
    partial, residual, d_out, d_joined = (normal(rows, hidden, dtype=dtype) for _ in range(4))
    bias, weight, shift = (normal(hidden, dtype=dtype) for _ in range(3))
    dropout = Dropout(p, scattered_key(99, 4100 + rows), 2, 4100) if p else None
    norm = None if centred is None else Norm(weight, shift if centred else None, 1e-5, centred)
    out, joined, d_partial = (poisoned(rows, hidden, dtype=dtype) for _ in range(3))
    suite.add_norm_fwd(
        [t.contiguous() for t in partial.split(width, 1)],
        out,
        bias,
        dropout,
        residual,
        joined,
        norm,
    )
    got = suite.add_norm_bwd(
        [t.contiguous() for t in d_out.split(width, 1)], d_partial, joined, dropout, d_joined, norm
    )

    x, r, w, b = leaves(partial, residual, weight, shift)
    total = r + (x + bias) * (
        dropout_factors(dropout, count(rows)[:, None], count(hidden)) if p else 1
    )
    if norm is None:
        want = total
    elif centred:
        want = F.layer_norm(total, [hidden], w, b)
    else:
        want = F.rms_norm(total, [hidden], w, 1e-5)
    torch.autograd.backward([want, total], [d_out.double(), d_joined.double()])
    for pair in (out, want), (joined, total), (d_partial, x.grad), (got.residual, r.grad):
        assert_close(*pair)
    for sums, leaf in zip(got.sums if norm else [], (w, b), strict=False):
        assert_close(sums.sum(0), leaf.grad, ROUNDING[dtype])


@suites
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("normed", "offset", "p"), [(True, 1.0, 0), (True, 0.0, 0.3), (False, 1.0, 0)]
)
def test_a_boundary_with_a_norm_and_a_scale_on_its_branch(suite, dtype, normed, offset, p):
    rows = 19
    hidden = 100
    partial, residual, d_out = (normal(rows, hidden, dtype=dtype) for _ in range(3))
    bias, weight, post = (normal(hidden, dtype=dtype) for _ in range(3))
    dropout = Dropout(p, scattered_key(99, 4100 + rows), 2, 4100) if p else None
    blocks = [t.contiguous() for t in partial.split(40, 1)]
    norm = Norm(weight, None, 1e-5, False, offset)
    branch = (
        Branch(Norm(post, None, 0.1, False, offset), 0.3, blocks, bias)
        if normed
        else Branch(scale=0.3)
    )
    out, joined, d_partial = (poisoned(rows, hidden, dtype=dtype) for _ in range(3))
    suite.add_norm_fwd(blocks, out, bias, dropout, residual, joined, norm, branch)
    got = suite.add_norm_bwd([d_out], d_partial, joined, dropout, None, norm, branch)

    x, r, w, gain = leaves(partial, residual, weight, post)
    y = 0.3 * (F.rms_norm(x + bias, [hidden], offset + gain, 0.1) if normed else x + bias)
    total = r + y * (dropout_factors(dropout, count(rows)[:, None], count(hidden)) if p else 1)
    want = F.rms_norm(total, [hidden], offset + w, 1e-5)
    want.backward(d_out.double())
    pairs = [(out, want), (d_partial, x.grad), (got.residual, r.grad), (got.sums[0].sum(0), w.grad)]
    for pair in pairs + ([(got.branch_sums.sum(0), gain.grad)] if normed else []):
        assert_close(*pair, ROUNDING[dtype])


@suites
@pytest.mark.parametrize(("dtype", "normed"), [(torch.float32, False), (torch.bfloat16, True)])
def test_a_boundary_that_scales_the_stream(suite, dtype, normed):
    partial, residual, d_out, d_joined = normal(4, 16, 100, dtype=dtype)
    weight, post = (normal(100, dtype=dtype) for _ in range(2))
    norm = Norm(weight, None, 1e-5, False)
    branch = Branch(stream_scale=torch.full((1,), -0.3, device=DEVICE))
    if normed:
        branch = branch._replace(norm=Norm(post, None, 0.1, False), blocks=[partial])
    out, joined, d_partial = poisoned(3, 16, 100, dtype=dtype)
    suite.add_norm_fwd([partial], out, None, None, residual, joined, norm, branch)
    got = suite.add_norm_bwd([d_out], d_partial, joined, None, d_joined, norm, branch)

    x, r, w = leaves(partial, residual, weight)
    total = -0.3 * (r + (F.rms_norm(x, [100], post.double(), 0.1) if normed else x))
    want = F.rms_norm(total, [100], w, 1e-5)
    torch.autograd.backward([want, total], [d_out.double(), d_joined.double()])
    for pair in (out, want), (joined, total), (d_partial, x.grad), (got.residual, r.grad):
        assert_close(*pair)
    assert_close(got.sums[0].sum(0), w.grad, ROUNDING[dtype])


@suites
def test_a_boundary_whose_norm_has_no_gain(suite):
    partial, residual, d_out, d_joined = normal(4, 16, 100)
    norm = Norm(None, None, 0.1, False)
    out, joined, d_partial = poisoned(3, 16, 100)
    suite.add_norm_fwd([partial], out, None, None, residual, joined, norm)
    got = suite.add_norm_bwd([d_out], d_partial, joined, None, d_joined, norm)

    (total,) = leaves(partial + residual)
    want = F.rms_norm(total, [100], eps=0.1)
    torch.autograd.backward([want, total], [d_out.double(), d_joined.double()])
    for pair in (out, want), (d_partial, total.grad), (got.residual, total.grad):
        assert_close(*pair)
    assert got.sums is None


@suites
@dtypes
def test_a_layer_norms_gradient_far_from_zero(suite, dtype):
    joined, d_out = normal(2, 5, 700, dtype=dtype)
    weight = normal(700, dtype=dtype)
    joined += 60
    got = torch.empty_like(d_out)
    suite.add_norm_bwd([d_out], got, joined, norm=Norm(weight, None, 1e-5, True))
    (x,) = leaves(joined)
    F.layer_norm(x, [700], weight.double()).backward(d_out.double())
    assert_close(got, x.grad)


def rotated_by_hand(x, frequencies, interleaved):
    """As complex numbers."""
    first = count(len(frequencies)) * (1 + interleaved)
    width = len(frequencies)
    second = first + (1 if interleaved else width)
    z = torch.complex(x[..., first], x[..., second]) * torch.exp(
        1j * count(len(x))[:, None, None] * frequencies
    )
    return x.index_copy(2, first, z.real).index_copy(2, second, z.imag)


@suites
@pytest.mark.parametrize(
    ("size", "pairs", "interleaved", "offset", "dtype"),
    [
        *((16, 8, False, None, dtype) for dtype in DTYPES),
        *((80, 40, False, 0.0, dtype) for dtype in DTYPES),
        main(24, 9, False, 1.0, torch.float32),
        (24, 5, True, 1.0, torch.float32),
        main(16, 8, True, None, torch.bfloat16),
        (24, 0, False, 0.0, torch.float32),
    ],
    ids=str,
)
def test_rotary(suite, size, pairs, interleaved, offset, dtype):
    normed = offset is not None
    heads = HeadLayout(3, size, 2, 1.0)
    rows = 21
    source, gradient = (normal(rows, heads.width, dtype=dtype) for _ in range(2))
    weights = normal(size, dtype=dtype), normal(size, dtype=dtype)
    frequencies = 100.0 ** -(count(pairs) / pairs)
    norm = (
        HeadNorm(*weights, 1e-6, poisoned(rows, 5 * size, dtype=dtype), offset) if normed else None
    )
    table = CosSin(cos_sin(count(rows), frequencies), interleaved) if pairs else None
    packed = source.clone()
    d_packed = gradient.clone()
    suite.apply_rotary(packed, table, heads, norm)
    sums = suite.apply_rotary(d_packed, table, heads, norm, backward=True)

    x, *gains = leaves(source, *weights)
    *rotated, v = heads.split(x)
    if normed:
        rotated = [
            F.rms_norm(t, [size], offset + gain, 1e-6)
            for t, gain in zip(rotated, gains, strict=True)
        ]
    want = torch.cat(
        [rotated_by_hand(torch.cat(rotated, 1), frequencies, interleaved), v], 1
    ).flatten(1)
    want.backward(gradient.double())
    assert_close(packed, want)
    assert_close(d_packed, x.grad)
    for got, gain in zip(sums or [], gains if normed else [], strict=True):
        assert_close(got.sum(0), gain.grad, ROUNDING[dtype])


@suites
def test_a_norm_over_all_heads_on_two_ranks_that_share_a_kv_head(suite):
    whole = HeadLayout(6, 12, 2, 1.0)
    size = 12
    rows = 21
    frequencies = 100.0 ** -(count(6) / 6)
    source = normal(rows, whole.width)
    x, *gains = leaves(source, normal(6 * size), normal(3 * size))
    q, k, v = whole.split(x)
    normed = [
        F.rms_norm(t.flatten(1), gain.shape, gain, 1e-6)
        for t, gain in zip((q, k), gains, strict=True)
    ]
    want = torch.cat([rotated_by_hand(whole.view(torch.cat(normed, 1)), frequencies, False), v], 1)

    table = CosSin(cos_sin(count(rows), frequencies))
    ranks = []
    for first, own in (0, [0, 1, 2, 6, 7, 9, 10]), (3, [3, 4, 5, 7, 8, 10, 11]):
        weights = (
            whole.view(torch.cat(gains).detach().float()[None])[0, own[:5]]
            .flatten()
            .split(3 * size)
        )
        norm = HeadNorm(*weights, 1e-6, poisoned(rows, 5 * size), widths=(6 * size, 3 * size))
        ranks.append(
            (
                whole._replace(queries=3, first=first),
                own,
                norm,
                whole.view(source)[:, own].flatten(1),
            )
        )
    squares = sum(
        suite.qk_norm_sums(packed, table, heads, norm) for heads, _, norm, packed in ranks
    )
    for heads, own, norm, packed in ranks:
        suite.apply_rotary(packed, table, heads, norm._replace(squares=squares))
        assert_close(packed, want[:, own].flatten(1))
        packed.normal_()  # Now it is the gradient.
        want[:, own].backward(whole.view(packed).double(), retain_graph=True)
    dots = sum(
        suite.qk_norm_sums(d, table, heads, norm._replace(squares=squares), True)
        for heads, _, norm, d in ranks
    )
    d_source = whole.view(torch.zeros_like(source))
    d_gains = torch.zeros(9, size, device=DEVICE)
    for heads, own, norm, d_packed in ranks:
        sums = suite.apply_rotary(
            d_packed, table, heads, norm._replace(squares=squares, dots=dots), True
        )
        d_source[:, own] += whole.view(d_packed)
        d_gains[own[:5]] += torch.cat(sums, 1).sum(0).view(5, size)
    assert_close(d_source.flatten(1), x.grad)
    assert_close(d_gains.flatten(), torch.cat([gain.grad for gain in gains]))


@suites
@dtypes
def test_cross_entropy_over_two_shards(suite, dtype):
    logits = normal(5, 4200, dtype=dtype, scale=4)
    weights = normal(5)
    targets = torch.tensor([0, 4199, 4100, 4101, 17], device=DEVICE)
    shards = [
        (aligned_rows(t, t.shape[1]).copy_(t), targets - at)
        for t, at in zip(logits.split(4101, 1), (0, 4101), strict=True)
    ]
    levels, picked, _ = torch.stack([suite.cross_entropy_fwd(*shard) for shard in shards], 1)
    lse = levels.logsumexp(0)
    for shard in shards:
        suite.cross_entropy_bwd(*shard, lse, weights)

    (leaf,) = leaves(logits)
    losses = F.cross_entropy(leaf, targets, reduction="none")
    losses.backward(weights.double())
    assert_close(lse - picked.sum(0), losses)
    assert_close(torch.cat([shard for shard, _ in shards], 1), leaf.grad)


@suites
@pytest.mark.parametrize(
    ("dtype", "cap"), [*((dtype, None) for dtype in DTYPES), (torch.float32, 20.0)], ids=str
)
def test_entropy_and_details_at_a_temperature(suite, dtype, cap):
    logits = normal(5, 4200, dtype=dtype, scale=4)
    weights = normal(5)
    d_entropy = normal(5)
    scale = (cap or 1) / 0.7
    tanh_scale = 1 / cap if cap else None
    targets = torch.tensor([0, 4199, 4100, 4101, 17], device=DEVICE)
    # Of equals the first wins.
    logits[[0, 0, 1, 3, 3], [0, 4150, 4199, 4101, 5]] = 30
    parts = zip(logits.split(4101, 1), (0, 4101), strict=True)
    shards = [(aligned_rows(t, t.shape[1]).copy_(t), targets - at) for t, at in parts]
    stats = torch.stack(
        [suite.cross_entropy_fwd(*shard, scale, True, tanh_scale) for shard in shards]
    )
    lse, picked, mean, top, hit, total, squares = merge_softmax_stats(stats)
    for shard in shards:
        suite.cross_entropy_bwd(*shard, lse, weights, scale, (lse - mean, d_entropy), tanh_scale)

    (leaf,) = leaves(logits)
    z = (torch.tanh(leaf / cap) if cap else leaf) * scale
    losses = F.cross_entropy(z, targets, reduction="none")
    entropy = torch.distributions.Categorical(logits=z).entropy()
    (losses * weights + entropy * d_entropy).sum().backward()
    pairs = (lse - picked, losses), (lse - mean, entropy), (top, z.amax(1)), (total, z.sum(1))
    for got, want in *pairs, (squares, (2 * z).logsumexp(1)):
        assert_close(got, want)
    assert hit.tolist() == [1, 1, 0, 0, 0]
    assert_close(torch.cat([shard for shard, _ in shards], 1), leaf.grad)


@suites
@dtypes
def test_dropping_some_columns_of_rows(suite, dtype):
    x = normal(11, 300, dtype=dtype)
    before = normal(11, 300, dtype=dtype)
    dropout = Dropout(0.3, scattered_key(5, 18), 2**20, 7)
    want = x.double() * dropout_factors(dropout, count(11)[:, None], count(320))[:, 20:]
    assert_close(suite.apply_dropout(x, poisoned(11, 300, dtype=dtype), dropout, 20), want)
    assert_close(suite.apply_dropout(x, before.clone(), dropout, 20, add=True), before + want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "width", "stride"),
    [
        main(3, 1000, 2**30),
        pytest.param(16384, 151936, 151936, marks=pytest.mark.real_gpu("5 GB of logits")),
    ],
)
def test_logits_past_two_to_the_31(rows, width, stride):
    suite = triton_suite()
    x = normal(rows, 64, dtype=torch.bfloat16)
    w = normal(width, 64, dtype=torch.bfloat16, scale=0.2)
    logits = suite.matmul(x, w.T, x.new_empty_strided((rows, width), (stride, 1)))
    targets = count(rows) * 9
    assert_close(logits[-1], w.double() @ x[-1].double())
    (leaf,) = leaves(logits[-1])
    loss = F.cross_entropy(leaf, targets[-1])
    loss.backward()
    lse, picked, _ = suite.cross_entropy_fwd(logits, targets)
    suite.cross_entropy_bwd(logits, targets, lse, torch.ones_like(lse))
    assert_close((lse - picked)[-1], loss)
    assert_close(logits[-1], leaf.grad)


@suites
@dtypes
def test_row_sums(suite, dtype):
    rows = normal(300, 37, dtype=dtype)
    total = normal(37)
    table = normal(6, 37)
    out = poisoned(37)
    ids = torch.randint(-2, 9, (300,), device=DEVICE)
    suite.sum_rows(rows, total, out)
    assert_close(out, total + rows.double().sum(0))
    want = table + (count(6)[:, None] == ids).double() @ rows.double()
    suite.scatter_rows(rows, ids, table)
    assert_close(table, want)


def test_random_bits_are_uniform_and_unrelated():
    def draw(seed=1, salt=0, first=0, head=0):
        return (
            random_bits(
                torch.tensor(seed),
                salt,
                first + torch.arange(400)[:, None],
                torch.arange(400),
                head,
            )
            / 2**24
        )

    base = draw()
    assert torch.histc(base, 10, 0, 1).sub(16000).abs().max() < 500
    for other in (
        draw(seed=2),
        draw(seed=1 + 2**32),
        draw(salt=1),
        draw(first=1),
        draw(head=1),
        base.roll(1, 1),
    ):
        assert torch.corrcoef(torch.stack([base.flatten(), other.flatten()]))[0, 1].abs() < 0.01
