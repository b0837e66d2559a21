"""Parses the text of Triton's IR (TTIR) into a tree of operations."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

DESCRIPTOR = "descriptor"  # in place of an element type
NAME = r"%[\w.$-]+(?:#\d+)?"
_POINTER = r"!tt\.ptr<\w+>"
_TYPE = (
    rf"tensor<(?:\d+x)*(?:{_POINTER}|\w+)>|{_POINTER}"
    r"|!tt\.tensordesc<(?:tensor<\w+>|\w+)>|\b(?:i\d+|b?f\d+\w*)\b"
)
# Strings, and parentheses up to four deep.
_INSIDE = r'(?:"[^"]*"|[^()"]|\({}\))*+'
_LOCATION = re.compile(
    rf" loc\({_INSIDE.format(_INSIDE.format(_INSIDE.format(_INSIDE.format(''))))}\)"
)


class Type(NamedTuple):
    shape: tuple[int, ...]  # empty for a scalar; a descriptor's is its block's
    element: str  # such as i32, bf16 or !tt.ptr<f32>


@dataclass
class Region:
    arguments: list[tuple[str, Type]] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str  # without its dialect
    results: list[str]
    operands: list[str]
    types: list[Type]  # all that follow its colon; the last is usually the result's
    text: str  # all that follows the results
    regions: list[Region] = field(default_factory=list)

    def find(self, pattern):
        """The pattern's first group in the operation's text, or None."""
        match = re.search(pattern, self.text)
        return match and match[1]

    @property
    def keyword(self):
        """The word after the name, such as a comparison's predicate."""
        return self.text.split()[1].rstrip(",")


def is_float(element):
    return element.startswith(("f", "bf"))


def pointee(element):
    return element.removeprefix("!tt.ptr<").removesuffix(">")


def without_locations(text):
    lines = [line.strip() for line in text.splitlines() if line and not line.startswith("#")]
    return _LOCATION.sub("", "\n".join(lines))


def _parse_type(text):
    shape = tuple(int(size) for size in re.findall(r"(\d+)x", text))
    if text.startswith("!tt.tensordesc"):
        return Type(shape, DESCRIPTOR)
    return Type(shape, re.fullmatch(rf"(?:tensor<(?:\d+x)*)?({_POINTER}|\w+)>?", text)[1])


def types_in(text):
    return [_parse_type(each) for each in re.findall(_TYPE, text)]


def arguments_in(text):
    return [(name, _parse_type(kind)) for name, kind in re.findall(f"({NAME}): ({_TYPE})", text)]


def _parse_line(line):
    if line.startswith("^"):
        return Operation("label", [], [], [], line)
    assigned, _, text = line.partition(" = ") if line.startswith("%") else ("", "", line)
    results = []
    for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", assigned):
        results += [f"{name}#{number}" for number in range(int(count))] if count else [name]
    name = re.match(r'"?([\w.]+)', text)[1].removeprefix("llvm.").partition(".")[2]
    without_attributes = re.sub(r"\{[^{}]*\}", "", text)
    types = types_in(without_attributes.partition(" : ")[2])
    # PTX names its registers as the IR names its values.
    outside_strings = re.sub(r'"[^"]*"', "", text)
    return Operation(name, results, re.findall(NAME, outside_strings), types, text)


def _parse_region(lines):
    """Reads lines up to the one that closes the region. Returns the region, and that line."""
    region = Region()
    for line in lines:
        if line.startswith("}"):
            return region, line
        if line.startswith("^") and not region.operations:
            region.arguments = arguments_in(line)
            continue
        operation = _parse_line(line)
        region.operations.append(operation)
        while line.endswith("{"):  # as does "} else {"
            inner, line = _parse_region(lines)
            operation.regions.append(inner)
    return region, ""


def parse_kernel(text):
    """Returns the kernel's function. The text must have no locations."""
    top, _ = _parse_region(iter(text.splitlines()))
    functions = top.operations[0].regions[0].operations
    if len(functions) != 1:
        raise NotImplementedError("softcard has no functions that are not inlined")
    return functions[0]
