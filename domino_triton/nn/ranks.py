"""Starts torch.distributed, and holds what a layer needs to know of its place in the job."""

import atexit
import os
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..scheduler.collectives import TIMEOUT, Collectives
from ..scheduler.lanes import Lanes
from ..scheduler.plan import COMM, DATA

CTA_LIMITS = (8, 16)


@dataclass(eq=False)
class Ranks:
    tp: Collectives
    dp: Collectives
    device: torch.device
    capped: dict[int, Collectives] = field(default_factory=dict)  # the tp group again, by NCCL's max_ctas
    shared_gpu: bool = False
    timeout: float = TIMEOUT

    @cached_property
    def lanes(self) -> Lanes:
        return Lanes(self.device)

    @cached_property
    def blocking_lanes(self) -> Lanes:
        return Lanes(self.device, blocking=True)

    @cached_property
    def data_lane(self) -> str:
        """Two communicators on two streams can deadlock, unless NCCL orders their launches itself."""
        both = self.device.type == "cuda" and self.tp.nccl and self.dp.nccl
        return COMM if both and os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") != "1" else DATA

    def common_seed(self) -> int:
        """Drawn from torch's generator on every rank; the first rank's counts."""
        seed = torch.randint(2**62, (1,), device="cpu").to(self.device)
        return int(self.dp.broadcast(self.tp.broadcast(seed)))


Mesh = DeviceMesh | dist.ProcessGroup | Ranks


class _Uncopied(list[Ranks]):
    """DTensor and torch.compile copy and pickle meshes, which process groups and streams cannot follow."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Uncopied, ()


def ranks_of(mesh: Mesh) -> Ranks:
    if isinstance(mesh, Ranks):
        return mesh
    if isinstance(mesh, dist.ProcessGroup):
        on_gpu = torch.cuda.is_available() and dist.get_backend(mesh) != "gloo"
        return Ranks(Collectives(mesh), Collectives(None), _device("cuda" if on_gpu else "cpu"))
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; pass what dt.init() returns, or a tp ProcessGroup")
    names = mesh.mesh_dim_names or ()
    if mesh.ndim > 1 and (not names or set(names) - {"dp", "tp"}):
        raise ValueError(f"the mesh's dimensions are {names}; they must be named 'dp' and 'tp'")
    if not (held := vars(mesh).setdefault("_domino_ranks", _Uncopied())):
        groups = {name: mesh.get_group(name) for name in names} if "dp" in names else {"tp": mesh.get_group()}
        ranks = Ranks(Collectives(groups.get("tp")), Collectives(groups.get("dp")), _device(mesh.device_type))
        held.append(ranks)
    return held[0]


def ranks_in(model: nn.Module) -> Ranks | None:
    """Those of the first of our layers in `model`."""
    return next((ranks for m in model.modules() if isinstance(ranks := getattr(m, "ranks", None), Ranks)), None)


def _device(kind: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)


def choose_device(device: str | None, local_ranks: int, share_gpu: bool) -> str:
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"device={device!r} is not 'cpu' or 'cuda'")
    gpus = torch.cuda.device_count()
    if device == "cuda" and not gpus:
        raise ValueError("device 'cuda' was asked for, but torch sees no GPU; use the device 'cpu'")
    if device == "cpu" or not gpus:
        return "cpu"
    if local_ranks > gpus and not share_gpu:
        raise ValueError(
            f"{local_ranks} ranks need {local_ranks} GPUs, and this machine has {gpus}; use fewer ranks, "
            "or --share-gpu (share_gpu=True) to try things out"
        )
    return "cuda"


def _start(device: str | None, share_gpu: bool, timeout: timedelta) -> tuple[str, bool]:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    kind = choose_device(device, local_ranks, share_gpu)
    shared = kind == "cuda" and share_gpu and local_ranks > torch.cuda.device_count()
    if shared:  # NCCL refuses two ranks on one card, unless it takes them for two machines.
        host = f"domino-triton-{os.environ['RANK']}"
        os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    if kind == "cuda":
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    backend = "nccl" if kind == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() and kind == "cpu" else None)
    return kind, shared


def _own_group(rows: torch.Tensor, timeout: timedelta, ctas: int | None = None) -> dist.ProcessGroup:
    options = None
    if dist.get_backend() == "nccl":  # A communicator costs nothing until its first collective.
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = timeout  # torch warns if the two differ.
        if ctas:
            options.config.max_ctas = ctas
    return dist.new_subgroups_by_enumeration(rows.tolist(), timeout, pg_options=options)[0]


def init(
    tp: int | None = None, *, device: str | None = None, share_gpu: bool = False, timeout: float = TIMEOUT
) -> DeviceMesh:
    """A ("dp", "tp") mesh of all ranks. Neighbouring ranks form a tp group; by default all of them do.

    It joins torchrun's job, reuses a live process group, or starts a group of one. `share_gpu` lets ranks share a card
    where there are too few. `timeout` is how many seconds a collective waits for its peers.
    """
    live = dist.is_initialized()
    world = dist.get_world_size() if live else int(os.environ.get("WORLD_SIZE", 1))
    tp, patience = world if tp is None else tp, timedelta(seconds=timeout)
    if not isinstance(tp, int) or tp < 1 or world % tp:
        advice = f"start it with `torchrun --nproc-per-node {tp}`" if world == 1 else "use a tp that does"
        raise ValueError(f"tp={tp} does not divide this job's {world} rank(s); {advice}")
    if live:
        kind, shared = choose_device(device or ("cpu" if dist.get_backend() == "gloo" else None), 1, True), False
    else:
        kind, shared = _start(device, share_gpu, patience)
    grid = torch.arange(world, device="cpu").view(-1, tp)
    groups = [_own_group(grid.T, patience), _own_group(grid, patience)]
    mesh = DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=("dp", "tp"))
    ranks = ranks_of(mesh)
    ranks.shared_gpu, ranks.timeout = shared, timeout
    if ranks.tp.nccl:
        ranks.capped = {ctas: Collectives(_own_group(grid, patience, ctas)) for ctas in CTA_LIMITS}
    return mesh
