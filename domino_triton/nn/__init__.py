"""Layers whose collectives are hidden behind their matmuls."""

from .attention import Attention
from .custom import Custom
from .experts import Experts
from .linear import ColumnParallelLinear, RowParallelLinear
from .mlp import MLP
from .stack import Stack

__all__ = [
    "MLP",
    "Attention",
    "ColumnParallelLinear",
    "Custom",
    "Experts",
    "RowParallelLinear",
    "Stack",
]
