"""The card's counts of arithmetic and bytes, against sums by hand and against what it executes."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from domino_triton.kernels import adam, attention, decode_attention, deltanet, grouped, routing
from domino_triton.kernels.activations import Activation
from domino_triton.kernels.attention_tiles import default_tiles
from domino_triton.kernels.delta_heads import Carry, DeltaHeads, DeltaWeights
from domino_triton.kernels.epilogues import Accumulate, Activate, Bias, LowRank
from domino_triton.kernels.fp8 import Fp8Tensor
from domino_triton.kernels.fp8_matmul import fp8_matmul
from domino_triton.kernels.gating import Gating
from domino_triton.kernels.grouped_gradient import grouped_weight_gradient
from domino_triton.kernels.heads import HeadLayout, Span, row_statistics, stops
from domino_triton.kernels.matmul import matmul
from tests.softcard import ir, tally, translate, triton_launcher
from tests.softcard.library import native
from tests.softcard.refusals import captured, ones, refused

pytestmark = pytest.mark.softcard


def halves(*shape):
    return ones(*shape, dtype=torch.bfloat16)


def cost_of(function, *arguments, **options):
    with tally.counting() as found:
        function(*arguments, **options)
    total = found.total()
    return tally.Cost(*[total[field] for field in tally.Cost._fields])


def test_torchs_products():
    a = halves(3, 5)
    b = halves(5, 7)
    out = halves(3, 7)
    assert cost_of(torch.mm, a, b) == (2 * 105, 0, 2 * (15 + 35 + 21))
    assert cost_of(torch.mm, a, b, out=out) == (2 * 105, 0, 2 * (15 + 35 + 21))
    assert cost_of(out.addmm_, a, b) == (2 * 105, 0, 2 * (15 + 35 + 2 * 21))
    assert cost_of(torch.bmm, halves(4, 3, 5), halves(4, 5, 7)).flops == 4 * 2 * 105


def test_torchs_attention():
    q = halves(2, 4, 16, 64).requires_grad_()
    assert cost_of(F.scaled_dot_product_attention, q, q, q).flops == 2 * 4 * 16 * 16 * 2 * 2 * 64
    out = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert cost_of(out.backward, out.detach()).flops == 2 * 4 * 136 * 5 * 2 * 64


def test_the_bytes_of_torchs_other_operators():
    x = ones(10, 8)
    row = ones(8)
    ids = torch.tensor([1, 2], device="cuda")
    assert cost_of(torch.add, x, row.expand(10, 8)) == (0, 0, 4 * (80 + 8 + 80))
    assert cost_of(x[:, :2].neg_).bytes == 2 * 4 * 20
    assert cost_of(x.zero_).bytes == 4 * 80
    assert cost_of(x.copy_, torch.ones(10, 8)).bytes == 4 * 80
    assert cost_of(x.index_select, 0, ids).bytes == 16 + 2 * 4 * 16
    assert cost_of(x.index_add_, 0, ids, ones(2, 8)).bytes == 16 + 3 * 4 * 16


@triton.jit
def _add_to(target, source, unused):
    offsets = tl.arange(0, 16)
    for _ in range(2):
        tl.store(target + offsets, tl.load(target + offsets) + tl.load(source + offsets))
        target += 16
        source += 16


@triton.jit
def _square(x):
    pointers = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(pointers, tl.dot(tl.load(pointers), tl.load(pointers)))


def test_a_kernels_argument_counts_once_if_it_is_read_and_once_if_it_is_written():
    assert cost_of(_add_to[(1,)], ones(32), halves(32), ones(16)) == (0, 0, 2 * 128 + 64)


def test_a_product_without_a_formula_is_an_error():
    x = ones(16, 16)
    with pytest.raises(NotImplementedError, match=r"tl\.dot of _square"):
        cost_of(_square[(1,)], x)
    with pytest.raises(NotImplementedError, match="arithmetic of aten's _grouped_mm"):
        cost_of(torch._grouped_mm, halves(2, 16, 16), halves(2, 16, 16))


def test_adams_bytes_come_from_its_table():
    master, gradient, mean, square = ones(4, 1500)
    weight = halves(1500)
    step = ones(1)
    addresses = [each.data_ptr() for each in (master, gradient, weight, step, mean, square, square)]
    table = adam.Table([adam.Entry(1500, *addresses)], weight.dtype, weight.device)
    settings = adam.AdamSettings(
        rate=0.1,
        betas=(0.9, 0.99),
        eps=1e-8,
        decay=0.0,
        decoupled=True,
        amsgrad=False,
        maximize=False,
    )
    moved = cost_of(adam.step, table, settings, ones(1).eq(0), step).bytes
    cleared = 0 if gradient.any() else 4
    assert moved // 1500 == 4 * 4 + 3 * 4 + 2 + cleared


def test_a_graphs_work_counts_at_each_replay():
    x = ones(4, 4)
    x @ x
    uncounted = captured(x.neg_)
    with tally.counting() as found:
        graph = captured(lambda: x @ x)
        assert len(found.captures) == 1 and "mm" not in found.by_name()
        found.clear()
        graph.replay()
        graph.replay()
        by_name = found.by_name()
        with refused("captured outside counting()"):
            uncounted.replay()
    assert by_name["mm"] == {"replayed": 2, "flops": 2 * 128, "bytes": 2 * 192}
    assert by_name[tally.GRAPH] == {"launched": 2}


def documents(*lengths):
    sizes = torch.tensor(lengths)
    return (sizes.cumsum(0) - sizes).repeat_interleave(sizes).int().cuda()


HEADS = HeadLayout(queries=2, size=64, group=2, scale=0.125)


def test_a_replay_without_values_counts_its_own_mask(monkeypatch):
    monkeypatch.setenv("SOFTCARD_VALUES", "0")
    packed = halves(256, HEADS.width)
    lse = row_statistics(packed, HEADS)
    start = documents(256)
    span = Span(0, 256, 256, 256, start, stops(start))
    large = ones(2**18)
    with tally.counting():
        attention.attention_fwd(packed, lse, HEADS, span)
        graph = captured(lambda: attention.attention_fwd(packed, lse, HEADS, span))
    assert cost_of(graph.replay).flops == 256 * 257 // 2 * 2 * 4 * 64
    torch._foreach_copy_([large, start], [large, documents(56, 200)])
    assert cost_of(graph.replay).flops == (56 * 57 + 200 * 201) // 2 * 2 * 4 * 64
    start.fill_(-1)
    with pytest.raises(RuntimeError, match="never computed"):
        cost_of(attention.attention_fwd, packed, lse, HEADS, span)


@pytest.mark.parametrize(("dtype", "result"), [(torch.int32, 2), (torch.float32, 1)])
def test_without_values_only_a_kernel_on_integers_runs(dtype, result, monkeypatch):
    monkeypatch.setenv("SOFTCARD_VALUES", "0")
    target, source, unused = ones(3, 32, dtype=dtype)
    cost_of(_add_to[(1,)], target, source, unused)
    assert target.tolist() == [result] * 32


def test_without_values_the_experts_take_turns(monkeypatch):
    monkeypatch.setenv("SOFTCARD_VALUES", "0")
    rule = routing.RouterRule(top_k=2, normalised=True)
    with tally.counting():
        chosen = routing.router_fwd(halves(32, 128), halves(16, 128), ones(32).bool(), rule)
    assert chosen.experts.flatten().cpu().bincount().tolist() == [4] * 16


class CountingTranslator(translate.Translator):
    """Makes each `tl.dot` that a program executes add its arithmetic to a counter on the card."""

    def __init__(self, address):
        super().__init__()
        self.address = address

    def op_dot(self, op, a, b, addend):
        place = self.address + (8 if a.element.startswith("f8") else 0)
        pointer = self.machine.constant((), "i64", place)
        flops = self.machine.constant((), "i64", 2 * a.size * b.shape[1])
        old = self.machine.new((), "i64")
        self.machine.emit("atomic.i64", 1, pointer, None, flops, old, translate.UPDATES["add"])
        return super().op_dot(op, a, b, addend)


@pytest.fixture
def both_counts(monkeypatch):
    """Gives the arithmetic by kernel and type: as the card executes it, and as it counts it."""
    counter = torch.zeros(2, dtype=torch.int64, device="cuda")
    executed = Counter()
    run = triton_launcher.SimulatedKernel.run

    def program(kernel):
        function = ir.parse_kernel(ir.without_locations(kernel.text))
        return CountingTranslator(counter.data_ptr()).kernel(function)

    def run_and_note(kernel, *arguments):
        run(kernel, *arguments)
        flops, fp8_flops = counter.tolist()
        executed.update({(kernel.name, "flops"): flops, (kernel.name, "fp8_flops"): fp8_flops})
        counter.zero_()

    def both():
        lines = found.by_name()
        counted = Counter({(name, kind): lines[name][kind] for name, kind in executed})
        return +executed, +counted

    monkeypatch.setenv("SOFTCARD_RACES", "off")
    monkeypatch.setattr(triton_launcher.SimulatedKernel, "program", property(program))
    monkeypatch.setattr(triton_launcher.SimulatedKernel, "run", run_and_note)
    monkeypatch.setattr(native, "soft_kernel_stayed_within", lambda *storages: True)
    with tally.counting() as found:
        yield both


def test_matmuls_of_whole_tiles_execute_what_is_counted(both_counts):
    x = halves(128, 128)
    weight = halves(512, 128)
    low_rank = LowRank(halves(128, 64), halves(512, 64).T)
    gated = Activate(Activation("silu", True), halves(128, 512), low_rank=low_rank)
    matmul(x, weight.T, halves(128, 256), gated)
    matmul(weight.T, halves(512, 256), ones(128, 256), Accumulate(None))
    a = Fp8Tensor.empty(128, 128, x.device)
    b = Fp8Tensor.empty(512, 128, x.device)
    fp8_matmul(a, b, halves(128, 512), Bias(low_rank=low_rank))
    executed, counted = both_counts()
    assert executed == counted and len(counted) == 3
    assert counted["_fp8_matmul_kernel", "fp8_flops"] == 2 * 128 * 512 * 128


def test_experts_of_whole_tiles_execute_what_is_counted(both_counts):
    x = halves(256, 256)
    routing.router_fwd(x, halves(16, 256), ones(256).bool(), routing.RouterRule(2, True))
    choices = torch.tensor([[0, 2], [1, 3]], device="cuda").repeat(128, 1)
    groups = routing.ExpertGroups.of(choices, ones(256, 2), own=range(2))  # half of the choices
    pre, _ = grouped.grouped_up_fwd(x, halves(2, 256, 256), groups, Gating("silu"), None, x.dtype)
    grouped_weight_gradient(pre, x, groups, True, None, halves(2, 256, 256))
    executed, counted = both_counts()
    assert executed == counted and len(counted) == 3


def test_attention_executes_what_is_counted_and_the_rest_of_its_diagonal_tiles(both_counts):
    packed = halves(384, HEADS.width)
    lse = row_statistics(packed, HEADS)
    start = documents(128, 256)
    span = Span(0, 384, 384, 384, start, stops(start))
    forward = attention.attention_fwd(packed, lse, HEADS, span)
    attention.attention_bwd(packed, lse, forward, forward[0], lse.clone(), HEADS, span)
    executed, counted = both_counts()

    def pairs(diagonal):
        return (128 * (128 + diagonal) + 256 * (256 + diagonal)) // 2

    names = ["attention_fwd_kernel", "attention_bwd_dq_kernel", "attention_bwd_dkdv_kernel"]
    for name, tile in zip(names, default_tiles(packed, HEADS, None), strict=True):
        in_tiles = pairs(max(tile.queries, tile.keys))
        assert executed[name, "flops"] * pairs(1) == counted[name, "flops"] * in_tiles > 0


def test_decoding_executes_what_is_counted(both_counts):
    heads = HeadLayout(queries=decode_attention.HEADS, size=64, group=64, scale=0.125)
    caches = [halves(128, heads.kv_width), halves(64, heads.kv_width)]
    visible = torch.tensor([[0, 128, 0, 64], [64, 128, 0, 0]], dtype=torch.int32, device="cuda")
    decode_attention.decode_attention(halves(2, heads.width), caches, visible, heads)
    executed, counted = both_counts()
    assert executed == counted and len(counted) == 1


def test_the_delta_rule_executes_what_is_counted(both_counts):
    heads = DeltaHeads(key_heads=1, group=2, key_size=32, value_size=32)
    weights = DeltaWeights(halves(heads.channels, 1, 4), halves(2), halves(2), halves(32))
    carry = Carry.zeros(heads, torch.bfloat16, torch.device("cuda"))
    inputs = (halves(128, heads.width), weights, carry, documents(128), heads, 1e-6)
    out, _, saved = deltanet.deltanet_fwd(*inputs)
    deltanet.deltanet_bwd(*inputs, saved, out, carry)
    executed, counted = both_counts()
    assert executed == counted and len(counted) == 6
