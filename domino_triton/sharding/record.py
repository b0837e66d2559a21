"""What we know of a parameter beyond its values: one record, which goes wherever it goes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..scheduler.collectives import Collectives
from .placement import Placement


@dataclass(eq=False, slots=True)
class ParameterRecord:
    """One parameter's record. The two classes that it names are built on the records.

    owner    The `ShardedBucket` in whose memory it lies, if it or its gradient is sharded over dp.
    masters  The `Masters` of the ShardedOptimizer that steps it.
    stepped  A torch optimizer has stepped it, and so has made its state.
    """

    owner: Any = None
    masters: Any = None
    stepped: bool = False


_NO_RECORD = ParameterRecord()


def record_of(parameter: Any) -> ParameterRecord:
    """The parameter's record, which is made on first use."""
    record = getattr(parameter, "domino_record", None)
    if record is None:
        record = ParameterRecord()
        parameter.domino_record = record
    return record


def placement_of(tensor: Tensor) -> Placement | None:
    """Where it lies in the whole model. None for a user's own, which every tp rank holds whole."""
    placement = getattr(tensor, "placement", None)
    return placement if isinstance(placement, Placement) else None


def holds_experts(parameter: Tensor) -> bool:
    """Whether it has a matrix for each expert."""
    return parameter.ndim == 3 and dimensions_of(parameter) == 2


def dimensions_of(parameter: Tensor) -> int:
    """Its `ndim`, less a dimension that counts experts. So it is 1 for their biases too."""
    placement = placement_of(parameter)
    return parameter.ndim - 1 if placement is not None and placement.stacked else parameter.ndim


def is_replicated(parameter: Tensor) -> bool:
    """Whether every tp rank holds all of the parameter."""
    placement = placement_of(parameter)
    return placement is None or placement.replicated


def owner_of(parameter: Tensor) -> Any:
    return getattr(parameter, "domino_record", _NO_RECORD).owner


def masters_of(parameter: Tensor) -> Any:
    return getattr(parameter, "domino_record", _NO_RECORD).masters


def peers_of(parameter: Tensor, dp: Collectives) -> Collectives:
    """The ranks over which its gradient is averaged: dp, or an optimizer's "reduce_group"."""
    owner = owner_of(parameter)
    return owner.peers if owner else dp


def owners_of(parameters: Iterable[Tensor]) -> dict[Any, list[Tensor]]:
    """Maps each `ShardedBucket` to those of `parameters` that it owns.

    The buckets come in the order of their last parameters.
    """
    found: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        owner = owner_of(parameter)
        if owner:
            owned = found.pop(owner, [])
            owned.append(parameter)
            found[owner] = owned
    return found


def all_masters_of(parameters: Iterable[Tensor]) -> list[Any]:
    """The `Masters` of the sharded optimizers that step any of these parameters."""
    return list(dict.fromkeys(filter(None, map(masters_of, parameters))))


def weights_loaded(parameters: Iterable[Tensor]) -> None:
    """Gives new values to a sharded optimizer's masters, without the bits that they had extra."""
    for masters in all_masters_of(parameters):
        masters.reconcile(exact=True)
