"""Has a chat template say which of its output each message made, in one rendering and with no searching.

The template's source gets a statement that prints a mark at each turn of its outermost loops, and at its own
`{% generation %}` tags. The marks are then read off the rendered text and taken out.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

Span = tuple[int, int]
PLACE = "domino_triton_place"  # a message's place in its chat, as one more of its keys
_EDGE = "\ufdd0"  # Unicode sets this one aside for a program's own use.
_MARK = re.compile(rf"{_EDGE}(\d+|pass|end|open|close){_EDGE}")


class Marked(NamedTuple):
    text: str
    turns: dict[int, Span]  # for each message that made one stretch of the text, that stretch
    generated: list[
        tuple[int | None, Span]
    ]  # what the generation tags enclose, each after the turn last begun
    passes: Sequence[
        Span
    ] = ()  # what each pass of the outermost loops made, where they were marked without places


def _print(mark: str, loop_variable: str | None = None) -> str:
    only = (
        f" if {loop_variable} is mapping and '{PLACE}' in {loop_variable} else ''"
        if loop_variable
        else ""
    )
    return f" print ('{_EDGE}' ~ {mark} ~ '{_EDGE}'{only}) "


def with_marks(source: str, by_place: bool = True) -> str:
    """The template with statements that print marks: for each message that a loop takes, or else for every pass.

    A statement goes in between a tag's own delimiters, so their white space control acts as it did.
    """
    from jinja2 import Environment

    parts, tag, depth, variable = list[str](), list[tuple[str, str]](), 0, ""
    for _, kind, value in Environment(keep_trailing_newline=True).lex(source):
        if kind.endswith("_begin") and value[2:3] == "-":
            parts.append(
                " "
            )  # for the white space that the lexer has stripped, which may have parted two braces
        if kind != "block_begin" and not tag:
            parts.append(value)
            continue
        tag.append((kind, value))
        if kind != "block_end":
            continue
        names, statements = (
            [text for kind, text in tag if kind == "name"],
            ["".join(text for _, text in tag[1:-1])],
        )
        word = names[0] if names else ""
        if word == "for" and depth == 0 and "in" in names:
            variable = names[names.index("in") - 1] if by_place else ""
            statements.append(_print(f"{variable}.{PLACE}" if by_place else "'pass'", variable))
        elif word in ("endfor", "continue", "break") and depth == 1:
            statements.insert(0, _print("'end'", variable))
        elif word == "generation":
            statements.append(_print("'open'"))
        elif word == "endgeneration":
            statements.insert(0, _print("'close'"))
        depth += (word in ("for", "macro")) - (word in ("endfor", "endmacro"))
        parts.append(tag[0][1] + "%}{%".join(statements) + tag[-1][1])
        tag = []
    return "".join(parts)


def with_places(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [message | {PLACE: place} for place, message in enumerate(messages)]


def read_marks(rendered: str) -> Marked:
    parts = _MARK.split(rendered)
    text, stretches = "".join(parts[::2]), defaultdict[int, list[Span]](list)
    generated: list[tuple[int | None, Span]] = []
    passes: list[Span] = []
    at, opened, began, inside, latest = 0, 0, 0, False, None
    for before, mark in zip(parts[::2], parts[1::2], strict=False):
        at += len(before)
        if mark == "open":
            opened = at
        elif mark == "close":
            generated.append((latest, (opened, at)))
        else:
            if inside and latest is not None and text[began:at].strip():
                stretches[latest].append((began, at))
            elif inside and latest is None:
                passes.append((began, at))
            began, inside = at, mark != "end"
            latest = int(mark) if mark.isdigit() else latest
    turns = {place: spans[0] for place, spans in stretches.items() if len(spans) == 1}
    return Marked(text, turns, generated, passes)
