"""Notices the trial pass in which a stage of torch's own `PipelineStage` finds its shapes.

Its inputs are uninitialised, and a stack would refuse them as a batch that differs over tp. A
module is not told which stage runs it, so the trial is found on the call stack.
"""

import sys
import traceback

import torch

TORCH_MODULE = "torch.distributed.pipelining.stage"
TRIAL_METHODS = ("_forward_metadata_inference", "_backward_metadata_inference")


def in_uninitialised_trial() -> bool:
    """Whether this call is such a trial, of which only the shapes count."""
    if TORCH_MODULE not in sys.modules:  # Then there is no stage.
        return False
    # A backward pass may repeat a forward pass, on another thread than the stage's.
    in_backward = torch._C._current_graph_task_id() >= 0
    tops = sys._current_frames().values() if in_backward else [sys._getframe()]
    for frame in (frame for top in tops for frame, _ in traceback.walk_stack(top)):
        if frame.f_code.co_name in TRIAL_METHODS and frame.f_globals["__name__"] == TORCH_MODULE:
            stage = frame.f_locals["self"]
            return not (stage.is_first or getattr(stage, "zeroes_its_trial", False))
    return False
