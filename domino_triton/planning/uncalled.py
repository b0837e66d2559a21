"""A module that a plan runs, and nothing calls."""

import warnings
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class Uncalled(nn.Module):
    """Its input and output exist only as chunks and partial sums, so there is nothing to give a hook."""

    def _warn_of_hook(self) -> None:
        warnings.warn(
            f"a hook on this {type(self).__name__} never fires, since it runs inside its stack's plan; "
            "hook the whole model or stack, or a module inside dt.nn.Custom",
            stacklevel=3,
        )

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        self._warn_of_hook()
        return super().register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        self._warn_of_hook()
        return super().register_forward_pre_hook(*args, **kwargs)

    def register_backward_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        self._warn_of_hook()
        return super().register_backward_hook(*args, **kwargs)

    def register_full_backward_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        self._warn_of_hook()
        return super().register_full_backward_hook(*args, **kwargs)

    def register_full_backward_pre_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        self._warn_of_hook()
        return super().register_full_backward_pre_hook(*args, **kwargs)
