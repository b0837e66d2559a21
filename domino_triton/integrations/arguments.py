"""A trainer's arguments: which are refused, and how the others reach the mesh and the model."""

import re
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import torch.distributed as dist

from ..models.model import Model
from .batches import has_continuous_labels

_MESH = "the mesh of dt.init says how the model is split; for ZeRO-3, load with shard_weights=True"
_KERNELS = "the model has its own fused kernels"
_CAST = "load the model with dtype=, or use bf16 or fp16"
_GENERATION = "the model generates with its own cache, in which finished rows cost no time"
# The arguments that are refused when set, and why.
REFUSED = {
    "deepspeed": _MESH,
    "fsdp": _MESH,
    "parallelism_config": _MESH,
    "torch_compile": _KERNELS,
    "use_liger_kernel": _KERNELS,
    "bf16_full_eval": _CAST,
    "fp16_full_eval": _CAST,
    "debug": "it hooks every module, and ours take hooks only on whole layers and the embedding",
    "auto_find_batch_size": "a rank that runs out of memory would leave its peers waiting",
    "enable_jit_checkpoint": (
        "all ranks must save at one step, and a signal may reach them at different ones"
    ),
    "save_on_each_node": "checkpoints need a folder that all machines share",
    "push_to_hub": "upload the folder that save_model writes",
    "optim_target_modules": "it serves only optimizers that need whole matrices",
    "sync_ref_model": "the reference is fixed",
    "use_transformers_continuous_batching": _GENERATION,
    "transformers_continuous_batching_config": _GENERATION,
    "cast_lm_head_to_fp32": "the head multiplies in the model's type, and sums in fp32",
}
ELEMENT_WISE_OPTIMIZERS = re.compile(
    r"adamw_(torch|torch_fused|8bit|bnb_8bit)|sgd|adagrad|(rmsprop|ademamix|lion|paged)\w*",
)
PAGED_ADAMW = "paged_adamw_32bit"  # Here it is torch's AdamW, offloaded.


def refuse(name: str, value: Any, why: str) -> NoReturn:
    raise ValueError(f"{name}={getattr(value, 'value', value)!r:.80} is not supported: {why}")


def check_arguments(args: Any) -> None:
    """Needs no model, so that a refusal does not wait for one to be loaded."""
    for name, why in REFUSED.items():
        if getattr(args, name, None):
            refuse(name, getattr(args, name), why)
    if args.deepspeed_plugin is not None:
        refuse("deepspeed", "a plugin from accelerate's launcher", _MESH)
    if not ELEMENT_WISE_OPTIMIZERS.fullmatch(getattr(args.optim, "value", args.optim)):
        why = "it must update each value alone, and within step(), as adamw_torch_fused does"
        refuse("optim", args.optim, why)
    offloads_optimizer(args)
    if args.train_sampling_strategy == "batch_rebalance":
        refuse("train_sampling_strategy", "batch_rebalance", "it takes every rank for a replica")
    if args.ddp_timeout != type(args).ddp_timeout:
        refuse("ddp_timeout", args.ddp_timeout, "give dt.init the timeout=")
    if args.accelerator_config.dispatch_batches:
        refuse("dispatch_batches", True, "each replica reads its own batches")
    if not args.accelerator_config.even_batches:
        refuse("even_batches", False, "every replica must make the same calls")
    checkpointing = args.activation_checkpointing_kwargs or {}
    if args.activation_checkpointing and checkpointing.get("selective"):
        refuse("selective", True, "load the model with recompute='regather' to recompute less")
    if getattr(args, "use_vllm", False) and args.vllm_mode != "server":
        why = "leave out use_vllm to generate on the training weights, or use vllm_mode='server'"
        refuse("vllm_mode", args.vllm_mode, why)


def check_label_smoothing(args: Any, model: Model) -> None:
    if args.label_smoothing_factor and has_continuous_labels(model):
        why = "it needs classes, and this model does regression"
        refuse("label_smoothing_factor", args.label_smoothing_factor, why)


def offloads_optimizer(args: Any) -> bool | None:
    """Reads `optim_args="offload=True"`. Returns None if that says nothing of it."""
    for setting in (args.optim_args or "").replace(" ", "").split(","):
        name, _, value = setting.partition("=")
        if name == "offload":
            if value.lower() not in ("true", "false"):
                refuse("optim_args", args.optim_args, "write offload=True or offload=False")
            return value.lower() == "true"
    return None


def follow_the_model(args: Any, device: torch.device) -> None:
    """Fits the arguments to the mesh. They chose a device and counted the ranks without it."""
    if device.type == "cpu" and not args.use_cpu:
        args.use_cpu = True  # Without it accelerate takes each CPU rank for a job of its own.
        with suppress(AttributeError):
            del args._setup_devices  # a cached property
    if args.device.type != device.type or (args.device.index or 0) != (device.index or 0):
        raise ValueError(
            f"the arguments train on {args.device}, and the mesh is on {device}; "
            "see use_cpu and dt.init",
        )
    world = dist.get_world_size() if dist.is_initialized() else 1
    if args.world_size != world:
        raise ValueError(
            f"accelerate sees {args.world_size} of this job's {world} ranks; "
            "start it with torchrun, or call dt.init before making the arguments",
        )
    if device.type == "cuda" and world > 1:
        # accelerate's barrier takes the local rank for the card, which is wrong where ranks share
        # one or see only their own. TRL and users' scripts reach it through `PartialState()`, whose
        # instances all share these attributes.
        args.distributed_state.wait_for_everyone = partial(dist.barrier, device_ids=[device.index])
    # One process would otherwise copy the model to every card that it sees.
    args._n_gpu = min(args.n_gpu, 1)


def autocast_dtype(args: Any) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)


def autocast(args: Any) -> AbstractContextManager[Any]:
    dtype = autocast_dtype(args)
    return torch.autocast(args.device.type, dtype, enabled=dtype is not None)


def turn_on_recomputation(model: Model, args: Any) -> None:
    """Turns recomputation on if the arguments ask for it, by either of its names.

    They have already turned `gradient_checkpointing` into `activation_checkpointing`.
    """
    if args.activation_checkpointing:
        options = dict(args.activation_checkpointing_kwargs or {})
        every_n_layers = options.pop("every_n_layers", 1)
        offload = options.pop("offload", False)
        model.gradient_checkpointing_enable(options, every_n_layers, offload)


def _leave_as_it_is(*arguments: Any, **options: Any) -> None:
    pass


def recomputation_held(model: Model) -> AbstractContextManager[Any]:
    """A context in which the model has transformers' switches for recomputation, to no effect.

    transformers uses them to do what `turn_on_recomputation` has done. TRL uses them to switch
    recomputation off around a call without gradients, which here would only give that call a plan
    of its own.
    """
    return patch.multiple(
        model,
        create=True,
        is_activation_checkpointing=False,
        activation_checkpointing_enable=_leave_as_it_is,
        activation_checkpointing_disable=_leave_as_it_is,
    )
