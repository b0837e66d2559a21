"""Turns a chat in any of its spellings into the messages that transformers' templates take."""

import json
import re
from typing import Any, NamedTuple

from ..fields import (
    Fields,
    message_is_trained,
    parse_nested,
    refuse_flags_on_parts,
    refuse_media,
    refuse_media_parts,
    string_field,
    without_nulls,
)

Message = dict[str, Any]
ToolCall = dict[str, Any]

CHATS = ("messages", "conversations", "conversation")  # the fields that hold one
ROLE_SYNONYMS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "environment"}
# Templates read a reply's reasoning from one of these, so a message gets both.
REASONING_FIELDS = ("reasoning_content", "thinking")
_MESSAGES_AS_STRING = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]  # the indices of the replies that carry a loss
    options: dict[str, Any]  # the template's other variables, such as `tools`


def function_of(call: ToolCall) -> dict[str, Any]:
    """Returns what has a tool call's name and arguments: its "function", or the call itself."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: ToolCall, **changes: Any) -> ToolCall:
    """Returns the tool call with another name or other arguments, wherever it keeps those."""
    if function_of(call) is call:
        return call | changes
    return call | {"function": call["function"] | changes}


def reasoning_of(message: Message) -> Any:
    """Returns the reasoning that a message has in a field of its own, if it has any."""
    return message.get(REASONING_FIELDS[0])


def with_reasoning_in_fields(message: Message) -> Message:
    """Moves the `<think>` block with which a reply opens into the fields for reasoning."""
    opening, closed, answer = message["content"].lstrip().partition("</think>")
    is_inline = closed and opening.startswith("<think>") and not reasoning_of(message)
    if message["role"] != "assistant" or not is_inline:
        return message
    reasoning = opening.removeprefix("<think>").strip()
    fields = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
    return message | fields | {"content": answer.lstrip()}


def with_call_text_as_reasoning(message: Message) -> Message:
    """Joins the text beside a tool call to the message's reasoning, if it has both."""
    if "tool_calls" not in message or not reasoning_of(message) or not message["content"]:
        return message
    reasoning = f"{reasoning_of(message)}\n\n{message['content']}".strip()
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) | {"content": ""}


def are_messages(value: Any) -> bool:
    """Whether a field is a list of messages, or a string that spells one out."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_STRING.match(value)) and value.rstrip().endswith("]")
    if not isinstance(value, list):
        return False
    return any(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)


def history_as_messages(history: list[Any], where: str) -> list[Message]:
    """Reads Alpaca's earlier turns."""
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise ValueError(f"{where}: 'history' must be a list of [instruction, output] pairs")
    messages = []
    for question, reply in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": reply})
    return parse_messages(messages, "history", where)


def parse_messages(value: Any, field: str, where: str) -> list[Message]:
    return [_parse_message(each, where) for each in parse_nested(value, list, repr(field), where)]


def _parse_message(given: Any, where: str) -> Message:
    message = without_nulls(parse_nested(given, dict, "a message", where))
    for theirs, ours in ("from", "role"), ("value", "content"):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    role = string_field(message, "role", where).strip().lower()
    refuse_media(message, "a message", where)
    refuse_media_parts(message.get("content"), "content", where)
    refuse_flags_on_parts(message.get("content"), where)

    calls = _pop_tool_calls(message, role, where)
    if calls:
        message["tool_calls"] = calls
    reasoning = [name for name in (*REASONING_FIELDS, "reasoning") if message.get(name)]
    if reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, string_field(message, reasoning[0], where))
    refusal = message.pop("refusal", None)  # OpenAI's API puts it beside an empty content.
    if refusal and not message.get("content"):
        message["content"] = refusal
    if calls or reasoning:
        message.setdefault("content", "")

    role = ROLE_SYNONYMS.get(role, role)
    content = message.get("content", "")
    if role == "tool" and not isinstance(content, str) and not _is_list_of_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False)
    return message | {"role": role, "content": string_field(message, "content", where)}


def _pop_tool_calls(message: Message, role: str, where: str) -> list[ToolCall]:
    """Takes a message's tool calls out of it. Older formats have bare functions in their place."""
    calls = message.pop("tool_calls", None) or []
    bare = message.pop("content" if role == "function_call" else "function_call", None)
    if bare:
        functions = parse_nested(bare, (dict, list), "a function call", where)
        calls = _as_tools(_as_list(functions))
    calls = parse_nested(calls, list, "'tool_calls'", where)
    return [_parse_tool_call(call, where) for call in calls]


def _parse_tool_call(given: Any, where: str) -> ToolCall:
    call = parse_nested(given, dict, "a tool call", where)
    function = function_of(call)
    string_field(function, "name", where)
    arguments = function.get("arguments") or function.get("parameters") or {}
    # Arguments that are no JSON object, such as a program for an interpreter, stay a string.
    if isinstance(arguments, str) and arguments.lstrip().startswith(("{", '"{')):
        arguments = parse_nested(arguments, dict, "a tool call's 'arguments'", where)
    return with_function(call, arguments=arguments)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_tools(functions: list[Any]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function} for function in functions]


def _is_list_of_parts(content: Any) -> bool:
    if not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and "text" in part for part in content)


def make_conversation(
    given: list[Message],
    record: Fields,
    where: str,
    context: int = 0,
) -> Conversation:
    """Joins messages with their record, which may add a system prompt, tools and documents.

    No reply among the first `context` messages is trained on. Nor is an empty reply, which would
    only teach the model to stop at once.
    """
    messages = _with_system_prompt(given, record, where)
    context += len(messages) - len(given)
    allowed = [message_is_trained(message, where) for message in messages]
    if all(message["role"] != "assistant" for message in messages[context:]):
        raise ValueError(
            f"{where}: no message has the role 'assistant', so there is nothing to train on"
        )
    trained = [
        index
        for index in range(context, len(messages))
        if allowed[index] and _says_something(messages[index])
    ]
    for message in messages:
        message.pop("weight", None)
    return Conversation(messages, trained, _template_options(record, where))


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or reasoning_of(message))


def _with_system_prompt(messages: list[Message], record: Fields, where: str) -> list[Message]:
    if not record.get("system"):
        return messages
    system = string_field(record, "system", where)
    if all(message["role"] != "system" for message in messages):
        return [{"role": "system", "content": system}, *messages]
    if not any(system.strip() in message["content"] for message in messages):
        raise ValueError(
            f"{where}: 'system' differs from the system message among the messages; "
            "keep one of them"
        )
    return messages


def _template_options(record: Fields, where: str) -> dict[str, Any]:
    given = record.get("chat_template_kwargs") or {}
    options = dict(parse_nested(given, dict, "'chat_template_kwargs'", where))
    tools = parse_nested(record.get("tools") or [], (list, dict), "'tools'", where)
    functions = parse_nested(record.get("functions") or [], list, "'functions'", where)
    if not tools:
        tools = _as_tools(functions)
    if tools:
        options["tools"] = [parse_nested(tool, dict, "a tool", where) for tool in _as_list(tools)]
    documents = parse_nested(record.get("documents") or [], list, "'documents'", where)
    if documents:
        options["documents"] = documents
    if isinstance(record.get("enable_thinking"), bool):
        options.setdefault("enable_thinking", record["enable_thinking"])
    return options
