"""Runs a function on every rank: in the launcher's job that this process is part of, or on ranks started here."""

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

VISIBLE = "CUDA_VISIBLE_DEVICES"
MOST_RANKS = 128
GRACE = 3.0  # seconds for the other ranks to say what they were waiting for, once one has failed


def preload(*modules: str) -> None:
    """Starts the process that ranks are forked from, so that its imports run beside the caller's own.

    It is shown no GPU: some libraries start CUDA when they are imported, which would spoil it for every fork. A rank
    gets the real environment back before it runs anything. It is deaf to signals, which a scheduler sends to every
    process of a job: the ranks would be taken for dead with it, in the middle of their save.
    """
    os.environ.setdefault(
        "PYTORCH_NVML_BASED_CUDA_CHECK", "1"
    )  # Asking for a GPU then does not start CUDA.
    multiprocessing.set_forkserver_preload(list(modules))
    visible = os.environ.get(VISIBLE)
    os.environ[VISIBLE] = ""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS[1:]}
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.environ.pop(VISIBLE) if visible is None else os.environ.update({VISIBLE: visible})


def _finish(status: int) -> NoReturn:
    """Leaves at once: after a failure, an orderly shutdown would wait for peers that are gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _perform(
    function: Callable[..., int | None], arguments: Sequence[Any], report: Callable[[str], None]
) -> int:
    import torch.distributed as dist

    try:
        status = function(*arguments) or 0
        if dist.is_initialized():
            dist.destroy_process_group()
        return status
    except EXPECTED as error:
        report(in_words(error))
    except KeyboardInterrupt:
        _finish(130)
    except BaseException:
        traceback.print_exc()
    _finish(1)


def _rank(
    function: Callable[..., int | None],
    arguments: Sequence[Any],
    environment: dict[str, str],
    pipe: Connection,
) -> None:
    import torch

    for number in STOP_SIGNALS[1:]:
        signal.signal(number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    die_with_parent()
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(
            max(len(os.sched_getaffinity(0)) // int(environment["WORLD_SIZE"]), 1)
        )
    plain_warnings()
    _finish(_perform(function, arguments, pipe.send))


def _supervise(processes: list[Any], pipes: list[Connection]) -> int:
    """Returns the first failure's status, once every rank has ended or been ended."""
    status, deadline, said = 0, 0.0, set[str]()
    alive = {process.sentinel: rank for rank, process in enumerate(processes)}
    while alive and (not deadline or time.monotonic() < deadline):
        for sentinel in wait(list(alive), deadline - time.monotonic() if deadline else None):
            rank = alive.pop(sentinel)
            processes[rank].join()
            if code := processes[rank].exitcode:
                message = (
                    f"rank {rank} was ended by {signal.Signals(-code).name}" if code < 0 else None
                )
                message = pipes[rank].recv() if pipes[rank].poll() else message
                follows = "a peer has died" in (message or "") and any(
                    "was ended" not in m and "a peer" not in m for m in said
                )
                if message and message not in said and not follows:
                    said.add(message)
                    print_error(message)
                status = status or (code if code > 0 else 128 - code)
                deadline = deadline or (
                    0.0 if code > 128 else time.monotonic() + GRACE
                )  # Over 128: an agreed stop.
    return status


def launch(
    function: Callable[..., int | None], arguments: Sequence[Any], ranks: int, inline: bool = True
) -> int:
    """Returns the exit status. No rank outlives the call or this process. With `inline`, one rank is this process."""
    if "RANK" in os.environ or (ranks == 1 and inline):
        return _perform(function, arguments, print_error)
    if ranks > MOST_RANKS:
        raise ValueError(
            f"{ranks} ranks are over the limit of {MOST_RANKS} on one machine; start them with a launcher"
        )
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
    common = {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    common |= {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    context, processes = multiprocessing.get_context("forkserver"), list[Any]()
    pipes = [context.Pipe(duplex=False) for _ in range(ranks)]

    def pass_on(number: int, frame: Any) -> None:
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, number)

    before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        for rank, (_, pipe) in enumerate(pipes):
            environment = common | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            (
                process := context.Process(
                    target=_rank, args=(function, arguments, environment, pipe)
                )
            ).start()
            processes.append(process)
        return _supervise(processes, [pipe for pipe, _ in pipes])
    finally:
        for process in processes:
            process.kill()
            process.join()
        for number, handler in before.items():
            signal.signal(number, handler)
        del store
