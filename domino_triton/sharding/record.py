"""What we know of a parameter beyond its values: one record, which goes wherever the parameter goes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .placement import Placement

if TYPE_CHECKING:
    from .shards import ShardedBucket


@dataclass(eq=False, slots=True)
class ParameterRecord:
    placement: Placement | None = (
        None  # None for a user's own parameter, which every tp rank holds whole
    )
    owner: "ShardedBucket | None" = (
        None  # holds its master and its gradient, for a ShardedOptimizer
    )
    held: bool = False  # The owner has a gradient of it.
    unsent: bool = (
        False  # Some of its gradient, made inside no_sync(), has not been averaged over dp.
    )
    stepped: bool = False  # by a torch optimizer, which has therefore made its state
    known: tuple[int, int] | None = None  # its `stamp` when the owner last knew its values


def stamp(parameter: Tensor) -> tuple[int, int]:
    """Changes when the parameter is written to, cast or moved."""
    return parameter._version, parameter.data_ptr()


def find_record(tensor: Tensor) -> ParameterRecord | None:
    return getattr(tensor, "domino_record", None)


def record_of(parameter: Any) -> ParameterRecord:
    if (record := find_record(parameter)) is None:
        record = parameter.domino_record = ParameterRecord()
    return record


def set_placement(parameter: Any, placement: Placement) -> None:
    """Users read it as `parameter.placement`."""
    record_of(parameter).placement = parameter.placement = placement


def placement_of(tensor: Tensor) -> Placement | None:
    return record.placement if (record := find_record(tensor)) else None


def is_replicated(parameter: Tensor) -> bool:
    return (placement := placement_of(parameter)) is None or placement.replicated


def is_cut(parameter: Tensor) -> bool:
    """Whether other tp ranks hold other parts of it."""
    return (placement := placement_of(parameter)) is not None and placement.cut


def owner_of(parameter: Tensor) -> "ShardedBucket | None":
    return record.owner if (record := find_record(parameter)) else None


def owners_of(parameters: Iterable[Tensor]) -> "dict[ShardedBucket, list[Tensor]]":
    """Each with those of `parameters` that it owns, in the order of the last of them."""
    found: dict[ShardedBucket, list[Tensor]] = {}
    for parameter in parameters:
        if owner := owner_of(parameter):
            found[owner] = owned = found.pop(owner, [])
            owned.append(parameter)
    return found


def weights_loaded(parameters: Iterable[Tensor]) -> None:
    """Gives the new values to a sharded optimizer's masters, which would otherwise undo the load."""
    for owner in owners_of(parameters):
        owner.reconcile(exact=True)


def forget_gradients(parameters: Iterable[Tensor]) -> None:
    """Clears what sharded optimizers hold of them."""
    for owner, owned in owners_of(parameters).items():
        owner.forget(owned)


def put_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    """Sets `.grad` past any subclass that would take that for the user's wish to replace a gradient."""
    Tensor.grad.__set__(parameter, gradient)  # type: ignore[union-attr]
