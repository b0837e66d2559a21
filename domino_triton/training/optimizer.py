"""ZeRO stage 2 around any element-wise torch optimizer."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..graphs.small import SmallGraph
from ..kernels import adam
from ..nn.engine import GraphsAllowed, engine_of
from ..planning.program import gradient_order
from ..scheduler.capturing import on_replay
from ..scheduler.collectives import Collectives
from ..sharding.buckets import BUCKET_BYTES, fill_buckets
from ..sharding.consistency import MESSAGES, Activity, check_consistency
from ..sharding.device_errors import DeviceErrors
from ..sharding.full_tensors import finish_pending, placements, sum_of_squares
from ..sharding.masters import Masters, Slice
from ..sharding.optimizer_trials import FUSED, distinct, is_element_wise
from ..sharding.own_parameters import own_parameters
from ..sharding.ranks import Ranks, ranks_in
from ..sharding.record import all_masters_of, is_replicated, owner_of
from ..sharding.sharded_tensor import ShardedTensor
from ..sharding.shards import ShardedBucket
from ..sharding.stepping import parameters_of
from .fused_adam import FusedAdam, moments_of, takes_over
from .guards import LossScale, SkipNotice, step_unless
from .host_state import HostState, StateTypes
from .offload_trial import check_offloading, state_types
from .offloaded_step import OffloadedStep
from .rank_state import RankState, own_state, world

NOT_SETTINGS = ("params", "param_names", "reduce_group")
ADAMS = (torch.optim.Adam, torch.optim.AdamW)


class OptimizerMemory(NamedTuple):
    """The bytes that an optimizer takes on one rank, beside the weights and their gradients."""

    card: int  # from its first step on
    step: int  # on the card too, but only within a step
    host: int


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group's learning rate and other settings, without its parameters."""
    return {key: value for key, value in group.items() if key not in NOT_SETTINGS}


