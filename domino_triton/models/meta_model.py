"""A model's shapes on one rank, with no memory, no weights and no process group."""

from typing import Any

import torch

from ..scheduler.collectives import Collectives
from ..sharding.ranks import Ranks
from .causal_lm import CausalLM


def meta_model(config: Any, tp: int, rank: int = 0, precision: str | None = None) -> CausalLM:
    imagined = Collectives(None)
    imagined.size, imagined.rank = tp, rank
    return CausalLM(
        config,
        Ranks(imagined, Collectives(None), torch.device("meta")),
        torch.float32,
        None,
        None,
        precision,
    )
