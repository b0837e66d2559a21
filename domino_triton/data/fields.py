"""A record's fields: their names, their types, and those that say what to train on.

A field that bears on the loss is either honoured or refused by name. None is passed over.
"""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from ..models.media import media_field, media_part
from .readers.files import check_record_size

Fields = dict[str, Any]  # a record, a message, or a part of one

_SYNONYMS = {
    "inputs": "input",
    "input_text": "input",
    "input_data": "input",
    "user_input": "input",
    "system_prompt": "system",
    "system_message": "system",
    "instruction_text": "instruction",
    "context_text": "context",
    "output_text": "output",
    "response_text": "response",
    "prompt_text": "prompt",
    "completion_text": "completion",
}


@lru_cache(2**10)
def field_name(key: str) -> str:
    """Spells a key or a column's title as this package does: "Input Text" is "input"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()
    return _SYNONYMS.get(words, words)


def with_field_names(record: Fields) -> Fields:
    """Renames each key by `field_name`, unless another key has that name already."""
    renamed: Fields = {}
    for key, value in record.items():
        name = field_name(key)
        if name in record or name in renamed:
            name = key
        renamed[name] = value
    return renamed


def check_encodable(text: str, what: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where}: {what} holds half of a surrogate pair") from None


def string_field(fields: Fields, name: str, where: str) -> str:
    """Returns a field that must be a string. A list of text parts counts as their text."""
    value = fields.get(name)
    refuse_media_parts(value, name, where)
    if isinstance(value, list) and all(map(_is_text_part, value)):
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str):
        found = "is missing" if value is None else f"is a {type(value).__name__}, not a string"
        raise ValueError(f"{where}: {name!r} {found}")
    check_record_size(len(value), where)
    check_encodable(value, repr(name), where)
    return value


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def parse_nested(value: Any, kind: type | tuple[type, ...], what: str, where: str) -> Any:
    """Returns a list or an object, which tables and APIs often hold as a string of JSON."""
    while isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(
                f"{where}: {what} is a string that is not valid JSON ({error})"
            ) from None
    if not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise ValueError(f"{where}: {what} is a {type(value).__name__}, not {expected}")
    return value


def is_blank(record: Fields, name: str) -> bool:
    """Whether a field is missing, or has no text."""
    value = record.get(name, "")
    return value == [] or (isinstance(value, str) and not value.strip())


def without_nulls(fields: Fields) -> Fields:
    """Drops the fields that are null, or the NaN that pandas writes for a null."""
    return {key: value for key, value in fields.items() if value is not None and value == value}


def without_nested_nulls(value: Any) -> Any:
    """Drops the fields that are null, at any depth."""
    if isinstance(value, dict):
        return {key: without_nested_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        return list(map(without_nested_nulls, value))
    return value


# Loss flags: the fields by which data sets say that a message or a record is not to be trained on

TRAIN_IF_TRUE = (
    "weight",
    "loss_weight",
    "sample_weight",
    "loss_scale",
    "loss",
    "has_loss",
    "loss_mask",
    "step_loss_mask",
    "train",
    "trainable",
    "training",
    "train_on_turn",
    "learn",
    "kto_tag",
)
TRAIN_IF_FALSE = ("masked",)
# The formats that have these give them no meaning on messages other than replies.
REPLIES_ONLY = ("weight", "step_loss_mask")

_SOUNDS_LIKE_A_FLAG = re.compile(
    r"(^|_)(loss|weights?|masks?|masked|train|trainable|training|learn|ignore|skip)(_|$)"
)
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


def record_is_trained(record: Fields, where: str, masks: Collection[str], has_reply: bool) -> bool:
    """Whether no flag leaves the record out. `masks` are the fields that apply token by token."""
    if not all(_loss_flags(record, "the record", where, masks).values()):
        return False
    return not has_reply or _is_desirable(record, where)


def message_is_trained(message: Fields, where: str) -> bool:
    """Whether the message is a reply that no flag leaves out.

    A flag that asks to train on any other message is refused.
    """
    flags = _loss_flags(message, "a message", where)
    if message["role"] == "assistant":
        return all(flags.values()) and _is_desirable(message, where)
    for name, train in flags.items():
        if train and name not in REPLIES_ONLY:
            raise ValueError(
                f"{where}: a {message['role']} message's {name!r} asks for it to be trained on, "
                "and only replies are; remove the field, or give the rendered chat as 'text'"
            )
    return False


def refuse_flags_on_parts(content: Any, where: str) -> None:
    if not isinstance(content, list):
        return
    for part in content:
        flags = _loss_flags(part, "a part of a message", where) if isinstance(part, dict) else {}
        if not all(flags.values()):
            raise ValueError(
                f"{where}: a message is trained on whole or not at all; "
                "for a part, give input_ids and labels"
            )


def _boolean(value: Any) -> bool | None:
    """Reads a flag's value as JSON or a table spells it. Returns None if it is no flag."""
    if not isinstance(value, bool | int | float | str):
        return None
    return _BOOLEANS.get(str(value).strip().lower())


