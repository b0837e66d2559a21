"""Finds in a kernel's IR which arguments it reads and writes, by tracing pointers to their origin.

An origin is a parameter's number, or `STORED` for an address that was loaded from memory.
"""

import re
from typing import NamedTuple

from tests.softcard import ir

STORED = "stored"
READING = {"load", "descriptor_load", "atomic_rmw", "atomic_cas", "descriptor_reduce"}
WRITING = {"store", "descriptor_store", "atomic_rmw", "atomic_cas", "descriptor_reduce"}
YIELDING = {"yield", "condition"}


class Accesses(NamedTuple):
    read: set[int]
    written: set[int]
    # For each element of a tile, the bytes that go through `STORED` addresses on the dearest path.
    stored_bytes: int


class _Tracer:
    """Walks a kernel once, and keeps the origins of each value."""

    def __init__(self, function):
        parameters = ir.arguments_in(function.text)
        self.origins = {name: {number} for number, (name, _) in enumerate(parameters)}
        self.read = set()
        self.written = set()

    def of(self, *names):
        return set().union(*(self.origins.get(name, ()) for name in names))

    def region(self, region):
        """Returns its `stored_bytes`."""
        return sum(map(self.operation, region.operations))

    def operation(self, op):
        if op.regions:
            return self.control_flow(op)
        if op.name in READING | WRITING:
            return self.access(op)
        if op.name == "int_to_ptr":
            origins = {STORED}
        elif op.name == "addptr":
            origins = self.of(op.operands[0])
        else:
            origins = self.of(*op.operands)
        self.origins.update(dict.fromkeys(op.results, origins))
        return 0

    def control_flow(self, op):
        for name, start in re.findall(f"({ir.NAME}) = ({ir.NAME})", op.text):
            self.origins[name] = self.of(start)
        results = [set() for _ in op.results]
        dearest = 0
        carried = []  # from a `while`'s condition to its body
        for region in op.regions:
            for (name, _), origins in zip(region.arguments, carried, strict=False):
                self.origins[name] = origins
            dearest = max(dearest, self.region(region))
            for last in region.operations[-1:]:
                if last.name in YIELDING:
                    passed = last.operands[1:] if last.name == "condition" else last.operands
                    carried = [self.of(name) for name in passed]
                    for result, origins in zip(results, carried, strict=False):
                        result |= origins
        self.origins.update(zip(op.results, results, strict=True))
        return dearest

    def access(self, op):
        origins = self.of(op.operands[0])
        self.origins.update(dict.fromkeys(op.results, frozenset()))
        if op.name in READING:
            self.read |= origins - {STORED}
        if op.name in WRITING:
            self.written |= origins - {STORED}
        pointers = op.types[0]
        if STORED not in origins or not pointers.shape:
            return 0
        return int(re.search(r"\d+", pointers.element)[0]) // 8


def accesses_of(text):
    function = ir.parse_kernel(ir.without_locations(text))
    tracer = _Tracer(function)
    stored_bytes = tracer.region(function.regions[0])
    return Accesses(tracer.read, tracer.written, stored_bytes)
