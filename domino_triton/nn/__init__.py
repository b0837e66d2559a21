"""Layers whose collectives are hidden behind their matmuls."""

from .attention import Attention
from .custom import Custom
from .deltanet import DeltaNet
from .experts import Experts
from .latent_attention import LatentAttention
from .linear import ColumnParallelLinear, RowParallelLinear
from .mlp import MLP
from .stack import Stack

__all__ = [
    "MLP",
    "Attention",
    "ColumnParallelLinear",
    "Custom",
    "DeltaNet",
    "Experts",
    "LatentAttention",
    "RowParallelLinear",
    "Stack",
]
