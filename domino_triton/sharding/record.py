"""What we know of a parameter beyond its values: one record, which goes wherever it goes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from .placement import Placement


class Owner(Protocol):
    """What holds a parameter's master and gradient for a ShardedOptimizer: a `ShardedBucket`.

    That class is built on the records, so this is all that the records know of it.
    """

    @property
    def planned(self) -> bool:
        """Whether plans write the gradient straight into it, past `.grad`."""

    @property
    def optimizer(self) -> Callable[[], object]:
        """A weak reference to the ShardedOptimizer."""

    def forget(self, parameters: Sequence[Tensor]) -> None:
        """Clears these parameters' gradients."""

    def reconcile(self, exact: bool = False) -> None:
        """Brings the masters in line with the parameters."""


@dataclass(eq=False, slots=True)
class ParameterRecord:
    """One parameter's record.

    placement  Where it lies in the whole model. None for a user's own parameter, which every tp
               rank holds whole.
    owner      Set while a ShardedOptimizer steps it.
    held       The owner has a gradient of it.
    unsent     Some of its gradient, made inside `no_sync()`, has not been averaged over dp.
    stepped    A torch optimizer has stepped it, and so has made its state.
    known      Its `stamp` when the owner last knew its values.
    """

    placement: Placement | None = None
    owner: Owner | None = None
    held: bool = False
    unsent: bool = False
    stepped: bool = False
    known: tuple[int, int] | None = None


def stamp(parameter: Tensor) -> tuple[int, int]:
    """A value that changes when the parameter is written to, cast or moved."""
    return parameter._version, parameter.data_ptr()


def find_record(tensor: Tensor) -> ParameterRecord | None:
    return getattr(tensor, "domino_record", None)


def record_of(parameter: Any) -> ParameterRecord:
    """The parameter's record, which is made on first use."""
    record = find_record(parameter)
    if record is None:
        record = ParameterRecord()
        parameter.domino_record = record
    return record


def set_placement(parameter: Any, placement: Placement) -> None:
    """Records the placement, and shows it to users as `parameter.placement`."""
    record_of(parameter).placement = placement
    parameter.placement = placement


def placement_of(tensor: Tensor) -> Placement | None:
    record = find_record(tensor)
    return record.placement if record else None


def is_replicated(parameter: Tensor) -> bool:
    """Whether every tp rank holds all of the parameter."""
    placement = placement_of(parameter)
    return placement is None or placement.replicated


def is_cut(parameter: Tensor) -> bool:
    """Whether other tp ranks hold other parts of the parameter."""
    placement = placement_of(parameter)
    return placement is not None and placement.cut


def owner_of(parameter: Tensor) -> Any:
    """The parameter's `ShardedBucket`, or None."""
    record = find_record(parameter)
    return record.owner if record else None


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


def weights_loaded(parameters: Iterable[Tensor]) -> None:
    """Gives new values to a sharded optimizer's masters, which would otherwise undo the load."""
    owner: Owner
    for owner in owners_of(parameters):
        owner.reconcile(exact=True)


def forget_gradients(parameters: Iterable[Tensor]) -> None:
    """Clears the gradients that sharded optimizers hold of these parameters."""
    owner: Owner
    for owner, owned in owners_of(parameters).items():
        owner.forget(owned)


def put_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    """Sets `.grad` past any subclass, which would take that for a user replacing the gradient."""
    Tensor.grad.__set__(parameter, gradient)  # type: ignore[union-attr]
