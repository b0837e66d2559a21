"""One rank of a model on the meta device: shapes, with no memory and no process group."""

from typing import Any

import torch

from ..nn.options import EngineOptions
from ..scheduler.collectives import Collectives
from ..sharding.ranks import Ranks
from .heads import model_class
from .model import Model


def meta_model(config: Any, tp: int, rank: int = 0, **options: Any) -> Model:
    """Builds the config's model as `rank` of `tp` ranks would, and so refuses what they would.

    `options` are those of `EngineOptions`.
    """
    tp_group = Collectives(None)
    tp_group.size = tp
    tp_group.rank = rank
    ranks = Ranks(tp_group, Collectives(None), torch.device("meta"))
    return model_class(config)(config, ranks, torch.float32, EngineOptions(**options))