def _loss_flags(
    fields: Fields,
    what: str,
    where: str,
    masks: Collection[str] | None = None,
) -> dict[str, bool]:
    """Returns each flag among the fields, and whether it says to train.

    `masks` is given for a record, and names fields to pass over. A record's other fields may be
    anything, so one with a name like a flag's is refused only if its value could be one too.
    """
    flags = {}
    for key, value in fields.items():
        name = field_name(key)
        if value in ("", []) or name in (masks or ()):
            continue
        if name in TRAIN_IF_TRUE or name in TRAIN_IF_FALSE:
            if _boolean(value) is None:
                raise ValueError(
                    f"{where}: {what}'s {key} is {value!r:.40}; it must be 1 or 0, or true or "
                    "false. Rename the field if it does not say what to train on"
                )
            flags[name] = _boolean(value) == (name in TRAIN_IF_TRUE)
        elif _SOUNDS_LIKE_A_FLAG.search(name):
            could_be_a_flag = type(value) is list or _boolean(value) is not None
            if masks is None or could_be_a_flag:
                raise ValueError(
                    f"{where}: {what} has {key!r}, which may say what to train on, in a way that "
                    'is not known; rename the field, or put "weight": 0 on the replies that are '
                    "not to be trained on"
                )
    return flags


def _is_desirable(fields: Fields, where: str) -> bool:
    """Reads KTO's `label`, which is true or false. Other labels are classes."""
    label = fields.get("label")
    if _boolean(label) is not False:
        return True
    if str(label).strip().lower() != "false":
        raise ValueError(
            f"{where}: 'label' is {label!r}, which may be a class or may mark a bad reply; "
            "make it false to leave the reply out, or rename the field to train on it"
        )
    return False


# Fields that a record's form would leave unread

# With one of these words, a field describes another, as input_length does.
_DESCRIBING = re.compile(
    r"(^|_)(ids?|idx|index|len|length|size|count|num|tokens?|quality|score|type|name|source|lang"
    r"|language|format|category|configs?|generator|model|hash|url|file|path|mask|fingerprint"
    r"|version)(_|$)"
)


def refuse_media(fields: Fields, what: str, where: str, links: bool = True) -> None:
    """Refuses a field with images, videos or sound, or with `links`, one that points to them."""
    name = media_field(fields, links)
    if name:
        raise ValueError(
            f"{where}: {what} has {name!r}, and only text is trained on; "
            "remove the field to train on that"
        )


def refuse_media_parts(content: Any, name: str, where: str) -> None:
    kind = media_part(content)
    if kind:
        raise ValueError(
            f"{where}: {name!r} has a part of type {kind!r}, and only text is trained on; "
            "remove the part, or the record"
        )


def refuse_unread(record: Fields, topics: Collection[str], read: list[str], where: str) -> None:
    """Refuses a field whose name has one of `topics`, unless its text is among those `read`.

    It is there if it was read, and also if the prompt was made from it, as `datasets.map` leaves
    it.
    """
    singular = {topic.rstrip("s") for topic in topics}
    for key, value in record.items():
        if _topics(key).isdisjoint(singular):
            continue
        for text in _strings_in(value):
            if not any(text in each for each in read):
                raise ValueError(
                    f"{where}: {key!r} would not reach the model; put its text into the prompt "
                    "or the messages, or remove the field"
                )


def unread_prose(record: Fields, read: list[str]) -> str | None:
    """Returns a field that has several words, which are not among those `read`, if any has."""
    for key, value in record.items():
        texts = _strings_in(value) if _topics(key) else []
        if any(" " in text and not any(text in each for each in read) for text in texts):
            return key
    return None


@lru_cache(2**10)
def _topics(key: str) -> frozenset[str]:
    """Returns the words of a field's name, in the singular; none if it describes another field."""
    name = field_name(key)
    if _DESCRIBING.search(name):
        return frozenset()
    return frozenset(word.rstrip("s") for word in re.findall("[a-z]+", name))


def _strings_in(value: Any) -> list[str]:
    """Returns the strings in a field. Of a message, that is its text alone."""
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key not in ("role", "from", "type")]
    if isinstance(value, list):
        return [text for each in value for text in _strings_in(each)]
    if isinstance(value, str) and value.strip() not in ("[]", "{}"):
        return [value.strip()]
    return []
