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
from ..sharding.ranks import ranks_in
from ..sharding.record import is_cut, is_replicated, owners_of
from ..sharding.shards import ShardedBucket, Slice
from ..sharding.torch_hooks import is_element_wise
from ..sharding.zero_grad import extend_zero_grad
from .fused_adam import FusedAdam, takes_over
from .guards import LossScale, SkipNotice, step_unless

FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
NOT_SETTINGS = ("params", "param_names", "reduce_group")


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group's learning rate and other settings, without its parameters."""
    return {key: value for key, value in group.items() if key not in NOT_SETTINGS}


def _refuse_unless_element_wise(kind: type) -> None:
    if not is_element_wise(kind) or issubclass(kind, torch.optim.SparseAdam):
        raise ValueError(
            f"{kind.__name__} is not element-wise, so it cannot step a flat shard of a parameter"
        )


class ShardedOptimizer(Optimizer):
    """Shards fp32 masters, optimizer state and gradients over dp. The model's `.grad` stays None.

    `optimizer` is an element-wise optimizer class, or a callable that makes one from parameter
    groups; other keywords go to it. A group in `params` may name a "reduce_group" to be averaged
    over in place of dp. `overlap_reduce` sends each bucket during the backward pass, and
    `overlap_gather` fetches updated weights under the next forward pass. The optimizer takes over
    from an earlier sharded optimizer of any of its parameters.

    Who owns what:

        param_groups  The model's parameters, and the settings that users and schedulers change.
        buckets       The memory of the weights, masters and gradients; see `ShardedBucket`.
        slices        For each parameter that reaches into this rank's shards, its run of them.
        inner         The torch optimizer. Its parameters are the slices' masters, its `state` is
                      this object's too, and it is given the settings before each step.

    The backward pass has reduced most gradients into the buckets. `step()` then:

    1. Follows any change to the parameters, and checks that all replicas are stepping.
    2. Reduces the rest: the user's own modules' gradients, and what `no_sync()` has kept back.
    3. Takes the whole model's gradient norm. One divisor unscales the loss and clips to `clip`.
    4. Steps the masters. If the norm is not finite, all ranks skip that.
    5. Clears the gradients, and rounds the masters into the weights.

    After it, `grad_norm` and `skipped` are scalars on the device.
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
                f"the first argument is the model, not a {type(model).__name__}; "
                "parameter groups go in params="
            )
        if not (clip is None or clip > 0) or bucket_bytes < 1:
            raise ValueError(
                f"clip={clip} and bucket_bytes={bucket_bytes} must be positive; "
                "clip=None does not clip"
            )
        if isinstance(optimizer, type):
            _refuse_unless_element_wise(optimizer)
        if params is None:
            params = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.buckets: list[ShardedBucket] = []
        super().__init__(params, {})
        self.clip = clip
        self.overlap_gather = overlap_gather
        self.placements = placements(model)
        self.device = self.param_groups[0]["params"][0].device
        self._find_groups(model)

        self._make_buckets(model, bucket_bytes, overlap_reduce)
        self.slices: dict[Tensor, Slice] = {}
        for bucket in self.buckets:
            self.slices |= bucket.slices
        self.by_master = {own.master: own for own in self.slices.values()}
        self.counted = [part for own in self.slices.values() for part in self._answered_for(own)]

        self.inner = self._make_inner(optimizer, options)
        self._take_settings_out()
        self._has_stepped = False
        self.fused = FusedAdam()
        self.loss_scale = LossScale(self.device)
        self.notice = SkipNotice(self.device)
        self.errors = DeviceErrors(MESSAGES, self.device)
        self.grad_norm = torch.zeros((), device=self.device)
        self.skipped = torch.zeros((), dtype=torch.bool, device=self.device)
        extend_zero_grad()

    def _find_groups(self, model: nn.Module) -> None:
        """Sets the tp and dp groups, and the groups over which the norm is summed."""
        ranks = ranks_in(model)
        world = Collectives(dist.group.WORLD if dist.is_initialized() else None)
        if ranks is None and any(map(is_cut, self.placements)):
            raise ValueError(
                "the first argument is a part of a model; "
                "give the whole model, and the part's params="
            )
        self.tp = ranks.tp if ranks else Collectives(None)
        self.dp = ranks.dp if ranks else world
        if any(group.get("reduce_group") for group in self.param_groups):
            self.norm_groups = [world]
        else:
            self.norm_groups = [self.tp, self.dp, pp_of(model)]

    def _make_buckets(self, model: nn.Module, capacity: int, overlapped: bool) -> None:
        # The parameters that are in no bucket yet, each with the ranks that it is averaged over.
        waiting: dict[Tensor, Collectives] = {}
        for group in self.param_groups:
            peers = Collectives(group["reduce_group"]) if group.get("reduce_group") else self.dp
            waiting |= dict.fromkeys(group["params"], peers)
        if any(parameter not in self.placements for parameter in waiting):
            raise ValueError("params holds a tensor that is not one of the model's parameters")

        finish_pending(model)
        replaced = [owner.optimizer for owner in owners_of(waiting)]
        for owner in owners_of(model.parameters()):
            if any(owner.optimizer is each for each in replaced):
                owner.release()

        reference = weakref.ref[Optimizer](self)

        def kind(parameter: Tensor) -> tuple[Any, ...]:
            return waiting[parameter].group, parameter.dtype, is_replicated(parameter)

        def fill(order: Iterable[Tensor], planned: bool) -> None:
            chosen = [parameter for parameter in order if parameter in waiting]
            for members in fill_buckets(chosen, kind, capacity):
                bucket = ShardedBucket(members, waiting[members[0]], reference, planned, overlapped)
                self.buckets.append(bucket)
            for parameter in chosen:
                del waiting[parameter]

        for module in model.modules():
            engine = engine_of(module)
            if engine is not None:
                fill(gradient_order(engine.sublayers.values()), planned=True)
        fill(list(waiting), planned=False)  # the user's own

    def _answered_for(self, own: Slice) -> list[Tensor]:
        """The parts of a gradient that this tp rank counts in the norm."""
        placement = self.placements[own.parameter]
        if all(piece.holders[0] == self.tp.rank for piece in placement.pieces):
            return [own.gradient]
        boxes = placement.boxes_of_run(own.gradient, own.parameter.shape, own.start)
        return [box.values for box in boxes if box.holders[0] == self.tp.rank]

    def _make_inner(self, make: Callable[..., Optimizer], options: dict[str, Any]) -> Optimizer:
        """Makes the torch optimizer of the masters, or failing that gives the parameters back."""
        if self.device.type == "cuda" and make in FUSED and "foreach" not in options:
            options.setdefault("fused", True)
        groups = []
        for group in self.param_groups:
            masters = [self.slices[p].master for p in group["params"] if p in self.slices]
            groups.append(settings_of(group) | {"params": masters})
        try:
            inner = make(groups, **options)
            _refuse_unless_element_wise(type(inner))
        except Exception:
            for bucket in self.buckets:
                bucket.release()
            raise
        return inner

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.buckets:
            raise RuntimeError(
                "the parameters are already sharded; give every group to ShardedOptimizer's params="
            )
        super().add_param_group(param_group)

    def scale(self, loss: Tensor) -> Tensor:
        """Scales an fp16 loss: call `optimizer.scale(loss).backward()` at every step."""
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
                "a second ShardedOptimizer has taken over parameters of this one; "
                "give each its own params="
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
        self._check_replicas()
        for bucket in self.buckets:
            if bucket.incomplete():
                bucket.collect()
        divisor = self._measure_gradients()
        fused = self._step_masters(divisor)
        self.loss_scale.update(self.skipped)
        self.notice.add(self.skipped)
        for bucket in self.buckets:
            bucket.clear(zeroed=fused)
        self.publish(wait=not self.overlap_gather, copied=fused)
        return loss

    def _check_replicas(self) -> None:
        if self.dp.size > 1:
            self.errors.check()
            zero = self.errors.none
            answers = check_consistency(self.dp, Activity.STEPPING, zero, zero)
            self.errors.record(answers.error, wait=False)

    def _measure_gradients(self) -> Tensor:
        """Sets `grad_norm` and `skipped`, and returns the divisor that unscales and clips."""
        squares = sum_of_squares(self.counted, self.device)
        for peers in self.norm_groups:
            peers.all_reduce(squares)
        scaled = self.loss_scale.used
        divisor = self.loss_scale.value.clone() if scaled else torch.ones_like(squares)
        self.grad_norm.copy_(squares.sqrt() / divisor)
        self.skipped.copy_(~self.grad_norm.isfinite())
        if self.clip is not None:
            divisor *= ((self.grad_norm + 1e-6) / self.clip).clamp(min=1.0)
        return divisor

    def _step_masters(self, divisor: Tensor) -> bool:
        """Steps them, and returns whether our own kernel did.

        That kernel also writes the weights and clears the gradients.
        """
        for own in self.slices.values():
            has_gradient = own.parameter.requires_grad or own.record.held
            own.master.grad = own.gradient if has_gradient else None
        self._pass_settings_in()
        if takes_over(self.inner, self.slices.values(), self.skipped):
            self.fused.step(self.inner, self.by_master, self.skipped, divisor)
            self._has_stepped = True
            return True
        if step_unless(self.skipped, self.inner, divisor, self._has_state):
            self._has_stepped = True
        return False

    @property
    def _has_state(self) -> bool:
        """Whether the inner optimizer has all the state that it will make, which may be none."""
        return self._has_stepped or bool(self.inner.state)

    def publish(self, wait: bool = True, copied: bool = False) -> None:
        """Carries the masters into the model's weights.

        Without `wait`, our layers gather theirs under their next forward pass. `copied` says that
        this rank's shard of the weights is already up to date.
        """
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
        """Has the graph overlap the gather, even if a save or an evaluation has just made it."""
        if self.overlap_gather:
            self._mark_stale()

    def graph_state(self) -> tuple[Any, ...]:
        """The state on the host that a step under `dt.graphed` was captured with."""
        buckets = [bucket.graph_state() for bucket in self.buckets]
        # A step that asks the host cannot be captured, and a new object equals no earlier state.
        capturable = True if self._has_state else object()
        return self.clip, buckets, self.errors.pending(), capturable

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, which loads only at the same layout.

        What `dt.save_checkpoint` writes loads at any.
        """
        self.reconcile()
        self._pass_settings_in()
        masters = [bucket.master for bucket in self.buckets]
        return self.inner.state_dict() | {"masters": masters, "loss_scale": self.loss_scale.tensors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.reconcile()
        masters = [bucket.master for bucket in self.buckets]
        saved_masters = state_dict.get("masters", [])
        if [len(master) for master in masters] != [len(master) for master in saved_masters]:
            raise ValueError(
                "the state is of another model or layout; dt.load_checkpoint loads at any layout"
            )
        self.inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self._take_settings_out()
        for master, saved in zip(masters, saved_masters, strict=True):
            master.copy_(saved)
        for scalar, saved in zip(self.loss_scale.tensors, state_dict["loss_scale"], strict=True):
            scalar.copy_(saved)
        self.publish()

    def _pass_settings_in(self) -> None:
        for group, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            inner.update(settings_of(group))

    def _take_settings_out(self) -> None:
        self.defaults = self.inner.defaults
        self.state = self.inner.state
        for group, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            group.update(settings_of(inner))
