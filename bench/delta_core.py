"""DeltaNet's core beside fla's: all that lies between the two projections, forward and backward.

That is the short convolution, SiLU, the L2 norms, the gates, the delta rule and the gated norm.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.harness import REHEARSAL, Bench, failure
from bench.layers import profile
from bench.training import beside
from bench.workloads import Shape
from domino_triton.kernels.delta_heads import Carry, DeltaHeads, DeltaWeights
from domino_triton.kernels.operands import aligned_rows
from domino_triton.kernels.suite import REFERENCE_KERNELS, TRITON_KERNELS

DOCUMENT_SHARES = (1 / 128, 1 / 4)  # Of all tokens. A length is log-uniform between these.
DECAY_RATES = (1e-3, 1.0)  # A head remembers from about a thousand tokens down to one.
FLA_CHUNK = 64
TOLERANCE = 0.03  # of an RMS difference over the RMS value, between two results in bf16
PARTS = ("q", "k", "v", "z", "b", "a")
Named = dict[str, Tensor]  # "out", and the gradient of each of `PARTS` and of the weights


def document_lengths(tokens: int) -> list[int]:
    """Returns the same mix on every machine. The last document is cut to fit."""
    generator = torch.Generator().manual_seed(0)
    low, high = (math.log(share * tokens) for share in DOCUMENT_SHARES)
    lengths: list[int] = []
    while sum(lengths) < tokens:
        drawn = torch.empty(()).uniform_(low, high, generator=generator).exp().ceil()
        lengths.append(min(int(drawn), tokens - sum(lengths)))
    return lengths


@dataclass(frozen=True)
class Problem:
    """The values that both sides are given."""

    heads: DeltaHeads
    eps: float
    lengths: list[int]
    projected: Tensor  # [tokens, heads.width]
    weights: DeltaWeights
    d_out: Tensor  # [tokens, heads.output_width]

    @classmethod
    def of(cls, bench: Bench, shape: Shape) -> "Problem":
        config = shape.config
        heads = DeltaHeads(
            key_heads=config.linear_num_key_heads,
            group=config.linear_num_value_heads // config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            conv_size=config.linear_conv_kernel_dim,
        )
        tokens = shape.batch * shape.seq
        generator = torch.Generator(bench.device).manual_seed(0)
        options: dict[str, Any] = {"device": bench.device, "dtype": bench.dtype}
        normal = partial(torch.randn, generator=generator, **options)
        weights = DeltaWeights(
            conv=normal(heads.channels, 1, heads.conv_size) / 2,
            a_log=torch.linspace(*map(math.log, DECAY_RATES), heads.value_heads, **options),
            dt_bias=normal(heads.value_heads) / 4,
            norm=1 + normal(heads.value_size) / 4,
        )
        values = normal(tokens, heads.width)
        return cls(
            heads=heads,
            eps=config.rms_norm_eps,
            lengths=document_lengths(tokens),
            projected=aligned_rows(values, heads.width).copy_(values),
            weights=weights,
            d_out=normal(tokens, heads.output_width),
        )

    def parts(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Splits a matrix with the columns of `projected` into `PARTS`."""
        return projected.split([self.heads.key_heads * width for width in self.heads.widths], 1)


def _named(out: Tensor, *gradients: Tensor) -> Named:
    names = [f"d_{name}" for name in (*PARTS, *DeltaWeights._fields)]
    return {"out": out, **dict(zip(names, gradients, strict=True))}


class OurCore:
    """Both passes on one chunk, as the sublayer launches them, and the sums of weights' terms."""

    def __init__(self, problem: Problem) -> None:
        projected = problem.projected
        lengths = torch.tensor(problem.lengths)
        start = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        self.problem = problem
        self.start = start.to(projected.device, torch.int32)
        self.zeros = Carry.zeros(problem.heads, projected.dtype, projected.device)
        self.kernels = TRITON_KERNELS if projected.is_cuda else REFERENCE_KERNELS

    def __call__(self) -> Named:
        given = self.problem
        inputs = (given.projected, given.weights, self.zeros, self.start, given.heads, given.eps)
        out, _, saved = self.kernels.deltanet_fwd(*inputs)
        d_projected, _, terms = self.kernels.deltanet_bwd(*inputs, saved, given.d_out, self.zeros)
        return _named(out, *given.parts(d_projected), *[term.sum(0) for term in terms])


class FlaForm(NamedTuple):
    """One way to call fla."""

    conv: str  # "triton", "gluon", or causal-conv1d's: "cuda", and "mix" for its backward alone
    rule: str  # "recomputing", "keeping" its intermediates, or "FlashQLA", which fuses no gate

    def __str__(self) -> str:
        return f"fla, {self.conv} convolution, {self.rule}"

    @property
    def optional(self) -> bool:
        """Whether it needs more than Triton's own language, and so may not run on every machine."""
        return self.conv != "triton" or self.rule == "FlashQLA"


def fla_forms() -> list[FlaForm]:
    convs = ["triton", "gluon"]
    if find_spec("causal_conv1d"):
        convs += ["cuda", "mix"]
    rules = ["recomputing", "keeping"]
    if find_spec("flash_qla"):
        rules.append("FlashQLA")
    return [FlaForm(conv, rule) for conv, rule in product(convs, rules)]


@contextmanager
def _on_gluon() -> Iterator[None]:
    """Turns on fla's Gluon convolution. It declines if a process group exists, as ours does."""
    with (
        patch.dict(os.environ, FLA_CONV_GLUON="1"),
        patch("torch.distributed.is_initialized", lambda: False),
    ):
        yield


