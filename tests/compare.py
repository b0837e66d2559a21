import torch

from domino_triton.kernels.randomness import dropout_key

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROUNDING = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def device():
    """Asked each time, since the process that ranks fork from imports this and is shown no GPU."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def assert_close(got, want, tolerance=None, name="", floor=1e-30):
    """The RMS error is within `tolerance` of the RMS value.

    The largest error is within twice that of the largest value.
    """
    tolerance = tolerance or ROUNDING[got.dtype]
    assert got.shape == want.shape, f"{name}: shape {got.shape}, not {want.shape}"
    got = got.detach().double().cpu()
    want = want.detach().double().cpu()
    rms = (got - want).square().mean().sqrt() / want.square().mean().sqrt().clamp(min=floor)
    largest = (got - want).abs().max() / want.abs().max().clamp(min=floor)
    assert rms <= tolerance and largest <= 2 * tolerance, (
        f"{name}: RMS error {rms:.2e}, largest {largest:.2e}"
    )


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape) * scale).to(device(), dtype)


def scattered_key(seed, rows):
    """For dropout on rows that lie apart in their batch, as real ones do between its padding."""
    return dropout_key(torch.tensor(seed), 700 + torch.arange(rows) * 3 // 2).to(device())


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=device())
