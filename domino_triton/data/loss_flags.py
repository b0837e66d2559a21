"""The fields by which data sets say that a message or a record is not to be learnt."""

import re
from collections.abc import Collection
from typing import Any

from .fields import field_name

LEARN_IF_TRUE = (
    *(
        "weight",
        "loss_weight",
        "sample_weight",
        "loss_scale",
        "loss",
        "has_loss",
        "loss_mask",
        "step_loss_mask",
    ),
    *("train", "trainable", "training", "train_on_turn", "learn", "kto_tag"),
)
LEARN_IF_FALSE = ("masked",)
REPLIES_ONLY = (
    "weight",
    "step_loss_mask",
)  # The formats that have these give them no meaning on other messages.
_SOUNDS_LIKE_A_FLAG = re.compile(
    r"(^|_)(loss|weights?|masks?|masked|train|trainable|training|learn|ignore|skip)(_|$)"
)
_SPELLINGS = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}


def _truth(value: Any) -> bool | None:
    """A flag's value as JSON or a table spells it; None if it is no flag."""
    return (
        _SPELLINGS.get(str(value).strip().lower())
        if isinstance(value, bool | int | float | str)
        else None
    )


def _flags(
    holder: dict[str, Any], what: str, where: str, read: Collection[str] | None
) -> dict[str, bool]:
    """What each flag says: whether to learn. `read` is given for a record, whose other fields may be anything."""
    found = {}
    for key, value in holder.items():
        name = field_name(key)
        if value in ("", []) or name in (read or ()):
            continue
        if name in LEARN_IF_TRUE or name in LEARN_IF_FALSE:
            if _truth(value) is None:
                raise ValueError(
                    f"{where}: {what}'s {key} is {value!r:.40}; it must be 1 or 0, or true or false. "
                    "Rename the field if it does not say what to learn"
                )
            found[name] = _truth(value) == (name in LEARN_IF_TRUE)
        elif _SOUNDS_LIKE_A_FLAG.search(name) and (
            read is None or type(value) is list or _truth(value) is not None
        ):
            raise ValueError(
                f"{where}: {what} has {key!r}, which may say what to learn, in a way that is not known; "
                'rename the field, or put "weight": 0 on the replies that are not to be learnt'
            )
    return found


def _is_desirable(holder: dict[str, Any], where: str) -> bool:
    """By KTO's `label`, which is true or false. Other labels are classes."""
    label = holder.get("label")
    if _truth(label) is False and str(label).strip().lower() != "false":
        raise ValueError(
            f"{where}: 'label' is {label!r}, which may be a class or may mark a bad reply; "
            "make it false to leave the reply out, or rename the field to learn it"
        )
    return _truth(label) is not False


def record_is_learnt(
    record: dict[str, Any], where: str, read: Collection[str], has_reply: bool
) -> bool:
    """`read` are the masks that are applied token by token."""
    return all(_flags(record, "the record", where, read).values()) and (
        not has_reply or _is_desirable(record, where)
    )


def message_is_learnt(message: dict[str, Any], where: str) -> bool:
    """Whether it is a reply that no flag leaves out. A flag that asks for any other message is refused."""
    flags = _flags(message, "a message", where, None)
    if message["role"] == "assistant":
        return all(flags.values()) and _is_desirable(message, where)
    if asking := [name for name, learn in flags.items() if learn and name not in REPLIES_ONLY]:
        raise ValueError(
            f"{where}: a {message['role']} message's {asking[0]!r} asks for it to be learnt, and only replies are; "
            "remove the field, or give the rendered chat as 'text'"
        )
    return False


def refuse_flags_on_parts(content: Any, where: str) -> None:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and not all(
            _flags(part, "a part of a message", where, None).values()
        ):
            raise ValueError(
                f"{where}: a message is learnt whole or not at all; for a part, give input_ids and labels"
            )
