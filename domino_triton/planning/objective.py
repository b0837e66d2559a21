"""What a head makes of its shard of the logits: a result a row, which takes a gradient a row."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.operands import aligned_rows
from ..scheduler.plan import COMM, Op
from .rows import pad_rows
from .setup import Setup
from .site import Buffer, Site
from .sublayer import Sources

TARGETS = "targets"


class HeadSite(Site):
    logits = Buffer()  # this rank's columns, and in the backward pass their gradient
    summary = Buffer()
    lse = Buffer()
    result = Buffer()
    d_result = Buffer()
    d_hidden = Buffer()


class Objective(ABC):
    """`runs` are the tp ranks' parts of the vocabulary. One is part of a `Call`, so it is frozen."""

    def sources(self, setup: Setup) -> Sources:
        return {}

    @abstractmethod
    def forward_ops(self, site: HeadSite, runs: Sequence[range]) -> list[Op]:
        """From `logits` to `result`."""

    @abstractmethod
    def backward_ops(self, site: HeadSite, runs: Sequence[range]) -> list[Op]:
        """From `d_result` to the gradient of the logits, as `logits`."""


@dataclass(frozen=True)
class Logits(Objective):
    """The whole row, gathered."""

    def forward_ops(self, site: HeadSite, runs: Sequence[range]) -> list[Op]:
        tp = site.setup.tp

        def gather(logits: Tensor) -> Tensor:
            full = logits.new_zeros(tp.size, len(logits), max(map(len, runs)))
            full[tp.rank, :, : len(runs[tp.rank])] = logits
            return torch.cat([shard[:, : len(run)] for shard, run in zip(tp.all_gather(full), runs, strict=True)], 1)

        lane = COMM if tp.size > 1 else None
        return [site.op("all_gather", gather, logits=site.logits, writes=[site.result], lane=lane)]

    def backward_ops(self, site: HeadSite, runs: Sequence[range]) -> list[Op]:
        own = runs[site.setup.tp.rank]

        def take(d_result: Tensor) -> Tensor:
            return aligned_rows(d_result, len(own)).copy_(d_result[:, own.start : own.stop])

        return [site.op("logit gradient", take, d_result=site.d_result, writes=[site.logits])]


@dataclass(frozen=True)
class LogProbability(Objective):
    """Of the row's target, in fp32. Only two numbers a row cross the ranks."""

    def sources(self, setup: Setup) -> Sources:
        return {TARGETS: lambda inputs: pad_rows(inputs.targets, setup.rows, -100)}

    def forward_ops(self, site: HeadSite, runs: Sequence[range]) -> list[Op]:
        setup, tp, first = site.setup, site.setup.tp, runs[site.setup.tp.rank].start

        def summarise(logits: Tensor, targets: Tensor) -> Tensor:
            return setup.kernels.summarise(logits, targets[site.chunk.rows] - first)

        def combine(summary: Tensor) -> tuple[Tensor, Tensor]:
            levels, picked = tp.stack(summary).unbind(1)
            return (lse := levels.logsumexp(0)), picked.sum(0) - lse

        what, lane = ("all_gather", COMM) if tp.size > 1 else ("loss", None)
        return [
            site.op("softmax", summarise, logits=site.logits, targets=TARGETS, writes=[site.summary]),
            site.op(what, combine, summary=site.summary, writes=[site.lse, site.result], lane=lane),
        ]

    def backward_ops(self, site: HeadSite, runs: Sequence[range]) -> list[Op]:
        kernels, first = site.setup.kernels, runs[site.setup.tp.rank].start

        def differentiate(d_result: Tensor, logits: Tensor, targets: Tensor, lse: Tensor) -> Tensor:
            kernels.differentiate(logits, targets[site.chunk.rows] - first, lse, -d_result)
            return logits

        return [
            site.op(
                "logit gradient",
                differentiate,
                d_result=site.d_result,
                logits=site.logits,
                targets=TARGETS,
                lse=site.lse,
                writes=[site.logits],
            )
        ]
