"""The Q/K norm and the rotary embedding as a matmul's epilogue, against plain torch in fp64."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from domino_triton.kernels import cards, fp8_matmul, matmul
from domino_triton.kernels.epilogues import LowRank, Rotate
from domino_triton.kernels.fp8_reference import fp8_matmul_reference, fp8_quantize_reference
from domino_triton.kernels.heads import HeadLayout
from domino_triton.kernels.launch import listing_launches
from domino_triton.kernels.matmul_reference import matmul_cublas, matmul_reference
from domino_triton.kernels.rotary import CosSin, HeadNorm, cos_sin
from domino_triton.tuning import tiles
from tests.compare import assert_close, device, normal, poisoned
from tests.kernels.cases import main
from tests.kernels.test_rows import count, rotated_by_hand

pytestmark = pytest.mark.gpu
ROWS = 137
EPS = 0.1


class Case(NamedTuple):
    size: int
    pairs: int
    interleaved: bool = False
    offset: float | None = None  # of the norm's gain, or None for no norm
    bias: bool = False
    rank: int = 0
    depth: int = 48  # An odd one does without TMA.
    dtype: torch.dtype = torch.float16


class Projected:
    """A projection to three query heads, two keys and two values, and what it should give.

    So some tile has both queries and keys, or both keys and values, and the last is not full.
    """

    def __init__(self, case, fp8=False):
        self.case = case
        self.heads = HeadLayout(3, case.size, 2, 1.0)
        width = self.heads.width
        draw = partial(normal, dtype=case.dtype)
        x = draw(ROWS, case.depth)
        w = draw(width, case.depth, scale=case.depth**-0.5)
        self.operands = x, w.T
        if fp8:
            self.operands = [fp8_quantize_reference(each, True, False)[0] for each in (x, w)]
            x, w = (each.dequantize() for each in self.operands)
        self.bias = draw(width) if case.bias else None
        self.low_rank = None
        if case.rank:
            self.low_rank = LowRank(draw(ROWS, case.rank), draw(width, case.rank, scale=0.3).T)
        self.weights = draw(2, case.size)
        self.frequencies = 100.0 ** -(count(case.pairs) / case.pairs)

        self.product = x.double() @ w.double().T
        if case.bias:
            self.product += self.bias
        if case.rank:
            self.product += self.low_rank.a.double() @ self.low_rank.b.double()

    def wanted(self):
        case = self.case
        q, k, v = self.heads.view(self.product).split([3, 2, 2], 1)
        if case.offset is not None:
            q = F.rms_norm(q, [case.size], self.weights[0].double() + case.offset, EPS)
            k = F.rms_norm(k, [case.size], self.weights[1].double() + case.offset, EPS)
        qk = rotated_by_hand(torch.cat([q, k], 1), self.frequencies, case.interleaved)
        return torch.cat([qk, v], 1).flatten(1)

    def check(self, multiply):
        """Returns whether the rotary kernel was launched."""
        case = self.case
        angles = CosSin(cos_sin(count(ROWS), self.frequencies.float()), case.interleaved)
        out = poisoned(ROWS + 1, self.heads.width, dtype=case.dtype)
        raw = poisoned(ROWS + 1, 5 * case.size, dtype=case.dtype)
        norm = None
        if case.offset is not None:
            norm = HeadNorm(*self.weights, EPS, raw[:ROWS], case.offset)
        epilogue = Rotate(angles, self.heads, norm, self.bias, self.low_rank)
        with listing_launches() as launched:
            multiply(*self.operands, out[:ROWS], epilogue)
        assert_close(out[:ROWS], self.wanted())
        if norm is not None:
            assert_close(norm.raw, self.product[:, : 5 * case.size])
        assert out[ROWS].isnan().all() and raw[ROWS].isnan().all()
        return "_apply_rotary_kernel" in [kernel.name for kernel in launched]


def card():
    return cards.of(torch.device(device()))


@pytest.mark.parametrize(
    "case",
    [
        main(Case(64, 32, offset=1.0, bias=True, rank=8, dtype=torch.bfloat16)),
        Case(128, 64),
        Case(128, 32, interleaved=True, offset=0.0),
        Case(128, 64, interleaved=True, bias=True, depth=29),
    ],
    ids=str,
)
def test_one_launch_projects_normalises_and_rotates(case):
    projected = Projected(case)
    assert not projected.check(matmul.matmul)
    assert not projected.check(matmul_reference)
    assert projected.check(matmul_cublas)


@pytest.mark.parametrize("case", [Case(256, 64, offset=1.0), Case(80, 40), Case(64, 24)], ids=str)
def test_a_head_that_does_not_suit_the_tile_takes_a_second_launch(case):
    projected = Projected(case)
    by_width = {tile.columns: tile for tile in matmul.tiles(card(), 2, card().tma)[::-1]}
    for columns, tile in by_width.items():
        separate = projected.check(partial(matmul.matmul, tile=tile))
        if card().like == "H100":
            assert separate == (case.size != columns)


@pytest.mark.softcard
def test_the_default_tile_of_other_cards(other_card):
    assert not Projected(Case(64, 32, offset=0.0)).check(matmul.matmul)


def test_fp32_takes_a_second_launch():
    assert Projected(Case(64, 32, offset=0.0, dtype=torch.float32)).check(matmul.matmul)


@pytest.mark.fp8
@pytest.mark.parametrize(
    "case", [Case(128, 64, offset=0.0), Case(64, 32, bias=True, rank=8)], ids=str
)
def test_in_fp8(case):
    projected = Projected(case, fp8=True)
    projected.check(fp8_matmul_reference)
    by_width = {tile.columns: tile for tile in fp8_matmul.tiles(card(), False, card().tma)[::-1]}
    for columns, tile in by_width.items():
        separate = projected.check(partial(fp8_matmul.fp8_matmul, fast_sum=True, tile=tile))
        if card().like == "H100":
            assert separate == (case.bias and columns > 128)


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.fp8)])
@pytest.mark.parametrize("separate_wins", [False, True])
def test_the_tuner_times_one_launch_against_two(fp8, separate_wins, tmp_path, monkeypatch):
    def race(calls, device, held=0):
        for name, call in calls.items():
            with listing_launches() as launched:
                call()
            rotary[name] = launched[-1].name == "_apply_rotary_kernel"
        return {name: float(rotary[name] != separate_wins) for name in calls}

    def only_default(*call, tiles_for):
        return tiles_for(*call)[:1]

    monkeypatch.setenv("DOMINO_TRITON_CACHE", str(tmp_path))
    monkeypatch.setattr(tiles, "race", race)
    module = fp8_matmul if fp8 else matmul
    monkeypatch.setattr(module, "tiles_for", partial(only_default, tiles_for=module.tiles_for))
    rotary = {}
    tuner = tiles.TileTuner(torch.device(device()), None, 0, vendor=True)
    if fp8:
        projected = Projected(Case(128, 64, offset=0.0), fp8)
        separate = projected.check(partial(tuner.fp8_matmul, fast_sum=True))
    else:
        separate = Projected(Case(128, 64)).check(tuner.matmul)
    assert separate == separate_wins
    assert list(rotary.values()) == ([False, True] if fp8 else [False, True, True])
