"""What a launcher needs to know of the GPU."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    sms: int
    major: int

    @property
    def tma(self) -> bool:
        """Whether it has the tensor copy engine and the shared memory that our descriptor tiles need."""
        return self.major in (9, 10)


@cache
def of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(sms=3, major=9)  # Triton's interpreter: few programs, so that persistent loops go round.
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major)


def blocks(size: int, block: int) -> int:
    """triton.cdiv, without its microseconds of dispatch."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
