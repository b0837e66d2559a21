"""Several hosts, and SLURM."""

import json
import os
import signal
import socket
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
import triton

import domino_triton as dt
from domino_triton.cli.app import main
from domino_triton.cli.launch import launch, preload
from domino_triton.cluster import hosts, slurm
from domino_triton.run import across_hosts, stopping
from domino_triton.scheduler.collectives import Unreachable, connecting, lost_a_peer
from tests.command import TORCHRUN, metrics
from tests.hosts import two_hosts
from tests.jobs import STEPS, assert_same_run, reach, started
from tests.ranks import PRELOADED, on_ranks, rank

LAUNCHERS = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "TORCHELASTIC_USE_AGENT_STORE",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def agents(cluster, ranks, *arguments):
    common = [*TORCHRUN, "--nnodes", 2, "--nproc-per-node", ranks, "--master-addr", cluster.first]
    common += ["--master-port", free_port()]
    first, second = (
        [*on, *common, "--node-rank", n, "-m", "domino_triton", *arguments]
        for n, on in enumerate(cluster.on)
    )
    with started(*first) as one, started(*second) as other:
        yield one, other


@pytest.mark.slow
def test_two_hosts_train_lose_one_and_resume_at_another_size_with_tp_across(job, plain, tmp_path):
    out = tmp_path / "run"
    flags = ["--tp", 2, "--micro-batch", 2, "--device", "cpu", "--timeout", 100, "--out", out]
    with two_hosts(tmp_path) as cluster:
        with agents(cluster, 2, *job, *flags) as (first, second):
            reach(out, 7, first)
            for process in [*psutil.Process(second.pid).children(recursive=True), second]:
                process.kill()
            shown, errors = first.communicate()
        assert first.returncode == 1
        assert "was waiting for the" in errors
        assert "a peer has died" in errors
        for line in (
            "float32, tp=2 dp=2 over gloo",
            "kernels  torch",
            "2 chunks, sharded boundary",
            "not captured",
            "hidden",
        ):
            assert line in shown
        with agents(cluster, 1, "train", "--resume", "--no-overlap-check", *flags) as (
            first,
            second,
        ):
            (shown, errors) = first.communicate()
            _ = second.communicate()
        assert first.returncode == second.returncode == 0, errors
    assert "tp=2 dp=1 over gloo" in shown and "resume   after step" in shown
    assert_same_run(out, plain)


def become_a_task(job_id, **more):
    """What srun leaves in the environment of a step with one task on each of two nodes."""
    number = str(rank())
    for name in *LAUNCHERS, "MASTER_PORT":
        del os.environ[name]
    step = {
        "JOB_ID": job_id,
        "STEP_ID": 0,
        "STEP_NUM_TASKS": 2,
        "STEP_TASKS_PER_NODE": "1(x2)",
        "LOCALID": 0,
    }
    step |= {
        "PROCID": number,
        "NODEID": number,
        "STEP_NODELIST": "127.0.0.[1-2]",
        "CPUS_PER_TASK": 1,
        **more,
    }
    os.environ.update({f"SLURM_{name}": str(value) for name, value in step.items()})


def command(*arguments, shown):
    sys.argv = ["domino-triton", *map(str, arguments)]
    with shown.open("w") as sys.stdout, pytest.raises(SystemExit) as end:
        sys.stderr = sys.stdout
        main()
    sys.stdout = sys.__stdout__
    sys.stderr = sys.__stderr__
    return end.value.code, shown.read_text()


@on_ranks(2)
def test_bare_srun_makes_one_job_which_saves_before_its_time_is_up(job, plain, tmp_path):
    end = int(time.time()) + 3600
    become_a_task(os.getppid(), JOB_END_TIME=end)

    def clock():
        """After the fourth step, one rank finds the end ten seconds away."""
        late = rank() == 1 and (out / "metrics.jsonl").exists() and len(metrics(out)) >= 4
        return end - 10 if late else time.time()

    out = tmp_path / "run"
    stopping.time = SimpleNamespace(time=clock)
    flags = ["--device", "cpu", "--no-overlap-check", "--out", out]
    status, shown = command(*job, *flags, shown=tmp_path / os.environ["SLURM_PROCID"])
    assert status == 128 + signal.SIGTERM
    if rank() == 0:
        done = len(metrics(out))
        assert "tp=2 dp=1" in shown
        assert f"stopped after step {done} and saved" in shown
        assert 4 <= done < STEPS
        assert metrics(out) == pytest.approx(metrics(plain)[:done], rel=1e-4)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("out", "--out is not shared"),
        ("data", "--data comes out differently on rank 1"),
        ("missing", "b.jsonl"),
    ],
)
@on_ranks(2)
def test_hosts_that_differ_are_told_so_before_the_first_step(job, difference, message, tmp_path):
    own = tmp_path / str(rank())
    own.mkdir()
    os.chdir(own)
    if difference != "missing" or rank() == 0:
        (own / "b.jsonl").write_text(
            json.dumps({"text": f"host {rank() * (difference == 'data')} " * 99})
        )
    become_a_task(os.getppid())
    across_hosts.SEEN_WITHIN = 0.3
    flags = [
        "--data",
        "b.jsonl",
        "--device",
        "cpu",
        "--out",
        "run" if difference == "out" else tmp_path / "run",
    ]
    status, shown = command(*job[:3], *flags, shown=own / "shown")
    assert status == 1 and message in shown and (rank() or not list(tmp_path.glob("**/run/*")))


