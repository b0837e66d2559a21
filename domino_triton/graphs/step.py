"""Captures a steady-state step into a CUDA graph, on all ranks together."""

import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

from ..planning.passes import tensors_in
from ..scheduler.capturing import collecting_effects
from ..scheduler.collectives import TIMEOUT
from ..scheduler.hazards import in_settings
from ..sharding.all_ranks import host_peers
from .capture import capture_graph, prepare_stream, release_before_shutdown
from .deadline import Deadline
from .host_state import CarriedGradients, DeviceRates, Participants, StaticGradients

WARM_UP = 2  # eager steps before a capture; the second shows that nothing changes any more


def graphed(step: Callable[..., Any], timeout: float = TIMEOUT) -> "Graphed":
    """Wraps a training step so that, after two ordinary calls, it is captured once and replayed.

    Tensors go in and come out, detached. Python values are frozen, apart from the learning rates
    of optimizers that can keep theirs on the device. When any rank's shapes, arguments, mode or
    frozen parameters differ from the capture, all ranks run that call eagerly; if the change
    lasts, they capture again. On a CPU the step just runs.

    Every rank must wrap and call its step together. A replay that takes over `timeout` seconds
    ends the process.
    """
    if timeout <= 0:
        raise ValueError(f"timeout={timeout} is not a positive number of seconds")
    peers = host_peers(timeout).group if torch.cuda.is_available() else None
    return Graphed(step, timeout, peers)


