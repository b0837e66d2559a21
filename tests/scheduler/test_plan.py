import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from domino_triton.scheduler.lanes import Lanes
from domino_triton.scheduler.plan import COMM, DATA, MAIN, SECOND, Op, Plan

names = st.lists(st.sampled_from("abcde"), max_size=2, unique=True)
programs = st.lists(
    st.tuples(st.sampled_from([MAIN, SECOND, COMM, DATA]), names, names), min_size=1, max_size=14
)


def plan_of(program):
    """Each op writes a record of itself and of what it read."""
    plan = Plan()
    made = set()
    for number, (lane, reads, writes) in enumerate(program):

        def run(*values, number=number, writes=writes):
            return (number, values) if len(writes) == 1 else [(number, values)] * len(writes)

        plan.add(
            [Op(f"op {number}", None, lane, run, [name for name in reads if name in made], writes)]
        )
        made.update(writes)
    return plan


@settings(max_examples=300)
@given(programs)
def test_conflicts_are_ordered_and_no_buffer_is_released_early(program):
    schedule = plan_of(program).schedule()
    before = []
    steps = schedule.steps
    for number, step in enumerate(steps):
        direct = [*step.waits, *(n for n in range(number) if steps[n].op.lane == step.op.lane)]
        before.append({*direct}.union(*(before[n] for n in direct)))
        assert all(steps[n].signals and steps[n].op.lane != step.op.lane for n in step.waits)
        for n, earlier in enumerate(steps[:number]):
            if {*earlier.op.writes} & {*step.op.reads, *step.op.writes} or {*earlier.op.reads} & {
                *step.op.writes
            }:
                assert n in before[number]
        for name in *step.release_before, *step.release_after:
            users = {
                n for n, other in enumerate(steps) if name in (*other.op.reads, *other.op.writes)
            }
            assert step.op.lane == steps[min(users)].op.lane
            assert users <= before[number] | ({number} if name in step.release_after else set())


@settings(max_examples=100)
@given(programs)
def test_lanes_give_what_running_in_order_gives(program):
    plan = plan_of(program)
    want = {}
    got = {}
    for step in plan.schedule("abcde").steps:
        step.perform(want)
    Lanes(torch.device("cpu")).run(plan.schedule("ab"), got)
    assert got == {name: value for name, value in want.items() if name in "ab"}


@pytest.mark.gpu
@given(programs)
def test_blocking_lanes_keep_to_the_callers_stream(program):
    plan = plan_of(program)
    used = []
    plan.ops = [
        replace(op, run=lambda *v, op=op: used.append(torch.cuda.current_stream()) or op.run(*v))
        for op in plan.ops
    ]
    Lanes(torch.device("cuda"), blocking=True).run(plan.schedule(), {})
    assert used == [torch.cuda.current_stream()] * len(program)


def test_compute_runs_while_a_collective_is_in_flight():
    plan = Plan()
    rendezvous = threading.Barrier(2, timeout=20)
    plan.add(
        [
            Op("sum", 0, COMM, rendezvous.wait, [], ["a"]),
            Op("matmul", 1, MAIN, rendezvous.wait, [], ["b"]),
        ]
    )
    plan.add([Op("join", 0, MAIN, lambda a, b: {a, b}, ["a", "b"], ["c"])])
    schedule = plan.schedule(["c"])
    buffers = {}
    Lanes(torch.device("cpu")).run(schedule, buffers)
    assert buffers == {"c": {0, 1}}
    assert str(schedule).splitlines()[2].split() == [
        "2",
        "compute",
        "0",
        "join",
        "[0]",
        "waits",
        "for",
        "0",
    ]


@pytest.mark.parametrize(("failing", "waiting"), [(COMM, MAIN), (MAIN, COMM)])
def test_an_error_on_one_lane_ends_the_run(failing, waiting):
    plan = Plan()
    plan.add(
        [Op("bad", 3, failing, lambda: 1 / 0, [], ["a"]), Op("next", 3, waiting, print, ["a"])]
    )
    with pytest.raises(ZeroDivisionError, match=r"in op bad \[3\]"):
        Lanes(torch.device("cpu")).run(plan.schedule(), {})


@pytest.mark.gpu
@pytest.mark.main
@given(programs)
def test_streams_fork_wait_and_join_as_the_schedule_says(program):
    """Each op adds up the counts of those that it waits for.

    The simulated card refuses any such read unordered.
    """

    def count(number):
        torch.cuda._sleep(10**5)
        counts[number] += 1 + sum(counts[earlier] for earlier in schedule.steps[number].waits)

    plan = plan_of(program)
    main = torch.cuda.current_stream()
    want = []
    plan.ops = [
        replace(op, run=lambda *v, n=n, op=op: count(n) or op.run(*v))
        for n, op in enumerate(plan.ops)
    ]
    counts = torch.zeros(len(program), device="cuda")
    schedule = plan.schedule()
    Lanes(torch.device("cuda")).run(schedule, {})
    for step in schedule.steps:
        want.append(1 + sum(want[earlier] for earlier in step.waits))
    assert torch.cuda.current_stream() == main and counts.tolist() == want
