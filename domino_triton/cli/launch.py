"""Runs a function on every rank: in a launcher's job, or on ranks that are started here.

Ranks that are started here are forks of a server process, which has done the heavy imports once.
The command's own process supervises them. It passes signals on, and prints each distinct error
once.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from ..messages import EXPECTED, in_words, plain_warnings, print_error
from ..processes import STOP_SIGNALS, die_with_parent

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
MOST_RANKS = 128
GRACE = 3.0  # seconds for the other ranks to say what they were waiting for, once one has failed
# multiprocessing has the fork server ignore SIGINT, and gives it back to the forks.
_IGNORED_BY_SERVER = [number for number in STOP_SIGNALS if number != signal.SIGINT]

RankFunction = Callable[..., int | None]  # returns an exit status, where None is 0


def preload(*modules: str) -> None:
    """Starts the server that ranks are forked from, so that its imports run beside the caller's.

    It is shown no GPU: some libraries start CUDA when they are imported, which would spoil it for
    every fork. A rank gets the real environment back before it runs anything.

    It ignores the stop signals, which a scheduler sends to every process of a job. If it died of
    one, the ranks would be taken for dead with it, in the middle of their save.
    """
    # With this, asking whether there is a GPU does not start CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    multiprocessing.set_forkserver_preload(list(modules))
    visible = os.environ.get(VISIBLE_DEVICES)
    os.environ[VISIBLE_DEVICES] = ""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _IGNORED_BY_SERVER}
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if visible is None:
            del os.environ[VISIBLE_DEVICES]
        else:
            os.environ[VISIBLE_DEVICES] = visible


def launch(
    function: RankFunction,
    arguments: Sequence[Any],
    ranks: int,
    inline: bool = True,
) -> int:
    """Runs the function on every rank, and returns the exit status.

    No rank outlives the call or this process. With `inline`, a lone rank is this process.
    """
    if "RANK" in os.environ or (ranks == 1 and inline):
        return _run_here(function, arguments, print_error)
    if ranks > MOST_RANKS:
        raise ValueError(
            f"{ranks} ranks are over the limit of {MOST_RANKS} on one machine; "
            "start them with a launcher"
        )
    store, port = _start_store()
    context = multiprocessing.get_context("forkserver")
    processes: list[Any] = []
    pipes = [context.Pipe(duplex=False) for _ in range(ranks)]  # for each rank's error

    def pass_on(number: int, frame: Any) -> None:
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, number)

    handlers = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        for rank, (_, sender) in enumerate(pipes):
            environment = _rank_environment(rank, ranks, port)
            process = context.Process(
                target=_rank_main,
                args=(function, arguments, environment, sender),
            )
            process.start()
            processes.append(process)
        return _supervise(processes, [receiver for receiver, _ in pipes])
    finally:
        for process in processes:
            process.kill()
            process.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        del store


def _start_store() -> tuple[Any, int]:
    """Serves the ranks' rendezvous on a free port, which only this machine can reach."""
    import torch.distributed as dist

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, port


def _rank_environment(rank: int, ranks: int, port: int) -> dict[str, str]:
    return {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
    }


def _supervise(processes: list[Any], pipes: list[Connection]) -> int:
    """Waits until every rank has ended, or `GRACE` after one failed. Returns the first failure."""
    status = 0
    deadline = None
    printed: set[str] = set()
    alive = {process.sentinel: rank for rank, process in enumerate(processes)}
    while alive and (deadline is None or time.monotonic() < deadline):
        timeout = None if deadline is None else deadline - time.monotonic()
        for sentinel in wait(list(alive), timeout):
            rank = alive.pop(sentinel)
            processes[rank].join()
            code = processes[rank].exitcode  # -N if signal N killed it
            if not code:
                continue
            message = _error_of(rank, code, pipes[rank])
            if message and _is_news(message, printed):
                printed.add(message)
                print_error(message)
            if not status:
                status = code if code > 0 else 128 - code
            agreed_stop = code > 128  # The others are ending too, and may still be saving.
            if deadline is None and not agreed_stop:
                deadline = time.monotonic() + GRACE
    return status


def _error_of(rank: int, code: int, pipe: Connection) -> str | None:
    if pipe.poll():
        return pipe.recv()
    return f"rank {rank} was ended by {signal.Signals(-code).name}" if code < 0 else None


def _is_news(message: str, printed: set[str]) -> bool:
    """Whether to print a rank's error. The loss of a peer is no news after that peer's error."""
    if message in printed:
        return False
    cause_is_known = any("was ended" not in each and "a peer" not in each for each in printed)
    return not (cause_is_known and "a peer has died" in message)


# On a rank


def _rank_main(
    function: RankFunction,
    arguments: Sequence[Any],
    environment: dict[str, str],
    pipe: Connection,
) -> None:
    import torch

    for number in _IGNORED_BY_SERVER:
        signal.signal(number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    die_with_parent()
    if "OMP_NUM_THREADS" not in environment:
        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(max(cores // int(environment["WORLD_SIZE"]), 1))
    plain_warnings()
    _exit_now(_run_here(function, arguments, pipe.send))


def _run_here(
    function: RankFunction,
    arguments: Sequence[Any],
    report_error: Callable[[str], None],
) -> int:
    """Returns the function's exit status. If it raises, the process ends."""
    import torch.distributed as dist

    try:
        status = function(*arguments) or 0
        if dist.is_initialized():
            dist.destroy_process_group()
        return status
    except EXPECTED as error:
        report_error(in_words(error))
    except KeyboardInterrupt:
        _exit_now(128 + signal.SIGINT)
    except BaseException:
        traceback.print_exc()
    _exit_now(1)


def _exit_now(status: int) -> NoReturn:
    """Leaves at once: after a failure, an orderly shutdown would wait for peers that are gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
