"""A launch that skips Triton's dispatch must get the code that the dispatch would have chosen."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

from domino_triton.kernels import launch, matmul
from domino_triton.kernels.launch import Descriptor, Kernel, kind_of
from tests.compare import assert_close, normal
from tests.kernels.idle import IdleCard, build_for


def _takes(value, CONSTANT: tl.constexpr):
    pass


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_arguments_of_one_kind_need_one_build(architecture, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0" if architecture == "gfx942" else None)
    x, huge, function = torch.empty(64, 64), torch.empty(2**31, dtype=torch.uint8), triton.jit(_takes)
    values = [None, 0, 1, True, 1.0, 16, 17, 2**31, x, x[1:], x[0, 1:], x.half(), huge[:16], huge[:16].clone()]
    values += [Descriptor(t, [64, 64], [64, 1], block) for t in (x, x.half()) for block in ([16, 16], [16, 32])]
    values += [(x, 1), (x, 16), (x, 17), (x[0, 1:], 17), (x, 1.0), (x, (True,)), (x, (1,))]
    builds = {}
    for arguments in itertools.product(values, (1, 2, "store")):
        builds.setdefault(kind_of(arguments), set()).add(build_for(function, arguments, architecture))
    assert {len(each) for each in builds.values()} == {1} and kind_of((x, 1)) == kind_of((x[1:], 1))


def test_a_kind_is_dispatched_once_for_each_device_and_its_options(monkeypatch):
    card, kernel, x = IdleCard(monkeypatch), Kernel(triton.jit(_takes)), torch.empty(8)
    for _ in range(3):
        kernel[(5,)](x, 1)
        kernel[5, 2](x.clone(), 1, num_warps=8)
    assert card.dispatches == 2 and card.launches[-2:] == [("_takes", (5, 1, 1)), ("_takes", (5, 2, 1))]
    card.device = 1
    kernel[(5,)](x, 1)
    assert card.dispatches == 3
    monkeypatch.setattr(launch, "KINDS_KEPT", 4)
    for size in range(20):
        kernel[(1,)](size, 1)
    assert len(kernel.known) <= 4
    with pytest.raises(AssertionError, match="16-byte aligned"):
        kernel[(1,)](Descriptor(x[1:], [4], [1], [4]), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 100], ids=["TMA", "pointers"])
def test_a_second_launch_takes_new_tensors_and_the_current_stream_without_dispatch(width, monkeypatch):
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            a, b = (normal(width, width, dtype=torch.bfloat16) for _ in range(2))
            assert_close(matmul.matmul(a, b, torch.empty_like(a)), a.double() @ b.double())
        monkeypatch.setattr(matmul._matmul, "function", None)
