"""Turns a record, in any of the forms that data sets have, into an example.

An example is text or tokens, and the part of it that is trained on. A record's "form" is the field
by which it is read: one of `FORMS`, with "prompt" standing for a prompt and a completion.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..chats.conversations import (
    CHATS,
    Conversation,
    Message,
    are_messages,
    history_as_messages,
    make_conversation,
    parse_messages,
)
from ..chats.marks import Span
from ..chats.templates import ChatTemplate
from ..fields import (
    Fields,
    field_name,
    is_blank,
    parse_nested,
    record_is_trained,
    refuse_media,
    refuse_unread,
    string_field,
    with_field_names,
    without_nested_nulls,
    without_nulls,
)
from ..preferences import SIDE_COLUMNS, holds_pair
from ..readers.files import DataRecord, Passage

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
    *SIDE_COLUMNS,
)
NOT_TRAINED = "that a field marks as not to be trained on"
# A table holds a list as a string, which begins in one of these ways.
_LIST_AS_STRING = re.compile(r"\s*([\[(]|-?\d+[\s,;]+-?\d)")


class TextExample(NamedTuple):
    text: str
    where: str
    # The characters that are trained on, in order. None is plain text, which is all trained on and
    # may run across samples.
    trained: list[Span] | None = None
    first: bool = True  # whether it begins a document
    last: bool = True  # whether it ends one
    templated: bool = False  # A chat template brings its own special tokens.
    stops: Iterable[str] = ()  # the tokens that end its replies
    has_pair: bool = False  # whether its record also has a preference pair, which is not read


class TokenExample(NamedTuple):
    ids: np.ndarray  # [tokens], int32
    where: str
    trained: np.ndarray | None  # [tokens], bool; None is plain text


class SkippedRecord(NamedTuple):
    where: str
    why: str  # follows "left out 3 record(s)"


Parsed = TextExample | TokenExample | SkippedRecord


class RecordParser:
    """Makes examples of records. With `column`, each is that field as plain text."""

    def __init__(self, tokenizer: Any, column: str | None) -> None:
        self.tokenizer = tokenizer
        self.column = column
        self.has_template = tokenizer is not None and bool(tokenizer.chat_template)
        self._templates: dict[str, ChatTemplate] = {}  # by source

    def parse(self, given: DataRecord) -> Parsed:
        value = given.value
        where = given.where
        if isinstance(value, Passage):
            return TextExample(value.text, where, first=value.first, last=value.last)
        if self.column:
            return _column_example(_as_object(given), self.column, where)
        record, with_nulls = fields_of(given)
        example = self._example(record, with_nulls, where)
        if isinstance(example, TextExample) and holds_pair(record):
            return example._replace(has_pair=True)
        return example

    def _example(self, record: Fields, with_nulls: Fields, where: str) -> Parsed:
        form = _checked_form(record, with_nulls.keys() - record.keys(), where)

        masks = [name for name in TOKEN_FIELDS if "input_ids" in record and _is_list(record, name)]
        has_reply = form not in (*TEXTS, "input_ids")
        if not record_is_trained(record, where, masks, has_reply):
            return SkippedRecord(where, NOT_TRAINED)
        refuse_media(record, "the record", where, links=has_reply)
        if form == "input_ids":
            return _token_example(record, where)
        if form in CHATS:
            return self._messages_example(record, form, where)
        answer = _answer_field(with_nulls, form)
        if answer in with_nulls and is_blank(record, answer) and not record.get("history"):
            return SkippedRecord(where, f"whose {answer} is empty")
        if form in TEXTS:
            return TextExample(string_field(record, form, where), where)
        if form == "prompt":
            return self._prompt_example(record, where)
        return self._alpaca_example(record, where)

    def _messages_example(self, record: Fields, field: str, where: str) -> TextExample:
        messages = parse_messages(record[field], field, where)
        if not messages or messages[-1]["role"] != "assistant":
            _refuse_preferences(record, where)
            for name in ("completion", *OUTPUTS):
                if not is_blank(record, name):
                    raise ValueError(
                        f"{where}: {name!r} would not be trained on; "
                        f"add it to {field!r} as the assistant's reply"
                    )
        chat = make_conversation(messages, record, where)
        refuse_unread(record, ("system", "history"), _contents(chat), where)
        return self._render(chat, field, where)

    def _prompt_example(self, record: Fields, where: str) -> TextExample:
        topics = ("system", "history", "input", "context")
        if not (are_messages(record.get("prompt")) or are_messages(record.get("completion"))):
            prompt = string_field(record, "prompt", where)
            completion = string_field(record, "completion", where)
            refuse_unread(record, (*topics, "instruction", "tools"), [prompt], where)
            return _pair_example(prompt, completion, where)
        context = _field_as_messages(record, "prompt", "user", where)
        replies = _field_as_messages(record, "completion", "assistant", where)
        chat = make_conversation(context + replies, record, where, len(context))
        refuse_unread(record, topics, _contents(chat), where)
        return self._render(chat, "prompt", where)

    def _alpaca_example(self, record: Fields, where: str) -> TextExample:
        request = "\n\n".join(
            string_field(record, name, where)
            for name in ("instruction", "input", "context")
            if record.get(name, "") not in ("", [])
        )
        answer = string_field(record, _answer_field(record, "instruction"), where)
        history = parse_nested(record.get("history") or [], list, "'history'", where)
        system = [string_field(record, "system", where)] if record.get("system") else []
        refuse_unread(record, ("system", "input", "context"), [*system, request], where)
        if not self.has_template and not history and not record.get("tools"):
            return _pair_example("\n\n".join([*system, request]) + "\n", answer, where)

        messages = history_as_messages([*history, [request, answer]], where)
        chat = make_conversation(messages, record, where)
        return self._render(chat, "history" if history else "tools", where)

    def _render(self, chat: Conversation, field: str, where: str) -> TextExample:
        text, spans, stops = self.template_for(chat, field, where).render(chat, where)
        return TextExample(text, where, spans, templated=True, stops=stops)

    def template_for(self, chat: Conversation, field: str, where: str) -> ChatTemplate:
        if not self.has_template:
            raise ValueError(
                f"{where}: {field!r} needs a chat template, and this tokenizer has none; "
                "give --chat-template a Jinja file, a chat model's name, or chatml"
            )
        source = self.tokenizer.get_chat_template(None, chat.options.get("tools"))
        if source not in self._templates:
            self._templates[source] = ChatTemplate(self.tokenizer, source)
        return self._templates[source]


def fields_of(given: DataRecord) -> tuple[Fields, Fields]:
    """Returns a record's fields under this package's names: without its nulls, and with them."""
    with_nulls = with_field_names(_as_object(given))
    record = without_nulls(with_nulls)
    if given.columnar or _was_a_table(with_nulls):
        record = without_nested_nulls(record)
    return record, with_nulls


def _as_object(given: DataRecord) -> Fields:
    if not isinstance(given.value, dict):
        kind = type(given.value).__name__
        raise ValueError(f"{given.where}: the record is a {kind}, not an object")
    return given.value


# A record's form


def _refuse_preferences(record: Fields, where: str) -> None:
    if holds_pair(record):
        raise ValueError(
            f"{where}: this is preference data, with a chosen and a rejected reply; give "
            "--objective dpo or --objective reward, or to train on the chosen reply alone, rename "
            "it to 'completion' or 'messages'"
        )


def _checked_form(record: Fields, nulls: set[str], where: str) -> str:
    form = _form_of(record, nulls)
    if form not in (*CHATS, "input_ids") and record.keys().isdisjoint(("completion", *OUTPUTS)):
        _refuse_preferences(record, where)
    if form is None:
        raise ValueError(
            f"{where}: the record needs 'text', 'prompt' and 'completion', 'messages', "
            f"'conversations', 'instruction' and 'output', or 'input_ids'; it has "
            f"{sorted(record)[:8]}. --text-column takes any one as plain text"
        )
    return form


def _form_of(record: Fields, nulls: set[str]) -> str | None:
    """Returns the field by which a record is read. `nulls` are the fields that it has as null.

    Where a record has several forms, the one that says most about what to train on is taken.
    """
    has_tokens = not is_blank(record, "input_ids")
    if has_tokens and any(_is_list(record, name) for name in ("labels", *MASKS)):
        return "input_ids"
    for name in CHATS:
        if record.get(name, "") != "":
            return name

    pair = record.keys() & {"prompt", "completion"}
    has_content = "content" in record and "role" not in record  # With a role, it is a message.
    has_text = "text" in record or has_content
    if len(pair) == 2 and (record["prompt"] or record["completion"] or not has_text):
        return "prompt"
    if record.get("instruction", "") != "" and not record.keys().isdisjoint(OUTPUTS):
        return "instruction"
    if "text" in record:
        return "text"
    if has_content and not pair:
        return "content"
    if has_tokens:
        return "input_ids"

    # The record is incomplete. Its form decides how it is refused or left out.
    if "instruction" in record:
        return "instruction"
    if pair:
        return "prompt"
    return next((name for name in TEXTS if name in nulls), None)


def _answer_field(record: Fields, form: str) -> str:
    """Returns the name of the field that is trained on."""
    if form == "prompt":
        return "completion"
    if form != "instruction":
        return form
    given = [name for name in OUTPUTS if name in record]
    filled = [name for name in given if record[name]]
    return (filled or given or OUTPUTS)[0]


def _is_list(record: Fields, name: str) -> bool:
    """Whether the field is a list, or a string that spells one out."""
    value = record.get(name)
    if isinstance(value, str):
        return bool(_LIST_AS_STRING.match(value))
    return isinstance(value, list)


def _was_a_table(record: Fields) -> bool:
    """Whether JSON was written from a table, and has kept the nulls that the table filled in.

    A user's message whose tool calls are null shows that.
    """
    messages = record.get("messages")
    if not isinstance(messages, list):
        return False
    return any(
        isinstance(each, dict) and each.get("role") == "user" and each.get("tool_calls", 0) is None
        for each in messages
    )


# Text


def _column_example(record: Fields, column: str, where: str) -> TextExample | SkippedRecord:
    key = column
    if key not in record:
        alike = [name for name in record if field_name(name) == field_name(column)]
        if not alike:
            raise ValueError(
                f"{where}: the text column {column!r} is missing; "
                f"the record has {sorted(record)[:8]}"
            )
        key = alike[0]
    if record[key] is None:
        return SkippedRecord(where, f"whose {column} is empty")
    return TextExample(string_field(record, key, where), where)


def _pair_example(prompt: str, completion: str, where: str) -> TextExample:
    text = prompt + completion
    return TextExample(text, where, [(len(prompt), len(text))])


def _field_as_messages(record: Fields, name: str, role: str, where: str) -> list[Message]:
    if are_messages(record.get(name)):
        return parse_messages(record[name], name, where)
    return [{"role": role, "content": string_field(record, name, where)}]


def _contents(chat: Conversation) -> list[str]:
    return [message["content"] for message in chat.messages]


# Tokens


def _token_example(record: Fields, where: str) -> TokenExample:
    ids = _integers(record, "input_ids", where)
    given = {
        name: _integers(record, name, where, len(ids))
        for name in ("attention_mask", "labels", *MASKS)
        if _is_list(record, name)
    }
    real = given.get("attention_mask", np.ones_like(ids)) != 0
    _refuse_packed(record, real, where)

    masks = [given[name] != 0 for name in MASKS if name in given]
    if "labels" in given:
        labels = given["labels"]
        wrong = np.flatnonzero((labels != -100) & (labels != ids) & real)
        if len(wrong):
            raise ValueError(
                f"{where}: label {labels[wrong[0]]} stands at token {ids[wrong[0]]}; "
                "'labels' must be 'input_ids', not shifted, with -100 for context"
            )
        masks.append(labels != -100)
    negative = ids[(ids < 0) & real]
    if len(negative):
        raise ValueError(f"{where}: token {negative[0]} is negative")
    trained = np.all(masks, 0)[real] if masks else None
    return TokenExample(ids[real], where, trained)


def _refuse_packed(record: Fields, real: np.ndarray, where: str) -> None:
    packed = _is_list(record, "seq_lengths") and len(_integers(record, "seq_lengths", where)) > 1
    if _is_list(record, "position_ids"):
        positions = _integers(record, "position_ids", where, len(real))
        packed |= bool((np.diff(positions[real]) != 1).any())
    if packed:
        raise ValueError(
            f"{where}: its positions show that it is packed already; give each document as a record"
        )


def _integers(record: Fields, name: str, where: str, count: int | None = None) -> np.ndarray:
    values = parse_nested(record[name], list, repr(name), where)
    if not set(map(type, values)) <= {int, bool} or max(map(abs, values), default=0) >= 2**31:
        raise ValueError(f"{where}: {name!r} must be a flat list of whole numbers below 2**31")
    if count not in (None, len(values)):
        raise ValueError(
            f"{where}: {name!r} has {len(values)} entries, and 'input_ids' has {count}"
        )
    return np.array(values, np.int32)
