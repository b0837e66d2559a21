"""The rotary kernel's steps on the values, and on keys with a tail, against autograd in fp64."""

import pytest
import torch
import torch.nn.functional as F

from domino_triton.kernels.heads import HeadLayout
from domino_triton.kernels.rotary import CosSin, HeadNorm, ValueStep, cos_sin
from tests.compare import assert_close, normal, poisoned
from tests.kernels.test_rows import count, leaves, rotated_by_hand, suites

ROWS = 21
SIZE = 12


@suites
@pytest.mark.parametrize(
    ("from_keys", "eps", "qk_norm"), [(True, 0.1, True), (False, 0.1, True), (True, None, False)]
)
def test_values_from_the_keys_and_their_norm(suite, from_keys, eps, qk_norm):
    heads = HeadLayout(3, SIZE, 2, 1.0)
    source, gradient = normal(2, ROWS, heads.width)
    weight = normal(SIZE)
    frequencies = 100.0 ** -(count(6) / 6)
    angles = CosSin(cos_sin(count(ROWS), frequencies))
    norm = HeadNorm(weight, weight, 1e-6, poisoned(ROWS, 5 * SIZE)) if qk_norm else None
    step = ValueStep(from_keys, eps, poisoned(ROWS, 2) if eps else None)
    packed = source.clone()
    if from_keys:
        packed[:, 5 * SIZE :] = torch.nan
    d_packed = gradient.clone()
    suite.apply_rotary(packed, angles, heads, norm, False, step)
    suite.apply_rotary(d_packed, angles, heads, norm, True, step._replace(packed=packed))

    (x,) = leaves(source)
    qk, v = heads.view(x).split([5, 2], 1)
    v = qk[:, 3:] if from_keys else v
    v = F.rms_norm(v, [SIZE], None, eps) if eps else v
    qk = F.rms_norm(qk, [SIZE], weight.double(), 1e-6) if qk_norm else qk
    want = torch.cat([rotated_by_hand(qk, frequencies, False), v], 1).flatten(1)
    want.backward(gradient.double())
    projected = (5 if from_keys else 7) * SIZE
    assert_close(packed, want)
    assert_close(d_packed[:, :projected], x.grad[:, :projected])


@suites
@pytest.mark.parametrize("interleaved", [False, True])
def test_only_the_tails_rotate(suite, interleaved):
    heads = HeadLayout(2, 11, 1, 1.0, value_size=3, tail_size=6)
    tails = torch.tensor([range(5, 11), range(16, 22), range(38, 44)], device=count(1).device)
    source, gradient = normal(2, ROWS, 44)
    frequencies = 100.0 ** -(count(3) / 3)
    angles = CosSin(cos_sin(count(ROWS), frequencies), interleaved)
    packed = source.clone()
    d_packed = gradient.clone()
    suite.apply_rotary(packed, angles, heads)
    suite.apply_rotary(d_packed, angles, heads, backward=True)

    (x,) = leaves(source)
    rotated = rotated_by_hand(x[:, tails], frequencies, interleaved)
    want = x.index_copy(1, tails.flatten(), rotated.flatten(1))
    want.backward(gradient.double())
    assert_close(packed, want)
    assert_close(d_packed, x.grad)
