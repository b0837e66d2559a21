"""Compiles every kernel for one architecture with no GPU, and prints its resources as JSON lines.

Run as `python -m tests.kernels.build sm_90`. Add `all` to try every tile on every kind of call, and
not only on the hardest.
"""

import json
import sys
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
import triton
from triton.runtime.jit import JITFunction

from domino_triton.kernels import (
    adam,
    attention,
    attention_tiles,
    cards,
    deltanet,
    fp8_matmul,
    grouped,
    grouped_factors,
    grouped_fp8,
    grouped_gradient,
    grouped_tiles,
    matmul,
    muon,
    nf4,
    nf4_quantize,
    randomness,
    reductions,
    routing,
)
from domino_triton.kernels.activations import Activation
from domino_triton.kernels.add_norm import Branch, Norm
from domino_triton.kernels.attention_tiles import AttentionTiles
from domino_triton.kernels.cross_entropy import LogitScale
from domino_triton.kernels.delta_heads import Carry, DeltaHeads, DeltaWeights
from domino_triton.kernels.epilogues import (
    Accumulate,
    Activate,
    ActivateGradient,
    Bias,
    LowRank,
    Rotate,
)
from domino_triton.kernels.fp8 import Amax, Fp8Tensor
from domino_triton.kernels.fp8_sums import Fp8Blocks
from domino_triton.kernels.fused_epilogue import rotates_in_tile
from domino_triton.kernels.gating import Gating
from domino_triton.kernels.heads import (
    HeadLayout,
    PromptRanges,
    Span,
    kv_gradient_sums,
    row_statistics,
)
from domino_triton.kernels.limits import MatmulLimit
from domino_triton.kernels.operands import aligned_rows
from domino_triton.kernels.randomness import Dropout
from domino_triton.kernels.rotary import CosSin, HeadNorm, ValueStep
from domino_triton.kernels.rotary_epilogue import HEAD_SIZES
from domino_triton.kernels.routing import RouterRule
from domino_triton.kernels.sampling import Noise
from domino_triton.kernels.suite import triton_suite
from domino_triton.scheduler.emulated import hold_sms
from tests.kernels.targets import TARGETS, resources

SILU = Gating("silu")
GPT_OSS = Gating("silu", True, (1.702, 7.0))
GROUPED_SIGMOID = RouterRule(8, True, "sigmoid", 8, 4, 2.5)
KEY = Dropout(0.1, torch.zeros(66, dtype=torch.int32), 1)
GELU = Activation("gelu_tanh")
SWIGLU = Activation("silu", gated=True)
DEEPSEEK = HeadLayout(4, 192, 1, 0.1, value_size=128, tail_size=64)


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
        case = f"{constants} {list(options.values())}"
        print(json.dumps(resources(kernel) | {"case": case}), flush=True)
        return NeverLaunched()

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = report
    cards.of = lambda device: target.card


def matmuls(dtype, tile, every):
    x = torch.empty(512, 512, dtype=dtype)
    total = torch.empty(512, 512)
    pre = x.new_empty(512, 1024)
    gate_and_up = x.new_empty(1024, 512).T
    multiply = partial(matmul.matmul, tile=tile)
    multiply(x, gate_and_up, x, Activate(SWIGLU, pre))
    multiply(x.T, x, total, Accumulate(total))
    if not every:
        return
    multiply(x, x.T, x, Bias(x[0]))
    multiply(x, x.T, x, Activate(GELU, x.clone(), x[0]))
    multiply(x, x, x, ActivateGradient(GELU, x.clone()))
    multiply(x, x, pre, ActivateGradient(SWIGLU, pre.clone()))
    multiply(x.T, x, x, Accumulate(total))
    multiply(x.T, x, total, Accumulate(None))
    limit = torch.empty((), dtype=torch.int32)
    multiply(x, x.T, x, Bias(limit=MatmulLimit(limit)))
    multiply(x, x, x, Accumulate(total, MatmulLimit(limit)))
    multiply(x.T, x, total, Accumulate(total, MatmulLimit(limit, summed=True)))
    low = x.new_empty(512, 48)
    up = x.new_empty(1024, 48)
    multiply(x, x.T, x, Bias(None, LowRank(low, up[:512].T)))
    multiply(x, gate_and_up, x, Activate(SWIGLU, pre, None, LowRank(low, up.T)))
    multiply(x, x, pre, ActivateGradient(SWIGLU, pre.clone(), LowRank(low, x[:48])))


