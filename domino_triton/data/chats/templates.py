"""Renders a conversation with its chat template, and finds each reply's span in the text.

A reply runs from the end of its generation prompt through its end of turn. These ways to find it
are tried in order, and marks.py has the tools for them:

1. The template's own generation tags.
2. Marks give the reply's turn, and the outline shows which part of the turn is its header.
3. The same, with a mark at every pass of a loop that does not take the messages themselves.
4. The chat is rendered up to and through the reply, and both texts must begin the whole.

habits.py finds out where a template departs from that, as by having no end of turn.
"""

import json
import re
from bisect import bisect_right
from collections import Counter
from functools import cache, cached_property, lru_cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

from ..fields import check_encodable
from ..limits import OutOfTime, memory_limit, time_limit
from ..readers.files import check_record_size
from .conversations import (
    KNOWN_ROLES,
    Conversation,
    Message,
    function_of,
    reasoning_of,
    with_call_text_as_reasoning,
    with_function,
    with_reasoning_in_fields,
)
from .early_exits import with_early_exits
from .habits import CALL, RESULT, USER, Habits, NextRoles
from .marks import (
    PLACEHOLDER,
    TEXT,
    USE_ANOTHER_TEMPLATE,
    Marked,
    Span,
    read_marks,
    refuse_dropped_parts,
    with_indices,
    with_marks,
    with_placeholders,
)

# What all the renderings of one chat may take.
SECONDS = 2.0
SECONDS_A_MESSAGE = 0.005
BYTES = 2**30

_USE_GENERATION_TAGS = (
    "give --chat-template a copy with {% generation %} and {% endgeneration %} around each reply"
)

_RESULTS_FIELD = "tool_responses"

Options = dict[str, Any]  # a template's variables, besides the messages
Reply = tuple[int, Span]  # a message's index, and a span of it that is trained on


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # what is trained on
    stops: set[str]  # the tokens with which the model hands the turn back


