"""A model as whole tensors, whatever its split.

Whatever reads or writes values here is collective: every rank calls it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..scheduler.collectives import Collectives
from .consistency import Activity, require_replicas
from .module import ShardedModule
from .placement import Box, Piece, Placement
from .ranks import ranks_in
from .record import owner_of, owners_of, placement_of, record_of, weights_loaded


def tp_of(model: nn.Module) -> Collectives:
    ranks = ranks_in(model)
    return ranks.tp if ranks else Collectives(None)


def pp_of(model: nn.Module) -> Collectives:
    ranks = ranks_in(model)
    return ranks.pp if ranks else Collectives(None)


def placements(model: nn.Module, buffers: bool = False) -> dict[Tensor, Placement]:
    """Each tensor's placement, with its pieces under their names in the whole model.

    A tensor that is not ours counts as replicated.
    """
    found: dict[Tensor, Placement] = {}
    everyone = tuple(range(tp_of(model).size))

    # A model gives its own tensors transformers' names, which follow the model's path.
    prefixes: dict[Tensor, str] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(module, ShardedModule):
            prefixes |= dict.fromkeys(module.prenamed_tensors(), prefix)
        tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        for name, buffer in module.named_buffers(recurse=False):
            if buffers and name not in module._non_persistent_buffers_set:
                tensors[name] = buffer
        for name, tensor in tensors.items():
            placement = placement_of(tensor)
            if placement is None:
                length = len(tensor) if tensor.ndim else 1
                placement = Placement((Piece(name, length, 0, length, everyone),), replicated=True)
            start = prefixes.get(tensor, prefix)
            pieces = tuple(piece._replace(name=start + piece.name) for piece in placement.pieces)
            found.setdefault(tensor, replace(placement, pieces=pieces))
    return found


def finish_pending(model: nn.Module) -> None:
    """Finishes what steps leave for later: gathers of weights, and errors found on the device."""
    for module in model.modules():
        if isinstance(module, ShardedModule):
            module.finish_pending()


def gather_full(boxes: Iterable[Box], tp: Collectives) -> Iterator[tuple[str, Tensor]]:
    """Yields one whole tensor at a time, on the device. Every rank must hold some of each."""
    for name, group in itertools.groupby(boxes, key=lambda box: box.name):
        parts = list(group)
        whole = parts[0].values.new_zeros(parts[0].shape)
        for box in parts:
            if box.holders[0] == tp.rank:
                whole[box.slices] = box.values.detach()
        yield name, tp.all_reduce(whole)


def full_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the model's whole parameters and buffers one at a time, on the device."""
    finish_pending(model)
    for module in model.modules():
        if isinstance(module, ShardedModule):
            module.make_room()
    for tensor, placement in placements(model, buffers=True).items():
        yield from gather_full(placement.boxes(tensor), tp_of(model))


def meta_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """What `full_tensors` will give, without the values. It is not collective."""
    boxes = {}
    for tensor, placement in placements(model, buffers=True).items():
        for box in placement.boxes(tensor):
            boxes[box.name] = box
    return [(name, box.values.new_empty(box.shape, device="meta")) for name, box in boxes.items()]


def _with_aliases(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Moves the tensors to the CPU, and adds a tied weight under its other names."""
    whole = {name: tensor.cpu() for name, tensor in tensors}
    tied_names = getattr(model, "tied_names", {})
    aliases = {alias: whole[name] for alias, name in tied_names.items() if name in whole}
    return whole | aliases


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Whole tensors on the CPU, on every rank, with transformers' names and shapes."""
    return _with_aliases(model, full_tensors(model))


def gradient_of(parameter: Tensor) -> Tensor | None:
    """`.grad`, or what a sharded optimizer holds in its place."""
    owner = owner_of(parameter)
    if owner and (parameter.requires_grad or record_of(parameter).held):
        return owner.whole_gradient(parameter)
    return parameter.grad


def full_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Like `full_state_dict`, for the parameters that have a gradient."""
    ranks = ranks_in(model)
    if ranks and owners_of(model.parameters()):
        require_replicas(ranks.dp, ranks.device, Activity.READING)

    def whole_gradients() -> Iterator[tuple[str, Tensor]]:
        for parameter, placement in placements(model).items():
            gradient = gradient_of(parameter)
            if gradient is not None:
                yield from gather_full(placement.boxes(gradient), tp_of(model))

    return _with_aliases(model, whole_gradients())


@torch.no_grad()
def load_slices(
    model: nn.Module,
    shapes: Mapping[str, Any],
    read: Callable[[Box], Tensor],
    source: str,
    only: Mapping[Tensor, Placement] | None = None,
) -> None:
    """Fills this rank's boxes by `read`, once every name and shape has been checked.

    `shapes` are those of the whole tensors on offer, and `source` names them in an error.
    """
    chosen = placements(model, buffers=True) if only is None else only
    boxes = [box for tensor, placement in chosen.items() for box in placement.boxes(tensor)]
    _check_shapes(model, {box.name: box.shape for box in boxes}, shapes, source)
    finish_pending(model)
    for box in boxes:
        box.values.copy_(read(box))
    weights_loaded(model.parameters())


def _check_shapes(
    model: nn.Module,
    wanted: Mapping[str, tuple[int, ...]],
    given: Mapping[str, Any],
    source: str,
) -> None:
    missing = wanted.keys() - given.keys()
    extra = given.keys() - wanted.keys() - getattr(model, "tied_names", {}).keys()
    for problem, names in ("lacks", missing), ("has no place in this model for", extra):
        if names:
            examples = ", ".join(sorted(names)[:4])
            raise ValueError(f"{source} {problem} {len(names)} tensor(s): {examples}")
    for name, shape in wanted.items():
        if tuple(given[name]) != shape:
            raise ValueError(
                f"{name} is {list(given[name])} in {source}, and {list(shape)} in this model"
            )


def load_full_state_dict(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Loads this rank's slices of whole tensors, in place.

    A missing, extra or misshapen tensor is an error.
    """
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    load_slices(model, shapes, lambda box: tensors[box.name][box.slices], "the state dict")


def sum_of_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    """The sum of the squares of all the tensors' elements, as an fp32 scalar."""
    if not tensors:
        return torch.zeros((), device=device)
    if device.type == "cpu":
        # There an fp32 norm of millions of values drifts by parts in a thousand.
        return torch.stack([t.float().square().sum() for t in tensors]).sum()
    return torch.stack(torch._foreach_norm(tensors, 2, torch.float32)).square().sum()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clips the gradients by the whole model's norm, and returns that norm.

    What several ranks hold counts once.
    """
    if not max_norm > 0:
        raise ValueError(
            f"max_norm={max_norm} is not positive; float('inf') measures without clipping"
        )
    by_parameter = placements(model)
    if owners_of(by_parameter):
        raise RuntimeError(
            "a ShardedOptimizer holds this model's gradients; give it clip= and read its grad_norm"
        )
    tp = tp_of(model)
    gradients = []
    counted = []  # the parts that this tp rank answers for
    for parameter, placement in by_parameter.items():
        if parameter.grad is not None:
            gradients.append(parameter.grad)
            boxes = placement.boxes(parameter.grad)
            counted += [box.values for box in boxes if box.holders[0] == tp.rank]

    squares = sum_of_squares(counted, next(iter(by_parameter)).device)
    tp.all_reduce(squares)
    pp_of(model).all_reduce(squares)
    norm = squares.sqrt()
    if gradients:
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm
