from functools import partial
from itertools import pairwise

import pytest
import torch

from domino_triton.kernels import attention, attention_tiles
from domino_triton.kernels.attention_tiles import AttentionTiles
from domino_triton.kernels.heads import HeadLayout, Span, kv_gradient_sums, row_statistics, stops
from domino_triton.kernels.randomness import Dropout, dropout_factors
from domino_triton.kernels.suite import REFERENCE_KERNELS, triton_suite, vendor_suite
from domino_triton.planning.batch import Batch
from domino_triton.planning.packed import Packed
from domino_triton.planning.shared_rows import share_rows
from tests.compare import ROUNDING, assert_close, device, normal, poisoned, scattered_key
from tests.kernels.cases import dtypes

pytestmark = pytest.mark.gpu
DEVICE = device()


def starts(*lengths, window=10**6):
    firsts = torch.tensor([0, *lengths[:-1]]).cumsum(0).repeat_interleave(torch.tensor(lengths))
    return firsts.maximum(torch.arange(sum(lengths)) - window + 1).int().to(DEVICE)


def shared(*sequences, window=None):
    """The mask of (group, tokens of its prompt, own tokens), as a `Span` of all the rows."""
    ids = [[group] * prompt + [9 + n] * own for n, (group, prompt, own) in enumerate(sequences)]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in ids], True, -1)
    batch = Batch.of(ids.shape, ids >= 0, None, ids.device)
    packed = Packed(share_rows(batch, ids, batch.targets(ids), forking=True))
    rows = packed.within(packed.memory.to(DEVICE))
    start, stop, prompts = rows.attention_ranges(rows.size, window)
    return Span(0, rows.size, rows.size, rows.size, start, stop, prompts=prompts)


def as_span(mask):
    """A mask is such a `Span`, or else its `start`."""
    rows = len(mask)
    return mask if isinstance(mask, Span) else Span(0, rows, rows, rows, mask, stops(mask))


# Blocks of rows hold parts of several completions, and of both groups.
GROUPS = [(0, 140, 9), (0, 140, 80), (1, 12, 3), (0, 75, 70), (1, 12, 30), (0, 140, 2)]


def by_head(packed, heads):
    """The queries, whole keys and values, as heads.py's docstring lays them out."""
    tail = heads.tail_size
    count = heads.kv_count
    q, rest = packed.tensor_split([heads.queries * heads.size], 1)
    if tail:
        k, v = rest[:, :-tail].unflatten(1, (count, -1)).tensor_split([heads.size - tail], 2)
        k = torch.cat([k, rest[:, None, -tail:].expand(-1, count, -1)], 2)
    else:
        k, v = (t.unflatten(1, (count, -1)) for t in rest.tensor_split([count * heads.size], 1))
    return q.unflatten(1, (heads.queries, -1)), k, v


def reference(packed, d_out, heads, mask, dropout, sinks):
    leaf = packed.double().requires_grad_()
    q, k, v = (t.transpose(0, 1) for t in by_head(leaf, heads))
    rows = torch.arange(len(packed), device=DEVICE)
    head = heads.first + torch.arange(heads.queries, device=DEVICE)
    kv = head // heads.group - heads.first // heads.group
    seen = (rows <= rows[:, None]) & (rows >= mask.start[:, None])
    if mask.prompts:
        seen |= (rows >= mask.prompts.first[:, None]) & (rows < mask.prompts.end[:, None])
    scores = q @ k[kv].mT * heads.scale
    if heads.cap:
        scores = heads.cap * (scores / heads.cap).tanh()
    weights = scores.masked_fill(~seen, -torch.inf).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:  # one for each row, so that their gradients are the kernel's terms
        sinks = sinks.double().repeat(len(rows), 1).requires_grad_()
        total = total + sinks.T[..., None].exp()
    p = weights / total
    if dropout:
        p = p * dropout_factors(dropout, rows[:, None], rows[:, None] - rows, head[:, None, None])
    out = (p @ v[kv]).transpose(0, 1).flatten(1)
    out.backward(d_out.double())
    return out, leaf.grad, None if sinks is None else sinks.grad


