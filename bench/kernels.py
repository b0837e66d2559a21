"""Each kernel beside cuBLAS, cuDNN, torch.compile or a plain copy. Figures are speeds: above 1, ours is faster."""

import sys
from pathlib import Path

if (
    not __package__
):  # Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
    sys.path[0] = str(Path(__file__).parents[1])

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import domino_triton as dt
from bench.harness import Bench, Call, parser
from domino_triton.kernels import cards
from domino_triton.kernels.activations import Activation
from domino_triton.kernels.add_norm import Norm
from domino_triton.kernels.epilogues import (
    PLAIN,
    Accumulate,
    Activate,
    ActivateGradient,
    matmul_cublas,
)
from domino_triton.kernels.fp8 import Amax
from domino_triton.kernels.heads import HeadLayout, Span, row_statistics, stops
from domino_triton.kernels.rotary import CosSin, cos_sin
from domino_triton.kernels.suite import REFERENCE_KERNELS, KernelSuite
from domino_triton.planning.overlap import Overlap
from domino_triton.tuning.suites import choose_suites
from domino_triton.tuning.timing import elapsed_ms, race

# tokens, hidden, MLP columns, activation: a chunk of one rank of 8 of GPT-3 13B, Llama-3 8B and Llama-3 70B
MLPS = [
    (8192, 5120, 2560, Activation("gelu_tanh")),
    *((8192, h, w, Activation("silu", True)) for h, w in ((4096, 1792), (8192, 3584))),
]
# batch, heads, KV heads, sequence, head size: three shards, and a large shape
ATTENTIONS = [
    (8, 5, 5, 1024, 128),
    (2, 4, 1, 4096, 128),
    (8, 12, 12, 1024, 64),
    (4, 16, 4, 4096, 128),
]


def _four_times(call: Call) -> None:
    for _ in range(4):
        call()


