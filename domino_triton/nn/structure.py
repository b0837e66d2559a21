"""Notices changes to a module tree that its plans, which call no module, would not follow."""

import warnings
from itertools import takewhile

from torch import nn

from ..planning.sublayer import Sublayer
from ..sharding.record import placement_of, set_placement

ADVICE = "so peft, parametrizations and pruning cannot reach it. Use add_adapter, or a module of your own in dt.nn.Custom"


def _paths(module: nn.Module) -> dict[Sublayer, str]:
    return {each: path for path, each in module.named_modules() if isinstance(each, Sublayer)}


def _common(first: str, second: str) -> str:
    pairs = zip(first.split("."), second.split("."), strict=False)
    return ".".join(part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class Structure:
    """As it was built. Modules and parameters that a user adds beside the sublayers are theirs."""

    def __init__(self, module: nn.Module) -> None:
        self.paths = _paths(module)
        self.made = {
            (sublayer, name): (parameter.shape, placement)
            for sublayer in self.paths
            for name, parameter in sublayer.named_parameters(recurse=False)
            if (placement := placement_of(parameter))
        }

    def check(self, module: nn.Module) -> None:
        self._check_sublayers(module)
        for (sublayer, name), (shape, placement) in self.made.items():
            now = dict(sublayer.named_parameters(recurse=False)).get(name)
            if now is None or (placement.cut and now.shape != shape):
                raise RuntimeError(
                    f"{self.paths[sublayer]}.{name} is no longer a parameter of {list(shape)}; "
                    f"kernels read it directly, {ADVICE}"
                )
            if (
                now.shape == shape and placement_of(now) is None
            ):  # a stand-in, as under `functional_call`
                set_placement(now, placement)

    def _check_sublayers(self, module: nn.Module) -> None:
        paths = _paths(module)
        if changed := [
            (paths | self.paths)[sublayer] for sublayer in paths.keys() ^ self.paths.keys()
        ]:
            raise RuntimeError(
                f"{min(changed)} was replaced, added or removed after the model was built; build anew"
            )
        if wrapped := sorted(
            _common(path, paths[each]) for each, path in self.paths.items() if paths[each] != path
        ):
            ours = {parameter for sublayer in paths for parameter in sublayer.parameters()}
            for path in wrapped:
                if not ours.issuperset(module.get_submodule(path).parameters()):
                    raise RuntimeError(
                        f"{path} was wrapped in a module whose parameters would never learn; "
                        f"a sublayer is never called as a module, {ADVICE}"
                    )
            warnings.warn(
                f"the wrapper around {wrapped[0]} does nothing, since a plan calls no module",
                stacklevel=1,
            )
