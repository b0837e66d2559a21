"""One rank's model, optimizer and data, and the steps that it can take."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.packing import Samples
from ..data.stop_tokens import token_learning_rate
from ..models.adapters.adapter import all_linear_config
from ..models.balancing import selection_biases
from ..models.configs import is_preset
from ..models.loading import from_config, from_pretrained, load_carried
from ..models.model import Model
from ..nn.balance import load_imbalance
from ..sharding.ranks import Ranks
from ..sharding.record import dimensions_of
from ..training.muon import Muon
from ..training.optimizer import ShardedOptimizer
from .job import Job, samples_of
from .resuming import DATA_RULES
from .schedules import rate_factor

BETAS = (0.9, 0.95)  # AdamW's
LOAD_METRICS = ("expert_load", "idle_experts")  # as `load_imbalance` gives them


class Worker:
    """Takes a rank's training steps. It writes no file, and decides nothing about when to stop.

    State:
        model, optimizer  The optimizer's groups are the matrices, the vectors and, if an adapter
                          trains any, the tokens' embeddings. Muon splits the first in two.
        steps_done        With `samples_seen`, all that says where the run is in its data. The
        samples_seen      loop sets both when it resumes.
        metrics           The names of `gradients`' results.

    A step is three calls, of which only the last runs on the device and may be captured:

        inputs = worker.next_inputs()
        worker.advance()
        results = worker.step(*inputs)

    `batches` is [micro-batches, 3, sequences, seq]: this replica's ids, positions and labels.
    `dropout` is [2]: the step's key, and the index of this replica's first token in the step.
    """

    def __init__(self, job: Job, ranks: Ranks) -> None:
        settings = job.settings
        self.job = job
        self.ranks = ranks
        self.model = _build_model(job, ranks)
        self.optimizer = _build_optimizer(self.model, job)
        self.samples = samples_of(job.data, job.layout.seq, settings.seed)
        self.held_out: Samples | None = None
        if job.eval_data:
            self.held_out = samples_of(job.eval_data, job.layout.seq, trained_on=job.data)
        self.steps_done = 0
        self.samples_seen = 0

        self.peak_lr = settings.lr or 0.0
        self.peak_token_lr = token_learning_rate(
            self.peak_lr,
            job.new_stop,
            job.config.hidden_size,
            job.steps,
            self._lr_factor,
        )
        decoder = self.model.decoder
        self.metrics: tuple[str, ...] = ("loss",)
        if decoder.has_experts:
            self.metrics += ("aux_loss", *LOAD_METRICS)
        has_aux_loss = decoder.has_experts and decoder.family.vocabulary_head
        in_transformers = has_aux_loss and decoder.family.aux_loss
        self.aux_loss_coef = settings.router_aux_loss_coef
        if self.aux_loss_coef is None and in_transformers and job.config.output_router_logits:
            self.aux_loss_coef = job.config.router_aux_loss_coef
        # transformers' balancing loss counts the choices without the bias, from the logits.
        self.needs_router_logits = bool(
            self.aux_loss_coef and in_transformers and selection_biases(decoder)
        )

    def data_state(self) -> dict[str, Any]:
        """Returns the position in the data and what it depends on, as a checkpoint stores them."""
        return {
            "step": self.steps_done,
            "samples": self.samples_seen,
            "rows": self.samples.per_epoch,
            "data_rules": DATA_RULES,
            "data": self.job.data.fingerprint,
            "seed": self.job.settings.seed,
            "seq": self.job.layout.seq,
            "objective": self.job.settings.objective,
        }

    def next_tokens(self) -> int:
        """Counts the next step's tokens over all replicas, without padding."""
        return self.samples.tokens_in(self._next_samples())

    def next_inputs(self) -> tuple[Any, Any]:
        """Returns the next step's `batches` and `dropout`, on the device."""
        batches, first_sequence = self._own_batches(self.samples, self._next_samples())
        key = (self.job.settings.seed * 2**32 + self.steps_done) % 2**62
        dropout = torch.tensor([key, first_sequence * self.job.layout.seq])
        return batches, self._to_device(dropout)

    def advance(self) -> float:
        """Counts the next step as done, and sets and returns its learning rate."""
        self.samples_seen = self._next_samples().stop
        self.steps_done += 1
        factor = self._lr_factor(self.steps_done)
        lr = self.peak_lr * factor
        token_embeddings = _token_embeddings(self.model)
        for group in self.optimizer.param_groups:
            if any(parameter in token_embeddings for parameter in group["params"]):
                group.update(lr=self.peak_token_lr * factor, weight_decay=0.0)
            elif any(dimensions_of(parameter) > 1 for parameter in group["params"]):
                group.update(lr=lr, weight_decay=self.job.settings.weight_decay)
            else:
                group.update(lr=lr, weight_decay=0.0)
        return lr

    def step(self, *inputs: Any) -> Tensor:
        """Trains on a step's batches.

        Returns the gradient norm, whether the step was skipped, and then `gradients`' results.
        """
        results, expert_counts = self.gradients(*inputs)
        self.optimizer.step()
        rate = self.job.settings.selection_bias_rate
        if rate and expert_counts is not None:
            # Counts that are all equal leave the biases alone, as a skipped step does the weights.
            counts = expert_counts.masked_fill(self.optimizer.skipped.bool(), 0)
            self.model.update_selection_bias(counts, rate)
        of_optimizer = torch.stack([self.optimizer.grad_norm, self.optimizer.skipped.float()])
        return torch.cat([of_optimizer, results])

    def gradients(self, batches: Tensor, dropout: Tensor) -> tuple[Tensor, Tensor | None]:
        """Runs forward and backward over the micro-batches.

        Returns the results, which are the step's `metrics`, and its `expert_counts`.
        """
        label_count = self.ranks.dp.all_reduce((batches[:, 2] != -100).sum())
        masks, token_shares = self._padding_masks(batches[:, 1])
        key, first_token = dropout
        losses = []
        aux_losses = []
        expert_counts = []
        for number, (ids, positions, labels) in enumerate(batches):
            out = self.model(
                ids,
                attention_mask=masks[number],
                position_ids=positions,
                labels=labels,
                num_items_in_batch=label_count,
                output_router_logits=self.needs_router_logits,
                keep_logits=self.job.layout.recompute != "sublayers",
                dropout_key=key,
                first_row=first_token + number * ids.numel(),
            )
            loss = out.loss_without_aux
            if token_shares is not None:
                aux_loss = out.aux_loss * token_shares[number]
                if self.aux_loss_coef:
                    loss = loss + self.aux_loss_coef * aux_loss
                aux_losses.append(aux_loss.detach())
                expert_counts.append(out.expert_counts)
            del out  # Its hidden states would outlast the next forward pass.
            self._backward(loss)
            losses.append(loss.detach())

        results = [torch.stack(losses).sum()]
        counts = None
        if token_shares is not None:
            counts = torch.stack(expert_counts).sum(0)
            results.append(torch.stack(aux_losses).sum())
            results.extend(load_imbalance(counts))
        return torch.stack(results), counts

    @torch.no_grad()
    def evaluate(self, interrupted: Callable[[], int]) -> dict[str, float] | None:
        """Returns the means over all held-out data by name, or None if it was interrupted.

        `interrupted` is asked before each batch.
        """
        self.model.eval()
        try:
            return self._held_out_means(interrupted)
        finally:
            self.model.train()

    def _held_out_means(self, interrupted: Callable[[], int]) -> dict[str, float] | None:
        """A replica that runs out of samples takes empty ones."""
        assert self.held_out is not None
        numbers = range(self.held_out.per_epoch)
        batch_size = self.job.settings.batch
        total, label_count = torch.zeros(2, dtype=torch.float64, device=self.ranks.device)
        for start in numbers[::batch_size]:
            if interrupted():
                return None
            batches, _ = self._own_batches(self.held_out, numbers[start : start + batch_size])
            for ids, positions, labels in batches:
                total += self.model(
                    ids,
                    position_ids=positions,
                    labels=labels,
                    num_items_in_batch=1,
                    output_router_logits=False,
                ).loss
                label_count += (labels != -100).sum()
        return {"loss": (total / self.ranks.dp.all_reduce(label_count).clamp(min=1)).item()}

    def _backward(self, loss: Tensor) -> None:
        if self.job.layout.dtype == "float16":
            loss = self.optimizer.scale(loss)
        loss.backward()

    def _lr_factor(self, step: int) -> float:
        settings = self.job.settings
        return rate_factor(settings.schedule, step, settings.warmup or 0, self.job.steps)

    def _next_samples(self) -> range:
        """Returns the next step's samples. Under --epochs the last step takes what is left."""
        end = min(self.samples_seen + self.job.settings.batch, self.job.last_sample)
        return range(self.samples_seen, int(end))

    def _own_batches(self, samples: Samples, numbers: Sequence[int]) -> tuple[Tensor, int]:
        """Returns this replica's `batches`, and its first sample's index in `numbers`.

        They are filled up with empty sequences.
        """
        layout = self.job.layout
        per_replica = math.ceil(len(numbers) / layout.dp)
        first = self.ranks.dp.rank * per_replica
        sequences = layout.micro_batches * layout.micro_batch
        batch = torch.from_numpy(samples.batch(numbers[first : first + per_replica], sequences))
        batches = batch.unflatten(1, (layout.micro_batches, -1)).transpose(0, 1).contiguous()
        return self._to_device(batches), first

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.ranks.device.type != "cuda":
            return tensor
        return tensor.pin_memory().to(self.ranks.device, non_blocking=True)

    def _padding_masks(self, positions: Tensor) -> tuple[Sequence[Tensor | None], Tensor | None]:
        """Returns each micro-batch's attention mask, and its share of the step's tokens.

        `positions` is [micro-batches, sequences, seq], and padding is the run of zeros that ends a
        sequence. Only the experts' usage would notice it, so other models get None for both.
        """
        if not self.model.decoder.has_experts:
            return [None] * len(positions), None
        masks = positions.flip(-1).cummax(-1).values.flip(-1) > 0
        tokens = self.ranks.dp.all_reduce(masks.sum((1, 2)))
        return masks.unbind(), tokens / tokens.sum().clamp(min=1)


