"""The memory that a program needs, counted from its schedules.

A schedule says when each buffer is freed, and an op shows what it allocates by running. So nothing
here has a formula for a sublayer, a projection or a precision. `LiveBytes` counts storages:

    peak_memory    walks both passes on the meta device, where nothing is allocated or computed.
                   `--dry-run` prints it, and the tuner asks it whether memory is short.
    SavedBytes.of  counts the real buffers that a launched forward pass has left. A pool of
                   graphs takes its size from that.

Only the optimizer's state is in no schedule; see `state_to_come`.
"""

import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..kernels.launch import without_launches
from ..scheduler.collectives import without_communication
from ..scheduler.plan import DATA, Op, Schedule
from ..sharding.record import record_of
from ..sharding.sharded_tensor import local_of, local_shape
from .call import Call
from .host_memory import HostMemory
from .offload import HOST_MEMORY
from .passes import BackwardVariant, Buffers, tensors_in
from .program import Program
from .weight_cache import WeightCache

# Of the free memory. The rest is for the allocator's gaps and the user's own tensors.
USABLE_FRACTION = 0.85

Key = TypeVar("Key", bound=Hashable)


class LiveBytes(Generic[Key]):
    """Counts each storage once, under the key that it is first added with, until it is freed.

    State:
        now   The bytes that are alive, by key.
        peak  What `now` was when its total was largest.
    """

    def __init__(self) -> None:
        self.now = Counter[Key]()
        self.peak = Counter[Key]()
        self._storages: dict[int, weakref.ref[Any]] = {}

    def add(self, tensor: Tensor, key: Key, copies: int = 1) -> None:
        storage = tensor.untyped_storage()
        if id(storage) in self._storages:
            return
        size = copies * storage.nbytes()
        on_free = partial(self._remove, id(storage), key, size)
        self._storages[id(storage)] = weakref.ref(storage, on_free)
        self.now[key] += size
        if self.now.total() > self.peak.total():
            self.peak = self.now.copy()

    def _remove(self, identity: int, key: Key, size: int, reference: object) -> None:
        del self._storages[identity]
        self.now[key] -= size


