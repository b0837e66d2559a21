"""Reads a preference pair from a record, in any of the layouts that data sets have.

A pair is one prompt and two replies, of which the chosen one is the better. They are "sides".
"""

import math
import re
from typing import NamedTuple

from .chats.conversations import (
    CHATS,
    Message,
    are_messages,
    history_as_messages,
    parse_messages,
)
from .chats.templates import common_prefix
from .fields import Fields, is_blank, parse_nested, refuse_unread, string_field, unread_prose

# The fields of the chosen and of the rejected side. The first two that a record has count.
SIDES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_text", "rejected_text"),
    ("text_chosen", "text_rejected"),
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("response_j", "response_k"),  # Stack Exchange
    ("messages", "rejected_messages"),  # ms-swift
    ("messages", "rejected_response"),
)


class Contest(NamedTuple):
    """Two sides in no order, and a field that says which has won."""

    first: str
    second: str
    verdict: str
    winners: dict[str, int | None]  # by the verdict: 0 for the first, 1 for the second, or a tie


_ARENA = {"model_a": 0, "model_b": 1, "tie": None, "tie (bothbad)": None, "both_bad": None}
_HELP_STEER = {"-3": 0, "-2": 0, "-1": 0, "0": None, "1": 1, "2": 1, "3": 1}
CONTESTS = (
    Contest("response_a", "response_b", "winner", _ARENA),
    Contest("conversation_a", "conversation_b", "winner", _ARENA),
    Contest("response1", "response2", "overall_preference", _HELP_STEER),
    Contest("human_ref_a", "human_ref_b", "labels", {"1": 0, "0": 1}),  # SHP
)
REQUESTS = ("instruction", "question", "query", "problem")  # A user's turn, if they are text.
PROMPTS = ("prompt", *REQUESTS, "input", "context", "history", *CHATS)
SIDE_COLUMNS = (
    *(name for names in SIDES for name in names),
    *(name for contest in CONTESTS for name in contest[:2]),
)

_TOPICS = ("system", "history", "input", "context", "instruction")  # that must reach the model
_MESSAGE_AS_STRING = re.compile(r"""\s*\{\s*["'](role|content|from)["']\s*:""")
_REQUEST_AS_STRING = re.compile(r"""\s*\{\s*["'](messages|tools)["']\s*:\s*\[""")
_REPLY_IN_HH = "\n\nAssistant:"  # In Anthropic's HH-RLHF, the last of these ends the prompt.

Side = str | list[Message]


class TextPair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


class ChatPair(NamedTuple):
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]


def holds_pair(record: Fields) -> bool:
    """Whether a record has two sides, under these names or others like them."""
    if any("rejected" in key and key.replace("rejected", "chosen") in record for key in record):
        return True
    return any(record.keys() >= set(names) for names in (*SIDES, *(c[:3] for c in CONTESTS)))


def sides_of(record: Fields, where: str) -> tuple[str, str] | None:
    """Returns the fields of the chosen and the rejected side, or None for a tie.

    `record` still has its nulls.
    """
    for names in SIDES:
        if record.keys() >= set(names):
            return names
    for first, second, verdict, winners in CONTESTS:
        if record.keys() >= {first, second, verdict}:
            value = str(record[verdict]).strip().lower().removesuffix(".0")
            if value not in winners:
                raise ValueError(
                    f"{where}: {verdict!r} is {record[verdict]!r:.40}, so it is not known whether "
                    f"{first!r} or {second!r} is better; it must be one of {', '.join(winners)}"
                )
            if winners[value] is None:
                return None
            return (second, first) if winners[value] else (first, second)
    raise ValueError(
        f"{where}: a preference pair needs 'chosen' and 'rejected', and the record has "
        f"{sorted(record)[:8]}; rename its fields, or for single replies use --objective sft"
    )


def with_request(record: Fields, where: str) -> Fields:
    """Moves the messages and the tools of OpenAI's `input` object up among the record's fields."""
    request = record.get("input")
    if isinstance(request, str) and _REQUEST_AS_STRING.match(request):
        request = parse_nested(request, dict, "'input'", where)
    if not isinstance(request, dict) or "messages" not in request:
        return record
    return {name: value for name, value in record.items() if name != "input"} | request


