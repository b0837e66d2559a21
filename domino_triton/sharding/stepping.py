"""What sharded tensors need to know of the torch optimizer that is using them."""

import sys
import traceback
from contextvars import ContextVar

from torch.optim import Optimizer

from .layout import Layout

# The optimizer that is inside its step, but for any closure.
STEPPING = ContextVar[Optimizer | None]("stepping", default=None)


def is_in_step(optimizer: Optimizer) -> bool:
    """Whether its step is on the call stack. torch has no hook for one that raises."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if "step" in frame.f_code.co_name)
    return any(frame.f_locals.get("self") is optimizer for frame in frames)


def refuse_mixing_in_a_step(layout: Layout) -> None:
    """Refuses a step on a fused parameter in which one value's update depends on others.

    It would see one matrix where transformers' model has several. An optimizer that does so in its
    trial gets stand-ins, and does not come here again.
    """
    optimizer = STEPPING.get()
    if optimizer is None or not layout.rearranged:
        return
    STEPPING.set(None)
    if not is_in_step(optimizer):  # That step has raised.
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