def fp8_matmuls(dtype, tile, every, n=1024, fast_sum=True):
    """By default, a forward epilogue is built with a fast sum, and a weight's gradient without."""
    x = torch.empty(n, n, dtype=dtype)
    total = torch.empty(n, n)
    pre = x.new_empty(n, 2 * n)
    a = Fp8Tensor.empty(n, n, x.device)
    gate_and_up = Fp8Tensor.empty(2 * n, n, x.device)
    amax = Amax.zeros(n, n, x.device)
    pre_amax = Amax.zeros(n, 2 * n, x.device)
    multiply = partial(fp8_matmul.fp8_matmul, a, tile=tile, fast_sum=fast_sum)
    multiply(a, pre, ActivateGradient(SWIGLU, pre.clone()), pre_amax)
    if every or (tile is None and fast_sum):
        multiply(gate_and_up, x, Activate(SWIGLU, pre), amax)
    if every or (tile is None and not fast_sum):
        multiply(a, total, Accumulate(total))
    if not every:
        return
    multiply(a, x)
    multiply(a, x, Bias(x[0]))
    multiply(a, x, Activate(GELU, x.clone(), x[0]), amax)
    multiply(a, x, ActivateGradient(GELU, x.clone()), amax)
    multiply(a, x, Accumulate(total))
    multiply(a, total, Accumulate(None))
    low = x.new_empty(n, 48)
    up = x.new_empty(2 * n, 48)
    multiply(a, x, Bias(None, LowRank(low, up[:n].T)))
    multiply(gate_and_up, x, Activate(SWIGLU, pre, None, LowRank(low, up.T)))
    multiply(a, pre, ActivateGradient(SWIGLU, pre.clone(), LowRank(low, x[:48])))


class QKV(NamedTuple):
    """A kind of projection with the rotary epilogue."""

    size: int
    columns: int  # that rotate
    norm: bool = False
    bias: bool = False
    adapted: bool = False
    interleaved: bool = False
    vectors: torch.dtype = torch.bfloat16  # Under autocast, biases and gains are fp32.


def qkv_kinds(every):
    """By default Llama's, Qwen2's, and Qwen3's with an adapter."""
    if not every:
        return [QKV(128, 128), QKV(128, 128, bias=True), QKV(128, 128, norm=True, adapted=True)]
    both = False, True
    kinds = [QKV(size, size, *flags) for size in HEAD_SIZES for flags in product(both, repeat=3)]
    kinds += [kind._replace(vectors=torch.float32) for kind in kinds if kind.norm or kind.bias]
    for columns, adapted in product((128, 64), both):  # ERNIE's and GLM's
        kinds.append(QKV(128, columns, bias=columns == 64, adapted=adapted, interleaved=True))
    return [*kinds, QKV(128, 64, norm=True, bias=True)]


def rotating_matmuls(tile, every, in_fp8):
    x = torch.empty(512, 1024, dtype=torch.bfloat16)
    for kind in qkv_kinds(every):
        heads = HeadLayout(4, kind.size, 2, 1.0)
        weight = x.new_empty(heads.width, 1024)
        out = x.new_empty(512, heads.width)
        vector = torch.empty(heads.width, dtype=kind.vectors)
        epilogue = Rotate(
            CosSin(torch.empty(512, kind.columns), kind.interleaved),
            heads,
            HeadNorm(vector, vector, 1e-6, out[:, : 6 * kind.size]) if kind.norm else None,
            vector if kind.bias else None,
            LowRank(x[:, :48], weight[:, :48].T) if kind.adapted else None,
        )
        if not rotates_in_tile(out, epilogue, tile, in_fp8):
            continue
        if in_fp8:
            operands = [Fp8Tensor.empty(*each.shape, x.device) for each in (x, weight)]
            fp8_matmul.fp8_matmul(*operands, out, epilogue, fast_sum=True, tile=tile)
        else:
            matmul.matmul(x, weight.T, out, epilogue, tile)