def margin_of(record: Fields, where: str) -> float:
    """Returns by how much the chosen side's reward is to lead, as in TRL's RewardTrainer."""
    value = record.get("margin", "")
    if value == "":
        return 0.0
    try:
        margin = float(value)
    except (TypeError, ValueError, OverflowError):
        margin = math.nan
    if isinstance(value, bool) or not 0 <= margin <= 1e6:
        raise ValueError(
            f"{where}: 'margin' is {value!r:.40}; it must be a number from 0 to a million, by "
            "which the chosen reply's reward is to lead. Rename the field if it is something else"
        )
    return margin


def read_pair(
    record: Fields,
    sides: tuple[str, str],
    has_template: bool,
    where: str,
) -> TextPair | ChatPair:
    """Returns the record's pair. A field of the prompt that it would leave out is refused."""
    chosen, rejected = (_side(record, name, where) for name in sides)
    others = {name: value for name, value in record.items() if name not in sides}
    history = others.get("history")
    if isinstance(history, str) and (are_messages(history) or history.lstrip().startswith("[[")):
        others["history"] = parse_nested(history, list, "'history'", where)
    given = {name: others[name] for name in PROMPTS if others.get(name, "") not in ("", [], "[]")}
    chat_field = _chat_field(given)
    has_messages = chat_field or not (isinstance(chosen, str) and isinstance(rejected, str))
    has_turns = isinstance(given.get("history"), list) or record.get("tools")
    # As for a prompt and a completion, a `prompt` alone is text that the replies go on from.
    is_request = bool(record.get("system")) or (bool(given) and "prompt" not in given)

    pair: TextPair | ChatPair
    if has_messages or has_turns or (is_request and has_template):
        pair = _chat_pair(given, _as_messages(chosen), _as_messages(rejected), where)
        read = [message["content"] for messages in pair for message in messages]
    else:
        assert isinstance(chosen, str) and isinstance(rejected, str)
        pair = _text_pair(others, given, chosen, rejected, where)
        read = [pair.prompt]
    if record.get("system"):
        read.append(string_field(record, "system", where))
    for fields, topics in (others, _TOPICS), (given, PROMPTS):
        unread = {name: value for name, value in fields.items() if name != chat_field}
        refuse_unread(_with_lists(unread, where), topics, read, where)
    return pair


def lacks_its_prompt(with_nulls: Fields, record: Fields) -> bool:
    """Whether the record has a field for its prompt, as a table's row does, and leaves it empty."""
    named = with_nulls.keys() & {"prompt", "input", *REQUESTS}
    return bool(named) and all(is_blank(record, name) for name in PROMPTS)


def _chat_field(given: Fields) -> str | None:
    """Returns the field that has the prompt as messages, if one has."""
    names = (name for name, value in given.items() if name in CHATS or are_messages(value))
    return next((name for name in names if name != "history"), None)


def _with_lists(fields: Fields, where: str) -> Fields:
    """Parses the messages that a table holds as JSON, in which their text is escaped."""
    return {
        name: parse_nested(value, list, repr(name), where) if are_messages(value) else value
        for name, value in fields.items()
    }


def _side(record: Fields, name: str, where: str) -> Side:
    value = record[name]
    if isinstance(value, dict) or (isinstance(value, str) and _MESSAGE_AS_STRING.match(value)):
        return parse_messages([parse_nested(value, dict, repr(name), where)], name, where)
    if are_messages(value):
        return parse_messages(value, name, where)
    return string_field(record, name, where)


def _request(given: Fields, where: str) -> str:
    """Returns the text of the prompt's fields. As in Alpaca, an input follows its instruction."""
    texts = {name: value for name, value in given.items() if not are_messages(value)}
    if "prompt" in texts:
        return string_field(texts, "prompt", where)
    names = [name for name in REQUESTS if name in texts][:1]
    names += [name for name in ("input", "context") if name in texts]
    if not names and isinstance(texts.get("history"), str):  # SHP's question
        names = ["history"]
    return "\n\n".join(string_field(texts, name, where) for name in names)


