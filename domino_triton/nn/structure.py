"""Notices changes to a module tree that its plans, which call no module, would not follow."""

from torch import nn

from ..planning.sublayer import Sublayer
from ..sharding.record import is_cut

ADVICE = "so peft, parametrizations and pruning cannot reach it. Put a module of your own in dt.nn.Custom"


def _sublayers(module: nn.Module) -> dict[str, Sublayer]:
    return {name: each for name, each in module.named_modules(remove_duplicate=False) if isinstance(each, Sublayer)}


class Structure:
    """As it was built. Modules and parameters that a user adds beside the sublayers are theirs."""

    def __init__(self, module: nn.Module) -> None:
        self.sublayers = _sublayers(module)
        self.cut = {  # for each parameter that a sublayer has made
            f"{name}.{own}": is_cut(parameter)
            for name, sublayer in self.sublayers.items()
            for own, parameter in sublayer.named_parameters(recurse=False)
        }

    def check(self, module: nn.Module) -> None:
        if changed := {name for name, _ in self.sublayers.items() ^ _sublayers(module).items()}:
            raise RuntimeError(
                f"{min(changed)} was wrapped, replaced, added or removed after the model was built; "
                f"a sublayer is never called as a module, {ADVICE}"
            )
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for name, cut in self.cut.items():
            if name not in parameters or is_cut(parameters[name]) != cut:
                raise RuntimeError(
                    f"{name} was replaced after the model was built; copy new values into it instead. "
                    f"Kernels read it directly, {ADVICE}"
                )
