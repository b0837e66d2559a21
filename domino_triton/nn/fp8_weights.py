"""A weight's casts to fp8, which the micro-batches of one step share."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from torch import Tensor

from ..graphs.trial import in_trial
from ..kernels.fp8 import Fp8Layouts
from ..planning.setup import Setup
from ..scheduler.capturing import capturing, graphed_call
from ..scheduler.plan import MAIN, Op
from ..sharding.sharded_tensor import stamp

# Casts a weight by rows, and if asked as its transpose too.
Quantize = Callable[[Tensor, bool], Fp8Layouts]


class _KeptCasts(NamedTuple):
    """The weight's casts, and what must still hold for another call to use them."""

    layouts: Fp8Layouts
    state: tuple[Any, ...]
    graphed_call: object  # A graph must make its own casts, since no replay looks at the rest.

    @classmethod
    def of(cls, parameter: Tensor, weight: Tensor, layouts: Fp8Layouts) -> Self:
        """`weight` is the memory that was cast: the parameter's, or its stand-in's."""
        return cls(layouts, (stamp(parameter), weight.data_ptr(), capturing()), graphed_call())

    def still_hold(self, parameter: Tensor, weight: Tensor) -> bool:
        now = self.of(parameter, weight, self.layouts)
        return now.state == self.state and now.graphed_call is self.graphed_call


class Fp8Weight:
    """Makes the op that casts one projection's weight.

    State:
        kept  The latest casts, if a later call of this step may use them.
    """

    def __init__(self) -> None:
        self.kept: _KeptCasts | None = None

    def buffers(self, setup: Setup, weight: Tensor) -> tuple[str, str]:
        """Names the buffers with the weight cast by rows, [out, in], and as its transpose."""
        name = setup.names[weight]
        return f"fp8 {name}", f"fp8 transposed {name}"

    def op(self, setup: Setup, weight: Tensor, quantize: Quantize) -> Op:
        # Only a sharded optimizer says for certain that a step is still under way.
        # Sharded weights would keep casts of the whole model.
        stepped = None if setup.call.shard_weights else setup.stepped_parameter
        parameter = setup.stand_ins.get(weight, weight)

        def cast(values: Tensor) -> Fp8Layouts:
            serves_any_micro_batch = capturing() and graphed_call() is None
            if stepped is None or serves_any_micro_batch or in_trial():
                self.kept = None
                return quantize(values, setup.call.differentiable)
            under_way = stepped.grad is not None
            if not (under_way and self.kept and self.kept.still_hold(parameter, values)):
                self.kept = None  # Its memory serves the new casts.
                self.kept = _KeptCasts.of(parameter, values, quantize(values, True))
            return self.kept.layouts

        name = f"{setup.names[weight]} cast"
        return Op(name, None, MAIN, cast, [setup.stored(weight)], self.buffers(setup, weight))
