import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from domino_triton.scheduler.lanes import Lanes
from domino_triton.scheduler.plan import COMM, DATA, MAIN, SECOND, Op, Plan
from tests import pretend_cuda

names = st.lists(st.sampled_from("abcde"), max_size=2, unique=True)
programs = st.lists(st.tuples(st.sampled_from([MAIN, SECOND, COMM, DATA]), names, names), min_size=1, max_size=14)


def plan_of(program):
    """Each op writes a record of itself and of what it read."""
    plan, made = Plan(), set()
    for number, (lane, reads, writes) in enumerate(program):

        def run(*values, number=number, writes=writes):
            return (number, values) if len(writes) == 1 else [(number, values)] * len(writes)

        plan.add([Op(f"op {number}", None, lane, run, [name for name in reads if name in made], writes)])
        made.update(writes)
    return plan


@settings(max_examples=300)
@given(programs)
def test_conflicts_are_ordered_and_no_buffer_is_released_early(program):
    schedule, before = plan_of(program).schedule(), []
    steps = schedule.steps
    for number, step in enumerate(steps):
        direct = [*step.waits, *(n for n in range(number) if steps[n].op.lane == step.op.lane)]
        before.append({*direct}.union(*(before[n] for n in direct)))
        assert all(steps[n].signals and steps[n].op.lane != step.op.lane for n in step.waits)
        for n, earlier in enumerate(steps[:number]):
            if {*earlier.op.writes} & {*step.op.reads, *step.op.writes} or {*earlier.op.reads} & {*step.op.writes}:
                assert n in before[number]
        for name in *step.release_before, *step.release_after:
            users = {n for n, other in enumerate(steps) if name in (*other.op.reads, *other.op.writes)}
            assert step.op.lane == steps[min(users)].op.lane
            assert users <= before[number] | ({number} if name in step.release_after else set())


@settings(max_examples=100)
@given(programs)
def test_lanes_give_what_running_in_order_gives(program):
    plan, want, got = plan_of(program), {}, {}
    for step in plan.schedule("abcde").steps:
        step.perform(want)
    Lanes(torch.device("cpu")).run(plan.schedule("ab"), got)
    assert got == {name: value for name, value in want.items() if name in "ab"}


@given(programs)
def test_blocking_lanes_keep_to_the_callers_stream(program):
    with pytest.MonkeyPatch.context() as patch:
        main, used = pretend_cuda.install(patch), []
        plan, lanes = plan_of(program), Lanes(torch.device("cpu"), blocking=True)
        plan.ops = [
            replace(op, run=lambda *v, op=op: used.append(torch.cuda.current_stream()) or op.run(*v)) for op in plan.ops
        ]
        lanes.streams = {lane: pretend_cuda.Stream() for lane in (SECOND, COMM, DATA)}
        lanes.run(plan.schedule(), {})
    assert used == [main] * len(program)


def test_compute_runs_while_a_collective_is_in_flight():
    plan, meeting = Plan(), threading.Barrier(2, timeout=20)
    plan.add([Op("sum", 0, COMM, meeting.wait, [], ["a"]), Op("matmul", 1, MAIN, meeting.wait, [], ["b"])])
    plan.add([Op("join", 0, MAIN, lambda a, b: {a, b}, ["a", "b"], ["c"])])
    Lanes(torch.device("cpu")).run(schedule := plan.schedule(["c"]), buffers := {})
    assert buffers == {"c": {0, 1}}
    assert str(schedule).splitlines()[2].split() == ["2", "compute", "0", "join", "[0]", "waits", "for", "0"]


@pytest.mark.parametrize(("failing", "waiting"), [(COMM, MAIN), (MAIN, COMM)])
def test_an_error_on_one_lane_ends_the_run(failing, waiting):
    plan = Plan()
    plan.add([Op("bad", 3, failing, lambda: 1 / 0, [], ["a"]), Op("next", 3, waiting, print, ["a"])])
    with pytest.raises(ZeroDivisionError, match=r"in op bad \[3\]"):
        Lanes(torch.device("cpu")).run(plan.schedule(), {})


@given(programs)
def test_streams_fork_wait_and_join_as_the_schedule_says(program):
    def launch(number):
        done = torch.cuda.current_stream().done
        assert {"caller", *schedule.steps[number].waits} <= done
        done.add(number)

    with pytest.MonkeyPatch.context() as patch:
        (main := pretend_cuda.install(patch)).done.add("caller")
        plan, lanes = plan_of(program), Lanes(torch.device("cpu"))
        plan.ops = [replace(op, run=lambda *v, n=n, op=op: launch(n) or op.run(*v)) for n, op in enumerate(plan.ops)]
        lanes.streams = {lane: pretend_cuda.Stream() for lane in (SECOND, COMM, DATA)}
        lanes.run(schedule := plan.schedule(), {})
        assert torch.cuda.current_stream() is main and main.done == {"caller", *range(len(program))}
