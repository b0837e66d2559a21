"""Two ways to see inside a chat template's output, with no searching for the chat's own text.

Marks. The template's source gets a statement that prints a mark at each pass of its outermost
loops, and at its own `{% generation %}` tags. The marks are read off the rendered text and taken
out. That says which stretch of the output each message made, in one rendering.

Placeholders. The chat is rendered with a placeholder for each thing that it says. That outline
shows the template's own text, and what the template drops.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .conversations import (
    REASONING_FIELDS,
    Conversation,
    Message,
    ToolCall,
    function_of,
    reasoning_of,
    with_function,
)

Span = tuple[int, int]  # of characters: the first, and the one after the last
JinjaToken = tuple[str, str]  # its kind and its text

INDEX_KEY = "domino_triton_index"  # a message's index in its chat, as one more of its keys
_EDGE = "\ufdd0"  # Unicode sets this one aside for a program's own use.
_MARK = re.compile(rf"{_EDGE}(\d+|pass|end|open|close){_EDGE}")


class Marked(NamedTuple):
    """A rendering with its marks taken out, and what they said."""

    text: str
    # By index, for each message that made one stretch of the text: that stretch.
    turns: dict[int, Span]
    # What the generation tags enclose, each with the index of the message last begun.
    generated: list[tuple[int | None, Span]]
    # What each pass of the outermost loops made, if they were marked without indices.
    passes: Sequence[Span] = ()


def with_marks(source: str, by_index: bool = True) -> str:
    """Returns the template with statements that print marks.

    They mark each message that a loop takes, or without `by_index` every pass of the loop. A
    statement goes in between a tag's own delimiters, so their white space control acts as it did.
    """
    from jinja2 import Environment

    parts: list[str] = []
    tag: list[JinjaToken] = []  # the block tag that is being read
    depth = 0  # of loops and macros
    loop_variable = ""
    for _, kind, value in Environment(keep_trailing_newline=True).lex(source):
        if kind.endswith("_begin") and value[2:3] == "-":
            # The lexer has stripped white space here, which may have parted two braces.
            parts.append(" ")
        if kind != "block_begin" and not tag:
            parts.append(value)
            continue
        tag.append((kind, value))
        if kind != "block_end":
            continue

        names = [text for token_kind, text in tag if token_kind == "name"]
        keyword = names[0] if names else ""
        statements = ["".join(text for _, text in tag[1:-1])]
        if keyword == "for" and depth == 0 and "in" in names:
            if by_index:
                loop_variable = names[names.index("in") - 1]
                statements.append(_print_mark(f"{loop_variable}.{INDEX_KEY}", loop_variable))
            else:
                statements.append(_print_mark("'pass'"))
        elif keyword in ("endfor", "continue", "break") and depth == 1:
            statements.insert(0, _print_mark("'end'", loop_variable))
        elif keyword == "generation":
            statements.append(_print_mark("'open'"))
        elif keyword == "endgeneration":
            statements.insert(0, _print_mark("'close'"))
        if keyword in ("for", "macro"):
            depth += 1
        elif keyword in ("endfor", "endmacro"):
            depth -= 1
        parts.append(tag[0][1] + "%}{%".join(statements) + tag[-1][1])
        tag = []
    return "".join(parts)


def _print_mark(mark: str, loop_variable: str = "") -> str:
    """Returns a Jinja statement that prints a mark; given a variable, only if that is a message."""
    condition = ""
    if loop_variable:
        condition = f" if {loop_variable} is mapping and '{INDEX_KEY}' in {loop_variable} else ''"
    return f" print ('{_EDGE}' ~ {mark} ~ '{_EDGE}'{condition}) "


def with_indices(messages: list[Message]) -> list[Message]:
    return [message | {INDEX_KEY: index} for index, message in enumerate(messages)]


def read_marks(rendered: str) -> Marked:
    parts = _MARK.split(rendered)
    texts = parts[::2]
    marks = parts[1::2]
    text = "".join(texts)

    stretches: dict[int, list[Span]] = defaultdict(list)  # by message
    generated: list[tuple[int | None, Span]] = []
    passes: list[Span] = []
    position = 0
    generation_start = 0
    pass_start = 0
    in_pass = False
    message = None  # the index of the one last begun
    for before, mark in zip(texts, marks, strict=False):
        position += len(before)
        if mark == "open":
            generation_start = position
        elif mark == "close":
            generated.append((message, (generation_start, position)))
        else:
            if in_pass and message is None:
                passes.append((pass_start, position))
            elif in_pass and message is not None and text[pass_start:position].strip():
                stretches[message].append((pass_start, position))
            pass_start = position
            in_pass = mark != "end"
            if mark.isdigit():
                message = int(mark)
    turns = {index: spans[0] for index, spans in stretches.items() if len(spans) == 1}
    return Marked(text, turns, generated, passes)


# Placeholders

TEXT, REASONING, CALL, ARGUMENTS = range(4)  # the parts of a message
# A placeholder is all digits, which come through any filter unchanged.
PLACEHOLDER = re.compile(r"80417(?P<part>\d)(?P<message>\d+?)59263071(?P<call>\d{4})")

USE_ANOTHER_TEMPLATE = "give --chat-template one that has them, such as the built-in chatml"
_DROPPED = {
    TEXT: (
        "the text of message {number}, whose role is {role}; use the roles that the template "
        "knows, or give --chat-template another, such as the built-in chatml"
    ),
    REASONING: (
        "the reasoning (<think>) of message {number}; give --chat-template one that keeps it, "
        "such as the built-in chatml, or take the reasoning out. If only earlier turns lose it, "
        'end a chat at each reply, and give the earlier ones "weight": 0'
    ),
    CALL: "a tool call of message {number}; " + USE_ANOTHER_TEMPLATE,
    ARGUMENTS: "the arguments of a tool call of message {number}; " + USE_ANOTHER_TEMPLATE,
}
_DROPPED_NAME = (
    "a tool call's name in message {number}, and prints its id; "
    'give ids such as "functions.NAME:0"'
)
_DROPPED_LATER_CALL = (
    "a tool call of message {number}, since it takes only one from a message; put each "
    "call in its own message, followed by its result, or give --chat-template another"
)


def placeholder(part: int, index: int, call: int = 0) -> str:
    return f"80417{part}{index}59263071{call % 10**4:04}"


def with_placeholders(messages: list[Message]) -> list[Message]:
    """Returns messages of the same form, with placeholders for what they say."""
    return [_message_outline(message, index) for index, message in enumerate(messages)]


def _message_outline(message: Message, index: int) -> Message:
    outline = dict(message)
    if message["content"].strip():
        outline["content"] = placeholder(TEXT, index)
    reasoning = placeholder(REASONING, index)
    if reasoning_of(message):
        outline |= dict.fromkeys(REASONING_FIELDS, reasoning)
    elif message["role"] == "assistant" and _has_reasoning(message):
        outline["content"] = f"<think>{reasoning}</think>{outline['content']}"
    if message.get("tool_calls"):
        calls = enumerate(message["tool_calls"])
        outline["tool_calls"] = [_call_outline(call, index, number) for number, call in calls]
    return outline


def _call_outline(call: ToolCall, index: int, number: int) -> ToolCall:
    name = placeholder(CALL, index, number)
    # Kimi's template prints an id that has the function's name in it, and not the name itself.
    if re.fullmatch(rf"(\w+\.)?{re.escape(function_of(call)['name'])}:\d+", str(call.get("id"))):
        call = call | {"id": name}
    arguments = function_of(call)["arguments"]
    if arguments:
        outline = {"a": placeholder(ARGUMENTS, index, number)}
        arguments = json.dumps(outline) if isinstance(arguments, str) else outline
    return with_function(call, name=name, arguments=arguments)


def _has_reasoning(message: Message) -> bool:
    """Whether a message has reasoning, in a field of its own or before a `</think>`."""
    inline = message["content"].rpartition("</think>")[0].replace("<think>", "")
    return bool(reasoning_of(message) or inline.strip())


def refuse_dropped_parts(
    chat: Conversation,
    outline: str,
    text: str,
    where: str,
    *,
    call_text_is_reasoning: bool,
    prints_only_call_ids: bool,
) -> None:
    """Refuses a chat of which the template leaves something out.

    `outline` is the rendering with placeholders. If the template would not take those, it is
    empty, and the real `text` tells. With `call_text_is_reasoning`, the text beside a tool call is
    needed only where reasoning is: in a reply that is trained on.
    """
    trained = set(chat.trained)
    shown = {found[0] for found in PLACEHOLDER.finditer(outline)}
    for part, index, call, own_text in _required_parts(chat):
        if outline:
            is_there = placeholder(part, index, call) in shown
        else:
            is_there = own_text.strip() in text
        if part == TEXT and call_text_is_reasoning and "tool_calls" in chat.messages[index]:
            part = REASONING
            is_there |= index not in trained
        if is_there:
            continue
        what = _DROPPED[part]
        if part == CALL and prints_only_call_ids:
            what = _DROPPED_NAME
        elif part == CALL and call > 0:
            what = _DROPPED_LATER_CALL
        what = what.format(number=index + 1, role=chat.messages[index]["role"])
        raise ValueError(f"{where}: the chat template leaves out {what}")


def _required_parts(chat: Conversation) -> Iterator[tuple[int, int, int, str]]:
    """Yields what must come out of the template: each part, its message, its call and its text."""
    trained = set(chat.trained)
    for index, message in enumerate(chat.messages):
        inline, _, answer = message["content"].rpartition("</think>")
        if message["content"].strip():
            yield TEXT, index, 0, answer
        if index in trained and _has_reasoning(message):
            yield REASONING, index, 0, reasoning_of(message) or inline.replace("<think>", "")
        for number, call in enumerate(message.get("tool_calls", ())):
            yield CALL, index, number, function_of(call)["name"]
            if function_of(call)["arguments"]:
                yield ARGUMENTS, index, number, ""
