"""What lets our models be stages of `torch.distributed.pipelining`."""

import functools
from typing import Any

from torch.distributed.pipelining.stage import _PipelineStageBase

from ..sharding.record import owners_of


@functools.cache
def extend_scale_grads() -> None:
    """A schedule divides each `.grad` by its number of micro-batches, and would miss what a sharded optimizer holds."""
    plain = _PipelineStageBase.scale_grads

    @functools.wraps(plain)
    def scale_grads(self: Any, grad_scale_factor: int) -> None:
        plain(self, grad_scale_factor)
        for owner, owned in owners_of(self.submod.parameters()).items() if grad_scale_factor != 1 else ():
            for gradient in owner.gradients_of(owned):
                gradient.div_(grad_scale_factor)

    _PipelineStageBase.scale_grads = scale_grads  # type: ignore[method-assign]
