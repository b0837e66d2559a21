"""Takes values of the expected type out of a record, or names the one that is wrong."""

import json
import re
from functools import lru_cache
from typing import Any

from .readers.record import check_size

_SYNONYMS = {
    **dict.fromkeys(("inputs", "input_text", "input_data", "user_input"), "input"),
    **dict.fromkeys(("system_prompt", "system_message"), "system"),
    **{
        f"{name}_text": name
        for name in ("instruction", "context", "output", "response", "prompt", "completion")
    },
}


@lru_cache(2**10)
def field_name(key: str) -> str:
    """A key or a column's title as this package spells it: "Input Text" is input."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()
    return _SYNONYMS.get(words, words)


def with_field_names(record: dict[str, Any]) -> dict[str, Any]:
    """Where two keys have one name, the one that is spelt so has it, and the other stays as it is."""
    named: dict[str, Any] = {}
    for key, value in record.items():
        name = field_name(key)
        named[key if name in record or name in named else name] = value
    return named


def encodable(text: str, what: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where}: {what} holds half of a surrogate pair") from None
    return text


def string(holder: dict[str, Any], field: str, where: str) -> str:
    """A list of text parts counts as their text."""
    value = holder.get(field)
    if isinstance(value, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in value
    ):
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str):
        found = "is missing" if value is None else f"is a {type(value).__name__}, not a string"
        raise ValueError(f"{where}: {field!r} {found}")
    check_size(len(value), where)
    return encodable(value, repr(field), where)


def nested(value: Any, kind: type | tuple[type, ...], what: str, where: str) -> Any:
    """A list or an object, which tables and APIs often hold as a string of JSON."""
    while isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(
                f"{where}: {what} is a string that is not valid JSON ({error})"
            ) from None
    if not isinstance(value, kind):
        raise ValueError(
            f"{where}: {what} is a {type(value).__name__}, not {'a list' if kind is list else 'an object'}"
        )
    return value


def present(holder: dict[str, Any]) -> dict[str, Any]:
    """Less its nulls, and the NaNs that pandas writes for them."""
    return {key: value for key, value in holder.items() if value is not None and value == value}


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        return list(map(without_nulls, value))
    return value
