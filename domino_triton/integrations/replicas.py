"""An accelerator whose processes are the dp replicas."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from ..models.model import Model
from ..sharding.announcements import announce_collective
from ..sharding.full_tensors import clip_grad_norm_
from ..sharding.store_vote import values_among
from ..training.optimizer import ShardedOptimizer
from .batches import BatchPart, CurrentBatch, is_language_model
from .host_copies import send
from .loaders import Division, IndexedLoader, StreamLoader
from .wrapped import Wrapped


class Replicas(Accelerator):
    """Shows a trainer one process for each dp replica. It wraps nothing in DDP.

    State:
        current       The batch in hand, which the trainer and the loaders keep up to date.
        sharded       The trainer's optimizer, if it is a `ShardedOptimizer`.
        all_are_main  While it is set, every rank writes the files that the first alone would.
        in_groups     The batches hold groups of completions, so none may be filled up or cut.

    `dtype` and `summed` are for `Wrapped`.
    """

    dispatch_batches = False
    all_are_main = False
    in_groups = False

    def __init__(
        self,
        model: Model,
        dtype: torch.dtype | None,
        summed: bool,
        **options: Any,
    ) -> None:
        self.model = model
        self.dtype = dtype
        self.summed = summed
        self.tp = model.ranks.tp
        self.dp = model.ranks.dp
        self.current = CurrentBatch()
        self.sharded: ShardedOptimizer | None = None
        super().__init__(**options)
        self.scaler = None  # The sharded optimizer has its own.

    @property
    def num_processes(self) -> int:
        return self.dp.size

    @property
    def process_index(self) -> int:
        return self.dp.rank

    @property
    def is_main_process(self) -> bool:
        return self.all_are_main or self.state.is_main_process

    # Data.

    def prepare_data_loader(
        self,
        data_loader: DataLoader,
        *arguments: Any,
        **options: Any,
    ) -> DataLoader:
        """Divides streams, groups and a score head's data. accelerate does the rest."""
        if self.divides(data_loader):
            return data_loader
        seed_worker = data_loader.worker_init_fn
        if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
            # So that the workers of a tp group draw alike.
            data_loader.worker_init_fn = partial(seed_worker, rank=self.dp.rank)

        divide = partial(Division.of, data_loader, self.dp.rank, self.dp.size, self.split_batches)
        placing = {"device": self.device, "_non_blocking": self.non_blocking}
        if isinstance(data_loader.dataset, IterableDataset):
            return StreamLoader(data_loader, divide(), self.current, **placing)
        prepared = super().prepare_data_loader(data_loader, *arguments, **options)
        may_be_filled = is_language_model(self.model) and not self.in_groups
        if may_be_filled or data_loader.batch_size is None:
            return prepared
        return IndexedLoader(data_loader, prepared, divide(), self.current, **placing)

    def divides(self, data_loader: Any) -> bool:
        """Whether it is a loader of ours, which gives each batch a `BatchPart`."""
        return isinstance(data_loader, StreamLoader | IndexedLoader)

    def has_prepared(self, data_loader: Any) -> bool:
        return isinstance(data_loader, DataLoaderShard)

    def send_batch(self, batch: Any) -> Any:
        """Moves a batch to the device, and keeps the host's copy for the model."""
        if self.device.type != "cuda":
            return batch
        sent = recursively_apply(send, batch, self.device)
        return send_to_device(sent, self.device)  # for an object with a `to` of its own

    def require_one_stream(self, part: BatchPart) -> None:
        """Checks that the replicas, which each read a stream themselves, found the same batch."""
        if self.dp.size == 1 or part.digest is None:
            return
        if len(values_among(self.dp, self.device, 2 * part.digest + part.last)) > 1:
            raise ValueError(
                "the dp replicas read different rows from the stream, so some would be repeated "
                "and others missed; give every rank the whole stream, and a seed to whatever "
                "shuffles it",
            )

    # The model and the optimizer.

    def prepare_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(model, Model):
            return Wrapped(model, self.dtype, self.summed, self.current)
        if isinstance(model, Wrapped):
            return model
        return super().prepare_model(model, *arguments, **options)

    def unwrap_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(model, Wrapped):
            return model.module
        return super().unwrap_model(model, *arguments, **options)

    def prepare_optimizer(
        self,
        optimizer: Optimizer,
        device_placement: bool | None = None,
    ) -> Optimizer:
        self.sharded = optimizer if isinstance(optimizer, ShardedOptimizer) else None
        if self.sharded is None and self.dtype == torch.float16:
            raise ValueError(
                "fp16=True needs the loss scale of a dt.ShardedOptimizer; "
                "give one, or leave it to us",
            )
        return optimizer

    def no_sync(self, model: Any) -> AbstractContextManager[None]:
        return model.no_sync()

    def backward(self, loss: Tensor) -> None:
        if loss.numel() != 1:
            raise ValueError(
                f"the loss has the shape {list(loss.shape)}; "
                "without labels in the batch there is none",
            )
        loss = loss * self.current.weight
        if self.sharded is not None and torch.float16 in (self.dtype, self.model.dtype):
            loss = self.sharded.scale(loss)
        loss.backward()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        """Returns the norm. A sharded optimizer clips in its step, and only then fills that in."""
        if self.sharded is None:
            return clip_grad_norm_(self.model, max_norm)
        if max_norm < math.inf:
            if self.sharded.clip not in (None, max_norm):
                raise ValueError(
                    f"max_grad_norm={max_norm} is not the optimizer's clip={self.sharded.clip}; "
                    "give one",
                )
            self.sharded.clip = max_norm
        return self.sharded.grad_norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        if self.sharded is None:
            return False
        return self.sharded.loss_scale.used and bool(self.sharded.skipped)

    # Collectives over the replicas.

    def wait_for_everyone(self) -> None:
        announce_collective()
        super().wait_for_everyone()

    def gather(self, tensor: Any) -> Any:
        if self.dp.size == 1:
            return tensor
        announce_collective()
        return recursively_apply(self._concatenate, tensor, error_on_other_type=True)

    def gather_objects(self, own: list[Any]) -> list[Any]:
        """Joins the replicas' lists, as accelerate's `gather_object` does all ranks'."""
        if self.dp.size == 1:
            return own
        announce_collective()
        lists: list[Any] = [None] * self.dp.size
        dist.all_gather_object(lists, own, self.dp.group)
        return [each for of_replica in lists for each in of_replica]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        current = self.current
        only_tensors = all(isinstance(leaf, Tensor) for leaf in tree_leaves(input_data))
        if use_gather_object or not only_tensors:
            # Objects are gathered from every rank, so all but the first of a tp group give none.
            announce_collective()
            own = [] if self.tp.rank or self._has_filler() else input_data
            gathered = super().gather_for_metrics(own, True)
        else:
            gathered = super().gather_for_metrics(input_data)

        is_loss = current.loss_is_next
        current.loss_is_next = False
        if current.part is None or not current.part.short:
            return gathered
        counts = current.part.counts
        if is_loss:
            return gathered[: sum(counts)]
        if current.scalars_are_means and self.dp.size > 1 and _is_float_scalar(input_data):
            # One value for each sample, so that the caller's mean is the global batch's.
            repeats = torch.tensor(counts[: len(gathered)], device=gathered.device)
            return gathered.repeat_interleave(repeats)
        return gathered

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Reduces over the replicas. `scale` bears only on XLA."""
        if self.dp.size > 1:
            announce_collective()
        if reduction == "none":
            return tensor

        def of_all(own: Tensor) -> Tensor:
            every = self.dp.stack(own.detach())
            if reduction == "max":
                return every.amax(0)
            return every.sum(0) / len(every) if reduction == "mean" else every.sum(0)

        return recursively_apply(of_all, tensor, error_on_other_type=True)

    def _has_filler(self) -> bool:
        return self.current.part is not None and self.current.part.filler

    def _concatenate(self, own: Tensor) -> Tensor:
        """Joins the replicas' tensors. In a short batch their lengths differ, and filler goes."""
        own = torch.atleast_1d(own.detach())
        if self.current.part is None or not self.current.part.short:
            return self.dp.stack(own).flatten(0, 1)
        length = 0 if self._has_filler() else len(own)
        lengths = self.dp.stack(torch.tensor(length, device=own.device)).tolist()
        padded = own.new_zeros(max(lengths), *own.shape[1:])
        padded[:length] = own[:length]
        return torch.cat([each[:n] for each, n in zip(self.dp.stack(padded), lengths, strict=True)])


def _is_float_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
