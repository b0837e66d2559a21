"""Draws a token from each row's softmax, as the argmax of its scores plus Gumbel noise.

An argmax merges over any split of the vocabulary, and the noise is a hash of the token's id. So a
draw needs no other rank's scores, and is the same at every tp.

Shapes:
    T  rows
    V  this rank's columns
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel
from .randomness import random_word, random_words, row_seed

BLOCK = 4096
NOTHING = -1e30  # the result of a row whose scores are all below its floor
BELOW_ONE = 1 - 2.0**-24
_NOTHING = tl.constexpr(NOTHING)
_BELOW_ONE = tl.constexpr(BELOW_ONE)


class Noise(NamedTuple):
    """All that the noise follows from, beside a token's id. Each is int64."""

    seed: Tensor  # []
    step: Tensor  # []
    sequences: Tensor  # [T]: each row's number


@Kernel
@triton.jit(do_not_specialize=["first_id"])
def _draw_tokens_kernel(
    scores: tl.tensor,  # fp32 [T, V]
    floors: tl.tensor,  # fp32 [T]
    seed: tl.tensor,
    step: tl.tensor,
    sequences: tl.tensor,
    maxima: tl.tensor,  # fp32 [T], written
    choices: tl.tensor,  # int64 [T], written
    first_id: tl.tensor,
    V: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one row."""
    row = tl.program_id(0)
    scores += row.to(tl.int64) * V
    floor = tl.load(floors + row)
    own_seed = row_seed(tl.load(seed), 0, tl.load(sequences + row), tl.load(step))
    best = tl.full((BLOCK,), _NOTHING, tl.float32)
    best_columns = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, V, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        z = tl.load(scores + columns, columns < V, -float("inf"))
        u = ((random_word(own_seed, first_id + columns) >> 1).to(tl.float32) + 0.5) * 2.0**-31
        u = tl.minimum(u, _BELOW_ONE)
        # This is -log(1 - u). Unlikely tokens win only with a small one, so that must be precise.
        wait = tl.where(u < 2.0**-6, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
        noisy = z - tl.log(wait)
        better = (z >= floor) & (noisy > best)
        best = tl.where(better, noisy, best)
        best_columns = tl.where(better, columns, best_columns)
    maximum = tl.max(best)
    tl.store(maxima + row, maximum)
    tl.store(choices + row, tl.min(tl.where(best == maximum, best_columns, V)))


def draw_tokens(
    scores: Tensor,
    floors: Tensor,
    noise: Noise,
    first_id: int,
) -> tuple[Tensor, Tensor]:
    T, V = scores.shape
    maxima = scores.new_empty(T)
    choices = scores.new_empty(T, dtype=torch.int64)
    _draw_tokens_kernel[(T,)](
        scores,
        floors,
        *noise,
        maxima,
        choices,
        first_id,
        V,
        BLOCK,
        num_warps=16,
    )
    return maxima, choices


def draw_tokens_reference(
    scores: Tensor,
    floors: Tensor,
    noise: Noise,
    first_id: int,
) -> tuple[Tensor, Tensor]:
    ids = torch.arange(first_id, first_id + scores.shape[1], device=scores.device)
    words = random_words(noise.seed, 0, noise.sequences[:, None], ids, noise.step)
    u = (((words >> 1) & 0x7FFFFFFF).float() + 0.5) * 2.0**-31
    noisy = scores - u.clamp_(max=BELOW_ONE).neg_().log1p_().neg_().log_()
    maxima, choices = noisy.where(scores >= floors[:, None], NOTHING).clamp_(min=NOTHING).max(1)
    return maxima, choices
