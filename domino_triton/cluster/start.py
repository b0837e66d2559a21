"""Starts torch.distributed, and makes the mesh."""

import atexit
import os
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..scheduler.collectives import TIMEOUT, Collectives, backend_of, connecting, emulating
from ..scheduler.hazards import registration_faults, taking_turns
from ..sharding.ranks import ranks_of
from .hosts import part_triton_cache, route_gloo
from .rendezvous import join_rendezvous, several_hosts
from .slurm import binds_gpus, join_step

CTA_LIMITS = (8, 16)


def choose_device(device: str | None, local_ranks: int, share_gpu: bool) -> str:
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"device={device!r} is not 'cpu' or 'cuda'")
    gpus = torch.cuda.device_count()
    if device == "cuda" and not gpus:
        raise ValueError("device 'cuda' was asked for, but torch sees no GPU; use the device 'cpu'")
    if device == "cpu" or not gpus:
        return "cpu"
    if local_ranks > gpus and not share_gpu and not binds_gpus():
        raise ValueError(
            f"{local_ranks} ranks need {local_ranks} GPUs, and this machine has {gpus}; use fewer ranks, "
            "or --share-gpu (share_gpu=True) to try things out"
        )
    return "cuda"


def _nccl_options(timeout: timedelta, ctas: int | None = None) -> Any:
    """For a communicator that costs nothing until its first collective."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # torch warns if the two differ.
    if hasattr(options, "lazy_init"):  # From torch 2.16 on, that has to be asked for.
        options.lazy_init = True
    if ctas:
        options.config.max_ctas = ctas
    return options


def _start(device: str | None, share_gpu: bool, timeout: timedelta) -> tuple[str, bool]:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    kind = choose_device(device, local_ranks, share_gpu)
    shared = kind == "cuda" and share_gpu and local_ranks > torch.cuda.device_count()
    if shared:  # NCCL refuses two ranks on one card, unless it takes them for two machines.
        host = f"domino-triton-{os.environ['RANK']}"
        os.environ.update(NCCL_HOSTID=host, NCCL_IB_DISABLE="1")
        os.environ.update(
            {} if several_hosts() else {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        )
    if kind == "cuda":
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if registration_faults():
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if several_hosts():
        route_gloo(join_rendezvous(timeout.total_seconds()), timeout.total_seconds())
    backend, options = ("nccl", _nccl_options(timeout)) if kind == "cuda" else ("gloo", None)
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
    atexit.register(
        lambda: dist.destroy_process_group() if dist.is_initialized() and kind == "cpu" else None
    )
    return kind, shared


def _own_group(
    rows: torch.Tensor, nccl: bool, timeout: timedelta, ctas: int | None = None
) -> dist.ProcessGroup:
    options = _nccl_options(timeout, ctas) if nccl else None
    own: Any = dist.new_subgroups_by_enumeration(rows.tolist(), timeout, pg_options=options)[0]
    return own


def _join(device: str | None, timeout: float) -> str:
    """A group that someone else has started."""
    if "LOCAL_WORLD_SIZE" in os.environ and several_hosts() and not emulating():
        route_gloo(join_rendezvous(timeout), timeout)
    for_cpus = backend_of(None, "cuda") in (None, "gloo")
    return choose_device(device or ("cpu" if for_cpus else None), 1, True)


def _grid(world: int, tp: int | None, pp: int | None) -> torch.Tensor:
    """The ranks as [pp, dp, tp]."""
    stages = 1 if pp is None else pp
    if not isinstance(stages, int) or stages < 1 or world % stages:
        raise ValueError(f"pp={pp} does not divide this job's {world} rank(s)")
    tp = world // stages if tp is None else tp
    if not isinstance(tp, int) or tp < 1 or world // stages % tp:
        advice = (
            f"start it with `torchrun --nproc-per-node {tp}`"
            if world == 1
            else "use a tp that does"
        )
        whose = f"a stage's {world // stages}" if stages > 1 else f"this job's {world}"
        raise ValueError(f"tp={tp} does not divide {whose} rank(s); {advice}")
    return torch.arange(world, device="cpu").view(stages, -1, tp)


def init(
    tp: int | None = None,
    *,
    pp: int | None = None,
    device: str | None = None,
    share_gpu: bool = False,
    timeout: float = TIMEOUT,
) -> DeviceMesh:
    """A ("dp", "tp") mesh of all ranks. Neighbouring ranks form a tp group; by default all of them do.

    It joins the job of torchrun or srun, reuses a live process group, or starts a group of one. With `pp` stages the
    mesh is ("pp", "dp", "tp"). `share_gpu` lets ranks share a card where there are too few. `timeout` is how many
    seconds a collective waits for its peers.
    """
    if not (live := dist.is_initialized()):
        join_step()
    grid = _grid(dist.get_world_size() if live else int(os.environ.get("WORLD_SIZE", 1)), tp, pp)
    patience, names = timedelta(seconds=timeout), ("pp", "dp", "tp")[pp is None :]
    kind, shared = (_join(device, timeout), False) if live else _start(device, share_gpu, patience)
    if grid.numel() > 1:
        part_triton_cache()
    nccl, (_, dp, tp), grid = (
        backend_of(None, kind) == "nccl",
        grid.shape,
        grid[0] if pp is None else grid,
    )
    with connecting():
        groups = [
            _own_group(grid.movedim(dim, -1).flatten(0, -2), nccl, patience)
            for dim in range(grid.ndim)
        ]
    mesh = DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=names)
    ranks = ranks_of(mesh)
    ranks.shared_gpu, ranks.timeout = shared, timeout
    if nccl and tp > 1:
        ranks.capped = {
            ctas: Collectives(_own_group(grid.view(-1, tp), nccl, patience, ctas))
            for ctas in CTA_LIMITS
        }
        if dp > 1 and dist.get_rank() == 0 and (hazard := taking_turns()):
            warnings.warn(str(hazard), stacklevel=2)
    return mesh
