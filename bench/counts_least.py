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
BEGIN_A_LAYER = (dt.nn.Attention, dt.nn.DeltaNet)
SUBLAYERS = (*BEGIN_A_LAYER, dt.nn.MLP, dt.nn.Experts)


class Tokens(NamedTuple):
    """A micro-batch's real tokens."""

    documents: Sequence[int]  # their lengths
    labelled: int  # the positions whose prediction is needed
    repeated: Sequence[int] = ()  # the length of each prompt that an earlier document has too

    @property
    def count(self) -> int:
        """Of those that must be computed."""
        return sum(self.documents) - sum(self.repeated)


class Inference(NamedTuple):
    """A call without gradients. With an adapter, it is of the base model."""

    tokens: Tokens
    new: int = 0  # of each document's tokens, which it generates one at a time


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a step must keep."""

    state_bytes: int = 0  # the optimizer's for each parameter, with any master; 0 for no optimizer
    nf4: bool = False  # for the sublayers' frozen matrices
    recomputes: bool = False  # It keeps only each layer's input.
    shards_weights: bool = False  # over dp
    offloads_activations: bool = False
    offloads_state: bool = False


class Least(NamedTuple):
    flops: float
    bytes: float
    memory: float

    def then(self, other: "Least") -> "Least":
        memory = max(self.memory, other.memory)
        return Least(self.flops + other.flops, self.bytes + other.bytes, memory)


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


def _values_met(sublayer: nn.Module, matrix: nn.Parameter) -> float:
    """By one token."""
    return matrix.numel() * (sublayer.top_k / sublayer.experts if matrix.ndim == 3 else 1)


def _mixing_flops(sublayer: nn.Module, tokens: Tokens) -> int:
    """Of the forward products between tokens. The backward pass has twice as many."""
    if isinstance(sublayer, dt.nn.Attention):
        heads = sublayer.all_heads
        pairs = sum(_pairs(length, sublayer.window) for length in tokens.documents)
        pairs -= sum(_pairs(length, sublayer.window) for length in tokens.repeated)
        return 4 * pairs * heads.queries * heads.size  # two products
    if isinstance(sublayer, dt.nn.DeltaNet):
        heads = sublayer.all_heads
        return 6 * tokens.count * heads.value_heads * heads.key_size * heads.value_size  # three
    return 0


def _sublayer_flops(sublayer: nn.Module, tokens: Tokens) -> float:
    matrices = _matrices(sublayer)
    per_token = sum(_values_met(sublayer, each) * _flops_per_value(each) for each in matrices)
    return tokens.count * per_token + 3 * _mixing_flops(sublayer, tokens)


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
    for tokens in micro_batches:
        flops += sum(_sublayer_flops(sublayer, tokens) for sublayer in sublayers)
        if head is not None:
            flops += tokens.labelled * head.numel() * _flops_per_value(head)

    frozen = sum(matrix.numel() for matrix in matrices if not matrix.requires_grad)
    spared = frozen * (VALUE_BYTES - NF4_BYTES) if recipe.nf4 else 0
    multiplied = sum(matrix.numel() for matrix in matrices) + (0 if head is None else head.numel())
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    if recipe.recomputes:
        kept = sum(each.hidden for each in sublayers if isinstance(each, BEGIN_A_LAYER))
    else:
        kept = sum(each.hidden + _first_results(each) for each in sublayers)
    activations = [VALUE_BYTES * kept * each.count for each in micro_batches]

    moved = 2 * len(micro_batches) * (VALUE_BYTES * multiplied - spared)
    moved += 2 * sum(activations) + VALUE_BYTES * trained
    if recipe.state_bytes:
        moved += 2 * (VALUE_BYTES + recipe.state_bytes) * trained / dp

    memory = VALUE_BYTES * sum(each.numel() for each in model.parameters()) - spared
    if recipe.shards_weights:
        memory /= dp
    if not recipe.offloads_state:
        memory += recipe.state_bytes * trained / dp
    resident = 0 if recipe.offloads_activations else max(activations)
    memory += max(VALUE_BYTES * trained / dp, resident)  # One may take the other's place.
    return Least(flops / tp, moved / tp, memory / tp)


def least_of_inference(model: nn.Module, call: Inference) -> Least:
    """Returns that of one GPU, for a language model. Its cache is full attention's."""
    tokens = call.tokens
    sublayers = [module for module in model.modules() if isinstance(module, SUBLAYERS)]
    matrices = [
        (sublayer, matrix)
        for sublayer in sublayers
        for matrix in _matrices(sublayer)
        if model.adapter is None or not matrix.requires_grad
    ]
    head = model.get_output_embeddings().weight.numel()
    flops = 2 * tokens.count * sum(_values_met(*pair) for pair in matrices)
    flops += 2 * tokens.labelled * head + sum(_mixing_flops(each, tokens) for each in sublayers)

    passes = max(call.new, 1)
    moved = passes * VALUE_BYTES * (head + sum(matrix.numel() for _, matrix in matrices))
    memory = VALUE_BYTES * sum(each.numel() for each in model.parameters())
    if call.new:
        layouts = [each.all_heads for each in sublayers if isinstance(each, dt.nn.Attention)]
        per_token = (
            2 * VALUE_BYTES * sum(each.queries // each.group * each.size for each in layouts)
        )
        # Each token's key and value are written once, and every later pass reads them.
        read = sum(tokens.count - ago * len(tokens.documents) for ago in range(1, passes))
        moved += per_token * (tokens.count + read)
        memory += per_token * tokens.count
    return Least(flops, moved, memory)