def rotations(card, every):
    """The default tiles, or with `every` all tiles on all kinds of projection."""
    for in_fp8 in (False, True) if card.fp8 else (False,):
        tiles = (
            fp8_matmul.tiles(card, False, card.tma) if in_fp8 else matmul.tiles(card, 2, card.tma)
        )
        for tile in tiles if every else tiles[:1]:
            rotating_matmuls(tile, every, in_fp8)


def fp8_casts():
    suite = triton_suite()
    x = torch.empty(256, 4096, dtype=torch.bfloat16)
    norm = Norm(x[0], None, 1e-5, centred=False)
    rowwise, _ = suite.fp8_quantize(x, rows=True, columns=True)
    suite.fp8_quantize(rowwise, rows=False, columns=True)
    suite.add_norm_fwd([x], rowwise, residual=x, joined=x, norm=norm)
    suite.add_norm_bwd([x], x, x, d_joined=x, norm=norm, fp8=rowwise)


def fp8_sums():
    suite = triton_suite()
    x = torch.empty(256, 8192, dtype=torch.bfloat16)
    blocks = Fp8Blocks.empty(*x.shape, x.device)
    suite.quantize_partial(x, blocks)
    suite.sum_partials(blocks, x[:32])


def adam_step():
    table = adam.Table([adam.Entry(*[16] * 8)], torch.bfloat16, "cpu")
    one = torch.ones(())
    settings = adam.AdamSettings(
        rate=one,
        betas=(0.9, 0.95),
        eps=1e-8,
        decay=0.1,
        decoupled=True,
        amsgrad=False,
        maximize=False,
    )
    adam.step(table, settings, one.bool(), one)


def muon_step():
    table = muon.Table([muon.Entry(*[16] * 6)], "cpu")
    directions = torch.empty(16, dtype=torch.bfloat16)
    one = torch.ones(())
    muon.momentum_step(table, directions, 0.95, True, one.bool(), one)
    muon.update(table, directions, one, 0.1, one.bool())


def attentions(dtype, heads, rows, dropout, every, sinks=False, windowed=None):
    """With a `windowed` of True or False, the call has shared prompts."""
    packed = torch.empty(rows, heads.width, dtype=dtype)
    start = torch.empty(rows, dtype=torch.int32)
    prompts = None if windowed is None else PromptRanges(start, start, windowed)
    span = Span(0, rows, rows, rows, start, start, prompts=prompts)
    lse = row_statistics(packed, heads)
    shared = (heads, span, dropout, packed[0] if sinks else None)
    terms = lse if sinks else None
    candidates = attention_tiles.tile_candidates(packed, heads, dropout, prompts is not None)
    sets = [AttentionTiles(*tiles) for tiles in zip(*candidates, strict=True)]
    for tiles in sets if every else sets[:1]:
        forward = attention.attention_fwd(packed, lse, *shared, tiles)
        attention.attention_bwd(packed, lse, forward, forward[0], lse, *shared, terms, tiles)


def chunk_attentions(dtype, heads, shared=False):
    packed = torch.empty(256, heads.width, dtype=dtype)
    kv = torch.empty(512, heads.kv_width, dtype=dtype)
    start = torch.empty(512, dtype=torch.int32)
    prompts = PromptRanges(start, start, False) if shared else None
    span = Span(256, 512, 512, 512, start, start, prompts=prompts)
    forward = attention.chunk_attention_fwd(packed, kv, heads, span)
    sums = kv_gradient_sums(kv, heads)
    attention.chunk_attention_bwd(packed, kv, forward, forward[0], sums, heads, span)


