"""Lets the usual ways of clearing `.grad` reach a gradient that a sharded optimizer holds."""

import functools
from typing import Any

from torch import Tensor, nn

from .record import forget_gradients, put_gradient, record_of

_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data


class HeldParameter(nn.Parameter):
    """What a parameter of a stack becomes while a sharded optimizer holds its gradient."""

    def _set_grad(self, gradient: Tensor | None) -> None:
        put_gradient(self, gradient)
        forget_gradients([self])

    def _get_data(self) -> Tensor:
        record_of(self).known = None  # A write through `.data` leaves no other trace.
        return _DATA.__get__(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))

    grad: Any = property(_GRAD.__get__, _set_grad)
    data: Any = property(_get_data, _DATA.__set__)


@functools.cache
def extend_zero_grad() -> None:
    """Makes every module's `zero_grad` clear held gradients too, once in a process.

    torch's passes over a `.grad` of None, and a parent's does not call its children's.
    """
    plain = nn.Module.zero_grad

    @functools.wraps(plain)
    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        plain(self, set_to_none)
        forget_gradients(self.parameters())

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]
