"""How a trainer's arguments turn the model's recomputation on."""

from contextlib import AbstractContextManager
from typing import Any

from ..models.model import Model
from .lending import lent


def turn_on_recomputation(model: Model, args: Any) -> None:
    """If the arguments ask for it. They have turned `gradient_checkpointing` into `activation_checkpointing`."""
    if args.activation_checkpointing:
        options = dict(args.activation_checkpointing_kwargs or {})
        every_n_layers = options.pop("every_n_layers", 1)
        offload = options.pop("offload", False)
        model.gradient_checkpointing_enable(options, every_n_layers, offload)


def _leave_as_it_is(*arguments: Any, **options: Any) -> None:
    pass


def recomputation_held(model: Model) -> AbstractContextManager[None]:
    """Inside this, the switches that transformers and TRL look for on a model exist, and change nothing.

    transformers uses them to do what `turn_on_recomputation` has done. TRL uses them to switch recomputation off around
    a call without gradients, which here would only give that call a plan of its own.
    """
    return lent(
        model,
        is_activation_checkpointing=False,
        activation_checkpointing_enable=_leave_as_it_is,
        activation_checkpointing_disable=_leave_as_it_is,
    )
