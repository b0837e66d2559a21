"""Gradients of our parameters that come from a user's own operations, such as a penalty.

Like those from our layers, they are averaged over dp and sharded.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .meetings import exchange
from .record import peers_of
from .shard import Shard
from .sharded_tensor import ShardedTensor, laid_out

HOOK = -1  # its key among a tensor's hooks, which torch numbers from 0


def in_a_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, which alone turns both modes off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def note_direct_use(leaf: Any) -> None:
    """Gives a trainable leaf our hook, ahead of the user's, which should see the average."""
    if type(leaf) is not ShardedTensor or not leaf.requires_grad or leaf.grad_fn is not None:
        return
    if HOOK in (leaf._backward_hooks or ()):
        return
    # torch makes the dict, and ties it to the tensor.
    leaf.register_hook(_finish_gradient).remove()
    hooks: Any = leaf._backward_hooks
    theirs = dict(hooks)
    hooks.clear()
    hooks[HOOK] = partial(_finish_gradient, weakref.ref(leaf))
    hooks.update(theirs)


def has_hooks(parameter: Tensor) -> bool:
    """Whether a user's hook waits for this parameter's gradient."""
    hooks = parameter._backward_hooks
    return bool(parameter._post_accumulate_grad_hooks or (hooks and len(hooks) > (HOOK in hooks)))


def _finish_gradient(reference: Any, gradient: Tensor | None) -> Tensor | None:
    leaf = reference()
    if leaf is None or gradient is None or getattr(gradient, "from_our_layers", False):
        return None
    layout = leaf.shard.layout
    peers = peers_of(leaf, layout.ranks.dp)
    if layout.is_whole and peers.size == 1:
        return None
    if gradient.requires_grad:
        raise RuntimeError(
            f"create_graph=True cannot differentiate the sharded gradient of {layout.names[0]}"
        )
    shard = laid_out(gradient, layout.without_run)
    shard = shard.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    what = f"the gradient of your own use of {layout.names[0]}"
    exchange(peers, what, None, layout.ranks.timeout)
    average = layout.run_of(peers.all_reduce(shard)) / peers.size
    return ShardedTensor(Shard(average.to(gradient.dtype), layout))
