"""Between the tensors that transformers' model has in memory and those in its files, where the two differ."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .family import Family

FUSED = ("gate_up_proj", "down_proj")  # [experts, out, in]


class Stacked:
    """Reads like one safetensors slice [experts, rows, columns], whose rows are those of each expert's matrices."""

    def __init__(self, experts: list[list[Any]]) -> None:
        self.experts, (self.height, self.width) = experts, experts[0][0].get_shape()

    def get_shape(self) -> list[int]:
        return [len(self.experts), self.height * len(self.experts[0]), self.width]

    def stored_names(self) -> list[str]:
        return [matrix.name for matrices in self.experts for matrix in matrices]

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        """The rows must lie within one matrix, as a rank's do."""
        experts, rows, columns = index
        matrix, first = divmod(rows.start, self.height)
        return torch.stack(
            [
                each[matrix][first : first + rows.stop - rows.start, columns]
                for each in self.experts[experts]
            ]
        )


def _kinds(family: Family) -> dict[str, tuple[str, ...]]:
    """The matrices in each of `FUSED`."""
    return dict(zip(FUSED, (family.per_expert[:2], family.per_expert[2:]), strict=True))


def _stack(
    prefix: str, kinds: tuple[str, ...], count: int, found: Mapping[str, Any], source: str
) -> Stacked:
    shape = None
    for name in (f"{prefix}{number}.{kind}.weight" for number in range(count) for kind in kinds):
        if name not in found:
            raise ValueError(f"{source} lacks {name}")
        if len(own := found[name].get_shape()) != 2 or own != (shape := shape or own):
            raise ValueError(f"{name} is {own} in {source}, unlike the other experts' matrices")
    return Stacked(
        [[found[f"{prefix}{number}.{kind}.weight"] for kind in kinds] for number in range(count)]
    )


def as_in_memory(family: Family, stored: Mapping[str, Any], source: str) -> dict[str, Any]:
    """From safetensors slices. Files that already have the names of the model in memory are taken as they are."""
    one_expert = re.compile(
        rf"(.*\.experts\.)(\d{{1,9}})\.(?:{'|'.join(family.per_expert)})\.weight"
    )
    found, apart, counts = {}, {}, defaultdict[str, int](int)
    for name, part in stored.items():
        for ours, theirs in family.stored_as.items():
            name = name.replace(theirs, ours)
        if match := one_expert.fullmatch(name):
            apart[name], counts[match[1]] = part, max(counts[match[1]], int(match[2]) + 1)
        else:
            found[name] = part
    for prefix, count in counts.items():
        found |= {
            prefix + name: _stack(prefix, kinds, count, apart, source)
            for name, kinds in _kinds(family).items()
        }
    return found


def as_stored(
    family: Family, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """As the family's checkpoints are published, which transformers 4 and inference engines need."""
    for name, tensor in tensors:
        for ours, theirs in family.stored_as.items():
            name = name.replace(ours, theirs)
        prefix, _, last = name.rpartition(".")
        if not (kinds := _kinds(family).get(last)):
            yield name, tensor
            continue
        for number, expert in enumerate(tensor):
            for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                yield f"{prefix}.{number}.{kind}.weight", matrix
