"""ZeRO stage 2 around any element-wise torch optimizer."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..nn.engine import engine_of
from ..planning.program import gradient_order
from ..scheduler.capturing import on_replay
from ..scheduler.collectives import Collectives
from ..sharding.buckets import BUCKET_BYTES, fill_buckets
from ..sharding.consistency import MESSAGES, Activity, check_consistency
from ..sharding.device_errors import DeviceErrors
from ..sharding.full_tensors import finish_pending, placements, pp_of, sum_of_squares
from ..sharding.pipeline import fit_into_pipelines
from ..sharding.ranks import ranks_in
from ..sharding.record import is_cut, is_replicated, owners_of
from ..sharding.shards import ShardedBucket, Slice
from ..sharding.torch_hooks import is_element_wise
from ..sharding.zero_grad import extend_zero_grad
from .fused_adam import FusedAdam, takes_over
from .guards import LossScale, SkipNotice, has_state, step_unless

FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
NOT_SETTINGS = ("params", "param_names", "reduce_group")


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in NOT_SETTINGS}


def _refuse_unless_element_wise(kind: type) -> None:
    if not is_element_wise(kind) or issubclass(kind, torch.optim.SparseAdam):
        raise ValueError(
            f"{kind.__name__} is not element-wise, so it cannot step a flat shard of a parameter"
        )


class ShardedOptimizer(Optimizer):
    """Shards fp32 masters, optimizer state and gradients over dp. The model's `.grad` stays None.

    `optimizer` is an element-wise optimizer class, or a callable that makes one from parameter groups; other keywords
    go to it. A group in `params` may name a "reduce_group" to be averaged over in place of dp. `overlap_reduce` sends
    each bucket during the backward pass, and `overlap_gather` fetches updated weights under the next forward pass.

    `step()` clips to `clip`, skips a non-finite step on all ranks, and clears the gradients. After it, `grad_norm` and
    `skipped` are scalars on the device. It takes over from an earlier sharded optimizer of any of its parameters.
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
            raise ValueError(
                f"clip={clip} and bucket_bytes={bucket_bytes} must be positive; clip=None does not clip"
            )
        if isinstance(optimizer, type):
            _refuse_unless_element_wise(optimizer)
        self.buckets: list[ShardedBucket] = []
        super().__init__(
            [p for p in model.parameters() if p.requires_grad] if params is None else params, {}
        )
        self.clip, self.overlap_gather, self.placements = clip, overlap_gather, placements(model)
        self.device, ranks = self.param_groups[0]["params"][0].device, ranks_in(model)
        world = Collectives(dist.group.WORLD if dist.is_initialized() else None)
        self.tp, self.dp = (ranks.tp, ranks.dp) if ranks else (Collectives(None), world)
        self.everyone = (
            [world]
            if any(g.get("reduce_group") for g in self.param_groups)
            else [self.tp, self.dp, pp_of(model)]
        )
        if ranks is None and any(map(is_cut, self.placements)):
            raise ValueError(
                "the first argument is a part of a model; give the whole model, and the part's params="
            )
        self._make_buckets(model, bucket_bytes, overlap_reduce)
        self.slices: dict[Tensor, Slice] = {
            p: own for bucket in self.buckets for p, own in bucket.slices.items()
        }
        self.by_master, self.fused = {own.master: own for own in self.slices.values()}, FusedAdam()
        self.counted = [part for own in self.slices.values() for part in self._answered_for(own)]

        if (
            self.device.type == "cuda"
            and optimizer in FUSED
            and not options.keys() & {"foreach", "fused"}
        ):
            options["fused"] = True
        masters = [
            [self.slices[p].master for p in group["params"] if p in self.slices]
            for group in self.param_groups
        ]
        groups = [
            settings_of(group) | {"params": own}
            for group, own in zip(self.param_groups, masters, strict=True)
        ]
        try:
            self.inner = optimizer(groups, **options)
            _refuse_unless_element_wise(type(self.inner))
        except Exception:
            for bucket in self.buckets:
                bucket.release()
            raise
        self._take_settings_out()
        self.loss_scale, self.notice = LossScale(self.device), SkipNotice(self.device)
        self.errors = DeviceErrors(MESSAGES, self.device)
        self.grad_norm = torch.zeros((), device=self.device)
        self.skipped = torch.zeros((), dtype=torch.bool, device=self.device)
        extend_zero_grad()
        fit_into_pipelines(self.tp.size * self.dp.size)

    def _make_buckets(self, model: nn.Module, capacity: int, overlapped: bool) -> None:
        peers: dict[Tensor, Collectives] = {}
        for group in self.param_groups:
            own = Collectives(group["reduce_group"]) if group.get("reduce_group") else self.dp
            peers |= dict.fromkeys(group["params"], own)
        if any(p not in self.placements for p in peers):
            raise ValueError("params holds a tensor that is not one of the model's parameters")
        finish_pending(model)
        replaced = [owner.optimizer for owner in owners_of(peers)]
        for owner in owners_of(model.parameters()):
            if any(owner.optimizer is each for each in replaced):
                owner.release()

        def fill(order: Iterable[Tensor], planned: bool) -> None:
            ours = [p for p in order if p in peers]
            for group in fill_buckets(
                ours, lambda p: (peers[p].group, p.dtype, is_replicated(p)), capacity
            ):
                self.buckets.append(ShardedBucket(group, peers[group[0]], me, planned, overlapped))
            for parameter in ours:
                del peers[parameter]

        me = weakref.ref[Optimizer](self)
        for module in model.modules():
            engine = engine_of(module)
            if engine is not None:
                fill(gradient_order(engine.sublayers.values()), planned=True)
        fill(list(peers), planned=False)  # the user's own

    def _answered_for(self, own: Slice) -> list[Tensor]:
        """The parts of a gradient that this tp rank counts in the norm."""
        placement = self.placements[own.parameter]
        if all(piece.holders[0] == self.tp.rank for piece in placement.pieces):
            return [own.gradient]
        boxes = placement.boxes_of_run(own.gradient, own.parameter.shape, own.start)
        return [box.values for box in boxes if box.holders[0] == self.tp.rank]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.buckets:
            raise RuntimeError(
                "the parameters are already sharded; give every group to ShardedOptimizer's params="
            )
        super().add_param_group(param_group)

    def scale(self, loss: Tensor) -> Tensor:
        """For fp16: call `optimizer.scale(loss).backward()` at every step."""
        self.loss_scale.used = True
        return loss * self.loss_scale.value

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._refuse_if_replaced()
        for bucket in self.buckets:
            bucket.forget(bucket.parameters)
        super().zero_grad(set_to_none)

    def _refuse_if_replaced(self) -> None:
        if any(bucket.released for bucket in self.buckets):
            raise RuntimeError(
                "a second ShardedOptimizer has taken over parameters of this one; give each its own params="
            )

    def reconcile(self) -> None:
        """Brings the masters in line with what has been done to the model since the last step."""
        self._refuse_if_replaced()
        for bucket in self.buckets:
            bucket.reconcile()
        on_replay(self.reconcile)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.reconcile()
        if self.dp.size > 1:
            self.errors.check()
            answers = check_consistency(
                self.dp, Activity.STEPPING, self.errors.none, self.errors.none
            )
            self.errors.record(answers.fault, wait=False)
        for bucket in self.buckets:
            if bucket.incomplete():
                bucket.collect()
        squares = sum_of_squares(self.counted, self.device)
        for peers in self.everyone:
            peers.all_reduce(squares)
        divisor = (
            self.loss_scale.value.clone() if self.loss_scale.used else torch.ones_like(squares)
        )
        self.grad_norm.copy_(squares.sqrt() / divisor)
        self.skipped.copy_(~self.grad_norm.isfinite())
        if self.clip is not None:
            divisor *= ((self.grad_norm + 1e-6) / self.clip).clamp(min=1.0)

        for own in self.slices.values():
            own.master.grad = (
                own.gradient if own.parameter.requires_grad or own.record.held else None
            )
        self._pass_settings_in()
        if fused := takes_over(self.inner, self.slices.values(), self.skipped):
            self.fused.step(self.inner, self.by_master, self.skipped, divisor)
        else:
            step_unless(self.skipped, self.inner, divisor)
        self.loss_scale.update(self.skipped)
        self.notice.add(self.skipped)
        for bucket in self.buckets:
            bucket.clear(zeroed=fused)
        self.publish(wait=not self.overlap_gather, copied=fused)
        return loss

    def publish(self, wait: bool = True, copied: bool = False) -> None:
        """Carries the masters into the model's weights: now, or for our layers under their next forward pass."""
        for bucket in self.buckets:
            bucket.publish(copied)
            if wait or not bucket.planned:
                bucket.gather()
        if not wait:
            on_replay(self._mark_stale)

    def _mark_stale(self) -> None:
        """Leaves our layers' weights for their next forward pass to gather."""
        for bucket in self.buckets:
            if bucket.planned:
                bucket.stale = bucket.peers.size > 1

    def before_capture(self) -> None:
        """A save or an evaluation may just have gathered the weights, but the graph must still overlap that gather."""
        if self.overlap_gather:
            self._mark_stale()

    def graph_state(self) -> tuple[Any, ...]:
        # A step that asks the host cannot be captured, and a new object equals no earlier state.
        buckets = [bucket.graph_state() for bucket in self.buckets]
        return self.clip, buckets, self.errors.pending(), has_state(self.inner) or object()

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, which loads only at the same layout. `dt.save_checkpoint` loads at any."""
        self.reconcile()
        self._pass_settings_in()
        masters = [bucket.master for bucket in self.buckets]
        return self.inner.state_dict() | {"masters": masters, "loss_scale": self.loss_scale.tensors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.reconcile()
        ours, theirs = [bucket.master for bucket in self.buckets], state_dict.get("masters", [])
        if [len(master) for master in ours] != [len(master) for master in theirs]:
            raise ValueError(
                "the state is of another model or layout; dt.load_checkpoint loads at any layout"
            )
        self.inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self._take_settings_out()
        for tensor, saved in zip(
            [*ours, *self.loss_scale.tensors], [*theirs, *state_dict["loss_scale"]], strict=True
        ):
            tensor.copy_(saved)
        self.publish()

    def _pass_settings_in(self) -> None:
        for group, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            inner.update(settings_of(group))

    def _take_settings_out(self) -> None:
        self.defaults, self.state = self.inner.defaults, self.inner.state
        for group, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            group.update(settings_of(inner))
