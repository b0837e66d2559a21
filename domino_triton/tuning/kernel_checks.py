"""At first use, each kernel is compared with its twin at the real shape. The verdict is cached beside the tuning."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

from ..kernels import cards
from ..kernels.comparison import KernelExample
from ..kernels.launch import compiling_only, listing_launches
from ..kernels.suite import GROUPED, REFERENCE_KERNELS, KernelSuite
from ..progress import show_progress
from ..scheduler.capturing import capturing
from ..sharding.ranks import Ranks
from .cache import bucket, has_passed, mark_passed

VARIABLE = "DOMINO_TRITON_REFERENCE"
KERNELS = tuple(field.name for field in fields(KernelSuite))
ATTENTION = {
    "attention_fwd",
    "attention_bwd",
}  # The second takes what the first leaves, so they are replaced together.


class WrongResult(FloatingPointError, RuntimeError):
    """This card, with this software, does not compute what it should."""


def card_name(device: torch.device) -> str:
    software = f"torch {torch.__version__}, Triton {triton.__version__}"
    return f"{torch.cuda.get_device_name(device)} ({cards.of(device).architecture}, {software})"


def replaced_kernels() -> set[str]:
    """Those whose twins the user wants in their place."""
    names = {name.strip() for name in os.environ.get(VARIABLE, "").split(",")} - {""}
    if unknown := names.difference(KERNELS):
        raise ValueError(
            f"{VARIABLE} names {min(unknown)!r}, which is not one of {', '.join(KERNELS)}"
        )
    return names | ATTENTION if names & ATTENTION else names


def uncapturable_reference() -> str | None:
    """Why no graph can hold the twins that the user wants, if that is so."""
    reading = replaced_kernels() & {*ATTENTION, *GROUPED}
    return f"with {VARIABLE}={min(reading)}, a pass reads values on the host" if reading else None


class _Noted(NamedTuple):
    example: KernelExample
    suite: KernelSuite
    launched: str  # for the user


class KernelChecks:
    """One program's. Its calls are noted in the first launch of each pass, and checked once the activations are gone.

    That is before the optimizer's step, so nothing has been learnt from a wrong kernel.
    """

    def __init__(self, ranks: Ranks, on: bool) -> None:
        self.ranks, self.on = ranks, on
        self.noting = False
        self.passes: set[Hashable] = set()  # that have been noted
        self.unchecked: dict[Hashable, _Noted] = {}

    def watched(self, suite: KernelSuite) -> KernelSuite:
        replaced = replaced_kernels()
        entries: dict[str, Any] = {name: getattr(REFERENCE_KERNELS, name) for name in replaced}
        if self.on:
            entries |= {
                name: partial(self._call, suite, name) for name in KERNELS if name not in replaced
            }
        return replace(suite, **entries)

    def _call(self, suite: KernelSuite, name: str, *positional: Any, **named: Any) -> Any:
        kernel: Callable[..., Any] = getattr(suite, name)
        if not self.noting:
            return kernel(*positional, **named)
        with listing_launches() as launched:
            result = kernel(*positional, **named)
        example = KernelExample(name, positional, named)
        key = name, example.describe(bucket), tuple(compiled.hash for compiled in launched)
        described = (
            ", ".join(f"Triton's {compiled.name}" for compiled in launched) or "cuBLAS or cuDNN"
        )
        self.unchecked.setdefault(key, _Noted(example, suite, described))
        return result

    @contextmanager
    def watch_launch(self, which: Hashable, ends_call: bool) -> Iterator[None]:
        """Collective over tp, the first time."""
        if not self.on or which in self.passes or compiling_only() or capturing():
            yield
            return
        self.noting = True
        try:
            yield
        finally:
            self.noting = False
        if ends_call:
            self._check_all()
        self.passes.add(which)

    def _check_all(self) -> None:
        device = self.ranks.device
        problem = next(
            filter(None, (self._check(key, noted) for key, noted in self.unchecked.items())), None
        )
        if self.ranks.tp.any(problem is not None, device):
            raise WrongResult(
                f"on {card_name(device)}, {problem or 'a kernel is wrong on another tp rank'}"
            )
        self.unchecked.clear()

    def _check(self, key: Hashable, noted: _Noted) -> str | None:
        device, example = self.ranks.device, noted.example
        if has_passed(key, device):
            return None
        show_progress(f"checking {example.name}", passing=True)
        try:
            error = example.error(noted.suite)
        except torch.OutOfMemoryError:
            show_progress(
                f"memory is too short to check the kernel {example.name} on {example.describe()}"
            )
            return None
        if error <= 1:
            mark_passed(key, device)
            return None
        replaced = ",".join(sorted({example.name, *replaced_kernels()}))
        return (
            f"the kernel {example.name} ({noted.launched}) differs from plain torch on {example.describe()}, "
            f"by {error:.3g} times what rounding explains; set {VARIABLE}={replaced} to run plain torch in its place"
        )
