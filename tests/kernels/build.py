"""Compiles every kernel for one architecture with no GPU, and prints a JSON line of resources for each.

Run as `python -m tests.kernels.build sm_90`. Add `all` to try every tile on every kind of call, and not only on the
hardest.
"""

import json
import sys
from functools import partial

import torch
import triton
from triton.runtime.jit import JITFunction

from domino_triton.kernels import (
    activations,
    adam,
    attention,
    attention_tiles,
    cards,
    fp8_matmul,
    grouped,
    matmul,
    routing,
)
from domino_triton.kernels.activations import Activation
from domino_triton.kernels.add_norm import Branch, Norm
from domino_triton.kernels.attention_tiles import Tiles
from domino_triton.kernels.epilogues import Accumulate, Activate, ActivateGradient, Bias, LowRank
from domino_triton.kernels.fp8 import Amax, Fp8Tensor
from domino_triton.kernels.heads import HeadLayout, Span, row_statistics
from domino_triton.kernels.randomness import Dropout
from domino_triton.kernels.rotary import CosSin, HeadNorm
from domino_triton.kernels.suite import triton_suite
from domino_triton.scheduler.emulated import hold_sms
from tests.kernels.targets import TARGETS, resources

KEY = Dropout(0.1, torch.zeros(66, dtype=torch.int32), 1)


