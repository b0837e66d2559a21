"""Replaces each of torch's CUDA kernels by its CPU kernel on the same memory.

Allocation and views stay torch's own.
"""

import ctypes
import warnings
from functools import cache, partial

import torch

from tests.softcard import aten_costs, cublas, regions, settings, work
from tests.softcard.host_views import CPU, BelowTorch, view_of
from tests.softcard.regions import READ, WRITE, extent
from tests.softcard.vendor import STAND_INS

# Operators whose names begin so launch no kernel.
LEFT_TO_TORCH = (
    "empty",
    "resize",
    "_resize",
    "set_",
    "_reshape_alias",
    "_efficientzerotensor",
    "_nested",
    "_sparse",
)
LEFT_TO_TORCH += ("_local_scalar_dense", "record_stream", "is_set_to", "is_pinned", "_pin_memory")
LEFT_TO_TORCH += ("_fused_sdp_choice", "_use_cudnn")
# The host needs their result, or its size.
WAITING = {
    "nonzero",
    "masked_select",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
    "equal",
}
INDEXING = {"index", "_index_put_impl_"}
META = torch.device("meta")
_libraries = []  # The kernels stay registered while their library lives.


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _mapped(function, value):
    """Applies the function to a value, or to each one in its lists, tuples and dicts."""
    if isinstance(value, list | tuple):
        return [_mapped(function, each) for each in value]
    if isinstance(value, dict):
        return {name: _mapped(function, each) for name, each in value.items()}
    return function(value)


def _on_host(value):
    if isinstance(value, torch.Tensor):
        # A CPU scalar is read at the launch.
        return view_of(value) if value.is_cuda else value.clone()
    if isinstance(value, torch.device):
        return CPU
    return None if isinstance(value, torch.Generator) else value


def _empty_like_on(device, value):
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    return device if isinstance(value, torch.device) else value


def _zeros_like_on(device, value):
    made = _empty_like_on(device, value)
    if isinstance(made, torch.Tensor) and device != META:
        made.untyped_storage().fill_(0)
    return made


def _current_stream(device):
    return torch._C._cuda_getCurrentRawStream(device.index)


def _drawing_from(generator, function):
    """Seeds the function from the card's generator when it runs, so a replay draws as a launch."""

    def draw(*args, **kwargs):
        generator.set_offset(generator.get_offset() + 4)
        seed = (generator.initial_seed() * 1000003 + generator.get_offset()) % 2**63
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return function(*args, **kwargs)

    return draw


class Computation:
    """One call's arithmetic, on host views alone, so that a graph may keep it.

    The CPU kernel writes in place to the arguments that the operator writes. What it allocates is
    copied to `outputs`.
    """

    def __init__(self, function, args, kwargs):
        self.function = function
        self.args = _mapped(_on_host, args)
        self.kwargs = _mapped(_on_host, kwargs)
        # Pairs of a result's number, and the views of the device tensors that stand for it.
        self.outputs = []
        self.results = None  # computed early, and not yet copied
        self.skipped = False
        self.workspace = None

    def compute(self):
        return self.function(*self.args, **self.kwargs)

    def keep_only_small_copies(self):
        """Of a list of copies, makes those that would be made alone, such as a batch's indices."""
        pairs = zip(*self.args[:2], strict=True)
        small = [pair for pair in pairs if settings.computes(extent(pair[0]), pair)]
        if small:
            self.args[:2] = map(list, zip(*small, strict=True))
            self.skipped = False

    def run(self):
        if self.workspace:
            cublas.scribble(self.workspace)
        if self.results is None and self.skipped:
            return
        if self.results is not None and not self.outputs:
            return
        with BelowTorch():
            results = self.compute() if self.results is None else self.results
            for number, views in self.outputs:
                for view, made in zip(views, _tensors_in([results[number]]), strict=True):
                    view.copy_(made)


