"""Times each kernel beside cuBLAS, cuDNN, torch.compile or a plain copy.

The figures are speeds: above 1, ours is faster.
"""

import sys
from pathlib import Path

# Run as a file, bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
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
from domino_triton.kernels.epilogues import PLAIN, Accumulate, Activate, ActivateGradient
from domino_triton.kernels.fp8 import Amax
from domino_triton.kernels.heads import HeadLayout, Span, row_statistics, stops
from domino_triton.kernels.matmul_reference import matmul_cublas
from domino_triton.kernels.rotary import CosSin, cos_sin
from domino_triton.kernels.suite import REFERENCE_KERNELS, KernelSuite
from domino_triton.planning.overlap import Overlap
from domino_triton.tuning.suites import choose_suites
from domino_triton.tuning.timing import elapsed_ms, race

# tokens, hidden, MLP columns, activation: each is a chunk of one rank of 8
MLPS = [
    (8192, 5120, 2560, Activation("gelu_tanh")),  # GPT-3 13B
    (8192, 4096, 1792, Activation("silu", gated=True)),  # Llama-3 8B
    (8192, 8192, 3584, Activation("silu", gated=True)),  # Llama-3 70B
]
# batch, heads, KV heads, sequence, head size: three shards, and a large shape
ATTENTIONS = [
    (8, 5, 5, 1024, 128),
    (2, 4, 1, 4096, 128),
    (8, 12, 12, 1024, 64),
    (4, 16, 4, 4096, 128),
]
# hidden, centred
NORMS = {
    "LayerNorm 5120": (5120, True),
    "RMSNorm 4096": (4096, False),
    "RMSNorm 8192": (8192, False),
}
CALLS_IN_A_GRAPH = 4


def _repeat(call: Call) -> None:
    for _ in range(CALLS_IN_A_GRAPH):
        call()


