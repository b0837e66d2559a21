"""What a layer needs to know of the job: its groups, its device and its lanes."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from ..scheduler.collectives import TIMEOUT, Collectives, backend_of
from ..scheduler.lanes import Lanes
from ..scheduler.plan import COMM, DATA


@dataclass(eq=False)
class Ranks:
    """This rank's groups and device. All layers on one mesh share one, and so share its streams."""

    tp: Collectives
    dp: Collectives
    device: torch.device
    # The tp group again, by NCCL's max_ctas.
    capped: dict[int, Collectives] = field(default_factory=dict)
    shared_gpu: bool = False
    timeout: float = TIMEOUT
    # The rank with the same tp and dp numbers in each pipeline stage.
    pp: Collectives = field(default_factory=lambda: Collectives(None))
    # A user's modules and optimizers that hold our parameters, until a call has looked into them.
    holders: dict[Any, None] = field(default_factory=dict, repr=False)
    own: Any = field(default=None, repr=False)  # the `OwnParameters`, which are built on this class

    def note_holder(self, holder: Any) -> None:
        if self.tp.size * self.dp.size > 1 and self.device.type != "meta":
            self.holders[holder] = None

    def __deepcopy__(self, memo: dict[int, object]) -> "Ranks":
        return self

    @cached_property
    def lanes(self) -> Lanes:
        return Lanes(self.device)

    @cached_property
    def blocking_lanes(self) -> Lanes:
        return Lanes(self.device, blocking=True)

    @cached_property
    def data_lane(self) -> str:
        """The lane of the dp collectives.

        Two communicators on two streams can deadlock, unless NCCL orders their launches itself.
        """
        two_communicators = self.device.type == "cuda" and self.tp.nccl and self.dp.nccl
        ordered = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1"
        return COMM if two_communicators and not ordered else DATA

    @property
    def stage_salt(self) -> int:
        """A salt for seeds, since a user may well have seeded all pipeline stages alike."""
        return _salt(self.pp.rank)

    @property
    def replica_salt(self) -> int:
        """The same for the dp replicas."""
        return _salt(self.dp.rank)

    def common_seed(self) -> int:
        """A seed for all the stage's ranks. Each draws from torch's generator; the first wins."""
        seed = torch.randint(2**62, (1,), device="cpu").to(self.device)
        self.tp.broadcast(seed)
        self.dp.broadcast(seed)
        return int(seed) ^ self.stage_salt


Mesh = DeviceMesh | dist.ProcessGroup | Ranks

# Each live DeviceMesh's `Ranks`. By identity, since meshes over different groups can be equal.
_RANKS_BY_MESH = WeakIdKeyDictionary()


def ranks_of(mesh: Mesh) -> Ranks:
    """The `Ranks` of a mesh. A bare process group is taken for tp."""
    if isinstance(mesh, Ranks):
        return mesh
    if isinstance(mesh, dist.ProcessGroup):
        on_gpu = torch.cuda.is_available() and backend_of(mesh, "cuda") not in (None, "gloo")
        return Ranks(Collectives(mesh), Collectives(None), _device("cuda" if on_gpu else "cpu"))
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"mesh is a {type(mesh).__name__}; pass what dt.init() returns, or a tp ProcessGroup"
        )
    if mesh not in _RANKS_BY_MESH:
        _RANKS_BY_MESH[mesh] = _read_mesh(mesh)
    return _RANKS_BY_MESH[mesh]


def _read_mesh(mesh: DeviceMesh) -> Ranks:
    names = mesh.mesh_dim_names or ()
    if mesh.ndim > 1 and (not names or set(names) - {"pp", "dp", "tp"}):
        raise ValueError(
            f"the mesh's dimensions are {names}; "
            "they must be named 'dp' and 'tp', and any third 'pp'"
        )
    if "pp" in names or "dp" in names:
        groups = {name: mesh.get_group(name) for name in names}
    else:
        groups = {"tp": mesh.get_group()}
    return Ranks(
        tp=Collectives(groups.get("tp")),
        dp=Collectives(groups.get("dp")),
        pp=Collectives(groups.get("pp")),
        device=_device(mesh.device_type),
    )


def ranks_in(model: nn.Module) -> Ranks | None:
    """The `Ranks` of the first of our layers in `model`, if it has any."""
    for module in model.modules():
        ranks = getattr(module, "ranks", None)
        if isinstance(ranks, Ranks):
            return ranks
    return None


def _salt(rank: int) -> int:
    return rank * 0x9E3779B97F4A7C15 % 2**62


def _device(kind: str) -> torch.device:
    if kind == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(kind)
