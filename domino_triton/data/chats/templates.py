"""Renders a conversation with its chat template, and finds the span of each reply from the rendering itself.

A reply runs from the end of its generation prompt through its end of turn. The template's own generation tags say so
where it has them. Otherwise marks.py gives the reply's turn, and the same chat with stand-ins for its text shows which
part of that turn is the header. The stand-ins also show what the template leaves out.
"""

import json
import re
from bisect import bisect_right
from collections import Counter
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ..fields import encodable
from ..limits import OutOfTime, memory_limit, time_limit
from ..readers.record import check_size
from .conversations import KNOWN_ROLES, Conversation, Message, function_of, with_function
from .marks import Marked, Span, read_marks, with_marks, with_places
from .stand_ins import OTHER_TEMPLATE, STAND_IN, TEXT, hollowed, refuse_what_is_left_out

# What all the renderings of one chat may take.
SECONDS = 2.0
SECONDS_A_MESSAGE = 0.005
BYTES = 2**30


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    stops: set[str]  # the tokens with which the model hands the turn back


def _shared(one: str, other: str) -> str:
    """What both begin with."""
    return one[
        : next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))
    ]


def _arguments_as_text(message: Message) -> Message:
    def spelled(call: dict[str, Any]) -> dict[str, Any]:
        arguments = function_of(call)["arguments"]
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return with_function(call, arguments=text)

    return (
        message | {"tool_calls": list(map(spelled, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


class Template:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer, self.source = tokenizer, source
        added = sorted(
            tokenizer.added_tokens_decoder.values(), key=lambda token: -len(token.content)
        )
        self._added = [token.content for token in added if token.content.strip()]
        special = "|".join(re.escape(token.content) for token in added if token.special) or "(?!)"
        self._special = re.compile(rf"\s*({special})")
        self._ending = lru_cache(2**10)(
            lambda tail: next((t for t in self._added if tail.endswith(t)), None)
        )
        self._render(
            [{"role": "user", "content": ""}], {}, source="a"
        )  # What it imports is then no chat's time.

    def _render(
        self,
        messages: list[Message],
        options: dict[str, Any],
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

    def _attempt(self, messages: list[Message], options: dict[str, Any], **how: Any) -> str:
        """For a rendering that only helps us, and so may fail: then it is empty."""
        try:
            return self._render(messages, options, **how)
        except Exception:  # A template is a program, and may raise anything.
            return ""

    @cached_property
    def _marked_source(self) -> str:
        return with_marks(self.source)

    @cached_property
    def _source_marking_passes(self) -> str:
        return with_marks(self.source, by_place=False)

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Most templates encode a call's arguments themselves. The others fail on an object, or print Python's form."""
        call = {
            "id": "123456789",
            "type": "function",
            "function": {"name": "f", "arguments": {"k": "v"}},
        }
        chat: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        as_object, as_text = (
            self._attempt(chat, {}),
            self._attempt(list(map(_arguments_as_text, chat)), {}),
        )
        return (not as_object or "{'k': 'v'}" in as_object) and '{"k": "v"}' in as_text

    def _generation_prompt(self, opening: list[Message], options: dict[str, Any]) -> str:
        """Some templates put an EOS where it would stand, so what they share is cut off at the last turn's end."""
        prompted = self._attempt(opening, options, prompt=True)
        plain = read_marks(self._attempt(with_places(opening), options, source=self._marked_source))
        if not plain.turns:
            plain = read_marks(self._attempt(opening, options, source=self._source_marking_passes))
        end = max(
            (end for _, end in [*plain.turns.values(), *plain.passes]), default=len(plain.text)
        )
        return (
            "" if prompted == plain.text else prompted[len(_shared(prompted, plain.text[:end])) :]
        )

    def _end_of_turn(self, text: str, span: Span) -> str | None:
        return self._ending(text[span[0] : span[1]].rstrip()[-64:])

    def _in_turn(self, place: int, real: Marked, hollow: Marked, prompt: str) -> Span | None:
        """None if the reply has no turn to itself."""
        if place not in real.turns or place not in hollow.turns:
            return None
        turn, outline = (
            real.text[slice(*real.turns[place])],
            hollow.text[slice(*hollow.turns[place])],
        )
        stand_ins = list(STAND_IN.finditer(outline))
        if any(int(found[2]) != place for found in stand_ins):
            return None
        header = _shared(outline[: stand_ins[0].start()] if stand_ins else outline, turn)
        if prompt and prompt in header:
            header = header[: header.index(prompt) + len(prompt)]
        elif (
            not stand_ins or int(stand_ins[0][1]) != TEXT
        ):  # What opens a call or a thought is the model's to write.
            header = _shared(header, prompt)
        begins = real.turns[place][0]
        span = begins + len(header), begins + len(turn.rstrip())
        if not self._end_of_turn(real.text, span) and self._special.match(
            hollow.text, hollow.turns[place][1]
        ):
            closing = self._special.match(
                real.text, span[1]
            )  # The next turn, or the template's last line, ends it.
            return span[0], closing.end() if closing else span[1]
        return span

    def _by_passes(self, chat: Conversation, text: str) -> tuple[Marked, Marked] | None:
        """The real and the hollow rendering of a template that loops by index, or over messages that it has rebuilt.

        A pass of a loop is the turn of the message whose stand-ins it prints.
        """
        outline = [hollowed(message, place) for place, message in enumerate(chat.messages)]
        real = read_marks(
            self._attempt(chat.messages, chat.options, source=self._source_marking_passes)
        )
        hollow = read_marks(
            self._attempt(outline, chat.options, source=self._source_marking_passes)
        )
        if real.text != text or len(real.passes) != len(hollow.passes):
            return None
        printed = [
            {int(found[2]) for found in STAND_IN.finditer(hollow.text, *span)}
            for span in hollow.passes
        ]
        times = Counter(place for places in printed for place in places)
        for number, places in enumerate(printed):
            if len(places) == 1 and times[place := min(places)] == 1:
                real.turns[place] = real.passes[number]
                hollow.turns[place] = hollow.passes[number]
        return real, hollow

    def _between_renderings(self, place: int, chat: Conversation, text: str, where: str) -> Span:
        """For a template that marks cannot follow. It renders the chat again for each reply."""
        before = self._attempt(chat.messages[:place], chat.options, prompt=True)
        through = self._attempt(chat.messages[: place + 1], chat.options).rstrip()
        if not (before and through.startswith(before) and text.startswith(through)):
            raise ValueError(
                f"{where}: the chat template does not show where the reply in message {place + 1} begins and ends; "
                "give --chat-template a copy with {% generation %} and {% endgeneration %} around each reply"
            )
        return len(before), len(through)

    def _spans(
        self, chat: Conversation, text: str, hollow: Marked, where: str
    ) -> list[tuple[int, Span]]:
        """Those of `chat.learnt`, each with its place."""
        # Marks may change what a template does. Without the places, only its generation tags leave any.
        tries = (
            self._attempt(each, chat.options, source=self._marked_source)
            for each in (with_places(chat.messages), chat.messages)
        )
        real = next(
            (marked for marked in map(read_marks, tries) if marked.text == text),
            Marked(text, {}, []),
        )
        replies = [
            place for place, message in enumerate(chat.messages) if message["role"] == "assistant"
        ]
        if real.generated and (owned := _owners(real.generated, replies, chat.learnt)) is not None:
            return owned
        if not real.turns.keys() & set(chat.learnt):
            real, hollow = self._by_passes(chat, text) or (real, hollow)
        prompt = self._generation_prompt(_opening(chat.messages), chat.options)
        return [
            (
                place,
                self._in_turn(place, real, hollow, prompt)
                or self._between_renderings(place, chat, text, where),
            )
            for place in chat.learnt
        ]

    def _refuse_unknown_roles(self, messages: list[Message], where: str) -> None:
        """A role is known if it is a usual one, or if the template names it."""
        for role in {message["role"] for message in messages} - KNOWN_ROLES:
            if f"'{role}'" not in self.source and f'"{role}"' not in self.source:
                raise ValueError(
                    f"{where}: a message has the role {role!r:.40}, which the chat template does not know; "
                    "rename it to system, user, assistant or tool"
                )

    def _refuse_unused_options(
        self, messages: list[Message], options: dict[str, Any], where: str
    ) -> None:
        opening = _opening(messages)
        for name in options.keys() & {"tools", "documents"}:
            shown = self._attempt(opening, options)
            if shown and shown == self._attempt(
                opening, {key: v for key, v in options.items() if key != name}
            ):
                way_out = (
                    OTHER_TEMPLATE
                    if name == "tools"
                    else "put them into a message, or remove the field"
                )
                raise ValueError(f"{where}: the chat template leaves out the {name}; {way_out}")

    def _with_a_stop(
        self, text: str, spans: list[tuple[int, Span]], where: str
    ) -> tuple[str, list[tuple[int, Span]]]:
        """Has the last reply end in a token at which generation can stop: the one that closes the chat, or an EOS."""
        place, (begins, ends) = spans[-1]
        eos = self.tokenizer.eos_token
        closing = self._special.match(text, ends)
        if closing and (closing[1] == eos or text[closing.end() :].strip() in ("", eos)):
            closed = []
            for own, span in spans:
                after = self._special.match(text, span[1])
                closes = after and after[1] == closing[1] and not self._end_of_turn(text, span)
                closed.append((own, (span[0], after.end()) if after and closes else span))
            return text, closed
        if not eos:
            raise ValueError(
                f"{where}: the last reply does not end in a special token, and the tokenizer has no eos_token, so the "
                "model could not learn to stop; give --chat-template one that ends each reply with such a token"
            )
        return text[:ends] + eos + text[ends:], [*spans[:-1], (place, (begins, ends + len(eos)))]

    def _rendered(self, chat: Conversation, where: str) -> Rendered:
        messages, options = chat.messages, chat.options
        self._refuse_unknown_roles(messages, where)
        if any("tool_calls" in message for message in messages) and self._wants_arguments_as_text:
            messages = list(map(_arguments_as_text, messages))
        try:
            text = self._render(messages, options)
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"{where}: the chat template refuses it: {error}") from None
        check_size(len(text) // 2, where)
        encodable(text, "the chat", where)
        outline = [hollowed(message, place) for place, message in enumerate(messages)]
        marked = self._attempt(with_places(outline), options, source=self._marked_source)
        hollow = read_marks(marked or self._attempt(outline, options))
        self._refuse_unused_options(messages, options, where)
        refuse_what_is_left_out(chat, hollow.text, text, where)

        spans = self._spans(chat._replace(messages=messages), text, hollow, where)
        ends = {place: self._end_of_turn(text, span) for place, span in spans}
        if doubled := {
            place
            for place, span in spans
            if _ends_twice(messages[place], text[slice(*span)], ends[place])
        }:
            once = [
                m | {"content": m["content"].rstrip().removesuffix(ends[n])} if n in doubled else m
                for n, m in enumerate(chat.messages)
            ]
            return self._rendered(chat._replace(messages=once), where)
        last = max(ends, default=None)
        if last is not None and not ends[last]:
            text, spans = self._with_a_stop(text, spans, where)
            ends[last] = self._end_of_turn(text, spans[-1][1])
        # An earlier turn may end in another token, which some templates also use inside a reply.
        stops = {
            end
            for place, end in ends.items()
            if end and (place == last or "tool_calls" in messages[place])
        }
        return Rendered(text, [span for _, span in spans], stops)

    def render(self, chat: Conversation, where: str) -> Rendered:
        seconds = SECONDS + SECONDS_A_MESSAGE * min(len(chat.messages), 10**5)
        try:
            with time_limit(seconds), memory_limit(BYTES):
                return self._rendered(chat, where)
        except (OutOfTime, MemoryError):
            raise ValueError(
                f"{where}: the chat template takes over {seconds:.0f} s or {BYTES >> 30} GiB on this chat; check its "
                "loops, or give --chat-template a copy with {% generation %} and {% endgeneration %} around each reply"
            ) from None


def _ends_twice(message: Message, reply: str, end: str | None) -> bool:
    """Whether the data has written out the end of turn that the template adds."""
    if not end or not message["content"].rstrip().endswith(end):
        return False
    return reply.rstrip().removesuffix(end).rstrip().endswith(end)


def _opening(messages: list[Message]) -> list[Message]:
    """A start of the chat after which a reply is due."""
    first = next(
        (place for place, message in enumerate(messages) if message["role"] == "user"), None
    )
    return [{"role": "user", "content": "a"}] if first is None else messages[: first + 1]


def _owners(
    generated: list[tuple[int | None, Span]], replies: list[int], learnt: list[int]
) -> list[tuple[int, Span]] | None:
    """The tagged spans of the replies that are learnt; None if that cannot be told."""
    if any(place is None for place, _ in generated):
        if len(generated) != len(replies):
            return [(replies[-1], span) for _, span in generated] if learnt == replies else None
        generated = [(place, span) for place, (_, span) in zip(replies, generated, strict=True)]
    wanted, owners = (
        set(learnt),
        (replies[max(bisect_right(replies, place or 0) - 1, 0)] for place, _ in generated),
    )
    return [
        (owner, span) for owner, (_, span) in zip(owners, generated, strict=True) if owner in wanted
    ]
