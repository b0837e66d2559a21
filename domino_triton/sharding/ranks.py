"""What a layer needs to know of its place in the job."""

import os
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..scheduler.collectives import TIMEOUT, Collectives, backend_of
from ..scheduler.lanes import Lanes
from ..scheduler.plan import COMM, DATA


@dataclass(eq=False)
class Ranks:
    tp: Collectives
    dp: Collectives
    device: torch.device
    capped: dict[int, Collectives] = field(
        default_factory=dict
    )  # the tp group again, by NCCL's max_ctas
    shared_gpu: bool = False
    timeout: float = TIMEOUT
    pp: Collectives = field(
        default_factory=lambda: Collectives(None)
    )  # the same place in each pipeline stage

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

    @property
    def stage_salt(self) -> int:
        """Parts the random numbers of pipeline stages, whose generators a user may well have seeded alike."""
        return self.pp.rank * 0x9E3779B97F4A7C15 % 2**62

    def common_seed(self) -> int:
        """Drawn from torch's generator on every rank; the first rank's counts."""
        seed = torch.randint(2**62, (1,), device="cpu").to(self.device)
        return int(self.dp.broadcast(self.tp.broadcast(seed))) ^ self.stage_salt


Mesh = DeviceMesh | dist.ProcessGroup | Ranks


class _Uncopied(list[Ranks]):
    """DTensor and torch.compile copy and pickle meshes, which process groups and streams cannot follow."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Uncopied, ()


def ranks_of(mesh: Mesh) -> Ranks:
    if isinstance(mesh, Ranks):
        return mesh
    if isinstance(mesh, dist.ProcessGroup):
        on_gpu = torch.cuda.is_available() and backend_of(mesh, "cuda") not in (None, "gloo")
        return Ranks(Collectives(mesh), Collectives(None), _device("cuda" if on_gpu else "cpu"))
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"mesh is a {type(mesh).__name__}; pass what dt.init() returns, or a tp ProcessGroup"
        )
    names = mesh.mesh_dim_names or ()
    if mesh.ndim > 1 and (not names or set(names) - {"pp", "dp", "tp"}):
        raise ValueError(
            f"the mesh's dimensions are {names}; they must be named 'dp' and 'tp', and any third 'pp'"
        )
    if not (held := vars(mesh).setdefault("_domino_ranks", _Uncopied())):
        groups = (
            {name: mesh.get_group(name) for name in names}
            if {"pp", "dp"} & {*names}
            else {"tp": mesh.get_group()}
        )
        tp, dp, pp = (Collectives(groups.get(name)) for name in ("tp", "dp", "pp"))
        held.append(Ranks(tp, dp, _device(mesh.device_type), pp=pp))
    return held[0]


def ranks_in(model: nn.Module) -> Ranks | None:
    """Those of the first of our layers in `model`."""
    return next(
        (ranks for m in model.modules() if isinstance(ranks := getattr(m, "ranks", None), Ranks)),
        None,
    )


def _device(kind: str) -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    )
