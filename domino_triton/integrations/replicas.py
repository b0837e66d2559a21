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
from torch.utils.data import DataLoader

from ..models.causal_lm import CausalLM
from ..sharding.whole import clip_grad_norm_
from ..training.optimizer import ShardedOptimizer
from .wrapped import Wrapped


class Replicas(Accelerator):
    dispatch_batches = all_are_main = False

    def __init__(self, model: CausalLM, dtype: torch.dtype | None, summed: bool, **options: Any) -> None:
        self.model, self.dtype, self.tp, self.dp = model, dtype, model.ranks.tp, model.ranks.dp
        self.summed = summed  # see Wrapped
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

    def prepare_data_loader(self, data_loader: DataLoader, *arguments: Any, **options: Any) -> DataLoader:
        if isinstance(seed := data_loader.worker_init_fn, partial) and "rank" in seed.keywords:
            data_loader.worker_init_fn = partial(seed, rank=self.dp.rank)  # So a tp group's workers draw alike.
        return super().prepare_data_loader(data_loader, *arguments, **options)

    def prepare_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(model, CausalLM):
            return Wrapped(model, self.dtype, self.summed)
        return model if isinstance(model, Wrapped) else super().prepare_model(model, *arguments, **options)

    def unwrap_model(self, model: Any, *arguments: Any, **options: Any) -> Any:
        return model.module if isinstance(model, Wrapped) else super().unwrap_model(model, *arguments, **options)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        self.sharded = optimizer if isinstance(optimizer, ShardedOptimizer) else None
        if self.sharded is None and self.dtype == torch.float16:
            raise ValueError("fp16=True needs the loss scale of a dt.ShardedOptimizer; give one, or leave it to us")
        return optimizer

    def no_sync(self, model: Any) -> AbstractContextManager[None]:
        return model.no_sync()

    def backward(self, loss: Tensor) -> None:
        if loss.numel() != 1:
            raise ValueError(f"the loss has the shape {list(loss.shape)}; without labels in the batch there is none")
        scaled = torch.float16 in (self.dtype, self.model.dtype) and self.sharded
        (scaled.scale(loss) if scaled else loss).backward()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        """A sharded optimizer clips within its step, and only then fills in the norm that this returns."""
        if self.sharded is None:
            return clip_grad_norm_(self.model, max_norm)
        if max_norm < math.inf:
            if self.sharded.clip not in (None, max_norm):
                raise ValueError(f"max_grad_norm={max_norm} is not the optimizer's clip={self.sharded.clip}; give one")
            self.sharded.clip = max_norm
        return self.sharded.grad_norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.sharded is not None and self.sharded.loss_scale.used and bool(self.sharded.skipped)

    def gather(self, tensor: Any) -> Any:
        def of_all(own: Tensor) -> Tensor:
            return self.dp.stack(torch.atleast_1d(own.detach())).flatten(0, 1)

        return recursively_apply(of_all, tensor, error_on_other_type=True) if self.dp.size > 1 else tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Objects are gathered from every rank, so all but the first of a tp group give none."""
        objects = use_gather_object or not all(isinstance(leaf, Tensor) for leaf in tree_leaves(input_data))
        return super().gather_for_metrics([] if objects and self.tp.rank else input_data, objects)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """`scale` bears only on XLA."""

        def of_all(own: Tensor) -> Tensor:
            every = self.dp.stack(own.detach())
            if reduction == "max":
                return every.amax(0)
            return every.sum(0) / len(every) if reduction == "mean" else every.sum(0)

        return tensor if reduction == "none" else recursively_apply(of_all, tensor, error_on_other_type=True)