class Graphed:
    """A step that is replayed from one CUDA graph. See `graphed`.

    A call's signature is its arguments' shapes and Python values, and the participants' state.

    Phases:
        warm-up   The first `WARM_UP` calls run eagerly, and show who takes part.
        no GPU    The first call touched no card, so `stream` is None and the function just runs.
        steady    Before each later call the ranks vote. They replay if every rank's signature is
                  its capture's, capture anew if every rank's is that of its previous call, and
                  otherwise run eagerly.

    State:
        peers   A gloo group of the ranks that vote, or None for a rank alone.
        stream  Eager calls and captures run on it. Set it before the first call to share one.
        pool    None, or torch's handle of a pool to share with graphs that never run at once.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        timeout: float = TIMEOUT,
        peers: dist.ProcessGroup | None = None,
    ) -> None:
        self.function = function
        self.timeout = timeout
        self.peers = peers
        self.participants = Participants()
        self.stream: torch.cuda.Stream | None = None
        self.pool: Any = None
        self.calls = 0
        self.replays = 0
        self._carried = CarriedGradients(self.participants)
        self._capture: _CapturedStep | None = None
        self._deadline: Deadline | None = None
        self._last_replay: torch.cuda.Event | None = None
        self._previous_signature: Any = None
        release_before_shutdown(self)

    @property
    def captured(self) -> bool:
        return self._capture is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        if self.calls > 1 and self.stream is None:
            return self.function(*args, **kwargs)

        self._carried.before_call()
        leaves, structure = pytree.tree_flatten((args, kwargs))
        described = [(t.shape, t.dtype) if isinstance(t, Tensor) else t for t in leaves]
        signature = [structure, described, self.participants.state()]
        steady = self.calls > WARM_UP and signature == self._previous_signature
        fits = self._capture is not None and signature == self._capture.signature
        self._previous_signature = signature
        if self.calls > WARM_UP:
            fits, steady = self._true_on_all_ranks(fits, steady)

        if fits:
            return self._replay(leaves)
        if steady:
            self._capture_anew((args, kwargs), signature)
            return self._replay(leaves)
        if self.captured or self.calls == 10 * WARM_UP:
            warnings.warn(
                "a graphed step ran eagerly: on some rank its shapes, Python values, mode, "
                "frozen parameters or optimizer settings changed",
                stacklevel=2,
            )
        return self.eagerly(*args, **kwargs)

    def eagerly(self, *args: Any, **kwargs: Any) -> Any:
        """Takes one real step outside the graph.

        It runs on the capture's stream, to which autograd's nodes get tied.
        """
        if self._last_replay is not None:
            self._last_replay.synchronize()  # So every rank sees the errors that the replay found.
            self._last_replay = None
        first = self.calls <= 1 and self.stream is None
        if first and torch.cuda.is_initialized():
            self.stream = torch.cuda.Stream()
        if self.stream is None:
            return self.function(*args, **kwargs)

        caller = torch.cuda.current_stream()
        device = self.stream.device
        if not first:
            args, kwargs = _map_tensors(lambda t: t.to(device, non_blocking=True), (args, kwargs))
        # The last warm-up runs with no hooks, as the capture will, so that torch.compile has
        # nothing left to compile.
        watching = nullcontext() if self.calls == WARM_UP else self.participants.watching()
        prepare_stream(self.stream, with_autograd=True)
        try:
            with torch.cuda.stream(self.stream), watching, collecting_effects():
                outputs = _map_tensors(Tensor.detach, self.function(*args, **kwargs))
        finally:
            caller.wait_stream(self.stream)
        self._carried = CarriedGradients(self.participants)

        if first:
            touched = [*tensors_in((args, kwargs, outputs)), *self.participants.parameters]
            if not any(tensor.is_cuda for tensor in touched):
                self.stream = None
        return outputs

    def release(self) -> None:
        """Frees the graph and its memory. Later calls capture anew."""
        if self._capture is not None:
            torch.cuda.synchronize()
            self._capture.graph.reset()
            self._capture = None
            self._last_replay = None

    def _capture_anew(self, arguments: Any, signature: Any) -> None:
        assert self.stream is not None
        if self.stream.device.type == "cuda":
            for hazard in in_settings(self.peers is not None):
                warnings.warn(str(hazard), stacklevel=3)
        self.release()
        self._capture = _CapturedStep(self, arguments, signature)
        self._deadline = Deadline(self.timeout, self.stream.device)
        weakref.finalize(self._capture, self._deadline.close)

    def _replay(self, leaves: list[Any]) -> Any:
        assert self._capture is not None and self._deadline is not None
        outputs = self._capture.replay(leaves)
        self.replays += 1
        self._last_replay = torch.cuda.current_stream().record_event()
        what = f"the collectives in its replay of step {self.calls}"
        self._deadline.watch(self._last_replay, what)
        return outputs

    def _true_on_all_ranks(self, *votes: bool) -> list[bool]:
        tally = torch.tensor(votes, dtype=torch.uint8, device="cpu")
        if self.peers is not None:
            try:
                dist.all_reduce(tally, dist.ReduceOp.MIN, self.peers)
            except RuntimeError as error:
                error.add_note(f"while waiting for the other ranks to begin step {self.calls}")
                raise
        return tally.bool().tolist()


class _CapturedStep:
    """A step's graph, with the tensors that it reads and writes.

    `effects` are what the step did on the host and handed to `on_replay`.
    """

    def __init__(self, step: Graphed, arguments: Any, signature: Any) -> None:
        assert step.stream is not None
        device = step.stream.device
        self.signature = signature
        self.inputs = _map_tensors(lambda t: t.detach().to(device, copy=True), arguments)
        step.participants.before_capture()
        self.rates = DeviceRates(step.participants, device)
        self.gradients = StaticGradients(step.participants)

        prepare_stream(step.stream, with_autograd=True)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # A capture cannot take back what eager steps have left there.
        args, kwargs = self.inputs
        with (
            self.rates.swapped_in(),
            self.gradients.watching(),
            collecting_effects() as self.effects,
            capture_graph(step.stream, step.pool) as self.graph,
        ):
            self.outputs = _map_tensors(Tensor.detach, step.function(*args, **kwargs))

    def replay(self, leaves: list[Any]) -> Any:
        """Takes the step on these flattened arguments, and returns copies of its outputs."""
        for static, given in zip(pytree.tree_leaves(self.inputs), leaves, strict=True):
            if isinstance(static, Tensor):
                static.copy_(given.detach(), non_blocking=True)
        for effect in self.effects:
            effect()
        self.rates.before_replay()
        self.gradients.before_replay()
        self.graph.replay()
        self.gradients.after_replay()
        return _map_tensors(Tensor.clone, self.outputs)


def _map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, tree)
