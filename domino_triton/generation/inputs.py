"""What a pass of generation brings, beside a training call's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..planning.call import Inputs


class PromptRows(NamedTuple):
    """Where a prompt lies among the rows of the pass that reads it."""

    prompt: int
    begin: int
    end: int


@dataclass(frozen=True, kw_only=True)
class CachedInputs(Inputs):
    """The inputs of a prefill, which reads some prompts, or of a step, with a row a sequence."""

    prompt_lengths: Tensor  # [prompts]: of all that the caches hold
    prompt: Tensor  # [rows]: the number of each row's prompt
    prompt_rows: Sequence[PromptRows] = ()  # in a prefill
    cached: Tensor | None = None  # [], in a step: how many new tokens the caches hold already
