"""A launch that skips Triton's dispatch must get the code that the dispatch would have chosen."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from domino_triton.kernels import launch, matmul
from domino_triton.kernels.launch import Descriptor, Kernel, kind_of
from tests.compare import assert_close, normal
from tests.kernels.targets import TARGETS


def _takes(value, CONSTANT: tl.constexpr):
    pass


def _writes_its_grid(out, value):
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(out, tl.num_programs(0))
        tl.store(out + 1, tl.num_programs(1))
        tl.store(out + 2, value)


@pytest.fixture
def dispatches(monkeypatch):
    """The name of the kernel in each call of Triton's dispatch."""
    names = []
    dispatch = JITFunction.run

    def noted(function, *arguments, **options):
        names.append(function.__name__)
        return dispatch(function, *arguments, **options)

    monkeypatch.setattr(JITFunction, "run", noted)
    return names


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_arguments_of_one_kind_need_one_build(architecture, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0" if architecture == "gfx942" else None)
    function = triton.jit(_takes)
    backend = make_backend(TARGETS[architecture].compiler)
    bind = create_function_from_signature(function.signature, function.params, backend)
    x = torch.empty(64, 64)
    huge = torch.empty(2**31, dtype=torch.uint8)
    values = [
        None,
        0,
        1,
        True,
        1.0,
        16,
        17,
        2**31,
        x,
        x[1:],
        x[0, 1:],
        x.half(),
        huge[:16],
        huge[:16].clone(),
    ]
    values += [
        Descriptor(t, [64, 64], [64, 1], block)
        for t in (x, x.half())
        for block in ([16, 16], [16, 32])
    ]
    values += [(x, 1), (x, 16), (x, 17), (x[0, 1:], 17), (x, 1.0), (x, (True,)), (x, (1,))]
    builds = {}
    for value, constant in itertools.product(values, (1, 2, "store")):
        for_triton = TensorDescriptor(**vars(value)) if isinstance(value, Descriptor) else value
        specialisation = bind(for_triton, constant)[1]
        builds.setdefault(kind_of((value, constant)), set()).add(str(specialisation))
    assert {len(each) for each in builds.values()} == {1}
    assert kind_of((x, 1)) == kind_of((x[1:], 1))


@pytest.mark.gpu
@pytest.mark.main
def test_a_kind_is_dispatched_once_for_each_set_of_options(dispatches):
    kernel = Kernel(triton.jit(_writes_its_grid))
    for _ in range(3):
        first, second = torch.zeros(2, 4, dtype=torch.int32, device="cuda")
        kernel[(5,)](first, 7)
        kernel[5, 2](second, 7, num_warps=8)
        assert first.tolist() == [5, 1, 7, 0]
        assert second.tolist() == [5, 2, 7, 0]
    assert len(dispatches) == 2


@pytest.mark.softcard
def test_another_device_gets_a_dispatch_of_its_own(dispatches, compile_for):
    kernel = Kernel(triton.jit(_writes_its_grid))
    out = torch.zeros(4, dtype=torch.int32, device="cuda")
    kernel[(5,)](out, 7)
    compile_for(80)
    kernel[(6,)](out, 7)
    assert len(dispatches) == 2
    assert out.tolist() == [6, 1, 7, 0]


@pytest.mark.gpu
def test_only_so_many_kinds_are_kept(monkeypatch):
    monkeypatch.setattr(launch, "KINDS_KEPT", 4)
    kernel = Kernel(triton.jit(_writes_its_grid))
    out = torch.zeros(4, dtype=torch.int32, device="cuda")
    for value in range(2, 16):
        kernel[(1,)](out, value)
        assert out[2] == value
        assert 0 < len(kernel.known) <= 4


@pytest.mark.gpu
def test_a_descriptor_is_checked_at_the_first_launch_of_its_kind():
    x = torch.empty(8, device="cuda")
    with pytest.raises(AssertionError, match="16-byte aligned"):
        Kernel(triton.jit(_takes))[(1,)](Descriptor(x[1:], [4], [1], [4]), 1)


@pytest.mark.gpu
@pytest.mark.main
@pytest.mark.parametrize("width", [128, 100], ids=["TMA", "pointers"])
def test_a_second_launch_takes_new_tensors_and_the_current_stream_without_dispatch(
    width, dispatches
):
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        dispatches.clear()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            a, b = (normal(width, width, dtype=torch.bfloat16) for _ in range(2))
            assert_close(matmul.matmul(a, b, torch.empty_like(a)), a.double() @ b.double())
    assert not dispatches