# Text


def _text_pair(others: Fields, given: Fields, chosen: str, rejected: str, where: str) -> TextPair:
    system = [string_field(others, "system", where)] if others.get("system") else []
    if given:
        prompt = _request(given, where)
        if system or "prompt" not in given:
            prompt = "\n\n".join([*system, prompt]) + "\n"
        if chosen.startswith(prompt) and rejected.startswith(prompt):
            raise ValueError(
                f"{where}: both sides begin with the prompt, so the model would read it twice; "
                "give the replies alone, or the whole texts without a field for the prompt"
            )
        return TextPair(prompt, chosen, rejected)

    unknown = "system" if system else unread_prose(others, [chosen, rejected])
    if unknown:
        raise ValueError(
            f"{where}: the pair has no 'prompt', and {unknown!r} would not reach the model; "
            "rename that field to 'prompt' or 'question' if it is one, or else remove it"
        )
    shared = common_prefix(chosen, rejected)
    if _REPLY_IN_HH in shared:
        end = shared.rindex(_REPLY_IN_HH) + len(_REPLY_IN_HH)
    else:  # A reply begins with a whole word, and the space before it.
        end = max(map(shared.rfind, " \n\t"))
    if end < 0:  # Part of a word is no prompt, but some scripts have no spaces.
        end = 0 if shared.isascii() and shared.isalpha() else len(shared)
    return TextPair(chosen[:end], chosen[end:], rejected[end:])


# Chats


def _as_messages(side: Side) -> list[Message]:
    return [{"role": "assistant", "content": side}] if isinstance(side, str) else side


def _chat_pair(
    given: Fields,
    chosen: list[Message],
    rejected: list[Message],
    where: str,
) -> ChatPair:
    """A side may be the replies alone, or the whole chat. The prompt is what both chats share."""
    whole = [side for side in (chosen, rejected) if side[0]["role"] != "assistant"]
    context = _context(given, whole, where)
    first, second = (
        side if side in whole and side[: len(context)] == context else context + side
        for side in (chosen, rejected)
    )
    if len(whole) == 1 and not context:  # ms-swift gives the rejected reply alone.
        first, second = (
            side if side in whole else whole[0][:-1] + side for side in (first, second)
        )

    shared = 0
    while shared < min(len(first), len(second)) - 1 and first[shared] == second[shared]:
        shared += 1
    for side in first, second:
        if side[shared]["role"] != "assistant":
            raise ValueError(
                f"{where}: message {shared + 1} of a side is a {side[shared]['role']}'s, where the "
                "assistant's reply is due; both sides must have the same prompt, and then a reply"
            )
    if not shared:
        raise ValueError(
            f"{where}: the replies have no prompt; give 'prompt', or make 'chosen' and 'rejected' "
            "whole chats"
        )
    return ChatPair(first[:shared], first[shared:], second[shared:])


def _context(given: Fields, whole: list[list[Message]], where: str) -> list[Message]:
    """Returns the messages that the prompt's fields have, but for what `whole` chats repeat."""
    name = _chat_field(given)
    if name:
        messages = parse_messages(given[name], name, where)
        if messages in whole:  # UltraFeedback has its chosen chat twice.
            return []
        awaits_reply = bool(messages) and messages[-1]["role"] == "user"
        if awaits_reply and any(side[: len(messages)] != messages for side in whole):
            raise ValueError(
                f"{where}: {name!r} is not how the two chats begin; remove it, or give the sides "
                "as replies alone"
            )
        return messages
    if whole:
        return []
    history = given.get("history")
    messages = []
    if are_messages(history):
        messages = parse_messages(history, "history", where)
    elif isinstance(history, list):
        messages = history_as_messages(history, where)
    request = _request(given, where)
    return [*messages, {"role": "user", "content": request}] if request else messages
