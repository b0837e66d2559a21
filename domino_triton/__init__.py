"""Tensor-parallel training that hides its collectives, on Triton kernels and CUDA graphs."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "Muon",
    "Overlap",
    "PipelineStage",
    "ShardedOptimizer",
    "Trainer",
    "TrainerMixin",
    "clip_grad_norm_",
    "from_config",
    "from_pretrained",
    "from_transformers",
    "full_gradients",
    "full_state_dict",
    "graphed",
    "init",
    "load_checkpoint",
    "load_full_state_dict",
    "measure_overlap",
    "nn",
    "save_checkpoint",
]

if not all((Path(__file__).parent / folder).is_dir() for folder in ("kernels", "scheduler")):
    raise ImportError(
        "domino_triton/kernels and domino_triton/scheduler must be symbolic links, "
        "and this checkout has none; clone again with `git clone -c core.symlinks=true`"
    )

if TYPE_CHECKING:
    from . import nn
    from .cluster.start import init
    from .graphs.step import graphed
    from .integrations.trainer import Trainer, TrainerMixin
    from .integrations.trl_trainers import DPOTrainer as DPOTrainer
    from .integrations.trl_trainers import GRPOTrainer as GRPOTrainer
    from .integrations.trl_trainers import KTOTrainer as KTOTrainer
    from .integrations.trl_trainers import RewardTrainer as RewardTrainer
    from .integrations.trl_trainers import RLOOTrainer as RLOOTrainer
    from .integrations.trl_trainers import SFTTrainer as SFTTrainer
    from .models.loading import from_config, from_pretrained, from_transformers
    from .planning.overlap import Overlap
    from .profiling.measure import measure_overlap
    from .sharding.full_tensors import (
        clip_grad_norm_,
        full_gradients,
        full_state_dict,
        load_full_state_dict,
    )
    from .sharding.pipeline import PipelineStage
    from .training.checkpoint import load_checkpoint, save_checkpoint
    from .training.muon import Muon
    from .training.optimizer import ShardedOptimizer
else:
    # They are not in `__all__`, since `import *` must work without TRL.
    _OF_TRL = tuple(f"{name}Trainer" for name in ("DPO", "GRPO", "KTO", "Reward", "RLOO", "SFT"))
    _HOMES = {
        "integrations.trl_trainers": _OF_TRL,
        "integrations.trainer": ("Trainer", "TrainerMixin"),
        "models.loading": ("from_config", "from_pretrained", "from_transformers"),
        "planning.overlap": ("Overlap",),
        "cluster.start": ("init",),
        "sharding.full_tensors": (
            "clip_grad_norm_",
            "full_gradients",
            "full_state_dict",
            "load_full_state_dict",
        ),
        "sharding.pipeline": ("PipelineStage",),
        "graphs.step": ("graphed",),
        "profiling.measure": ("measure_overlap",),
        "training.checkpoint": ("load_checkpoint", "save_checkpoint"),
        "training.muon": ("Muon",),
        "training.optimizer": ("ShardedOptimizer",),
    }

    def __getattr__(name: str) -> Any:
        """Imports on first use, so that the command's --help does not wait for torch."""
        if name == "nn":
            return import_module(".nn", __name__)
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