class ChatTemplate:
    """One Jinja template of a tokenizer. It keeps only what it has worked out about that."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = with_early_exits(source)
        added = tokenizer.added_tokens_decoder.values()
        longest_first = sorted(added, key=lambda token: -len(token.content))
        self._added_tokens = [token.content for token in longest_first if token.content.strip()]
        special = "|".join(re.escape(token.content) for token in longest_first if token.special)
        self._special_token = re.compile(rf"\s*({special or '(?!)'})")
        self._final_token = lru_cache(2**10)(self._find_final_token)
        self._habits = Habits(
            lambda messages: self._outline(self._as_taken(messages), {}),
            self._special_token,
            self._find_final_token,
            lambda thinking: self._generation_prompt([USER], {"enable_thinking": thinking}),
            tokenizer.bos_token,
        )
        # The first rendering imports modules, which must not count as a chat's time.
        self._apply([{"role": "user", "content": ""}], {}, source="a")

    def render(self, chat: Conversation, where: str) -> Rendered:
        seconds = SECONDS + SECONDS_A_MESSAGE * min(len(chat.messages), 10**5)
        try:
            with time_limit(seconds), memory_limit(BYTES):
                return self._render(chat, where)
        except (OutOfTime, MemoryError):
            raise ValueError(
                f"{where}: the chat template takes over {seconds:.0f} s or {BYTES >> 30} GiB on "
                f"this chat; check its loops, or {_USE_GENERATION_TAGS}"
            ) from None

    def own_text(self, chat: Conversation, where: str) -> str:
        """Returns a chat that `render` has taken, without the stops that `render` may add."""
        return self._real_text(self._as_taken(self._adapted(chat).messages), chat.options, where)

    def _render(self, chat: Conversation, where: str) -> Rendered:
        habits = self._habits
        self._refuse_unknown_roles(chat.messages, where)
        self._refuse_results_in_replies(chat, where)
        chat = self._adapted(chat)
        messages = self._as_taken(chat.messages)
        text = self._real_text(messages, chat.options, where)
        outline = self._outline(messages, chat.options)
        self._refuse_unused_options(messages, chat.options, where)
        refuse_dropped_parts(
            chat,
            outline.text,
            text,
            where,
            call_text_is_reasoning=_has_calls(messages) and habits.call_text_is_reasoning,
            prints_only_call_ids=_has_calls(messages) and habits.prints_only_call_ids,
        )

        replies = self._find_replies(chat._replace(messages=messages), text, outline, where)
        if habits.next_roles:
            text, replies = self._end_with_next_roles(habits.next_roles, messages, text, replies)
        ends = {index: self._end_of_turn(text, span) for index, span in replies}
        doubled = {
            index: ends[index]
            for index, span in replies
            if _ends_twice(messages[index], text[slice(*span)], ends[index])
        }
        if doubled:
            return self._render(_without_written_ends(chat, doubled), where)

        last = max(ends, default=None)
        if last is not None and not ends[last]:
            text, replies = self._end_with_a_stop(text, replies, where)
            ends[last] = self._end_of_turn(text, replies[-1][1])
        # An earlier turn may end in another token, which some templates also use inside a reply.
        stops = {
            end
            for index, end in ends.items()
            if end and (index == last or "tool_calls" in messages[index])
        }
        if habits.next_roles:  # The token that opens another reply is no stop.
            stops &= {role.strip() for role in habits.next_roles} | {self.tokenizer.eos_token}
        elif _has_calls([messages[index] for index in ends]) and habits.around_results:
            stops.add(habits.around_results[0])
        spans = _without_final_token(habits.end_that_is_no_stop, text, replies)
        return Rendered(*self._with_empty_channel(chat, text, spans), stops)

    def _adapted(self, chat: Conversation) -> Conversation:
        """Returns a chat that teaches the same, in the form that suits the template."""
        messages = chat.messages
        has_tail = bool(chat.trained) and chat.trained[-1] + 1 < len(messages)
        if has_tail and self._habits.stops_only_at_the_end:
            messages = messages[: chat.trained[-1] + 1]  # No trained token sees the others.
        is_inline = any("</think>" in message["content"] for message in messages)
        if is_inline and self._habits.has_reasoning_channel:
            messages = list(map(with_reasoning_in_fields, messages))
        if _has_calls(messages) and self._habits.call_text_is_reasoning:
            messages = list(map(with_call_text_as_reasoning, messages))
        return chat._replace(messages=messages)

    def _with_empty_channel(
        self,
        chat: Conversation,
        text: str,
        spans: list[Span],
    ) -> tuple[str, list[Span]]:
        """Opens the last trained turn as its prompt does, if that has an empty channel.

        Earlier turns stay without one, as they are when the model generates.
        """
        channel = self._habits.empty_channel
        if not channel or not spans or "endgeneration" in self.source:
            return text, spans
        prompt = self._generation_prompt(_opening(chat.messages), chat.options)
        if not prompt.endswith(channel):
            return text, spans
        before, header, _ = text[: spans[-1][0]].rpartition(prompt.removesuffix(channel))
        at = len(before) + len(header)
        opening = self._special_token.match(channel)
        if not header or (opening and text.startswith(opening[0], at)):  # It has reasoning.
            return text, spans
        shift = len(channel)
        moved = [
            (start + shift, end + shift) if start >= at else (start, end) for start, end in spans
        ]
        return text[:at] + channel + text[at:], moved

    def _as_taken(self, messages: list[Message]) -> list[Message]:
        """Gives tool calls their arguments in the form that the template takes."""
        if _has_calls(messages) and self._wants_arguments_as_text:
            return list(map(_with_arguments_as_text, messages))
        return messages

    # Running the template

    def _apply(
        self,
        messages: list[Message],
        options: Options,
        prompt: bool = False,
        source: str | None = None,
    ) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=source or self.source,
            tokenize=False,
            add_generation_prompt=prompt,
            **options,
        )

    def _try_apply(
        self,
        messages: list[Message],
        options: Options,
        prompt: bool = False,
        source: str | None = None,
    ) -> str:
        """Makes a rendering that only helps us, and so may fail. Then it is empty."""
        try:
            return self._apply(messages, options, prompt, source)
        except Exception:  # A template is a program, and may raise anything.
            return ""

    def _real_text(self, messages: list[Message], options: Options, where: str) -> str:
        try:
            text = self._apply(messages, options)
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"{where}: the chat template refuses it: {error}") from None
        check_record_size(len(text) // 2, where)
        check_encodable(text, "the chat", where)
        return text

    def _outline(self, messages: list[Message], options: Options) -> Marked:
        """Renders the messages with placeholders, and with marks if the template takes them."""
        outline = with_placeholders(messages)
        marked = self._try_apply(with_indices(outline), options, source=self._marking_messages)
        return read_marks(marked or self._try_apply(outline, options))

    def _marked(self, messages: list[Message], options: Options, source: str) -> Marked:
        return read_marks(self._try_apply(messages, options, source=source))

    @cached_property
    def _marking_messages(self) -> str:
        return with_marks(self.source)

    @cached_property
    def _marking_passes(self) -> str:
        return with_marks(self.source, by_index=False)

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Whether the template fails on a call's arguments as an object, or prints Python's form.

        Most templates encode the arguments themselves.
        """
        messages = [USER, CALL]
        from_object = self._try_apply(messages, {})
        from_text = self._try_apply(list(map(_with_arguments_as_text, messages)), {})
        return (not from_object or "{'k': 'v'}" in from_object) and '{"k": "v"}' in from_text

    # Refusals

    def _refuse_unknown_roles(self, messages: list[Message], where: str) -> None:
        """Refuses a role that is neither a usual one nor named in the template."""
        for role in {message["role"] for message in messages} - KNOWN_ROLES:
            if f"'{role}'" not in self.source and f'"{role}"' not in self.source:
                raise ValueError(
                    f"{where}: a message has the role {role!r:.40}, which the chat template does "
                    "not know; rename it to system, user, assistant or tool"
                )

    def _refuse_results_in_replies(self, chat: Conversation, where: str) -> None:
        """Refuses Gemma 4's own field for tools' results, where they would be trained on."""
        has_results = any(chat.messages[index].get(_RESULTS_FIELD) for index in chat.trained)
        if has_results and _RESULTS_FIELD in self.source and not self._habits.around_results:
            raise ValueError(
                f"{where}: the chat template does not set {_RESULTS_FIELD!r} apart from the reply; "
                "give each result as a message with the role tool"
            )

    def _refuse_quoted_result_tokens(self, index: int, chat: Conversation, where: str) -> None:
        """Refuses a reply that has, or whose results have, the tokens that set results apart."""
        results = takewhile(lambda message: message["role"] == "tool", chat.messages[index + 1 :])
        for number, message in enumerate([chat.messages[index], *results], index + 1):
            for token in self._habits.around_results or ():
                if token in str(message):
                    raise ValueError(
                        f"{where}: message {number} contains the special token {token}, with "
                        "which the chat template sets a tool's result apart; take it out"
                    )

    def _refuse_unused_options(self, messages: list[Message], options: Options, where: str) -> None:
        advice = {
            "tools": USE_ANOTHER_TEMPLATE,
            "documents": "put them into a message, or remove the field",
        }
        opening = _opening(messages)
        for name in options.keys() & advice.keys():
            others = {key: value for key, value in options.items() if key != name}
            text = self._try_apply(opening, options)
            if text and text == self._try_apply(opening, others):
                raise ValueError(
                    f"{where}: the chat template leaves out the {name}; {advice[name]}"
                )

    # Finding the replies

    def _find_replies(
        self,
        chat: Conversation,
        text: str,
        outline: Marked,
        where: str,
    ) -> list[Reply]:
        """Finds those of `chat.trained`, in the first of the module's four ways that works."""
        real = self._mark_real_text(chat, text)
        if real.generated:
            tagged = _tagged_replies(real.generated, chat)
            if tagged is not None:
                return tagged
        if real.turns.keys().isdisjoint(chat.trained):
            real, outline = self._turns_by_passes(chat, text) or (real, outline)
        prompts = cache(partial(self._possible_prompts, _opening(chat.messages), chat.options))
        replies = []
        for index in chat.trained:
            message = chat.messages[index]
            after_result = index > 0 and chat.messages[index - 1]["role"] == "tool"
            own_prompts = prompts(after_result, bool(reasoning_of(message)))
            spans = self._spans_in_turn(index, chat, real, outline, own_prompts)
            spans = spans or [self._span_by_prefixes(index, chat, text, where)]
            replies += [(index, span) for span in spans]
        return replies

    def _mark_real_text(self, chat: Conversation, text: str) -> Marked:
        # Marks may change what a template does. Without indices, only generation tags leave any.
        for messages in with_indices(chat.messages), chat.messages:
            marked = self._marked(messages, chat.options, self._marking_messages)
            if marked.text == text:
                return marked
        return Marked(text, {}, [])

    def _turns_by_passes(self, chat: Conversation, text: str) -> tuple[Marked, Marked] | None:
        """Marks the real text and the outline, for a loop by index or over rebuilt messages.

        A pass of a loop is the turn of the message whose placeholders it prints.
        """
        real = self._marked(chat.messages, chat.options, self._marking_passes)
        outline = self._marked(with_placeholders(chat.messages), chat.options, self._marking_passes)
        if real.text != text or len(real.passes) != len(outline.passes):
            return None
        printed = [
            {int(found["message"]) for found in PLACEHOLDER.finditer(outline.text, *span)}
            for span in outline.passes
        ]
        times_printed = Counter(index for indices in printed for index in indices)
        for number, indices in enumerate(printed):
            if len(indices) != 1:
                continue
            (index,) = indices
            if times_printed[index] == 1:
                real.turns[index] = real.passes[number]
                outline.turns[index] = outline.passes[number]
        return real, outline

    def _possible_prompts(
        self,
        opening: list[Message],
        options: Options,
        after_result: bool,
        has_reasoning: bool,
    ) -> list[str]:
        """Returns the generation prompts that such a reply may follow, the usual one first."""
        prompts = [self._generation_prompt(opening, options)]
        if has_reasoning and "enable_thinking" not in options:
            # Left to its default, a template may prompt with an empty block of reasoning.
            options = options | {"enable_thinking": True}
            prompts.append(self._generation_prompt(opening, options))
        if self._habits.empty_channel:  # The template leaves it out of a finished turn.
            prompts.append(prompts[0].removesuffix(self._habits.empty_channel))
        if after_result:
            prompts.append(self._after_last_turn(self._as_taken([USER, CALL, RESULT]), options))
        return prompts

    def _generation_prompt(self, opening: list[Message], options: Options) -> str:
        """Returns what the template adds to a chat when a reply is due."""
        if self._try_apply(opening, options, prompt=True) == self._try_apply(opening, options):
            return ""
        return self._after_last_turn(opening, options)

    def _after_last_turn(self, opening: list[Message], options: Options) -> str:
        """Returns what follows the last turn when a reply is due.

        Some templates put an EOS where the prompt would stand, so what the two renderings have in
        common is cut off at the last turn's end.
        """
        prompted = self._try_apply(opening, options, prompt=True)
        plain = self._marked(with_indices(opening), options, self._marking_messages)
        if not plain.turns:
            plain = self._marked(opening, options, self._marking_passes)
        turns = [*plain.turns.values(), *plain.passes]
        last_turn_end = max((end for _, end in turns), default=len(plain.text))
        return prompted.removeprefix(common_prefix(prompted, plain.text[:last_turn_end]))

    def _spans_in_turn(
        self,
        index: int,
        chat: Conversation,
        real: Marked,
        outline: Marked,
        prompts: list[str],
    ) -> list[Span]:
        """Returns a reply's turn without its header, and without any tool's results in it.

        It returns nothing if the reply has no turn to itself.
        """
        if index not in real.turns or index not in outline.turns:
            return []
        turn_start, turn_end = real.turns[index]
        outline_start, outline_end = outline.turns[index]
        turn = real.text[turn_start:turn_end]
        turn_outline = outline.text[outline_start:outline_end]
        results = None
        if "tool_calls" in chat.messages[index] or _RESULTS_FIELD in chat.messages[index]:
            tokens = self._habits.around_results or ()
            if any(turn.count(token) != turn_outline.count(token) for token in tokens):
                return []  # The chat's own text has them too.
            results = _results_in(turn, *tokens) if tokens else None
            if results:
                first, after = _results_in(turn_outline, *tokens) or (0, 0)
                turn_outline = turn_outline[:first] + turn_outline[after:]
        placeholders = list(PLACEHOLDER.finditer(turn_outline))
        if any(int(found["message"]) != index for found in placeholders):
            return []

        header_end = placeholders[0].start() if placeholders else len(turn_outline)
        header = common_prefix(turn_outline[:header_end], turn)
        opens_with_text = bool(placeholders) and int(placeholders[0]["part"]) == TEXT
        start = turn_start + _prompted_length(header, prompts, opens_with_text)
        end = turn_start + len(turn.rstrip())
        if results:
            spans = [(start, turn_start + results[0]), (turn_start + results[1], end)]
            return [(first, after) for first, after in spans if first < after]

        # The next turn, or the template's last line, may print the token that ends this one.
        is_open = not self._end_of_turn(real.text, (start, end)) and not self._habits.next_roles
        if is_open and self._special_token.match(outline.text, outline_end):
            closing = self._special_token.match(real.text, end)
            if closing:
                end = closing.end()
        return [(start, end)]

    def _span_by_prefixes(self, index: int, chat: Conversation, text: str, where: str) -> Span:
        """Finds a reply by rendering the chat again, for a template that marks cannot follow."""
        before = self._try_apply(chat.messages[:index], chat.options, prompt=True)
        through = self._try_apply(chat.messages[: index + 1], chat.options).rstrip()
        if not (before and through.startswith(before) and text.startswith(through)):
            self._refuse_quoted_result_tokens(index, chat, where)
            raise ValueError(
                f"{where}: the chat template does not show where the reply in message {index + 1} "
                f"begins and ends; {_USE_GENERATION_TAGS}"
            )
        return len(before), len(through)

    # Ends of turns

    def _end_of_turn(self, text: str, span: Span) -> str | None:
        """Returns the added token in which the span ends, if it does."""
        return self._final_token(text[slice(*span)].rstrip()[-64:])

    def _find_final_token(self, text: str) -> str | None:
        return next((token for token in self._added_tokens if text.endswith(token)), None)

    def _end_with_next_roles(
        self,
        roles: NextRoles,
        messages: list[Message],
        text: str,
        replies: list[Reply],
    ) -> tuple[str, list[Reply]]:
        """Ends each reply with the token that opens the next turn, which the last one is given."""
        ended = list(replies)
        last_spans = {index: number for number, (index, _) in enumerate(replies)}
        for index, number in last_spans.items():
            start, end = replies[number][1]
            role = roles.after_call if "tool_calls" in messages[index] else roles.after_text
            following = self._special_token.match(text, end)
            if following:
                end = following.end()
            elif index == len(messages) - 1:
                text = text[:end] + role + text[end:]
                end += len(role)
            ended[number] = (index, (start, end))
        return text, ended

    def _end_with_a_stop(
        self,
        text: str,
        replies: list[Reply],
        where: str,
    ) -> tuple[str, list[Reply]]:
        """Has the last reply end in a token at which generation can stop.

        That is the token that closes the chat, or else an EOS that is put into the text.
        """
        index, (start, end) = replies[-1]
        eos = self.tokenizer.eos_token
        closing = self._special_token.match(text, end)
        if closing and (closing[1] == eos or text[closing.end() :].strip() in ("", eos)):
            return text, [(n, self._extend_over(closing[1], text, span)) for n, span in replies]
        if not eos:
            raise ValueError(
                f"{where}: the last reply does not end in a special token, and the tokenizer has "
                "no eos_token, so the model could not learn to stop; give --chat-template one "
                "that ends each reply with such a token"
            )
        last_reply = (index, (start, end + len(eos)))
        return text[:end] + eos + text[end:], [*replies[:-1], last_reply]

    def _extend_over(self, token: str, text: str, span: Span) -> Span:
        """Extends a span that has no end of turn over `token`, if that comes next."""
        following = self._special_token.match(text, span[1])
        if following and following[1] == token and not self._end_of_turn(text, span):
            return span[0], following.end()
        return span


