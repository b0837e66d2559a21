"""Refuses a release of transformers, TRL or accelerate that bypasses the methods we override."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import version
from types import CodeType
from typing import Any, NoReturn

TESTED = {"transformers": "5.27", "trl": "1.21", "accelerate": "1.16"}

_WITH_REFERENCE = ("_precompute_ref_logps", "compute_ref_log_probs")
_ONLINE = (
    "_calculate_rewards",
    "_generate_single_turn",
    "_get_per_token_logps_and_entropies",
    "_prepare_inputs",
    "_tokenize_prompts",
)
_ONLINE_ATTRIBUTES = (
    "_pending_extra_logs",
    "_pending_metrics",
    "_step",
    "reward_func_names",
    "reward_funcs",
    "reward_processing_classes",
    "vllm_generation",
    # These are of the trainer's module; see `replaced_in_trl`.
    "VLLMGeneration",
    "create_model_from_path",
    "gather",
    "gather_object",
    "permute_sequence_dict",
)
# By the package and the name of the class that has them.
OVERRIDDEN = {
    ("transformers", "Trainer"): (
        "_build_accelerator_args",
        "_finalize_training",
        "_get_collator_with_removed_columns",
        "_get_num_items_in_batch",
        "_init_training_state",
        "_load_best_model",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_rng_state",
        "_load_scaler",
        "_save",
        "_save_checkpoint",
        "_save_optimizer_and_scheduler",
        "_save_rng_state",
        "_set_signature_columns_if_needed",
        "_track_num_input_tokens",
        "_wrap_model",
        "compute_loss",
        "create_accelerator_and_postprocess",
        "create_optimizer",
        "evaluate",
        "evaluation_loop",
        "floating_point_ops",
        "get_batch_samples",
        "get_decay_parameter_names",
        "get_resumed_dataloader",
        "get_total_train_batch_size",
        "predict",
        "prediction_step",
        "set_initial_training_values",
        "train",
        "training_step",
    ),
    ("trl", "SFTTrainer"): ("log",),
    ("trl", "DPOTrainer"): _WITH_REFERENCE,
    ("trl", "KTOTrainer"): (*_WITH_REFERENCE, "_prepare_dataset"),
    ("trl", "GRPOTrainer"): (*_ONLINE, "_tool_call_loop"),
    ("trl", "RLOOTrainer"): _ONLINE,
    ("trl", "VLLMGeneration"): ("_init_vllm", "_iter_named_params", "generate", "sync_weights"),
}
OF_ACCELERATOR = (
    "backward",
    "clip_grad_norm_",
    "dispatch_batches",
    "gather",
    "gather_for_metrics",
    "is_main_process",
    "no_sync",
    "num_processes",
    "optimizer_step_was_skipped",
    "prepare_data_loader",
    "prepare_model",
    "prepare_optimizer",
    "process_index",
    "reduce",
    "unwrap_model",
    "wait_for_everyone",
)
CALLED_BY_USERS = ("train", "predict")
# Private names that we read, set or replace.
ATTRIBUTES = {
    ("transformers", "Trainer"): (
        "_get_output_dir",
        "_globalstep_last_logged",
        "_signature_columns",
        "_tr_loss",
    ),
    ("trl", "SFTTrainer"): (),  # sft_loss.py reads its attributes only in the tested release.
    ("trl", "DPOTrainer"): ("_precompute_model_hash",),
    ("trl", "KTOTrainer"): ("_precompute_model_hash",),
    ("trl", "GRPOTrainer"): (*_ONLINE_ATTRIBUTES, "_last_world_entropy", "rollout_func"),
    ("trl", "RLOOTrainer"): _ONLINE_ATTRIBUTES,
    ("trl", "VLLMGeneration"): ("broadcast_object_list", "gather_object", "return_sampling_mask"),
}


def _names_in(code: CodeType) -> Iterator[str]:
    """Yields the names that the functions in `code` look up or set.

    A class's body names each of its methods, so that does not count.
    """
    if code.co_flags & inspect.CO_OPTIMIZED:
        yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@cache
def _names_used_by(module: Any) -> frozenset[str]:
    return frozenset(_names_in(module.__loader__.get_code(module.__name__)))


def _takes_the_same_arguments(ours: Any, theirs: Any) -> bool:
    """Whether `ours` accepts each argument of `theirs`, by position and by name."""
    parameters = inspect.signature(theirs).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [each.name for each in parameters if each.kind not in variadic]
    try:
        inspect.signature(ours).bind(*names)
        inspect.signature(ours).bind(**dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _changes(
    mixin: type,
    base: type,
    methods: Sequence[str],
    attributes: Sequence[str],
) -> Iterator[str]:
    """Yields the words for each way in which `base` is not as the mixin expects."""
    used = _names_used_by(sys.modules[base.__module__])
    for name in methods:
        if name not in vars(base):
            yield f"has no {name}"
        elif name not in used and name not in CALLED_BY_USERS:
            yield f"no longer calls {name}"
        elif not _takes_the_same_arguments(getattr(mixin, name), getattr(base, name)):
            yield f"gives {name} other arguments"
    yield from (f"has no {name}" for name in attributes if name not in used)


def _refuse(package: str, base: type, change: str) -> NoReturn:
    raise ImportError(
        f"{base.__name__} of {package} {version(package)} {change}, "
        "which dt.TrainerMixin relies on; "
        f"upgrade domino-triton, or pip install '{package}=={TESTED[package]}.*'",
    )


def check_trainer(kind: type, mixin: type) -> None:
    """Checks the libraries' classes among the bases of `kind`, against our `mixin`."""
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        key = package, base.__name__
        if key in OVERRIDDEN:
            for change in _changes(mixin, base, OVERRIDDEN[key], ATTRIBUTES[key]):
                _refuse(package, base, change)


def check_accelerator(ours: type) -> None:
    (base,) = ours.__bases__
    for name in OF_ACCELERATOR:
        if not hasattr(base, name):
            _refuse("accelerate", base, f"has no {name}")
