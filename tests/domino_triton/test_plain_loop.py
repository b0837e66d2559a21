"""Loops with no decorator, whose calls come to be replayed.

Each runs twice, the second time with `graphs=False`, and must give the same tensors.
"""

import itertools
import os
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch

import domino_triton as dt
from domino_triton.graphs import replays
from domino_triton.graphs.trial import in_trial
from domino_triton.scheduler.plan import Step
from tests.domino_triton.test_replays import gpu_ranks
from tests.ranks import mesh, on_ranks, rank
from tests.reference import (
    assert_parity,
    assert_same_tensors,
    config_of,
    ours_like,
    ragged_batch,
    reference_model,
    same_normal,
)

pytestmark = pytest.mark.gpu
SGD = partial(torch.optim.SGD, lr=0.25, fused=True)
SMALL = ([5, 9], [12, 1, 0], [3, 3, 4])  # 16 rows
LARGE = ([11, 7, 6], [2, 15], [9, 9, 9])  # 32 rows


def batches(ranks, *kinds):
    """Each of another shape than the last of its size."""
    for number in itertools.count():
        lengths = kinds[number % len(kinds)][number // len(kinds) % 3]
        yield ragged_batch(lengths, number * 8 + ranks.dp.rank, left=number % 3 == 1)


def small_model(ranks, family="llama", **options):
    changes = (
        {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "n_layer": 1}
        if family == "gpt2"
        else {"num_hidden_layers": 1}
    )
    return dt.from_config(config_of(family, **changes), ranks, **options)


def assert_as_launched(job, ranks, family="llama", **options):
    """`job(model)` returns tensors. Returns the `Replays` of the run with graphs."""
    found = []
    for graphs in False, True:
        torch.manual_seed(rank())
        model = small_model(ranks, family, graphs=graphs, **options)
        found.append(dict(enumerate(job(model))) | dt.full_state_dict(model))
        assert graphs or not model.engine.replays.calls
    assert_same_tensors(found[1], found[0], 1e-6)
    return model.engine.replays


@pytest.mark.parametrize(
    ("tp", "recompute"),
    [(1, "sublayers"), pytest.param(2, "off", marks=pytest.mark.main), (3, "regather")],
)
@on_ranks(lambda p: p["tp"])
def test_replayed_gradients_equal_transformers(tp, recompute):
    ranks = gpu_ranks(tp)
    reference = reference_model("mistral", num_hidden_layers=1)
    model = ours_like(reference, ranks, recompute=recompute)
    for batch in itertools.islice(batches(ranks, SMALL, LARGE), 8):
        assert_parity(model, reference, batch)
    assert model.engine.replays.replayed == 6 and len(model.engine.replays.kept) == 2
    assert [lease.pool is not None for lease in model.engine.replays.leases] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.main
@on_ranks(2)
def test_a_replay_runs_no_op_of_the_plan_and_the_switch_frees_the_graphs():
    def counted(self, buffers, perform=Step.perform):
        if not in_trial():
            ops.append(self.op.name)
        perform(self, buffers)

    def launched():
        ops.clear()
        model(**next(stream)).loss.backward()
        return len(ops)

    ranks = gpu_ranks(2)
    ops = []
    model = small_model(ranks)
    stream = batches(ranks, SMALL)
    Step.perform = counted
    first = launched()
    _ = launched()
    third = launched()
    assert first > 50 and third == 2 and ops == ["segment 0"] * 2
    model.graphs = False
    assert (
        launched() == first
        and not model.engine.replays.kept
        and not any(lease.pool for lease in model.engine.replays.leases)
    )
    with pytest.raises(TypeError, match="graphs='off' is not True or False"):
        model.graphs = "off"


@on_ranks(2)
def test_dropout_accumulation_and_evaluation_between_steps():
    def job(sharded, model):
        optimizer = (
            dt.ShardedOptimizer(model, SGD, clip=1.0) if sharded else SGD(model.parameters())
        )
        stream = batches(ranks, SMALL, LARGE)
        outputs = []
        for step in range(5):
            for _ in range(2):
                out = model.train()(**next(stream))
                outputs.append(out)
                out.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.inference_mode() if step % 2 else torch.no_grad():
                outputs.append(model.eval()(**ragged_batch([4, 6], step)))
        # These are put together only now, after their memory in the pool has served other calls.
        return [
            tensor
            for out in outputs
            for tensor in (out.loss, out.token_logprobs, out.last_hidden_state)
        ]

    ranks = gpu_ranks(2)
    for sharded in True, False:
        assert assert_as_launched(partial(job, sharded), ranks, "gpt2").replayed >= 10


@on_ranks(1)
def test_several_forwards_before_a_backward_and_one_that_gets_none():
    def job(model):
        optimizer = SGD(model.parameters())
        stream = batches(ranks, SMALL)
        losses = []
        for count in 1, 1, 2, 2, 2, 2, 6, 6, 1:
            model(**next(stream))  # Its graph is dropped.
            some = [model(**next(stream)).loss for _ in range(count)]
            losses += some
            if count == 2:
                (some[0] - 0.5 * some[1]).backward()
            else:
                for loss in some:
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses

    def pairs(model):
        stream = batches(ranks, SMALL)
        for _ in range(5):
            launches.clear()
            (model(**next(stream)).loss * model(**next(stream)).loss).backward()
        found.append(len(launches))
        return dt.full_gradients(model).values()

    ranks = gpu_ranks(1)
    launches = []
    found = []
    launch = replays.launch
    assert assert_as_launched(job, ranks, "gpt2").replayed > 10
    replays.launch = lambda *given: (launches.append(1), launch(*given))[1]
    leases = assert_as_launched(pairs, ranks, "gpt2").leases
    assert found[1] == 0 and sum(lease.pool is not None for lease in leases) == 2


@on_ranks(1)
def test_a_backward_pass_of_another_kind_and_weights_that_change_or_move():
    def job(model):
        stream = batches(ranks, SMALL)
        found = []
        for number in range(16):
            if number == 7:
                model.load_state_dict(
                    {name: tensor * 0.5 for name, tensor in model.state_dict().items()}
                )
            if number == 9:
                model.head.norm_weight.data = model.head.norm_weight.data * 2
            if number == 12:
                model.head.norm_weight.requires_grad_(False)
            out = model(**next(stream), temperature=2.0 if number == 15 else 1.0)
            (out.last_hidden_state.square().mean() if number == 3 else out.loss).backward()
            found += [out.loss, *dt.full_gradients(model).values()]
            model.zero_grad(set_to_none=number % 2 == 0)
        return found

    ranks = gpu_ranks(1)
    assert assert_as_launched(job, ranks).replayed >= 8


@pytest.mark.parametrize(("tp", "sharded"), [(1, False), (1, True), (2, True)])
@on_ranks(lambda p: 2 * p["tp"])
def test_dp_ranks_that_see_different_sizes(tp, sharded):
    """One replays from its second step. The other meets sizes far apart, and captures later."""

    def job(model):
        optimizer = (
            dt.ShardedOptimizer(model, SGD, bucket_bytes=9000)
            if sharded
            else SGD(model.parameters())
        )
        stream = batches(ranks, *([SMALL], [SMALL, [[30, 30, 9]] * 3, LARGE])[ranks.dp.rank])
        losses = []
        for step in range(8):
            for last in [False, True] if step > 3 else [True]:
                with nullcontext() if last else model.no_sync():
                    loss = model(**next(stream)).loss
                    losses.append(loss)
                    loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses

    ranks = gpu_ranks(tp)
    found = assert_as_launched(job, ranks)
    assert (
        found.replayed >= 4
        and any(len(p.graphs) > 1 for kept, _ in found.kept.values() for p in kept.passes)
        >= sharded
    )


@on_ranks(2)
def test_inside_a_graphed_step_and_beside_one():
    def job(model):
        def train(batch):
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        optimizer = dt.ShardedOptimizer(model, SGD)
        stream = batches(ranks, SMALL)
        losses = []
        step = dt.graphed(train) if model.graphs else train
        for number, lengths in enumerate([[9, 2], [1, 9], [9, 0], [9, 9], [4, 9]]):
            losses += [train(next(stream)) for _ in range(3 * (number in (0, 4)))]
            losses.append(step({k: v.cuda() for k, v in ragged_batch(lengths, number).items()}))
        assert not model.graphs or step.replays >= 2
        return losses

    ranks = gpu_ranks(2)
    assert assert_as_launched(job, ranks).replayed >= 2


@pytest.mark.parametrize("precision", [None, pytest.param("fp8", marks=pytest.mark.fp8)])
@on_ranks(1)
def test_an_adapter_that_is_switched_off_for_a_reference_pass(precision):
    def job(model):
        model.add_adapter(peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear"))
        optimizer = dt.ShardedOptimizer(model, SGD)
        losses = []
        for batch in itertools.islice(batches(ranks, SMALL), 5):
            with torch.no_grad(), model.disable_adapter():
                reference = model(**batch).token_logprobs
            loss = (model(**batch).token_logprobs - reference).sum().sigmoid()
            losses.append(loss)
            loss.backward()
            optimizer.step()
        return losses

    ranks = gpu_ranks(1)
    assert assert_as_launched(job, ranks, "qwen3", precision=precision).replayed >= 7


@on_ranks(2)
def test_a_stack_called_twice_in_a_row_gives_its_inputs_gradient():
    ranks = gpu_ranks(2)
    found = []
    for graphs in False, True:
        stack = dt.nn.Stack(
            [dt.nn.Attention(16, 2), dt.nn.MLP(16, 32)], ranks, graphs=graphs, seed=0
        )
        tensors = []
        for number, batch in enumerate(itertools.islice(batches(ranks, SMALL), 5)):
            mask = batch["attention_mask"]
            x = same_normal(*mask.shape, 16, seed=number).cuda().requires_grad_()
            y = stack(stack(x, mask), mask)
            y.square().sum().backward()
            tensors += [y, x.grad]
        found.append(dict(enumerate(tensors)) | dt.full_gradients(stack))
    assert_same_tensors(*found, 1e-6)
    assert stack.engine.replays.replayed >= 6


@on_ranks(2)
def test_recordings_are_bounded():
    ranks = gpu_ranks(2)
    replays.RECORDINGS_KEPT = 1
    replays.IDLE_CALLS = 3
    model = small_model(ranks).eval().requires_grad_(False)
    for lengths in [[30]] * 2 + [[9]] * 6:
        model(**ragged_batch(lengths))
        assert len(model.engine.replays.kept) <= 1
    assert (model.engine.replays.captures, model.engine.replays.replayed) == (2, 4) and next(
        iter(model.engine.replays.kept)
    ).size == 16


@on_ranks(1)
def test_memory_stops_growing_and_all_of_it_comes_back_with_cublas_in_the_graphs():
    os.environ["SOFTCARD_VALUES"] = "0"

    def reserved(lengths):
        for length in lengths:
            model(**ragged_batch([length, length // 2] * 8)).loss.backward()
            model.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() / 2**20

    sizes = {
        "hidden_size": 512,
        "intermediate_size": 4096,
        "num_hidden_layers": 4,
        "max_position_embeddings": 512,
    }
    plan = dt.Overlap(2, kernels="vendor")
    lengths = [300, 300, 360, 500, 420, 330, 480]
    model = dt.from_config(
        config_of("mistral", **sizes), mesh(1, "cuda"), dtype=torch.bfloat16, overlap=plan
    )
    first = reserved(lengths * 4)  # The likely sizes have been captured by then.
    second = reserved(lengths)
    pool = model.engine.replays.leases[0].pool.block_bytes.total() / 2**20
    model.graphs = False
    assert second <= first + 20 and pool > 500 and reserved([]) <= second - pool
