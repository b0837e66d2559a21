"""Refuses hooks on a module whose input and output never exist as whole tensors."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


def _unless_refused(register: Callable[..., RemovableHandle]) -> Callable[..., RemovableHandle]:
    @functools.wraps(register)
    def check_and_register(module: "MayRefuseHooks", *args: Any, **kwargs: Any) -> RemovableHandle:
        if module.hook_instead is not None:
            raise TypeError(
                f"this {type(module).__name__} cannot have hooks, since it is fused with its "
                f"neighbours and runs in shards; hook {module.hook_instead}"
            )
        return register(module, *args, **kwargs)

    return check_and_register


class MayRefuseHooks(nn.Module):
    """A module that plans run. nn/hooks.py calls its hooks, unless `hook_instead` refuses them."""

    hook_instead: str | None = None  # ends the error's message

    register_forward_hook = _unless_refused(nn.Module.register_forward_hook)
    register_forward_pre_hook = _unless_refused(nn.Module.register_forward_pre_hook)
    register_backward_hook = _unless_refused(nn.Module.register_backward_hook)
    register_full_backward_hook = _unless_refused(nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _unless_refused(nn.Module.register_full_backward_pre_hook)
