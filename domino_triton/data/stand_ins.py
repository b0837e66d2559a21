"""A chat with stand-ins for what it says. Rendered, it shows the template's own text, and what the template drops."""

import re

from .conversations import KNOWN_ROLES, REASONING, Conversation, Message, with_function

TEXT, THOUGHT, CALL = range(3)
STAND_IN = re.compile(r"80417(\d)(\d+?)59263071")  # Digits come through any filter unchanged.

_FOR_TOOLS = "give --chat-template one that has them, such as the built-in chatml"
NO_TOOLS = "the chat template leaves out the tools of {count} chat(s), first at {where}; " + _FOR_TOOLS
NO_CALLS = "the chat template leaves out the tool calls of {count} chat(s), first at {where}, so those replies are "
NO_CALLS += "not learnt; " + _FOR_TOOLS
NO_REASONING = (
    "the chat template cuts the reasoning (<think>) out of replies in {count} chat(s), first at {where}, so it is not "
    "learnt; give --chat-template a copy that keeps it, or if only earlier turns lose it, end a chat at each reply"
)
NO_TEXT = (
    "the chat template leaves out a message's text in {count} chat(s), first at {where}, so it is neither seen nor "
    "learnt; use the roles that the template knows, or give another --chat-template"
)
ODD_ROLE = (
    "{count} chat(s), first at {where}, have a role that is not system, user, assistant or tool; such a message is "
    "context, so rename the role to assistant if it should be learnt"
)


def _stand_in(part: int, place: int) -> str:
    return f"80417{part}{place}59263071"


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
        message = message | {"tool_calls": [with_function(call, name=_stand_in(CALL, place)) for call in calls]}
    return message | {"content": text}


def left_out(chat: Conversation, hollow: str) -> tuple[set[str], set[int]]:
    """Notes on what the template drops, and the replies of which too little is left to learn."""
    shown = {(int(part), int(place)) for part, place in STAND_IN.findall(hollow)}
    notes, unseen, learnt = set(), set(), set(chat.learnt)
    for place, message in enumerate(chat.messages):
        calls = "tool_calls" in message
        if message["role"] not in KNOWN_ROLES:
            notes.add(ODD_ROLE)
        if calls and (CALL, place) not in shown:
            notes.add(NO_CALLS)
            unseen.add(place)
        if place in learnt and _reasons(message) and (THOUGHT, place) not in shown:
            notes.add(NO_REASONING)
        if message["content"].strip() and (TEXT, place) not in shown:
            notes.add(NO_TEXT)
            unseen |= set() if calls else {place}
    return notes, unseen
