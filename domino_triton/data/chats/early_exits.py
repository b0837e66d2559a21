"""Ends a template's searches as soon as they have their answer.

Gemma 4's and gpt-oss's templates look ahead from each message, in a loop that sets a flag and then
idles to the end of the chat. That takes time quadratic in the chat's length.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jinja2 import Environment, TemplateSyntaxError, nodes

# Jinja has no such tags, so they are parsed as others that enclose a block.
_STAND_INS = {"generation": "with", "endgeneration": "endwith"}

Edit = tuple[int, int, str]  # the start and the end of a stretch of the source, and its new text


class Tag(NamedTuple):
    keyword: str
    start: int  # of the keyword
    end: int  # where its closing delimiter begins


def with_early_exits(source: str) -> str:
    """Returns a template that prints the same, with a `break` in each such loop."""
    environment = Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
    )
    plain = re.sub(r"\r\n?", "\n", source)  # as the lexer reads it
    try:
        tags = list(_block_tags(plain))
        stand_ins = [
            (start, start + len(keyword), _STAND_INS[keyword])
            for keyword, start, _ in tags
            if keyword in _STAND_INS
        ]
        loops = list(environment.parse(_edited(plain, stand_ins)).find_all(nodes.For))
    except (TemplateSyntaxError, RecursionError):  # Rendering it will say so.
        return source

    exits = []
    for tag, loop in zip([tag for tag in tags if tag.keyword == "for"], loops, strict=True):
        flag = _flag_that_ends(loop)
        if flag:
            order = "|reverse " if _is_search_of_a_slice(loop) else ""
            exits.append((tag.end, tag.end, f"{order}%}}{{% if {flag} %}}{{% break %}}{{% endif "))
    return _edited(plain, exits) if exits else source


def _block_tags(source: str) -> Iterator[Tag]:
    position = 0
    names: list[tuple[str, int]] = []  # since the last tag began
    for _, kind, value in Environment().lex(source):
        start = source.index(value, position)  # The lexer skips the white space that a `-` strips.
        position = start + len(value)
        if kind == "block_begin":
            names = []
        elif kind == "name":
            names.append((value, start))
        elif kind == "block_end" and names:
            yield Tag(*names[0], start)


def _edited(source: str, edits: list[Edit]) -> str:
    for start, end, text in reversed(edits):
        source = source[:start] + text + source[end:]
    return source


def _is_search(branch: nodes.If) -> bool:
    """Whether it only raises a flag, by a test that calls nothing and takes no note of order."""
    match branch:
        case nodes.If(
            body=[nodes.Assign(target=nodes.NSRef(), node=nodes.Const(value=True))],
            elif_=[],
            else_=[],
        ):
            names = {each.name for each in branch.find_all(nodes.Name)}
            return "loop" not in names and branch.find(nodes.Call) is None
    return False


def _is_search_of_a_slice(loop: nodes.For) -> bool:
    """Such a loop can run backwards, and an agent's trace has its only answer at the end."""
    match loop:
        case nodes.For(iter=nodes.Getitem(arg=nodes.Slice()), body=[nodes.If() as branch]):
            return _is_search(branch)
    return False


def _flag_that_ends(loop: nodes.For) -> str | None:
    """Returns a flag such as "search.found", if the loop does nothing more once that is true."""
    match loop:
        case nodes.For(body=[nodes.If() as branch], else_=[], test=None, recursive=False):
            pass
        case _:
            return None
    match branch:
        case nodes.If(test=nodes.Getattr(node=nodes.Name(name=name), attr=flag), body=[]):
            pass
        case nodes.If(
            test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=name), attr=flag)),
            elif_=[],
            else_=[],
        ):
            pass
        case nodes.If(body=[nodes.Assign(target=nodes.NSRef(name=name, attr=flag))]):
            return f"{name} is defined and {name}.{flag} is true" if _is_search(branch) else None
        case _:
            return None
    # A field of the loop's own variable differs from one pass to the next.
    own = {"loop", *(each.name for each in loop.find_all(nodes.Name) if each.ctx == "store")}
    return None if name in own else f"{name}.{flag}"
