"""What a stack and a language model share: a module whose row of sublayers runs as planned programs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..graphs.replays import Replays
from ..planning.batch import HOLES
from ..planning.call import Call, Inputs
from ..planning.objective import LogProbability
from ..planning.overlap import Overlap
from ..planning.passes import Buffers
from ..planning.plans import RECOMPUTE
from ..planning.program import Program, Programs
from ..planning.rows import cut_chunks
from ..planning.setup import Setup
from ..planning.sublayer import Sublayer
from ..profiling.measure import blocking_requested, launches_requested
from ..scheduler.capturing import capturing, inside_graphed_step
from ..scheduler.collectives import emulating
from ..sharding.consistency import MESSAGES, Activity, check_consistency
from ..sharding.device_errors import DeviceErrors, ErrorKind, Messages
from ..sharding.module import ShardedModule
from ..sharding.ranks import Ranks
from ..sharding.record import owner_of
from ..tuning.cache import checks_are_on
from ..tuning.capture import can_capture, obstacle
from ..tuning.compiling import compile_ahead
from ..tuning.kernel_checks import KernelChecks, uncapturable_reference
from ..tuning.memory import PoolRoom
from ..tuning.plans import TrialLayers, TunedPlans
from ..tuning.replay_checks import ReplayChecks
from ..tuning.suites import choose_suites
from .autograd import Results, run_program
from .fp8 import use_fp8
from .structure import Structure

PRECISIONS = (None, "bf16", "fp8")


def _members(module: nn.Module, found: dict[int, Any]) -> dict[int, Any]:
    """Its parameters and modules by identity, without the names that make torch's walk a hundredth of a step."""
    for parameter in module._parameters.values():
        found[id(parameter)] = parameter
    for child in module._modules.values():
        if child is not None:
            found[id(child)] = None
            _members(child, found)
    return found


