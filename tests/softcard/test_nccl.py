"""Collectives, through torch's real NCCL process group."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

from domino_triton.cli.launch import launch, preload
from tests.ranks import PRELOADED, on_ranks, rank
from tests.softcard import work
from tests.softcard.library import native
from tests.softcard.refusals import captured, ones, refused

pytestmark = pytest.mark.softcard


def join():
    os.environ["SOFTCARD_CARDS"] = os.environ["WORLD_SIZE"]
    torch.cuda.set_device(rank())
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank()))


@on_ranks(3)
def test_each_collective_moves_the_right_values():
    join()
    everyones = torch.arange(9.0).view(3, 3) ** 2
    own = everyones[rank()].cuda()

    def after(collective, size, *arguments, **options):
        out = ones(size)
        collective(out, *arguments, **options)
        return out.cpu()

    def in_place(collective, **options):
        return after(lambda out: collective(out.copy_(own), **options), 3)

    assert torch.equal(in_place(dist.all_reduce), everyones.sum(0))
    assert torch.equal(in_place(dist.all_reduce, op=dist.ReduceOp.MAX), everyones[2])
    assert torch.equal(
        in_place(dist.reduce, dst=1), everyones.sum(0) if rank() == 1 else everyones[rank()]
    )
    assert torch.equal(in_place(dist.broadcast, src=1), everyones[1])
    assert torch.equal(after(dist.all_to_all_single, 3, own), everyones[:, rank()])
    assert after(dist.reduce_scatter, 1, list(own.split(1))) == everyones[:, rank()].sum()
    gathered = ones(3, 3)
    dist.all_gather(list(gathered), own)
    assert torch.equal(gathered.cpu(), everyones)
    ring = [
        dist.P2POp(dist.irecv, gathered[0], (rank() - 1) % 3),
        dist.P2POp(dist.isend, own, (rank() + 1) % 3),
    ]
    for transfer in dist.batch_isend_irecv(ring):
        transfer.wait()
    assert torch.equal(gathered[0].cpu(), everyones[rank() - 1])


@on_ranks(2)
def test_a_group_is_one_launch_and_runs_when_it_ends():
    join()
    first, second = ones(2, 4)
    before = work.counts.copy()
    native.ncclGroupStart()
    dist.all_reduce(first)
    dist.all_reduce(second)
    too_early = first.tolist()
    native.ncclGroupEnd()
    torch.cuda.synchronize()
    assert (too_early[0], first[0], second[0]) == (1, 2, 2)
    counted = work.counts - before
    assert (counted["nccl launch"], counted["collective"]) == (1, 2)
    dist.all_reduce(first)
    assert (work.counts - before)["nccl launch"] == 2


@on_ranks(3)
def test_each_communicator_is_counted_on_its_own_ranks():
    join()
    assert work.counts["communicator"] == 1
    pair = dist.new_group([0, 2])
    if rank() != 1:
        x = ones(1) * rank()
        dist.all_reduce(x, group=pair)
        assert x == 2
    assert work.counts["communicator"] == (1 if rank() == 1 else 2)


@pytest.mark.parametrize("fault", ["collective", "size", "type", "graph"])
@on_ranks(2)
def test_ranks_that_disagree(fault):
    join()
    x = ones(4)
    graph = captured(lambda: dist.all_reduce(x))
    graph.replay()
    dist.all_reduce(x)
    assert x[0] == 4
    other = {
        "collective": lambda: dist.broadcast(x, 0),
        "size": lambda: dist.all_reduce(x[:2]),
        "type": lambda: dist.all_reduce(x.int()),
        "graph": graph.replay,
    }[fault]
    with refused("NCCL would hang or corrupt"):
        other() if rank() else dist.all_reduce(x)
    graph.reset()


@on_ranks(2)
def test_a_rank_that_never_joins():
    join()
    x = ones(4)
    dist.all_reduce(x)
    assert x[0] == 2
    if rank() == 0:
        os.environ["SOFTCARD_PATIENCE"] = "0.2"
        with refused("rank 1 of the group never joined"):
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 1)])


def _shut_down(frees_the_graph, stderr):
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    join()
    x = ones(4)
    graph = captured(lambda: dist.all_reduce(x))
    if frees_the_graph:
        graph.reset()
    dist.destroy_process_group()


def test_a_shutdown_under_a_live_graph(tmp_path):
    preload(*PRELOADED)
    stderr = tmp_path / "stderr"
    assert launch(_shut_down, [True, stderr], 1, inline=False) == 0
    assert launch(_shut_down, [False, stderr], 1, inline=False) == 86
    assert "a live graph holds the communicator that is shut down" in stderr.read_text()
