"""The arithmetic of translated kernels, against torch on the CPU."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.softcard
NARROW_FLOATS = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


@triton.jit
def _cast(x, out):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


def cast(x, dtype):
    out = torch.empty(len(x), dtype=dtype, device="cuda")
    _cast[(len(x) // 256,)](x.cuda(), out)
    return out.cpu()


def every_value(dtype):
    bits = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return bits.view(dtype)


def assert_equal(got, want):
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_value_widens_exactly(dtype):
    assert_equal(cast(every_value(dtype), torch.float32), every_value(dtype).float())


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_ties_round_to_even_and_only_fp8_saturates(dtype):
    values = every_value(dtype).double().sort().values  # with infinities and NaN
    ties = ((values + values.roll(1)) / 2).float()
    x = torch.cat(
        [
            values.float(),
            values.float() * 1.5,
            ties,
            ties.nextafter(ties * 2),
            ties.nextafter(ties / 2),
        ]
    )
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    assert_equal(cast(x, dtype).float(), x.clamp(-largest, largest).to(dtype).float())


@triton.jit
def _small_steps(x, out):
    total = tl.load(x)
    for _ in range(8):
        total += tl.load(x + 1)
    tl.store(out, total.to(tl.float32))


def test_each_sum_in_bf16_is_rounded():
    out = torch.empty(1, device="cuda")
    _small_steps[(1,)](torch.tensor([256, 1], dtype=torch.bfloat16, device="cuda"), out)
    assert out.item() == 256


@triton.jit
def _integers(a, b, out):
    at = tl.arange(0, 4)
    a = tl.load(a + at)
    b = tl.load(b + at)
    tl.store(out + at, a * b)
    tl.store(out + 4 + at, a.to(tl.int64) * b)
    tl.store(out + 8 + at, a // b)
    tl.store(out + 12 + at, a % b)
    tl.store(out + 16 + at, a.to(tl.uint32) >> 4)
    tl.store(out + 20 + at, a.to(tl.int8))


def test_integers_overflow_and_divide_as_in_c():
    a = torch.tensor([16384, -7, 2**31 - 1, 200], dtype=torch.int32)
    b = torch.tensor([151936, 2, 2, -3], dtype=torch.int32)
    out = torch.empty(6, 4, dtype=torch.int64, device="cuda")
    _integers[(1,)](a.cuda(), b.cuda(), out)
    want = [
        a * b,
        a.long() * b,
        a.div(b, rounding_mode="trunc"),
        a.fmod(b),
        a.long() % 2**32 >> 4,
        a.to(torch.int8),
    ]
    assert_equal(out, torch.stack([each.long() for each in want]))
    assert out[0, 0] < 0 < out[1, 0]


@triton.jit
def _along_an_axis(x, out):
    at = tl.arange(0, 2)[:, None, None] * 32 + tl.arange(0, 8)[:, None] * 4 + tl.arange(0, 4)
    x = tl.load(x + at)
    tl.store(out + at, tl.sum(x, 1)[:, None, :])
    tl.store(out + 64 + at, tl.argmax(x, 1)[:, None, :])
    tl.store(out + 128 + at, tl.cumsum(x, 1))
    tl.store(out + 192 + at, tl.cumsum(x, 1, reverse=True))


def test_reductions_and_scans_along_a_middle_axis():
    x = torch.randint(5, (2, 8, 4)).float()
    out = torch.empty(4, 2, 8, 4, device="cuda")
    _along_an_axis[(1,)](x.cuda(), out)
    want = [
        x.sum(1, keepdim=True),
        x.argmax(1, keepdim=True),
        x.cumsum(1),
        x.flip(1).cumsum(1).flip(1),
    ]
    assert_equal(out, torch.stack([each.float().expand_as(x) for each in want]))


@triton.jit
def _product(a, b, out, N: tl.constexpr):
    rows = tl.arange(0, 16)[:, None]
    at = rows * N + tl.arange(0, N)
    tl.store(
        out + at,
        tl.dot(tl.load(a + rows * 16 + tl.arange(0, 16)), tl.load(b + at), input_precision="ieee"),
    )


@pytest.mark.parametrize("columns", [8, 32, 128])
def test_a_product_in_which_zero_times_infinity_is_nan(columns):
    a = torch.randint(-2, 3, (16, 16)).float()
    b = torch.randint(-9, 9, (16, columns)).float()
    a[3] = 0
    out = torch.empty(16, columns, device="cuda")
    for value in 1, torch.inf:
        b[5, 7] = value
        _product[(1,)](a.cuda(), b.cuda(), out, columns)
        assert_equal(out, (a[:, :, None] * b).sum(1))
    assert out[3, 7].isnan()


@triton.jit
def _long_product(a, b, out, steps, TERMS_PER_TOTAL: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for _ in range(steps):
        total = tl.dot(
            tl.load(a + at), tl.load(b + at).T, total, max_num_imprecise_acc=TERMS_PER_TOTAL
        )
    tl.store(out + at, total)


def test_hoppers_short_fp8_accumulator_loses_a_long_sum_unless_it_is_moved_into_fp32():
    def share_kept(dtype, terms_per_total):
        out = torch.empty(64, 64, device="cuda")
        _long_product[(1,)](a.to("cuda", dtype), b.to("cuda", dtype), out, 256, terms_per_total)
        return (out.cpu() / (256 * a.double() @ b.double().T)).mean()

    a, b = torch.randn(2, 64, 64).abs().to(torch.float8_e4m3fn).float()
    assert 0.7 < share_kept(torch.float8_e4m3fn, None) < 0.9
    assert 0.998 < share_kept(torch.float8_e4m3fn, 64) < 1
    assert abs(share_kept(torch.bfloat16, None) - 1) < 1e-4


@triton.jit
def _masked_load(x, out):
    at = tl.arange(0, 2)
    tl.store(out + at, tl.load(x + at, at < 1))


def test_what_nothing_has_written_is_junk():
    pool = torch.cuda.MemPool()  # The allocator may hold memory that other tests have written.
    with torch.cuda.use_mem_pool(pool):
        fresh = torch.empty(2**25, device="cuda")
    assert fresh[:: 2**18].isnan().all()
    _masked_load[(1,)](torch.zeros(2, device="cuda"), fresh)
    assert fresh[0] == 0 and abs(fresh[1]) > 1000