def compile_instead_of_running(target):
    class Driver:
        get_current_target = staticmethod(lambda: target.compiler)
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device=None: 0)

    class NeverLaunched:
        def __getitem__(self, grid):
            return lambda *arguments, **options: None

    def report(self, *args, grid, warmup, run=JITFunction.run, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        constants = [a for a, p in zip(args, self.params, strict=False) if p.is_constexpr]
        print(
            json.dumps(resources(kernel) | {"case": f"{constants} {list(options.values())}"}),
            flush=True,
        )
        return NeverLaunched()

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = report
    cards.of = lambda device: target.card


def matmuls(dtype, tile, every):
    x, total = torch.empty(512, 512, dtype=dtype), torch.empty(512, 512)
    wide, gelu, swiglu = x.new_empty(512, 1024), Activation("gelu_tanh"), Activation("silu", True)
    matmul.matmul(x, x.new_empty(1024, 512).T, x, Activate(swiglu, wide), tile)
    matmul.matmul(x.T, x, total, Accumulate(total), tile)
    if every:
        matmul.matmul(x, x.T, x, Bias(x[0]), tile)
        matmul.matmul(x, x.T, x, Activate(gelu, x.clone(), x[0]), tile)
        matmul.matmul(x, x, x, ActivateGradient(gelu, x.clone()), tile)
        matmul.matmul(x, x, wide, ActivateGradient(swiglu, wide.clone()), tile)
        matmul.matmul(x.T, x, x, Accumulate(total), tile)
        matmul.matmul(x.T, x, total, Accumulate(None), tile)
        low, up = x.new_empty(512, 48), x.new_empty(1024, 48)
        matmul.matmul(x, x.T, x, Bias(None, LowRank(low, up[:512].T)), tile)
        matmul.matmul(
            x, x.new_empty(1024, 512).T, x, Activate(swiglu, wide, None, LowRank(low, up.T)), tile
        )
        matmul.matmul(
            x, x, wide, ActivateGradient(swiglu, wide.clone(), LowRank(low, x[:48])), tile
        )


def in_fp8(dtype, tile, every, n=1024, fast_sum=True):
    """By default, a forward pass's epilogue is built only with a fast sum, and a weight's gradient only without."""
    x, total, swiglu = torch.empty(n, n, dtype=dtype), torch.empty(n, n), Activation("silu", True)
    wide, (a, b) = (
        x.new_empty(n, 2 * n),
        (Fp8Tensor.empty(rows, n, x.device) for rows in (n, 2 * n)),
    )
    narrow_peaks, wide_peaks = (Amax.zeros(n, width, x.device) for width in (n, 2 * n))
    multiply = partial(fp8_matmul.matmul, a, tile=tile, fast_sum=fast_sum)
    low, up = x.new_empty(n, 48), x.new_empty(2 * n, 48)
    multiply(a, wide, ActivateGradient(swiglu, wide.clone()), wide_peaks)
    if every or (tile is None and fast_sum):
        multiply(b, x, Activate(swiglu, wide), narrow_peaks)
    if every or (tile is None and not fast_sum):
        multiply(a, total, Accumulate(total))
    if every:
        gelu = Activation("gelu_tanh")
        multiply(a, x)
        multiply(a, x, Bias(x[0]))
        multiply(a, x, Activate(gelu, x.clone(), x[0]), narrow_peaks)
        multiply(a, x, ActivateGradient(gelu, x.clone()), narrow_peaks)
        multiply(a, x, Accumulate(total))
        multiply(a, total, Accumulate(None))
        multiply(a, x, Bias(None, LowRank(low, up[:n].T)))
        multiply(b, x, Activate(swiglu, wide, None, LowRank(low, up.T)))
        multiply(a, wide, ActivateGradient(swiglu, wide.clone(), LowRank(low, x[:48])))


def casts():
    x, suite = torch.empty(256, 4096, dtype=torch.bfloat16), triton_suite()
    rows, norm = suite.fp8_quantize(x, True, True)[0], Norm(x[0], None, 1e-5, False)
    suite.fp8_quantize(rows, False, True)
    suite.add_norm_fwd([x], rows, None, None, x, x, norm)
    suite.add_norm_bwd([x], x, x, None, x, norm, fp8=rows)


def adam_step():
    table, one = adam.Table([adam.Entry(*[16] * 8)], torch.bfloat16, "cpu"), torch.ones(())
    options = {
        "betas": (0.9, 0.95),
        "eps": 1e-8,
        "decay": 0.1,
        "decoupled": True,
        "amsgrad": False,
        "maximize": False,
    }
    adam.step(table, adam.AdamSettings(rate=one, **options), one.bool(), one)


def attentions(dtype, heads, rows, dropout, every):
    packed, start = (
        torch.empty(rows, heads.width, dtype=dtype),
        torch.empty(rows, dtype=torch.int32),
    )
    span, lse = Span(0, rows, rows, rows, start, start), row_statistics(packed, heads)
    for shapes in list(zip(*attention_tiles.tiles(packed, heads, dropout), strict=True))[
        : None if every else 1
    ]:
        forward = attention.attention_fwd(packed, lse, heads, span, dropout, Tiles(*shapes))
        attention.attention_bwd(
            packed, lse, forward, forward[0], lse, heads, span, dropout, Tiles(*shapes)
        )


def experts(dtype, hidden, width, count, k, every):
    x, up = (
        torch.empty(256, hidden, dtype=dtype),
        torch.empty(count, 2 * width, hidden, dtype=dtype),
    )
    down, total = x.new_empty(count, hidden, width), torch.empty(up.shape)
    groups = routing.ExpertGroups.of(
        routing.router_fwd(x, x.new_empty(count, hidden), x[:, 0].bool(), k, True)
    )
    for tile in grouped.tiles(x, down)[: None if every else 1]:
        wide, narrow = grouped.grouped_up_fwd(x, up, groups, "silu", tile)
        grouped.grouped_activation_bwd(x, down, groups, "silu", wide, tile)
        grouped.grouped_scatter_matmul(narrow, down.mT, groups, x.new_empty(256, k, hidden), tile)
        grouped.grouped_weight_gradient(wide, x, groups, True, total, total, tile)
        if every:
            grouped.grouped_scatter_matmul(wide, up, groups, x.new_empty(256, k, hidden), tile)
            grouped.grouped_weight_gradient(x, narrow, groups, False, None, down, tile)


def row_kernels(dtype):
    suite, heads, ids = (
        triton_suite(),
        HeadLayout(4, 128, 4, 1.0),
        torch.zeros(64, dtype=torch.int64),
    )
    for hidden, dropout, centred in (5120, KEY, True), (8192, None, False):
        x = torch.empty(64, hidden, dtype=dtype)
        norm = Norm(x[0], x[0] if centred else None, 1e-5, centred)
        suite.add_norm_fwd([x], x, x[0], dropout, x, x, norm)
        suite.add_norm_bwd([x], x, x, dropout, x, norm)
    y = torch.empty(64, 5376, dtype=dtype)
    branch = Branch(norm := Norm(y[0], None, 1e-6, False, 1.0), 0.5, [y])
    suite.add_norm_fwd([y], y, None, None, y, y, norm, branch)
    suite.add_norm_bwd([y], y, y, None, y, norm, branch)
    packed, table, by_head = (
        x[:, : heads.width],
        torch.empty(64, 128),
        HeadNorm(x[0], x[0], 1e-6, x),
    )
    over_all = by_head._replace(widths=(4096, 1024), squares=table, dots=table)
    suite.qk_norm_sums(packed, CosSin(table[:, :96]), heads, over_all._replace(dots=None), True)
    for backward in False, True:
        suite.apply_rotary(packed, CosSin(table), heads, by_head, backward)
        suite.apply_rotary(
            packed, CosSin(table[:, :64], interleaved=True), heads, over_all, backward
        )
        activations.apply_activation(Activation("silu", True), x, x, x if backward else None)
    lse = suite.cross_entropy_fwd(x, ids)[0]
    suite.cross_entropy_bwd(x, ids, lse, lse)
    suite.cross_entropy_bwd(
        x, ids, lse, lse, 0.5, suite.cross_entropy_fwd(x, ids, 0.5, True, 0.1).unbind()[:2], 0.1
    )
    suite.apply_dropout(x, x, KEY, 0, True)
    suite.sum_rows(x, x[0].float(), x[0])
    suite.scatter_rows(x, ids, x.float())


def main(architecture, every):
    compile_instead_of_running(TARGETS[architecture])
    card = cards.of(None)
    each_tile = every or card.like != "H100"  # The H100's are many, and its GPU tests run them all.
    for index, tile in enumerate(matmul.tiles(card, 2, card.tma)[: None if each_tile else 1]):
        matmuls(torch.bfloat16, tile, every or not index)
    matmuls(torch.float16, None, every)
    matmuls(torch.float32, None, False)
    if card.fp8:
        in_runs = card.like in (
            "H100",
            "L40S",
        )  # These move a long sum into fp32, with tiles of their own.
        for fast_sum in True, False:
            others = fp8_matmul.tiles(card, False, card.tma, in_runs=in_runs and not fast_sum)[1:]
            for tile in [None, *others] if each_tile else [None]:
                in_fp8(torch.bfloat16, tile, every, fast_sum=fast_sum)
        casts()
    if card.fp8 and every:
        in_fp8(torch.float16, None, every)
        in_fp8(torch.float32, None, every)
        in_fp8(torch.bfloat16, None, every, 515)
    adam_step()
    attentions(torch.bfloat16, HeadLayout(4, 128, 4, 0.1), 256, None, each_tile)
    attentions(torch.bfloat16, HeadLayout(32, 64, 4, 0.1), 16384, None, every)
    attentions(torch.float16, HeadLayout(2, 80, 1, 0.1), 256, KEY, False)
    attentions(torch.bfloat16, HeadLayout(2, 256, 1, 0.1, cap=50.0), 256, None, every)
    attentions(torch.float32, HeadLayout(2, 64, 1, 0.1), 256, None, False)
    row_kernels(torch.bfloat16)
    hold_sms(16, 1e-3, "cpu")
    experts(torch.bfloat16, 2048, 192, 128, 8, every)
    if every:
        attentions(torch.bfloat16, HeadLayout(4, 256, 4, 0.1), 256, None, every)
        attentions(torch.bfloat16, HeadLayout(4, 128, 2, 0.1, cap=50.0), 256, None, every)
        experts(torch.bfloat16, 4096, 1792, 8, 2, every)
        experts(torch.float16, 2048, 464, 60, 4, every)
        experts(torch.bfloat16, 100, 35, routing.MAX_EXPERTS, 3, every)
        experts(torch.bfloat16, 2048, 1408, 1, 1, every)
        experts(torch.float32, 256, 64, 128, 8, every)


if __name__ == "__main__":
    main(sys.argv[1], "all" in sys.argv)
