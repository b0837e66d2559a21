"""Settings that spoil a captured step or its overlap, each with its fix."""

import os
import re
from typing import NamedTuple

import pynvml
import torch

ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


class Hazard(NamedTuple):
    cause: str
    fix: str
    fatal: bool = False  # It breaks a capture. The others cost time.

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}"


# A variable, the values that do harm, the harm, and whether it is fatal.
_SETTINGS = (
    (
        "PYTORCH_NO_CUDA_MEMORY_CACHING",
        "(?!0$).+",
        "makes torch allocate inside a capture, which CUDA refuses",
        True,
    ),
    (
        "PYTORCH_NO_HIP_MEMORY_CACHING",
        "(?!0$).+",
        "makes torch allocate inside a capture, which HIP refuses",
        True,
    ),
    (
        "NCCL_GRAPH_MIXING_SUPPORT",
        "0",
        "lets a replay hang beside the eager collectives of a save or a check",
        True,
    ),
    ("TRITON_INTERPRET", "1", "runs the kernels on the host, where no graph can hold them", True),
    (
        "CUDA_LAUNCH_BLOCKING",
        "1",
        "ends each kernel before the next starts, so nothing overlaps",
        False,
    ),
    (
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "1",
        "puts all streams in one queue, where a wait holds up the others",
        False,
    ),
    (
        "NCCL_P2P_DISABLE",
        "1",
        "sends collectives through host memory, and not over the cards' links",
        False,
    ),
)


def registration_faults() -> bool:
    """NCCL registers a captured collective's buffers, and before Blackwell faults on those of expandable segments."""
    expandable = any(
        re.search(r"expandable_segments\s*:\s*True", os.environ.get(name, "")) for name in ALLOCATOR
    )
    return (
        expandable
        and not torch.version.hip
        and not (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 10)
    )


def caching_allocator() -> bool:
    """Whether torch uses its own allocator, and not CUDA's cudaMallocAsync."""
    return torch.cuda.get_allocator_backend() == "native"


def in_settings(peers: bool) -> list[Hazard]:
    """For ranks on GPUs. NCCL's settings matter only to one that has `peers`."""
    found = [
        Hazard(f"{name}={os.environ[name]} {harm}", "unset it", fatal)
        for name, harmful, harm, fatal in _SETTINGS
        if re.fullmatch(harmful, os.environ.get(name, ""))
        and (peers or not name.startswith("NCCL"))
    ]
    if peers and os.environ.get("NCCL_GRAPH_REGISTER") != "0" and registration_faults():
        cause = (
            "expandable_segments:True makes captured collectives fault on cards before Blackwell"
        )
        found.append(Hazard(cause, "set NCCL_GRAPH_REGISTER=0", fatal=True))
    return found


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, which need not be torch's."""
    try:
        pynvml.nvmlInit()
        return divmod(pynvml.nvmlSystemGetCudaDriverVersion_v2() // 10, 100)
    except pynvml.NVMLError:
        return None


def loads_kernels_in_a_capture() -> bool:
    """Before CUDA 12.3, a kernel must have been launched once before it can be captured."""
    version = driver_cuda()
    return version is None or version >= (12, 3)


def taking_turns() -> Hazard | None:
    """Why a captured step's tp and dp collectives would wait for each other, if they would."""
    harm = "in a captured step the tp and dp collectives take turns"
    if os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") != "1":
        return Hazard(
            f"without NCCL's implicit launch order, {harm}", "set NCCL_LAUNCH_ORDER_IMPLICIT=1"
        )
    if torch.version.hip:
        return Hazard(
            f"with RCCL, {harm}", "more micro-batches in a step make the dp collectives rarer"
        )
    if (version := driver_cuda()) and version < (12, 9):
        return Hazard(
            f"on a driver for CUDA {version[0]}.{version[1]}, {harm}",
            "use a driver for CUDA 12.9 or later",
        )
    return None
