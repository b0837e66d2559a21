"""Work that runs on all ranks gives each of them the results, or the error."""

import errno
import gc
import json
import os
import socket
import weakref

import pytest
import torch
import torch.distributed as dist

from domino_triton.cluster import rendezvous
from domino_triton.sharding.all_ranks import (
    HostPeers,
    ModelPeers,
    host_peers,
    run_on_all,
    run_on_first,
)
from domino_triton.sharding.ranks import ranks_of
from tests.ranks import mesh, on_ranks, rank


class Unpicklable(ValueError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def _fail(error):
    raise error


def _check_results_and_errors(peers):
    assert run_on_all(peers, lambda: peers.rank) == list(range(peers.size))
    calls = []
    assert run_on_first(peers, lambda: calls.append(1) or "first") == "first"
    assert len(calls) == (peers.rank == 0)

    failing = peers.rank == peers.size - 1
    full = OSError(errno.ENOSPC, "No space left", "a/file")
    undecodable = UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte")
    for error, arrives_as in [
        (full, OSError),
        (FileNotFoundError("gone"), FileNotFoundError),
        (Unpicklable(1, 2), Unpicklable),
        (json.JSONDecodeError("bad", "{", 1), json.JSONDecodeError),
        (undecodable, UnicodeError),
    ]:
        with pytest.raises(arrives_as) as caught:
            run_on_all(peers, lambda error=error: failing and _fail(error), prefix="there: ")
        if failing:
            assert caught.value is error
        else:
            assert type(caught.value) is arrives_as
            assert str(caught.value) == f"there: {error}"
            assert getattr(caught.value, "errno", None) == getattr(error, "errno", None)

    with pytest.raises(ValueError, match=r"^refused$"):
        run_on_first(peers, lambda: _fail(ValueError("refused")))
    if failing:  # A bug waits for nobody.
        with pytest.raises(ZeroDivisionError):
            run_on_all(peers, lambda: 1 / 0)


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_a_process_without_peers():
    _check_results_and_errors(host_peers(5))


@on_ranks(4)
def test_every_transport(tmp_path):
    ranks = ranks_of(mesh(2))
    shared = host_peers(60)
    assert host_peers(60) is shared
    assert shared.group not in (host_peers(30).group, HostPeers(60).group)
    _check_results_and_errors(shared)
    with torch.inference_mode():
        assert ModelPeers(ranks).exchange(rank()) == [0, 1, 2, 3]
    _check_results_and_errors(ModelPeers(ranks))
    if ranks.dp.rank == 1:
        _check_results_and_errors(ModelPeers(ranks, replicas=False))

    port = run_on_first(shared, _free_port)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    store = rendezvous.Rendezvous(60)
    _check_results_and_errors(store.peers("test", 60))
    if rank() == 1:  # A rank's own error is raised even if the others never hear of it.
        rendezvous.LEAVING_TIMEOUT = 0.05
        with pytest.raises(ValueError, match="alone"):
            run_on_all(store.peers("come", 600), lambda: _fail(ValueError("alone")))
    shared.exchange(None)

    old = weakref.ref(shared)
    del shared, ranks
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank(), world_size=4)
    gc.collect()
    assert host_peers(60) is not old()
    assert host_peers(60).exchange(rank()) == [0, 1, 2, 3]