class Operator:
    """The CUDA kernel of one overload of an aten operator.

    A launch needs its results' shapes at once. Outside a capture it gets them by computing the
    results there and then. In a capture the inputs have no values yet, so it tries the operator on
    stand-ins. It then allocates the results through torch's real allocator, and submits a
    `Computation` that fills them.
    """

    def __init__(self, full_name):
        self.name, _, overload = full_name.partition(".")
        self.op = getattr(getattr(torch.ops.aten, self.name), overload or "default")
        self.stand_in = STAND_INS.get(full_name)
        self.is_random = (
            torch.Tag.nondeterministic_seeded in self.op.tags and "attention" not in self.name
        )
        schema = self.op._schema
        self.argument_names = [argument.name for argument in schema.arguments]
        aliased = [argument for argument in schema.arguments if argument.alias_info]
        self.written = [argument.name for argument in aliased if argument.alias_info.is_write]
        # For each result, the name of the argument that it is, or None for a new one.
        self.result_names = []
        for result in schema.returns:
            alias = result.alias_info and result.alias_info.before_set
            same = [
                argument.name for argument in aliased if argument.alias_info.before_set == alias
            ]
            self.result_names.append(same[0] if same else None)

    def on_cpu(self, *args, **kwargs):
        """Returns a sequence of the results, however many there are."""
        try:
            results = (self.stand_in or self.op)(*args, **kwargs)
        except RuntimeError as error:
            if "Expected a value of type 'Tensor'" not in str(error):
                raise
            # A wrapped number arrives as a Python one.
            results = self.op.overloadpacket(*args, **kwargs)
        return [results] if len(self.result_names) == 1 else results or []

    def results_of_stand_ins(self, computation, size):
        """Returns results of the right shapes.

        The meta device is slow to start, and the CPU is slow for large tensors.
        """

        def attempt(device):
            stand_in = partial(_zeros_like_on, device)
            return self.on_cpu(
                *_mapped(stand_in, computation.args), **_mapped(stand_in, computation.kwargs)
            )

        suits_cpu = size < settings.SMALL and size > 0 and not self.is_random
        first, second = (CPU, META) if suits_cpu else (META, CPU)
        try:
            return attempt(first)
        except (NotImplementedError, RuntimeError, IndexError):
            return attempt(second)

    def device_of(self, tensors):
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        if self.name not in INDEXING:
            devices |= {tensor.device for tensor in tensors if not tensor.is_cuda and tensor.dim()}
        if len(devices) > 1:
            names = sorted(map(str, devices))
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.name} found {names}"
            )
        return devices.pop() if devices else torch.device("cuda", torch.cuda.current_device())

    def makes_the_host_wait(self, named):
        if self.name == "repeat_interleave":
            return named.get("output_size") is None
        if self.name not in INDEXING:
            return self.name in WAITING
        indices = _tensors_in(named["indices"])
        if not all(index.is_cuda for index in indices):
            return True
        values = named.get("values")
        is_masked_fill = values is not None and values.numel() == 1 and not values.is_cuda
        return any(index.dtype == torch.bool for index in indices) and not is_masked_fill

    def launch(self, args, kwargs):
        named = dict(zip(self.argument_names, args, strict=False)) | kwargs
        inputs = _tensors_in(named.values())
        device = self.device_of(inputs)
        stream = _current_stream(device)
        host_waits = self.makes_the_host_wait(named)
        if host_waits:
            work.wait_for(stream, self.name)

        function = self.on_cpu
        if self.is_random:
            function = _drawing_from(
                named.get("generator") or torch.cuda.default_generators[device.index], function
            )
        computation = Computation(function, args, kwargs)
        input_size = sum(map(extent, inputs))
        empty_outs = [name for name in self.written if _is_empty_tensor(kwargs.get(name))]
        if not work.capturing(stream) and (host_waits or settings.computes(input_size)):
            results = computation.results = computation.compute()
        elif empty_outs or None in self.result_names:
            results = self.results_of_stand_ins(computation, input_size)

        returned = []
        for number, name in enumerate(self.result_names):
            if name is None:
                returned.append(_mapped(partial(_empty_like_on, device), results[number]))
            elif name in empty_outs:
                returned.append(named[name].resize_(results[number].shape))
            else:
                returned.append(named[name])
                continue
            computation.outputs.append(
                (number, [view_of(tensor) for tensor in _tensors_in(returned[-1:])])
            )

        outputs = _tensors_in([named.get(name) for name in self.written]) + _tensors_in(returned)
        size = max(input_size, sum(map(extent, outputs)))
        computation.skipped = not settings.computes(size, inputs + outputs)
        if computation.skipped:
            _keep_large_blocks_off_the_heap()
            if self.name == "_foreach_copy_":
                computation.keep_only_small_copies()
            if not host_waits:
                computation.results = None  # Copying a large result would take the host's memory.
        touched = regions.of_tensors(READ, inputs) + regions.of_tensors(WRITE, outputs)
        if self.name in cublas.PRODUCTS:
            computation.workspace, _owner = cublas.fetch_workspace()
            if computation.workspace:
                touched += regions.of_bytes(WRITE, computation.workspace, cublas.SCRIBBLED_BYTES)
        measure = partial(aten_costs.of_operator, self, named, returned)
        work.submit("aten", self.name, stream, computation.run, touched, measure=measure)
        return returned[0] if len(returned) == 1 else tuple(returned) or None


