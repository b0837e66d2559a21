"""A graphed step of plain torch modules. tests/domino_triton/test_graphs.py has our models."""

import gc
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group

from domino_triton.graphs.deadline import Deadline
from domino_triton.graphs.step import Graphed
from domino_triton.profiling import measure, tracing
from domino_triton.scheduler.capturing import capturing, on_replay, undisturbed
from domino_triton.scheduler.collectives import is_nccl2
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.main]


def training(kind=torch.optim.AdamW, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)).cuda()
    optimizer = kind(model.parameters(), lr=0.1, **options)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean() * (1 + model.training)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


CHANGES = {
    "learning rate": lambda model, group: group.update(lr=0.01),
    "weight decay": lambda model, group: group.update(weight_decay=0.5),
    "mode": lambda model, group: model.eval(),
    "frozen set": lambda model, group: model[0].requires_grad_(False),
}


@pytest.mark.parametrize(("change", "replays"), list(zip(CHANGES, (7, 6, 6, 5), strict=True)))
def test_a_change_after_the_capture_is_followed(change, replays):
    results = []
    for wrap in lambda step: step, Graphed:
        model, optimizer, step = training(fused=True)
        step = wrap(step)
        losses = []
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for number, x in enumerate(torch.randn(9, 5, 3).cuda()):
                if number == 4:
                    CHANGES[change](model, optimizer.param_groups[0])
                losses.append(step(x).detach())
        results.append((torch.stack(losses), model[1].weight, model[1].weight.grad))
    for got, want in zip(*results, strict=True):
        assert_close(got, want)
    assert step.replays == replays and any("ran eagerly" in str(w.message) for w in said) == (
        replays < 7
    )


def test_participants_hear_of_a_capture_just_before_it():
    (_, optimizer, step) = training(fused=True)
    heard = []
    step = Graphed(step)
    optimizer.before_capture = lambda: heard.append((step.calls, capturing()))
    for x in torch.randn(5, 2, 3).cuda():
        step(x)
    assert heard == [(3, False)]


def test_a_rate_that_cannot_live_on_the_device_is_not_frozen_in_silence():
    model, optimizer, step = training(torch.optim.SGD)
    step = Graphed(step)
    x = torch.randn(5, 3).cuda()
    for _ in range(3):
        step(x)
    before = model[0].weight.clone()
    optimizer.param_groups[0]["lr"] = 0.0
    with pytest.warns(UserWarning, match="ran eagerly"):
        step(x)
    assert step.replays == 1 and torch.equal(model[0].weight, before)


@pytest.mark.filterwarnings("ignore:a graphed step ran eagerly")
def test_gradients_accumulate_across_eager_and_replayed_calls():
    (model, _, _) = training()
    parts = torch.randn(4, 2, 3).cuda()
    calls = []

    @Graphed
    def step(x):
        on_replay(lambda: calls.append(None))
        model(x).sum().backward()

    for _ in range(3):
        model.zero_grad()
        for part in parts:
            step(part)
    assert_close(model[0].weight.grad, torch.autograd.grad(model(parts).sum(), model[0].weight)[0])
    assert len(calls) == step.replays == 8


def test_a_gpus_measurement_outlives_a_blind_profiler_and_holds_one_graph_at_a_time(monkeypatch):
    def watched(x):
        if capturing():
            captures.append((measure.blocking_requested(), step.captured))
        return plain(x)

    (_, _, plain) = training(fused=True)
    captures = []
    step = Graphed(watched)
    monkeypatch.setattr(tracing, "trace", lambda call: [call()][:0])
    monkeypatch.setattr(measure, "NVML_SECONDS", 1e-9)
    report = measure._on_gpu(torch.device("cuda", 0), step, torch.randn(2, 3).cuda())
    assert "not available: the profiler" in str(report) and report.replayed
    assert captures == [(False, False), (True, False)]


@pytest.mark.parametrize("order", ["step first", "group first", "a later group", "a subgroup goes"])
@on_ranks(1)
def test_graphs_are_freed_before_their_process_group(order):
    """NCCL would hang otherwise. The back end here notes the graphs alive at its shutdown."""
    alive = []
    steps = []
    shut_down = dist.ProcessGroup.shutdown

    def shutdown(group):
        alive.append(sum(step.captured for step in steps))
        shut_down(group)

    def start():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    dist.ProcessGroup.shutdown = shutdown
    if order != "step first":
        start()
    steps += [Graphed(training(fused=True)[2]) for _ in range(2)]
    if order == "a later group":
        destroy_process_group()
    if not dist.is_initialized():
        start()
    groups = [dist.new_group() for _ in range(11)]
    for step in steps:
        for x in torch.randn(3, 2, 3).cuda():
            step(x)
    gc.collect()
    alive.clear()
    assert all(step.captured for step in steps)
    destroy_process_group(groups[3] if order == "a subgroup goes" else None)
    assert alive == [0] * (1 if order == "a subgroup goes" else 12)


@on_ranks(2)
def test_under_hip_no_thread_queries_an_event_beside_a_capture():
    """HIP would spoil the capture. NCCL's watchdogs have nothing left to query, and ours waits."""

    class Event:
        def query(self):
            queries.append(True)
            return False

    def drain(group, real=dist.ProcessGroup._wait_for_pending_works):
        drained.append(group)
        real(group)

    group = mesh(2, "cuda").get_group("tp")
    queries = []
    drained = []
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    torch.cuda.device_count = lambda: 1  # torch would ask amdsmi.
    torch.version.hip = "7.0"
    dist.ProcessGroup._wait_for_pending_works = drain
    deadline = Deadline(9, torch.device("cuda", 0))
    with undisturbed():
        deadline.watch(Event(), "a replay")
        time.sleep(1.2)
        assert (group in drained) != is_nccl2(group) and not queries
    time.sleep(0.2)
    deadline.close()
    assert queries
