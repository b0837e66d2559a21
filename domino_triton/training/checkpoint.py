"""Saves a run so that it loads at any tp and dp, and so that a failed save harms no earlier one."""

import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from ..graphs.deadline import use_in_this_thread
from ..models.configs import as_transformers_reads
from ..models.model import Model
from ..scheduler.collectives import TIMEOUT, Collectives, host_group, refuse_emulation
from ..sharding.consistency import Activity, require_replicas
from ..sharding.full_tensors import finish_pending, placements, pp_of, tp_of
from ..sharding.placement import Box
from ..sharding.ranks import ranks_in
from ..sharding.record import placement_of, weights_loaded
from .manifest import Manifest, decode, encode, remove_save, saves_in, strangers_in
from .optimizer import ShardedOptimizer, settings_of
from .slots import PART, WEIGHT, Slot, single_box, slots_of, stage_suffix
from .storage import Reader, Writer, as_state_dict

T = TypeVar("T")
HOW_IT_RUNS = (
    "capturable",
    "fused",
    "foreach",
)  # an optimizer's settings that belong to the machine

# Settings of a model that do not show in its tensors' shapes.
UNSEEN: tuple[str, ...] = ("model_type", "num_attention_heads", "n_head", "num_experts_per_tok")
UNSEEN += ("hidden_act", "hidden_activation", "activation_function")


