"""TRL's trainers with the mixin, under TRL's names, so that a script only changes its import."""

try:
    import trl
except ModuleNotFoundError as error:
    raise ImportError(
        "this trainer needs TRL: pip install 'domino-triton[post-training]'"
    ) from error

from .trainer import TrainerMixin


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    """`trl.SFTTrainer` for a model of ours, or for a model's name."""


class DPOTrainer(TrainerMixin, trl.DPOTrainer):
    """`trl.DPOTrainer` for a model of ours, or for a model's name."""


class KTOTrainer(TrainerMixin, trl.KTOTrainer):
    """`trl.KTOTrainer` for a model of ours, or for a model's name."""


class RewardTrainer(TrainerMixin, trl.RewardTrainer):
    """`trl.RewardTrainer` for a model of ours, or for a model's name."""


class GRPOTrainer(TrainerMixin, trl.GRPOTrainer):
    """`trl.GRPOTrainer` for a model of ours, or for a model's name."""


class RLOOTrainer(TrainerMixin, trl.RLOOTrainer):
    """`trl.RLOOTrainer` for a model of ours, or for a model's name."""
