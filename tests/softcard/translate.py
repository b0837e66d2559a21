"""Translates a kernel's Triton IR into instructions for the card's machine."""

import re

from tests.softcard import ir
from tests.softcard.assembler import GRID_OFFSET, PROGRAM_IDS_OFFSET, Assembler, Value, held_as

# Operations that are the machine's loops under other names.
SYNONYMS = {
    "precise_divf": "divf",
    "precise_sqrt": "sqrt",
    "fabs": "absf",
    "fmod": "remf",
    "divide": "divf",
}
UNSIGNED = {
    "divui",
    "remui",
    "shrui",
    "maxui",
    "minui",
    "mulhiui",
    "extui",
    "uitofp",
    "ult",
    "ule",
    "ugt",
    "uge",
}
CASTS = {
    "extsi",
    "extui",
    "trunci",
    "extf",
    "truncf",
    "sitofp",
    "uitofp",
    "fptosi",
    "fptoui",
    "fp_to_fp",
}
NEEDS_NO_ROUNDING = {"andi", "ori", "xori"}
TERMINATORS = {"yield", "condition", "reduce.return", "scan.return"}
IGNORED = {"barrier", "print"}
# native/loads_and_stores.cpp has the same numbers.
UPDATES = {
    "exch": 0,
    "add": 1,
    "fadd": 1,
    "max": 2,
    "min": 3,
    "umax": 4,
    "umin": 5,
    "and": 6,
    "or": 7,
    "xor": 8,
}
JUNK = -12345  # what a masked load gives if it has no `other`
TF32_BITS = 0xFFFFE000
END = "end"  # the label after the last instruction


def _stored(element):
    """The type's name in the machine's loads and stores."""
    if element.startswith("!"):
        return "i64"
    return "i8" if element == "i1" else element


def _stored_bytes(element):
    return int(re.search(r"\d+", _stored(element))[0]) // 8


