"""A chat with stand-ins for what it says. Rendered, it shows the template's own text, and what the template drops."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .conversations import REASONING, Conversation, Message, function_of, with_function

TEXT, THOUGHT, CALL, ARGUMENTS = range(4)
STAND_IN = re.compile(
    r"80417(\d)(\d+?)59263071(\d{4})"
)  # Digits come through any filter unchanged.
OTHER_TEMPLATE = "give --chat-template one that has them, such as the built-in chatml"
_LEFT_OUT = {
    TEXT: "the text of message {number}, whose role is {role}; use the roles that the template knows, or give "
    "--chat-template another, such as the built-in chatml",
    THOUGHT: "the reasoning (<think>) of message {number}; give --chat-template one that keeps it, such as the "
    "built-in chatml, or take the reasoning out. If only earlier turns lose it, end a chat at each reply, and give the "
    'earlier ones "weight": 0',
    CALL: "a tool call of message {number}; " + OTHER_TEMPLATE,
    ARGUMENTS: "the arguments of a tool call of message {number}; " + OTHER_TEMPLATE,
}


def _stand_in(part: int, place: int, call: int = 0) -> str:
    return f"80417{part}{place}59263071{call % 10**4:04}"


def _reasons(message: Message) -> bool:
    thought, end, _ = message["content"].rpartition("</think>")
    return bool(message.get(REASONING[0]) or (end and thought.replace("<think>", "").strip()))


def hollowed(message: Message, place: int) -> Message:
    """The message in the same form, with stand-ins for what it says."""
    text = _stand_in(TEXT, place) if message["content"].strip() else message["content"]
    thought = _stand_in(THOUGHT, place)
    if message.get(REASONING[0]):
        message = message | dict.fromkeys(REASONING[:2], thought)
    elif message["role"] == "assistant" and _reasons(message):
        text = f"<think>{thought}</think>{text}"
    if calls := message.get("tool_calls"):
        message = message | {
            "tool_calls": [_hollow_call(call, place, number) for number, call in enumerate(calls)]
        }
    return message | {"content": text}


def _hollow_call(call: dict[str, Any], place: int, number: int) -> dict[str, Any]:
    arguments = function_of(call)["arguments"]
    if arguments:
        hollow = {"a": _stand_in(ARGUMENTS, place, number)}
        arguments = json.dumps(hollow) if isinstance(arguments, str) else hollow
    return with_function(call, name=_stand_in(CALL, place, number), arguments=arguments)


def _parts(chat: Conversation) -> Iterator[tuple[int, int, int, str]]:
    """What must come out of the template: each part's kind, its message, its call, and some of its own text."""
    learnt = set(chat.learnt)
    for place, message in enumerate(chat.messages):
        thought, _, said = message["content"].rpartition("</think>")
        if message["content"].strip():
            yield TEXT, place, 0, said
        if place in learnt and _reasons(message):
            yield THOUGHT, place, 0, message.get(REASONING[0]) or thought.replace("<think>", "")
        for number, call in enumerate(message.get("tool_calls", ())):
            yield CALL, place, number, function_of(call)["name"]
            if function_of(call)["arguments"]:
                yield ARGUMENTS, place, number, ""


def refuse_what_is_left_out(chat: Conversation, hollow: str, text: str, where: str) -> None:
    """`hollow` is the rendering with stand-ins. If the template would not take those, it is empty, and `text` tells."""
    shown = {found[0] for found in STAND_IN.finditer(hollow)}
    for part, place, call, own in _parts(chat):
        if not (_stand_in(part, place, call) in shown if hollow else own.strip() in text):
            what = _LEFT_OUT[part].format(number=place + 1, role=chat.messages[place]["role"])
            raise ValueError(f"{where}: the chat template leaves out {what}")