def check(ways, heads, mask, cuts, dtype, dropout=None, sequence=None, sinks=None):
    """Chunk by chunk, with every row that is not yet due filled with NaN."""
    mask = as_span(mask)
    rows = mask.rows
    source = normal(rows, heads.width, dtype=dtype)
    d_source = normal(rows, heads.output_width, dtype=dtype)
    want = reference(source, d_source, heads, mask, dropout, sinks)
    edges = list(zip([0, *cuts], [*cuts, rows], strict=True))
    mask = mask._replace(sequence=sequence or rows, plain=bool(sequence))
    spans = [mask._replace(begin=a, end=b, reach=b if sequence else rows) for a, b in edges]
    for attention_fwd, attention_bwd in ways:
        packed = poisoned(*source.shape, dtype=dtype)
        d_out = poisoned(*d_source.shape, dtype=dtype)
        lse, delta = (row_statistics(packed, heads).fill_(torch.nan) for _ in range(2))
        terms = poisoned(rows, heads.queries)
        forwards = []
        gradients = []
        for span in spans:
            packed[span.begin : span.end] = source[span.begin : span.end]
            forwards.append(attention_fwd(packed, lse, heads, span, dropout, sinks))
        for span, forward in zip(spans[::-1], forwards[::-1], strict=True):
            own = slice(span.begin, span.end)
            d_out[own] = d_source[own]
            rest = (heads, span, dropout, sinks, None if sinks is None else terms[own])
            gradients.insert(0, attention_bwd(packed, lse, forward, d_out, delta, *rest))
        assert_close(torch.cat([out for out, _ in forwards]), want[0], name="output")
        for name, got, wanted in zip(
            "qkv", by_head(torch.cat(gradients), heads), by_head(want[1], heads), strict=True
        ):
            assert_close(got, wanted, ROUNDING[dtype], name)
        if sinks is not None:
            assert_close(terms, want[2], ROUNDING[dtype], "sinks")


WAYS = [(suite.attention_fwd, suite.attention_bwd) for suite in (triton_suite(), REFERENCE_KERNELS)]


@dtypes
@pytest.mark.parametrize("p", [0, 0.25])
def test_documents_padding_and_cuts_inside_a_sequence(dtype, p):
    dropout = Dropout(p, scattered_key(2**61 + 12345, 105), 3) if p else None
    check(
        WAYS,
        HeadLayout(4, 16, 3, 0.25, first=5),
        starts(1, 1, 77, 5, 20, 1),
        [33, 70],
        dtype,
        dropout,
    )


@pytest.mark.parametrize("size", [16, 20, 64, 80, 96, 128, 192, 256])
def test_head_sizes(size):
    check(WAYS, HeadLayout(2, size, 1, size**-0.5), starts(26, 45), [], torch.bfloat16)


@pytest.mark.parametrize(("size", "dtype"), [(16, torch.float32), (256, torch.bfloat16)], ids=str)
def test_a_soft_cap(size, dtype):
    heads = HeadLayout(2, size, 2, size**-0.5, cap=1.5)
    vendor = vendor_suite()
    check(
        [*WAYS, (vendor.attention_fwd, vendor.attention_bwd)],
        heads,
        starts(24, 24),
        [24],
        dtype,
        sequence=24,
    )


@pytest.mark.main
def test_a_sliding_window():
    check(WAYS, HeadLayout(2, 32, 2, 0.2), starts(150, 50, window=37), [100], torch.float16)


@pytest.mark.parametrize(
    ("heads", "dtype", "window", "more"),
    [
        (HeadLayout(4, 16, 3, 0.25, first=5, cap=1.5), torch.float32, 10**6, True),
        (HeadLayout(2, 48, 1, 0.2, value_size=16, tail_size=16), torch.bfloat16, 37, False),
    ],
    ids=["groups, dropout and sinks", "a tail and a window"],
)
def test_chunks_of_which_only_the_keys_and_values_are_kept(heads, dtype, window, more):
    check_chunks(heads, starts(1, 77, 5, 90, window=window), dtype, more)


def check_chunks(heads, mask, dtype, more=False):
    mask = as_span(mask)
    rows = mask.rows
    dropout = Dropout(0.25, scattered_key(12345, rows), 3) if more else None
    sinks = normal(heads.queries) if more else None
    source = normal(rows, heads.width, dtype=dtype)
    d_out = normal(rows, heads.output_width, dtype=dtype)
    want = reference(source, d_out, heads, mask, dropout, sinks)
    spans = [mask._replace(begin=a, end=b) for a, b in pairwise([0, 33, 139, rows])]
    for suite in triton_suite(), REFERENCE_KERNELS:
        kv = poisoned(rows, heads.kv_width, dtype=dtype)
        sums = kv_gradient_sums(kv, heads)
        terms = poisoned(rows, heads.queries)
        done = []
        for span in spans:
            own = slice(span.begin, span.end)
            packed = source[own].clone()
            kv[own] = packed[:, -heads.kv_width :]
            packed[:, -heads.kv_width :] = torch.nan
            forward = suite.chunk_attention_fwd(packed, kv, heads, span, dropout, sinks)
            done.append((span, own, packed, forward))
        gradients = []
        for span, own, packed, forward in reversed(done):
            rest = (sums, heads, span, dropout, sinks, terms[own] if more else None)
            gradients.insert(0, suite.chunk_attention_bwd(packed, kv, forward, d_out[own], *rest))
        assert_close(torch.cat([forward[0] for *_, forward in done]), want[0], name="output")
        got = by_head(torch.cat(gradients), heads)
        for name, each, wanted in zip("qkv", got, by_head(want[1], heads), strict=True):
            assert_close(each, wanted, ROUNDING[dtype], name)
        if more:
            assert_close(terms, want[2], ROUNDING[dtype], "sinks")