def deltanets(dtype, heads, rows=2048):
    projected = aligned_rows(torch.empty(rows, 0, dtype=dtype), heads.width)
    conv = projected.new_empty(heads.channels, 1, heads.conv_size)
    weights = DeltaWeights(conv, conv, conv, conv)
    carry = Carry.empty(heads, dtype, "cpu")
    arguments = (projected, weights, carry, torch.empty(rows, dtype=torch.int32), heads, 1e-6)
    out, _, saved = deltanet.deltanet_fwd(*arguments)
    deltanet.deltanet_bwd(*arguments, saved, out, carry)


def decoding():
    suite = triton_suite()
    for dtype, heads, rows, sinks in [
        (torch.bfloat16, HeadLayout(32, 64, 4, 0.1), 256, True),
        (torch.bfloat16, HeadLayout(4, 128, 4, 0.1), 16, False),
        (torch.float16, HeadLayout(2, 256, 1, 0.1, cap=50.0), 16, False),
        (torch.bfloat16, HeadLayout(8, 512, 8, 1.0), 16, False),
        (torch.bfloat16, DEEPSEEK, 16, False),
        (torch.float32, HeadLayout(2, 128, 1, 0.1), 16, False),
    ]:
        packed = torch.empty(rows, heads.width, dtype=dtype)
        cache = packed.new_empty(512, heads.kv_width)
        visible = torch.empty(rows, 4, dtype=torch.int32)
        suite.decode_attention(packed, [cache, cache], visible, heads, packed[0] if sinks else None)

    heads = DeltaHeads(16, 2, 128, 128)
    recent = torch.empty(16, heads.conv_size, heads.width, dtype=torch.bfloat16)
    scores = torch.empty(16, 4096)
    suite.decode_deltanet(recent, DeltaWeights(*[recent] * 4), scores, scores.bool(), heads, 1e-6)
    suite.draw_tokens(scores, scores, Noise(*[scores.long()] * 3), 0)


def experts(dtype, hidden, width, count, rule, every, gating=SILU, in_fp8=False, adapted=False):
    """gpt-oss's gating comes with its biases, and sigmoid scores with a selection bias."""
    x = torch.empty(256, hidden, dtype=dtype)
    up = x.new_empty(count, 2 * width, hidden)
    down = x.new_empty(count, hidden, width)
    bias = x.new_empty(count, 2 * width) if gating.clamp else None
    total = torch.empty(up.shape)
    out = x.new_empty(256, rule.top_k, hidden)
    routed = routing.router_fwd(
        x,
        x.new_empty(count, hidden),
        x[:, 0].bool(),
        rule,
        x.new_empty(count) if gating.clamp else None,
        torch.empty(count) if rule.score == "sigmoid" else None,
    )
    groups = routing.ExpertGroups.of(routed.experts, routed.weights, range(count))
    reductions.sum_terms(out, routed.experts > 0)
    # An adapter of rank 16, whose gate and up have twice that.
    terms = [
        LowRank(x.new_empty(len(groups.order), rank), b)
        for rank, b in (
            (32, x.new_empty(count, 2 * width, 32).mT),
            (16, x.new_empty(count, 16, width)),
            (16, x.new_empty(count, hidden, 16).mT),
        )
    ]
    if in_fp8:
        fp8_experts(x, up, down, groups, gating, bias, every, terms)
        return
    tiles = grouped_tiles.tiles(x, down)
    for tile in tiles if every else tiles[:1]:
        pre, activated = grouped.grouped_up_fwd(x, up, groups, gating, bias, dtype, tile=tile)
        grouped.grouped_activation_bwd(x, down, groups, gating, pre, tile=tile)
        grouped.grouped_scatter_matmul(activated, down.mT, groups, out, tile=tile)
        grouped_gradient.grouped_weight_gradient(pre, x, groups, True, total, total, tile)
        if every:
            grouped.grouped_scatter_matmul(pre, up, groups, out, tile=tile)
            grouped_gradient.grouped_weight_gradient(x, activated, groups, False, None, down, tile)
        if every or adapted:
            grouped.grouped_up_fwd(x, up, groups, gating, bias, dtype, terms[0], tile)
            grouped.grouped_activation_bwd(x, down, groups, gating, pre, terms[1], tile)
            grouped.grouped_scatter_matmul(activated, down.mT, groups, out, False, terms[2], tile)
    if every or adapted:
        factor = x.new_empty(count, 32, hidden)
        low = grouped_factors.grouped_factor_matmul(x, factor.mT, groups, True)
        grouped_factors.grouped_factor_matmul(pre, terms[0].b.mT, groups, False)
        grouped_factors.grouped_factor_gradient(x, low, groups, True)
        grouped_factors.grouped_factor_gradient(activated, terms[1].a, groups, False)
        term = LowRank(low[: len(x)], x.new_empty(count, 32).T)
        routing.router_fwd(x, x.new_empty(count, hidden), x[:, 0].bool(), rule, None, None, term)


