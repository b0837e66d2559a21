"""Turns a record, in any of the forms that data sets have, into text or tokens and the part of it that is learnt."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .chats import Template
from .conversations import Conversation, conversation_of, messages_of
from .fields import nested, present, string, without_nulls
from .marks import Span
from .readers import Passage, Record

CHATS, TEXTS, OUTPUTS = ("messages", "conversations", "conversation"), ("text", "content"), ("output", "response")
MASKS = ("completion_mask", "assistant_masks")
FORMS = (*CHATS, *TEXTS, "prompt", "completion", "instruction", "input_ids")
COLUMNS = (*FORMS, *OUTPUTS, *MASKS, "input", "context", "history", "system", "tools", "labels", "attention_mask")
_SPELLED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")


class Example(NamedTuple):
    text: str
    where: str
    learnt: list[Span] | None = None  # character ranges, in order; None is plain text, which may run across rows
    first: bool = True  # whether it begins a document, and whether it ends one
    last: bool = True
    templated: bool = False  # A chat template brings its own special tokens.
    stops: Iterable[str] = ()
    notes: Iterable[str] = ()


class Tokenized(NamedTuple):
    ids: np.ndarray
    where: str
    learnt: np.ndarray | None  # a flag a token; None is plain text


def with_columns(records: Iterable[Record], chosen: str | None) -> Iterator[tuple[Record, str | None]]:
    """Each of a file's records, with the column that is its text if the form of the record does not say.

    That is the one `chosen`, or else the only string of a first record that has no known form.
    """
    for number, record in enumerate(records):
        if not (number or chosen) and isinstance(record.value, dict) and record.value.keys().isdisjoint(FORMS):
            strings = [key for key, value in record.value.items() if isinstance(value, str)]
            chosen = strings[0] if len(strings) == 1 else None
        yield record, chosen


def _integers(record: dict[str, Any], field: str, where: str, count: int | None = None) -> np.ndarray:
    values = nested(record[field], list, repr(field), where)
    if not set(map(type, values)) <= {int, bool} or max(map(abs, values), default=0) >= 2**31:
        raise ValueError(f"{where}: {field!r} must be a flat list of whole numbers below 2**31")
    if count not in (None, len(values)):
        raise ValueError(f"{where}: {field!r} has {len(values)} entries, and 'input_ids' has {count}")
    return np.array(values, np.int32)


def _tokenized(record: dict[str, Any], where: str) -> Tokenized:
    ids = _integers(record, "input_ids", where)
    given = {f: _integers(record, f, where, len(ids)) for f in ("attention_mask", "labels", *MASKS) if f in record}
    real, flags = given.get("attention_mask", np.ones_like(ids)) != 0, [given[f] != 0 for f in MASKS if f in given]
    if (labels := given.get("labels")) is not None:
        if len(odd := np.flatnonzero((labels != -100) & (labels != ids) & real)):
            found = f"label {labels[odd[0]]} stands at token {ids[odd[0]]}"
            raise ValueError(f"{where}: {found}; 'labels' must be 'input_ids', not shifted, with -100 for context")
        flags.append(labels != -100)
    if len(negative := ids[(ids < 0) & real]):
        raise ValueError(f"{where}: token {negative[0]} is negative")
    return Tokenized(ids[real], where, np.all(flags, 0)[real] if flags else None)


def _pair(prompt: str, completion: str, where: str) -> Example:
    return Example(prompt + completion, where, [(len(prompt), len(prompt) + len(completion))])


def _are_messages(value: Any) -> bool:
    if isinstance(value, str):  # as a table holds them
        return bool(_SPELLED_MESSAGES.match(value)) and value.rstrip().endswith("]")
    return isinstance(value, list) and any(isinstance(m, dict) and m.keys() & {"role", "from"} for m in value)


def _once_a_table(record: dict[str, Any]) -> bool:
    """JSON written from a table keeps its filled-in nulls, and shows it by a user's message with null tool calls."""
    messages = messages if isinstance(messages := record.get("messages"), list) else []
    return any(isinstance(m, dict) and m.get("role") == "user" and m.get("tool_calls", 0) is None for m in messages)


