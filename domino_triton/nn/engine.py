"""The engine: runs a list of sublayers on a batch, with their collectives hidden.

`dt.nn.Stack` holds one, and so does every model's decoder.
"""

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graphs.capture import capture_obstacle
from ..graphs.replay_checks import ReplayChecks
from ..graphs.replays import Replays
from ..graphs.trial import keeping_nothing
from ..kernels.suite import KernelSuite, triton_suite
from ..planning.batch import HOLES
from ..planning.cache import checks_are_on
from ..planning.call import Call, Inputs
from ..planning.host_memory import Slabs
from ..planning.memory import peak_memory
from ..planning.op_context import module_buffer
from ..planning.overlap import Overlap
from ..planning.passes import Buffers
from ..planning.program import Program, Programs
from ..planning.rows import cut_chunks, linked_chunks
from ..planning.setup import Setup
from ..planning.sublayer import Sublayer
from ..profiling.measure import blocking_requested, launches_requested
from ..progress import show_progress
from ..scheduler.capturing import capturing, inside_graphed_step
from ..scheduler.collectives import emulating
from ..sharding.consistency import MESSAGES, Activity, check_consistency
from ..sharding.device_errors import DeviceErrors, ErrorKind, Messages
from ..sharding.own_parameters import own_parameters
from ..sharding.ranks import Ranks
from ..sharding.record import owner_of
from ..sharding.weight_ring import RingBucket
from ..tuning.compiling import compile_ahead
from ..tuning.kernel_checks import KernelChecks, uncapturable_reference
from ..tuning.plans import TrialLayers, TunedPlans
from ..tuning.suites import choose_suites
from .autograd import Outputs, run_program
from .fp8 import use_fp8
from .options import EngineOptions
from .structure import Structure
from .weight_groups import shard_weights

# Gives the tuner new layers like these sublayers, in this precision.
MakeTrial = Callable[[Sequence[Sublayer], str | None], TrialLayers | None]


class EngineResults(NamedTuple):
    """What a call has computed. Each output is a tuple of its chunks, [chunk rows, ...] each."""

    outputs: list[tuple[Tensor, ...]]  # the last sublayer's
    side_outputs: list[tuple[Tensor, ...]]  # any sublayer's, in the sublayers' order
    error: Any  # the worst error code of the ranks that took part, or None if none can arise
    label_count: Any  # summed over the dp replicas, for a call with labels


