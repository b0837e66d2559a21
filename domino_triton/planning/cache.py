"""Remembers the tuner's choices and the checks' verdicts.

Each is a small file of its own, so that ranks never write over one another's.
"""

import hashlib
import json
import math
import os
import tempfile
import warnings
from collections.abc import Collection, Hashable
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
import triton

from .. import __version__
from ..folders import cache_folder
from ..kernels import cards
from ..scheduler.collectives import Collectives, backend_of
from ..scheduler.hazards import driver_cuda
from .rows import sizes_near

FORMAT_VERSION = 1
REACH = 4  # A choice serves sizes up to this many times larger or smaller than its own.
T = TypeVar("T")


def _is_on(variable: str) -> bool:
    value = os.environ.get(variable, "1")
    if value not in ("0", "1"):
        raise ValueError(f"{variable}={value!r} is not 0 or 1")
    return value == "1"


def tuning_is_on() -> bool:
    return _is_on("DOMINO_TRITON_TUNE")


def checks_are_on() -> bool:
    return _is_on("DOMINO_TRITON_CHECK")


def bucket(size: int) -> int:
    """Rounds up to three significant bits, so that sizes within a quarter share a choice."""
    unit = 1 << max(size.bit_length() - 3, 0)
    return cards.ceil_div(size, unit) * unit


class Neighbours(Generic[T]):
    """The choices so far by kind and size, so that a loop whose sizes vary need not tune each."""

    def __init__(self) -> None:
        self.known: dict[Hashable, dict[int, T]] = {}

    def add(self, kind: Hashable, size: int, choice: T) -> T:
        self.known.setdefault(kind, {})[size] = choice
        return choice

    def nearest(self, kind: Hashable, size: int) -> T | None:
        """The choice for the closest size within `REACH`, if there is one."""
        by_size = self.known.get(kind, {})
        near = sizes_near(size, by_size, REACH)
        if not near:
            return None
        return by_size[min(near, key=lambda other: abs(math.log(other / size)))]


class Choices:
    """A folder of choices. A key is any value whose `repr` is the same in the next run.

    State:
        machine     The card and the versions, which are part of every key.
        memory      What this process has chosen, which serves even if the folder is read-only.
        neighbours  The tiles that this process knows, for similar sizes to borrow.
    """

    def __init__(self, folder: Path, machine: list[Any]) -> None:
        self.folder = folder
        self.machine = machine
        self.memory: dict[str, str] = {}
        self.neighbours = Neighbours[str]()

    def get(self, key: Any, allowed: Collection[str]) -> str | None:
        """Returns None if the entry is missing or damaged, or is no longer among `allowed`."""
        text, path = self._entry(key)
        try:
            choice = self.memory.get(text) or json.loads(path.read_bytes())["choice"]
            return choice if choice in allowed else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def put(self, key: Any, choice: str, times: dict[str, float]) -> None:
        """Stores a choice, with each candidate's milliseconds for whoever reads the file."""
        text, path = self._entry(key)
        self.memory[text] = choice
        entry = {"version": FORMAT_VERSION, "key": text, "choice": choice, "ms": times}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(
                "w",
                dir=self.folder,
                suffix=".partial",
                delete=False,
            ) as file:
                json.dump(entry, file, indent=1)
            os.replace(file.name, path)
        except OSError as error:
            warnings.warn(
                f"cannot write to {self.folder} ({error.strerror}), so the next run tunes again",
                stacklevel=1,
            )

    def _entry(self, key: Any) -> tuple[str, Path]:
        text = repr([FORMAT_VERSION, self.machine, key])
        digest = hashlib.sha256(text.encode()).hexdigest()[:32]
        return text, self.folder / f"{digest}.json"


@cache
def _choices(folder: Path, device: torch.device) -> Choices:
    versions = [__version__, torch.__version__, triton.__version__]
    if device.type != "cuda":
        return Choices(folder, [device.type, *versions])
    card = torch.cuda.get_device_name(device)
    return Choices(folder, [card, *versions, torch.cuda.nccl.version()])


def choices_for(device: torch.device) -> Choices:
    return _choices(cache_folder() / "tuning", device)


@cache
def _this_card(device: torch.device) -> tuple[Any, ...]:
    """A choice serves every card of a kind. A verdict serves only this one, with this driver."""
    return str(torch.cuda.get_device_properties(device).uuid), driver_cuda()


def has_passed(check: Any, device: torch.device) -> bool:
    return choices_for(device).get((_this_card(device), check), ["passed"]) is not None


def mark_passed(check: Any, device: torch.device) -> None:
    choices_for(device).put((_this_card(device), check), "passed", {})


def link_key(tp: Collectives) -> list[object]:
    """Everything that sets the cost of the group's collectives, as part of a cache key."""
    assert tp.group is not None
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
    nodes = len({rank // per_node for rank in dist.get_process_group_ranks(tp.group)})
    names = ("ALGO", "PROTO", "NVLS_ENABLE", "P2P_DISABLE", "MAX_CTAS")
    settings = [os.environ.get(f"NCCL_{name}") for name in names]
    return [tp.size, nodes, backend_of(tp.group, "cuda"), getattr(tp.group, "link", None), settings]


class WrongResult(FloatingPointError, RuntimeError):
    """This card, with this software, does not compute what it should."""


def card_name(device: torch.device) -> str:
    software = f"torch {torch.__version__}, Triton {triton.__version__}"
    return f"{torch.cuda.get_device_name(device)} ({cards.of(device).architecture}, {software})"
