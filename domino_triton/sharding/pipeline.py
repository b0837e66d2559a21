"""The stage of `torch.distributed.pipelining` for a module that holds our layers."""

from typing import Any

from torch import Tensor
from torch.distributed import pipelining


class PipelineStage(pipelining.PipelineStage):
    """torch's `PipelineStage`, with the same arguments, for a module that holds a `dt.nn.Stack`.

    The trial pass, in which a schedule finds the stages' shapes, runs on zeros.
    """

    zeroes_its_trial = True

    def _to_tensor(self, arg: Any) -> Tensor:
        """Makes an input of the trial pass.

        From 2.13 on, torch leaves it uninitialised, and a stack would refuse it as a batch that
        differs over tp. torch 2.11 has no such method, and uses zeros.
        """
        tensor = super()._to_tensor(arg)
        if not isinstance(arg, Tensor):
            tensor.detach().zero_()
        return tensor
