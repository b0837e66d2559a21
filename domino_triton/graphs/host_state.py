"""What a captured step takes for granted on the host: which modules and optimizers it uses, and in what state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ..sharding.record import put_gradient


def _takes_device_rate(group: dict[str, Any]) -> bool:
    return bool(group.get("capturable") or group.get("fused")) and not isinstance(
        group.get("lr"), Tensor
    )


def _make_capturable(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("capturable") is False and all(p.is_cuda for p in group["params"]):
            group["capturable"] = True
            vars(optimizer)["_warned_capturable_if_run_uncaptured"] = (
                True  # Warm-up steps are meant to be eager.
            )
            for parameter in group["params"]:
                if "step" in (state := optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].to(parameter.device)


def _settings(optimizer: Optimizer) -> list[Any]:
    return [
        (key, id(value) if isinstance(value, Tensor) else value)
        for group in optimizer.param_groups
        for key, value in group.items()
        if key != "params" and not (key == "lr" and _takes_device_rate(group))
    ]


class Participants:
    """Found by watching eager steps.

    One that keeps further state on the host offers it as `graph_state()`, and may set it in `before_capture()`.
    """

    def __init__(self) -> None:
        self.modules: dict[nn.Module, None] = {}
        self.optimizers: dict[Optimizer, None] = {}
        self.parameters: dict[Tensor, None] = {}

    def finding(self) -> RemovableHandle:
        """A context that notes the modules called inside it."""

        def on_module(module: nn.Module, arguments: Any) -> None:
            if module not in self.modules:
                self.modules.update(dict.fromkeys(module.modules()))
                self.parameters.update(dict.fromkeys(module.parameters()))

        return register_module_forward_pre_hook(on_module)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes optimizers too, and readies them for a capture."""
        used_rates: list[tuple[dict[str, Any], Any]] = []

        def on_optimizer(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
            self.optimizers[optimizer] = None
            _make_capturable(optimizer)
            for group in optimizer.param_groups:
                self.parameters.update(dict.fromkeys(group["params"]))
                used_rates.append((group, group.get("lr")))

        with self.finding(), register_optimizer_step_pre_hook(on_optimizer):
            yield
        if any(p.is_cuda for p in self.parameters) and any(
            group.get("lr") is not lr for group, lr in used_rates
        ):
            raise RuntimeError(
                "the learning rate changed inside a graphed step; step the scheduler outside it"
            )

    def before_capture(self) -> None:
        for each in *self.modules, *self.optimizers:
            if prepare := getattr(each, "before_capture", None):
                prepare()

    def state(self) -> list[Any]:
        """A replay is right only while this stays as it was at the capture."""
        everyone = [*self.modules, *self.optimizers]
        return [
            (
                torch.is_grad_enabled(),
                torch.is_autocast_enabled("cuda"),
                torch.get_autocast_dtype("cuda"),
            ),
            [module.training for module in self.modules],
            [(p.requires_grad, p.grad is None, p.data_ptr()) for p in self.parameters],
            [(id(optimizer.state), _settings(optimizer)) for optimizer in self.optimizers],
            [report() for each in everyone if (report := getattr(each, "graph_state", None))],
        ]


class Rates:
    """Learning rates as device scalars, so that a scheduler on the host still steers a replayed optimizer."""

    def __init__(self, participants: Participants, device: torch.device) -> None:
        groups = [
            g
            for optimizer in participants.optimizers
            for g in optimizer.param_groups
            if _takes_device_rate(g)
        ]
        self.pairs = [(group, torch.zeros((), device=device)) for group in groups]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        before = [group["lr"] for group, _ in self.pairs]
        for group, scalar in self.pairs:
            group["lr"] = scalar
        try:
            yield
        finally:
            for (group, _), rate in zip(self.pairs, before, strict=True):
                group["lr"] = rate

    def push(self) -> None:
        for group, scalar in self.pairs:
            scalar.fill_(group["lr"])


class Gradients:
    """Keeps `.grad` true although a graph reads and writes only the tensors that it saw."""

    def __init__(self, participants: Participants) -> None:
        self.parameters = list(participants.parameters)
        self.read: list[tuple[Tensor, Tensor]] = []
        self.left: list[tuple[Tensor, Tensor | None]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = [(p, p.grad, -1 if p.grad is None else p.grad._version) for p in self.parameters]
        yield
        for parameter, gradient, version in before:
            if gradient is not None and (
                gradient._version != version or parameter.grad is gradient
            ):
                self.read.append((parameter, gradient))
            self.left.append((parameter, parameter.grad))
            put_gradient(parameter, gradient)  # A capture runs nothing.

    def before_replay(self) -> None:
        for parameter, gradient in self.read:
            if parameter.grad is not None and parameter.grad is not gradient:
                gradient.copy_(parameter.grad)

    def after_replay(self) -> None:
        for parameter, gradient in self.left:
            put_gradient(parameter, gradient)
