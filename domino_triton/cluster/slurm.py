"""Gives the tasks of a bare `srun` the variables that torchrun would have set."""

import os
import re
import sys

# The ports to choose from, which lie below the range that Linux hands out by itself.
FIRST_PORT = 20000
PORTS = 10000


def first_host(hosts: str) -> str:
    """The first host of a list such as "gpu[07-09,12]-ib,cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def tasks_on(node: int, counts: str) -> int:
    """The number of tasks on a node, from a list such as "8(x3),4"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][node]


def is_a_task() -> bool:
    """Whether this is one of several tasks that srun has started.

    A batch script is none, nor is what is typed into a shell of srun's.
    """
    typed = "SLURM_PTY_PORT" in os.environ and sys.stdin is not None and sys.stdin.isatty()
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not typed


def join_step() -> None:
    """Sets torchrun's variables from SLURM's. Does nothing under torchrun, or outside srun."""
    env = os.environ
    if "RANK" in env or not is_a_task():
        return
    local_ranks = tasks_on(int(env["SLURM_NODEID"]), env["SLURM_STEP_TASKS_PER_NODE"])
    env["RANK"] = env["SLURM_PROCID"]
    env["WORLD_SIZE"] = env["SLURM_STEP_NUM_TASKS"]
    env["LOCAL_RANK"] = env["SLURM_LOCALID"]
    env["LOCAL_WORLD_SIZE"] = str(local_ranks)

    step_number = int(env["SLURM_JOB_ID"]) * 37 + int(env["SLURM_STEP_ID"])
    env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
    env.setdefault("MASTER_PORT", str(FIRST_PORT + step_number % PORTS))

    threads = env.get("SLURM_CPUS_PER_TASK")
    if not threads:
        threads = str(max(int(env.get("SLURM_CPUS_ON_NODE", 1)) // local_ranks, 1))
    env.setdefault("OMP_NUM_THREADS", threads)


def started_by_srun() -> bool:
    """Whether srun has started this rank, with no torchrun in between."""
    return is_a_task() and not under_torchrun()


def binds_gpus() -> bool:
    """Whether srun shows each task only its own card."""
    asked = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"} & os.environ.keys()
    return started_by_srun() and (bool(asked) or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", ""))


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def end_time() -> float | None:
    """When SLURM ends the job, in seconds since 1970. It says so from 23.02 on."""
    end = os.environ.get("SLURM_JOB_END_TIME")
    return float(end) if end else None