class KernelBench:
    """The measurements.

    State:
        alone     Our kernels, tuned for the whole card.
        beside    The same on a budget that leaves `held_sms` to a collective.
        shrink    What the sizes are divided by.
    """

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.held_sms = bench.link.sms
        self.shrink = 64 if bench.small else 1
        # With no GPU, only the script is tried.
        self.alone = REFERENCE_KERNELS
        self.beside = REFERENCE_KERNELS
        if bench.gpu:
            budget = cards.of(bench.device).sms - self.held_sms
            self.alone, _ = choose_suites(Overlap(1, kernels="triton"), bench.ranks)
            self.beside, _ = choose_suites(Overlap(sms=budget, kernels="triton"), bench.ranks)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, device=self.bench.device, dtype=self.bench.dtype) * scale

    def speed(self, ours: Call, peer: Call, held_sms: int = 0) -> dict[str, float]:
        """Times both in graphs of a few calls each, so that the host's cost stays out."""
        device = self.bench.device
        calls = {
            "ours": self.bench.bare_graph(partial(_repeat, ours), shared=False),
            "peer": self.bench.bare_graph(partial(_repeat, peer), shared=False),
        }
        if self.bench.gpu:
            ms = race(calls, device, held_sms, rounds=7)
        else:
            ms = {name: elapsed_ms(call, 1, device) for name, call in calls.items()}
        return {"speed": ms["peer"] / ms["ours"], "us": 1e3 * ms["ours"] / CALLS_IN_A_GRAPH}

    def _products(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """The name and the arguments of each kind of matmul in each MLP."""
        for *sizes, activation in MLPS:
            tokens, hidden, width = (size // self.shrink for size in sizes)
            pre_width = 2 * width if activation.gated else width
            name = "SwiGLU" if activation.gated else "GELU"
            x = self.random(tokens, hidden)
            up = self.random(pre_width, hidden, scale=0.02)
            down = self.random(hidden, width, scale=0.02)
            pre = self.random(tokens, pre_width)
            activated = self.random(tokens, width)
            total = up.float()
            yield (
                f"{name} {tokens}x{width}x{hidden}",
                (x, up.T, activated.clone(), Activate(activation, pre.clone())),
            )
            yield (
                f"{name} gradient {tokens}x{width}x{hidden}",
                (x, down, pre.clone(), ActivateGradient(activation, pre)),
            )
            yield (
                f"fp32 accumulation {pre_width}x{hidden}x{tokens}",
                (pre.T, x, total, Accumulate(total)),
            )
            yield f"plain {tokens}x{hidden}x{width}", (activated, down.T, x.clone(), PLAIN)

    def matmuls(self) -> dict[str, Any]:
        """Against cuBLAS, alone and beside a collective."""
        peer_matmul = matmul_cublas if self.bench.gpu else REFERENCE_KERNELS.matmul
        found: dict[str, Any] = {}
        for name, arguments in self._products():
            peer = partial(peer_matmul, *arguments)
            alone = self.speed(partial(self.alone.matmul, *arguments), peer)
            beside = self.speed(partial(self.beside.matmul, *arguments), peer, self.held_sms)
            found[name] = {"alone": alone["speed"], "beside": beside["speed"], "us": alone["us"]}
        fused = [each for name, each in found.items() if not name.startswith("plain")]
        found["fused, geometric mean"] = {
            "alone": statistics.geometric_mean(each["alone"] for each in fused),
            "beside": statistics.geometric_mean(each["beside"] for each in fused),
        }
        return found

    def fp8_matmuls(self) -> dict[str, Any]:
        """Against our own in bf16, and where nothing is fused, against cuBLAS in fp8."""
        suite = self.alone
        found: dict[str, Any] = {}
        for name, (a, b, out, epilogue) in self._products():
            x, _ = suite.fp8_quantize(a.contiguous(), rows=True, columns=False)
            w, _ = suite.fp8_quantize(b.T.contiguous(), rows=True, columns=False)
            assert x and w
            amax = None
            if isinstance(epilogue, Activate | ActivateGradient):
                amax = Amax.zeros(*out.shape, out.device)
            ours = partial(suite.fp8_matmul, x, w, out, epilogue, amax)
            times = self.speed(ours, partial(suite.matmul, a, b, out, epilogue))
            found[name] = {"over_ours_in_bf16": times["speed"], "us": times["us"]}
            if epilogue is PLAIN and self.bench.gpu:
                peer = partial(
                    torch._scaled_mm,
                    x.values.contiguous(),
                    w.values.contiguous().T,
                    x.scales.contiguous()[:, None],
                    w.scales.contiguous()[None],
                    out_dtype=out.dtype,
                    use_fast_accum=True,
                )
                found[name]["over_cublas_in_fp8"] = self.speed(ours, peer)["speed"]
        return found

    def casts(self) -> dict[str, float]:
        """Against a copy, which moves as many bytes as one pass that writes both layouts."""
        x = self.random(8192 // self.shrink, 4096)
        quantize = self.alone.fp8_quantize
        copy = partial(x.clone().copy_, x)
        amax = Amax.zeros(*x.shape, x.device)
        for side in amax:
            side.copy_(x.float().abs().max().view(torch.int32))
        rowwise, _ = quantize(x, rows=True, columns=False)
        calls = {
            "both layouts, amax known": partial(quantize, x, rows=True, columns=True, amax=amax),
            "both layouts": partial(quantize, x, rows=True, columns=True),
            "transpose of fp8": partial(quantize, rowwise, rows=False, columns=True),
        }
        return {name: self.speed(call, copy)["speed"] for name, call in calls.items()}

    def _sharded_step(self, kind: type[torch.optim.Optimizer]) -> Call:
        weights = torch.nn.ParameterList(self.random(8192 // self.shrink, 2048) for _ in range(8))
        groups = [{"params": list(weights), "reduce_group": self.bench.mesh["dp"].get_group()}]
        optimizer = dt.ShardedOptimizer(
            weights,
            kind,
            params=groups,
            clip=1.0,
            fused=True,
            capturable=self.bench.gpu,
        )
        return optimizer.step

    def adamw(self) -> dict[str, float]:
        """A whole sharded step with its norm, against the same on torch's fused kernel."""

        class TorchAdamW(torch.optim.AdamW):
            """A subclass keeps torch's kernel."""

        return self.speed(self._sharded_step(torch.optim.AdamW), self._sharded_step(TorchAdamW))

    def attention(
        self,
        batch: int,
        count: int,
        kv_count: int,
        sequence: int,
        size: int,
    ) -> dict[str, Any]:
        """Against SDPA, forward and then both ways."""
        sequence //= self.shrink
        rows = batch * sequence
        heads = HeadLayout(count, size, group=count // kv_count, scale=size**-0.5)
        packed = self.random(rows, heads.width)
        d_out = self.random(rows, count * size)
        start = (torch.arange(rows, device=packed.device) // sequence * sequence).int()
        span = Span(0, rows, rows, sequence, start, stops(start))
        lse = row_statistics(packed, heads)
        delta = row_statistics(packed, heads)

        def by_sequence(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (batch, -1)).transpose(1, 2)

        qkv = [by_sequence(t).detach().requires_grad_() for t in heads.split(packed)]
        peer_d_out = by_sequence(heads.view(d_out))
        ours = partial(self.alone.attention_fwd, packed, lse, heads, span)
        peer = partial(
            F.scaled_dot_product_attention,
            *qkv,
            is_causal=True,
            enable_gqa=kv_count < count,
        )
        both = self.speed(
            lambda: self.alone.attention_bwd(packed, lse, ours(), d_out, delta, heads, span),
            lambda: torch.autograd.grad(peer(), qkv, peer_d_out),
        )
        return {
            "forward": self.speed(ours, peer)["speed"],
            "both": both["speed"],
            "us": both["us"],
            "peer": peer().grad_fn.name(),
        }

    def boundary(self, hidden: int, centred: bool) -> dict[str, float]:
        """Against a copy of two matrices, since each direction moves four."""
        x, residual, joined, out = self.random(4, 16384 // self.shrink, hidden)
        norm = Norm(x[0].clone(), x[1].clone() if centred else None, 1e-5, centred)
        copy = partial(torch.stack([x, x]).copy_, torch.stack([x, x]))

        def forward() -> None:
            self.alone.add_norm_fwd([x], out, norm.bias, None, residual, joined, norm)

        def backward() -> None:
            self.alone.add_norm_bwd([x], out, joined, d_joined=residual, norm=norm)

        return {
            "forward": self.speed(forward, copy)["speed"],
            "backward": self.speed(backward, copy)["speed"],
        }

    def against_compile(self) -> dict[str, Any]:
        """Cross-entropy and rotary, against torch.compile."""
        rows = 8192 // self.shrink
        heads = HeadLayout(8, 128, group=8, scale=1.0)
        logits = self.random(rows, 16032)
        packed = self.random(rows, heads.width)
        index = torch.arange(rows, device=self.bench.device)
        angles = CosSin(cos_sin(index, torch.rand(64, device=index.device)))
        weights = torch.ones(rows, device=index.device)
        compiled = partial(torch.compile, dynamic=False, disable=not self.bench.gpu)
        leaf = logits.clone().requires_grad_()
        mean_loss = compiled(lambda x: F.cross_entropy(x.float(), index))

        def our_loss() -> None:
            lse = self.alone.cross_entropy_fwd(logits, index)[0]
            self.alone.cross_entropy_bwd(logits, index, lse, weights)

        def peer_loss() -> None:
            torch.autograd.grad(mean_loss(leaf), leaf)

        def rotary(suite: KernelSuite) -> None:
            suite.apply_rotary(packed, angles, heads)

        our_rotary = partial(rotary, self.alone)
        peer_rotary = partial(compiled(rotary), REFERENCE_KERNELS)
        return {
            "cross-entropy": self.speed(our_loss, peer_loss),
            "rotary": self.speed(our_rotary, peer_rotary),
        }


def main() -> None:
    bench = Bench(parser(__doc__).parse_args())
    kernels = KernelBench(bench)
    record = partial(bench.record, "kernels.json")
    record(bench.provenance() | {"matmul": kernels.matmuls()})
    record({"attention": {str(shape): kernels.attention(*shape) for shape in ATTENTIONS}})
    record({"boundary": {name: kernels.boundary(*shape) for name, shape in NORMS.items()}})
    record({"adamw": kernels.adamw()})
    if cards.of(bench.device).fp8:
        record({"fp8_matmul": kernels.fp8_matmuls(), "fp8_casts": kernels.casts()})
    record({"against_torch_compile": kernels.against_compile()})


if __name__ == "__main__":
    main()
