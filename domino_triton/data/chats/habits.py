"""What is peculiar to a chat template, learnt once from its outlines of a few short chats."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from .conversations import REASONING_FIELDS, Message
from .marks import CALL as CALL_PART
from .marks import REASONING, TEXT, Marked, placeholder

USER: Message = {"role": "user", "content": "a"}
REPLY: Message = {"role": "assistant", "content": "b"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"k": "v"}}}
    ],
}
RESULT: Message = {"role": "tool", "content": "c", "tool_call_id": "123456789"}


class NextRoles(NamedTuple):
    """What opens the turn after a reply: a special token, with any white space before it."""

    after_text: str
    after_call: str


class Habits:
    """Each property renders its chats when it is first read.

    `outline` renders messages with placeholders, and gives no text if the template refuses them.
    `special_token` matches one after any white space, and `final_token` finds the added token in
    which a text ends. `prompt` returns the generation prompt, with thinking on or off.
    """

    def __init__(
        self,
        outline: Callable[[list[Message]], Marked],
        special_token: re.Pattern[str],
        final_token: Callable[[str], str | None],
        prompt: Callable[[bool], str],
        bos_token: str | None,
    ) -> None:
        self._outline = outline
        self._special_token = special_token
        self._final_token = final_token
        self._prompt = prompt
        self._bos_token = bos_token

    def _after_reply(self, *later: Message) -> str | None:
        """Returns all that follows a reply's text, in a chat that goes on with `later`."""
        _, found, rest = self._outline([USER, REPLY, *later]).text.partition(placeholder(TEXT, 1))
        return rest if found else None

    @cached_property
    def _earlier_end(self) -> re.Match[str] | None:
        """The special token that follows a reply's text, if the chat goes on."""
        return self._special_token.match(self._after_reply(USER) or "")

    @cached_property
    def _with_reasoning(self) -> str:
        return self._outline([USER, REPLY | dict.fromkeys(REASONING_FIELDS, "c")]).text

    @cached_property
    def stops_only_at_the_end(self) -> bool:
        """Whether earlier replies end in the token that also ends reasoning, as in gpt-oss."""
        after_reasoning = self._with_reasoning.partition(placeholder(REASONING, 1))[2]
        inside = self._special_token.match(after_reasoning)
        earlier = self._earlier_end
        return earlier is not None and inside is not None and earlier[1] == inside[1]

    @cached_property
    def end_that_is_no_stop(self) -> str | None:
        """The token in which such a template ends an answer only once the chat has gone on."""
        earlier = self._earlier_end
        if earlier is None or not self.stops_only_at_the_end:
            return None
        last = self._special_token.match(self._after_reply() or "")
        return earlier[1] if last and last[1] != earlier[1] else None

    @cached_property
    def next_roles(self) -> NextRoles | None:
        """A template such as GLM's has no end of turn, so its model stops by opening the next."""
        earlier = self._earlier_end
        if earlier is None or earlier[1] == self._bos_token or (self._after_reply() or "").strip():
            return None
        through_call = self._outline([USER, CALL]).text.rstrip()
        through_result = self._outline([USER, CALL, RESULT]).text
        after_call = None
        if through_call and through_result.startswith(through_call):
            after_call = self._special_token.match(through_result, len(through_call))
        return NextRoles(earlier[0], (after_call or earlier)[0])

    @cached_property
    def around_results(self) -> tuple[str, str] | None:
        """The tokens around a tool's result, if that is printed in the turn of its call.

        Gemma 4's does so, and its model stops at the first of the two.
        """
        outline = self._outline([USER, CALL, RESULT])
        turn = outline.text[slice(*outline.turns.get(1, (0, 0)))]
        if placeholder(TEXT, 2) not in turn:
            return None
        opening = self._final_token(self._outline([USER, CALL]).text.rstrip())
        closing = self._final_token(turn.rstrip())
        return (opening, closing) if opening and closing and opening != closing else None

    @cached_property
    def empty_channel(self) -> str:
        """The closed channel for reasoning that Gemma 4's prompt gains when thinking is off."""
        thinking = self._prompt(True)
        not_thinking = self._prompt(False)
        if not thinking or not not_thinking.startswith(thinking):
            return ""
        gained = not_thinking.removeprefix(thinking)
        is_channel = self._special_token.match(gained) and self._final_token(gained)
        return gained if is_channel and "</think>" not in gained else ""

    @cached_property
    def prints_only_call_ids(self) -> bool:
        """Whether a call's id stands in place of its function's name, as in Kimi's."""
        text = self._outline([USER, CALL]).text
        return RESULT["tool_call_id"] in text and placeholder(CALL_PART, 1) not in text

    @cached_property
    def has_reasoning_channel(self) -> bool:
        """Whether reasoning has a place of its own, and `<think>` in a reply is only text."""
        in_field = self._with_reasoning
        if placeholder(REASONING, 1) not in in_field:  # Some print it only beside a call.
            in_field = self._outline([USER, CALL | dict.fromkeys(REASONING_FIELDS, "c")]).text
        if "</think>" in in_field:
            return False
        if placeholder(REASONING, 1) not in in_field and not self.empty_channel:
            return False
        return "</think>" in self._outline([USER, REPLY | {"content": "<think>c</think>b"}]).text

    @cached_property
    def call_text_is_reasoning(self) -> bool:
        """Whether the text beside a tool call is kept only until a reply follows, as in gpt-oss."""
        chat = [USER, CALL | {"content": "c"}]
        text = placeholder(TEXT, 1)
        answered = self._outline([*chat, RESULT, REPLY]).text
        return bool(answered) and text not in answered and text in self._outline(chat).text
