"""Every order of ops that a plan's waits allow must give transformers' gradients."""

import itertools

import pytest
import torch

import domino_triton as dt
from domino_triton.scheduler.plan import DATA, MAIN, SECOND
from domino_triton.sharding.ranks import ranks_of
from tests.ranks import devices, mesh, on_ranks
from tests.reference import (
    assert_parity,
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    reference_model,
    tokens,
)
from tests.shuffling import Shuffled


def shuffled(tp):
    torch.use_deterministic_algorithms(True)  # Makes torch.empty fill with NaN.
    ranks = ranks_of(mesh(tp))
    ranks.lanes = Shuffled(seed=ranks.tp.rank)
    return ranks


def batch_of(ids):
    return {"input_ids": ids, "labels": ids}


@pytest.mark.slow
@on_ranks(2)
def test_every_plan_in_shuffled_orders():
    ranks = shuffled(2)
    plans = [dt.Overlap(2), dt.Overlap(3, 2, staggered=True), dt.Overlap(4, sharded=False)]
    for family, overlap, recompute in itertools.product(
        ("gpt2", "qwen3"), plans, ("off", "regather", "sublayers")
    ):
        reference = reference_model(family)
        model = ours_like(reference, ranks, overlap=overlap, recompute=recompute)
        for seed in range(2):
            # Every chunk cuts the sequence.
            assert_parity(model, reference, batch_of(tokens(1, 19, seed)))


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 3])
@on_ranks(lambda p: p["tp"])
def test_post_norms_a_norm_over_all_heads_and_experts_in_shuffled_orders(tp):
    ranks = shuffled(tp)
    plans = itertools.cycle([dt.Overlap(2), dt.Overlap(3, 2), dt.Overlap(3, sharded=False)])
    for family in "flex_olmo", "gemma2", "qwen2_moe":
        reference = reference_model(family)
        for recompute in "sublayers", "off", "regather", "sublayers":
            model = ours_like(reference, ranks, overlap=next(plans), recompute=recompute)
            assert_parity(model, reference, batch_of(tokens(1, 19)))


@on_ranks(2)
def test_a_staggered_chunk_never_starts_before_the_other_feeds_its_collective():
    def always_in_order(overlap):
        model = ours_like(reference_model("qwen3"), ranks, overlap=overlap)
        model(**batch_of(tokens(2, 8)))
        passes = (
            (model.program.forward(), "attention [0]", "qkv [1]"),
            (model.program.backward().schedule, "attention gradient [1]", "output gradient [0]"),
        )
        found = []
        for schedule, first, second in passes:
            orders = [[step.op.label for step in ranks.lanes.order(schedule)] for _ in range(30)]
            found.append(
                all(
                    o.index(f"layers.1.attention {first}") < o.index(f"layers.1.attention {second}")
                    for o in orders
                )
            )
        return found

    ranks = shuffled(2)
    assert always_in_order(dt.Overlap(staggered=True)) == [True, True]
    assert always_in_order(dt.Overlap()) == [False, False]
    with pytest.raises(ValueError, match="needs streams"):
        dt.Overlap(1, staggered=True)


@on_ranks(1)
def test_a_chunk_waits_for_anothers_keys_only_if_a_sequence_crosses_their_cut():
    def may_overtake(sequences, chunks, chunk):
        """Whether the chunk's attention can come before the previous one's keys, in both passes."""
        model.overlap = dt.Overlap(chunks)
        assert_parity(model, reference, batch_of(tokens(sequences, 48 // sequences)))
        passes = (
            (model.program.forward(), f"attention [{chunk}]", f"qkv [{chunk - 1}]"),
            (
                model.program.backward().schedule,
                f"attention gradient [{chunk - 1}]",
                f"attention gradient [{chunk}]",
            ),
        )
        found = set()
        for schedule, first, second in passes:
            by_label = {step.op.label: step for step in schedule.steps}
            awaited = by_label[f"layers.0.attention {second}"].op.writes
            found.add(set(awaited).isdisjoint(by_label[f"layers.0.attention {first}"].op.inputs))
        (agreed,) = found
        return agreed

    reference = reference_model("mistral", num_hidden_layers=1)
    model = ours_like(reference, shuffled(1))
    assert may_overtake(2, 2, chunk=1) and not may_overtake(3, 2, chunk=1)
    assert [may_overtake(2, 4, chunk) for chunk in (1, 2, 3)] == [False, True, False]
    model.overlap = dt.Overlap(2)
    model(**batch_of(tokens(2, 24)))
    steps = model.program.forward().steps
    assert not any(steps[n].op.chunk is not None for step in steps[:-1] for n in step.waits)


@devices
@on_ranks(2)
def test_chunks_of_whole_sequences_give_what_one_chunk_gives(device):
    ranks = shuffled(2) if device == "cpu" else mesh(2, device)
    changes = {"gpt2": {"attn_pdrop": 0.2, "n_layer": 1}, "deepseek_v3": {}, "qwen3_5_text": {}}
    for family in list(changes)[: 3 if device == "cpu" else 1]:
        model = dt.from_config(config_of(family, **changes[family]), ranks)
        found = []
        for chunks in 1, 4:
            model.overlap = dt.Overlap(chunks)
            model.zero_grad()
            model(**batch_of(tokens(2, 16)), dropout_key=5).loss.backward()
            found.append(dt.full_gradients(model))
        assert model.program.call.linked == 2
        assert_same_tensors(*found)


def train_beside(reference, model, optimizer, ranks, steps):
    theirs = torch.optim.SGD(reference.parameters(), 0.1)
    for step in range(steps):
        ids = tokens(ranks.dp.size, 19, step)
        for each in theirs, optimizer:
            each.zero_grad()
        reference(**batch_of(ids)).loss.backward()
        model(**batch_of(ids[ranks.dp.rank, None])).loss.backward()
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
        for each in theirs, optimizer:
            each.step()


@pytest.mark.slow
@on_ranks(4)
def test_the_dp_lane_in_shuffled_orders():
    ranks = shuffled(2)
    for options in None, {}, {"overlap_reduce": False}:
        reference = reference_model("llama")
        model = ours_like(reference, ranks)
        optimizer = (
            torch.optim.SGD(model.parameters(), 0.1)
            if options is None
            else dt.ShardedOptimizer(model, torch.optim.SGD, lr=0.1, bucket_bytes=9000, **options)
        )
        train_beside(reference, model, optimizer, ranks, steps=4)


@on_ranks(2)
def test_shuffling_finds_a_wait_that_is_missing():
    """Between the compute lanes, and to and from the dp lane.

    With tp=1 and one seed, both ranks fail at one op.
    """
    ranks = shuffled(1)
    for backward, waiting, awaited in (
        (0, SECOND, MAIN),
        (1, MAIN, SECOND),
        (0, MAIN, DATA),
        (1, DATA, MAIN),
    ):
        reference = reference_model("llama")
        model = ours_like(reference, ranks, overlap=dt.Overlap(2))
        optimizer = dt.ShardedOptimizer(model, torch.optim.SGD, lr=0.1, bucket_bytes=9000)
        train_beside(reference, model, optimizer, ranks, steps=2)
        steps = (
            model.program.backward()[0]
            if backward
            else model.program.forward(tuple(model.program.owners))
        ).steps
        step = next(
            s
            for s in steps
            if s.op.lane == waiting and any(steps[n].op.lane == awaited for n in s.waits)
        )
        step.waits = [n for n in step.waits if steps[n].op.lane != awaited]
        with pytest.raises((AssertionError, KeyError)):
            train_beside(reference, model, optimizer, ranks, steps=12)
