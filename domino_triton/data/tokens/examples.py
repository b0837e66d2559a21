"""Turns a record, in any of the forms that data sets have, into text or tokens and the part of it that is learnt."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..chats.conversations import Conversation, conversation_of, messages_of
from ..chats.marks import Span
from ..chats.templates import Template
from ..fields import field_name, nested, present, string, with_field_names, without_nulls
from ..loss_flags import record_is_learnt
from ..readers.record import Passage, Record
from .unread import refuse_preferences, refuse_unread

CHATS = ("messages", "conversations", "conversation")
TEXTS = ("text", "content")
OUTPUTS = ("output", "response")
MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
TOKEN_FIELDS = ("input_ids", "labels", "attention_mask", "special_tokens_mask", *MASKS)
FORMS = (*CHATS, *TEXTS, "prompt", "completion", "instruction", "input_ids")
COLUMNS = (
    *FORMS,
    *OUTPUTS,
    *TOKEN_FIELDS,
    "input",
    "context",
    "history",
    "system",
    "tools",
    "chosen",
    "rejected",
)
_SPELLED_LIST = re.compile(r"\s*([\[(]|-?\d+[\s,;]+-?\d)")
_SPELLED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")


class Example(NamedTuple):
    text: str
    where: str
    learnt: list[Span] | None = (
        None  # character ranges, in order; None is plain text, which may run across rows
    )
    first: bool = True  # whether it begins a document, and whether it ends one
    last: bool = True
    templated: bool = False  # A chat template brings its own special tokens.
    stops: Iterable[str] = ()


class Tokenized(NamedTuple):
    ids: np.ndarray
    where: str
    learnt: np.ndarray | None  # a flag a token; None is plain text


class NoExample(NamedTuple):
    """A record that is left out."""

    where: str
    why: str  # follows "left out 3 record(s)"


def _integers(
    record: dict[str, Any], field: str, where: str, count: int | None = None
) -> np.ndarray:
    values = nested(record[field], list, repr(field), where)
    if not set(map(type, values)) <= {int, bool} or max(map(abs, values), default=0) >= 2**31:
        raise ValueError(f"{where}: {field!r} must be a flat list of whole numbers below 2**31")
    if count not in (None, len(values)):
        raise ValueError(
            f"{where}: {field!r} has {len(values)} entries, and 'input_ids' has {count}"
        )
    return np.array(values, np.int32)


def _is_list(record: dict[str, Any], field: str) -> bool:
    """Whether the field is a list, or one that is spelt out, as a table holds it."""
    value = record.get(field)
    return isinstance(value, list) or (isinstance(value, str) and bool(_SPELLED_LIST.match(value)))


def _is_blank(record: dict[str, Any], field: str) -> bool:
    value = record.get(field, "")
    return value == [] or (isinstance(value, str) and not value.strip())


def _tokenized(record: dict[str, Any], where: str) -> Tokenized:
    ids = _integers(record, "input_ids", where)
    given = {
        f: _integers(record, f, where, len(ids))
        for f in ("attention_mask", "labels", *MASKS)
        if _is_list(record, f)
    }
    packed = _is_list(record, "seq_lengths") and len(_integers(record, "seq_lengths", where)) > 1
    if _is_list(record, "position_ids"):
        positions = _integers(record, "position_ids", where, len(ids))
        packed |= bool(
            (np.diff(positions[given.get("attention_mask", np.ones_like(ids)) != 0]) != 1).any()
        )
    if packed:
        raise ValueError(
            f"{where}: its positions show that it is packed already; give each document as a record"
        )
    real, flags = (
        given.get("attention_mask", np.ones_like(ids)) != 0,
        [given[f] != 0 for f in MASKS if f in given],
    )
    if (labels := given.get("labels")) is not None:
        if len(odd := np.flatnonzero((labels != -100) & (labels != ids) & real)):
            found = f"label {labels[odd[0]]} stands at token {ids[odd[0]]}"
            raise ValueError(
                f"{where}: {found}; 'labels' must be 'input_ids', not shifted, with -100 for context"
            )
        flags.append(labels != -100)
    if len(negative := ids[(ids < 0) & real]):
        raise ValueError(f"{where}: token {negative[0]} is negative")
    return Tokenized(ids[real], where, np.all(flags, 0)[real] if flags else None)


def _pair(prompt: str, completion: str, where: str) -> Example:
    return Example(prompt + completion, where, [(len(prompt), len(prompt) + len(completion))])


def _are_messages(value: Any) -> bool:
    if isinstance(value, str):  # as a table holds them
        return bool(_SPELLED_MESSAGES.match(value)) and value.rstrip().endswith("]")
    return isinstance(value, list) and any(
        isinstance(m, dict) and m.keys() & {"role", "from"} for m in value
    )


def _once_a_table(record: dict[str, Any]) -> bool:
    """JSON written from a table keeps its filled-in nulls, and shows it by a user's message with null tool calls."""
    messages = messages if isinstance(messages := record.get("messages"), list) else []
    return any(
        isinstance(m, dict) and m.get("role") == "user" and m.get("tool_calls", 0) is None
        for m in messages
    )