class Translator:
    """Walks a kernel's operations, and keeps the value that each name of the IR stands for.

    The method `op_NAME` translates the operation NAME. It takes the operation and its operands'
    values, and returns its result, a list of several, or None. An operation with no method is the
    machine's elementwise loop of that name. A value is written only by the operation that makes it,
    so reshapes and the like share their operand's array.

    The IR's combining functions, in reductions and scans, work on scalars. Here they work on
    `lanes` pairs at once.
    """

    def __init__(self):
        self.machine = Assembler()
        self.values = {}
        self.lanes = None
        self.clock = 0

    def kernel(self, function):
        for name, kind in ir.arguments_in(function.text):
            self.values[name] = self.machine.parameter(*kind)
        self.region(function.regions[0])
        self.machine.place(END)
        return self.machine.finish()

    def region(self, region, arguments=()):
        """Returns the values that the region yields."""
        for (name, _), value in zip(region.arguments, arguments, strict=True):
            self.values[name] = value
        for op in region.operations:
            if op.name in TERMINATORS:
                return self.operands(op)
            if op.name not in IGNORED:
                self.operation(op)
        return []

    def operands(self, op):
        values = [self.values[name] for name in op.operands]
        if self.lanes is None:
            return values
        return [
            value if value.size == self.lanes else self.machine.splat(value, [self.lanes])
            for value in values
        ]

    def operation(self, op):
        if self.lanes is not None and op.regions:
            raise NotImplementedError(
                "softcard has no control flow in a reduction's or a scan's function"
            )
        method = self.cast if op.name in CASTS else getattr(self, f"op_{op.name}", self.elementwise)
        # The text of a loop names its own variables too.
        results = method(op) if op.name in ("for", "while") else method(op, *self.operands(op))
        results = [results] if isinstance(results, Value) else results or []
        self.values.update(zip(op.results, results, strict=True))
        divisor = op.find(r"tt\.divisibility = dense<(\d+)>")
        if divisor and results[0].size == 1:
            self.machine.emit(f"check_multiple.{results[0].held}", results[0], int(divisor))

    # Arithmetic.

    def without_sign(self, value):
        if value.element in ("i8", "i16"):
            return self.machine.apply(f"unsigned.{value.element}", "i32", value)
        return value

    def compute(self, name, *inputs):
        name = SYNONYMS.get(name, name)
        first = inputs[0]
        if name in UNSIGNED:
            inputs = [self.without_sign(value) for value in inputs]
        out = self.machine.apply(f"{name}.{first.held}", first.element, *inputs)
        return out if name in NEEDS_NO_ROUNDING else self.machine.rounded(out)

    def elementwise(self, op, *inputs):
        if not inputs or any(value.shape != inputs[0].shape for value in inputs):
            raise NotImplementedError(f"softcard does not know this operation: {op.text}")
        return self.compute(op.name, *inputs)

    def op_select(self, op, condition, if_true, if_false):
        if condition.size != if_true.size:
            condition = self.machine.splat(condition, [if_true.size])
        out = self.machine.new(if_true.shape, if_true.element)
        return self.machine.apply(
            f"select.{out.held}", out.element, condition, if_true, if_false, out=out
        )

    def op_clampf(self, op, x, low, high):
        larger, smaller = (
            ("maximumf", "minimumf") if "propagateNan = all" in op.text else ("maxnumf", "minnumf")
        )
        return self.compute(smaller, self.compute(larger, x, low), high)

    def op_cmpi(self, op, *inputs):
        if op.keyword in UNSIGNED:
            inputs = [self.without_sign(value) for value in inputs]
        return self.machine.apply(f"{op.keyword}.{inputs[0].held}", "i1", *inputs)

    op_cmpf = op_cmpi

    def op_elementwise_inline_asm(self, op, *inputs):
        # Each later place that reads the clock finds that any wait is over.
        if "%globaltimer" in op.text:
            self.clock += 2**60
            return self.machine.constant((), "i64", self.clock)
        if "tanh.approx" not in op.text:
            raise NotImplementedError(f"softcard does not know this PTX: {op.text}")
        return self.compute("tanh", *inputs)

    def op_extern_elementwise(self, op, *inputs):
        name = op.find(r'symbol = "__nv_(?:fast_f?(?=divide)|fast_)?(\w+)"')
        return self.compute(name.removesuffix("f") if inputs[0].held == "f32" else name, *inputs)

    def cast(self, op, value):
        if "rounding = rtz" in op.text:
            raise NotImplementedError("softcard rounds only to the nearest")
        element = op.types[-1].element
        source = value.held
        if op.name in UNSIGNED:
            value = self.without_sign(value)
            source = source.replace("i", "u")
        elif value.element == "i1":
            value = self.machine.apply("signed.i1", "i32", value)
        elif op.name == "fptoui":
            value = self.machine.apply(f"to_i64.{source}", "i64", value)
            source = "i64"
        return self.machine.rounded(
            self.machine.apply(f"to_{held_as(element)}.{source}", element, value)
        )

    def reinterpreted(self, value, element):
        if ir.is_float(value.element) and value.element != value.held:
            value = self.machine.apply(f"encode.{value.element}", "i32", value)
        if ir.is_float(element) and element != held_as(element):
            return self.machine.apply(f"decode.{element}", element, value)
        return value._replace(element=element)

    def op_bitcast(self, op, value):
        return self.reinterpreted(value, op.types[-1].element)

    op_int_to_ptr = op_bitcast
    op_ptr_to_int = op_bitcast

    def op_dot(self, op, a, b, addend):
        if len(a.shape) != 2 or a.held != "f32":
            raise NotImplementedError(
                "softcard multiplies only matrices of floats of up to 32 bits"
            )
        sizes = [a.shape[0], b.shape[1], a.shape[1]]
        out = self.machine.copy(addend)
        terms_per_total = op.find(r"maxNumImpreciseAcc = (\d+)")
        if a.element.startswith("f8") and terms_per_total:
            self.machine.emit("hopper_fp8_dot", out, a, b, *sizes, int(terms_per_total))
        elif a.element == "f32" and op.find(r"inputPrecision = (\w+)") == "tf32":
            self.machine.emit("dot", out, self.cut_to_tf32(a), self.cut_to_tf32(b), *sizes)
        else:
            self.machine.emit("dot", out, a, b, *sizes)
        return self.machine.rounded(out)

    def cut_to_tf32(self, value):
        return self.machine.apply(
            "andi.i32", "f32", value, self.machine.constant(value.shape, "i32", TF32_BITS)
        )

    # Values from nothing.

    def op_constant(self, op):
        shape, element = op.types[-1] if op.types else ((), "i1")
        literal = op.find(r"constant (?:\{.*\} )?(?:dense<)?([^> ]+)")
        if literal in ("true", "false"):
            return self.machine.constant(shape, element, int(literal == "true"))
        if not ir.is_float(element):
            return self.machine.constant(shape, element, int(literal))
        if not literal.startswith("0x"):
            return self.machine.constant(shape, element, float(literal))
        bits = self.machine.constant(shape, f"i{8 * _stored_bytes(element)}", int(literal, 16))
        with self.machine.in_setup():
            return self.reinterpreted(bits, element)

    def op_poison(self, op):
        return self.machine.constant(*op.types[-1], JUNK)

    def op_make_range(self, op):
        out = self.machine.new(*op.types[-1])
        with self.machine.in_setup():
            self.machine.emit("count_up", out.size, out, int(op.find(r"start = (-?\d+)")))
        return out

    def op_get_program_id(self, op):
        return Value(PROGRAM_IDS_OFFSET + 8 * "xyz".index(op.keyword), (), "i32")

    def op_get_num_programs(self, op):
        return Value(GRID_OFFSET + 8 * "xyz".index(op.keyword), (), "i32")

    # Shapes.

    def op_reshape(self, op, value):
        return value._replace(shape=op.types[-1].shape)

    op_expand_dims = op_reshape

    def op_unsplat(self, op, value):
        return value._replace(shape=())

    def op_splat(self, op, scalar):
        return self.machine.splat(scalar, op.types[-1].shape)

    def op_broadcast(self, op, value):
        steps = [
            stride if size > 1 else 0
            for size, stride in zip(value.shape, value.strides, strict=True)
        ]
        return self.machine.gather(value, op.types[-1].shape, steps)

    def op_trans(self, op, value):
        order = [int(axis) for axis in op.find(r"array<i32: ([\d, ]+)>").split(",")]
        return self.machine.gather(
            value, op.types[-1].shape, [value.strides[axis] for axis in order]
        )

    def op_split(self, op, pairs):
        return [
            self.machine.gather(pairs.part(half, 1), pairs.shape[:-1], pairs.strides[:-1])
            for half in (0, 1)
        ]

    def op_cat(self, op, first, second):
        out = self.machine.new([2 * first.size], first.element)
        self.machine.copy(first, out.part(0, first.size))
        self.machine.copy(second, out.part(first.size, second.size))
        return out

    def op_join(self, op, first, second):
        pairs = self.machine.gather(
            self.op_cat(op, first, second), [first.size, 2], [1, first.size]
        )
        return pairs._replace(shape=(*first.shape, 2))

    # Global memory.

    def op_addptr(self, op, pointers, offsets):
        step = _stored_bytes(ir.pointee(pointers.element))
        return self.machine.apply(
            f"advance_by_{step}.{offsets.held}", pointers.element, pointers, offsets
        )

    def op_load(self, op, pointers, mask=None, other=None):
        out = self.machine.new(pointers.shape, ir.pointee(pointers.element))
        if mask is not None and other is None:
            other = self.machine.constant(out.shape, out.element, JUNK)
        self.machine.emit(f"load.{_stored(out.element)}", out.size, pointers, mask, out, other)
        return out

    def op_store(self, op, pointers, values, mask=None):
        self.machine.emit(f"store.{_stored(values.element)}", values.size, pointers, mask, values)

    def op_atomic_rmw(self, op, pointers, values, mask=None):
        old = self.machine.new(values.shape, values.element)
        loop = f"atomic.{_stored(values.element)}"
        self.machine.emit(loop, values.size, pointers, mask, values, old, UPDATES[op.keyword])
        return old

    def through_descriptor(self, op, descriptor, corner, tile, update=None):
        axes = [word for axis in zip(descriptor.shape, corner, strict=True) for word in axis]
        self.machine.emit(
            f"{op.name}.{_stored(tile.element)}",
            tile.size,
            descriptor,
            tile,
            update,
            len(corner),
            *axes,
        )

    def op_descriptor_load(self, op, descriptor, *corner):
        out = self.machine.new(*op.types[-1])
        self.through_descriptor(op, descriptor, corner, out)
        return out

    def op_descriptor_store(self, op, descriptor, *rest):
        *corner, tile = rest
        self.through_descriptor(op, descriptor, corner, tile)

    def op_descriptor_reduce(self, op, descriptor, *rest):
        *corner, tile = rest
        self.through_descriptor(op, descriptor, corner, tile, UPDATES[op.keyword])

    # Reductions and scans. They move their axis to the front, so that each step combines two
    # unbroken runs.

    def axis_first(self, value, axis):
        length = value.shape[axis]
        inner = value.strides[axis]
        return self.machine.gather(
            value, [length, value.size // length // inner, inner], [inner, length * inner, 1]
        )

    def combine(self, op, lefts, rights):
        self.lanes = lefts[0].size
        results = self.region(op.regions[0], [*lefts, *rights])
        self.lanes = None
        return results

    def op_reduce(self, op, *inputs):
        """As a tree: each step combines the first half with the second."""
        axis = int(op.find(r"axis = (\d+)"))
        shape = inputs[0].shape
        totals = inputs if axis == 0 else [self.axis_first(value, axis) for value in inputs]
        while totals[0].size > inputs[0].size // shape[axis]:
            half = totals[0].size // 2
            lefts = [total.part(0, half) for total in totals]
            rights = [total.part(half, half) for total in totals]
            totals = self.combine(op, lefts, rights)
        return [total._replace(shape=shape[:axis] + shape[axis + 1 :]) for total in totals]

    def op_scan(self, op, *inputs):
        """Scans by doubling: each step combines an element with the one `distance` before it."""
        axis = int(op.find(r"axis = (\d+)"))
        size = inputs[0].size
        length = inputs[0].shape[axis]
        inner = inputs[0].strides[axis]
        totals = [self.axis_first(value, axis) for value in inputs]
        distance = size // length
        while distance < size:
            earlier = [total.part(0, size - distance) for total in totals]
            later = [total.part(distance, size - distance) for total in totals]
            if "reverse = true" in op.text:
                earlier, later = later, earlier
            results = [self.machine.copy(result) for result in self.combine(op, earlier, later)]
            self.machine.assign(later, results)
            distance *= 2
        shape = [size // length // inner, length, inner]
        steps = [inner, size // length, 1]
        return [
            self.machine.gather(total, shape, steps)._replace(shape=inputs[0].shape)
            for total in totals
        ]

    # Control flow.

    def variables(self, text):
        """Makes a variable for each `%name = %start` of a loop."""
        made = []
        for name, start in re.findall(f"({ir.NAME}) = ({ir.NAME})", text):
            self.values[name] = self.machine.copy(self.values[start])
            made.append(self.values[name])
        return made

    def op_for(self, op):
        end, step = (self.values[name] for name in op.operands[2:4])
        index, *carried = self.variables(op.text)
        top = object()
        done = object()
        self.machine.place(top)
        self.machine.jump(done, unless=self.machine.apply(f"slt.{index.held}", "i1", index, end))
        self.machine.assign(carried, self.region(op.regions[0]))
        self.machine.apply(f"addi.{index.held}", index.element, index, step, out=index)
        self.machine.jump(top)
        self.machine.place(done)
        return carried

    def op_while(self, op):
        carried = self.variables(op.text)
        top = object()
        done = object()
        self.machine.place(top)
        condition, *passed = self.region(op.regions[0])
        self.machine.jump(done, unless=condition)
        self.machine.assign(carried, self.region(op.regions[1], passed))
        self.machine.jump(top)
        self.machine.place(done)
        return passed

    def op_if(self, op, condition):
        results = [self.machine.new(*kind) for kind in ir.types_in(op.text.partition("->")[2])]
        otherwise = object()
        done = object()
        self.machine.jump(otherwise, unless=condition)
        self.machine.assign(results, self.region(op.regions[0]))
        self.machine.jump(done)
        self.machine.place(otherwise)
        for region in op.regions[1:]:
            self.machine.assign(results, self.region(region))
        self.machine.place(done)
        return results

    def op_label(self, op):
        if ir.arguments_in(op.text):
            raise NotImplementedError("softcard has no branches with arguments")
        self.machine.place(op.find(r"(\^\w+)"))

    def op_br(self, op, *arguments):
        self.machine.jump(op.find(r"(\^\w+)"))

    def op_cond_br(self, op, condition, *arguments):
        if_true, if_false = re.findall(r"\^\w+", op.text)
        self.machine.jump(if_false, unless=condition)
        self.machine.jump(if_true)

    def op_return(self, op):
        self.machine.jump(END)

    def op_assert(self, op, conditions):
        self.machine.emit("check_assumption", conditions.size, conditions)

    def op_assume(self, op, conditions):
        self.op_assert(op, conditions)


def translate(text):
    """Returns the `Program` for a kernel's IR, which must have no locations."""
    return Translator().kernel(ir.parse_kernel(text))
