"""The least arithmetic, bytes and memory that a step needs, from a model's sizes and its tokens.

It knows nothing of plans or kernels. docs/counts.md states the rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

import domino_triton as dt

VALUE_BYTES = 2  # of a weight, a gradient or an activation
NF4_BYTES = 1 / 2 + 4 / 64  # a code, and an fp32 scale for each 64
SUBLAYERS = (dt.nn.Attention, dt.nn.MLP, dt.nn.Experts, dt.nn.DeltaNet)


class Tokens(NamedTuple):
    """A micro-batch's real tokens."""

    documents: Sequence[int]  # their lengths
    labelled: int  # the positions whose prediction is in the loss


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a step must keep."""

    state_bytes: int = 0  # the optimizer's for each parameter, with any master; 0 for no optimizer
    nf4: bool = False  # for the sublayers' frozen matrices
    recomputes: bool = False  # It keeps only each sublayer's input.


class Least(NamedTuple):
    flops: float
    bytes: float
    memory: float


def _matrices(sublayer: nn.Module) -> list[nn.Parameter]:
    return [
        parameter
        for name, parameter in sublayer.named_parameters(recurse=False)
        if parameter.ndim > 1 and "bias" not in name and "conv" not in name
    ]


def _flops_per_value(matrix: nn.Parameter) -> int:
    """For each token: the product, its input's gradient, and the matrix's own if it trains."""
    return 6 if matrix.requires_grad else 4


def _pairs(length: int, window: int | None) -> int:
    """How many keys a document's queries see in all."""
    triangle = min(length, window or length)
    return triangle * (triangle + 1) // 2 + (length - triangle) * triangle


def _sublayer_flops(sublayer: nn.Module, documents: Sequence[int]) -> float:
    tokens = sum(documents)
    flops = 0.0
    for matrix in _matrices(sublayer):
        chosen = sublayer.top_k / sublayer.experts if matrix.ndim == 3 else 1
        flops += tokens * chosen * matrix.numel() * _flops_per_value(matrix)
    if isinstance(sublayer, dt.nn.Attention):
        heads = sublayer.all_heads
        pairs = sum(_pairs(length, sublayer.window) for length in documents)
        flops += 12 * pairs * heads.queries * heads.size  # two products forward, and four back
    if isinstance(sublayer, dt.nn.DeltaNet):
        heads = sublayer.all_heads
        state = heads.value_heads * heads.key_size * heads.value_size
        flops += 18 * tokens * state  # three products forward, and six back
    return flops


def _first_results(sublayer: nn.Module) -> int:
    """The values that its first projection makes of a token: Q, K and V, or gate and up."""
    if isinstance(sublayer, dt.nn.Experts):
        widths = sublayer.widths
        return 2 * (sublayer.top_k * widths["experts"] + widths.get("shared", 0))
    return sublayer.in_weight.shape[0]


def least_of_step(
    model: nn.Module,
    micro_batches: Sequence[Tokens],
    recipe: Recipe,
    tp: int = 1,
    dp: int = 1,
) -> Least:
    """Returns one rank's even share, for a model with a head or for a stack."""
    sublayers = [module for module in model.modules() if isinstance(module, SUBLAYERS)]
    matrices = [matrix for sublayer in sublayers for matrix in _matrices(sublayer)]
    head = None if isinstance(model, dt.nn.Stack) else model.get_output_embeddings().weight

    flops = 0.0
    for documents, labelled in micro_batches:
        flops += sum(_sublayer_flops(sublayer, documents) for sublayer in sublayers)
        if head is not None:
            flops += labelled * head.numel() * _flops_per_value(head)

    frozen = sum(matrix.numel() for matrix in matrices if not matrix.requires_grad)
    spared = frozen * (VALUE_BYTES - NF4_BYTES) if recipe.nf4 else 0
    multiplied = sum(matrix.numel() for matrix in matrices) + (0 if head is None else head.numel())
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    kept = sum(sublayer.hidden for sublayer in sublayers)
    if not recipe.recomputes:
        kept += sum(map(_first_results, sublayers))
    activations = [VALUE_BYTES * kept * sum(each.documents) for each in micro_batches]

    moved = 2 * len(micro_batches) * (VALUE_BYTES * multiplied - spared)
    moved += 2 * sum(activations) + VALUE_BYTES * trained
    if recipe.state_bytes:
        moved += 2 * (VALUE_BYTES + recipe.state_bytes) * trained / dp

    memory = VALUE_BYTES * sum(each.numel() for each in model.parameters()) - spared
    memory += recipe.state_bytes * trained / dp
    memory += max(VALUE_BYTES * trained / dp, *activations)  # One may take the other's place.
    return Least(flops / tp, moved / tp, memory / tp)
