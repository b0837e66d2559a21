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

from ..scheduler.capturing import collecting_effects, keep_blas_workspaces_of_a_step, undisturbed
from ..scheduler.collectives import TIMEOUT, host_group
from ..scheduler.hazards import in_settings
from .deadline import Deadline
from .host_state import Gradients, Participants, Rates
from .shutdown import release_before_shutdown

WARM_UP = 2  # eager steps before a capture; the second shows that nothing changes any more


def _map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, tree)


class _Capture:
    def __init__(self, step: "Graphed", arguments: Any, signature: Any, pool: Any) -> None:
        assert step.stream is not None
        device = step.stream.device
        self.signature, self.graph = signature, torch.cuda.CUDAGraph()
        self.inputs = _map_tensors(lambda t: t.detach().to(device, copy=True), arguments)
        step.participants.before_capture()
        self.rates, self.gradients = Rates(step.participants, device), Gradients(step.participants)
        step.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(step.stream):
            keep_blas_workspaces_of_a_step()
        with (
            undisturbed(),
            self.rates.swapped_in(),
            self.gradients.watching(),
            collecting_effects() as self.effects,
            # thread_local: NCCL's watchdog, ours and NVML's sampler go on making calls meanwhile.
            torch.cuda.graph(self.graph, pool, step.stream, capture_error_mode="thread_local"),
        ):
            self.outputs = _map_tensors(
                Tensor.detach, step.function(*self.inputs[0], **self.inputs[1])
            )

    def replay(self, leaves: list[Any]) -> Any:
        for static, given in zip(pytree.tree_leaves(self.inputs), leaves, strict=True):
            if isinstance(static, Tensor):
                static.copy_(given.detach(), non_blocking=True)
        for effect in self.effects:
            effect()
        self.rates.push()
        self.gradients.before_replay()
        self.graph.replay()
        self.gradients.after_replay()
        return _map_tensors(Tensor.clone, self.outputs)


class Graphed:
    """See `graphed`. `peers` is a gloo group of the ranks that take the step together."""

    def __init__(
        self,
        function: Callable[..., Any],
        timeout: float = TIMEOUT,
        peers: dist.ProcessGroup | None = None,
    ) -> None:
        self.function, self.timeout, self.peers = function, timeout, peers
        self.participants = Participants()
        self.stream: torch.cuda.Stream | None = None
        self.pool: Any = None  # for graphs that never run at once, a memory pool to share
        self.calls = self.replays = 0
        self._capture: _Capture | None = None
        self._deadline: Deadline | None = None
        self._last_replay: torch.cuda.Event | None = None
        self._previous: Any = None
        release_before_shutdown(self)

    @property
    def captured(self) -> bool:
        return self._capture is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        if self.calls > 1 and self.stream is None:
            return self.function(*args, **kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        described = [(t.shape, t.dtype) if isinstance(t, Tensor) else t for t in leaves]
        signature = [structure, described, self.participants.state()]
        steady, self._previous = self.calls > WARM_UP and signature == self._previous, signature
        fits = self._capture is not None and signature == self._capture.signature
        if self.calls > WARM_UP:
            fits, steady = self._all_agree(fits, steady)
        if steady and not fits:
            self._capture_anew((args, kwargs), signature)
        elif not fits:
            if self.captured or self.calls == 10 * WARM_UP:
                reason = "on some rank its shapes, Python values, mode, frozen parameters or optimizer settings changed"
                warnings.warn(f"a graphed step ran eagerly: {reason}", stacklevel=2)
            return self.eagerly(*args, **kwargs)
        assert self._capture is not None and self._deadline is not None
        outputs = self._capture.replay(leaves)
        self.replays += 1
        self._last_replay = torch.cuda.current_stream().record_event()
        self._deadline.watch(
            self._last_replay, f"the collectives in its replay of step {self.calls}"
        )
        return outputs

    def _capture_anew(self, arguments: Any, signature: Any) -> None:
        assert self.stream is not None
        for hazard in (
            in_settings(self.peers is not None) if self.stream.device.type == "cuda" else ()
        ):
            warnings.warn(str(hazard), stacklevel=3)
        self.release()
        self._capture = _Capture(self, arguments, signature, self.pool)
        self._deadline = Deadline(self.timeout, self.stream.device)
        weakref.finalize(self._capture, self._deadline.close)

    def eagerly(self, *args: Any, **kwargs: Any) -> Any:
        """One real step outside the graph. It runs on the capture's stream, to which autograd's nodes get tied."""
        if self._last_replay is not None:
            self._last_replay.synchronize()  # So every rank sees the error flags that the replay raised.
            self._last_replay = None
        first = self.calls <= 1 and self.stream is None
        if first and torch.cuda.is_initialized():
            self.stream = torch.cuda.Stream()
        if self.stream is None:
            return self.function(*args, **kwargs)
        caller, device = torch.cuda.current_stream(), self.stream.device
        if not first:
            args, kwargs = _map_tensors(lambda t: t.to(device, non_blocking=True), (args, kwargs))
        # The last warm-up runs with no hooks, as the capture will, so that torch.compile has nothing left to compile.
        watching = nullcontext() if self.calls == WARM_UP else self.participants.watching()
        self.stream.wait_stream(caller)
        with torch.cuda.stream(self.stream):
            keep_blas_workspaces_of_a_step()
        try:
            with torch.cuda.stream(self.stream), watching, collecting_effects():
                outputs = _map_tensors(Tensor.detach, self.function(*args, **kwargs))
        finally:
            caller.wait_stream(self.stream)
        seen = [*pytree.tree_leaves((args, kwargs, outputs)), *self.participants.parameters]
        if first and not any(isinstance(t, Tensor) and t.is_cuda for t in seen):
            self.stream = None
        return outputs

    def release(self) -> None:
        """Frees the graph and its memory. Later calls capture anew."""
        if self._capture is not None:
            torch.cuda.synchronize()
            self._capture.graph.reset()
            self._capture = self._last_replay = None

    def _all_agree(self, *votes: bool) -> list[bool]:
        tally = torch.tensor(votes, dtype=torch.uint8, device="cpu")
        if self.peers is not None:
            try:
                dist.all_reduce(tally, dist.ReduceOp.MIN, self.peers)
            except RuntimeError as error:
                error.add_note(f"while waiting for the other ranks to begin step {self.calls}")
                raise
        return tally.bool().tolist()


def graphed(step: Callable[..., Any], timeout: float = TIMEOUT) -> Graphed:
    """Wraps a training step so that, after two ordinary calls, it is captured once and replayed.

    Tensors go in and come out, detached. Python values are frozen, apart from the learning rates of optimizers that can
    keep theirs on the device. When any rank's shapes, arguments, mode or frozen parameters differ from the capture, all
    ranks run that call eagerly; if the change lasts, they capture again. On a CPU the step just runs.

    Every rank must wrap and call its step together. A replay that takes over `timeout` seconds ends the process.
    """
    if timeout <= 0:
        raise ValueError(f"timeout={timeout} is not a positive number of seconds")
    return Graphed(step, timeout, host_group(timeout) if torch.cuda.is_available() else None)
