"""Batches of any shape: padded on either side or flattened, and what each new shape costs."""

import os
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DataCollatorWithFlattening

import domino_triton as dt
from domino_triton.graphs import history
from domino_triton.kernels.launch import Kernel, compiling_only
from domino_triton.nn.engine import Engine
from domino_triton.planning import program
from domino_triton.planning.cache import Neighbours
from domino_triton.planning.rows import token_bucket
from domino_triton.scheduler.collectives import Collectives
from domino_triton.tuning import memory, plans, tiles
from tests.compare import assert_close
from tests.domino_triton.test_head import way_of
from tests.ranks import devices, mesh, on_ranks, rank
from tests.reference import (
    assert_parity,
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    ragged_batch,
    reference_model,
    same_normal,
    tokens,
)

LENGTHS = [13, 0, 1, 20, 6]


def with_positions(batch):
    """Ours count from a row's first real token, and transformers' from its first position."""
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


@devices
@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@on_ranks(lambda p: p["tp"])
def test_ragged_gradients_equal_transformers_with_an_empty_row_and_one_of_one_token(device, tp):
    link = mesh(tp, device)
    for number, family in enumerate(["gpt2", "mistral", "qwen2_moe"]):
        reference = reference_model(family)
        model = ours_like(reference, link, overlap=dt.Overlap(1 + (tp + number) % 3))
        for left in False, True:
            assert_parity(model, reference, with_positions(ragged_batch(LENGTHS, left=left)))
            assert model.program.call.size == 48


@on_ranks(2)
def test_outputs_keep_their_shapes_and_padding_reaches_no_collective():
    def transfer(self, kind, out, source, *rest, real=Collectives.transfer):
        moved.append(max(out.numel(), source.numel()))
        real(self, kind, out, source, *rest)

    reference = reference_model("llama")
    moved = []
    Collectives.transfer = transfer
    model = ours_like(reference, mesh(), overlap=dt.Overlap(1))
    for left in False, True:
        batch = ragged_batch(LENGTHS, left=left)
        real = batch["attention_mask"].bool()
        labels = batch.pop("labels")
        want = reference(**with_positions(batch), output_hidden_states=True)
        got = model(**batch)
        for ours, theirs in (
            (got.logits, want.logits),
            (got.last_hidden_state, want.hidden_states[-1]),
        ):
            assert ours.shape == theirs.shape and not ours[~real].any()
            assert_close(ours[real], theirs[real], 1e-4)
        moved.clear()
        got = model(**batch, labels=labels)
        got.loss.backward()
        assert max(moved) == 48 * 72 < real.numel() * 72
        picked = want.logits.log_softmax(-1)[:, :-1].gather(2, labels[:, 1:, None].clamp(min=0))[
            ..., 0
        ]
        assert_close(got.token_logprobs[:, 1:], picked * (labels[:, 1:] >= 0), 1e-4)


@on_ranks(1)
def test_a_batch_of_padding_alone_and_a_stacks_padding_that_holds_nan():
    link = mesh()
    model = dt.from_config(config_of("llama"), link)
    ids = torch.full((2, 5), -1)
    loss = model(ids, torch.zeros_like(ids), labels=ids).loss
    loss.backward()
    assert loss == 0 and not any(gradient.any() for gradient in dt.full_gradients(model).values())
    stack = dt.nn.Stack([dt.nn.Attention(16, 2), dt.nn.MLP(16, 32)], link)
    real = torch.tensor([0, 0, 1, 1, 1]).bool()
    x = same_normal(1, 5, 16).masked_fill(~real[:, None], torch.nan).requires_grad_()
    alone = x.detach()[:, real].requires_grad_()
    got = stack(x, real[None])
    got.square().sum().backward()
    want = stack(alone)
    want.square().sum().backward()
    for ours, theirs in (got, want), (x.grad, alone.grad):
        assert_close(ours[:, real], theirs, 1e-6)
        assert not ours[:, ~real].any()


