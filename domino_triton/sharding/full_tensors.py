"""A model as whole tensors, whatever its split. These functions are collective: every rank calls them."""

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
    return ranks.tp if (ranks := ranks_in(model)) else Collectives(None)


def pp_of(model: nn.Module) -> Collectives:
    return ranks.pp if (ranks := ranks_in(model)) else Collectives(None)


def placements(model: nn.Module, buffers: bool = False) -> dict[Tensor, Placement]:
    """With each piece under its name in the whole model. A tensor that is not ours counts as replicated."""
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
    """Finishes what steps leave for later: gathers of updated weights, and errors found on the device."""
    for module in model.modules():
        if isinstance(module, ShardedModule):
            module.finish_pending()


def gather_full(boxes: Iterable[Box], tp: Collectives) -> Iterator[tuple[str, Tensor]]:
    """One whole tensor at a time, on the device. Every rank must hold some of each."""
    for name, group in itertools.groupby(boxes, key=lambda box: box.name):
        parts = list(group)
        whole = parts[0].values.new_zeros(parts[0].shape)
        for box in parts:
            if box.holders[0] == tp.rank:
                whole[box.slices] = box.values.detach()
        yield name, tp.all_reduce(whole)


def full_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    finish_pending(model)
    for module in model.modules():
        if isinstance(module, ShardedModule):
            module.make_room()
    for tensor, placement in placements(model, buffers=True).items():
        yield from gather_full(placement.boxes(tensor), tp_of(model))


def meta_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    """What `full_tensors` will give, without the values. It is not collective."""
    boxes = {
        box.name: box
        for t, placement in placements(model, buffers=True).items()
        for box in placement.boxes(t)
    }
    return [(name, box.values.new_empty(box.shape, device="meta")) for name, box in boxes.items()]


def _with_aliases(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    whole = {name: tensor.cpu() for name, tensor in tensors}
    return whole | {
        alias: whole[name]
        for alias, name in getattr(model, "tied_names", {}).items()
        if name in whole
    }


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
    if owners_of(model.parameters()) and (ranks := ranks_in(model)):
        require_replicas(ranks.dp, ranks.device, Activity.READING)
    held = (
        (placement, gradient_of(parameter)) for parameter, placement in placements(model).items()
    )
    wholes = (
        gather_full(placement.boxes(gradient), tp_of(model))
        for placement, gradient in held
        if gradient is not None
    )
    return _with_aliases(model, itertools.chain.from_iterable(wholes))


@torch.no_grad()
def load_slices(
    model: nn.Module,
    shapes: Mapping[str, Any],
    read: Callable[[Box], Tensor],
    source: str,
    only: Mapping[Tensor, Placement] | None = None,
) -> None:
    """Checks every name and shape before it changes a weight, and reads only this rank's boxes."""
    chosen = placements(model, buffers=True) if only is None else only
    boxes = [box for tensor, placement in chosen.items() for box in placement.boxes(tensor)]
    wanted = {box.name: box.shape for box in boxes}
    extra = shapes.keys() - wanted.keys() - getattr(model, "tied_names", {}).keys()
    for problem, names in (
        ("lacks", wanted.keys() - shapes.keys()),
        ("has no place in this model for", extra),
    ):
        if names:
            raise ValueError(
                f"{source} {problem} {len(names)} tensor(s): {', '.join(sorted(names)[:4])}"
            )
    for name, shape in wanted.items():
        if tuple(shapes[name]) != shape:
            raise ValueError(
                f"{name} is {list(shapes[name])} in {source}, and {list(shape)} in this model"
            )
    finish_pending(model)
    for box in boxes:
        box.values.copy_(read(box))
    weights_loaded(model.parameters())


def load_full_state_dict(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Takes this rank's slices of whole tensors, in place. A missing, extra or misshapen tensor is an error."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    load_slices(model, shapes, lambda box: tensors[box.name][box.slices], "the state dict")


def sum_of_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    if (
        device.type == "cpu"
    ):  # An fp32 norm of millions of values drifts by parts in a thousand there.
        return torch.stack([t.float().square().sum() for t in tensors]).sum()
    return torch.stack(torch._foreach_norm(tensors, 2, torch.float32)).square().sum()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clips by the whole model's gradient norm, in which what several ranks hold counts once, and returns the norm."""
    if not max_norm > 0:
        raise ValueError(
            f"max_norm={max_norm} is not positive; float('inf') measures without clipping"
        )
    held, tp = placements(model), tp_of(model)
    if owners_of(held):
        raise RuntimeError(
            "a ShardedOptimizer holds this model's gradients; give it clip= and read its grad_norm"
        )
    gradients = [(p.grad, placement) for p, placement in held.items() if p.grad is not None]
    own = [
        box.values
        for g, placement in gradients
        for box in placement.boxes(g)
        if box.holders[0] == tp.rank
    ]
    norm = (
        pp_of(model).all_reduce(tp.all_reduce(sum_of_squares(own, next(iter(held)).device))).sqrt()
    )
    if gradients:
        torch._foreach_mul_([g for g, _ in gradients], (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm
