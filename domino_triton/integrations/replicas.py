"""An accelerator whose processes are the dp replicas. It wraps nothing in DDP, and knows the sharded optimizer."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from ..models.model import Model
from ..sharding.announcements import announce_collective
from ..sharding.full_tensors import clip_grad_norm_
from ..training.optimizer import ShardedOptimizer
from .current import Current, Share
from .streams import StreamLoader
from .wrapped import Wrapped


class Replicas(Accelerator):
    dispatch_batches = all_are_main = False

    def __init__(
        self, model: Model, dtype: torch.dtype | None, summed: bool, **options: Any
    ) -> None:
        self.model, self.dtype, self.tp, self.dp = model, dtype, model.ranks.tp, model.ranks.dp
        self.summed = summed  # see Wrapped
        self.current = Current()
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

    def prepare_data_loader(
        self, data_loader: DataLoader, *arguments: Any, **options: Any
    ) -> DataLoader:
        if isinstance(seed := data_loader.worker_init_fn, partial) and "rank" in seed.keywords:
            data_loader.worker_init_fn = partial(
                seed, rank=self.dp.rank
            )  # So a tp group's workers draw alike.
        if isinstance(data_loader.dataset, IterableDataset):
            if isinstance(data_loader, StreamLoader):
                return data_loader
            return StreamLoader(
                data_loader,
                self.current,
                self.dp.rank,
                self.dp.size,
                self.split_batches,
                device=self.device,
                _non_blocking=self.non_blocking,
            )
        return super().prepare_data_loader(data_loader, *arguments, **options)

    def require_one_stream(self, share: Share) -> None:
        """Each replica takes its rows from its own reading of the stream, so those must be alike."""
        if self.dp.size == 1:
            return
        readings = self.dp.stack(torch.tensor([share.digest, share.last], device=self.device))
        if (readings != readings[0]).any():
            raise ValueError(
                "the dp replicas read different rows from the stream, so some would be repeated and others missed; "
                "give every rank the whole stream, and a seed to whatever shuffles it"
            )

    def prepare_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(model, Model):
            return Wrapped(model, self.dtype, self.summed, self.current)
        return (
            model
            if isinstance(model, Wrapped)
            else super().prepare_model(model, *arguments, **options)
        )

    def unwrap_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        return (
            model.module
            if isinstance(model, Wrapped)
            else super().unwrap_model(model, *arguments, **options)
        )

    def prepare_optimizer(
        self, optimizer: Optimizer, device_placement: bool | None = None
    ) -> Optimizer:
        self.sharded = optimizer if isinstance(optimizer, ShardedOptimizer) else None
        if self.sharded is None and self.dtype == torch.float16:
            raise ValueError(
                "fp16=True needs the loss scale of a dt.ShardedOptimizer; give one, or leave it to us"
            )
        return optimizer

    def no_sync(self, model: Any) -> AbstractContextManager[None]:
        return model.no_sync()

    def backward(self, loss: Tensor) -> None:
        if loss.numel() != 1:
            raise ValueError(
                f"the loss has the shape {list(loss.shape)}; without labels in the batch there is none"
            )
        loss = loss * self.current.weight
        scaled = torch.float16 in (self.dtype, self.model.dtype) and self.sharded
        (scaled.scale(loss) if scaled else loss).backward()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        """A sharded optimizer clips within its step, and only then fills in the norm that this returns."""
        if self.sharded is None:
            return clip_grad_norm_(self.model, max_norm)
        if max_norm < math.inf:
            if self.sharded.clip not in (None, max_norm):
                raise ValueError(
                    f"max_grad_norm={max_norm} is not the optimizer's clip={self.sharded.clip}; give one"
                )
            self.sharded.clip = max_norm
        return self.sharded.grad_norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return (
            self.sharded is not None and self.sharded.loss_scale.used and bool(self.sharded.skipped)
        )

    def wait_for_everyone(self) -> None:
        announce_collective()
        super().wait_for_everyone()

    def _has_filler(self) -> bool:
        return self.current.share is not None and self.current.share.filler

    def _concatenate(self, own: Tensor) -> Tensor:
        """In a stream's short batch the replicas' lengths differ, and filler is left out."""
        own = torch.atleast_1d(own.detach())
        if self.current.share is None or not self.current.share.short:
            return self.dp.stack(own).flatten(0, 1)
        length = 0 if self._has_filler() else len(own)
        lengths = self.dp.stack(torch.tensor(length, device=own.device)).tolist()
        padded = own.new_zeros(max(lengths), *own.shape[1:])
        padded[:length] = own[:length]
        return torch.cat([each[:n] for each, n in zip(self.dp.stack(padded), lengths, strict=True)])

    def gather(self, tensor: Any) -> Any:
        if self.dp.size == 1:
            return tensor
        announce_collective()
        return recursively_apply(self._concatenate, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Objects are gathered from every rank, so all but the first of a tp group give none."""
        objects = use_gather_object or not all(
            isinstance(leaf, Tensor) for leaf in tree_leaves(input_data)
        )
        if objects:
            announce_collective()
            return super().gather_for_metrics(
                [] if self.tp.rank or self._has_filler() else input_data, True
            )
        gathered = super().gather_for_metrics(input_data)
        share = self.current.share
        if share is None or not share.short:
            return gathered
        # Evaluation repeats a batch's loss as often as a full batch has rows, and leaves the cutting to this.
        return recursively_apply(
            lambda each: each[: sum(share.counts)] if each.ndim else each, gathered
        )

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """`scale` bears only on XLA."""
        if self.dp.size > 1:
            announce_collective()

        def of_all(own: Tensor) -> Tensor:
            every = self.dp.stack(own.detach())
            if reduction == "max":
                return every.amax(0)
            return every.sum(0) / len(every) if reduction == "mean" else every.sum(0)

        return (
            tensor
            if reduction == "none"
            else recursively_apply(of_all, tensor, error_on_other_type=True)
        )