class Kernels:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.held, self.shrink = bench, bench.link.sms, 64 if bench.small else 1
        self.alone = self.beside = REFERENCE_KERNELS  # With no GPU, only the script is tried.
        if bench.gpu:
            self.alone = choose_suites(Overlap(1, kernels="triton"), bench.ranks)[0]
            self.beside = choose_suites(
                Overlap(sms=cards.of(bench.device).sms - self.held, kernels="triton"), bench.ranks
            )[0]

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, device=self.bench.device, dtype=self.bench.dtype) * scale

    def speed(self, ours: Call, peer: Call, held: int = 0) -> dict[str, float]:
        """In graphs of four calls each, so that the host's cost stays out of both."""
        bench, device = self.bench, self.bench.device
        calls = {
            name: bench.bare_graph(partial(_four_times, call), shared=False)
            for name, call in (("ours", ours), ("peer", peer))
        }
        ms = (
            race(calls, device, held, 7)
            if bench.gpu
            else {n: elapsed_ms(c, 1, device) for n, c in calls.items()}
        )

        return {"speed": ms["peer"] / ms["ours"], "us": 1e3 * ms["ours"] / 4}

    def _products(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        for *sizes, activation in MLPS:
            tokens, hidden, width = (size // self.shrink for size in sizes)
            wide, name = width * (1 + activation.gated), "SwiGLU" if activation.gated else "GELU"
            x = self.random(tokens, hidden)
            up = self.random(wide, hidden, scale=0.02)
            down = self.random(hidden, width, scale=0.02)
            pre, narrow, total = self.random(tokens, wide), self.random(tokens, width), up.float()
            yield (
                f"{name} {tokens}x{width}x{hidden}",
                (x, up.T, narrow.clone(), Activate(activation, pre.clone())),
            )
            yield (
                f"{name} gradient {tokens}x{width}x{hidden}",
                (x, down, pre.clone(), ActivateGradient(activation, pre)),
            )
            yield (
                f"fp32 accumulation {wide}x{hidden}x{tokens}",
                (pre.T, x, total, Accumulate(total)),
            )
            yield f"plain {tokens}x{hidden}x{width}", (narrow, down.T, x.clone(), PLAIN)

    def matmuls(self) -> dict[str, Any]:
        peer, found = (
            matmul_cublas if self.bench.gpu else REFERENCE_KERNELS.matmul,
            dict[str, Any](),
        )
        for name, operands in self._products():
            alone = self.speed(partial(self.alone.matmul, *operands), partial(peer, *operands))
            beside = self.speed(
                partial(self.beside.matmul, *operands), partial(peer, *operands), self.held
            )
            found[name] = {"alone": alone["speed"], "beside": beside["speed"], "us": alone["us"]}
        fused = [each for name, each in found.items() if not name.startswith("plain")]
        return found | {
            "fused, geometric mean": {
                k: statistics.geometric_mean(f[k] for f in fused) for k in ("alone", "beside")
            }
        }

    def fp8_matmuls(self) -> dict[str, Any]:
        """Beside our own in bf16, and where there is no epilogue to fuse, beside cuBLAS with the same scales."""
        suite, found = self.alone, dict[str, Any]()
        for name, (a, b, out, epilogue) in self._products():
            x, w = (suite.fp8_quantize(each.contiguous(), True, False)[0] for each in (a, b.T))
            assert x and w
            amax = (
                Amax.zeros(*out.shape, out.device)
                if isinstance(epilogue, Activate | ActivateGradient)
                else None
            )
            ours = partial(suite.fp8_matmul, x, w, out, epilogue, amax)
            times = self.speed(ours, partial(suite.matmul, a, b, out, epilogue))
            found[name] = {"over_ours_in_bf16": times["speed"], "us": times["us"]}
            if epilogue is PLAIN and self.bench.gpu:
                operands = x.values.contiguous(), w.values.contiguous().T
                scales = x.scales.contiguous()[:, None], w.scales.contiguous()[None]
                peer = partial(
                    torch._scaled_mm, *operands, *scales, out_dtype=out.dtype, use_fast_accum=True
                )
                found[name]["over_cublas_in_fp8"] = self.speed(ours, peer)["speed"]
        return found

    def casts(self) -> dict[str, float]:
        """As shares of a copy's speed, which moves as many bytes as one pass that writes both layouts."""
        x, cast = self.random(8192 // self.shrink, 4096), self.alone.fp8_quantize
        copy, amax = partial(x.clone().copy_, x), Amax.zeros(*x.shape, x.device)
        for each in amax:
            each.copy_(x.float().abs().max().view(torch.int32))
        ways = {
            "both layouts, peaks known": partial(cast, x, True, True, amax),
            "both layouts": partial(cast, x, True, True),
            "transpose of fp8": partial(cast, cast(x, True, False)[0], False, True),
        }
        return {name: self.speed(way, copy)["speed"] for name, way in ways.items()}

    def adamw(self) -> dict[str, float]:
        """A whole sharded step, with its norm: on our kernel, and on torch's fused one, which a subclass keeps."""
        steps = []
        for kind in torch.optim.AdamW, type("Torchs", (torch.optim.AdamW,), {}):
            weights = torch.nn.ParameterList(
                self.random(8192 // self.shrink, 2048) for _ in range(8)
            )
            groups = [{"params": list(weights), "reduce_group": self.bench.mesh["dp"].get_group()}]
            optimizer = dt.ShardedOptimizer(
                weights, kind, params=groups, clip=1.0, fused=True, capturable=self.bench.gpu
            )
            steps.append(optimizer.step)
        return self.speed(*steps)

    def attention(
        self, batch: int, count: int, kv_count: int, sequence: int, size: int
    ) -> dict[str, Any]:
        sequence //= self.shrink
        heads, rows, suite = (
            HeadLayout(count, size, count // kv_count, size**-0.5),
            batch * sequence,
            self.alone,
        )
        packed, d_out = self.random(rows, heads.width), self.random(rows, count * size)
        start = (torch.arange(rows, device=packed.device) // sequence * sequence).int()
        span = Span(0, rows, rows, sequence, start, stops(start))
        lse, delta = row_statistics(packed, heads), row_statistics(packed, heads)
        *qkv, do = (
            t.unflatten(0, (batch, -1)).transpose(1, 2)
            for t in (*heads.split(packed), heads.view(d_out))
        )
        qkv = [t.detach().requires_grad_() for t in qkv]
        ours = partial(suite.attention_fwd, packed, lse, heads, span)
        peer = partial(
            F.scaled_dot_product_attention, *qkv, is_causal=True, enable_gqa=kv_count < count
        )
        both = self.speed(
            lambda: suite.attention_bwd(packed, lse, ours(), d_out, delta, heads, span),
            lambda: torch.autograd.grad(peer(), qkv, do),
        )
        return {
            "forward": self.speed(ours, peer)["speed"],
            "both": both["speed"],
            "us": both["us"],
            "peer": peer().grad_fn.name(),
        }

    def boundary(self, hidden: int, centred: bool) -> dict[str, float]:
        """As shares of a copy's bandwidth: each direction moves four matrices, like a copy of two."""
        x, residual, joined, out = self.random(4, 16384 // self.shrink, hidden)
        norm = Norm(x[0].clone(), x[1].clone() if centred else None, 1e-5, centred)
        copy = partial(torch.stack([x, x]).copy_, torch.stack([x, x]))
        forward = partial(
            self.alone.add_norm_fwd, [x], out, norm.bias, None, residual, joined, norm
        )
        backward = partial(self.alone.add_norm_bwd, [x], out, joined, None, residual, norm)
        return {
            "forward": self.speed(forward, copy)["speed"],
            "backward": self.speed(backward, copy)["speed"],
        }

    def against_compile(self) -> dict[str, Any]:
        rows, heads = 8192 // self.shrink, HeadLayout(8, 128, 8, 1.0)
        logits = self.random(rows, 16032)
        packed = self.random(rows, heads.width)
        index = torch.arange(rows, device=self.bench.device)
        table = CosSin(cos_sin(index, torch.rand(64, device=index.device)))
        weights = torch.ones(rows, device=index.device)

        def loss(suite: KernelSuite) -> None:
            suite.cross_entropy_bwd(
                logits, index, suite.cross_entropy_fwd(logits, index)[0], weights
            )

        def rotary(suite: KernelSuite) -> None:
            suite.apply_rotary(packed, table, heads)

        compiled = partial(torch.compile, dynamic=False, disable=not self.bench.gpu)
        leaf, mean_loss = (
            logits.clone().requires_grad_(),
            compiled(lambda x: F.cross_entropy(x.float(), index)),
        )
        return {
            "cross-entropy": self.speed(
                partial(loss, self.alone), lambda: torch.autograd.grad(mean_loss(leaf), leaf)
            ),
            "rotary": self.speed(
                partial(rotary, self.alone), partial(compiled(rotary), REFERENCE_KERNELS)
            ),
        }


def main() -> None:
    bench = Bench(parser(__doc__).parse_args())
    kernels = Kernels(bench)
    bench.record("kernels.json", bench.provenance() | {"matmul": kernels.matmuls()})
    bench.record(
        "kernels.json",
        {"attention": {str(shape): kernels.attention(*shape) for shape in ATTENTIONS}},
    )
    norms = {
        "LayerNorm 5120": (5120, True),
        "RMSNorm 4096": (4096, False),
        "RMSNorm 8192": (8192, False),
    }
    bench.record(
        "kernels.json",
        {"boundary": {name: kernels.boundary(*shape) for name, shape in norms.items()}},
    )
    bench.record("kernels.json", {"adamw": kernels.adamw()})
    if cards.of(bench.device).fp8:
        bench.record(
            "kernels.json", {"fp8_matmul": kernels.fp8_matmuls(), "fp8_casts": kernels.casts()}
        )
    bench.record("kernels.json", {"against_torch_compile": kernels.against_compile()})


if __name__ == "__main__":
    main()
