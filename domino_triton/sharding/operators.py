"""Sorts torch's operators by what they need of a sharded tensor.

It is an allow-list. An operator that it does not know is `GATHERED`, which is slow and right.
"""

from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

aten = torch.ops.aten
Arguments = dict[str, Any]  # by name


class Kind(Enum):
    ALIAS = auto()  # the same values under another tensor object
    VIEW = auto()
    RESHAPES_IN_PLACE = auto()
    COMPOSITE = auto()  # torch defines it by other operators
    ELEMENT_WISE = auto()
    NEW = auto()  # takes only the tensor's type and device
    GATHERED = auto()


# Element-wise, though torch does not tag them so.
UNTAGGED = frozenset(
    {"copy", "_to_copy", "clone", "fill", "zero", "masked_fill", "where", "lerp", "floor_divide"}
    | {"empty_like", "zeros_like", "ones_like", "full_like"}
    | {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}
)
NEW = frozenset({"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"})


class Operator(NamedTuple):
    kind: Kind
    names: tuple[str, ...]  # of its arguments
    written: frozenset[str]  # those that it changes
    returned: tuple[str | None, ...]  # for each result, the argument that it is, if any
    random: bool
    reads_values: bool


@cache
def describe(func: Any) -> Operator:
    schema = func._schema
    written = {
        each.name: each.alias_info.before_set
        for each in schema.arguments
        if each.alias_info and each.alias_info.is_write
    }
    returned = tuple(
        next((name for name, s in written.items() if info and s == info.before_set), None)
        for info in [each.alias_info for each in schema.returns]
    )
    kind = _kind(func)
    like = func.overloadpacket.__name__.endswith("_like")
    return Operator(
        kind=kind,
        names=tuple(each.name for each in schema.arguments),
        written=frozenset(written),
        returned=returned,
        random=torch.Tag.nondeterministic_seeded in func.tags,
        reads_values=not like and kind not in (Kind.ALIAS, Kind.NEW),
    )


def _kind(func: Any) -> Kind:
    if func.namespace != "aten":
        return Kind.GATHERED
    name = func.overloadpacket.__name__
    if name in ("detach", "alias", "detach_"):
        return Kind.ALIAS
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return Kind.COMPOSITE  # It comes this far only under inference_mode.
    if func.is_view:
        return Kind.VIEW
    if torch.Tag.inplace_view in func.tags or name in ("set_", "resize_", "resize_as_"):
        return Kind.RESHAPES_IN_PLACE
    if name in NEW:
        return Kind.NEW
    # torch tags `equal` as element-wise, though it gives one bool.
    gives_number = any("Tensor" not in str(each.type) for each in func._schema.returns)
    if gives_number or torch.Tag.nondeterministic_seeded in func.tags:
        return Kind.GATHERED
    plain = name.removeprefix("_foreach_").removesuffix("_")
    if torch.Tag.pointwise in func.tags or plain in UNTAGGED:
        return Kind.ELEMENT_WISE
    # A form in place, or for lists, follows the plain one. max and min are also reductions.
    if plain != name and plain not in ("max", "min") and _has_pointwise_form(plain):
        return Kind.ELEMENT_WISE
    return Kind.GATHERED


def _has_pointwise_form(name: str) -> bool:
    packet = getattr(aten, name, None)
    overloads = packet.overloads() if packet is not None else ()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def call(func: Any, named: Arguments) -> Any:
    """Calls an operator, whose first argument is often named `self`, and so goes by position."""
    first, *rest = named.items()
    return func(first[1], **dict(rest))