def fp8_experts(x, up, down, groups, gating, bias, every, terms):
    def stack(like):
        rows = Fp8Tensor.empty(len(like) * like.shape[1], like.shape[2], x.device)
        return Fp8Tensor(*(each.unflatten(0, like.shape[:2]) for each in vars(rows).values()))

    rows = Fp8Tensor.empty(*x.shape, x.device)
    total = torch.empty(up.shape)
    out = x.new_empty(len(x), groups.k, x.shape[1])
    _, gathered = grouped_fp8.grouped_fp8_quantize(x, groups, True, False, True)
    tiles = grouped_tiles.tiles(rows, stack(up))
    for tile in tiles if every else tiles[:1]:
        pre, _ = grouped.grouped_up_fwd(rows, stack(up), groups, gating, bias, x.dtype, tile=tile)
        grouped.grouped_activation_bwd(rows, stack(down.mT), groups, gating, pre, tile=tile)
        by_rows, transposed = grouped_fp8.grouped_fp8_quantize(pre, groups, False, True, True)
        for fast_sum in True, False:
            grouped.grouped_scatter_matmul(by_rows, stack(up.mT), groups, out, fast_sum, tile=tile)
        if every:
            grouped.grouped_up_fwd(rows, stack(up), groups, gating, bias, x.dtype, terms[0], tile)
            grouped.grouped_activation_bwd(
                rows, stack(down.mT), groups, gating, pre, terms[1], tile
            )
            grouped.grouped_scatter_matmul(by_rows, stack(up.mT), groups, out, True, terms[2], tile)
        grouped_gradient.grouped_fp8_weight_gradient(
            transposed, gathered, groups, total, total, tile
        )


def nf4_kernels():
    floats = torch.empty(2, 256)
    codes = torch.empty(2, 64, 128, dtype=torch.uint8)
    double = nf4.Nf4Values(codes, codes[..., :4], floats, floats, floats, floats)
    single = nf4.Nf4Values(codes, codes[..., :4].float(), floats)
    nf4.nf4_expand(double, 0, 512, torch.empty(2, 64, 256, dtype=torch.bfloat16))
    nf4.nf4_expand(double, 37, 331, torch.empty(2, 64, 163, dtype=torch.float16))
    nf4.nf4_expand(single, 0, 512, torch.empty(2, 64, 256))
    nf4_quantize.quantize_blocks(torch.empty(2, 4096, dtype=torch.bfloat16))
    randomness.uniform(torch.tensor(1), 1, torch.arange(64), range(4096))


