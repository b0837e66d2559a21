"""Chooses each row's next token from logits that are split by vocabulary, and never gathered.

Top-k, top-p and min-p each keep the scores that reach some floor, so the ranks only have to find
that number. Each then draws among its own tokens, and the best draw wins.

Shapes:
    T  rows
    V  this rank's part of the vocabulary
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..kernels.sampling import Noise
from ..kernels.suite import KernelSuite
from ..nn.lm_head import LMHead
from ..scheduler.collectives import Collectives

# Probabilities are summed as whole numbers of this unit, so no order of the sums changes a floor.
MASS_UNIT = 2.0**-40
DIGIT_BITS = 8  # of a floor, which one all-reduce finds


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The fields are those of transformers' `GenerationConfig`."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()


class Sampler:
    """Applies a `Sampling` to one head's logits. It never waits for the device."""

    def __init__(self, sampling: Sampling, head: LMHead, tp: Collectives) -> None:
        self.sampling = sampling
        self.head = head
        self.tp = tp
        self.device = head.weight.device
        self.stop_tokens = torch.tensor(sampling.eos_token_id, dtype=torch.long, device=self.device)
        self._stop_columns = self._own_columns(sampling.eos_token_id)
        self._suppressed_columns = self._own_columns(sampling.suppress_tokens)

    def tokens_seen(self, prompts: list[Tensor]) -> Tensor:
        """Returns the `seen` that `choose` takes, with a row for each prompt.

        It is bool [prompts, V + 1], whose last column takes other ranks' tokens. Without a
        repetition penalty it has no columns.
        """
        if self.sampling.repetition_penalty == 1:
            return torch.empty(len(prompts), 0, dtype=torch.bool, device=self.device)
        seen = torch.zeros(len(prompts), len(self.head.own) + 1, dtype=torch.bool, device="cpu")
        for row, ids in zip(seen, prompts, strict=True):
            row[self._column_or_last(ids)] = True
        return seen.to(self.device)

    def choose(
        self,
        logits: Tensor,
        seen: Tensor,
        noise: Noise,
        kernels: KernelSuite,
    ) -> tuple[Tensor, Tensor]:
        """Returns the tokens and their log-probabilities, [T] each, and adds them to `seen`.

        A log-probability is the training pass's: at the temperature, and over all tokens.
        """
        head = self.head
        scores = self._scores(logits, seen, noise.step)
        if self.sampling.do_sample:
            best, columns = kernels.draw_tokens(scores, self._floors(scores), noise, head.own.start)
        else:
            best, columns = scores.max(1)

        scale, tanh_scale = head.logit_scale(self.sampling.temperature)
        lse, chosen, _ = kernels.cross_entropy_fwd(logits, columns, scale, False, tanh_scale)
        ids = (columns + head.own.start).float()  # exact up to 2^24
        bests, *others = self.tp.stack(torch.stack([best, lse, chosen, ids])).unbind(1)
        lse, chosen, ids = others
        winner = bests.argmax(0, keepdim=True)
        tokens = ids.gather(0, winner)[0].long()
        if seen.shape[1]:
            seen.scatter_(1, self._column_or_last(tokens)[:, None], True)
        return tokens, chosen.gather(0, winner)[0] - lse.logsumexp(0)

    def _scores(self, logits: Tensor, seen: Tensor, step: Tensor) -> Tensor:
        """Returns the fp32 [T, V] whose softmax is drawn from, before any floor."""
        sampling = self.sampling
        scores = self.head.shaped(
            logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        )
        if sampling.temperature != 1:
            scores /= sampling.temperature
        penalty = sampling.repetition_penalty
        if penalty != 1:
            penalised = torch.where(scores < 0, scores * penalty, scores / penalty)
            scores = penalised.where(seen[:, :-1], scores)
        if sampling.min_new_tokens and len(self._stop_columns):
            stops = scores.index_select(1, self._stop_columns)
            stops.masked_fill_(step < sampling.min_new_tokens, -math.inf)
            scores.index_copy_(1, self._stop_columns, stops)
        if len(self._suppressed_columns):
            scores.index_fill_(1, self._suppressed_columns, -math.inf)
        return scores

    def _floors(self, scores: Tensor) -> Tensor:
        """Returns the least score that each row may draw, [T]. Tokens that tie with it stay."""
        sampling = self.sampling
        floors = scores.new_full((len(scores), 1), -math.inf)
        ranked = None
        if 0 < sampling.top_k < self.head.size:
            ranked = scores.topk(min(sampling.top_k, scores.shape[1])).values
            candidates = F.pad(ranked, (0, sampling.top_k - ranked.shape[1]), value=-math.inf)
            everyones = self.tp.stack(candidates).transpose(0, 1).flatten(1)
            floors = everyones.topk(sampling.top_k).values[:, -1:]
        if sampling.top_p == 1 and not sampling.min_p:
            return floors[:, 0].contiguous()

        largest = self.tp.all_reduce(scores.amax(1, keepdim=True), dist.ReduceOp.MAX)
        if sampling.top_p < 1:
            masses = _masses(scores, largest).masked_fill_(scores < floors, 0)
            total = self.tp.all_reduce(masses.sum(1, keepdim=True))
            goal = (total.double() * sampling.top_p).ceil().long().clamp(min=1)
            if ranked is None:
                ranked = scores.sort(descending=True).values
            floors = floors.fmax(_floor_with_mass(ranked, largest, goal, self.tp))
        if sampling.min_p:
            floors = floors.maximum(largest + math.log(sampling.min_p))
        return floors[:, 0].contiguous()

    def _own_columns(self, ids: Iterable[int]) -> Tensor:
        own = self.head.own
        columns = sorted({token - own.start for token in ids if token in own})
        return torch.tensor(columns, dtype=torch.long, device=self.device)

    def _column_or_last(self, ids: Tensor) -> Tensor:
        own = self.head.own
        return (ids - own.start).where((ids >= own.start) & (ids < own.stop), len(own))


def _masses(scores: Tensor, largest: Tensor) -> Tensor:
    return (scores - largest).exp_().div_(MASS_UNIT).long()


def _ordered(bits: Tensor) -> Tensor:
    """Turns floats' int32 bits into integers that are in the floats' order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _floor_with_mass(ranked: Tensor, largest: Tensor, goal: Tensor, tp: Collectives) -> Tensor:
    """Returns the highest floor that leaves `goal` of the mass on all ranks together, [T, 1].

    `ranked` has this rank's best scores, falling. The floor's bits are found a digit at a time,
    from the highest. If all of `ranked` has too little mass, the result is NaN.
    """
    rising = (~_ordered(ranked.view(torch.int32))).long()  # as searchsorted needs them
    mass_of_first = F.pad(_masses(ranked, largest).cumsum(1), (1, 0))
    digits = torch.arange(2**DIGIT_BITS, device=ranked.device)
    floor = torch.full_like(goal, -(2**31))
    for shift in range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
        counts = torch.searchsorted(rising, ~(floor + (digits << shift)), right=True)
        enough = tp.all_reduce(mass_of_first.gather(1, counts)) >= goal
        floor += enough[:, 1:].sum(1, keepdim=True) << shift
    return _ordered(floor.int()).view(torch.float32)