@pytest.mark.parametrize("window", [None, 100])
def test_shared_prompts(window):
    heads = HeadLayout(2, 32, 2, 0.2)
    mask = shared(*GROUPS, window=window)
    vendor = vendor_suite()
    ways = [WAYS[1], (vendor.attention_fwd, vendor.attention_bwd)]
    check(ways, heads, mask, [100, 230], torch.float16)
    check_chunks(heads, mask, torch.float16)


def test_a_completion_reads_no_block_of_another():
    heads = HeadLayout(2, 32, 2, 0.2)
    span = shared(*[(0, 128, 128)] * 4)
    middle = slice(256, 384)
    last = slice(512, 640)
    for attention_fwd, attention_bwd in WAYS:
        packed = normal(span.rows, heads.width, dtype=torch.float16)
        packed[middle] = torch.nan  # Masking alone would leave 0 * NaN in the sums.
        lse, delta = (row_statistics(packed, heads) for _ in range(2))
        forward = attention_fwd(packed, lse, heads, span)
        d_packed = attention_bwd(packed, lse, forward, forward[0], delta, heads, span)
        for result in forward[0], d_packed:
            assert result[middle].isnan().all()
            assert result[last].isfinite().all() and result[128:256].isfinite().all()


def test_groups_summed_inside_the_kernel(monkeypatch):
    monkeypatch.setattr(
        attention.cards, "of", lambda device, of=attention.cards.of: of(device)._replace(sms=0)
    )
    check(WAYS[:1], HeadLayout(5, 16, 3, 0.25, first=1), starts(70, 30), [48], torch.float16)


def with_every_tile(heads):
    shapes = map(
        AttentionTiles._make,
        zip(*attention_tiles.tile_candidates(normal(1, heads.width).half(), heads), strict=True),
    )
    return [
        (partial(attention.attention_fwd, tiles=s), partial(attention.attention_bwd, tiles=s))
        for s in shapes
    ]


def test_sinks_with_dropout_and_where_sdpa_would_otherwise_run():
    heads = HeadLayout(4, 16, 2, 0.25)
    sinks = torch.tensor([-3.0, 0.5, 2.0, 6.0], dtype=torch.bfloat16, device=DEVICE)
    vendor = vendor_suite()
    ways = [WAYS[1], (vendor.attention_fwd, vendor.attention_bwd)]
    check(ways, heads, starts(48, 48), [48], torch.bfloat16, sequence=48, sinks=sinks)
    dropout = Dropout(0.25, scattered_key(12345, 96), 3)
    check(WAYS, heads, starts(70, 26, window=9), [48], torch.float32, dropout, sinks=sinks.float())


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (HeadLayout(2, 512, 2, 0.04), torch.bfloat16),
        (HeadLayout(2, 192, 1, 0.07, value_size=128, tail_size=64), torch.bfloat16),
        (HeadLayout(3, 10, 2, 0.3, value_size=20), torch.float32),
        (HeadLayout(2, 300, 1, 0.06, value_size=7, tail_size=6), torch.float32),
    ],
    ids=["512", "latent", "wider values", "odd and in steps"],
)
def test_the_largest_heads_and_values_and_tails_of_their_own_size(heads, dtype):
    ways = WAYS if dtype == torch.float32 else [*with_every_tile(heads), WAYS[1]]
    check(ways, heads, starts(26, 75), [48], dtype)


def test_whole_sequences_with_every_tile_and_with_sdpa():
    heads = HeadLayout(2, 64, 2, 0.125)
    vendor = vendor_suite()
    ways = [*with_every_tile(heads), (vendor.attention_fwd, vendor.attention_bwd)]
    check(ways, heads, starts(128, 128, 128), [256], torch.float16, sequence=128)


@pytest.mark.softcard
@pytest.mark.parametrize(
    "other_card", ["sm_80", "sm_86", "sm_89", "sm_100", "gfx942"], indirect=True
)
def test_the_tiles_of_other_cards(other_card):
    heads = HeadLayout(1, 16, 1, 0.25)
    check(with_every_tile(heads), heads, starts(150, 20), [], torch.float16)


@pytest.mark.parametrize(
    "rows", [1024, pytest.param(4096, marks=pytest.mark.real_gpu("the reference is slow"))]
)
def test_long_sequences(rows):
    first = rows * 375 // 1024
    check(
        WAYS[:1],
        HeadLayout(4, 128, 4, 0.09),
        starts(first, rows - first),
        [rows // 2],
        torch.bfloat16,
    )
