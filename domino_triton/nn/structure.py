"""Notices changes to a module tree that its plans, which call no module, would not follow."""

from torch import nn

from ..planning.sublayer import Sublayer
from ..sharding.record import place, placement_of

ADVICE = "so peft, parametrizations and pruning cannot reach it. Put a module of your own in dt.nn.Custom"


def _sublayers(module: nn.Module) -> dict[str, Sublayer]:
    return {name: each for name, each in module.named_modules(remove_duplicate=False) if isinstance(each, Sublayer)}


class Structure:
    """As it was built. Modules and parameters that a user adds beside the sublayers are theirs."""

    def __init__(self, module: nn.Module) -> None:
        self.sublayers = _sublayers(module)
        self.made = {
            f"{name}.{own}": (parameter.shape, placement)
            for name, sublayer in self.sublayers.items()
            for own, parameter in sublayer.named_parameters(recurse=False)
            if (placement := placement_of(parameter))
        }

    def check(self, module: nn.Module) -> None:
        """A tensor that stands in for one of ours, as under `functional_call`, takes over its placement."""
        if changed := {name for name, _ in self.sublayers.items() ^ _sublayers(module).items()}:
            raise RuntimeError(
                f"{min(changed)} was wrapped, replaced, added or removed after the model was built; "
                f"a sublayer is never called as a module, {ADVICE}"
            )
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for name, (shape, placement) in self.made.items():
            if (now := parameters.get(name)) is None or (placement.cut and now.shape != shape):
                raise RuntimeError(
                    f"{name} is no longer a parameter of {list(shape)}; kernels read it directly, {ADVICE}"
                )
            if now.shape == shape and placement_of(now) is None:
                place(now, placement)
