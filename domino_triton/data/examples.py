"""Turns a record into the text to tokenize, and the stretches of it that carry a loss."""

from typing import Any, NamedTuple

from .readers import Passage, Record, check_size


class Example(NamedTuple):
    text: str
    where: str
    labelled: list[tuple[int, int]] | None = None  # character ranges; None is all
    first: bool = True  # whether it begins a document, and whether it ends one
    last: bool = True
    templated: bool = False  # A chat template brings its own special tokens.


def _string(holder: dict[str, Any], field: str, where: str) -> str:
    value = holder.get(field)
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str):
        found = "is missing" if value is None else f"is a {type(value).__name__}, not a string"
        raise ValueError(f"{where}: {field!r} {found}")
    check_size(len(value), where)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{where}: {field!r} holds half of a surrogate pair") from None
    return value


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ValueError(f"{where}: a message is a {type(message).__name__}, not an object with 'role' and 'content'")
    given = {key: value for key, value in message.items() if value is not None}
    if given.get("tool_calls"):
        given.setdefault("content", "")
    return given | {"role": _string(given, "role", where).strip().lower(), "content": _string(given, "content", where)}


def _chat(messages: Any, where: str, tokenizer: Any) -> Example:
    """A reply runs from the end of its generation prompt through its end-of-turn token."""
    from jinja2 import TemplateError

    if not isinstance(messages, list):
        raise ValueError(f"{where}: 'messages' is a {type(messages).__name__}, not a list")
    messages = [_message(message, where) for message in messages]
    if not (replies := [n for n, message in enumerate(messages) if message["role"] == "assistant"]):
        raise ValueError(f"{where}: no message has the role 'assistant', so there is nothing to learn")
    if not tokenizer.chat_template:
        raise ValueError(f"{where}: 'messages' needs a chat template, and this tokenizer has none; use a chat model's")

    def render(count: int, prompt: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=prompt)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"{where}: the chat template refuses it: {error}") from None

    text, ranges = render(len(messages)), [(0, 0)]
    for n in replies:
        before, through = render(n, prompt=True) if n else None, render(n + 1)
        if before is not None and through.startswith(before) and text.startswith(through):
            ranges.append((len(before), len(through.rstrip())))
            continue
        # Some templates write a turn differently once another follows, so look for the reply itself.
        at, asked = ranges[-1][1], messages[n - 1]["content"].strip() if n else ""
        reply = messages[n]["content"].rpartition("</think>")[2].strip()
        if (start := text.find(reply, max(text.find(asked, at), at) + len(asked))) < 0:
            raise ValueError(f"{where}: the chat template changes reply {n + 1}, so its loss cannot be placed")
        ranges.append((start, start + len(reply) + 1))
    return Example(text, where, ranges[1:], templated=True)


def to_example(record: Record, tokenizer: Any) -> Example:
    value, where = record
    if isinstance(value, Passage):
        return Example(value.text, where, None, value.first, value.last)
    if not isinstance(value, dict):
        raise ValueError(f"{where}: the record is a {type(value).__name__}, not an object")
    fields = {key for key, field in value.items() if field is not None}
    if "messages" in fields:
        return _chat(value["messages"], where, tokenizer)
    if {"prompt", "completion"} <= fields or ("text" not in fields and fields & {"prompt", "completion"}):
        prompt, completion = _string(value, "prompt", where), _string(value, "completion", where)
        return Example(prompt + completion, where, [(len(prompt), len(prompt) + len(completion))])
    if "text" not in fields:
        raise ValueError(
            f"{where}: the record needs 'text', 'prompt' and 'completion', or 'messages'; it has {sorted(fields)[:8]}"
        )
    return Example(_string(value, "text", where), where)