def row_kernels(dtype):
    suite = triton_suite()
    for hidden, dropout, centred in (5120, KEY, True), (8192, None, False):
        x = torch.empty(64, hidden, dtype=dtype)
        norm = Norm(x[0], x[0] if centred else None, 1e-5, centred)
        suite.add_norm_fwd([x], x, x[0], dropout, x, x, norm)
        suite.add_norm_bwd([x], x, x, dropout, x, norm)
    y = torch.empty(64, 5376, dtype=dtype)
    norm = Norm(y[0], None, 1e-6, centred=False, offset=1.0)
    branch = Branch(norm, 0.5, [y], None, torch.ones(1))
    suite.add_norm_fwd([y], y, residual=y, joined=y, norm=norm, branch=branch)
    suite.add_norm_bwd([y], y, y, d_joined=y, norm=norm, branch=branch)
    z = torch.empty(64, 2816, dtype=dtype)
    gainless = Norm(None, None, 1e-6, False)
    suite.add_norm_fwd([z], z, residual=z, joined=z, norm=gainless)
    suite.add_norm_bwd([z], z, z, d_joined=z, norm=gainless)

    heads = HeadLayout(4, 128, 4, 1.0)
    packed = x[:, : heads.width]
    table = torch.empty(64, 128)
    interleaved = CosSin(table[:, :64], interleaved=True)
    by_head = HeadNorm(x[0], x[0], 1e-6, x)
    over_all = by_head._replace(widths=(4096, 1024), squares=table, dots=table)
    suite.qk_norm_sums(packed, CosSin(table[:, :96]), heads, over_all._replace(dots=None), True)
    for backward in False, True:
        suite.apply_rotary(packed, CosSin(table), heads, by_head, backward)
        suite.apply_rotary(packed, interleaved, heads, over_all, backward)
        suite.apply_rotary(x, CosSin(table[:, :64], interleaved=True), DEEPSEEK, None, backward)
        for size, from_keys in (256, False), (512, True):
            values = ValueStep(from_keys, 1e-6, table, x)
            suite.apply_rotary(
                x, CosSin(x[:, :size].float()), heads._replace(size=size), by_head, backward, values
            )
        suite.apply_activation(SWIGLU, x, x, x if backward else None)

    ids = torch.zeros(64, dtype=torch.int64)
    lse = suite.cross_entropy_fwd(x, ids)[0]
    suite.cross_entropy_bwd(x, ids, lse, lse)
    limit = torch.empty((), dtype=torch.int32)
    stats = suite.cross_entropy_fwd(x, ids, 0.5, details=True, tanh_scale=0.1, limit=limit)
    suite.cross_entropy_bwd(x, ids, lse, lse, 0.5, (stats[0], stats[1]), 0.1, limit)
    scales = LogitScale(0.5, 0.1), LogitScale(0.5)
    suite.kl_bwd(x, x, *scales, suite.kl_fwd(x, x, *scales, limit), stats, limit)
    suite.apply_dropout(x, x, KEY, 0, add=True)
    suite.sum_rows(x, x[0].float(), x[0])
    suite.scatter_rows(x, ids, x.float())


