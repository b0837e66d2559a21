"""What a graphed step takes for granted on the host: its modules, optimizers and gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ..sharding.buckets import is_unsent
from ..sharding.own_gradients import AVERAGING, OwnGradients
from ..sharding.record import owner_of, owners_of
from ..sharding.sharded_tensor import ShardedTensor, local_of

ParameterGroup = dict[str, Any]


class Participants:
    """The modules, optimizers and parameters of a step, found by watching it run eagerly.

    A module or an optimizer that keeps further state on the host offers it as `graph_state()`, and
    may set it in `before_capture()`. The dicts are ordered sets, which only grow.
    """

    def __init__(self) -> None:
        self.modules: dict[nn.Module, None] = {}
        self.optimizers: dict[Optimizer, None] = {}
        self.parameters: dict[Tensor, None] = {}

    def finding(self) -> RemovableHandle:
        """A context that notes the modules that are called inside it."""

        def on_module(module: nn.Module, arguments: Any) -> None:
            if module not in self.modules:
                self.modules.update(dict.fromkeys(module.modules()))
                self.parameters.update(dict.fromkeys(module.parameters()))

        return register_module_forward_pre_hook(on_module)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context that notes modules and optimizers, and makes the optimizers capturable."""
        used_rates: list[tuple[ParameterGroup, Any]] = []

        def on_optimizer(optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
            self.optimizers[optimizer] = None
            _make_capturable(optimizer)
            for group in optimizer.param_groups:
                self.parameters.update(dict.fromkeys(group["params"]))
                used_rates.append((group, group.get("lr")))

        with self.finding(), register_optimizer_step_pre_hook(on_optimizer):
            yield

        on_gpu = any(parameter.is_cuda for parameter in self.parameters)
        if on_gpu and any(group.get("lr") is not rate for group, rate in used_rates):
            raise RuntimeError(
                "the learning rate changed inside a graphed step; step the scheduler outside it"
            )

    def before_capture(self) -> None:
        self._call_each("before_capture")

    def state(self) -> list[Any]:
        """The state on the host. A replay is right only while it stays as it was at the capture."""
        owners = dict.fromkeys(map(owner_of, self.parameters))
        return [
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cuda"),
            torch.get_autocast_dtype("cuda"),
            [module.training for module in self.modules],
            [(p.requires_grad, local_of(p).data_ptr()) for p in self.parameters],
            [None if p.grad is None else is_unsent(p.grad) for p in self.parameters],
            [owner.gradients.graph_state() for owner in owners if owner],
            [(id(optimizer.state), _frozen_settings(optimizer)) for optimizer in self.optimizers],
            self._call_each("graph_state"),
        ]

    def _call_each(self, name: str) -> list[Any]:
        """Calls the method on those modules and optimizers that have it."""
        methods = [getattr(each, name, None) for each in [*self.modules, *self.optimizers]]
        return [method() for method in methods if method is not None]


class DeviceRates:
    """Learning rates as device scalars, so that a scheduler on the host still steers a replay."""

    def __init__(self, participants: Participants, device: torch.device) -> None:
        groups = [group for each in participants.optimizers for group in each.param_groups]
        self.scalars = [
            (group, torch.zeros((), device=device)) for group in groups if _takes_device_rate(group)
        ]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Goes around the capture, so that the optimizers read the scalars."""
        rates = [(group, group["lr"]) for group, _ in self.scalars]
        for group, scalar in self.scalars:
            group["lr"] = scalar
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def before_replay(self) -> None:
        for group, scalar in self.scalars:
            scalar.fill_(group["lr"])


class CarriedGradients:
    """Has each call of a step that accumulates find gradients like those that it leaves.

    An optimizer's step outside it leaves none, or averaged ones. Zeros stand for none, and
    averaging twice changes nothing. So the first micro-batch can be replayed like the others.
    """

    def __init__(self, participants: Participants) -> None:
        parameters = participants.parameters
        self.owners = list(owners_of(parameters))
        self.in_buckets = [
            (owner.gradients, shown, owner.gradients.unsent)
            for owner, shown in owners_of(filter(_in_bucket, parameters)).items()
        ]
        self.unsent = [parameter for parameter in parameters if is_unsent(parameter.grad)]

    def before_call(self) -> None:
        for owner in self.owners:
            if owner.gradients.filled and owner_of(owner.parameters[0]) is owner:
                owner.gradients.follow()  # What has been dropped since is then no difference.
        for gradients, shown, unsent in self.in_buckets:
            if owner_of(shown[0]) is gradients.bucket:
                trainable = [parameter for parameter in shown if parameter.requires_grad]
                gradients.fill_with_zeros(trainable, sync=not (unsent or gradients.unsent))
        for parameter in self.unsent:
            if isinstance(parameter.grad, ShardedTensor) and not _in_bucket(parameter):
                parameter.grad.shard.unsent = True


class StaticGradients:
    """Keeps `.grad` true, although a graph reads and writes only the tensors that it saw.

    State, by parameter:
        read    The gradient that the graph adds to, if it found one and used it.
        left    The gradient that the graph leaves or None, and whether that is yet to be averaged.
        shown   Those whose gradient it leaves in a sharded bucket, where it always lies.
        touched A user's own parameters whose gradients it leaves to be averaged.
    """

    def __init__(self, participants: Participants) -> None:
        self.parameters = list(participants.parameters)
        self.read: list[tuple[Tensor, Tensor]] = []
        self.left: list[tuple[Tensor, Tensor | None, bool]] = []
        self.shown: list[Tensor] = []
        self.touched: list[tuple[OwnGradients, set[int]]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Goes around the capture. That runs nothing, so each `.grad` is put back afterwards."""
        before = [
            (p, p.grad, -1 if p.grad is None or _in_bucket(p) else _writes(p.grad))
            for p in self.parameters
        ]
        yield
        self.touched = [(own, set(own.touched)) for own in AVERAGING if own.touched]
        for parameter, gradient, version in before:
            if gradient is not None and version >= 0:
                changed = _writes(gradient) != version
                if changed or parameter.grad is gradient:
                    self.read.append((parameter, gradient))
            if _in_bucket(parameter):
                self.shown.append(parameter)
            else:
                self.left.append((parameter, parameter.grad, is_unsent(parameter.grad)))
            parameter.grad = gradient

    def before_replay(self) -> None:
        for parameter, gradient in self.read:
            found = parameter.grad
            if found is not None and found is not gradient:
                if is_unsent(found) or not isinstance(parameter, ShardedTensor):
                    # It goes in as it is, without being averaged first.
                    local_of(gradient).copy_(local_of(found))
                else:
                    gradient.copy_(found)

    def after_replay(self) -> None:
        for parameter, gradient, unsent in self.left:
            parameter.grad = gradient
            if isinstance(gradient, ShardedTensor):
                gradient.shard.unsent = unsent
        for own, numbers in self.touched:
            own.touched |= numbers
        for parameter in self.shown:
            owner_of(parameter).gradients.show(parameter)


def _writes(gradient: Tensor) -> int:
    return gradient._version + local_of(gradient)._version


def _in_bucket(parameter: Tensor) -> bool:
    owner = owner_of(parameter)
    return owner is not None and owner.gradients.shows(parameter)


def _takes_device_rate(group: ParameterGroup) -> bool:
    """Whether the group has its learning rate on the host, and would also take a tensor."""
    if isinstance(group.get("lr"), Tensor):
        return False
    return bool(group.get("capturable") or group.get("fused"))


def _make_capturable(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        if group.get("capturable") is not False or not all(p.is_cuda for p in group["params"]):
            continue
        group["capturable"] = True
        # torch's own flag against its warning of eager steps. Warm-up steps are meant to be eager.
        optimizer._warned_capturable_if_run_uncaptured = True
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if "step" in state:
                state["step"] = state["step"].to(parameter.device)


def _frozen_settings(optimizer: Optimizer) -> list[tuple[str, Any]]:
    """The settings that a graph freezes. Of a tensor, it freezes only which one it is."""
    settings = []
    for group in optimizer.param_groups:
        for key, value in group.items():
            if key == "params" or (key == "lr" and _takes_device_rate(group)):
                continue
            settings.append((key, id(value) if isinstance(value, Tensor) else value))
    return settings
