"""What a Triton kernel or its launch must not do, and how the card has kernels compiled."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.softcard import work
from tests.softcard.refusals import ones, refused

pytestmark = pytest.mark.softcard


@triton.jit(do_not_specialize=["source", "target", "step"])
def _move(x, source, target, step):
    """Program p moves element source + p * step to element target + p * step."""
    x += tl.program_id(0) * step
    tl.store(x + target, tl.load(x + source))


@triton.jit
def _add_atomically(total, READS: tl.constexpr):
    tl.atomic_add(total, tl.load(total) if READS else 1.0)


@triton.jit(do_not_specialize=["positive", "multiple"])
def _promising(out, positive, multiple):
    tl.assume(positive > 0)
    tl.store(out + tl.multiple_of(multiple + positive, 4), 2.0)


@triton.jit
def _store(out, number, CONSTANT: tl.constexpr):
    if tl.program_id(1) == 0:
        tl.store(out, number + CONSTANT)


@triton.jit(do_not_specialize=["column"])
def _write_tile(descriptor, column, ADDS: tl.constexpr):
    tile = tl.full(descriptor.block_shape, 5.0, tl.float32)
    if ADDS:
        descriptor.atomic_add([0, column], tile)
    else:
        descriptor.store([0, column], tile)


def _product(a, b, out, steps, DEPTH: tl.constexpr):
    sides = tl.arange(0, 64)
    inner = tl.arange(0, DEPTH)
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        left = tl.load(a + step * 64 * DEPTH + sides[:, None] * DEPTH + inner)
        right = tl.load(b + step * 64 * DEPTH + inner[:, None] * 64 + sides)
        total = tl.dot(left, right, total)
    tl.store(out + sides[:, None] * 64 + sides, total)


def product_arguments(depth):
    return *ones(2, 2 * 64 * depth, dtype=torch.float16), ones(64, 64), 2, depth


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        (100, 0, "reaches outside its arguments"),
        (0, 100, "reaches outside its arguments"),
        (0, -(2**50), "an illegal memory access"),
    ],
)
def test_a_touch_outside_the_arguments(source, target, words):
    x = torch.arange(100.0, device="cuda")
    _move[(1,)](x, 99, 0, 0)
    assert x[0] == 99
    with refused(words):
        _move[(1,)](x, source, target, 0)


@pytest.mark.parametrize(("target", "step"), [(4, 0), (1, 1)], ids=["both write", "one reads"])
def test_a_race_between_programs(target, step):
    x = torch.arange(8.0, device="cuda")
    _move[(4,)](x, 0, 4, 1)
    assert x.tolist() == [0, 1, 2, 3] * 2
    with refused("a race between the programs of _move"):
        _move[(4,)](x, 0, target, step)


def test_atomics_race_only_with_plain_touches():
    total = ones(1)
    _add_atomically[(4,)](total, False)
    assert total.item() == 5
    with refused("a race between the programs"):
        _add_atomically[(4,)](total, True)


@pytest.mark.parametrize(
    ("positive", "multiple", "words"), [(0, 4, "tl.assume"), (2, 3, "tl.multiple_of")]
)
def test_a_promise_that_is_false(positive, multiple, words):
    out = ones(8)
    _promising[(1,)](out, 1, 3)
    assert out[4] == 2
    with refused(words):
        _promising[(1,)](out, positive, multiple)


def test_a_build_for_other_constants_or_another_alignment():
    out = ones(8)
    launch = _store[(1,)](out, 16, 2)[1, 1, 1]
    launch(out[4:], 32, 2)
    assert out[::4].tolist() == [18, 34]
    with refused("was built for 2, and launched with 3"):
        launch(out, 16, 3)
    for arguments in (out[1:], 16), (out, 17):
        with refused("was built for aligned arguments"):
            launch(*arguments, 2)


def test_a_grid_past_the_limit():
    out = ones(8)
    _store[1, 65535](out, 16, 2)
    assert out[0] == 18
    with refused("a grid or a block past CUDA's limits"):
        _store[1, 65536](out, 16, 2)


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("base", "base is not on 16 bytes"),
        ("strides", "stride is not a multiple of 16"),
        ("shape", "size is not"),
    ],
)
def test_a_descriptor_outside_the_limits_of_tma(field, words):
    x = ones(9, 16)
    descriptor = TensorDescriptor.from_tensor(x[:8], [8, 8])
    _write_tile[(1,)](descriptor, 0, False)
    assert x.sum() == 9 * 16 + 4 * 64
    # This gets past Triton's checks.
    setattr(descriptor, field, {"base": x[:, 1:], "strides": [15, 1], "shape": [0, 16]}[field])
    with refused(words):
        _write_tile[(1,)](descriptor, 0, False)


def test_a_tma_block_that_does_not_begin_on_16_bytes():
    x = ones(8, 16)
    _write_tile[(1,)](TensorDescriptor.from_tensor(x, [8, 8]), 4, False)
    assert x[0].tolist() == [1] * 4 + [5] * 8 + [1] * 4
    with refused("a TMA block that does not begin on 16 bytes"):
        _write_tile[(1,)](TensorDescriptor.from_tensor(x, [8, 8]), 3, False)


@pytest.mark.parametrize(("adds", "value"), [(False, 5), (True, 6)], ids=["store", "reduce"])
@pytest.mark.parametrize(("width", "written"), [(4, 4), (1, 4), (5, 8)])
def test_tma_writes_whole_units_of_16_bytes(adds, value, width, written):
    x = ones(4, 16)
    _write_tile[(1,)](TensorDescriptor.from_tensor(x[:3, :width], [8, 8]), 0, adds)
    want = torch.ones(4, 16)
    want[:3, :written] = value
    assert torch.equal(x.cpu(), want)


def test_too_much_shared_memory():
    kernel = triton.jit(_product)
    arguments = product_arguments(256)
    kernel[(1,)](*arguments, num_stages=3)
    assert (arguments[2] == 512).all()
    with refused("shared memory", OutOfResources):
        kernel[(1,)](*arguments, num_stages=4)


def test_a_build_that_is_cut_short_needs_what_a_full_one_does_and_is_cached_apart(
    monkeypatch, tmp_path
):
    def build(mode):
        monkeypatch.setenv("SOFTCARD_COMPILE", mode)
        before = work.counts["build"]
        arguments = product_arguments(32)
        compiled = triton.jit(_product)[(1,)](*arguments)
        assert (arguments[2] == 64).all()
        return compiled, work.counts["build"] - before

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (short, full, short_again), builds = zip(build(""), build("full"), build(""), strict=True)
    assert builds == (1, 1, 0)
    assert full.asm["cubin"].startswith(b"\x7fELF") and "wgmma" in full.asm["ptx"]
    assert short.asm["cubin"] == short_again.asm["cubin"] == b"softcard"
    for field in "name", "shared", "num_warps", "tmem_size", "global_scratch_size":
        assert getattr(short.metadata, field) == getattr(full.metadata, field), field
    assert short.metadata.shared > 0


def test_kernels_compile_on_threads_and_launch_later(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    out = ones(4, 4)
    before = work.counts.copy()
    with ThreadPoolExecutor(4) as pool:
        kernels = list(
            pool.map(lambda row: _store.warmup(out[row], 16, 100 + row, grid=(1,)), range(4))
        )
    assert work.counts - before == {"build": 4}
    for row, kernel in enumerate(kernels):
        kernel[1, 1, 1](out[row], 16, 100 + row)
    assert out[:, 0].tolist() == [116, 117, 118, 119]
    assert (work.counts - before)["triton"] == 4
