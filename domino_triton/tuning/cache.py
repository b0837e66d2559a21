"""Remembered choices, a small file each, so that ranks never write over one another's."""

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
import triton

from .. import __version__
from ..folders import cache_folder
from ..planning.rows import sizes_near
from ..scheduler.hazards import driver_cuda

FORMAT_VERSION = 1
REACH = 4  # A choice serves sizes up to this many times larger or smaller than the one that it was made for.
T = TypeVar("T")


def _switch(name: str) -> bool:
    if (value := os.environ.get(name, "1")) not in ("0", "1"):
        raise ValueError(f"{name}={value!r} is not 0 or 1")
    return value == "1"


def tuning_is_on() -> bool:
    return _switch("DOMINO_TRITON_TUNE")


def checks_are_on() -> bool:
    return _switch("DOMINO_TRITON_CHECK")


def bucket(size: int) -> int:
    """Rounds up to three significant bits, so that sizes within a quarter of one another share a choice."""
    unit = 1 << max(size.bit_length() - 3, 0)
    return -(-size // unit) * unit


class Neighbours(Generic[T]):
    """The choices made so far by kind and size, so that a loop whose sizes vary does not stop to tune each."""

    def __init__(self) -> None:
        self.known: dict[Hashable, dict[int, T]] = {}

    def add(self, kind: Hashable, size: int, choice: T) -> T:
        self.known.setdefault(kind, {})[size] = choice
        return choice

    def nearest(self, kind: Hashable, size: int) -> T | None:
        sizes = self.known.get(kind, {})
        near = sizes_near(size, sizes, REACH)
        return sizes[min(near, key=lambda other: abs(math.log(other / size)))] if near else None


class Choices:
    def __init__(self, folder: Path, machine: list[Any]) -> None:
        self.folder, self.machine, self.neighbours = folder, machine, Neighbours[str]()
        self.memory: dict[str, str] = {}

    def _entry(self, key: Any) -> tuple[str, Path]:
        text = repr([FORMAT_VERSION, self.machine, key])
        return text, self.folder / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"

    def get(self, key: Any, allowed: Collection[str]) -> str | None:
        """An entry that is damaged, or names something that is no longer a candidate, counts as missing."""
        text, path = self._entry(key)
        try:
            choice = self.memory.get(text) or json.loads(path.read_bytes())["choice"]
            return choice if choice in allowed else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def put(self, key: Any, choice: str, times: dict[str, float]) -> None:
        text, path = self._entry(key)
        self.memory[text] = choice
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(
                "w", dir=self.folder, suffix=".partial", delete=False
            ) as file:
                json.dump(
                    {"version": FORMAT_VERSION, "key": text, "choice": choice, "ms": times},
                    file,
                    indent=1,
                )
            os.replace(file.name, path)
        except OSError as error:
            warnings.warn(
                f"cannot write to {self.folder} ({error.strerror}), so the next run tunes again",
                stacklevel=1,
            )


@cache
def _choices(folder: Path, device: torch.device) -> Choices:
    versions = [__version__, torch.__version__, triton.__version__]
    if device.type != "cuda":
        return Choices(folder, [device.type, *versions])
    return Choices(
        folder, [torch.cuda.get_device_name(device), *versions, torch.cuda.nccl.version()]
    )


def choices_for(device: torch.device) -> Choices:
    return _choices(cache_folder() / "tuning", device)


@cache
def _this_card(device: torch.device) -> tuple[Any, ...]:
    return str(torch.cuda.get_device_properties(device).uuid), driver_cuda()


def has_passed(check: Any, device: torch.device) -> bool:
    """Choices serve every card of a kind, and a verdict only this one, with this driver."""
    return choices_for(device).get((_this_card(device), check), ["passed"]) is not None


def mark_passed(check: Any, device: torch.device) -> None:
    choices_for(device).put((_this_card(device), check), "passed", {})
