"""An optimizer with `offload=True` against the resident one, bit for bit."""

import copy
import pickle
import threading
import warnings
from functools import partial

import pytest
import torch

import domino_triton as dt
from domino_triton.kernels import adam
from domino_triton.scheduler import pinned
from domino_triton.training import storage
from tests.domino_triton.test_trainer_checkpoints import losses_of, saving
from tests.ranks import devices, gathered, mesh, on_ranks

SIZES = (3, 700), (7,), (50, 9), (1,), (33, 40)


class CountsInGroup(torch.optim.Optimizer):
    """Counts its steps as apex's optimizers do, and makes its 16-bit state anew at each."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def count(self, group):
        group["step"] = group.get("step", 0) + 1
        return group["step"]

    def step(self):
        for group in self.param_groups:
            step = self.count(group)
            for parameter in [each for each in group["params"] if each.grad is not None]:
                state = self.state[parameter]
                state["sum"] = (state.get("sum", 0) + parameter.grad).bfloat16()
                parameter.sub_(state["sum"], alpha=group["lr"] / step)


def own_model(device, dtype):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(size, generator=generator) for size in SIZES]
    return torch.nn.ParameterList(values).to(device, dtype)


def give_gradients(model, number):
    generator = torch.Generator().manual_seed(number)
    for index, parameter in enumerate(model):
        values = torch.randn(parameter.shape, generator=generator)
        values *= torch.inf if number in (0, 3) else 10.0**-number
        parameter.grad = None if (index, number) == (0, 2) else values.to(parameter)


def assert_same(first, second):
    """Of two pairs of a model and its optimizer."""
    for _, optimizer in first, second:
        assert optimizer.state_dict()["masters"]
    exactly = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)
    exactly(*(dt.full_state_dict(model) for model, _ in (first, second)))
    for part in "masters", "state", "loss_scale":
        exactly(*(optimizer.state_dict()[part] for _, optimizer in (first, second)))


def assert_on_host(optimizer):
    for own in optimizer.slices.values():
        tensors = [value for value in optimizer.state[own.master].values() if value.ndim]
        if own.is_copy:
            tensors.append(own.master)
        else:
            assert own.master.data_ptr() == own.weight.data_ptr()
        assert {each.data_ptr() for each in tensors} <= optimizer.host.storages()
        assert all(each.is_cpu and each.is_pinned() >= own.weight.is_cuda for each in tensors)


@devices
@on_ranks(2)
def test_each_kind_of_optimizer_steps_as_it_does_when_resident(device):
    def built(kind, dtype, settings, offload):
        model = own_model(device, dtype)
        groups = [{"params": list(model[:2])}, {"params": list(model[2:]), "lr": 0.05}]
        options = {"params": groups, "lr": 0.01, "clip": 1.0, "offload": offload}
        return model, dt.ShardedOptimizer(model, kind, **options, **settings)

    warnings.filterwarnings("ignore", "skipped an optimizer step")
    mesh(1, device)
    cases = [
        (torch.optim.AdamW, torch.bfloat16, {}),
        (torch.optim.Adam, torch.float32, {"amsgrad": True}),
        (torch.optim.NAdam, torch.float16, {}),
        (torch.optim.SGD, torch.bfloat16, {"momentum": 0.9}),
    ]
    if device == "cpu":
        cases += [(torch.optim.Adagrad, torch.float32, {"initial_accumulator_value": 0.1})]
        cases += [(torch.optim.RMSprop, torch.bfloat16, {}), (CountsInGroup, torch.float32, {})]
    for kind, dtype, settings in cases:
        pairs = [built(kind, dtype, settings, offload) for offload in (True, False)]
        for number in range(6):
            for model, optimizer in pairs:
                if number == 4:  # An edit through `.data` leaves no trace.
                    model[2].data[5] = 2.0
                    optimizer.param_groups[0]["lr"] = 0.03
                give_gradients(model, number)
                optimizer.step()
                assert optimizer.skipped == (number in (0, 3))
        assert_same(*pairs)
        assert_on_host(pairs[0][1])
        assert not torch.equal(pairs[0][0][0], own_model(device, dtype)[0])


def tiny(ranks, offload, kind=dt.ShardedOptimizer, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    model = dt.from_config("tiny", ranks, dtype=dtype, **options)
    return model, kind(model, lr=0.01, clip=1.0, offload=offload)


def train(model, optimizer, steps=1):
    for number in range(steps):
        ids = torch.arange(number, number + 16).view(1, 16) + model.ranks.dp.rank
        model(ids, labels=ids).loss.backward()
        optimizer.step()


@pytest.mark.slow
@on_ranks(2)
def test_state_goes_between_offloaded_and_resident_and_to_another_layout(tmp_path):
    over_dp = mesh(1)
    over_tp = mesh(2)
    for kind, dtype in (dt.ShardedOptimizer, torch.float32), (dt.Muon, torch.bfloat16):
        make = partial(tiny, kind=kind, dtype=dtype)
        saved = [make(over_dp, offload, shard_weights=True) for offload in (True, False)]
        moved = [make(over_tp, offload) for offload in (False, True)]
        for pair, other in zip(saved, moved, strict=True):
            train(*pair, steps=2)
            dt.save_checkpoint(tmp_path, *pair)
            dt.load_checkpoint(tmp_path, *other)
            train(*other)
        assert_same(*saved)
        assert_same(*moved)
        assert_on_host(moved[1][1])

        again = [make(over_tp, offload) for offload in (True, False)]
        for (_, optimizer), pair in zip(moved, again, strict=True):
            pair[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for pair in *moved, *again:
            train(*pair)
        assert_same(moved[0], again[0])
        assert_same(moved[0], again[1])
        assert_on_host(again[0][1])
        # No tensor drags the whole of the host's memory into a pickle.
        pickled = pickle.dumps(list(again[0][1].state.values()))
        assert len(pickled) < again[0][1].memory().host + 2**16


@on_ranks(1)
def test_a_background_save_copies_nothing_and_holds_the_next_step_back(tmp_path):
    def slowly(tensors, path, real=storage.save_file):
        written.update(each.untyped_storage().data_ptr() for each in tensors.values())
        assert not stepped.wait(0.2)
        real(tensors, path)

    written = set()
    stepped = threading.Event()
    storage.save_file = slowly
    ranks = mesh(1)
    pairs = [tiny(ranks, offload) for offload in (True, False)]
    for pair in pairs:
        train(*pair)
    done = dt.save_checkpoint(tmp_path, *pairs[0], background=True)
    train(*pairs[0])
    stepped.set()
    dt.load_checkpoint(done.result(), *pairs[0])
    assert_same(*pairs)
    assert pairs[0][1].host.storages() <= written


@pytest.mark.gpu
@pytest.mark.main
@on_ranks(1)
def test_a_graphed_step_follows_its_scheduler_and_a_load(tmp_path):
    def trained(kind, offload):
        model = own_model("cuda", torch.bfloat16)
        groups = [{"params": list(model[::2]), "use_muon": True}, {"params": list(model[1::2])}]
        optimizer = kind(model, params=groups, lr=0.01, clip=1.0, offload=offload)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @dt.graphed
        def step(factor):
            loss = sum(parameter.float().sin().sum() for parameter in model)
            optimizer.scale(loss * factor).backward()
            optimizer.step()

        for number in range(7):
            step(torch.tensor(torch.inf if number == 4 else 1e-3, device="cuda"))
            scheduler.step()
            if number == 3:
                dt.save_checkpoint(tmp_path, model, optimizer)
            if number == 5:
                dt.load_checkpoint(tmp_path, model, optimizer)
        assert step.replays >= 4
        return model, optimizer

    warnings.filterwarnings("ignore", "skipped an optimizer step")
    mesh(1, "cuda")
    rmsprop = partial(dt.ShardedOptimizer, optimizer=torch.optim.RMSprop)
    for kind in dt.Muon, rmsprop:
        pairs = [trained(kind, offload) for offload in (True, False)]
        assert_same(*pairs)
        assert_on_host(pairs[0][1])


@pytest.mark.softcard
@on_ranks(1)
def test_many_small_parameters_take_few_launches_and_the_memory_that_is_foretold():
    from tests.softcard import work

    mesh(1, "cuda")
    model = torch.nn.ParameterList(torch.ones(16, 100) for _ in range(200))
    model.to("cuda", torch.bfloat16)
    optimizer = dt.ShardedOptimizer(model, offload=True)
    for _ in range(2):
        for parameter in model:
            parameter.grad = torch.ones_like(parameter)
        optimizer.masters.untraced = []  # as for our layers' parameters
        optimizer._complete_gradients()
        before = work.counts.copy()
        waits = work.waits()
        optimizer.step()
    launches = work.counts - before
    assert launches["triton"] == 8 and launches["aten"] < 8 * 6 + 22 and work.waits() == waits
    optimizer.state_dict()
    assert work.waits() == waits + 1
    values = 200 * 1600
    assert optimizer.memory() == (3 * 12 * values // 8 + 4 * values // adam.BLOCK, 0, 12 * values)


@pytest.mark.slow
@on_ranks(1)
def test_a_trainer_offloads_when_its_arguments_ask(tmp_path):
    link = mesh(1)
    want = losses_of(saving(link, tmp_path / "resident"))
    cases = [
        ({"optim_args": "offload=True"}, None),
        ({"optim": "paged_adamw_32bit"}, str(tmp_path / "resident" / "checkpoint-1")),
    ]
    for changes, checkpoint in cases:
        trainer = saving(link, tmp_path / "offloaded", **changes)
        assert losses_of(trainer, resume_from_checkpoint=checkpoint) == pytest.approx(want, 1e-6)
        assert type(trainer.optimizer.inner) is torch.optim.AdamW
        assert_on_host(trainer.optimizer)
    with pytest.raises(ValueError, match="write offload=True or"):
        saving(link, tmp_path, optim_args="offload=cpu")


class CountsInItself(CountsInGroup):
    steps = 0

    def count(self, group):
        self.steps += 1
        return self.steps


class KeepsScales(CountsInGroup):
    def count(self, group):
        self.state[group["params"][0]]["scales"] = torch.ones(16)
        return 1


@on_ranks(1)
def test_what_cannot_be_offloaded_is_refused():
    model = own_model("cpu", torch.bfloat16)
    for kind, words in (CountsInItself, "for each block"), (KeepsScales, "'scales' is neither"):
        with pytest.raises(ValueError, match=words):
            dt.ShardedOptimizer(model, kind, lr=0.1, offload=True)
    with pytest.raises(TypeError, match="neither True nor False"):
        dt.ShardedOptimizer(model, offload="optimizer")

    optimizer = dt.ShardedOptimizer(model, offload=True)
    model.float()
    give_gradients(model, 1)
    with pytest.raises(RuntimeError, match="cast since its optimizer was offloaded"):
        optimizer.step()
    dt.ShardedOptimizer(model, offload=True).step()


@pytest.mark.gpu
@on_ranks(2)
def test_a_host_that_is_too_small_for_its_ranks_is_refused_on_all_of_them():
    mesh(1, "cuda")
    model = own_model("cuda", torch.bfloat16)
    sizes = gathered(dt.ShardedOptimizer(model, offload=True).memory().host)
    rank = torch.distributed.get_rank()
    pinned.host_memory_available = lambda: 2**30 if rank else sizes[0] + 1
    with pytest.raises(MemoryError, match="another rank's host" if rank else "more of host memory"):
        dt.ShardedOptimizer(model, offload=True)
    give_gradients(model, 1)
    dt.ShardedOptimizer(model).step()
