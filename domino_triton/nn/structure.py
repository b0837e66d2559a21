"""Notices changes to a module tree that its plans, which call no module, would not follow."""

import warnings

from torch import Tensor, nn

from ..planning.sublayer import Sublayer
from ..sharding.placement import Placement
from ..sharding.record import owner_of, placement_of
from ..sharding.sharded_tensor import ShardedTensor, local_of, local_shape, set_placement

ADVICE = (
    "so peft, parametrizations and pruning cannot reach it. "
    "Use add_adapter, or a module of your own in dt.nn.Custom"
)


def _paths(module: nn.Module) -> dict[Sublayer, str]:
    return {each: path for path, each in module.named_modules() if isinstance(each, Sublayer)}


def _common_ancestor(first: str, second: str) -> str:
    shared = []
    for part, other in zip(first.split("."), second.split("."), strict=False):
        if part != other:
            break
        shared.append(part)
    return ".".join(shared)


def _fits(parameter: Tensor, shape: tuple[int, ...], placement: Placement) -> bool:
    """Whether kernels can read it as a tp shard. A run of one is gathered only from a bucket."""
    if owner_of(parameter) or local_of(parameter).shape == shape:
        return True
    return not (isinstance(parameter, ShardedTensor) or placement.cut)


class Structure:
    """A module's sublayers and their parameters, as they were built.

    Modules and parameters that a user adds beside the sublayers are theirs, and are not checked.
    """

    def __init__(self, module: nn.Module) -> None:
        self.paths = _paths(module)
        self.made: dict[tuple[Sublayer, str], tuple[tuple[int, ...], Placement]] = {}
        for sublayer in self.paths:
            for name, parameter in sublayer.named_parameters(recurse=False):
                placement = placement_of(parameter)
                if placement is not None:
                    self.made[sublayer, name] = local_shape(parameter), placement

    def check(self, module: nn.Module) -> None:
        """Refuses a change that would be ignored in silence."""
        paths = _paths(module)
        self._check_sublayers(paths)
        self._check_wrappers(module, paths)
        self._check_parameters()

    def _check_sublayers(self, paths: dict[Sublayer, str]) -> None:
        any_path = paths | self.paths
        changed = [any_path[sublayer] for sublayer in paths.keys() ^ self.paths.keys()]
        if changed:
            raise RuntimeError(
                f"{min(changed)} was replaced, added or removed after the model was built; "
                "build anew"
            )

    def _check_wrappers(self, module: nn.Module, paths: dict[Sublayer, str]) -> None:
        """A sublayer whose path has changed has been wrapped, where the two paths part."""
        wrapped = sorted(
            _common_ancestor(path, paths[sublayer])
            for sublayer, path in self.paths.items()
            if paths[sublayer] != path
        )
        if not wrapped:
            return
        ours = {parameter for sublayer in paths for parameter in sublayer.parameters()}
        for path in wrapped:
            if not ours.issuperset(module.get_submodule(path).parameters()):
                raise RuntimeError(
                    f"{path} was wrapped in a module whose parameters would never be trained; "
                    f"a sublayer is never called as a module, {ADVICE}"
                )
        warnings.warn(
            f"the wrapper around {wrapped[0]} does nothing, since a plan calls no module",
            stacklevel=1,
        )

    def _check_parameters(self) -> None:
        for (sublayer, name), (shape, placement) in self.made.items():
            now = dict(sublayer.named_parameters(recurse=False)).get(name)
            if now is None or not _fits(now, shape, placement):
                raise RuntimeError(
                    f"{self.paths[sublayer]}.{name} is no longer a parameter with a shard of "
                    f"{list(shape)}; kernels read it directly, {ADVICE}. "
                    "To give it other values, copy_ them into it"
                )
            if now.shape == shape and not isinstance(now, ShardedTensor):
                set_placement(now, placement)  # It is a stand-in, as under `functional_call`.
