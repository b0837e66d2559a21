"""Turns a stage of torch's own class into a `dt.PipelineStage` when it first calls our layers.

Left alone, it would not scale the gradients that a sharded optimizer holds. A module is not told
which stage runs it, so the stage is found on the call stack. Only that one object changes.
"""

import sys
from types import FrameType
from typing import Any

TORCH_MODULE = "torch.distributed.pipelining.stage"
TRIAL_METHOD = "_forward_metadata_inference"


def adopt_running_stage() -> bool:
    """Adopts the pipeline stage that has made this call, if there is one.

    Returns whether the call is a trial on uninitialised inputs, of which only the shapes count.
    """
    if TORCH_MODULE not in sys.modules:  # Then there is no stage, and the import takes seconds.
        return False
    from .pipeline import PipelineStage

    stage, in_trial = _running_stage()
    if stage is not None and not isinstance(stage, PipelineStage):
        stage.__class__ = _with_base(type(stage), PipelineStage)
        stage.uninitialised_trial = in_trial and not stage.is_first
    return PipelineStage.in_uninitialised_backward or (in_trial and stage.uninitialised_trial)


def _running_stage() -> tuple[Any, bool]:
    """The stage on this thread's call stack or None, and whether it is in its trial pass."""
    any_stage = sys.modules[TORCH_MODULE]._PipelineStageBase
    stage = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") == TORCH_MODULE:
            caller = frame.f_locals.get("self")
            if isinstance(caller, any_stage):
                stage = caller
                if frame.f_code.co_name == TRIAL_METHOD:
                    return stage, True
        frame = frame.f_back
    return stage, False


def _with_base(kind: type, ours: type) -> type:
    """The class that `kind` would be if `ours` stood in the place of torch's `PipelineStage`."""
    (torchs,) = ours.__bases__
    if kind is torchs:
        return ours
    if not issubclass(kind, torchs):
        raise TypeError(
            f"a {kind.__name__} cannot run domino_triton's layers; "
            "make the stage a dt.PipelineStage"
        )
    return type(kind.__name__, (kind, ours), {})
