"""Our models inside graphed steps, whose replays run no Python and reuse the capture's tensors."""

import warnings
from functools import partial

import pytest
import torch

import domino_triton as dt
from domino_triton.sharding.ranks import ranks_of
from tests.ranks import mesh, on_ranks
from tests.reference import assert_same_tensors, config_of, tokens

pytestmark = pytest.mark.gpu
DROPPING = {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "n_layer": 1}


def gpu_ranks(tp):
    warnings.filterwarnings("ignore", "a graphed step ran eagerly")
    return ranks_of(mesh(tp, "cuda"))


def assert_as_eager(job, ranks, tolerance=1e-6):
    """`job(wrap, batches)` returns its wrapped step and its tensors. Returns that step.

    A graphed step does not round its rows. These need no rounding, so the sums keep their order.
    """
    results = []
    for wrap in lambda step: step, dt.graphed:
        torch.manual_seed(ranks.dp.rank * 10 + ranks.tp.rank)
        results.append(
            job(wrap, (tokens(2, 16, seed * 2 + ranks.dp.rank).cuda() for seed in range(99)))
        )
    (_, want), (step, got) = results
    assert_same_tensors(got, want, tolerance)
    return step


@on_ranks(4)
def test_replayed_steps_follow_new_batches_rates_reads_and_loads():
    def job(sharded, dtype, wrap, batches):
        model = dt.from_config(config_of("gpt2", **DROPPING), ranks, dtype=dtype)
        make = partial(torch.optim.SGD, lr=0.125, fused=True)
        optimizer = (
            dt.ShardedOptimizer(model, make, clip=1.0) if sharded else make(model.parameters())
        )
        found = {}
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        start = {name: tensor.clone() for name, tensor in model.state_dict().items()}

        @wrap
        def step(ids):
            model.zero_grad()
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            return loss

        for number in range(9):
            ids = next(batches)
            found[f"loss {number}"] = step(ids).detach()
            schedule.step()
            if number == 3:
                with torch.no_grad():
                    found["evaluation"] = model(ids, labels=ids).loss
            if number == 4:
                model.load_state_dict(start)
            if number == 5:
                model(ids, labels=ids).loss.backward()  # The step's zero_grad must drop this.
            if number == 6:
                with torch.no_grad():
                    model.head.norm_weight.mul_(2)
        return step, found | dt.full_state_dict(model)

    ranks = gpu_ranks(2)
    # A sharded step leaves no gradient, so the call that finds one runs eagerly.
    for sharded, dtype in (True, torch.bfloat16), (False, torch.float32):
        assert assert_as_eager(partial(job, sharded, dtype), ranks).replays == 7 - sharded


@on_ranks(2)
def test_replayed_micro_batches_under_no_sync_reach_an_eager_step():
    def job(sharded, wrap, batches):
        model = dt.from_config(config_of("llama", num_hidden_layers=1), ranks)
        # A sharded step would drop the gradient of a head of one's own, which a replay adds to.
        model.value = torch.nn.Identity() if sharded else torch.nn.Linear(72, 1).cuda()
        make = partial(torch.optim.SGD, lr=0.5)
        optimizer = dt.ShardedOptimizer(model, make) if sharded else make(model.parameters())

        @wrap
        def accumulate(ids):
            with model.no_sync():
                out = model(ids, labels=ids)
                (out.loss + model.value(out.last_hidden_state).sin().mean() / 100).backward()

        for number in range(4):
            for _ in range(3):
                accumulate(next(batches))
            if number == 2:
                model.zero_grad(set_to_none=False)
                accumulate(next(batches))
            if not sharded and number < 2:
                ids = next(batches)
                model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return accumulate, dt.full_state_dict(model)

    ranks = gpu_ranks(1)
    for sharded in True, False:
        assert assert_as_eager(partial(job, sharded), ranks).replays == 11


@on_ranks(4)
def test_a_replay_finds_errors():
    ranks = gpu_ranks(2)
    model = dt.from_config(config_of("llama", num_hidden_layers=1), ranks)
    ids = tokens(2, 16).cuda()

    @dt.graphed
    def step(ids):
        model.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        return loss

    for bad, message in (
        (ids + 999 * ranks.dp.rank, "token id"),
        (ids.roll(ranks.tp.rank * ranks.dp.rank), "different"),
    ):
        for _ in range(3):
            step(ids)
        replays = step.replays
        assert step(bad).isnan() and step.replays == replays + 1
        assert not any(p.grad.any() for p in model.parameters())
        with pytest.raises(ValueError, match=message):
            step(ids)


@on_ranks(1)
def test_a_replayed_step_between_a_forward_and_its_backward_is_refused():
    ranks = gpu_ranks(1)
    for make in (
        dt.ShardedOptimizer,
        lambda model, kind, **options: kind(model.parameters(), **options),
    ):
        model = dt.from_config(config_of("llama", num_hidden_layers=1), ranks)
        ids = tokens(2, 16).cuda()
        optimizer = make(model, torch.optim.SGD, lr=0.1, fused=True)
        step = dt.graphed(
            lambda m=model, o=optimizer, ids=ids: (
                o.zero_grad(),
                m(ids, labels=ids).loss.backward(),
                o.step(),
            )
        )
        for _ in range(4):
            step()
        loss = model(ids, labels=ids).loss
        step()
        assert step.replays == 3
        with pytest.raises(RuntimeError, match="between this forward pass and its backward"):
            loss.backward()
