"""Runs a Triton kernel's arithmetic, once Triton's real launcher has called the driver."""

import ctypes
import hashlib
import os
import pickle
import struct
import tempfile
from array import array
from functools import cache, cached_property, partial
from pathlib import Path

from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel

from tests.softcard import ir, regions, settings, tally, work
from tests.softcard.accesses import accesses_of
from tests.softcard.building import BUILT
from tests.softcard.library import native
from tests.softcard.translate import translate

TRANSLATIONS = BUILT / "kernels"
FIRST_KERNEL_ARGUMENT = (
    9  # A launcher's call begins with the grid, the stream, the function, metadata and hooks.
)
DESCRIPTOR_RANK = 5
TMA_UNIT_BYTES = 16
ROUTER = "_router_fwd_kernel"
EMULATED_LINK = "_emulated_collective_kernel"  # It moves floats as integers.
_load = CompiledKernel._init_handles
_launch = CudaLauncher.__call__


@cache
def _translator_version():
    sources = [
        Path(__file__).with_name(name).read_bytes()
        for name in ("ir.py", "assembler.py", "translate.py")
    ]
    return b"".join([*sources, native.soft_loop_names()])


def _translated(text):
    text = ir.without_locations(text)
    path = TRANSLATIONS / hashlib.sha1(text.encode() + _translator_version()).hexdigest()
    if path.exists():
        return pickle.loads(path.read_bytes())
    program = translate(text)
    TRANSLATIONS.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=TRANSLATIONS, delete=False) as file:
        pickle.dump(program, file)
    os.replace(file.name, path)
    return program


def _flattened(kind, value):
    """Returns the arguments as the kernel takes them.

    There are no constants, and a descriptor's sizes and strides come after it.
    """
    if isinstance(kind, tuple):
        return [leaf for pair in zip(kind, value, strict=True) for leaf in _flattened(*pair)]
    if kind == "constexpr":
        return []
    return [value, *value.shape, *value.strides] if kind.startswith("tensordesc") else [value]


def _packed(element, value):
    """An argument as the machine holds it, in whole words of 8 bytes."""
    if element == ir.DESCRIPTOR:
        unused = [0] * (DESCRIPTOR_RANK - len(value.shape))
        return struct.pack(
            "11q", value.base.data_ptr(), *value.shape, *unused, *value.strides, *unused
        )
    if ir.is_float(element):
        return struct.pack("d" if element == "f64" else "f4x", value)
    number = value.data_ptr() if hasattr(value, "data_ptr") else int(value)
    return struct.pack("Q", number % 2**64)


def _storages(arguments):
    found = []
    for value in arguments:
        is_descriptor = hasattr(value, "block_shape")
        tensor = getattr(value, "base", value)  # Triton's wrappers of a tensor have one too.
        if hasattr(tensor, "untyped_storage"):
            storage = tensor.untyped_storage()
            overhang = -storage.nbytes() % TMA_UNIT_BYTES if is_descriptor else 0
            found += regions.of_bytes(
                regions.ARGUMENT, storage.data_ptr(), storage.nbytes() + overhang
            )
    return found


def _argument_at(path, arguments):
    for index in path:
        arguments = arguments[index]
    return arguments


def _even_routing(named):
    """Stands in for the router where no values are computed: the experts take turns."""
    experts = named["experts"]
    choices = array("h", range(named["E"])) * (experts.numel() // named["E"] + 1)
    return partial(ctypes.memmove, experts.data_ptr(), choices.tobytes(), experts.nbytes)


class SimulatedKernel:
    """A compiled kernel's IR, translated at its first launch, and what it was specialised for."""

    def __init__(self, source, text):
        self.source = source
        self.name = source.name
        self.text = text
        self.follows_addresses_in_memory = "int_to_ptr" in text
        self.multiplies = "tt.dot" in text

    @cached_property
    def accesses(self):
        return accesses_of(self.text)

    @cached_property
    def program(self):
        return _translated(self.text)

    @cached_property
    def makes_indices(self):
        """Whether it works on integers alone. Other kernels' costs may depend on its results."""
        parameters = ir.arguments_in(ir.parse_kernel(ir.without_locations(self.text)).text)
        elements = [ir.pointee(kind.element) for _, kind in parameters]
        others = [each for each in elements if ir.is_float(each) or each == ir.DESCRIPTOR]
        return not others and not self.follows_addresses_in_memory and self.name != EMULATED_LINK

    def check_specialisation(self, arguments):
        for path, constant in self.source.constants.items():
            given = _argument_at(path, arguments)
            if getattr(given, "value", given) != getattr(constant, "value", constant):
                raise RuntimeError(
                    f"softcard: {self.name} was built for {constant!r}, and launched with {given!r}"
                )
        for path, attributes in self.source.attrs.items():
            for attribute, divisor in attributes:
                given = _argument_at(path, arguments)
                number = given.data_ptr() if hasattr(given, "data_ptr") else given
                if attribute == "tt.divisibility" and number % divisor:
                    raise RuntimeError(f"softcard: {self.name} was built for aligned arguments")

    def submit(self, grid, stream, arguments):
        self.check_specialisation(arguments)
        named = dict(zip(self.source.signature, arguments, strict=True))
        arguments = _flattened(tuple(self.source.signature.values()), arguments)
        storages = _storages(arguments)
        run = work.do_nothing
        if settings.computes_values() or (tally.is_counting() and self.makes_indices):
            words = [
                _packed(*pair) for pair in zip(self.program.parameters, arguments, strict=True)
            ]
            run = partial(
                self.run, b"".join([struct.pack("3q", *grid), *words]), work.packed(storages)
            )
        elif tally.is_counting() and self.name == ROUTER:
            run = _even_routing(named)
        measure = partial(self.measure, named)
        work.submit("triton", self.name, stream, run, storages, measure=measure)

    def measure(self, named):
        from tests.softcard import kernel_costs  # It imports torch, and Triton alone does not.

        leaves = [
            (name, leaf)
            for name, kind in self.source.signature.items()
            for leaf in _flattened(kind, named[name])
        ]
        return kernel_costs.of_kernel(self, named, leaves)

    def run(self, inputs, storages):
        setup, body, arena_bytes, _ = self.program
        checks = settings.on_races() != "off"
        fault = native.soft_run_kernel(
            setup, len(setup), body, len(body), inputs, len(inputs), arena_bytes, checks
        )
        if fault:
            raise RuntimeError(f"softcard: {fault.decode()} in {self.name}")
        if native.soft_programs_race():
            work.complain(f"a race between the programs of {self.name}")
        if not self.follows_addresses_in_memory and not native.soft_kernel_stayed_within(
            storages, len(storages)
        ):
            work.complain(f"{self.name} reaches outside its arguments")


def _load_and_remember(kernel):
    _load(kernel)
    if not hasattr(kernel._run, "simulated"):
        kernel._run.simulated = SimulatedKernel(kernel.src, kernel.asm["ttir"])


def _launch_and_compute(launcher, *arguments):
    _launch(launcher, *arguments)
    launcher.simulated.submit(arguments[:3], arguments[3], arguments[FIRST_KERNEL_ARGUMENT:])


def install():
    CompiledKernel._init_handles = _load_and_remember
    CudaLauncher.__call__ = _launch_and_compute
