"""The model and the made-up batch that `overlap` and `verify` try."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..models.configs import load_config
from ..models.meta_model import meta_model
from ..planning.overlap import Overlap
from ..run.job import split_ranks
from ..scheduler.collectives import emulating
from ..sharding.placement import split_evenly


def made_up_tokens(vocabulary: int, shape: tuple[int, int], tp: int) -> Tensor:
    """An emulated rank gets only its own: the others would be rows of zeros, whose gradient overflows in the norms."""
    own = len(split_evenly(vocabulary, tp, "vocabulary entries")[0]) if emulating() else vocabulary
    return torch.randint(own, shape, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Trial:
    model: str
    overrides: dict[str, int]
    config: Any
    tp: int
    overlap: Overlap | None
    shape: tuple[int, int]
    precision: str | None = None

    @classmethod
    def of(
        cls,
        model: str,
        tp: int | None,
        chunks: int | None,
        layers: int | None,
        batch: int,
        seq: int,
        precision: str = "auto",
    ) -> "Trial":
        tp = split_ranks(tp if "RANK" in os.environ else tp or 2, None)[0]
        if layers and layers > (depth := load_config(model).num_hidden_layers):
            raise ValueError(f"--layers {layers} is more than this model's {depth} layers")
        config = load_config(
            model, **(overrides := {"num_hidden_layers": layers} if layers else {})
        )
        meta_model(config, tp, precision=(chosen := None if precision == "auto" else precision))
        shape = batch, min(seq, config.max_position_embeddings)
        return cls(model, overrides, config, tp, Overlap(chunks) if chunks else None, shape, chosen)

    def tokens(self, device: torch.device) -> Tensor:
        return made_up_tokens(self.config.vocab_size, self.shape, self.tp).to(device)
