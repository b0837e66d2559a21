"""Limits on a config's sizes and counts, so that an absurd one is refused before anything is built from it."""

from collections.abc import Mapping
from typing import Any

import psutil
from torch import nn

# Each is several times that of the largest published model.
_LIMITS = {
    1024: ("num_hidden_layers", "n_layer", "num_attention_heads", "n_head", "num_key_value_heads"),
    2**16: ("head_dim", "num_experts", "num_local_experts", "num_experts_per_tok", "num_labels"),
    2**17: ("hidden_size", "n_embd"),
    2**20: (
        "intermediate_size",
        "n_inner",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
    ),
    2**24: ("vocab_size",),
    2**31 - 1: ("max_position_embeddings", "n_positions", "sliding_window"),
}
LIMITS = {name: limit for limit, names in _LIMITS.items() for name in names}


def check_limits(settings: Mapping[str, Any]) -> None:
    """Takes the settings before transformers does, which makes lists as long as some of them."""
    for name, limit in LIMITS.items():
        value = settings.get(name)
        if isinstance(value, str) and value.strip().isdecimal():
            value = float(value)
        if isinstance(value, int | float) and value > limit:
            raise ValueError(
                f"{name}={settings[name]!r:.40} is more than the limit of {limit:,}; check the config"
            )


def check_memory(model: nn.Module) -> None:
    """Refuses weights that the host cannot hold. It lends the addresses for them, and kills whoever fills them."""
    needed = sum(parameter.nbytes for parameter in model.parameters() if parameter.is_cpu)
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > memory:
        raise MemoryError(
            f"this rank's weights need {needed / 2**30:,.0f} GiB, and the machine has {memory / 2**30:,.0f}; "
            "check the config's sizes, or use a larger tp on more machines"
        )
