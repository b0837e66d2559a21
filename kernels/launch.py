"""Launches that skip the JIT's dispatch, which finds the same compiled kernel again for every layer of every step."""

from collections.abc import Callable, Hashable
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

KINDS_KEPT = 4096  # of calls, for each kernel
_BY_VALUE = frozenset([int, str, NoneType])


class Descriptor(TensorDescriptor):
    """Triton checks one only at the first launch of its kind: those checks cost more than all else about it."""

    def __post_init__(self) -> None:
        pass


def kind_of(value: Any) -> tuple[Any, ...]:
    """Arguments of one kind get the same code from Triton. An integer's kind is itself, which is finer than need be."""
    if isinstance(value, Tensor):
        # On AMD's cards, a kernel for a storage below 2 GiB has 32-bit offsets.
        return value.dtype, value.data_ptr() % 16, torch.version.hip and value.untyped_storage().nbytes() >> 31
    if isinstance(value, Descriptor):
        return value.base.dtype, *value.block_shape, Descriptor
    if isinstance(value, tuple):
        return tuple([each if type(each) in _BY_VALUE else kind_of(each) for each in value])
    return type(value), value


def _checked(value: Any) -> Any:
    return TensorDescriptor(**vars(value)) if isinstance(value, Descriptor) else value


class Kernel:
    """Goes above `triton.jit`, and is launched as that is. Keywords are for the compiler's options alone."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.known: dict[Hashable, tuple[int, Any]] = {}  # the device and the compiled kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(self._launch, (*grid, 1, 1)[:3])

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        known = self.known.get(kind := (kind_of(arguments), *options.items()))
        if known and known[0] == driver.active.get_current_device():
            known[1][grid](*arguments, stream=driver.active.get_current_stream(known[0]))
        elif compiled := self.function[grid](*map(_checked, arguments), **options):  # The interpreter compiles none.
            if len(self.known) >= KINDS_KEPT:
                self.known.clear()
            self.known[kind] = driver.active.get_current_device(), compiled
