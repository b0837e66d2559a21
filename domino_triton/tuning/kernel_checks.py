"""At first use, each kernel is compared with its reference at the real shape.

The verdict is cached beside the tuning. DOMINO_TRITON_REFERENCE is the way round a wrong kernel.
"""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from ..kernels.comparison import KernelExample
from ..kernels.launch import compiling_only, listing_launches
from ..kernels.suite import REFERENCE_KERNELS, KernelSuite
from ..planning.cache import WrongResult, bucket, card_name, has_passed, mark_passed
from ..progress import show_progress
from ..scheduler.capturing import capturing
from ..sharding.ranks import Ranks

VARIABLE = "DOMINO_TRITON_REFERENCE"
KERNELS = tuple(field.name for field in fields(KernelSuite))
ATTENTION = ("attention_fwd", "attention_bwd", "chunk_attention_fwd", "chunk_attention_bwd")
DELTANET = ("deltanet_fwd", "deltanet_bwd")
EXPERTS = tuple(name for name in KERNELS if name.startswith("grouped_"))
# Besides a kernel's name, the variable takes these names for kernels that go together.
KERNEL_GROUPS = {
    "attention": (*ATTENTION, "decode_attention"),
    "deltanet": (*DELTANET, "decode_deltanet"),
    "join": ("add_norm_fwd", "add_norm_bwd"),  # A sublayer's output joins the residual stream.
    "cross_entropy": ("cross_entropy_fwd", "cross_entropy_bwd"),
    "kl": ("kl_fwd", "kl_bwd"),
    "experts": EXPERTS,
}


def replaced_kernels() -> set[str]:
    """The kernels whose references the user wants in their place."""
    given = {name.strip() for name in os.environ.get(VARIABLE, "").split(",")} - {""}
    unknown = given.difference(KERNELS, KERNEL_GROUPS)
    if unknown:
        raise ValueError(
            f"{VARIABLE} names {min(unknown)!r}, which is not one of {', '.join(KERNELS)}, "
            f"or of the groups {', '.join(KERNEL_GROUPS)}"
        )
    names = {kernel for name in given for kernel in KERNEL_GROUPS.get(name, [name])}
    # Their backward pass takes what their forward pass leaves, so they are replaced together.
    for group in ATTENTION, DELTANET:
        if names.intersection(group):
            names.update(group)
    return names


def uncapturable_reference() -> str | None:
    """Why no graph can hold the references that the user wants, or None if one can."""
    groups = [KERNEL_GROUPS[name] for name in ("attention", "deltanet", "experts")]
    uncapturable = replaced_kernels().intersection(chain(*groups))
    if not uncapturable:
        return None
    return f"with {VARIABLE}={min(uncapturable)}, a pass runs code that no graph can hold"


class _NotedCall(NamedTuple):
    example: KernelExample
    suite: KernelSuite
    launched: str  # what the call ran, in words for the user


class KernelChecks:
    """Checks the kernels that one program calls.

    The calls are noted in the first launch of each pass, and checked once the activations are
    gone. That is before the optimizer's step, so nothing has been trained with a wrong kernel.

    State:
        on            Whether to check at all.
        noting        True during the first launch of a pass.
        noted_passes  The passes that have had that launch.
        unchecked     The calls that wait for the check, one for each kernel, shape and build. They
                      stay if it fails, so that it fails again.
    """

    def __init__(self, ranks: Ranks, on: bool) -> None:
        self.ranks = ranks
        self.on = on
        self.noting = False
        self.noted_passes: set[Hashable] = set()
        self.unchecked: dict[Hashable, _NotedCall] = {}

    def watched(self, suite: KernelSuite) -> KernelSuite:
        """The suite with the references that the user wants, and with its other calls noted."""
        replaced = replaced_kernels()
        kernels: dict[str, Any] = {}
        for name in KERNELS:
            if name in replaced:
                kernels[name] = getattr(REFERENCE_KERNELS, name)
            elif self.on:
                kernels[name] = partial(self._call, suite, name)
        return replace(suite, **kernels)

    def _call(self, suite: KernelSuite, name: str, *positional: Any, **named: Any) -> Any:
        kernel = getattr(suite, name)
        if not self.noting:
            return kernel(*positional, **named)
        with listing_launches() as launched:
            result = kernel(*positional, **named)
        example = KernelExample(name, positional, named)
        key = (name, example.describe(bucket), tuple(compiled.hash for compiled in launched))
        ours = ", ".join(f"Triton's {compiled.name}" for compiled in launched)
        self.unchecked.setdefault(key, _NotedCall(example, suite, ours or "cuBLAS or cuDNN"))
        return result

    @contextmanager
    def watch_launch(self, which: Hashable, ends_call: bool) -> Iterator[None]:
        """Wraps a launch of the pass `which`. The first time, it is collective over tp."""
        if not self.on or which in self.noted_passes or compiling_only() or capturing():
            yield
            return
        self.noting = True
        try:
            yield
        finally:
            self.noting = False
        if ends_call:
            self._check_all()
        self.noted_passes.add(which)

    def _check_all(self) -> None:
        device = self.ranks.device
        problem = None
        for key, noted in self.unchecked.items():
            problem = self._check(key, noted)
            if problem:
                break
        if self.ranks.tp.any(problem is not None, device):
            problem = problem or "a kernel is wrong on another tp rank"
            raise WrongResult(f"on {card_name(device)}, {problem}")
        self.unchecked.clear()

    def _check(self, key: Hashable, noted: _NotedCall) -> str | None:
        """What is wrong with the call's kernel, or None."""
        device = self.ranks.device
        example = noted.example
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
        to_replace = ",".join(sorted({example.name, *replaced_kernels()}))
        return (
            f"the kernel {example.name} ({noted.launched}) differs from plain torch "
            f"on {example.describe()}, by {error:.3g} times what rounding explains; "
            f"set {VARIABLE}={to_replace} to run plain torch in its place"
        )