class _Team:
    """A model's ranks as they meet on the host, and the save that they have under way."""

    def __init__(self, model: nn.Module) -> None:
        self.group = host_group(ranks.timeout if (ranks := ranks_in(model)) else TIMEOUT)
        self.rank, self.size = (
            (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        )
        self.worker = ThreadPoolExecutor(
            1, "checkpoint", use_in_this_thread, (next(model.parameters()).device,)
        )
        self.pending: Future[Path] | None = None

    @classmethod
    def of(cls, model: nn.Module, activity: Activity) -> "_Team":
        """Waits for the model's last save, and raises its error."""
        if ranks := ranks_in(model):
            require_replicas(ranks.dp, ranks.device, activity)
        team = vars(model).get("_checkpoint_team") or vars(model).setdefault(
            "_checkpoint_team", cls(model)
        )
        pending, team.pending = team.pending, None
        if pending is not None:
            pending.result()
        return team

    def together(self, work: Callable[[], T]) -> T:
        """The first rank's result."""
        return self.results(work)[0]

    def results(self, work: Callable[[], T]) -> list[T]:
        """Every rank's. An error on any rank is raised on all."""
        try:
            outcome: Any = work()
        except (OSError, ValueError, TypeError) as error:
            outcome = error
        outcomes = [outcome] * self.size
        if self.group is not None:
            dist.all_gather_object(outcomes, outcome, self.group)
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
        return outcomes

    def run(
        self, operation: Callable[..., Any], boxes: list[Box], what: str, **storage: Any
    ) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                operation(
                    as_state_dict(boxes),
                    process_group=self.group,
                    no_dist=self.group is None,
                    **storage,
                )
        except dcp.CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise OSError(f"rank {rank} could not {what}: {cause}") from None


def generators_of(model: nn.Module) -> dict[str, torch.Generator]:
    device = next(model.parameters()).device
    return {"cpu": torch.default_generator} | (
        {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
    )


def _optimizer_name(optimizer: Optimizer) -> str:
    return type(optimizer.inner if isinstance(optimizer, ShardedOptimizer) else optimizer).__name__


def _adapter_settings(model: nn.Module) -> dict[str, Any] | None:
    return (
        model.adapter.settings.model_dump() if isinstance(model, Model) and model.adapter else None
    )


def _staged_boxes(model: nn.Module, slots: list[Slot], rank: int, local: bool) -> Iterator[Box]:
    """CPU copies of what this rank answers for, so that training can go on while they are written."""
    ranks, tp_rank = ranks_in(model), tp_of(model).rank
    first_replica = (ranks.dp.rank if ranks else rank) == 0
    boxes = [
        single_box(f"random/{kind}/{rank}", generator.get_state())
        for kind, generator in generators_of(model).items()
    ]
    for slot in slots:
        if slot.start is not None or first_replica:
            boxes += [*slot.boxes(WEIGHT, slot.values), *slot.state_boxes(local)]
    for box in boxes:
        if box.holders[:1] in ((), (tp_rank,)):
            yield box._replace(
                values=box.values.to("cpu", copy=True, memory_format=torch.contiguous_format)
            )


def _refuse_unknown_stages(team: _Team, model: nn.Module) -> None:
    """Ranks outside the model's mesh are taken for replicas, of which only one is saved."""
    if (
        ranks := ranks_in(model)
    ) is None or team.size == ranks.tp.size * ranks.dp.size * ranks.pp.size:
        return
    ours = [p.detach().flatten()[:1].float() for p in model.parameters() if placement_of(p)]
    seen: dict[tuple[int, int], torch.Tensor] = {}
    for place, sample in team.results(
        lambda: ((ranks.pp.rank, ranks.tp.rank), torch.cat(ours).cpu())
    ):
        first = seen.setdefault(place, sample)
        if first.shape != sample.shape or not first.allclose(sample, 1e-2, 1e-4, equal_nan=True):
            raise ValueError(
                "ranks outside this model's mesh hold other weights under the same names; "
                "for pipeline stages, give the layers the whole mesh of dt.init(tp, pp=...)"
            )


def _common_state(team: _Team, own: dict[str, Any], pp: Collectives) -> dict[str, Any]:
    """The first rank's. Pipeline stages have their own optimizers and schedulers."""
    stages, states = zip(*team.results(lambda: (pp.rank, encode(own))), strict=True)
    each = [decode(states[stages.index(number)]) for number in range(pp.size)]
    return each[0] | ({"stages": each} if pp.size > 1 else {})


def _for_this_stage(manifest: Manifest, pp: Collectives) -> Manifest:
    if len(stages := manifest.state.get("stages", [manifest.state])) != pp.size:
        raise ValueError(
            f"{manifest.folder} has {len(stages)} pipeline stage(s), and this job {pp.size}; keep its pp"
        )
    return replace(manifest, state=stages[pp.rank])


def _next_save(root: Path) -> Path:
    root.mkdir(parents=True, exist_ok=True)
    for leftover in root.glob(".save-*"):
        shutil.rmtree(leftover)
    return root / f"save-{max((int(path.name[5:]) for path in saves_in(root)), default=0) + 1:06}"


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    *,
    extra: Any = None,
    keep: int = 3,
    background: bool = False,
    frozen: bool = True,
) -> Future[Path]:
    """Adds a save to `folder`, atomically, and removes all but the last `keep`. Every rank calls it.

    `extra` is any nest of numbers, strings, lists and dicts, such as the place in the data. With `background` the call
    returns once the tensors are copied to the host; wait on the result before the process group ends.
    `frozen=False` leaves out the frozen parameters, such as an adapter's base. A load then leaves those alone.
    """
    refuse_emulation("save a checkpoint")
    if keep < 1:
        raise ValueError(f"keep={keep} would remove the new save too; use at least 1")
    root, team = Path(folder), _Team.of(model, Activity.SAVING)
    finish_pending(model)
    state = {"ranks": team.size, "extra": extra, "scheduler": scheduler and scheduler.state_dict()}
    if config := getattr(model, "config", None):
        state["config"] = (
            config.to_dict() | {"dtype": None} if hasattr(config, "model_type") else None
        )
    state |= {"frozen": frozen, "adapter": _adapter_settings(model)}
    if optimizer is not None:
        groups = [
            {k: v for k, v in settings_of(g).items() if k not in HOW_IT_RUNS}
            for g in optimizer.param_groups
        ]
        state["optimizer"] = {"class": _optimizer_name(optimizer), "groups": groups}
    if isinstance(optimizer, ShardedOptimizer):
        state["loss_scale"] = optimizer.loss_scale.tensors
    _refuse_unknown_stages(team, model)
    state, boxes = _common_state(team, state, pp_of(model)), list[Box]()
    slots = [slot for slot in slots_of(model, optimizer) if frozen or not slot.frozen]
    local = any(team.results(lambda: any(slot.has_local_state() for slot in slots)))
    team.together(lambda: boxes.extend(_staged_boxes(model, slots, team.rank, local)))
    target = team.together(lambda: _next_save(root) if team.rank == 0 else root)
    tokenizer_files = (
        model.decoder.source.files_for_export()
        if isinstance(model, Model)
        else getattr(model, "tokenizer_files", {})
    )
    writer = Writer(root / f".{target.name}", target, team.rank, state, tokenizer_files)

    def write() -> Path:
        try:
            team.run(dcp.save, boxes, f"write {target}", storage_writer=writer)
        finally:
            boxes.clear()
            if team.rank == 0:
                shutil.rmtree(writer.staging, ignore_errors=True)
        for old in saves_in(root)[:-keep] if team.rank == 0 else ():
            if strangers := strangers_in(old):
                warnings.warn(f"kept {old}, since no save wrote {strangers[0]}", stacklevel=1)
            else:
                remove_save(old)
        return team.together(lambda: target)

    done = team.worker.submit(write)
    if background:
        team.pending = done
    else:
        done.result()
    return done


def _check_match(
    manifest: Manifest,
    model: nn.Module,
    slots: list[Slot],
    optimizer: Optimizer | None,
    scheduler: Any,
) -> None:
    where, state = manifest.folder, manifest.state
    for box in (box for slot in slots for box in slot.boxes(WEIGHT, slot.values)):
        if box.name not in manifest.tensors:
            raise ValueError(
                f"{where} has no {box.name.removeprefix(WEIGHT)}; it is of another model"
            )
        if (shape := manifest.tensors[box.name]["shape"]) != list(box.shape):
            raise ValueError(
                f"{box.name.removeprefix(WEIGHT)} is {shape} in {where}, and {list(box.shape)} in this model"
            )
    ours = {
        WEIGHT + piece.name
        for placement in placements(model, buffers=True).values()
        for piece in placement.pieces
    }
    stage, weights = (
        stage_suffix(model),
        (n.split(" on dp ranks")[0] for n in manifest.tensors if n.startswith(WEIGHT)),
    )
    if more := sorted(
        {name.removesuffix(stage) for name in weights if name.endswith(stage)} - ours
    ):
        raise ValueError(f"{where} has {more[0].removeprefix(WEIGHT)}, which this model lacks")
    for name in UNSEEN:
        saved = as_transformers_reads(state.get("config") or {}).get(name)
        if saved is not None and saved != (
            now := getattr(getattr(model, "config", None), name, saved)
        ):
            raise ValueError(f"{name} is {saved!r} in {where}, and {now!r} in this model")
    if (saved := state.get("adapter")) and (adapter := _adapter_settings(model)):
        # The rest shows in the tensors' names and shapes.
        for name in "lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices":
            if saved.get(name) != adapter[name]:
                raise ValueError(
                    f"{name} is {saved.get(name)!r} in {where}, and {adapter[name]!r} in this adapter"
                )
    if optimizer is not None:
        saved = state.get("optimizer") or {"class": "no optimizer", "groups": []}
        theirs, mine = (
            (saved["class"], len(saved["groups"])),
            (_optimizer_name(optimizer), len(optimizer.param_groups)),
        )
        if theirs != mine:
            raise ValueError(
                "{} holds {} with {} parameter group(s), not {} with {}".format(
                    where, *theirs, *mine
                )
            )
        parts = {name.split("/", 2)[2] for name in manifest.tensors if PART in name}
        parted = {name.partition(PART)[0] for name in parts}
        if any(
            slot.optimizer and slot.name in parted and slot.local_name not in parts
            for slot in slots
        ):
            raise ValueError(
                f"the state of {mine[0]} in {where} is not element-wise, so it loads only at the layout that saved it; "
                "leave the optimizer out to load the weights alone"
            )
    if scheduler is not None and (state["scheduler"] or {}).keys() != scheduler.state_dict().keys():
        raise ValueError(f"{where} holds no state of a {type(scheduler).__name__}")


@torch.no_grad()
def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
) -> Any:
    """Loads the newest save in `folder`, or the save that `folder` is, in place, and returns its `extra`.

    Every rank calls it. A damaged or mismatched checkpoint is refused before anything changes.
    """
    team, slots = _Team.of(model, Activity.LOADING), slots_of(model, optimizer)
    manifest = Manifest.read(team.together(lambda: Manifest.read(Path(folder)).folder))
    manifest = _for_this_stage(manifest, pp_of(model))
    if not manifest.state.get("frozen", True):
        slots = [
            slot for slot in slots if not slot.frozen or WEIGHT + slot.name in manifest.tensors
        ]
    team.together(lambda: _check_match(manifest, model, slots, optimizer, scheduler))
    team.together(lambda: manifest.verify(team.rank, team.size))
    finish_pending(model)

    keys, state = defaultdict(list), manifest.state
    for entry in manifest.tensors:
        if not entry.startswith((WEIGHT, "random/")):
            kind, key, name = entry.split("/", 2)
            keys[name].append((kind, key))
    boxes = [box for slot in slots for box in slot.boxes(WEIGHT, slot.values)]
    boxes += [box for slot in slots if slot.optimizer for box in slot.make_room(keys, manifest)]
    team.run(dcp.load, boxes, f"read {manifest.folder}", storage_reader=Reader(manifest))
    weights_loaded(slot.values for slot in slots)

    for group, saved in (
        zip(optimizer.param_groups, state["optimizer"]["groups"], strict=True) if optimizer else ()
    ):
        for key, value in saved.items():
            group[key] = (
                group[key].fill_(value) if isinstance(group.get(key), torch.Tensor) else value
            )
    if isinstance(optimizer, ShardedOptimizer):
        optimizer.zero_grad()
        optimizer.publish()
        for scalar, value in zip(
            optimizer.loss_scale.tensors, state.get("loss_scale", ()), strict=False
        ):
            scalar.fill_(value)
    if scheduler is not None:
        scheduler.load_state_dict(state["scheduler"])
    for kind, generator in generators_of(model).items():
        if (name := f"random/{kind}/{team.rank % state['ranks']}") in manifest.tensors:
            generator.set_state(manifest.whole(name))
    return state["extra"]