@on_ranks(2)
def test_dropping_padding_changes_no_dropout_mask():
    model = dt.from_config(
        config_of("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3), mesh()
    )
    batch = ragged_batch(LENGTHS)
    ids = batch["input_ids"]
    real = batch["attention_mask"].bool()
    padded, whole, other = (
        model(ids, mask, dropout_key=key).logits for mask, key in ((real, 5), (None, 5), (real, 6))
    )
    assert_close(padded[real], whole[real], 1e-5)
    assert (padded - other).abs().max() > 0.1


@on_ranks(2)
def test_flattened_batches_of_transformers_collator():
    reference = reference_model("qwen3")
    batch = ragged_batch([7, 1, 12])
    lengths = [7, 1, 12]
    model = ours_like(reference, mesh())
    rows = zip(batch["input_ids"], lengths, strict=True)
    examples = [{"input_ids": ids[:length].tolist()} for ids, length in rows]
    want = reference(**batch).loss
    want.backward()
    for positions, bounds, numbers in (1, 0, 0), (1, 1, 1), (0, 1, 0), (0, 0, 1):
        options = {
            "return_position_ids": positions,
            "return_flash_attn_kwargs": bounds,
            "return_seq_idx": numbers,
        }
        model.zero_grad()
        flat = DataCollatorWithFlattening(**options)(examples)
        got = model(**flat).loss
        got.backward()
        assert_close(got, want, 1e-4)
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
    assert len(model.engine.programs.kept) == 1
    for wrong in [0, 9, 7, 20], [1, 20], [0, 21], [0, 7, 20 + rank()]:
        with torch.no_grad(), pytest.raises(ValueError, match=r"rise from 0|different"):
            model(
                flat["input_ids"],
                cu_seq_lens_q=torch.tensor(wrong),
                cu_seq_lens_k=torch.tensor(wrong),
            )
    with pytest.raises(ValueError, match="one flattened sequence"):
        model(batch["input_ids"], cu_seq_lens_q=torch.tensor([0, 7]))


@given(st.integers(0, 300) | st.integers(0, 2**24))
def test_a_size_wastes_less_than_an_eighth(count):
    size = token_bucket(count)
    assert (
        count <= size <= max(count * 9 / 8, count + 16)
        and size % 16 == 0
        and token_bucket(size) == size
    )


def test_a_choice_serves_sizes_within_a_factor_of_four():
    known = Neighbours()
    known.add("matmul", 100, "small")
    known.add("matmul", 900, "large")
    found = [known.nearest("matmul", size) for size in (24, 25, 290, 310, 3600, 3601)]
    assert (
        found == [None, "small", "small", "large", "large", None]
        and known.nearest("attention", 100) is None
    )


def random_batches(count):
    draw = random.Random(0)
    for number in range(count):
        yield ragged_batch(
            [draw.randint(3, 60) for _ in range(draw.randint(7, 9))], number, left=number % 2
        )


class Launches:
    """Notes our kernels' launches, those that go through Triton's dispatch, and their builds."""

    def __init__(self):
        self.grids = []
        self.dispatches = 0
        self.builds = set()
        launch = Kernel._launch
        dispatch = Kernel._dispatch

        def launching(kernel, grid, *arguments, **options):
            if not compiling_only():
                self.grids.append((kernel.function.__name__, grid))
            launch(kernel, grid, *arguments, **options)

        def dispatching(kernel, *arguments):
            compiled = dispatch(kernel, *arguments)
            self.dispatches += 1
            self.builds.add(compiled.hash)
            return compiled

        Kernel._launch = launching
        Kernel._dispatch = dispatching


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@on_ranks(1)
def test_what_two_hundred_shapes_cost(graphs, tmp_path):
    def race(calls, device, held=0):
        counts["tuned"] += 1
        return dict.fromkeys(calls, 1.0)

    def build(self, call, real=Engine._build):
        counts["built"] += 1
        return real(self, call)

    os.environ.update(
        DOMINO_TRITON_CACHE=str(tmp_path), DOMINO_TRITON_TUNE="1", SOFTCARD_VALUES="0"
    )
    ranks = mesh(1, "cuda")
    card = Launches()
    counts = Counter()
    seen = Counter()
    tiles.race = race
    Engine._build = build
    config = config_of(
        "qwen3", num_hidden_layers=1, attention_dropout=0.1, intermediate_size=64, vocab_size=128
    )
    model = dt.from_config(
        config, ranks, dtype=torch.bfloat16, overlap=dt.Overlap(2, kernels="triton"), graphs=graphs
    )
    for number, batch in enumerate(random_batches(200)):
        before = counts["tuned"], len(card.builds), card.dispatches
        card.grids.clear()
        model(**batch).loss.backward()
        real = int(batch["attention_mask"].sum())
        size = model.program.call.size
        counts.update(
            real=real, padded=batch["input_ids"].numel(), rows=size, launches=len(card.grids)
        )
        if card.grids and not (graphs and number == history.SAMPLE - 1):
            # A boundary's kernel has a program for each row, and there are three boundaries.
            assert (
                sum(grid[0] for name, grid in card.grids if name == "_add_norm_fwd_kernel")
                == 3 * size
            )
            counts["launched steps"] = counts["launched steps"] + 1
            counts["a step's launches"] = len(card.grids)
        assert real <= size <= max(real * 9 / 8, real + 15)
        way = way_of(model)
        assert counts[way] == 0 or counts["tuned"] == before[0] > 0
        counts[way] += 1
        if seen[size] and number != history.SAMPLE - 1:
            assert (len(card.builds), card.dispatches) == before[1:]
        seen[size] += 1
        if number == 29:
            early_captures = model.engine.replays.captures
    print(
        dict(counts),
        len(seen),
        "sizes;",
        len(card.builds),
        "builds;",
        model.engine.replays.captures,
        "captures",
    )
    assert counts["built"] <= 24 if graphs else counts["built"] == len(seen)
    assert len(seen) <= 16 and counts["rows"] < 1.06 * counts["real"] < 0.65 * counts["padded"]
    assert model.engine.replays.captures == early_captures
    assert counts["launched steps"] <= 2 * len(seen) if graphs else counts["launched steps"] == 200


@pytest.mark.gpu
@on_ranks(1)
def test_unpadded_and_flattened_shapes_of_a_known_size_compile_nothing():
    card = Launches()
    builds = []
    config = config_of("qwen3", num_hidden_layers=1, max_position_embeddings=96)
    model = dt.from_config(config, mesh(1, "cuda"), overlap=dt.Overlap(3), graphs=False)
    for rows, length in (7, 13), (3, 32), (16, 6), (32, 3), (4, 24), (96, 1), (1, 96), (1, 90):
        ids = tokens(rows, length)
        model(
            ids, position_ids=torch.arange(90)[None] % 7 if length == 90 else None, labels=ids
        ).loss.backward()
        builds.append(len(card.builds))
    assert len(set(builds)) == 1
    assert [call.linked for call in model.engine.programs.kept] == [1, None]


@on_ranks(2)
def test_a_new_size_borrows_its_neighbours_plan_and_programs_are_bounded():
    def choose(ranks, trial, call, rows):
        asked.append(call.size)
        return dt.Overlap(2 + len(asked))

    model = dt.from_config(config_of("qwen3", num_hidden_layers=1), mesh())
    asked = []
    chunks = []
    plans.choose_overlap = choose
    program.PROGRAMS_KEPT = 3
    memory.free_bytes = lambda device: 2**40
    for count in 1, 3, 2, 4, 9, 8:
        model(**ragged_batch([16] * (count - 1) + [15])).loss.backward()
        chunks.append(model.program.setup.overlap.chunks)
    assert (
        asked == [16, 144] and chunks == [3, 3, 3, 3, 4, 4] and len(model.engine.programs.kept) == 3
    )