class Examples:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._template = tokenizer, cache(lambda source: Template(tokenizer, source))
        self._has_template = tokenizer is not None and bool(tokenizer.chat_template)

    def _chat(self, chat: Conversation, field: str, where: str) -> Example:
        if not self._has_template:
            way_out = "give --chat-template a Jinja file, a chat model's name, or chatml"
            raise ValueError(f"{where}: {field!r} needs a chat template, and this tokenizer has none; {way_out}")
        template = self._template(self.tokenizer.get_chat_template(None, chat.options.get("tools")))
        text, spans, stops, notes = template.render(chat, where)
        return Example(text, where, spans, templated=True, stops=stops, notes=notes)

    def _prompted(self, record: dict[str, Any], where: str) -> Example:
        if not any(_are_messages(record.get(field)) for field in ("prompt", "completion")):
            return _pair(string(record, "prompt", where), string(record, "completion", where), where)
        prompt, completion = (
            messages_of(record[field], field, where)
            if _are_messages(record.get(field))
            else [{"role": role, "content": string(record, field, where)}]
            for field, role in (("prompt", "user"), ("completion", "assistant"))
        )
        return self._chat(conversation_of(prompt + completion, record, where, len(prompt)), "prompt", where)

    def _alpaca(self, record: dict[str, Any], where: str) -> Example:
        parts = [string(record, field, where) for field in ("instruction", "input", "context") if record.get(field)]
        answer = string(record, next((field for field in OUTPUTS if field in record), "output"), where)
        history = nested(record.get("history") or [], list, "'history'", where)
        if not self._has_template and not history:
            system = [string(record, "system", where)] if record.get("system") else []
            return _pair("\n\n".join(system + parts) + "\n", answer, where)
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise ValueError(f"{where}: 'history' must be a list of [instruction, output] pairs")
        texts = [text for turn in (*history, ["\n\n".join(parts), answer]) for text in turn]
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return self._chat(conversation_of(messages_of(messages, "history", where), record, where), "history", where)

    def of(self, given: Record, column: str | None) -> Example | Tokenized:
        """Where a record has several forms, the one that says most of what to learn is taken."""
        value, where = given.value, given.where
        if isinstance(value, Passage):
            return Example(value.text, where, None, value.first, value.last)
        if not isinstance(value, dict):
            raise ValueError(f"{where}: the record is a {type(value).__name__}, not an object")
        record = without_nulls(value) if given.columnar or _once_a_table(value) else present(value)
        if column:
            if column not in record:
                raise ValueError(f"{where}: the text column {column!r} is missing; the record has {sorted(record)[:8]}")
            return Example(string(record, column, where), where)
        text = next((field for field in TEXTS if field in record and (field == "text" or "role" not in record)), None)
        if "input_ids" in record and any(isinstance(record.get(field), list) for field in ("labels", *MASKS)):
            return _tokenized(record, where)
        if field := next((field for field in CHATS if record.get(field, "") != ""), None):
            return self._chat(conversation_of(messages_of(record[field], field, where), record, where), field, where)
        if {"prompt", "completion"} <= record.keys() and (record["prompt"] or record["completion"] or not text):
            return self._prompted(record, where)
        if "instruction" in record and (record.keys() & set(OUTPUTS) or not text):
            return self._alpaca(record, where)
        if text == "text" or (text and record.keys().isdisjoint(("prompt", "completion"))):
            return Example(string(record, text, where), where)
        if "input_ids" in record:
            return _tokenized(record, where)
        if record.keys() & {"prompt", "completion"}:
            return self._prompted(record, where)
        raise ValueError(
            f"{where}: the record needs 'text', 'prompt' and 'completion', 'messages', 'conversations', 'instruction' "
            f"and 'output', or 'input_ids'; it has {sorted(record)[:8]}. --text-column takes any one as plain text"
        )
