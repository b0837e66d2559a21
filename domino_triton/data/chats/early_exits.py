"""Ends a template's searches as soon as they have their answer.

Gemma 4's and gpt-oss's templates look ahead from each message, in a loop that sets a flag and then
idles to the end of the chat. That takes time quadratic in the chat's length.
"""

import re

from jinja2 import Environment, TemplateSyntaxError, nodes

_FOR_TAG = re.compile(r"(\{%[-+]?\s*for\s.*?)([-+]?%\})", re.DOTALL)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")


def with_early_exits(source: str) -> str:
    """Returns a template that prints the same, with a `break` in each such loop."""
    environment = Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
    )
    try:
        tree = environment.parse(_GENERATION_TAG.sub(r"\1\2with", source))
    except (TemplateSyntaxError, RecursionError):  # Rendering it will say so.
        return source
    flags = [_flag_that_ends(loop) for loop in tree.find_all(nodes.For)]
    if len(flags) != len(_FOR_TAG.findall(source)):  # A comment or a string looks like a tag.
        return source
    in_order = iter(flags)

    def with_exit(tag: re.Match[str]) -> str:
        flag = next(in_order)
        if flag is None:
            return tag[0]
        return f"{tag[1]}%}}{{% if {flag} %}}{{% break %}}{{% endif {tag[2]}"

    return _FOR_TAG.sub(with_exit, source)


def _flag_that_ends(loop: nodes.For) -> str | None:
    """Returns a flag such as "search.found", if the loop does nothing more once that is true."""
    match loop:
        case nodes.For(body=[nodes.If() as branch], else_=[], test=None):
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
        case nodes.If(
            body=[
                nodes.Assign(target=nodes.NSRef(name=name, attr=flag), node=nodes.Const(value=True))
            ],
            elif_=[],
            else_=[],
        ):
            return f"{name}.{flag} is true"
        case _:
            return None
    # A field of the loop's own variable differs from one pass to the next.
    own = {"loop", *(each.name for each in loop.find_all(nodes.Name) if each.ctx == "store")}
    return None if name in own else f"{name}.{flag}"
