"""Starts torch.distributed, and makes the mesh."""

import atexit
import os
import warnings
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..scheduler.collectives import TIMEOUT, Collectives, backend_of, connecting, emulating
from ..scheduler.hazards import registration_faults, taking_turns
from ..sharding.ranks import ranks_of
from .hosts import route_gloo, separate_triton_cache
from .rendezvous import join_rendezvous, several_hosts
from .slurm import binds_gpus, join_step

CTA_LIMITS = (8, 16)
# By the default process group, so that a mesh is forgotten when that is destroyed.
_LATEST: WeakKeyDictionary[Any, DeviceMesh] = WeakKeyDictionary()


def init(
    tp: int | None = None,
    *,
    pp: int | None = None,
    device: str | None = None,
    share_gpu: bool = False,
    timeout: float = TIMEOUT,
) -> DeviceMesh:
    """Returns a ("dp", "tp") mesh of all ranks. Neighbours form a tp group; by default all do.

    It joins the job of torchrun or srun, reuses a live process group, or starts a group of one.
    With `pp` stages the mesh is ("pp", "dp", "tp"). `share_gpu` lets ranks share a card where there
    are too few. `timeout` is how many seconds a collective waits for its peers.
    """
    patience = timedelta(seconds=timeout)
    if dist.is_initialized():
        grid = _grid(dist.get_world_size(), tp, pp)
        kind = _join(device, timeout)
        shared_gpu = False
    else:
        join_step()
        grid = _grid(int(os.environ.get("WORLD_SIZE", 1)), tp, pp)
        kind, shared_gpu = _start(device, share_gpu, patience)
    if grid.numel() > 1:
        separate_triton_cache()

    _, dp, tp = grid.shape
    nccl = backend_of(None, kind) == "nccl"
    names: tuple[str, ...] = ("pp", "dp", "tp")
    if pp is None:
        grid = grid[0]
        names = ("dp", "tp")
    groups = []
    with connecting():
        for dim in range(grid.ndim):
            members = grid.movedim(dim, -1).flatten(0, -2)
            groups.append(_own_group(members, nccl, patience))
    mesh = DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=names)

    ranks = ranks_of(mesh)
    ranks.shared_gpu = shared_gpu
    ranks.timeout = timeout
    if nccl and tp > 1:
        for ctas in CTA_LIMITS:
            ranks.capped[ctas] = Collectives(_own_group(grid.view(-1, tp), nccl, patience, ctas))
        hazard = taking_turns() if dp > 1 and dist.get_rank() == 0 else None
        if hazard:
            warnings.warn(str(hazard), stacklevel=2)
    _LATEST[dist.group.WORLD] = mesh
    return mesh


def latest_mesh() -> DeviceMesh | None:
    """Returns what `init` last returned in this job, for a model that is given by its name."""
    return _LATEST.get(dist.group.WORLD) if dist.is_initialized() else None


def choose_device(device: str | None, local_ranks: int, share_gpu: bool) -> str:
    """Returns "cpu" or "cuda". With no `device`, it is "cuda" if torch sees a GPU."""
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"device={device!r} is not 'cpu' or 'cuda'")
    gpus = torch.cuda.device_count()
    if device == "cuda" and not gpus:
        raise ValueError("device 'cuda' was asked for, but torch sees no GPU; use the device 'cpu'")
    if device == "cpu" or not gpus:
        return "cpu"
    if local_ranks > gpus and not share_gpu and not binds_gpus():
        raise ValueError(
            f"{local_ranks} ranks need {local_ranks} GPUs, and this machine has {gpus}; "
            "use fewer ranks, or --share-gpu (share_gpu=True) to try things out"
        )
    return "cuda"


def _grid(world: int, tp: int | None, pp: int | None) -> Tensor:
    """The ranks as [pp, dp, tp]."""
    stages = 1 if pp is None else pp
    if not isinstance(stages, int) or stages < 1 or world % stages:
        raise ValueError(f"pp={pp} does not divide this job's {world} rank(s)")
    in_stage = world // stages
    if tp is None:
        tp = in_stage
    if not isinstance(tp, int) or tp < 1 or in_stage % tp:
        whose = f"a stage's {in_stage}" if stages > 1 else f"this job's {world}"
        advice = "use a tp that does"
        if world == 1:
            advice = f"start it with `torchrun --nproc-per-node {tp}`"
        raise ValueError(f"tp={tp} does not divide {whose} rank(s); {advice}")
    return torch.arange(world, device="cpu").view(stages, -1, tp)


def _start(device: str | None, share_gpu: bool, timeout: timedelta) -> tuple[str, bool]:
    """Starts the process group. Returns the kind of device, and whether ranks share a GPU."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    kind = choose_device(device, local_ranks, share_gpu)
    shared_gpu = kind == "cuda" and share_gpu and local_ranks > torch.cuda.device_count()
    if shared_gpu:
        _pose_as_own_host()
    if kind == "cuda":
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if registration_faults():
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if several_hosts():
        seconds = timeout.total_seconds()
        route_gloo(join_rendezvous(seconds), seconds)

    backend = "nccl" if kind == "cuda" else "gloo"
    options = _nccl_options(timeout) if kind == "cuda" else None
    if "RANK" in os.environ:
        with connecting():
            dist.init_process_group(backend, timeout=timeout, pg_options=options)
    else:
        dist.init_process_group(
            backend,
            store=dist.HashStore(),
            rank=0,
            world_size=1,
            timeout=timeout,
            pg_options=options,
        )
    if kind == "cpu":
        atexit.register(_destroy_if_live)
    return kind, shared_gpu


def _pose_as_own_host() -> None:
    """NCCL refuses two ranks on one card, unless it takes them for two machines."""
    os.environ["NCCL_HOSTID"] = f"domino-triton-{os.environ['RANK']}"
    os.environ["NCCL_IB_DISABLE"] = "1"
    if not several_hosts():
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def _destroy_if_live() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _join(device: str | None, timeout: float) -> str:
    """Prepares to use a process group that someone else has started. Returns the kind of device."""
    if "LOCAL_WORLD_SIZE" in os.environ and several_hosts() and not emulating():
        route_gloo(join_rendezvous(timeout), timeout)
    if not device and backend_of(None, "cuda") in (None, "gloo"):
        device = "cpu"
    return choose_device(device, local_ranks=1, share_gpu=True)


def _nccl_options(timeout: timedelta, ctas: int | None = None) -> Any:
    """The options of a communicator that costs nothing until its first collective."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # torch warns if the two differ.
    if hasattr(options, "lazy_init"):  # From torch 2.16 on, that has to be asked for.
        options.lazy_init = True
    if ctas:
        options.config.max_ctas = ctas
    return options


def _own_group(
    members: Tensor,
    nccl: bool,
    timeout: timedelta,
    ctas: int | None = None,
) -> dist.ProcessGroup:
    """Makes a group for each row of `members`, [groups, ranks], and returns this rank's."""
    options = _nccl_options(timeout, ctas) if nccl else None
    own: Any = dist.new_subgroups_by_enumeration(members.tolist(), timeout, pg_options=options)[0]
    return own
