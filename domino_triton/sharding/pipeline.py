"""Two changes to `torch.distributed.pipelining` that let our layers be its stages. It has no hook for either."""

import functools
import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .record import owners_of


def _extend_scale_grads(stage: Any) -> None:
    """A schedule divides each `.grad` by its number of micro-batches, and would miss what a sharded optimizer holds."""
    plain = stage.scale_grads

    @functools.wraps(plain)
    def scale_grads(self: Any, grad_scale_factor: int) -> None:
        plain(self, grad_scale_factor)
        for owner, owned in (
            owners_of(self.submod.parameters()).items() if grad_scale_factor != 1 else ()
        ):
            for gradient in owner.gradients_of(owned):
                gradient.div_(grad_scale_factor)

    stage.scale_grads = scale_grads


def _infer_shapes_on_zeros(stage: Any) -> None:
    """torch 2.13 tries a stage on uninitialised memory, which would be refused as a batch that differs over tp."""
    plain = stage._to_tensor

    @functools.wraps(plain)
    def to_tensor(self: Any, given: Any) -> Tensor:
        tensor = plain(self, given)
        if not isinstance(given, Tensor):
            tensor.detach().zero_()
        return tensor

    stage._to_tensor = to_tensor


@functools.cache
def _wrap() -> None:
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.pipelining.stage import _PipelineStageBase

    _extend_scale_grads(_PipelineStageBase)
    if hasattr(PipelineStage, "_to_tensor"):  # torch 2.11 uses zeros by itself.
        _infer_shapes_on_zeros(PipelineStage)


def fit_into_pipelines(holders: int) -> None:
    """For a model on that many ranks. A job with no other ranks, and no use for pipelining so far, is left alone."""
    if "torch.distributed.pipelining" in sys.modules or (
        dist.is_initialized() and dist.get_world_size() > holders
    ):
        _wrap()
