"""What a trainer's arguments may ask for."""

import re
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

_OURS = "the mesh of dt.init says how the model is split"
_KERNELS = "the model has its own fused kernels"
_CAST = "load the model with dtype=, or use bf16 or fp16"
_LOAD = "give those to dt.from_pretrained"
REFUSED = {  # when set, and why
    **dict.fromkeys(("deepspeed", "fsdp", "parallelism_config"), _OURS),
    **dict.fromkeys(("torch_compile", "use_liger_kernel"), _KERNELS),
    **dict.fromkeys(("bf16_full_eval", "fp16_full_eval"), _CAST),
    **dict.fromkeys(
        ("neftune_noise_alpha", "debug"), "it hooks layers, and ours are not called one by one"
    ),
    "model_init_kwargs": _LOAD,
    "activation_offloading": "use gradient_checkpointing",
    "auto_find_batch_size": "a rank that runs out of memory would leave its peers waiting",
    "enable_jit_checkpoint": "all ranks must save at one step, and a signal may reach them at different ones",
    "save_on_each_node": "checkpoints need a folder that all machines share",
    "push_to_hub": "upload the folder that save_model writes",
    "optim_target_modules": "it serves only optimizers that need whole matrices",
    "sync_ref_model": "the reference is fixed",
}
ELEMENT_WISE = re.compile(
    r"adamw_(torch|torch_fused|8bit|bnb_8bit)|sgd|adagrad|(rmsprop|ademamix|lion|paged)\w*"
)


def _refuse(name: str, value: Any, why: str) -> None:
    raise ValueError(f"{name}={getattr(value, 'value', value)!r:.80} is not supported: {why}")


def check_arguments(args: Any) -> None:
    for name, why in REFUSED.items():
        if value := getattr(args, name, None):
            _refuse(name, value, why)
    if args.deepspeed_plugin is not None:
        _refuse("deepspeed", "a plugin from accelerate's launcher", _OURS)
    if not ELEMENT_WISE.fullmatch(getattr(args.optim, "value", args.optim)):
        _refuse(
            "optim",
            args.optim,
            "it must update each value alone, and within step(), as adamw_torch_fused does",
        )
    if args.train_sampling_strategy == "batch_rebalance":
        _refuse(
            "train_sampling_strategy",
            args.train_sampling_strategy,
            "it takes every rank for a replica",
        )
    if args.ddp_timeout != type(args).ddp_timeout:
        _refuse("ddp_timeout", args.ddp_timeout, "give dt.init the timeout=")
    if args.accelerator_config.dispatch_batches:
        _refuse("dispatch_batches", True, "each replica reads its own batches")
    if not args.accelerator_config.even_batches:
        _refuse("even_batches", False, "every replica must make the same calls")
    if args.activation_checkpointing and (args.activation_checkpointing_kwargs or {}).get(
        "selective"
    ):
        _refuse("selective", True, "load the model with recompute='regather' to recompute less")


def follow_the_model(args: Any, device: torch.device) -> None:
    """The arguments chose a device and counted the ranks when they were made, knowing nothing of the mesh."""
    if (
        device.type == "cpu" and not args.use_cpu
    ):  # Without it accelerate takes each CPU rank for a job of its own.
        args.use_cpu = True
        vars(args).pop("_setup_devices", None)
    if args.device.type != device.type or (args.device.index or 0) != (device.index or 0):
        raise ValueError(
            f"the arguments train on {args.device}, and the mesh is on {device}; see use_cpu and dt.init"
        )
    if args.world_size != (world := dist.get_world_size() if dist.is_initialized() else 1):
        raise ValueError(
            f"accelerate sees {args.world_size} of this job's {world} ranks; start it with torchrun, "
            "or call dt.init before making the arguments"
        )
    if device.type == "cuda" and world > 1:
        # accelerate's barrier takes the local rank for the card, which is wrong where ranks share one or see only their
        # own. TRL and users' scripts reach it through `PartialState()`, whose instances all share these attributes.
        args.distributed_state.wait_for_everyone = partial(dist.barrier, device_ids=[device.index])
    args._n_gpu = min(
        args.n_gpu, 1
    )  # One process would otherwise copy the model to every card that it sees.
