"""Warns of hooks on a module that a plan runs, and that nothing calls."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


def _with_warning(register: Callable[..., RemovableHandle]) -> Callable[..., RemovableHandle]:
    @functools.wraps(register)
    def warn_and_register(module: nn.Module, *args: Any, **kwargs: Any) -> RemovableHandle:
        warnings.warn(
            f"a hook on this {type(module).__name__} never fires, "
            "since it runs inside its stack's plan; "
            "hook the whole model or stack, or a module inside dt.nn.Custom",
            stacklevel=2,
        )
        return register(module, *args, **kwargs)

    return warn_and_register


class WarnsOfHooks(nn.Module):
    """A module whose hooks never fire, since its input and output exist only in chunks."""

    register_forward_hook = _with_warning(nn.Module.register_forward_hook)
    register_forward_pre_hook = _with_warning(nn.Module.register_forward_pre_hook)
    register_backward_hook = _with_warning(nn.Module.register_backward_hook)
    register_full_backward_hook = _with_warning(nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _with_warning(nn.Module.register_full_backward_pre_hook)
