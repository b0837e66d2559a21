"""ZeRO stage 2 around any element-wise torch optimizer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..nn.buckets import BUCKET_BYTES, fill_buckets
from ..nn.pipeline import Pipeline
from ..nn.placement import is_replicated
from ..nn.ranks import ranks_in
from ..nn.whole import placements, sum_of_squares
from ..scheduler.collectives import Collectives
from ..scheduler.graphs import on_replay
from .guards import LossScale, SkipNotice, has_state, step_unless
from .shards import ShardedBucket, Slice

FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
NOT_ELEMENT_WISE = ("Adafactor", "LBFGS", "Muon", "SparseAdam")
NOT_SETTINGS = ("params", "param_names", "reduce_group")


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NOT_SETTINGS}


class ShardedOptimizer(Optimizer):
    """Shards fp32 masters, optimizer state and gradients over dp. The model's `.grad` stays None.

    `optimizer` is an element-wise optimizer class, or a callable that makes one from parameter groups; other keywords
    go to it. A group in `params` may name a "reduce_group" to be averaged over in place of dp. `overlap_reduce` sends
    each bucket during the backward pass, and `overlap_gather` fetches updated weights under the next forward pass.

    `step()` clips to `clip`, skips a non-finite step on all ranks, and clears the gradients. After it, `grad_norm` and
    `skipped` are scalars on the device.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Callable[..., Optimizer] = torch.optim.AdamW,
        *,
        params: Iterable[Any] | None = None,
        clip: float | None = None,
        overlap_reduce: bool = True,
        overlap_gather: bool = True,
        bucket_bytes: int = BUCKET_BYTES,
        **options: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"the first argument is the model, not a {type(model).__name__}; parameter groups go in params="
            )
        if not (clip is None or clip > 0) or bucket_bytes < 1:
            raise ValueError(f"clip={clip} and bucket_bytes={bucket_bytes} must be positive; clip=None does not clip")
        if getattr(optimizer, "__name__", None) in NOT_ELEMENT_WISE:
            raise ValueError(f"{optimizer.__name__} is not element-wise, so it cannot step a flat shard of a parameter")
        self.buckets: list[ShardedBucket] = []
        super().__init__([p for p in model.parameters() if p.requires_grad] if params is None else params, {})
        self.clip, self.overlap_gather, self.placements = clip, overlap_gather, placements(model)
        self.device, ranks = self.param_groups[0]["params"][0].device, ranks_in(model)
        world = Collectives(dist.group.WORLD if dist.is_initialized() else None)
        self.tp, self.dp = (ranks.tp, ranks.dp) if ranks else (Collectives(None), world)
        self.everyone = [world] if any(g.get("reduce_group") for g in self.param_groups) else [self.tp, self.dp]
        self.loose = self._make_buckets(model, bucket_bytes, overlap_reduce)
        self.slices: dict[Tensor, Slice] = {p: own for bucket in self.buckets for p, own in bucket.slices.items()}
        self.counted = [part for own in self.slices.values() for part in self._answered_for(own)]

        if self.device.type == "cuda" and optimizer in FUSED and not options.keys() & {"foreach", "fused"}:
            options["fused"] = True
        masters = [[self.slices[p].master for p in group["params"] if p in self.slices] for group in self.param_groups]
        groups = [settings_of(group) | {"params": own} for group, own in zip(self.param_groups, masters, strict=True)]
        self.inner = optimizer(groups, **options)
        self._take_settings_out()
        self.loss_scale, self.notice = LossScale(self.device), SkipNotice(self.device)
        self.grad_norm = torch.zeros((), device=self.device)
        self.skipped = torch.zeros((), dtype=torch.bool, device=self.device)

    def _make_buckets(self, model: nn.Module, capacity: int, overlap_reduce: bool) -> list[ShardedBucket]:
        """Returns the buckets that no plan looks after: those of the user's own parameters."""
        peers: dict[Tensor, Collectives] = {}
        for group in self.param_groups:
            own = Collectives(group["reduce_group"]) if group.get("reduce_group") else self.dp
            peers |= dict.fromkeys(group["params"], own)
        if any(p not in self.placements for p in peers):
            raise ValueError("params holds a tensor that is not one of the model's parameters")

        def buckets_of(order: Iterable[Tensor]) -> list[ShardedBucket]:
            ours = [p for p in order if p in peers]
            groups = fill_buckets(ours, lambda p: (peers[p].group, p.dtype, is_replicated(p)), capacity)
            self.buckets += (made := [ShardedBucket(group, peers[group[0]]) for group in groups])
            for parameter in ours:
                del peers[parameter]
            return made

        for pipeline in model.modules():
            if isinstance(pipeline, Pipeline):
                pipeline.settle()
                pipeline.sharded_buckets = buckets_of(pipeline.gradient_order())
                pipeline.overlap_reduce = overlap_reduce
        return buckets_of(list(peers))

    def _answered_for(self, own: Slice) -> list[Tensor]:
        """The parts of a gradient that this tp rank counts in the norm."""
        placement = self.placements[own.parameter]
        if all(piece.holders[0] == self.tp.rank for piece in placement.pieces):
            return [own.gradient]
        boxes = placement.boxes_of_run(own.gradient, own.parameter.shape, own.start)
        return [box.values for box in boxes if box.holders[0] == self.tp.rank]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.buckets:
            raise RuntimeError("the parameters are already sharded; give every group to ShardedOptimizer's params=")
        super().add_param_group(param_group)

    def scale(self, loss: Tensor) -> Tensor:
        """For fp16: call `optimizer.scale(loss).backward()` at every step."""
        self.loss_scale.used = True
        return loss * self.loss_scale.value

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for bucket in self.buckets:
            bucket.clear()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for bucket in self.buckets:
            if bucket in self.loose or any(p.grad is not None for p in bucket.parameters):
                bucket.collect()
        squares = sum_of_squares(self.counted, self.device)
        for peers in self.everyone:
            peers.all_reduce(squares)
        divisor = self.loss_scale.value.clone() if self.loss_scale.used else torch.ones_like(squares)
        self.grad_norm.copy_(squares.sqrt() / divisor)
        self.skipped.copy_(~self.grad_norm.isfinite())
        if self.clip is not None:
            divisor *= ((self.grad_norm + 1e-6) / self.clip).clamp(min=1.0)

        for own in self.slices.values():
            own.master.grad = own.gradient if own.parameter.requires_grad else None
        self._pass_settings_in()
        step_unless(self.skipped, self.inner, divisor)
        self.loss_scale.update(self.skipped)
        self.notice.add(self.skipped)
        for bucket in self.buckets:
            bucket.clear()
        self.publish(wait=not self.overlap_gather)
        return loss

    def publish(self, wait: bool = True) -> None:
        """Carries the masters into the model's weights: now, or for our layers under their next forward pass."""
        for bucket in self.buckets:
            bucket.publish()
            if wait or bucket in self.loose:
                bucket.gather()
        if not wait:
            on_replay(self._mark_stale)

    def _mark_stale(self) -> None:
        """Leaves our layers' weights for their next forward pass to gather."""
        for bucket in self.buckets:
            if bucket not in self.loose:
                bucket.stale = bucket.peers.size > 1

    def before_capture(self) -> None:
        """A save or an evaluation may just have gathered the weights, but the graph must still overlap that gather."""
        if self.overlap_gather:
            self._mark_stale()

    def graph_state(self) -> tuple[Any, ...]:
        # A step that asks the host cannot be captured, and a new object equals no earlier state.
        return self.clip, [bucket.fresh for bucket in self.buckets], has_state(self.inner) or object()

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, which loads only at the same layout. `dt.save_checkpoint` loads at any."""
        self._pass_settings_in()
        masters = [bucket.master for bucket in self.buckets]
        return self.inner.state_dict() | {"masters": masters, "loss_scale": self.loss_scale.tensors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        ours, theirs = [bucket.master for bucket in self.buckets], state_dict.get("masters", [])
        if [len(master) for master in ours] != [len(master) for master in theirs]:
            raise ValueError("the state is of another model or layout; dt.load_checkpoint loads at any layout")
        self.inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self._take_settings_out()
        for tensor, saved in zip([*ours, *self.loss_scale.tensors], [*theirs, *state_dict["loss_scale"]], strict=True):
            tensor.copy_(saved)
        self.publish()

    def _pass_settings_in(self) -> None:
        for group, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            inner.update(settings_of(group))

    def _take_settings_out(self) -> None:
        self.defaults, self.state = self.inner.defaults, self.inner.state
        for group, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            group.update(settings_of(inner))