class Engine:
    """Runs sublayers as planned programs.

    State:
        options             May change between calls, by `configure`.
        sync                False inside `no_sync()`, where gradients stay on this dp rank.
        adapter_enabled     False while an adapter is switched off.
        adapter_parameters  Each of an adapter's, with the frozen one (or None) that is read in
                            its place while the adapter is off.
        programs            A cache with a program for each kind and size of call.
        program             The latest call's. Print it to read the plan.
        replays             The CUDA graphs of calls that have recurred.
        slabs               The host memory for offloaded activations.
        errors              What the device has found wrong with a batch. A later call raises it.
        grouped             Whether dp collectives travel in a few NCCL groups, as replays need.
                            None until the replicas have made a call together.

    `module` is the `nn.Module` that users see, and the sublayers must be inside it. `layers`
    holds them in order, by name; the first and the last "layer" are the model's two ends.
    """

    def __init__(
        self,
        module: nn.Module,
        layers: Sequence[Mapping[str, Sublayer]],
        ranks: Ranks,
        options: EngineOptions,
        make_trial: MakeTrial,
    ) -> None:
        self._module = weakref.ref(module)  # So that dropping the module frees its graphs at once.
        self.ranks = ranks
        self.sublayers: dict[str, Sublayer] = {}
        self.layer_starts: list[int] = []
        for layer in layers:
            self.layer_starts.append(len(self.sublayers))
            self.sublayers.update(layer)
        self.options = self._available(options)
        self.sync = True
        self.adapter_enabled = True
        self.adapter_parameters: Mapping[Tensor, Tensor | None] = {}
        self.programs = Programs()
        self.program: Program | None = None
        # A meta tensor cannot be read, even to find that there is no error.
        error_device = torch.device("cpu") if ranks.device.type == "meta" else ranks.device
        self.errors = DeviceErrors({**MESSAGES, ErrorKind.HOLES: HOLES.format}, error_device)
        self.grouped: bool | None = None
        self.checked = ranks.device.type == "cuda" and checks_are_on()
        self.replays = Replays(ranks, ReplayChecks(ranks, self.checked and not emulating()))
        self.slabs = Slabs(ranks.device)
        self.structure = Structure(module)
        own_parameters(ranks).leave(self._sublayer_parameters())

        sublayers = list(self.sublayers.values())
        if options.precision == "fp8":
            use_fp8(sublayers[1:-1], ranks.device)
        trial = make_trial(sublayers, options.precision)
        self.tuned = TunedPlans(ranks, trial, sublayers[-1].hidden)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        """Gives a module's copy an engine with the same options, and no programs or graphs yet."""
        if self.options.shard_weights and self.ranks.dp.size > 1:
            raise TypeError(
                "a model with shard_weights=True cannot be copied; build another and load this "
                "one's state_dict(), or keep clones of its parameters"
            )
        twin = memo[id(self)] = copy.copy(self)
        twin._module = weakref.ref(copy.deepcopy(self.module, memo))
        for name in "sublayers", "adapter_parameters", "structure":
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        twin.sync = True
        twin.programs = Programs()
        twin.program = None
        twin.errors = DeviceErrors(self.errors.messages, self.errors.none.device)
        twin.replays = Replays(self.ranks, self.replays.checks)
        twin.slabs = Slabs(self.ranks.device)
        own_parameters(self.ranks).leave(memo.get(id(p), p) for p in self._sublayer_parameters())
        return twin

    def _sublayer_parameters(self) -> Iterator[Tensor]:
        return (p for sublayer in self.sublayers.values() for p in sublayer.own_parameters())

    def _module_buffers(self) -> dict[str, Tensor]:
        return {
            module_buffer(name, attribute): buffer
            for name, sublayer in self.sublayers.items()
            for attribute, buffer in sublayer.own_buffers().items()
        }

    @property
    def module(self) -> nn.Module:
        module = self._module()
        assert module is not None
        return module

    def run(
        self,
        inputs: Inputs,
        error: Tensor | None = None,
        label_count: Tensor | None = None,
    ) -> EngineResults:
        """Runs the forward pass, as one node of autograd's graph.

        `error` is the code of what the tp group has found wrong with the batch. A call with labels
        gives their `label_count`, and every dp replica must make it.
        """
        call, error, label_count = self.prepare(inputs, error, label_count)
        inputs = replace(inputs, error=error, label_count=label_count)
        outputs, side_outputs = self.launch(call, inputs)
        return EngineResults(outputs, side_outputs, error, label_count)

    def prepare(
        self,
        inputs: Inputs,
        error: Tensor | None,
        label_count: Tensor | None,
        hooked: int = 0,
    ) -> tuple[Call, Tensor | None, Tensor | None]:
        """Checks a call with the other ranks, and chooses its plan. See `check_consistency`."""
        self.errors.check()
        for sublayer in self.sublayers.values():
            sublayer.check()
        call = self.describe(inputs, labelled=label_count is not None)
        self._prepare_parameters(call)
        if self._involves_replicas(call):
            error, label_count = self._check_replicas(call, error, label_count, hooked)
        if error is not None:
            self.errors.record(error, wait=not torch.is_grad_enabled())

        if call.graphed:
            self._prepare_graphed_step()
        elif self.grouped:
            call = replace(call, grouped=True)
        if call.overlap is None:
            call = self.tuned.planned(
                call, inputs.rows, self.captures(call), partial(self._peak_on_device, inputs)
            )
        return call, error, label_count

    def launch(self, call: Call, inputs: Inputs) -> tuple[Outputs, Outputs]:
        """Runs a prepared call, and returns the last sublayer's outputs and the side outputs."""
        call = self._with_links(call, inputs)
        self.program = self.programs.get(call, self._build)
        replayed = self.captures(call) and not (capturing() or launches_requested())
        return run_program(
            self.program,
            inputs,
            lambda: self.sync,
            self.replays if replayed else None,
            self._before_first_call,
            # Whole sequences would not fill another number of rows.
            partial(self._resized, call, inputs) if inputs.rows.sequence is None else None,
        )

    def _with_links(self, call: Call, inputs: Inputs) -> Call:
        assert call.overlap is not None
        chunks = cut_chunks(call.size, self.ranks.tp.size, call.overlap)
        return replace(call, linked=linked_chunks(chunks, inputs.rows.sequence))

    def _resized(self, call: Call, inputs: Inputs, size: int) -> tuple[Program, Buffers]:
        """Returns the program for another number of rows, and these inputs cut or filled to it."""
        program = self.programs.get(replace(call, size=size), self._build)
        return program, program.sources_of(replace(inputs, dropout_key=0))  # So that none is drawn.

    def peak_memory(self, inputs: Inputs, overlap: Overlap) -> Counter[str]:
        """The most bytes that a training call would allocate under a plan, by use.

        Nothing is computed or sent; see planning/memory.py. A user's own module is not run either,
        and is taken to need as much as the average of the other sublayers.
        """
        call = self._with_links(replace(self.describe(inputs), overlap=overlap), inputs)
        self._prepare_ring(call)
        kernels = triton_suite()
        setup = self._setup(call, kernels, kernels, KernelChecks(self.ranks, False))
        ours = {name: each for name, each in self.sublayers.items() if each.capturable}
        program = Program(setup, ours, self.slabs)
        sources = program.sources_of(replace(inputs, dropout_key=0))  # So that none is drawn.
        # A real model must not keep made-up buffers for its next call. A meta model has no next
        # call, and what it keeps should count.
        with nullcontext() if self.ranks.device.type == "meta" else keeping_nothing():
            peak = peak_memory(program, sources)
        peak["activations"] = peak["activations"] * len(self.sublayers) // len(ours)
        return peak

    def configure(self, **changes: Any) -> None:
        """Changes options for later calls. `graphs=False` also frees the graphs' memory."""
        fixed = {"precision", "shard_weights", "whole_experts", "quantization_config"}
        for name in changes.keys() & fixed:
            raise AttributeError(f"{name} is fixed when a model is built; build another")
        self.options = self._available(replace(self.options, **changes))
        if not self.options.graphs:
            self.replays.release()
        if changes.get("offload") is False:
            self.replays.release()
            self.slabs.release()

    def shard_weights(self) -> None:
        """Shards any new weights over dp, if the options ask for that."""
        if self.options.shard_weights:
            sublayers = list(self.sublayers.values())
            edges = pairwise([*self.layer_starts, len(sublayers)])
            shard_weights([sublayers[start:stop] for start, stop in edges], self.ranks)

    def add_error_messages(self, messages: Messages) -> None:
        self.errors.messages = {**self.errors.messages, **messages}

    def forget_programs(self) -> None:
        """Call it after replacing parameters, which the programs so far would keep alive."""
        self.structure = Structure(self.module)
        self.programs = Programs()
        self.program = None
        self.replays.forget()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients stay on this dp rank until a backward pass outside the block."""
        before = self.sync
        self.sync = False
        own_parameters(self.ranks).gradients.unsynced += 1
        try:
            yield
        finally:
            self.sync = before
            own_parameters(self.ranks).gradients.unsynced -= 1

    def make_room(self) -> None:
        """Frees the graphs if memory is tight, before full tensors are gathered on the device."""
        if self.replays.tight:
            self.replays.release()

    def graph_state(self) -> tuple[Any, ...]:
        """The state on the host that a step under `dt.graphed` was captured with."""
        return (
            self.sync,
            self.adapter_enabled,
            self.options.overlap,
            self.options.recompute,
            self.options.offload,
            self.options.partial_sums,
            self.errors.pending(),
            [buffer.data_ptr() for buffer in self._module_buffers().values()],
        )

    def _peak_on_device(self, inputs: Inputs, overlap: Overlap) -> Counter[str]:
        peak = self.peak_memory(inputs, overlap)
        del peak["host"]
        return peak

    def _available(self, options: EngineOptions) -> EngineOptions:
        ctas = options.overlap and options.overlap.ctas
        if ctas and ctas not in self.ranks.capped:
            raise ValueError(
                f"ctas={ctas} is not available; it is 8 or 16, "
                "and needs NCCL with tp > 1 from dt.init"
            )
        return options

    def captures(self, call: Call) -> bool:
        """Whether such a call may be replayed from graphs of its own."""
        return not call.graphed and self.uses_graphs()

    def uses_graphs(self) -> bool:
        return self.options.graphs and self._capturable

    @cached_property
    def _capturable(self) -> bool:
        """Whether calls can be captured without being asked to. On a GPU, it says why not."""
        if self.ranks.device.type != "cuda":
            return False
        reason = self._capture_obstacle()
        if reason:
            show_progress(f"calls are launched op by op, and not replayed from graphs: {reason}")
        return reason is None

    def _capture_obstacle(self) -> str | None:
        return capture_obstacle(self.ranks, self.sublayers.values()) or uncapturable_reference()

    def _matmul_dtype(self, stored: torch.dtype) -> torch.dtype:
        kind = self.ranks.device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocast else self.options.compute_dtype(stored)
        if self.options.precision != "bf16":
            return dtype
        if dtype == torch.float16:
            raise ValueError(
                "precision='bf16' contradicts the float16 of the parameters or of autocast; "
                "drop one"
            )
        return torch.bfloat16

    def describe(self, inputs: Inputs, labelled: bool = False) -> Call:
        """Collects everything that selects a program."""
        members = _members(self.module, {})
        parameters = tuple([member for member in members.values() if member is not None])
        # One of ours, since a parameter that a user has attached may be of any type.
        first = next(self._sublayer_parameters())
        if first.device != self.ranks.device:
            raise ValueError(
                f"the parameters are on {first.device}, but the mesh is on {self.ranks.device}"
            )
        grad_enabled = torch.is_grad_enabled()
        trainable = [grad_enabled and parameter.requires_grad for parameter in parameters]
        if not self.adapter_enabled:
            trainable = [
                flag and parameter not in self.adapter_parameters
                for flag, parameter in zip(trainable, parameters, strict=True)
            ]
        buffers = self._module_buffers()
        x = inputs.x
        stored = first.dtype
        return Call(
            size=inputs.rows.size,
            shared=inputs.rows.shared,
            objective=inputs.objective,
            router_logits=inputs.router_logits,
            input_gradient=grad_enabled and x is not None and x.requires_grad,
            dtype=self._matmul_dtype(stored),
            residual_dtype=stored if x is None else x.dtype,
            choices=tuple([sublayer.choices() for sublayer in self.sublayers.values()]),
            parameters=parameters,
            module_buffers=buffers,
            identities=(*members, *map(id, buffers.values())),
            stored_dtypes=tuple([parameter.dtype for parameter in parameters]),
            trainable=tuple(trainable),
            owners=tuple(map(owner_of, parameters)),
            adapted=self.adapter_enabled,
            overlap=self.options.overlap,
            recompute=self.options.recompute,
            offload=self.options.offload,
            partial_sums=self.options.partial_sums,
            shard_weights=self.options.shard_weights and self.ranks.dp.size > 1,
            labelled=labelled,
            graphed=inside_graphed_step(),
            blocking=blocking_requested(),
        )

    def _prepare_parameters(self, call: Call) -> None:
        """Sees to a user's own parameters, and to the memory of sharded weights."""
        training = torch.is_grad_enabled() and self.module.training
        plain = [parameter for parameter in call.parameters if type(parameter) is nn.Parameter]
        own_parameters(self.ranks).before_call(self.module, plain, training or call.labelled)
        self._prepare_ring(call)

    def _prepare_ring(self, call: Call) -> None:
        if call.shard_weights:
            for owner in dict.fromkeys(call.owners):
                if isinstance(owner, RingBucket):
                    owner.prepare(call.differentiable)

    def _involves_replicas(self, call: Call) -> bool:
        """Whether the call has dp collectives. A replica may make any other call alone."""
        if self.ranks.dp.size == 1:
            return False
        reduces_gradients = any(call.trainable) and self.module.training and self.sync
        gathers_weights = call.shard_weights or any(owner and owner.stale for owner in call.owners)
        return call.labelled or reduces_gradients or gathers_weights

    def _check_replicas(
        self,
        call: Call,
        error: Tensor | None,
        label_count: Tensor | None,
        hooked: int,
    ) -> tuple[Tensor, Tensor]:
        """Checks that all replicas are in such a call. Returns their worst error and the total."""
        if any(call.trainable) and not self.sync:
            activity = Activity.UNSYNCED
        elif label_count is not None:
            activity = Activity.LABELLED
        else:
            activity = Activity.FORWARD
        error, total, any_graphs = check_consistency(
            self.ranks.dp,
            activity,
            self.errors.none if error is None else error,
            self.errors.none if label_count is None else label_count,
            self.options.graphs,
            hooked,
        )
        if self.grouped is None and not call.graphed:
            self.grouped = self.ranks.tp.nccl and self.ranks.dp.nccl and bool(any_graphs)
        return error, total

    def _prepare_graphed_step(self) -> None:
        if self.ranks.pp.size > 1:
            raise ValueError(
                "dt.graphed does not capture a pipeline's step; call the schedule without it"
            )
        reason = uncapturable_reference()
        if reason:
            raise ValueError(f"{reason}; take the step without dt.graphed, or with --no-graph")
        if not capturing():
            self.replays.release()  # The step's own graph will need that memory.

    def _before_first_call(self, program: Program, sources: Buffers) -> None:
        """Frees the pools, compiles and checks ahead, once for each kind of call."""
        if not program.first_of_its_kind or self.ranks.device.type != "cuda" or capturing():
            return
        self.replays.release()  # Nothing says yet that a call of this kind fits beside them.
        # A blocking call has the kernels of the call that it is compared with. A trial pass would
        # run the user's own modules, so a stack with any gets none.
        if not program.call.blocking and all(each.capturable for each in self.sublayers.values()):
            compile_ahead(program, sources)
            if program.call.graphed and self.checked and not self._capture_obstacle():
                self.replays.checks.check_for_graphed_step(program, sources)
        program.first_of_its_kind = False

    def _build(self, call: Call) -> Program:
        return Program(self.setup_for(call), self.sublayers, self.slabs)

    def setup_for(self, call: Call) -> Setup:
        """Chooses the kernels and the chunks for a call that has its plan's options."""
        assert call.overlap is not None
        checks = KernelChecks(self.ranks, self.checked)
        kernels, unbudgeted = choose_suites(
            call.overlap,
            self.ranks,
            borrows=not call.graphed,
            offloads_attention=call.offload and call.recompute != "sublayers",
        )
        return self._setup(call, checks.watched(kernels), checks.watched(unbudgeted), checks)

    def _setup(
        self,
        call: Call,
        kernels: KernelSuite,
        unbudgeted: KernelSuite,
        checks: KernelChecks,
    ) -> Setup:
        assert call.overlap is not None
        self.structure.check(self.module)
        switched_off = {} if call.adapted else self.adapter_parameters
        return Setup(
            call=call,
            ranks=self.ranks,
            overlap=call.overlap,
            chunks=cut_chunks(call.size, self.ranks.tp.size, call.overlap),
            layer_starts=frozenset(self.layer_starts),
            kernels=kernels,
            unbudgeted=unbudgeted,
            names={parameter: name for name, parameter in self.module.named_parameters()},
            watch_launch=checks.watch_launch,
            stand_ins={new: old for new, old in switched_off.items() if old is not None},
        )


