"""The host's copies of a trainer's batch, from which the model reads it with no wait.

The trainer gets the batch on the device, as it expects. A write through `.data` would not reach a
copy, so there are none where a user's code comes between.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_all_only, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from ..planning.batch import to_device

SEE_THE_BATCH = (
    "get_batch_samples",
    "training_step",
    "_prepare_inputs",
    "compute_loss",
    # These are TRL's.
    "_compute_loss",
    "_compute_kl_logps",
    "_get_per_token_logps_and_entropies",
)
KNOWN_PACKAGES = ("domino_triton", "transformers", "trl")
# What TRL makes a call's ids, mask and labels with.
MIRRORED = (torch.cat, Tensor.__getitem__, Tensor.__setitem__, Tensor.__eq__, Tensor.masked_fill)

_COPIES = WeakIdKeyDictionary()  # of each device tensor: its version, and the copy


def shows_batches_to_a_user(trainer: Any) -> bool:
    """Whether a user's code gets a batch before the model, and may change it past all notice."""
    kinds = type(trainer).__mro__
    users = [kind for kind in kinds if kind.__module__.partition(".")[0] not in KNOWN_PACKAGES]
    return any(name in vars(each) for each in [trainer, *users] for name in SEE_THE_BATCH)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor to the device with no wait, and keeps the host's copy."""
    if not tensor.is_cpu or device.type != "cuda":
        return tensor
    pinned = tensor.contiguous().pin_memory()
    return _paired(to_device(pinned, device), pinned)


def on_host(value: Any) -> Any:
    """Returns the host's copy of a tensor that has not changed, and otherwise the plain value."""
    if not isinstance(value, Tensor) or value not in _COPIES:
        return value
    version, copy = _COPIES[value]
    if value._version == version:
        return copy
    return value.as_subclass(Tensor) if isinstance(value, _Mirrored) else value


def mirrored(value: Any, fetch: bool = False) -> Any:
    """Returns a tensor whose slices, masks and labels will have host copies too, if it has one.

    With `fetch`, a tensor that has none gets one, at the cost of a wait.
    """
    if not isinstance(value, Tensor) or value.is_cpu or value.is_floating_point():
        return value
    if torch.is_inference_mode_enabled():  # Its tensors count no writes.
        return value
    copy = on_host(value).cpu() if fetch else on_host(value)
    return _paired(value.as_subclass(_Mirrored), copy) if copy.is_cpu else value


def _paired(tensor: Tensor, copy: Tensor) -> Tensor:
    _COPIES[tensor] = (tensor._version, copy)
    return tensor


class _Mirrored(Tensor):
    """Repeats the operations of `MIRRORED` on the host. Any other gives a plain tensor."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func not in MIRRORED:
                return func(*args, **kwargs)
            copies, named_copies = tree_map(on_host, (args, kwargs))
            result = func(*args, **kwargs)
            if not tree_all_only(Tensor, lambda each: each.is_cpu, (copies, named_copies)):
                return result
            if func is not Tensor.__setitem__:
                return _paired(result.as_subclass(cls), func(*copies, **named_copies))
            changed = copies[0].clone()  # The old copy may still be on its way to the device.
            func(changed, *copies[1:])
            _paired(args[0], changed)
            return None
