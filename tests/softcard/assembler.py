"""Lays out a kernel's values and writes its instructions, for native/machine.h's machine."""

import struct
from array import array
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import NamedTuple

from tests.softcard.ir import DESCRIPTOR, is_float
from tests.softcard.library import native

# native/machine.cpp has the same jumps and header.
JUMP = -1
JUMP_UNLESS = -2
PROGRAM_IDS_OFFSET = 0
GRID_OFFSET = 24
HEADER_BYTES = 48
DESCRIPTOR_WORDS = 11  # its base, five sizes and five strides
CACHE_LINE = 64
NARROW_INTEGERS = ("i1", "i8", "i16")


def held_as(element):
    """The type that holds an element in the arena."""
    if is_float(element):
        return "f64" if element == "f64" else "f32"
    return "i32" if element in (*NARROW_INTEGERS, "i32") else "i64"


class Value(NamedTuple):
    offset: int  # in the arena
    shape: tuple[int, ...]  # A descriptor's is its block's.
    element: str

    @property
    def size(self):
        return DESCRIPTOR_WORDS if self.element == DESCRIPTOR else prod(self.shape)

    @property
    def held(self):
        return held_as(self.element)

    @property
    def itemsize(self):
        return 8 if self.held in ("i64", "f64") else 4

    @property
    def strides(self):
        return [prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]

    def part(self, first, size):
        """So many of its elements, in place."""
        return Value(self.offset + first * self.itemsize, (size,), self.element)


class Program(NamedTuple):
    setup: bytes  # instructions that run once for a launch
    body: bytes  # and those that run for each of its programs
    arena_bytes: int
    parameters: list[str]  # their element types


@cache
def _opcodes():
    return {name: opcode for opcode, name in enumerate(native.soft_loop_names().decode().split())}


class Assembler:
    """Gives each value its own part of the arena, and appends instructions to the kernel's body.

    Parameters must be made first, since a launch copies its arguments to the arena's start.
    Constants go to the setup. A jump names a label, which may be any hashable value and may be
    placed later; `finish` fills the targets in.
    """

    def __init__(self):
        self.arena_bytes = HEADER_BYTES
        self.parameters = []
        self.setup = []
        self.body = []
        self.code = self.body
        self.labels = {}
        self.jumps = []  # pairs of a target's place in the body, and its label

    def parameter(self, shape, element):
        value = Value(self.arena_bytes, shape, element)
        self.parameters.append(element)
        self.arena_bytes += 8 * value.size
        return value

    def new(self, shape, element):
        value = Value(0, tuple(shape), element)
        size = value.size * value.itemsize
        offset = self.arena_bytes + -self.arena_bytes % min(
            CACHE_LINE, 1 << (size - 1).bit_length()
        )
        self.arena_bytes = offset + size
        return value._replace(offset=offset)

    def emit(self, loop, *operands):
        """Each operand is a value, a number, or None for a value that is absent."""
        if loop not in _opcodes():
            raise NotImplementedError(f"softcard's machine has no instruction {loop}")
        self.code += [_opcodes()[loop], len(operands)]
        for operand in operands:
            if operand is None:
                self.code.append(-1)
            else:
                self.code.append(operand.offset if isinstance(operand, Value) else operand)

    def apply(self, loop, element, *inputs, out=None):
        """An elementwise loop, whose result is returned as it is: see `rounded`."""
        out = out or self.new(inputs[0].shape, element)
        unused = [inputs[0]] * (3 - len(inputs))
        self.emit(loop, out.size, out, *inputs, *unused)
        return out

    def rounded(self, value):
        """Brings a new value of a narrow type into that type's range and precision, in place."""
        if value.element != value.held and value.itemsize == 4:
            self.apply(f"round.{value.element}", value.element, value, out=value)
        return value

    def gather(self, source, shape, steps, out=None):
        """A value of the given shape, each of whose axes moves through the source by its step."""
        out = out or self.new(shape, source.element)
        axes = [(size, step) for size, step in zip(shape, steps, strict=True) if size > 1] or [
            (1, 0)
        ]
        self.emit(
            f"strided_copy.{source.itemsize}",
            out,
            source,
            len(axes),
            *[word for axis in axes for word in axis],
        )
        return out

    def copy(self, source, out=None):
        return self.gather(
            source, [source.size], [1], out or self.new(source.shape, source.element)
        )

    def splat(self, scalar, shape):
        return self.gather(scalar, shape=[prod(shape)], steps=[0])._replace(shape=tuple(shape))

    def assign(self, targets, sources):
        """Copies all at once, so a source may be another of the targets."""
        pairs = [
            pair for pair in zip(targets, sources, strict=True) if pair[0].offset != pair[1].offset
        ]
        overwritten = {target.offset for target, _ in pairs}
        pairs = [
            (target, self.copy(source) if source.offset in overwritten else source)
            for target, source in pairs
        ]
        for target, source in pairs:
            self.copy(source, target)

    @contextmanager
    def in_setup(self):
        self.code = self.setup
        yield
        self.code = self.body

    def constant(self, shape, element, number):
        value = self.new(shape, element)
        if is_float(element):
            bits = int.from_bytes(struct.pack("d" if element == "f64" else "f", number), "little")
        else:
            bits = number
        with self.in_setup():
            self.emit(f"fill.{value.itemsize}", value.size, value, (bits + 2**63) % 2**64 - 2**63)
            return self.rounded(value)

    def place(self, label):
        self.labels[label] = len(self.body)

    def jump(self, label, unless=None):
        self.jumps.append((len(self.body) + 2, label))
        self.body += [JUMP, 1, None] if unless is None else [JUMP_UNLESS, 2, None, unless.offset]

    def finish(self):
        for place, label in self.jumps:
            self.body[place] = self.labels[label]
        setup, body = (array("q", code).tobytes() for code in (self.setup, self.body))
        return Program(setup, body, self.arena_bytes, self.parameters)