def _members(module: nn.Module, found: dict[int, Any]) -> dict[int, Any]:
    """Maps the id of each parameter to it, and that of each submodule to None.

    torch's own walk also builds names, which would cost a hundredth of a step.
    """
    for parameter in module._parameters.values():
        found[id(parameter)] = parameter
    for child in module._modules.values():
        if child is not None:
            found[id(child)] = None
            _members(child, found)
    return found


class FromEngine:
    """An attribute of a module that stands for its engine's option or member of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.is_option = any(field.name == name for field in fields(EngineOptions))

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None:
            return self
        return getattr(module.engine.options if self.is_option else module.engine, self.name)

    def __set__(self, module: Any, value: Any) -> None:
        if not self.is_option:
            raise AttributeError(f"{self.name} cannot be set")
        module.engine.configure(**{self.name: value})


def engine_of(module: nn.Module) -> Engine | None:
    """The engine of a stack or a model, and None for any other module."""
    engine = getattr(module, "engine", None)
    return engine if isinstance(engine, Engine) else None


class GraphsAllowed:
    """Says when called whether some engines all use graphs. It keeps none of them alive."""

    def __init__(self, engines: Iterable[Engine | None]) -> None:
        self.references = [weakref.ref(engine) for engine in engines if engine]

    def __call__(self) -> bool:
        engines = [reference() for reference in self.references]
        return bool(engines) and all(engine and engine.uses_graphs() for engine in engines)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphsAllowed":
        return GraphsAllowed(copy.deepcopy(reference(), memo) for reference in self.references)