class ShardedOptimizer(Optimizer):
    """Shards fp32 masters, optimizer state and gradients over dp.

    `optimizer` is an element-wise optimizer class, or a callable that makes one from parameter
    groups; other keywords go to it. A group in `params` may name a "reduce_group" to be averaged
    over in place of dp. `overlap_reduce` sends each bucket during the backward pass, and
    `overlap_gather` fetches updated weights under the next forward pass. `offload` keeps the
    masters and the state in pinned host memory, and gives the same results. The optimizer takes
    over from an earlier sharded optimizer of any of its parameters.

    Who owns what:

        param_groups  The model's parameters, and the settings that users and schedulers change.
        buckets       The memory of the weights and gradients; see `ShardedBucket`. Under
                      `shard_weights=True` most are the model's, and the optimizer makes the rest.
        masters       The fp32 copies; see `Masters`.
        slices        For each parameter that reaches into this rank's shards, its run of them.
        inner         The torch optimizer. Its parameters are the slices' masters, its `state` is
                      this object's too, and it is given the settings before each step.
        host          With `offload`, the memory of the masters and the state; see `HostState`.

    The backward pass has reduced most gradients into the buckets. `step()` then:

    1. Follows any change to the parameters, and checks that all replicas are stepping.
    2. Reduces the rest: the user's own modules' gradients, and what `no_sync()` has kept back.
    3. Takes the whole model's gradient norm. One divisor unscales the loss and clips to `clip`.
    4. Steps the masters of the parameters that have a `.grad`. All ranks skip that if the norm
       is not finite.
    5. Drops the gradients, and rounds the masters into the weights.

    After it, `grad_norm` and `skipped` are scalars on the device.
    """

    # torch's GradScaler then always calls `step()`, which must clear the gradients even to skip. It
    # sets these two for the length of that call.
    _step_supports_amp_scaling = True
    grad_scale: Tensor
    found_inf: Tensor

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
        offload: bool = False,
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
        if not isinstance(offload, bool):
            raise TypeError(f"offload={offload!r} is neither True nor False")
        if params is None:
            params = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.buckets: list[ShardedBucket] = []
        super().__init__(params, {})
        self.clip = clip
        self.overlap_gather = overlap_gather
        self.placements = placements(model)
        self.device = self.param_groups[0]["params"][0].device
        self._find_groups(model)
        if self.device.type == "cuda" and optimizer in FUSED and "foreach" not in options:
            options.setdefault("fused", True)
        self._kind = optimizer
        self._options = options
        self._check_inner(offload)

        in_buckets = self._make_buckets(model, bucket_bytes, overlap_reduce)
        self.masters = Masters(in_buckets, self, offload)
        self.buckets = list(self.masters.buckets)
        self.slices = self.masters.slices
        try:
            self.host = self._make_host_state() if offload else None
            self.inner = self._make_inner()
        except Exception:
            self.masters.release()
            raise
        self.offloaded = None
        if self.host is not None:
            self.host.take_in(self.inner)
            self.offloaded = OffloadedStep(self.host, self.inner, self.device)
        self.by_master = {own.master: own for own in self.slices.values()}
        self.counted = [part for own in self.slices.values() for part in self._answered_for(own)]

        self._take_settings_out()
        self._has_stepped = False
        self.with_gradient: set[Tensor] = set()  # in the latest step, alike on all ranks
        allowed = GraphsAllowed(map(engine_of, model.modules()))
        small_graph = partial(SmallGraph, self.ranks, allowed)
        self.summing: SmallGraph[None] = small_graph()
        self.deciding: SmallGraph[None] = small_graph()
        self.fused = FusedAdam(small_graph())
        self.loss_scale = LossScale(self.device)
        self.notice = SkipNotice(self.device)
        self.errors = DeviceErrors(MESSAGES, self.device)
        self.grad_norm = torch.zeros((), device=self.device)
        self.skipped = torch.zeros((), dtype=torch.bool, device=self.device)
        self.squares = torch.zeros((), device=self.device)
        self.divisor = torch.ones((), device=self.device)

    def _find_groups(self, model: nn.Module) -> None:
        """Sets the tp and dp groups, and the groups over which the norm is summed."""
        ranks = ranks_in(model)
        ours = [each.shard.layout for each in self.placements if isinstance(each, ShardedTensor)]
        if ranks is None and any(layout.over_tp for layout in ours):
            raise ValueError(
                "the first argument is a part of a model; "
                "give the whole model, and the part's params="
            )
        if ranks is None:
            ranks = ours[0].ranks if ours else Ranks(Collectives(None), world(), self.device)
        self.ranks = ranks
        self.tp = ranks.tp
        self.dp = ranks.dp
        if any(group.get("reduce_group") for group in self.param_groups):
            self.norm_groups = [world()]
        else:
            self.norm_groups = [self.tp, self.dp, ranks.pp]

    def _check_inner(self, offload: bool) -> None:
        def of_one(group: dict[str, Any], parameter: Tensor) -> Optimizer:
            return self._make_like(group, [parameter])

        for group in [] if self._kind in FUSED else distinct(self.param_groups):
            if not is_element_wise(partial(of_one, group), self.device):
                sample = torch.zeros(2, 2, device=self.device)
                kind = type(of_one(group, sample))  # It raises for a bad option.
                raise ValueError(
                    f"{kind.__name__} is not element-wise, so it cannot step a flat shard of a "
                    "parameter; give it model.parameters() itself, or for Muon use dt.Muon"
                )
            if offload:
                check_offloading(partial(self._make_like, group), self.device)

    def _make_like(self, group: dict[str, Any], parameters: list[Tensor]) -> Optimizer:
        """Makes an optimizer with a group's settings, for a trial."""
        return self._kind([settings_of(group) | {"params": parameters}], **self._options)

    def _state_types(self, group: dict[str, Any]) -> StateTypes:
        """What the inner optimizer keeps for each element of a group's masters."""
        if self._kind in ADAMS:
            return dict.fromkeys(moments_of(self._options | group), torch.float32)
        device = torch.device("cpu") if self.device.type == "meta" else self.device
        return state_types(partial(self._make_like, group), device)

    def _make_host_state(self) -> HostState:
        types = list(map(self._state_types, self.param_groups))
        host = HostState(self.masters, self.param_groups, types)
        host.allocate(self.ranks)
        return host

    def _make_buckets(self, model: nn.Module, capacity: int, overlapped: bool) -> list[Tensor]:
        """Puts each parameter into a bucket, and returns them in the order of their buckets."""
        # The parameters that are in no bucket yet, each with the ranks that it is averaged over.
        waiting: dict[Tensor, Collectives] = {}
        for group in self.param_groups:
            peers = Collectives(group["reduce_group"]) if group.get("reduce_group") else self.dp
            waiting |= dict.fromkeys(group["params"], peers)
        if any(parameter not in self.placements for parameter in waiting):
            raise ValueError("params holds a tensor that is not one of the model's parameters")
        in_ring = [p for p in waiting if owner_of(p) and owner_of(p).slot is not None]
        if any(waiting[parameter] is not self.dp for parameter in in_ring):
            raise ValueError('a "reduce_group" cannot hold weights that shard_weights=True shards')

        finish_pending(model)
        for masters in all_masters_of(waiting):
            masters.release()
        self._adopt(waiting)
        ordered: list[Tensor] = []

        def kind(parameter: Tensor) -> tuple[Any, ...]:
            ours = isinstance(parameter, ShardedTensor)
            return waiting[parameter].group, parameter.dtype, is_replicated(parameter), ours

        def fill(order: Iterable[Tensor], planned: bool) -> None:
            chosen = [parameter for parameter in order if parameter in waiting]
            for members in fill_buckets([p for p in chosen if not owner_of(p)], kind, capacity):
                peers = waiting[members[0]]
                peers.broadcast(
                    ShardedBucket(members, peers, self.ranks, planned, overlapped).weights
                )
            for parameter in chosen:
                del waiting[parameter]
            ordered.extend(chosen)

        for module in model.modules():
            engine = engine_of(module)
            if engine is not None:
                fill(gradient_order(engine.sublayers.values()), planned=True)
        fill(list(waiting), planned=False)  # the user's own
        return ordered

    def _adopt(self, peers: dict[Tensor, Collectives]) -> None:
        """Sees to a user's own parameters. Those of a "reduce_group" are averaged in the step."""
        own = own_parameters(self.ranks)
        apart = [p for p in peers if peers[p] is not self.dp and not isinstance(p, ShardedTensor)]
        own.make_equal(apart, self.tp)
        own.leave(apart)
        own.adopt(peers)

    def _answered_for(self, own: Slice) -> list[Tensor]:
        """The parts of a gradient that this tp rank counts in the norm."""
        return owner_of(own.parameter).run_layouts[own.parameter].counted_over_tp(own.gradient)

    def _make_inner(self) -> Optimizer:
        """Makes the torch optimizer of the masters."""
        groups = [
            settings_of(group) | {"params": [own.master for own in self._slices_in(group)]}
            for group in self.param_groups
        ]
        return self._kind(groups, **self._options)

    def _slices_in(self, group: dict[str, Any]) -> list[Slice]:
        return [self.slices[p] for p in group["params"] if p in self.slices]

    def memory(self) -> OptimizerMemory:
        """What it will take on this rank. The model may be on the meta device.

        The temporaries of a torch optimizer that is not fused are not counted.
        """
        values = sum(len(own.weight) for own in self.slices.values())
        tables = 4 * values // adam.BLOCK
        if self.offloaded is not None:
            card = self.offloaded.stream.nbytes
            return OptimizerMemory(card + tables, 0, self.offloaded.host.nbytes)
        card = sum(own.master.nbytes for own in self.slices.values() if own.is_copy)
        for group in self.param_groups:
            per_value = sum(dtype.itemsize for dtype in self._state_types(group).values())
            card += per_value * sum(len(own.weight) for own in self._slices_in(group))
        return OptimizerMemory(card + tables, 0, 0)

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
        super().zero_grad(set_to_none)

    def _refuse_if_replaced(self) -> None:
        if self.masters.released:
            raise RuntimeError(
                "a second ShardedOptimizer has taken over parameters of this one; "
                "give each its own params="
            )

    def reconcile(self) -> None:
        """Brings the masters in line with what has been done to the model since the last step."""
        self._refuse_if_replaced()
        self.masters.reconcile()
        if self.masters.was_cast:
            raise RuntimeError(
                "the model has been cast since its optimizer was offloaded; "
                "cast it first, or make a new optimizer"
            )
        self.masters.wait_for_save()
        on_replay(self.reconcile)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.reconcile()
        self.masters.read_weights(self.masters.untraced)
        self._check_replicas()
        self._complete_gradients()
        self._measure_gradients()
        self._take_gradients()
        fused = self._step_masters(self.divisor)
        self.notice.tell()
        for bucket, parameters in self.masters.buckets.items():
            bucket.gradients.clear(parameters)
        self.publish(wait=not self.overlap_gather, copied=fused or self.host is not None)
        return loss

    def _check_replicas(self) -> None:
        if self.dp.size > 1:
            self.errors.check()
            zero = self.errors.none
            answers = check_consistency(self.dp, Activity.STEPPING, zero, zero)
            self.errors.record(answers.error, wait=False)

    def _complete_gradients(self) -> None:
        """Brings every `.grad` into its bucket, averaged."""
        own = own_parameters(self.ranks).gradients
        own.before_step(self.masters.parameters)
        for bucket in self.buckets:
            if not (bucket.planned or bucket.peers is self.dp):
                plain = {n: p for n, p in enumerate(bucket.parameters) if type(p) is nn.Parameter}
                own.average(plain, plain, bucket.peers)
            bucket.gradients.follow()
            bucket.gradients.send_unsent()
            bucket.gradients.zero_outdated()  # The norm reads them.

    def _take_gradients(self) -> None:
        """Moves the gradients from the parameters to the masters, and lists who had one."""
        self.with_gradient = {p for p in self.masters.parameters if p.grad is not None}
        for bucket, parameters in self.masters.buckets.items():
            taken = [parameter for parameter in parameters if parameter in self.with_gradient]
            for parameter in taken:
                parameter.grad = None
            bucket.gradients.vacate(taken)
        if self.host is None:  # Otherwise each block gets its own.
            for parameter, own in self.slices.items():
                own.master.grad = own.gradient if parameter in self.with_gradient else None

    def _measure_gradients(self) -> None:
        """Sets `grad_norm`, `skipped`, and the `divisor` that unscales and clips."""
        self.summing.run(self._sum_squares)
        for peers in self.norm_groups:
            peers.all_reduce(self.squares)
        self.deciding.run(
            self._decide,
            getattr(self, "grad_scale", None),
            getattr(self, "found_inf", None),
            key=(self.clip, self.loss_scale.used),
        )

    def _sum_squares(self) -> None:
        self.squares.copy_(sum_of_squares(self.counted, self.device))

    def _decide(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """The arguments are a GradScaler's, which expects some steps to be skipped."""
        divisor = self.divisor.fill_(1)
        if self.loss_scale.used:
            divisor *= self.loss_scale.value
        if grad_scale is not None:
            divisor *= grad_scale.reshape(())
        self.grad_norm.copy_(self.squares.sqrt() / divisor)
        self.skipped.copy_(~self.grad_norm.isfinite())
        if found_inf is None:
            self.notice.add(self.skipped)
        else:
            self.skipped |= found_inf.reshape(()).bool()
        if self.clip is not None:
            divisor *= ((self.grad_norm + 1e-6) / self.clip).clamp(min=1.0)
        self.loss_scale.update(self.skipped)

    def _step_masters(self, divisor: Tensor) -> bool:
        """Steps them, and returns whether our own kernel did.

        That kernel also writes the weights, as an offloaded step always does.
        """
        self._prepare_inner()
        fused = takes_over(self.inner, self.slices.values(), self.skipped)
        if self._step_element_wise(self.inner, divisor, fused):
            self._has_stepped = True
        return fused

    def _prepare_inner(self) -> None:
        self._pass_settings_in()
        if self.host is not None:
            self.host.take_in(self.inner)

    def _step_element_wise(self, inner: Optimizer, divisor: Tensor, fused: bool) -> bool:
        """Steps a torch optimizer of some masters, and returns whether it now has its state."""
        if self.offloaded is None:
            if not fused:
                return step_unless(self.skipped, inner, divisor, self._has_state)
            self.fused.step(inner, self.by_master, self.skipped, divisor)
            return True

        slices = [self.by_master[master] for master in parameters_of(inner)]
        stepped = [own for own in slices if own.parameter in self.with_gradient]
        if not fused:
            return self.offloaded.with_torch(inner, stepped, self.skipped, divisor, self._has_state)
        self.offloaded.with_kernel(self.fused, inner, stepped, self.skipped, divisor)
        return True

    @property
    def _has_state(self) -> bool:
        """Whether the inner optimizer has all the state that it will make, which may be none."""
        return self._has_stepped or bool(self.inner.state)

    def publish(self, wait: bool = True, copied: bool = False) -> None:
        """Carries the masters into the model's weights.

        Without `wait`, our layers gather theirs under their next forward pass. `copied` says that
        this rank's shard of the weights is already up to date.
        """
        self.masters.publish(copied)
        for bucket in self.buckets:
            if bucket.slot is None and (wait or not bucket.may_wait):
                bucket.gather()
        if not wait:
            self._mark_stale()
            on_replay(self._mark_stale)

    def _mark_stale(self) -> None:
        """Leaves our layers' weights for their next forward pass to gather."""
        for bucket in self.buckets:
            if bucket.may_wait:
                bucket.stale = bucket.peers.size > 1

    def before_capture(self) -> None:
        """Has the graph overlap the gather, even if a save or an evaluation has just made it."""
        if self.overlap_gather:
            self._mark_stale()

    def graph_state(self) -> tuple[Any, ...]:
        """The state on the host that a step under `dt.graphed` was captured with."""
        # A step that asks the host cannot be captured, and a new object equals no earlier state.
        capturable = True if self._has_state else object()
        return self.clip, self.errors.pending(), capturable

    def state_dict(self) -> dict[str, Any]:
        """This rank's shard, which loads only at the same layout. All ranks save it together.

        What `dt.save_checkpoint` writes loads at any.
        """
        self.reconcile()
        self.masters.wait()
        self._pass_settings_in()
        masters = [own.master for own in self.slices.values()]
        extra = {"masters": masters, "loss_scale": self.loss_scale.tensors}
        return RankState(self.inner.state_dict() | extra, self.ranks.timeout, self.masters.wait)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.reconcile()
        masters = [own.master for own in self.slices.values()]
        state_dict = dict(own_state(state_dict) or {})
        saved_masters = state_dict.get("masters", [])
        unfit = not state_dict or list(map(len, saved_masters)) != list(map(len, masters))
        for peers in self.tp, self.dp:
            unfit = peers.any(unfit, self.device)
        if unfit:
            raise ValueError(
                "the state is of another model, layout or rank; "
                "dt.load_checkpoint loads at any layout"
            )
        self.masters.wait()
        inner_state = {key: state_dict[key] for key in ("state", "param_groups")}
        if self.host is None:
            self.inner.load_state_dict(inner_state)
        else:
            self.host.load(self.inner, inner_state)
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
