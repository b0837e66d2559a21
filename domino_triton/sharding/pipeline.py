"""The stage of `torch.distributed.pipelining` for a module that holds our layers."""

from typing import Any, ClassVar

from torch import Tensor
from torch.distributed import pipelining

from .record import owners_of


class PipelineStage(pipelining.PipelineStage):
    """torch's `PipelineStage`, with the same arguments, for a module that holds a `dt.nn.Stack`.

    It differs in two ways. A schedule also scales the gradients that a `dt.ShardedOptimizer`
    holds. And the trial pass, in which a schedule finds the stages' shapes, runs on zeros.
    """

    # Set on a stage that was adopted in its trial pass, too late to zero that pass's inputs.
    uninitialised_trial = False
    # True during such a trial's backward pass, which may repeat a forward pass on another thread.
    in_uninitialised_backward: ClassVar[bool] = False

    def scale_grads(self, grad_scale_factor: int) -> None:
        """Divides the gradients by the number of micro-batches, in `.grad` and out of it."""
        super().scale_grads(grad_scale_factor)
        if grad_scale_factor == 1:
            return
        for owner, parameters in owners_of(self.submod.parameters()).items():
            for gradient in owner.gradients_of(parameters):
                gradient.div_(grad_scale_factor)

    def _to_tensor(self, arg: Any) -> Tensor:
        """Makes an input of the trial pass.

        From 2.13 on, torch leaves it uninitialised, and a stack would refuse it as a batch that
        differs over tp. torch 2.11 has no such method, and uses zeros.
        """
        tensor = super()._to_tensor(arg)
        if not isinstance(arg, Tensor):
            tensor.detach().zero_()
        return tensor

    def _backward_metadata_inference(self, *positional: Any, **named: Any) -> Any:
        PipelineStage.in_uninitialised_backward = self.uninitialised_trial
        try:
            return super()._backward_metadata_inference(*positional, **named)
        finally:
            PipelineStage.in_uninitialised_backward = False
