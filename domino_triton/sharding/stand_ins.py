"""Plain tensors that an optimizer steps in the place of our parameters, if it cannot step those.

    LocalStandIns   For one that is element-wise, but has kernels of its own or quantizes its state.
    WholeStandIns   For one that is not element-wise, such as Adafactor.

They are in its groups only during a step. Outside it, the state is under the parameters.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .shard import Shard
from .sharded_tensor import ShardedTensor, laid_out

State = dict[str, Any]
OWNER = "tp and dp rank"  # a key of state that is not gathered when it is saved
PART = " of part "  # in a key, before the number of a fused parameter's tensor


class StandIns:
    """One step's.

    State:
        tensors  For each parameter that has a gradient, its stand-ins.
        groups   Each group's list of parameters, and what that holds outside the step.
        writes   Each parameter's count of writes when the stand-ins went in, None while out.
    """

    def __init__(self, optimizer: Optimizer, with_closure: bool) -> None:
        self.state = optimizer.state
        self.groups = [(group["params"], list(group["params"])) for group in optimizer.param_groups]
        ours = [p for _, parameters in self.groups for p in parameters if type(p) is ShardedTensor]
        chosen = [p for p in ours if p.grad is not None or (with_closure and p.requires_grad)]
        with torch.no_grad():
            self.tensors = {p: self.split(p, p.detach()) for p in chosen}
            states = {p: self.split_state(p, self.state.get(p, {})) for p in chosen}
        for parameter, tensors in self.tensors.items():
            self.state.pop(parameter, None)
            self.state.update(zip(tensors, states[parameter], strict=True))
        self.writes: list[int] | None = None
        self.put_in()

    @torch.no_grad()
    def put_in(self) -> None:
        """Gives the optimizer the stand-ins, with the parameters' present gradients."""
        for parameter, tensors in self.tensors.items():
            found = parameter.grad
            gradients = [None] * len(tensors) if found is None else self.split(parameter, found)
            for tensor, gradient in zip(tensors, gradients, strict=True):
                tensor.grad = None if gradient is None else gradient.to(tensor.dtype)
        self.writes = [parameter.shard.writes for parameter in self.tensors]
        for stepped, parameters in self.groups:
            stepped[:] = [each for p in parameters for each in self.tensors.get(p, [p])]

    @torch.no_grad()
    def take_out(self) -> None:
        """Gives the optimizer the parameters back, and gives them the stand-ins' values."""
        before = self.writes
        self.writes = None
        if before is None:
            return
        for stepped, parameters in self.groups:
            stepped[:] = parameters
        for (parameter, tensors), writes in zip(self.tensors.items(), before, strict=True):
            if parameter.shard.writes != writes:
                raise RuntimeError(
                    f"the optimizer has changed {parameter.shard.layout.names[0]} past its "
                    "param_groups, where a stand-in has taken that parameter's place"
                )
            self.store(parameter, tensors)
            parameter.shard.note_write()

    def finish(self) -> None:
        self.take_out()
        for parameter, tensors in self.tensors.items():
            state = self.join_state(parameter, [self.state.pop(each, {}) for each in tensors])
            if state:
                self.state[parameter] = state

    def split(self, parameter: ShardedTensor, tensor: Tensor) -> list[Tensor]:
        """Returns plain tensors for the parameter, or for any tensor of its shape."""
        raise NotImplementedError

    def store(self, parameter: ShardedTensor, tensors: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def split_state(self, parameter: ShardedTensor, state: Mapping[str, Any]) -> list[State]:
        raise NotImplementedError

    def join_state(self, parameter: ShardedTensor, states: Sequence[State]) -> State:
        raise NotImplementedError


class LocalStandIns(StandIns):
    """This rank's part of each parameter, in its own memory."""

    def split(self, parameter: ShardedTensor, tensor: Tensor) -> list[Tensor]:
        return [laid_out(tensor, parameter.shard.layout).contiguous().detach()]

    def store(self, parameter: ShardedTensor, tensors: Sequence[Tensor]) -> None:
        (tensor,) = tensors
        if tensor.data_ptr() != parameter.local.data_ptr():  # The optimizer has set `.data`.
            parameter.local.copy_(tensor)

    def split_state(self, parameter: ShardedTensor, state: Mapping[str, Any]) -> list[State]:
        own = dict(state)
        if own.pop(OWNER, _owner(parameter)) != _owner(parameter):
            raise ValueError(
                "this optimizer has been given another rank's state, which cannot be cut anew; "
                "load each rank's own file, or use dt.save_checkpoint"
            )
        for key, value in own.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                (own[key],) = self.split(parameter, value)
        return [own]

    def join_state(self, parameter: ShardedTensor, states: Sequence[State]) -> State:
        (state,) = states
        layout = parameter.shard.layout
        for key, value in list(state.items()):
            if layout.is_whole or not isinstance(value, Tensor) or value.ndim == 0:
                continue
            if value.shape == parameter.local.shape:
                state[key] = ShardedTensor(Shard(value, layout))
            else:
                state[OWNER] = _owner(parameter)
        return state


def _owner(parameter: ShardedTensor) -> int:
    layout = parameter.shard.layout
    tp = layout.ranks.tp
    return tp.rank + (layout.run.peers.rank * tp.size if layout.run else 0)


class WholeStandIns(StandIns):
    """Each of transformers' tensors whole, on every rank. So is the state."""

    def split(self, parameter: ShardedTensor, tensor: Tensor) -> list[Tensor]:
        layout = parameter.shard.layout
        whole = tensor.whole("a step") if isinstance(tensor, ShardedTensor) else tensor
        parts = whole.split(layout.lengths, layout.placement.dim)
        turned = [part.mT if layout.placement.transposed else part for part in parts]
        return [part.contiguous().detach() for part in turned]

    def store(self, parameter: ShardedTensor, tensors: Sequence[Tensor]) -> None:
        layout = parameter.shard.layout
        parts = [each.mT if layout.placement.transposed else each for each in tensors]
        parameter.local.copy_(layout.cut(torch.cat(parts, layout.placement.dim)))

    def split_state(self, parameter: ShardedTensor, state: Mapping[str, Any]) -> list[State]:
        layout = parameter.shard.layout
        states: list[State] = [{} for _ in layout.names]
        for key, value in state.items():
            name, _, number = key.partition(PART)
            if number:
                states[int(number)][name] = value
                continue
            # What the parts share, or what a checkpoint has for the parameter as a whole.
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                values = self.split(parameter, value)
            elif not isinstance(value, Tensor) or not layout.rearranged:
                values = [value] * len(states)
            elif value.ndim == 0:
                values = [value, *(value.clone() for _ in states[1:])]
            else:
                raise ValueError(
                    f"the optimizer's {key} takes {' and '.join(layout.names)} for one matrix; "
                    "load the weights without it"
                )
            for own, each in zip(states, values, strict=True):
                own[key] = each
        return states

    def join_state(self, parameter: ShardedTensor, states: Sequence[State]) -> State:
        if not parameter.shard.layout.rearranged:
            return states[0]
        # torch loads "step" under that name alone without casting it.
        return {
            key if key == "step" else f"{key}{PART}{number}": value
            for number, state in reversed(list(enumerate(states)))
            for key, value in state.items()
        }
