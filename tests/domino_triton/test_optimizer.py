"""Data parallelism, and the sharded optimizer against torch's in one process."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import domino_triton as dt
from domino_triton.scheduler.collectives import Collectives
from domino_triton.sharding.ranks import ranks_of
from tests.compare import assert_close
from tests.ranks import gathered, late, mesh, on_ranks, rank
from tests.reference import (
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    padded_batch,
    reference_model,
    tokens,
)


def rows(batch, index):
    return {name: tensor[index] for name, tensor in batch.items()}


@pytest.mark.parametrize(("family", "overlapped"), [("llama", True), ("gpt2", False)])
@on_ranks(4)
def test_twenty_steps_follow_adamw_over_a_late_link(family, overlapped):
    reference = reference_model(family)
    link = late(mesh(2), 0.0002)
    model = ours_like(reference, link)
    options = {"lr": 3e-3, "eps": 1e-5}
    switches = {"overlap_reduce": overlapped, "overlap_gather": overlapped, "bucket_bytes": 9000}
    ours = dt.ShardedOptimizer(model, clip=1.0, **switches, **options)
    theirs = torch.optim.AdamW(reference.parameters(), **options)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 20) for each in (ours, theirs)]
    for step in range(20):
        batch = padded_batch(4, 9, step)
        want = reference(**batch).loss
        want.backward()
        got = model(**rows(batch, slice(link.dp.rank, None, 2))).loss
        got.backward()
        if step == 3:
            assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        for each in ours, theirs, *schedules:
            each.step()
        theirs.zero_grad()
        assert_close(got, want, 1e-4)
        assert_close(ours.grad_norm, norm, 1e-4)
        if step in (7, 19):
            assert_same_tensors(dt.full_state_dict(model), reference.state_dict())
    assert all(p.grad is None for p in model.parameters())
    assert "all_gather" in str(model.program.forward(tuple(model.program.owners))).splitlines()[0]
    assert len(ours.buckets) > 5


class Counting(Collectives):
    large = 0

    def transfer(self, kind, out, source, *op):
        self.large += source.numel() > 16
        super().transfer(kind, out, source, *op)


@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(4)
def test_micro_batches_with_and_without_no_sync_equal_one_batch(sharded):
    reference = reference_model("qwen3")
    batch = padded_batch(8, 9)
    ranks = ranks_of(mesh(2))
    reference(**batch).loss.backward()
    ranks.dp = Counting(ranks.dp.group)
    model = ours_like(reference, ranks)
    count = (batch["labels"][:, 1:] != -100).sum()
    owner = dt.ShardedOptimizer(model) if sharded else model
    for quiet in contextlib.nullcontext, model.no_sync:
        owner.zero_grad()
        ranks.dp.large = 0
        with quiet():
            model(
                **rows(batch, slice(ranks.dp.rank, None, 4)), num_items_in_batch=count
            ).loss.backward()
        assert (ranks.dp.large == 0) == (quiet == model.no_sync)
        model(
            **rows(batch, slice(2 + ranks.dp.rank, None, 4)), num_items_in_batch=count
        ).loss.backward()
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
    if not sharded:
        assert_close(
            dt.clip_grad_norm_(model, 0.1),
            torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1),
        )
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


@on_ranks(2)
def test_no_labels_on_one_rank_or_on_any():
    reference = reference_model("gpt2")
    ids = tokens(2, 9)
    model = ours_like(reference, mesh(1))
    nothing = torch.full_like(ids, -100)
    want = reference(ids, labels=ids).loss
    want.backward()
    got = model(ids, labels=nothing if rank() else ids).loss
    got.backward()
    assert_close(got, want)
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
    model.zero_grad()
    loss = model(ids, labels=nothing).loss
    loss.backward()
    assert loss == 0 and not any(p.grad.any() for p in model.parameters())


@on_ranks(4)
def test_an_infinite_gradient_on_one_rank_is_skipped_by_all():
    model = dt.from_config(config_of("llama"), mesh(2), dtype=torch.float16)
    ids = tokens(2, 9)
    optimizer = dt.ShardedOptimizer(model, lr=1e-2)
    states = []
    optimizer.loss_scale.value.fill_(64)
    for step in range(3):
        optimizer.scale(
            model(ids, labels=ids).loss * (torch.inf if (step, rank()) == (1, 3) else 1)
        ).backward()
        with pytest.warns(UserWarning, match="skipped") if step == 1 else contextlib.nullcontext():
            optimizer.step()
        assert optimizer.skipped == (step == 1) and (step == 1 or 0.1 < optimizer.grad_norm < 10)
        states.append(dt.full_state_dict(model)["lm_head.weight"])
    assert optimizer.loss_scale.value == 32 and states[2].isfinite().all()
    assert torch.equal(states[0], states[1]) and not torch.equal(states[1], states[2])


@on_ranks(4)
def test_neighbours_that_reduce_over_different_groups(tmp_path):
    mesh(1)
    pair = dist.new_subgroups(2)[0]
    alone = dist.new_subgroups(1)[0]
    model = torch.nn.ParameterList(torch.zeros(size) for size in (70, 200, 3, 130))
    groups = [
        {"params": [model[0], model[3]]},
        {"params": [model[1]], "reduce_group": pair},
        {"params": [model[2]], "reduce_group": alone},
    ]
    optimizer = dt.ShardedOptimizer(
        model, lambda groups: torch.optim.SGD(groups, lr=1.0), params=groups
    )
    sum(p.sum() * rank() for p in model).backward()
    optimizer.step()
    assert optimizer.grad_norm.square().item() == pytest.approx(
        200 * 1.5**2 + 200 * (0.5**2 + 2.5**2) + 3 * 14
    )
    dt.save_checkpoint(tmp_path, model, optimizer)
    dt.load_full_state_dict(model, {name: t * 0 for name, t in model.state_dict().items()})
    dt.load_checkpoint(tmp_path, model, optimizer)
    assert [p.unique().tolist() for p in model] == [
        [-1.5],
        [-0.5 - rank() // 2 * 2],
        [-rank()],
        [-1.5],
    ]


@on_ranks(3)
def test_odd_sized_sixteen_bit_parameters_get_aligned_shards():
    mesh(1)
    model = torch.nn.Sequential(
        torch.nn.Linear(7, 33), torch.nn.Linear(33, 5).bfloat16(), torch.nn.Linear(5, 91).bfloat16()
    )
    masters = gathered(model)[
        0
    ].float()  # The optimizer starts every replica from the first one's weights.
    ours = dt.ShardedOptimizer(model, torch.optim.RMSprop, lr=1e-2)
    theirs = torch.optim.RMSprop(masters.parameters(), 1e-2)
    for p, master in zip(model.parameters(), masters.parameters(), strict=True):
        p.grad = torch.full_like(p, rank())
        master.grad = torch.ones_like(master)
    ours.step()
    theirs.step()
    assert all(
        t.data_ptr() % 16 == 0
        for bucket in ours.buckets
        for t in (bucket.own, bucket.gradients.memory, *bucket.parameters)
    )
    for name, tensor in dt.full_state_dict(model).items():
        assert torch.equal(tensor, masters.state_dict()[name].to(tensor.dtype))


@on_ranks(4)
def test_state_and_gradient_memory_falls_as_one_over_dp():
    def kept(link):
        model = dt.from_config("tiny", link, dtype=torch.bfloat16)
        ids = tokens(1, 8)
        optimizer = dt.ShardedOptimizer(model, bucket_bytes=2**18)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        state = sum(t.nbytes for each in optimizer.inner.state.values() for t in each.values())
        alive = peak = 0
        for step in model.program.backward()[0].steps:
            if step.op.name.startswith("bucket"):
                alive += 1 if step.op.name.endswith(" open") else -1
            peak = max(peak, alive)
        assert peak <= 5 < len(optimizer.buckets) / 2
        shards = sum(own.master.nbytes + own.gradient.nbytes for own in optimizer.slices.values())
        return state + shards, sum(p.numel() for p in model.parameters())

    everyone = mesh(1)
    alone, parameters = kept(everyone["tp"].get_group())
    shared, _ = kept(everyone)
    assert alone == pytest.approx(16 * parameters, rel=0.01) and shared == pytest.approx(
        alone / 4, rel=0.02
    )


@on_ranks(1)
def test_misuse_is_named():
    model = dt.from_config("tiny", mesh())
    for arguments, options, message in [
        ((model, torch.optim.Adafactor), {}, "not element-wise"),
        ((model,), {"params": [torch.zeros(1, requires_grad=True)]}, "not one of the model's"),
        ((model.parameters(),), {}, "first argument is the model"),
        ((model,), {"clip": -1}, "clip=-1"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            dt.ShardedOptimizer(*arguments, **options)