@dataclass(frozen=True)
class SavedBytes:
    """What a forward pass of `size` tokens leaves for its backward pass, in bytes by lane."""

    size: int = 0
    fixed: Counter[str] = field(default_factory=Counter)  # such as casts of the weights
    growing: Counter[str] = field(default_factory=Counter)  # in step with the tokens

    @classmethod
    def of(cls, program: Program, buffers: Buffers) -> Self:
        """Counts what the pass has left in `buffers`, and the gradient of its main output."""
        schedule = program.forward()
        chunk_ops = [step.op for step in schedule.steps if step.op.chunk is not None]
        growing_names = {name for op in chunk_ops for name in op.writes}
        usual = BackwardVariant.usual(program)
        with_gradient = set(compress(program.outputs, usual.given if usual else ()))

        caching_ops = [step.op for step in schedule.steps if isinstance(step.op.run, WeightCache)]
        cached = {name for op in caching_ops for name in op.writes}

        live = LiveBytes[tuple[str, bool]]()
        for name in sorted(buffers.keys() & schedule.homes.keys() - cached):
            key = (schedule.homes[name], name in growing_names)
            for tensor in tensors_in(buffers[name]):
                live.add(tensor, key, copies=2 if name in with_gradient else 1)

        saved = cls(program.call.size)
        for (lane, grows), size in live.now.items():
            by_lane = saved.growing if grows else saved.fixed
            by_lane[lane] = size
        return saved

    def scaled_to(self, size: int) -> Counter[str]:
        """The bytes by lane for a pass of another size."""
        scaled = {lane: total * size // self.size for lane, total in self.growing.items()}
        return self.fixed + Counter(scaled)


def peak_memory(program: Program, sources: Buffers) -> Counter[str]:
    """The most bytes that a forward and a backward pass allocate at once, by use.

    The uses are "weights" (their casts), "gradients" (buckets on their way over dp), "logits"
    (whatever the head allocates) and "activations". The program must be on Triton's kernels, whose
    launchers make their outputs and temporaries as they do on a card. It may be on any device.
    No tensor changes and nothing is sent, so a rank can do this alone.

    What offloading takes of the host's memory is under "host".
    """
    forward = program.forward()
    variant = BackwardVariant.usual(program)
    assert variant is not None, "only a call that trains has a backward pass"
    backward = program.backward(variant.request).schedule

    walk = _MetaWalk(program)
    host = HostMemory(None)
    with torch.no_grad(), without_communication(), without_launches(), walk:
        buffers = walk.run(forward, program.weights | sources | {HOST_MEMORY: host})
        walk.use = "activations"
        incoming = {
            name: torch.empty_like(buffers[output]) if given else None
            for name, output, given in zip(
                program.incoming, program.outputs, variant.given, strict=True
            )
        }
        buffers = {name: buffers[name] for name in program.saved} | incoming
        del incoming
        walk.run(backward, buffers)
    return walk.live.peak + Counter(host=host.used)


def state_to_come(call: Call, torch_optimizer_copies: int = 2) -> float:
    """The bytes of gradients and of AdamW's moments that the first step has yet to allocate.

    It is a guess: a torch optimizer is taken to need so many copies of each parameter.
    """
    total = 0.0
    for parameter, owner in compress(
        zip(call.parameters, call.owners, strict=True), call.trainable
    ):
        record = record_of(parameter)
        if record.masters is None:
            size = local_of(parameter).nbytes
            if not record.stepped:
                total += torch_optimizer_copies * size
            if parameter.grad is None and owner is None:
                total += size
        elif record.masters.offloaded:
            continue  # Its slots on the card exist from the start.
        elif owner is not None and not getattr(record.masters.optimizer(), "state", None):
            total += 8 * local_shape(parameter).numel() / owner.peers.size
    return total


class _MetaWalk(TorchDispatchMode):
    """Runs a program's ops in the order in which the host launches them, and counts their memory.

    Inside it, every new tensor is on the meta device whatever it is made from, and writes in place
    are dropped. So ops may reach real weights and buckets, and leave them as they are.
    """

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.live = LiveBytes[str]()
        self.use = "activations"  # of what the current op allocates
        self._weights = set(program.weights)
        planner = program.planner
        heads = [planner.context(planner.last, chunk) for chunk in program.setup.chunks]
        self._head_inputs = {name for ctx in heads for name in (ctx.normed, ctx.picked)}

    def run(self, schedule: Schedule, buffers: Buffers) -> Buffers:
        """Consumes `buffers`, and returns those that the schedule keeps."""
        for step in schedule.steps:
            self.use = self._use_of(step.op)
            step.perform(buffers)
        return {name: buffers[name] for name in buffers.keys() & schedule.keep}

    def _use_of(self, op: Op) -> str:
        if op.lane == DATA:
            return "gradients"
        if op.inputs and self._weights.issuperset(op.inputs):
            return "weights"
        if self._head_inputs.isdisjoint(op.inputs):
            return "activations"
        return "logits"

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        schema = func._schema
        if schema.is_mutable and len(schema.returns) < 2:
            return kwargs.get("out", args[0]) if schema.returns else None

        kwargs = {name: _on_meta(value) for name, value in kwargs.items()}
        result = func(*map(_on_meta, args), **kwargs)
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor):
                self.live.add(each, self.use)
        return result


def _on_meta(argument: Any) -> Any:
    if isinstance(argument, Tensor) and not argument.is_meta:
        return torch.empty_like(argument, device="meta")
    if isinstance(argument, torch.device):
        return torch.device("meta")
    if isinstance(argument, list):
        return [_on_meta(each) for each in argument]
    return argument
