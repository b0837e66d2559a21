"""What a sublayer keeps of earlier tokens, and the ops through which its forward pass uses that.

Generation runs each sublayer's forward ops as they are, but for the one that mixes tokens. So it
needs to know no projection, norm or rotary embedding.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..planning.setup import Setup
from ..scheduler.plan import Op
from .inputs import CachedInputs

# The buffers that a pass starts with, by name, and how each is made.
CacheSources = dict[str, Callable[[CachedInputs], Any]]


class Cache(ABC):
    """One sublayer's memory of one batch.

    Phases:
        new       It has a row for each distinct prompt, which the prefill fills.
        decoding  `select` has given it a row for each sequence, and each step adds a token.

    Programs outlive a batch, so the ops come from static methods. They find the cache in the
    buffer `cache_buffer(ctx.name)`.
    """

    @abstractmethod
    def __init__(
        self,
        sublayer: Any,
        prompt_lengths: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None: ...

    @staticmethod
    @abstractmethod
    def sources(sublayer: Any, setup: Setup, decoding: bool) -> CacheSources:
        """Returns the buffers that its ops need of the inputs."""

    @staticmethod
    @abstractmethod
    def mixed(ctx: Any) -> str:
        """Names the buffer that the op which mixes tokens writes."""

    @staticmethod
    @abstractmethod
    def prefill_ops(sublayer: Any, ctx: Any, mixing: Op) -> list[Op]:
        """Returns the ops that take the place of `mixing` for a chunk of the prompts."""

    @staticmethod
    @abstractmethod
    def decode_op(sublayer: Any, ctx: Any) -> Op:
        """Returns the op that takes its place in a step."""

    @abstractmethod
    def select(self, rows: Tensor, capacity: int) -> None:
        """Keeps those rows in that order, each with room for so many new tokens in all."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, Tensor))

    @abstractmethod
    def growth(self, rows: int, capacity: int) -> int:
        """Returns the bytes that such a `select` adds."""


def cache_buffer(sublayer: str) -> str:
    return f"{sublayer} cache"
