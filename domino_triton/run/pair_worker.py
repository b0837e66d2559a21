"""The steps of DPO and of a reward model, on preference pairs.

Both give each side a reward, and train on -log sigmoid(chosen - rejected). DPO's reward is beta
times how much the side's log-probability has risen since the start. A reward model's is its score.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.pairs import PairSamples
from ..models.modes import disable_dropout
from ..models.output import Output
from ..nn.balance import load_imbalance
from ..sharding.ranks import Ranks
from .job import Job
from .worker import LOAD_METRICS, Worker

PAIR_METRICS = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")


class PairBatch(NamedTuple):
    """A replica's pairs in one forward pass. Rows 2n and 2n + 1 are pair n's two sides."""

    pairs: list[int]  # their numbers in the corpus. With none, the rows are padding.
    rows: Tensor  # [3, rows, tokens], on the host: ids, attention mask and labels
    reference: Tensor | None  # [pairs, 2], where it is known in advance
    margins: Tensor  # [pairs], by which the chosen reward is to lead


class PairWorker(Worker):
    """A worker whose samples are pairs. Its step is not captured whole, but its passes replay.

    A step's inputs are its `batches`, and how many pairs all replicas have in them.
    """

    samples: PairSamples
    held_out: PairSamples | None

    def __init__(self, job: Job, ranks: Ranks) -> None:
        super().__init__(job, ranks)
        self.is_dpo = job.settings.objective == "dpo"
        self.beta = job.settings.beta or 0.0
        self.metrics = PAIR_METRICS
        if self.model.decoder.has_experts:
            self.metrics += ("aux_loss", *LOAD_METRICS) if self.is_dpo else LOAD_METRICS
        disable_dropout(self.model)  # Otherwise two rewards would differ by noise.

    def data_state(self) -> dict[str, Any]:
        state = super().data_state()
        is_first = self.ranks.tp.rank == self.ranks.dp.rank == 0  # Only its state is written.
        if self.job.reference and is_first:
            state["reference"] = self.job.reference.state()
        return state

    @torch.no_grad()
    def score_reference(self, report: Callable[[int, int], None]) -> None:
        """Fills in what the job's `reference` lacks. The model must be as it started.

        `report` gets the pairs done so far, and their total.
        """
        job = self.job
        if job.reference is None:
            return
        work = [(self.samples, job.reference.missing(self.samples, job.start.samples, job.end))]
        if self.held_out:
            work.append((self.held_out, job.reference.missing(self.held_out, 0, math.inf)))
        total = sum(len(pairs) for _, pairs in work)
        done = 0
        for samples, pairs in work:
            if not pairs:
                continue
            table = job.reference.table(samples.corpus)
            scores = torch.zeros(table.shape, device=self.ranks.device)
            for some in self._in_steps(pairs):
                report(done, total)
                for batch in self._own_pair_batches(samples, some):
                    scores[batch.pairs] = self._log_probabilities(batch)[0]
                done += len(some)
            table[pairs] = self.ranks.dp.all_reduce(scores).cpu().numpy()[pairs]

    def next_inputs(self) -> tuple[list[PairBatch], int]:
        pairs = list(map(self.samples.pair_at, self._next_samples()))
        return self._own_pair_batches(self.samples, pairs), len(pairs)

    def gradients(self, batches: Any, pair_count: Any) -> tuple[Tensor, Tensor | None]:
        dp = self.ranks.dp
        token_shares = self._token_shares(batches)
        sums = []
        aux_losses = []
        expert_counts = []
        for number, batch in enumerate(batches):
            rewards, out = self._rewards(batch)
            own = _sums(rewards, batch.margins)
            loss = own[0] * (dp.size / pair_count)  # Gradients are averaged over dp.
            if token_shares is not None:
                assert out.aux_loss is not None
                aux_loss = out.aux_loss * token_shares[number]
                if self.aux_loss_coef:
                    loss = loss + self.aux_loss_coef * aux_loss
                aux_losses.append(aux_loss.detach())
            if self.model.decoder.has_experts:
                expert_counts.append(out.own_expert_counts())
            del out  # Its hidden states would outlast the next forward pass.
            self._backward(loss)
            sums.append(own.detach())

        results = dp.all_reduce(torch.stack(sums).sum(0)) / pair_count
        if aux_losses:
            aux_loss = torch.stack(aux_losses).sum()
            results[0] += (self.aux_loss_coef or 0) * aux_loss
            results = torch.cat([results, aux_loss[None]])
        if not expert_counts:
            return results, None
        counts = dp.all_reduce(torch.stack(expert_counts).sum(0))
        return torch.cat([results, load_imbalance(counts)]), counts

    def _held_out_means(self, interrupted: Callable[[], int]) -> dict[str, float] | None:
        assert self.held_out is not None
        pairs = list(map(self.held_out.pair_at, range(self.held_out.per_epoch)))
        total = torch.zeros(len(PAIR_METRICS), dtype=torch.float64, device=self.ranks.device)
        for some in self._in_steps(pairs):
            if interrupted():
                return None
            for batch in self._own_pair_batches(self.held_out, some):
                total += _sums(self._rewards(batch)[0], batch.margins)
        means = self.ranks.dp.all_reduce(total) / len(pairs)
        return dict(zip(PAIR_METRICS, means.tolist(), strict=True))

    def _rewards(self, batch: PairBatch) -> tuple[Tensor, Output]:
        """Returns each side's reward, [pairs, 2] in fp32, and the model's output."""
        if not self.is_dpo:
            ids, mask, _ = batch.rows
            out = self.model(ids, attention_mask=mask)
            return out.logits.float().view(-1, 2)[: len(batch.pairs)], out
        reference = batch.reference
        if reference is None:
            with torch.no_grad(), self.model.disable_adapter():
                reference = self._log_probabilities(batch)[0]
        log_probabilities, out = self._log_probabilities(batch)
        return self.beta * (log_probabilities - reference), out

    def _log_probabilities(self, batch: PairBatch) -> tuple[Tensor, Output]:
        """Returns those of each side's replies, [pairs, 2], and the model's output."""
        ids, mask, labels = batch.rows
        out = self.model(
            ids,
            attention_mask=mask,
            labels=labels,
            output_router_logits=self.needs_router_logits and torch.is_grad_enabled(),
            keep_logits=self.job.layout.recompute != "sublayers",
        )
        return out.token_logprobs.sum(1).view(-1, 2)[: len(batch.pairs)], out

    def _token_shares(self, batches: Sequence[PairBatch]) -> Tensor | None:
        """Returns each micro-batch's share of the step's tokens, if there is a balancing loss."""
        if "aux_loss" not in self.metrics:
            return None
        own = torch.stack([batch.rows[1].sum() for batch in batches])
        tokens = self.ranks.dp.all_reduce(self._to_device(own))
        return tokens / tokens.sum().clamp(min=1)

    def _in_steps(self, pairs: list[int]) -> Iterator[list[int]]:
        size = self.job.settings.batch
        return (pairs[start : start + size] for start in range(0, len(pairs), size))

    def _own_pair_batches(self, samples: PairSamples, pairs: list[int]) -> list[PairBatch]:
        """Returns this replica's share of a step. All replicas get as many micro-batches."""
        layout = self.job.layout
        per_replica = math.ceil(len(pairs) / layout.dp)
        first = self.ranks.dp.rank * per_replica
        own = pairs[first : first + per_replica]
        starts = range(0, per_replica, layout.micro_batch)
        return [self._pair_batch(samples, own[n : n + layout.micro_batch]) for n in starts]

    def _pair_batch(self, samples: PairSamples, pairs: list[int]) -> PairBatch:
        def on_device(values: np.ndarray) -> Tensor:
            return self._to_device(torch.from_numpy(values[pairs]))

        rows = torch.from_numpy(samples.rows(pairs))
        reference = self.job.reference
        return PairBatch(
            pairs=pairs,
            rows=rows.pin_memory() if self.ranks.device.type == "cuda" else rows,
            reference=on_device(reference.table(samples.corpus)) if reference else None,
            margins=on_device(samples.corpus.pairs["margin"]),
        )


def _sums(rewards: Tensor, margins: Tensor) -> Tensor:
    """Returns the sums of `PAIR_METRICS` over some pairs. `rewards` is [pairs, 2]."""
    chosen, rejected = rewards.unbind(1)
    lead = chosen - rejected
    losses = -F.logsigmoid(lead - margins)
    return torch.stack([losses, (lead > 0).float(), lead, chosen, rejected]).sum(1)