def common_prefix(one: str, other: str) -> str:
    for position, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return one[:position]
    return one[: len(other)]


def _prompted_length(header: str, prompts: list[str], opens_with_text: bool) -> int:
    """Returns how much of a reply's header is a prompt, and so not the model's to write."""
    for prompt in prompts:
        if prompt and prompt in header:
            return header.index(prompt) + len(prompt)
    if opens_with_text:
        return len(header)
    # What opens a tool call or the reasoning is the model's to write.
    return max(len(common_prefix(header, prompt)) for prompt in prompts)


def _results_in(turn: str, opening: str, closing: str) -> Span | None:
    """Returns the tools' results in a turn, without the first `opening`, which the model writes."""
    first = turn.find(opening)
    last = turn.rfind(closing)
    return (first + len(opening), last + len(closing)) if 0 <= first < last else None


def _without_final_token(token: str | None, text: str, replies: list[Reply]) -> list[Span]:
    """Returns the replies' spans, with `token` left out where it ends a reply."""
    spans = [span for _, span in replies]
    last_spans = {index: number for number, (index, _) in enumerate(replies)}
    for number in last_spans.values():
        start, end = spans[number]
        reply = text[start:end].rstrip()
        if token and reply.endswith(token):
            spans[number] = (start, start + len(reply) - len(token))
    return spans