def _build_model(job: Job, ranks: Ranks) -> Model:
    settings = job.settings
    options = job.layout.engine_options() | {"dtype": getattr(torch, job.layout.dtype)}
    if job.weights:
        if not settings.quantize:  # Files in nf4 say for themselves which weights are.
            options["quantization_config"] = None
        options.update(settings.overrides)
        torch.manual_seed(settings.seed)  # for a new score head
        model = from_pretrained(job.weights, ranks, **options)
    else:
        model = from_config(job.config, ranks, seed=settings.seed, **options)
    if job.tower:
        load_carried(model, job.tower)
    # The job's own say where generation stops.
    model.decoder.source.tokenizer_files = job.tokenizer_files
    model.config = job.config
    if job.pad_token_id is not None:  # Set any sooner, it would freeze that token's embedding.
        model.config.pad_token_id = job.pad_token_id

    if job.adapter:
        # These two name the adapter's base.
        model.config.name_or_path = "" if is_preset(settings.model) else settings.model
        model.decoder.source.revision = settings.revision
        torch.manual_seed(settings.seed)
        model.add_adapter(all_linear_config(model.decoder, job.adapter, job.trained_tokens))
    return model


def _build_optimizer(model: Model, job: Job) -> ShardedOptimizer:
    options: dict[str, Any] = {
        "params": _parameter_groups(model),
        "clip": job.settings.clip or None,
        "offload": job.layout.offloads_optimizer,
    }
    if job.layout.optimizer == "muon":
        # Its updates are then as large as AdamW's, so one --lr suits both.
        return Muon(model, adjust_lr_fn="match_rms_adamw", adamw_betas=BETAS, **options)
    return ShardedOptimizer(model, betas=BETAS, **options)


def _token_embeddings(model: Model) -> dict[Tensor, None]:
    """Returns those that an adapter trains, as a dict since a tied head has the embedding's."""
    ends = model.decoder.vocabulary_ends.values()
    return dict.fromkeys(end.token_rows for end in ends if end.token_rows is not None)


def _parameter_groups(model: Model) -> list[dict[str, Any]]:
    token_embeddings = _token_embeddings(model)
    others = [p for p in model.parameters() if p.requires_grad and p not in token_embeddings]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in others if dimensions_of(p) > 1]},
        {"params": [p for p in others if dimensions_of(p) <= 1]},
    ]
    if token_embeddings:
        groups.append({"params": list(token_embeddings)})
    return groups