class PlannedModule(ShardedModule):
    """A subclass makes its sublayers, gives them to `arrange`, and in `forward` calls `describe`, `agree` and `run`."""

    def __init__(
        self,
        ranks: Ranks,
        overlap: Overlap | None,
        recompute: str | None,
        precision: str | None,
        graphs: bool,
        messages: Messages,
    ) -> None:
        super().__init__(ranks)
        if precision not in PRECISIONS:
            raise ValueError(f"precision={precision!r} is not 'fp8', 'bf16' or None")
        self._precision = precision
        if not (overlap is None or isinstance(overlap, Overlap)):
            raise TypeError(
                f"overlap={overlap!r} is not a dt.Overlap; None leaves the plan to the tuner"
            )
        if overlap and overlap.ctas and overlap.ctas not in ranks.capped:
            raise ValueError(
                f"ctas={overlap.ctas} is not available; it is 8 or 16, and needs NCCL with tp > 1 from dt.init"
            )
        self.overlap, self.sync, self.adapted = overlap, True, True
        self.recompute = None if recompute == "off" else recompute
        if self.recompute not in RECOMPUTE:
            raise ValueError(f"recompute={recompute!r} is not 'off', 'regather' or 'sublayers'")
        self.errors = DeviceErrors(
            {**MESSAGES, ErrorKind.HOLES: HOLES.format, **messages}, ranks.device
        )
        self.checked = ranks.device.type == "cuda" and checks_are_on()
        self.replay_checks = ReplayChecks(ranks, self.checked and not emulating())
        self.programs, self.replays = (
            Programs(),
            Replays(ranks, PoolRoom(ranks), self.replay_checks),
        )
        self.grouped: bool | None = (
            None  # see Call; the replicas settle it at their first call together
        )
        self.graphs = graphs
        self.program: Program | None = None  # of the latest call; print it to read the plan

    @property
    def precision(self) -> str | None:
        """Fixed when the module is built."""
        return self._precision

    @property
    def graphs(self) -> bool:
        """Whether calls that recur are replayed from CUDA graphs. Setting it to False frees those and their memory."""
        return self._graphs

    @graphs.setter
    def graphs(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"graphs={value!r} is not True or False")
        self._graphs = value
        if not value:
            self.replays.release()

    @cached_property
    def _capturable(self) -> bool:
        return can_capture(self.ranks, self.sublayers.values())

    def arrange(
        self,
        sublayers: Mapping[str, Sublayer],
        trial: Callable[[Sequence[Sublayer], str | None], TrialLayers | None],
    ) -> None:
        """`trial` gives the tuner layers like these."""
        self.sublayers, self.structure = sublayers, Structure(self)
        row = list(sublayers.values())
        if self.precision == "fp8":
            use_fp8(row[1:-1], self.ranks.device)
        self.tuned = TunedPlans(self.ranks, trial(row, self.precision), row)

    def restructure(self) -> None:
        """After a change of ours to its parameters. The programs so far would keep the old ones alive."""
        self.structure, self.programs, self.program = Structure(self), Programs(), None
        self.replays.forget()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients stay on this dp rank until a backward pass outside the block."""
        before, self.sync = self.sync, False
        try:
            yield
        finally:
            self.sync = before

    def finish_pending(self) -> None:
        super().finish_pending()
        self.errors.check()

    def make_room(self) -> None:
        if self.replays.tight:
            self.replays.release()

    def graph_state(self) -> tuple[Any, ...]:
        return self.sync, self.adapted, self.overlap, self.recompute, self.errors.pending()

    def adapter_parameters(self) -> Mapping[Tensor, Tensor | None]:
        """Each with the frozen one, if any, that is read in its place while the adapter is off."""
        return {}

    def _matmul_dtype(self, stored: torch.dtype) -> torch.dtype:
        kind = self.ranks.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else stored
        if self.precision == "bf16" and dtype == torch.float16:
            raise ValueError(
                "precision='bf16' contradicts the float16 of the parameters or of autocast; drop one"
            )
        return torch.bfloat16 if self.precision == "bf16" else dtype

    def describe(self, inputs: Inputs) -> Call:
        members, device, x = _members(self, {}), self.ranks.device, inputs.x
        parameters = tuple([member for member in members.values() if member is not None])
        if parameters[0].device != device:
            raise ValueError(
                f"the parameters are on {parameters[0].device}, but the mesh is on {device}"
            )
        stored, recording = parameters[0].dtype, torch.is_grad_enabled()
        resting = {} if self.adapted else self.adapter_parameters()
        return Call(
            size=inputs.rows.size,
            objective=inputs.objective,
            router_logits=inputs.router_logits,
            input_gradient=recording and x is not None and x.requires_grad,
            dtype=self._matmul_dtype(stored),
            residual_dtype=stored if x is None else x.dtype,
            choices=tuple([sublayer.choices() for sublayer in self.sublayers.values()]),
            parameters=parameters,
            identities=tuple(members),
            stored_dtypes=tuple([p.dtype for p in parameters]),
            trainable=tuple(
                [
                    recording and p.requires_grad and not (resting and p in resting)
                    for p in parameters
                ]
            ),
            owners=tuple(map(owner_of, parameters)),
            adapted=self.adapted,
            overlap=self.overlap,
            recompute=self.recompute,
            graphed=inside_graphed_step(),
            blocking=blocking_requested(),
        )

    def agree(
        self, call: Call, fault: Tensor | None, count: Tensor | None = None
    ) -> tuple[Any, Any]:
        """Records the worst fault, and returns it with the summed count: over dp, if this call involves dp anyway.

        Any other call is this replica's own affair, as when one generates text alone.
        """
        for sublayer in self.sublayers.values():
            sublayer.check()
        labelled, learns = isinstance(call.objective, LogProbability), any(call.trainable)
        if self.ranks.dp.size > 1 and (
            labelled
            or (learns and self.training and self.sync)
            or any(owner and owner.stale for owner in call.owners)
        ):
            activity = Activity.LABELLED if labelled else Activity.FORWARD
            if learns and not self.sync:
                activity = Activity.UNSYNCED
            fault = self.errors.none if fault is None else fault
            count = self.errors.none if count is None else count
            fault, count, graphs = check_consistency(
                self.ranks.dp, activity, fault, count, self.graphs
            )
            if self.grouped is None and not call.graphed:
                self.grouped = self.ranks.tp.nccl and self.ranks.dp.nccl and bool(graphs)
        if fault is not None:
            self.errors.record(fault, wait=not torch.is_grad_enabled())
        return fault, count

    def run(self, call: Call, inputs: Inputs) -> Results:
        if call.graphed and self.ranks.pp.size > 1:
            raise ValueError(
                "dt.graphed does not capture a pipeline's step; call the schedule without it"
            )
        if call.graphed and (reason := uncapturable_reference()):
            raise ValueError(f"{reason}; take the step without dt.graphed, or with --no-graph")
        if call.graphed and not capturing():
            self.replays.release()  # The step's own graph will need that memory.
        captured = self.graphs and not call.graphed and self._capturable
        if self.grouped and not call.graphed:
            call = replace(call, grouped=True)
        if call.overlap is None:
            call = self.tuned.planned(call, inputs.rows, captured)
        self.program = self.programs.get(call, self._build)
        replays = self.replays if captured and not (capturing() or launches_requested()) else None
        return run_program(self.program, inputs, lambda: self.sync, replays, self._prepare)

    def _prepare(self, program: Program, sources: Buffers) -> None:
        """Before the first call of each kind. A trial pass would run the user's own modules, so those get none."""
        if (
            not program.first_of_its_kind
            or self.ranks.device.type != "cuda"
            or program.call.blocking
            or capturing()
        ):
            return
        self.replays.release()
        if all(sublayer.capturable for sublayer in self.sublayers.values()):
            compile_ahead(program, sources)
        if (
            program.call.graphed
            and self.checked
            and not obstacle(self.ranks, self.sublayers.values())
        ):
            self.replay_checks.check_alone(program, sources)
        program.first_of_its_kind = False

    def _build(self, call: Call) -> Program:
        assert call.overlap is not None
        self.structure.check(self)
        checks = KernelChecks(self.ranks, self.checked)
        kernels, unbudgeted = map(
            checks.watched, choose_suites(call.overlap, self.ranks, borrows=not call.graphed)
        )
        resting = {} if call.adapted else self.adapter_parameters()
        setup = Setup(
            call=call,
            ranks=self.ranks,
            overlap=call.overlap,
            chunks=cut_chunks(call.size, self.ranks.tp.size, call.overlap),
            kernels=kernels,
            unbudgeted=unbudgeted,
            names={parameter: name for name, parameter in self.named_parameters()},
            watch_launch=checks.watch_launch,
            stand_ins={
                parameter: frozen for parameter, frozen in resting.items() if frozen is not None
            },
        )
        return Program(setup, self.sublayers)