def main(architecture, every):
    compile_instead_of_running(TARGETS[architecture])
    card = cards.of(None)
    each_tile = every or card.like != "H100"  # The H100's are many, and its GPU tests run them all.
    default, *others = matmul.tiles(card, 2, card.tma)
    matmuls(torch.bfloat16, default, every=True)
    for tile in others if each_tile else []:
        matmuls(torch.bfloat16, tile, every)
    matmuls(torch.float16, None, every)
    matmuls(torch.float32, None, every=False)
    if card.fp8:
        # These move a long sum into fp32, with tiles of their own.
        can_promote = card.like in ("H100", "L40S")
        for fast_sum in True, False:
            _, *others = fp8_matmul.tiles(card, False, card.tma, can_promote and not fast_sum)
            for tile in [None, *others] if each_tile else [None]:
                fp8_matmuls(torch.bfloat16, tile, every, fast_sum=fast_sum)
        fp8_casts()
    if card.fp8 and every:
        fp8_matmuls(torch.float16, None, every)
        fp8_matmuls(torch.float32, None, every)
        fp8_matmuls(torch.bfloat16, None, every, n=515)
    rotations(card, every)
    fp8_sums()
    nf4_kernels()
    adam_step()
    muon_step()
    attentions(torch.bfloat16, HeadLayout(4, 128, 4, 0.1), 256, None, each_tile)
    attentions(torch.bfloat16, HeadLayout(32, 64, 4, 0.1), 16384, None, every, sinks=True)
    attentions(torch.float16, HeadLayout(2, 80, 1, 0.1), 256, KEY, False)
    attentions(torch.bfloat16, HeadLayout(2, 256, 1, 0.1, cap=50.0), 256, None, every)
    attentions(torch.bfloat16, HeadLayout(8, 512, 8, 1.0), 256, None, every)
    attentions(torch.bfloat16, DEEPSEEK, 256, None, every)
    attentions(torch.float32, HeadLayout(2, 64, 1, 0.1), 256, None, False)
    chunk_attentions(torch.bfloat16, HeadLayout(4, 128, 4, 0.1))
    attentions(torch.bfloat16, HeadLayout(4, 128, 4, 0.1), 256, None, every, windowed=True)
    deltanets(torch.bfloat16, DeltaHeads(16, 2, 128, 128))
    deltanets(torch.float16, DeltaHeads(2, 3, 128, 128), rows=2050)
    deltanets(torch.float32, DeltaHeads(16, 1, 128, 128, grouped=True))
    row_kernels(torch.bfloat16)
    decoding()
    hold_sms(16, 1e-3, "cpu")
    experts(torch.bfloat16, 2048, 192, 128, RouterRule(8, True), every, adapted=True)
    experts(torch.bfloat16, 2880, 2880, 32, RouterRule(4, True), every, GPT_OSS)
    if card.fp8:
        experts(torch.bfloat16, 7168, 256, 256, GROUPED_SIGMOID, every, in_fp8=True)
    if card.fp8 and every:
        experts(torch.bfloat16, 2880, 2880, 32, RouterRule(4, True), every, GPT_OSS, in_fp8=True)
    if every:
        attentions(torch.bfloat16, HeadLayout(32, 64, 4, 0.1), 16384, None, every, windowed=False)
        attentions(torch.bfloat16, DEEPSEEK, 256, None, every, windowed=False)
        chunk_attentions(torch.bfloat16, HeadLayout(4, 128, 4, 0.1), shared=True)
        chunk_attentions(torch.bfloat16, DEEPSEEK)
        chunk_attentions(torch.bfloat16, HeadLayout(4, 256, 4, 0.1))
        deltanets(torch.bfloat16, DeltaHeads(2, 2, 64, 64))
        deltanets(torch.bfloat16, DeltaHeads(3, 2, 96, 72), rows=100)
        attentions(torch.bfloat16, HeadLayout(4, 256, 4, 0.1), 256, None, every)
        attentions(torch.bfloat16, HeadLayout(4, 128, 2, 0.1, cap=50.0), 256, None, every)
        attentions(torch.bfloat16, DEEPSEEK._replace(size=256, value_size=256), 256, None, every)
        attentions(torch.bfloat16, HeadLayout(2, 192, 1, 0.1), 256, None, every)
        attentions(torch.float32, HeadLayout(2, 512, 1, 1.0), 256, None, every)
        experts(torch.bfloat16, 4096, 1792, 8, RouterRule(2, True), every)
        experts(torch.float16, 2048, 464, 60, RouterRule(4, True), every)
        experts(torch.bfloat16, 100, 35, routing.MAX_EXPERTS, RouterRule(3, True), every)
        experts(torch.bfloat16, 2048, 1408, 1, RouterRule(1, True), every)
        experts(torch.float32, 256, 64, 128, RouterRule(8, True), every)


if __name__ == "__main__":
    main(sys.argv[1], "all" in sys.argv)
