"""The kernels of generation and of distillation, and their references, against fp64."""

import pytest
import torch

from domino_triton.kernels import cards
from domino_triton.kernels.cross_entropy import LogitScale
from domino_triton.kernels.delta_heads import DeltaWeights
from domino_triton.kernels.heads import HeadLayout
from domino_triton.kernels.kl_divergence import divergences, merge_kl_stats
from domino_triton.kernels.sampling import Noise
from domino_triton.kernels.suite import REFERENCE_KERNELS
from tests.compare import assert_close, device, normal, poisoned
from tests.kernels.test_deltanet import EPS, SMALL, inputs, suites
from tests.recurrence import parts_of, recurrence

# A row of each cache's range: long, only the new token, and finished.
VISIBLE = [[3, 150, 0, 70], [9, 9, 80, 81], [0, 0, 0, 0]]


def attention_in_fp64(packed, caches, heads, sinks):
    out = torch.zeros(len(packed), heads.queries, heads.output_size, dtype=torch.float64)
    for row, (a, b, c, d) in enumerate(VISIBLE[:2]):
        kv = torch.cat([caches[0][a:b], caches[1][c:d]]).cpu().double()
        keys, values = heads.split_kv(kv)
        tail = kv[:, kv.shape[1] - heads.tail_size :]
        for head, query in enumerate(heads.queries_of(packed)[row].cpu().double()):
            own = (heads.first + head) // heads.group - heads.first // heads.group
            scores = torch.cat([keys[:, own], tail], 1) @ query * heads.scale
            weights = (heads.cap * (scores / heads.cap).tanh() if heads.cap else scores).exp()
            total = weights.sum() + (0 if sinks is None else sinks[head].cpu().double().exp())
            out[row, head] = weights @ values[:, own] / total
    return out.flatten(1)


@suites
@pytest.mark.parametrize(
    ("heads", "dtype", "sms"),
    [
        # It cuts two groups, and one has more heads than a tile.
        (HeadLayout(21, 24, 20, 0.3, first=2, cap=2.0), torch.bfloat16, 1),
        (HeadLayout(2, 20, 1, 0.3, value_size=12, tail_size=4), torch.float32, 8),
    ],
)
def test_attention_reads_only_its_two_ranges(suite, heads, dtype, sms, monkeypatch):
    card = cards.of(torch.device(device()))._replace(sms=sms)
    monkeypatch.setattr(cards, "of", lambda device: card)
    packed = normal(3, heads.width, dtype=dtype)
    caches = [poisoned(160, heads.kv_width, dtype=dtype) for _ in range(2)]
    for cache, rows in zip(caches, [range(3, 150), [*range(70), 80]], strict=True):
        cache[list(rows)] = normal(len(rows), heads.kv_width, dtype=dtype)
    sinks = normal(heads.queries, dtype=dtype) + 2
    visible = torch.tensor(VISIBLE, dtype=torch.int32, device=device())
    got = suite.decode_attention(packed, caches, visible, heads, sinks)
    assert_close(got, attention_in_fp64(packed, caches, heads, sinks))


@suites
def test_deltanet_a_token_at_a_time_is_the_recurrence(suite):
    projected, weights, _ = inputs(SMALL, 7, "medium", torch.float32)
    parts = parts_of(projected.double(), *SMALL[:4], SMALL.grouped)
    want = recurrence(*parts, *[each.double() for each in weights], EPS)

    weights = DeltaWeights(*[each.to(device()) for each in weights])
    rows = torch.nn.functional.pad(projected, (0, 0, 3, 0)).to(device())
    states = torch.zeros(2, SMALL.value_heads, SMALL.value_size, SMALL.key_size, device=device())
    states[0] = 5
    live = torch.tensor([False, True], device=device())
    got = [
        suite.decode_deltanet(rows[n : n + 4].repeat(2, 1, 1), weights, states, live, SMALL, EPS)[1]
        for n in range(7)
    ]
    assert_close(torch.stack(got), want, 5e-5)
    assert (states[0] == 5).all()


def noise(rows, step=3):
    seed, step = torch.tensor([2**61 + 12345, step], device=device())
    return Noise(seed, step, torch.arange(rows, device=device()))


@suites
def test_a_draw_is_the_references_however_the_vocabulary_is_split(suite):
    scores = normal(8, 4200, scale=3)
    floors = scores.sort().values[range(8), [0, 0, 0, 100, 4000, 4190, 4198, 4199]]
    want, tokens = REFERENCE_KERNELS.draw_tokens(scores, floors, noise(8), 0)
    parts = [
        suite.draw_tokens(part.contiguous(), floors, noise(8), first)
        for part, first in zip(scores.split([4150, 50], 1), [0, 4150], strict=True)
    ]
    (left, of_left), (right, of_right) = parts
    assert torch.equal(of_left.where(left > right, of_right + 4150), tokens)
    assert_close(left.maximum(right), want)
    assert (scores[range(8), tokens] >= floors).all()


def test_draws_follow_the_softmax_and_are_independent_of_the_step_before():
    rows = 200_000
    scores = torch.tensor([0.0, 1.0, -1.0, 2.0, -6.0], device=device())
    floors = scores.new_full((rows,), -torch.inf)
    first, second = (
        REFERENCE_KERNELS.draw_tokens(scores.repeat(rows, 1), floors, noise(rows, step), 7)[1]
        for step in (0, 1)
    )
    expected = torch.outer(scores.softmax(0), scores.softmax(0)).flatten() * rows
    counts = (5 * first + second).bincount(minlength=25)
    assert ((counts - expected).square() / expected).sum() < 60  # chi-squared, 24 degrees


@suites
def test_the_divergences_and_their_gradient_over_blocks(suite):
    logits, teachers = normal(2, 3, 4200, scale=4)
    weights = normal(2, 3)
    scales = LogitScale(3.0, 0.2), LogitScale(0.7)
    leaf = logits.double().requires_grad_()
    own = (3 * (0.2 * leaf).tanh()).log_softmax(1)
    theirs = (0.7 * teachers.double()).log_softmax(1)
    want = torch.stack(
        [(theirs.exp() * (theirs - own)).sum(1), (own.exp() * (own - theirs)).sum(1)]
    )
    (want * weights).sum().backward()

    blocks = list(zip(logits.split([4144, 56], 1), teachers.split([4144, 56], 1), strict=True))
    stats = merge_kl_stats(torch.stack([suite.kl_fwd(*block, *scales) for block in blocks]))
    assert_close(torch.stack(divergences(stats)), want)
    for block in blocks:
        suite.kl_bwd(*block, *scales, stats, weights)
    assert_close(teachers, leaf.grad)
