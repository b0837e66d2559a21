"""A chat in any of its spellings, as the messages that transformers' templates take."""

import json
from typing import Any, NamedTuple

from ..fields import nested, present, string
from ..loss_flags import message_is_learnt, refuse_flags_on_parts

Message = dict[str, Any]
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
ROLES |= {
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "environment"}
REASONING = (
    "reasoning_content",
    "thinking",
    "reasoning",
)  # Templates read the first or the second.


class Conversation(NamedTuple):
    messages: list[Message]
    learnt: list[int]  # the places of the replies that carry a loss
    options: dict[str, Any]  # the template's other variables, such as `tools`


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call has its name and arguments under "function", or at the top."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return (
        call | changes
        if function_of(call) is call
        else call | {"function": call["function"] | changes}
    )


def _call(call: Any, where: str) -> dict[str, Any]:
    """Arguments that are no JSON object, such as a program for an interpreter, stay a string."""
    call = nested(call, dict, "a tool call", where)
    string(function := function_of(call), "name", where)
    arguments = function.get("arguments") or function.get("parameters") or {}
    if isinstance(arguments, str) and arguments.lstrip().startswith(("{", '"{')):
        arguments = nested(arguments, dict, "a tool call's 'arguments'", where)
    return with_function(call, arguments=arguments)


def _message(given: Any, where: str) -> Message:
    message = present(nested(given, dict, "a message", where))
    for theirs, ours in ("from", "role"), ("value", "content"):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)
    role = string(message, "role", where).strip().lower()
    refuse_flags_on_parts(message.get("content"), where)
    if bare := message.pop("content" if role == "function_call" else "function_call", None):
        functions = nested(bare, (dict, list), "a function call", where)
        functions = functions if isinstance(functions, list) else [functions]
        message["tool_calls"] = [
            {"type": "function", "function": function} for function in functions
        ]
    if calls := nested(message.pop("tool_calls", None) or [], list, "'tool_calls'", where):
        message["tool_calls"] = [_call(call, where) for call in calls]
    if field := next((field for field in REASONING if message.get(field)), None):
        message |= dict.fromkeys(REASONING[:2], string(message, field, where))
    if refusal := message.pop("refusal", None):  # OpenAI's API puts it beside an empty content.
        message["content"] = message.get("content") or refusal
    if calls or field:
        message.setdefault("content", "")
    role = ROLES.get(role, role)
    if (
        role == "tool"
        and not isinstance(content := message.get("content", ""), str)
        and not _is_parts(content)
    ):
        message["content"] = json.dumps(content, ensure_ascii=False)
    return message | {"role": role, "content": string(message, "content", where)}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and "text" in part for part in content
    )


def messages_of(value: Any, field: str, where: str) -> list[Message]:
    return [_message(message, where) for message in nested(value, list, repr(field), where)]


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or message.get(REASONING[0]))


def _with_system(messages: list[Message], record: dict[str, Any], where: str) -> list[Message]:
    if not record.get("system"):
        return messages
    system = string(record, "system", where)
    if all(message["role"] != "system" for message in messages):
        return [{"role": "system", "content": system}, *messages]
    if not any(system.strip() in message["content"] for message in messages):
        raise ValueError(
            f"{where}: 'system' differs from the system message among the messages; keep one of them"
        )
    return messages


def conversation_of(
    given: list[Message], record: dict[str, Any], where: str, context: int = 0
) -> Conversation:
    """No reply among the first `context` messages is learnt. `record` may add a system prompt, tools and documents.

    An empty reply is context too, since it would only teach the model to stop at once.
    """
    messages = _with_system(given, record, where)
    context += len(messages) - len(given)
    flagged = [message_is_learnt(message, where) for message in messages]
    if all(message["role"] != "assistant" for message in messages[context:]):
        raise ValueError(
            f"{where}: no message has the role 'assistant', so there is nothing to learn"
        )
    learnt = [
        n for n in range(context, len(messages)) if flagged[n] and _says_something(messages[n])
    ]
    for message in messages:
        message.pop("weight", None)
    options = nested(
        record.get("chat_template_kwargs") or {}, dict, "'chat_template_kwargs'", where
    )
    tools = nested(record.get("tools") or [], (list, dict), "'tools'", where)
    if functions := nested(record.get("functions") or [], list, "'functions'", where):
        tools = tools or [{"type": "function", "function": function} for function in functions]
    if tools:
        tools = tools if isinstance(tools, list) else [tools]
        options = options | {"tools": [nested(tool, dict, "a tool", where) for tool in tools]}
    if documents := nested(record.get("documents") or [], list, "'documents'", where):
        options = options | {"documents": documents}
    if isinstance(record.get("enable_thinking"), bool):
        options = {"enable_thinking": record["enable_thinking"]} | options
    return Conversation(messages, learnt, options)