class FlaCore:
    """Both passes on fla's kernels.

    Each part is a contiguous tensor of its own, as in fla's layer, so nothing is split or joined
    while it is timed. Whatever follows from the documents' lengths is ready beforehand.
    """

    def __init__(self, problem: Problem, form: FlaForm) -> None:
        from fla.ops.utils import prepare_chunk_indices

        def leaf(tensor: Tensor) -> Tensor:
            return tensor.clone(memory_format=torch.contiguous_format).requires_grad_()

        heads = problem.heads
        conv, *others = problem.weights
        filters = conv.squeeze(1).split([heads.key_heads * width for width in heads.widths[:3]])
        self.problem = problem
        self.form = form
        self.parts = [leaf(part[None]) for part in problem.parts(problem.projected)]
        self.filters = [leaf(each) for each in filters]
        self.weights = [leaf(each) for each in others]

        lengths = torch.tensor([0, *problem.lengths])
        on_host = lengths.cumsum(0)
        on_device = on_host.to(conv.device)
        self.documents = {
            "cu_seqlens": on_device,
            "cu_seqlens_cpu": on_host,
            "chunk_indices": prepare_chunk_indices(on_device, FLA_CHUNK, cu_seqlens_cpu=on_host),
        }
        numbers = torch.repeat_interleave(lengths[1:])
        self.seq_idx = numbers[None].to(conv.device, torch.int32)

    def _forward(self) -> Tensor:
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.modules.norm.fused_norm_gate import rms_norm_gated
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        heads = self.problem.heads
        *qkv, z, b, a = self.parts
        a_log, dt_bias, gain = self.weights
        convolve = partial(
            causal_conv1d,
            activation="silu",
            backend="triton" if self.form.conv == "gluon" else self.form.conv,
            seq_idx=self.seq_idx,
            **self.documents,
        )
        q, k, v = (convolve(x, taps)[0] for x, taps in zip(qkv, self.filters, strict=True))
        if self.form.rule == "FlashQLA":  # fla turns to it by itself for a call like this.
            gates = {"g": -a_log.float().exp() * F.softplus(a.float() + dt_bias)}
            gates["beta"] = b.sigmoid()
        else:
            gates = {
                "g": a,
                "A_log": a_log,
                "dt_bias": dt_bias,
                "use_gate_in_kernel": True,
                "beta": b,
                "use_beta_sigmoid_in_kernel": True,
            }
        reads, _ = chunk_gated_delta_rule(
            q=q.unflatten(2, (-1, heads.key_size)),
            k=k.unflatten(2, (-1, heads.key_size)),
            v=v.unflatten(2, (-1, heads.value_size)),
            use_qk_l2norm_in_kernel=True,
            disable_recompute=self.form.rule == "keeping",
            **gates,
            **self.documents,
        )
        out = rms_norm_gated(reads, z.view_as(reads), gain, None, eps=self.problem.eps)
        return out.view_as(self.problem.d_out)

    def __call__(self) -> tuple[Tensor, ...]:
        """Returns the output, and the gradients of the parts, the filters and the other weights."""
        leaves = [*self.parts, *self.filters, *self.weights]
        with _on_gluon() if self.form.conv == "gluon" else nullcontext():
            out = self._forward()
            return out.detach(), *torch.autograd.grad(out, leaves, self.problem.d_out)

    def named(self) -> Named:
        out, *gradients = self()
        d_parts = gradients[: len(PARTS)]
        d_filters = gradients[len(PARTS) : -len(self.weights)]
        return _named(out, *d_parts, torch.cat(d_filters), *gradients[-len(self.weights) :])


def check_agreement(ours: Named, theirs: Named, peer: str) -> dict[str, float]:
    """Returns each result's RMS difference over its RMS value, and fails if any is too large."""
    differences = {}
    for name, tensor in ours.items():
        wanted = theirs[name].float().flatten()
        differences[name] = float((tensor.float().flatten() - wanted).norm() / wanted.norm())
    # Written so that a NaN fails too.
    if not all(difference <= TOLERANCE for difference in differences.values()):
        raise RuntimeError(f"ours and '{peer}' differ by more than {TOLERANCE}: {differences}")
    return differences


def _beside_fla(bench: Bench, ours: OurCore) -> tuple[dict[str, Any], float]:
    """Compares the results of each form of fla with ours, and times and profiles both."""
    results = ours()
    cores = {}
    differences = {}
    failed = {}
    for form in fla_forms():
        name = str(form)
        core = FlaCore(ours.problem, form)
        try:
            theirs = core.named()
        except Exception as error:
            if not form.optional:
                raise
            failed[name] = failure(error)
            continue
        if not REHEARSAL:
            differences[name] = check_agreement(results, theirs, name)
        cores[name] = core

    eager = {f"{name}, no graph": lambda core=core: core for name, core in cores.items()}
    graphs = {name: partial(bench.bare_graph, core, shared=False) for name, core in cores.items()}
    replay = bench.bare_graph(ours)
    details, speed = beside(bench, replay, eager | graphs, optional=graphs)
    details["arms"] |= failed
    details["differences"] = differences
    details["profile"] = profile(replay)
    details["fla_profile"] = {name: profile(core) for name, core in cores.items()}
    return details, speed


def delta_core(bench: Bench, shape: Shape) -> tuple[dict[str, Any], float | None]:
    """Returns the details, and on a GPU our speed over that of fla's fastest form."""
    ours = OurCore(Problem.of(bench, shape))
    details = {"link": "none needed", "documents": ours.problem.lengths}
    if not bench.gpu:
        return details | {"arms": bench.in_turns({"ours": ours})}, None
    compared, speed = _beside_fla(bench, ours)
    return details | compared, speed
