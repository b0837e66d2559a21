"""What sharded tensors need to know of the torch optimizer that is using them."""

import sys
import traceback
from contextvars import ContextVar
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from .layout import Layout

# The optimizer that is inside its step, but for any closure.
STEPPING = ContextVar[Optimizer | None]("stepping", default=None)
IN_TRIAL = WeakSet[Optimizer]()  # copies that step a made-up parameter
STEP_WRAPPER = "Optimizer.profile_hook_step.<locals>.wrapper"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steps_running(optimizer: Optimizer) -> int:
    """How many of its steps are on the call stack. torch has no hook for one that raises."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    ours = (frame for frame in frames if frame.f_code.co_qualname == STEP_WRAPPER)
    return sum(frame.f_locals.get("self") is optimizer for frame in ours)


def refuse_mixing_in_a_step(layout: Layout) -> None:
    """Refuses a step on a fused parameter in which one value's update depends on others.

    It would see one matrix where transformers' model has several. An optimizer that does so in its
    trial gets stand-ins, and does not come here again.
    """
    optimizer = STEPPING.get()
    if optimizer is None or not layout.rearranged:
        return
    STEPPING.set(None)
    if optimizer not in IN_TRIAL and not steps_running(optimizer):  # That step has raised.
        return
    stored = "are one parameter" if len(layout.names) > 1 else "is stored transposed"
    raise ValueError(
        f"this step of {type(optimizer).__name__} is not element-wise, and "
        f"{' and '.join(layout.names)} {stored} here, so it would not train as on transformers' "
        "model; use an optimizer whose steps are all alike, and that has its parameters only in "
        "its own param_groups"
    )


def optimizer_being_made() -> Optimizer | None:
    """The optimizer that has just asked a tensor's `is_leaf`, as it does of each that it is given.

    torch has no hook for that moment, and its first step is too late to make a user's own
    parameters equal on all ranks.
    """
    frame = sys._getframe(2)
    if frame.f_code.co_qualname == "Optimizer.add_param_group":
        return frame.f_locals["self"]
    return None