def _has_calls(messages: list[Message]) -> bool:
    return any("tool_calls" in message for message in messages)


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = function_of(call)["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(with_function(call, arguments=arguments))
    return message | {"tool_calls": calls}


def _opening(messages: list[Message]) -> list[Message]:
    """Returns a start of the chat after which a reply is due."""
    for index, message in enumerate(messages):
        if message["role"] == "user":
            return messages[: index + 1]
    return [USER]


def _ends_twice(message: Message, reply: str, end: str | None) -> bool:
    """Whether the data has written out the end of turn that the template adds."""
    if not end or not message["content"].rstrip().endswith(end):
        return False
    return reply.rstrip().removesuffix(end).rstrip().endswith(end)


def _without_written_ends(chat: Conversation, ends: dict[int, str | None]) -> Conversation:
    """Takes one end of turn off each of the messages that `ends` has."""
    messages = list(chat.messages)
    for index, end in ends.items():
        content = messages[index]["content"].rstrip().removesuffix(end)
        messages[index] = messages[index] | {"content": content}
    return chat._replace(messages=messages)


def _tagged_replies(
    generated: list[tuple[int | None, Span]],
    chat: Conversation,
) -> list[Reply] | None:
    """Returns the tagged spans of the replies that are trained on; None if that cannot be told."""
    replies = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
    spans = [span for _, span in generated]
    begun = [index for index, _ in generated if index is not None]
    if len(begun) == len(spans):
        # A span belongs to the latest reply that had begun.
        owners = [replies[max(bisect_right(replies, index) - 1, 0)] for index in begun]
    elif len(spans) == len(replies):
        owners = replies
    elif chat.trained == replies:
        owners = [replies[-1]] * len(spans)
    else:
        return None
    trained = set(chat.trained)
    owned = zip(owners, spans, strict=True)
    return [(owner, span) for owner, span in owned if owner in trained and span[0] < span[1]]
