"""One rank's model, optimizer and data, and the steps that it can take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.mixture import pack
from ..data.packing import Packed
from ..models.adapter import all_linear_config
from ..models.configs import is_preset
from ..models.loading import from_config, from_pretrained
from ..models.model import Model
from ..nn.balance import load_imbalance
from ..planning.overlap import Overlap
from ..sharding.ranks import Ranks
from ..training.optimizer import ShardedOptimizer
from .job import Job
from .resuming import DATA_RULES
from .schedules import rate_factor

STOP_LOGITS = 40  # how far a new stop token's logit can rise in a run


class Worker:
    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self.ranks, settings = job, ranks, job.settings
        options: dict[str, Any] = {
            "dtype": getattr(torch, job.layout.dtype),
            "recompute": settings.recompute,
        }
        options["precision"], options["graphs"] = (
            job.layout.precision,
            False,
        )  # The loop captures whole steps.
        options["overlap"] = settings.chunks and Overlap(settings.chunks, sharded=ranks.tp.size > 1)
        self.model: Model = (
            from_pretrained(job.weights, ranks, **options)
            if job.weights
            else from_config(job.config, ranks, seed=settings.seed, **options)
        )
        self.model.decoder.source.tokenizer_files, self.model.config = (
            job.tokenizer_files,
            job.config,
        )  # These say where generation stops.
        if settings.adapter:
            self.model.config.name_or_path = (
                "" if is_preset(settings.model) else settings.model
            )  # the adapter's base
            self.model.decoder.source.revision = settings.revision
            torch.manual_seed(settings.seed)
            self.model.add_adapter(
                all_linear_config(self.model.decoder, settings.adapter, job.trained_tokens)
            )
        ends = self.model.decoder.embedding, self.model.decoder.head
        token_rows = dict.fromkeys(end.token_rows for end in ends if end.token_rows is not None)
        learning = [p for p in self.model.parameters() if p.requires_grad and p not in token_rows]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in learning if (p.ndim > 1) == matrix]} for matrix in (True, False)
        ]
        if token_rows:
            groups.append({"params": list(token_rows)})
        self.token_rate = self._token_rate()
        self.optimizer = ShardedOptimizer(
            self.model, params=groups, clip=settings.clip or None, betas=(0.9, 0.95)
        )
        self.samples = pack(job.data, job.layout.seq, settings.seed)
        self.held_out = pack(job.eval_data, job.layout.seq, None) if job.eval_data else None
        self.steps_done = self.samples_seen = 0
        self.balancing = settings.router_aux_loss_coef
        if self.balancing is None and self.model.decoder.has_experts:
            self.balancing = job.config.router_aux_loss_coef * job.config.output_router_logits

    def _token_rate(self) -> float:
        """The peak learning rate of an adapter's token rows.

        A base model has learnt never to write a chat's end of turn: its logit is some 20 too low. A step of Adam moves
        that logit by about the rate times the hidden size, so at the adapter's own rate a short run would never stop.
        """
        settings, steps = self.job.settings, self.job.steps
        if not (settings.lr and self.job.new_stop):
            return settings.lr or 0.0
        counted = range(1, min(steps, 10**4) + 1)  # A longer run has time enough.
        total = sum(
            rate_factor(settings.schedule, step, settings.warmup or 0, steps) for step in counted
        )
        return max(settings.lr, STOP_LOGITS / (self.job.config.hidden_size * total))

    def place(self) -> dict[str, int]:
        """In the data, with what it depends on."""
        return {
            "step": self.steps_done,
            "samples": self.samples_seen,
            "rows": self.samples.per_epoch,
            "data_rules": DATA_RULES,
            "data": self.job.data.fingerprint,
            "seed": self.job.settings.seed,
            "seq": self.job.layout.seq,
        }

    def _own_rows(self, samples: Packed, numbers: Sequence[int]) -> tuple[Tensor, int]:
        """[micro-batches, 3, sequences, tokens], filled up with empty rows; and the first one's place in `numbers`."""
        layout = self.job.layout
        share = -(-len(numbers) // layout.dp)
        first = self.ranks.dp.rank * share
        rows = samples.batch(
            numbers[first : first + share], layout.micro_batches * layout.micro_batch
        )
        batches = (
            torch.from_numpy(rows)
            .unflatten(1, (layout.micro_batches, -1))
            .transpose(0, 1)
            .contiguous()
        )
        return self._on_device(batches), first

    def _on_device(self, tensor: Tensor) -> Tensor:
        device = self.ranks.device
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
        )

    def _coming(self) -> range:
        """The samples of the coming step. Under --epochs the last step takes what is left."""
        return range(
            self.samples_seen,
            int(min(self.samples_seen + self.job.settings.batch, self.job.last_sample)),
        )

    def next_tokens(self) -> int:
        """How many tokens the coming step has over all replicas, without padding."""
        return self.samples.tokens_in(self._coming())

    def next_inputs(self) -> tuple[Tensor, Tensor]:
        """The batches of the coming step, and its dropout key and first row."""
        settings = self.job.settings
        batches, first = self._own_rows(self.samples, self._coming())
        key = (settings.seed * 2**32 + self.steps_done) % 2**62
        return batches, self._on_device(torch.tensor([key, first * self.job.layout.seq]))

    def advance(self) -> float:
        """Counts the coming step, and returns its learning rate."""
        settings = self.job.settings
        self.steps_done, self.samples_seen = self.steps_done + 1, self._coming().stop
        factor = rate_factor(
            settings.schedule, self.steps_done, settings.warmup or 0, self.job.steps
        )
        rate = (settings.lr or 0.0) * factor
        matrices, vectors, *token_rows = self.optimizer.param_groups
        matrices.update(lr=rate, weight_decay=settings.weight_decay)
        vectors.update(lr=rate, weight_decay=0.0)
        for group in token_rows:
            group.update(lr=self.token_rate * factor, weight_decay=0.0)
        return rate

    def _real(self, positions: Tensor) -> tuple[Sequence[Tensor | None], Tensor | None]:
        """For a model with experts: each micro-batch's mask, and its share of the step's tokens.

        Padding is the run of positions 0 that ends a row. Only the experts' usage would notice it.
        """
        if not self.model.decoder.has_experts:
            return [None] * len(positions), None
        masks = positions.flip(-1).cummax(-1).values.flip(-1) > 0
        tokens = self.ranks.dp.all_reduce(masks.sum((1, 2)))
        return masks.unbind(), tokens / tokens.sum().clamp(min=1)

    def gradients(self, batches: Tensor, key: Tensor) -> Tensor:
        """Forward and backward over the micro-batches. Returns the step's mean loss, and the journal's `BALANCE`."""
        count, (masks, shares) = (
            self.ranks.dp.all_reduce((batches[:, 2] != -100).sum()),
            self._real(batches[:, 1]),
        )
        options: dict[str, Any] = {
            "keep_logits": self.job.settings.recompute != "sublayers",
            "dropout_key": key[0],
        }
        losses, balances, counts = [], [], []
        for number, (ids, positions, labels) in enumerate(batches):
            options["first_row"] = key[1] + number * ids.numel()
            out = self.model(
                ids, masks[number], positions, labels, count, output_router_logits=False, **options
            )
            loss = out.loss
            if shares is not None:
                balance = out.aux_loss * shares[number]
                loss = loss + self.balancing * balance if self.balancing else loss
                balances.append(balance.detach())
                counts.append(out.expert_counts)
            del out  # Its hidden states would outlast the next forward pass.
            (self.optimizer.scale(loss) if self.job.layout.dtype == "float16" else loss).backward()
            losses.append(loss.detach())
        results = [torch.stack(losses).sum()]
        if shares is not None:
            results += [torch.stack(balances).sum(), *load_imbalance(torch.stack(counts).sum(0))]
        return torch.stack(results)

    def step(self, batches: Tensor, key: Tensor) -> Tensor:
        results = self.gradients(batches, key)
        self.optimizer.step()
        return torch.cat(
            [torch.stack([self.optimizer.grad_norm, self.optimizer.skipped.float()]), results]
        )

    @torch.no_grad()
    def evaluate(self, interrupted: Callable[[], int]) -> float | None:
        """The mean loss over all the held-out tokens; None if it was interrupted, which is asked before each batch.

        A replica that runs out of samples takes empty ones.
        """
        assert self.held_out is not None
        samples, size = self.held_out, self.job.settings.batch
        total, count = torch.zeros(2, dtype=torch.float64, device=self.ranks.device)
        self.model.eval()
        try:
            for first in range(0, samples.per_epoch, size):
                if interrupted():
                    return None
                batches, _ = self._own_rows(
                    samples, range(first, min(first + size, samples.per_epoch))
                )
                for ids, positions, labels in batches:
                    total += self.model(
                        ids, None, positions, labels, 1, output_router_logits=False
                    ).loss
                    count += (labels != -100).sum()
        finally:
            self.model.train()
        return (total / self.ranks.dp.all_reduce(count).clamp(min=1)).item()