def _form_of(record: dict[str, Any], empty: set[str]) -> str | None:
    """The field by which a record is read. `empty` are those that are null.

    Where a record has several forms, the one that says most of what to learn is taken.
    """
    text = next(
        (field for field in TEXTS if field in record and (field == "text" or "role" not in record)),
        None,
    )
    if not _is_blank(record, "input_ids") and any(
        _is_list(record, field) for field in ("labels", *MASKS)
    ):
        return "input_ids"
    if chat := next((field for field in CHATS if record.get(field, "") != ""), None):
        return chat
    if {"prompt", "completion"} <= record.keys() and (
        record["prompt"] or record["completion"] or not text
    ):
        return "prompt"
    if record.get("instruction", "") != "" and record.keys() & set(OUTPUTS):
        return "instruction"
    if text == "text" or (text and record.keys().isdisjoint(("prompt", "completion"))):
        return text
    if not _is_blank(record, "input_ids"):
        return "input_ids"
    if "instruction" in record:
        return "instruction"
    if record.keys() & {"prompt", "completion"}:
        return "prompt"
    return next((field for field in TEXTS if field in empty), None)


class Examples:
    def __init__(self, tokenizer: Any, column: str | None) -> None:
        self.tokenizer = tokenizer
        self.column = column
        self._template = cache(lambda source: Template(tokenizer, source))
        self._has_template = tokenizer is not None and bool(tokenizer.chat_template)

    def _chat(self, chat: Conversation, field: str, where: str) -> Example:
        if not self._has_template:
            way_out = "give --chat-template a Jinja file, a chat model's name, or chatml"
            raise ValueError(
                f"{where}: {field!r} needs a chat template, and this tokenizer has none; {way_out}"
            )
        template = self._template(self.tokenizer.get_chat_template(None, chat.options.get("tools")))
        text, spans, stops = template.render(chat, where)
        return Example(text, where, spans, templated=True, stops=stops)

    def _messages(self, record: dict[str, Any], field: str, where: str) -> Example:
        messages = messages_of(record[field], field, where)
        if not messages or messages[-1]["role"] != "assistant":
            refuse_preferences(record, where)
            if apart := next(
                (name for name in ("completion", *OUTPUTS) if not _is_blank(record, name)), None
            ):
                raise ValueError(
                    f"{where}: {apart!r} would not be learnt; add it to {field!r} as the assistant's reply"
                )
        chat = conversation_of(messages, record, where)
        refuse_unread(
            record, ("system", "history"), [each["content"] for each in chat.messages], where
        )
        return self._chat(chat, field, where)

    def _prompted(self, record: dict[str, Any], where: str) -> Example:
        if not any(_are_messages(record.get(field)) for field in ("prompt", "completion")):
            prompt, completion = (
                string(record, "prompt", where),
                string(record, "completion", where),
            )
            refuse_unread(
                record,
                ("system", "history", "input", "context", "instruction", "tools"),
                [prompt],
                where,
            )
            return _pair(prompt, completion, where)
        before, replies = (
            messages_of(record[field], field, where)
            if _are_messages(record.get(field))
            else [{"role": role, "content": string(record, field, where)}]
            for field, role in (("prompt", "user"), ("completion", "assistant"))
        )
        chat = conversation_of(before + replies, record, where, len(before))
        refuse_unread(
            record,
            ("system", "history", "input", "context"),
            [m["content"] for m in chat.messages],
            where,
        )
        return self._chat(chat, "prompt", where)

    def _alpaca(self, record: dict[str, Any], where: str) -> Example:
        fields = [
            field
            for field in ("instruction", "input", "context")
            if record.get(field, "") not in ("", [])
        ]
        request = "\n\n".join(string(record, field, where) for field in fields)
        answer = string(record, _answer_field(record, "instruction"), where)
        history = nested(record.get("history") or [], list, "'history'", where)
        system = [string(record, "system", where)] if record.get("system") else []
        refuse_unread(record, ("system", "input", "context"), [*system, request], where)
        if not self._has_template and not history and not record.get("tools"):
            return _pair("\n\n".join([*system, request]) + "\n", answer, where)
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise ValueError(f"{where}: 'history' must be a list of [instruction, output] pairs")
        texts = [text for turn in (*history, [request, answer]) for text in turn]
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
        ]
        chat = conversation_of(messages_of(messages, "history", where), record, where)
        return self._chat(chat, "history" if history else "tools", where)

    def _of_column(self, record: dict[str, Any], column: str, where: str) -> Example | NoExample:
        key = (
            column
            if column in record
            else next((k for k in record if field_name(k) == field_name(column)), None)
        )
        if key is None:
            raise ValueError(
                f"{where}: the text column {column!r} is missing; the record has {sorted(record)[:8]}"
            )
        if record[key] is None:
            return NoExample(where, f"whose {column} is empty")
        return Example(string(record, key, where), where)

    def of(self, given: Record) -> Example | Tokenized | NoExample:
        value, where = given.value, given.where
        if isinstance(value, Passage):
            return Example(value.text, where, None, value.first, value.last)
        if not isinstance(value, dict):
            raise ValueError(f"{where}: the record is a {type(value).__name__}, not an object")
        if self.column:
            return self._of_column(value, self.column, where)
        value = with_field_names(value)
        record = (
            without_nulls(present(value))
            if given.columnar or _once_a_table(value)
            else present(value)
        )
        empty = value.keys() - record.keys()
        form = _form_of(record, empty)
        if form not in (*CHATS, "input_ids") and record.keys().isdisjoint(("completion", *OUTPUTS)):
            refuse_preferences(record, where)
        if form is None:
            raise ValueError(
                f"{where}: the record needs 'text', 'prompt' and 'completion', 'messages', 'conversations', "
                f"'instruction' and 'output', or 'input_ids'; it has {sorted(record)[:8]}. --text-column takes any one "
                "as plain text"
            )

        per_token = [
            field for field in TOKEN_FIELDS if "input_ids" in record and _is_list(record, field)
        ]
        if not record_is_learnt(
            record, where, per_token, has_reply=form not in (*TEXTS, "input_ids")
        ):
            return NoExample(where, "that a field marks as not to be learnt")
        if form == "input_ids":
            return _tokenized(record, where)
        if form in CHATS:
            return self._messages(record, form, where)
        answer = _answer_field(value, form)
        if answer in value and _is_blank(record, answer) and not record.get("history"):
            return NoExample(where, f"whose {answer} is empty")
        if form in TEXTS:
            return Example(string(record, form, where), where)
        return self._prompted(record, where) if form == "prompt" else self._alpaca(record, where)


def _answer_field(record: dict[str, Any], form: str) -> str:
    """The field that is learnt."""
    if form != "instruction":
        return "completion" if form == "prompt" else form
    given = [field for field in OUTPUTS if field in record]
    return next((field for field in given if record[field]), given[0] if given else OUTPUTS[0])