@cache
def _keep_large_blocks_off_the_heap():
    """Between a capture's many small nodes, freed stand-ins would leave gigabytes of holes."""
    ctypes.CDLL(None).mallopt(-3, settings.SMALL // 8)  # M_MMAP_THRESHOLD


def _is_empty_tensor(value):
    return isinstance(value, torch.Tensor) and not value.numel()


_operator = cache(Operator)


def _launch(full_name, *args, **kwargs):
    with BelowTorch():
        return _operator(full_name).launch(args, kwargs)


def _copy_on_host(target, source):
    with BelowTorch():
        target.copy_(source.clone())


def _copy(target, source, non_blocking=False):
    with BelowTorch():
        if not isinstance(source, torch.Tensor):
            source = torch.tensor(source, device=CPU)
        if source.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        if not target.numel():
            return target
        stream = _current_stream(target.device if target.is_cuda else source.device)
        on_host = [tensor for tensor in (target, source) if not tensor.is_cuda]
        if on_host and work.capturing(stream) and not on_host[0].is_pinned():
            raise RuntimeError(
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture "
                "unless the CPU tensor is pinned"
            )
        views = []
        touched = []
        for access, tensor in (WRITE, target), (READ, source):
            if tensor.is_cuda or tensor.is_pinned():
                views.append(view_of(tensor))
                touched += regions.of_tensor(access, tensor)
            else:
                views.append(tensor.detach())
        copied = settings.computes(extent(target), [target, source])
        run = partial(_copy_on_host, *views) if copied else work.do_nothing
        measure = partial(aten_costs.of_copy, target, source)
        work.submit("aten", "copy_", stream, run, touched, measure=measure)
    if on_host and not non_blocking:
        work.wait_for(stream, "a blocking copy between host and device")
    return target


def _sleep(cycles):
    work.submit("aten", "sleep", torch.cuda.current_stream().cuda_stream, work.do_nothing, [])


def _is_view(qualified_name):
    name, _, overload = qualified_name.partition(".")
    arguments = torch._C._get_schema(name, overload).arguments
    return any(argument.alias_info and not argument.alias_info.is_write for argument in arguments)


def _no_profiler(*arguments, **options):
    # CUPTI would look for the real driver, and may crash.
    raise RuntimeError("softcard has no profiler")


def install():
    torch.autograd.profiler._prepare_profiler = _no_profiler
    torch.cuda._sleep = _sleep
    library = torch._C._dispatch_library("IMPL", "aten", "")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its kernels are being replaced.
        for qualified_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = qualified_name.partition("::")
            if (
                namespace == "aten"
                and not name.startswith(LEFT_TO_TORCH)
                and not _is_view(qualified_name)
            ):
                library.impl(name, "CUDA", partial(_launch, name))
        library.impl("copy_", "CUDA", _copy)