@on_ranks(2)
def test_a_script_of_ones_own_joins_the_other_tasks_too():
    become_a_task(os.getppid())
    mesh = dt.init(device="cpu")
    total = torch.tensor(rank() + 1)
    torch.distributed.all_reduce(total, group=mesh["tp"].get_group())
    assert total == 3 and os.environ["LOCAL_WORLD_SIZE"] == "1"


def _signal_the_parent(parent):
    signal.signal(signal.SIGTERM, lambda number, frame: os._exit(128 + number))
    dt.init(device="cpu")
    if rank() == 0:
        os.kill(parent, signal.SIGTERM)
    time.sleep(60)


def test_a_signal_to_the_command_alone_reaches_its_ranks():
    preload(*PRELOADED)
    assert launch(_signal_the_parent, [os.getpid()], 2) == 128 + signal.SIGTERM


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    return os.environ


def test_a_run_stops_in_time_for_two_steps_and_two_saves(environment, monkeypatch):
    monkeypatch.setattr(stopping, "time", SimpleNamespace(time=lambda: now))
    environment["SLURM_JOB_END_TIME"] = "2000"
    now = 0
    run = stopping.Stopping(100 * 10**9)
    votes = {}
    for now in 0, 600, *range(620, 2000, 20):  # The first step compiles.
        run.step_begins()
        votes[now] = run.vote()
    # 2000 - 30 - 2 * (20 + 100), and the next step
    assert min(now for now, vote in votes.items() if vote) == 1740
    now = 1900  # A job that starts so late would otherwise never get on.
    assert not stopping.Stopping(100 * 10**9).vote()


def test_a_save_that_torchrun_would_cut_short_is_warned_of(environment):
    assert stopping.Stopping(10**11).torchrun_warning() is None
    environment["TORCHELASTIC_RUN_ID"] = "none"
    assert "set TORCH_ELASTIC_SHUTDOWN_TIMEOUT=200" in stopping.Stopping(10**11).torchrun_warning()
    assert stopping.Stopping(10**9).torchrun_warning() is None
    environment[stopping.SHUTDOWN_TIMEOUT] = "200"
    assert stopping.Stopping(10**11).torchrun_warning() is None


def test_slurms_lists_are_read():
    lists = {
        "gpu[07-09,12]-ib,cpu1": "gpu07-ib",
        "a,b[1-2]": "a",
        "r[1-2]n[03,05]": "r1n03",
        "n1.example": "n1.example",
    }
    assert {text: slurm.first_host(text) for text in lists} == lists
    assert [slurm.tasks_on(node, "8(x3),4,2(x2)") for node in range(6)] == [8, 8, 8, 4, 2, 2]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1", "RANK": "9"},
    ],
    ids=["a batch script", "one task", "torchrun under srun"],
)
def test_what_is_no_task_of_a_bare_srun_is_left_alone(environment, variables):
    environment.update(variables)
    before = dict(environment)
    slurm.join_step()
    assert environment == before


@pytest.mark.parametrize(("kind", "parted"), [("nfs4", True), ("lustre", True), ("ext4", False)])
def test_hosts_do_not_share_a_triton_cache_over_the_network(kind, parted, monkeypatch, tmp_path):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="nfs"),
        SimpleNamespace(mountpoint=str(tmp_path), fstype=kind),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with triton.knobs.cache.scope():
        hosts.separate_triton_cache()
        hosts.separate_triton_cache()
        assert triton.knobs.cache.dir == str(
            tmp_path / socket.gethostname() if parted else tmp_path
        )


def test_gloo_finding_no_route_is_not_taken_for_a_death():
    with pytest.raises(Unreachable, match="set GLOO_SOCKET_IFNAME") as caught, connecting():
        raise RuntimeError(
            "Gloo connectFullMesh failed with [pair.cc:152] timed out connecting: "
            "Connection refused"
        )
    assert not lost_a_peer(caught.value)
