"""The angles of rotary embeddings."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..kernels.rotary import cos_sin
from ..planning.sublayer import check_positive

_ORIGINAL = "original_max_position_embeddings"
# Each kind's settings besides those of all: the ones that it needs, and the ones that it may have.
KINDS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), ()),
    "yarn": (
        ("factor", _ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (("factor", "short_factor", "long_factor", _ORIGINAL), ("attention_factor",)),
}
COMMON = ("rope_type", "rope_theta", "partial_rotary_factor")


@lru_cache(64)
def _scaled(settings: str, size: int, length: int | None = None) -> tuple[Tensor, float]:
    """transformers defines these kinds. `length` is that of the longest sequence."""
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(head_dim=size)
    config.rope_parameters = json.loads(settings)
    with torch.device("cpu"):
        return ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, seq_len=length)


def _check(given: Mapping[str, Any], size: int) -> int:
    """Returns how many of a head's columns turn."""
    if (kind := str(given["rope_type"])) not in KINDS:
        raise ValueError(f"rope_type={kind!r} is not supported; we have {', '.join(KINDS)}")
    needed, optional = KINDS[kind]
    if unknown := sorted(given.keys() - {*COMMON, *needed, *optional}):
        raise ValueError(f"{unknown[0]} is not a setting of rope_type={kind!r}")
    if missing := [name for name in ("rope_theta", *needed) if given.get(name) is None]:
        raise ValueError(f"rope_type={kind!r} needs {missing[0]}")
    share = given.get("partial_rotary_factor", 1.0)
    check_positive(
        partial_rotary_factor=share, **{name: given.get(name) or None for name in optional}
    )
    if not 0 < (columns := int(size * share)) <= size or columns % 2:
        raise ValueError(
            f"partial_rotary_factor={share} would turn {columns} of a head's {size} columns; they turn in pairs"
        )
    for name in "rope_theta", *needed:
        if name not in ("short_factor", "long_factor"):
            check_positive(**{name: given[name]})
        elif isinstance(given[name], list | tuple) and len(given[name]) == columns // 2:
            check_positive(
                **{f"{name}[{number}]": value for number, value in enumerate(given[name])}
            )
        else:
            raise ValueError(
                f"{name} is not a list of {columns // 2} numbers, one for each pair of columns"
            )
    return columns


class Rope:
    """From a base, or from transformers' `rope_parameters`. The frequencies must stay fp32, so are no buffer."""

    def __init__(self, settings: float | Mapping[str, Any], size: int) -> None:
        given = {
            "rope_type": "default",
            **(settings if isinstance(settings, Mapping) else {"rope_theta": settings}),
        }
        columns, self.theta, text = (
            _check(given, size),
            given["rope_theta"],
            json.dumps(given, sort_keys=True),
        )
        self.name, self.magnitude = f"{text}, size {size}", 1.0
        self.original = given[_ORIGINAL] if given["rope_type"] == "longrope" else None
        if given["rope_type"] == "default":
            self.frequencies = 1.0 / self.theta ** (
                torch.arange(0, columns, 2, device="cpu").float() / columns
            )
        else:
            self.frequencies, self.magnitude = _scaled(text, size)
        self.beyond = (
            _scaled(text, size, self.original + 1)[0] if self.original else self.frequencies
        )

    def __str__(self) -> str:
        return self.name

    def move(self, device: torch.device) -> None:
        self.frequencies, self.beyond = self.frequencies.to(device), self.beyond.to(device)

    def table(self, position: Tensor) -> Tensor:
        """As in transformers, LongRoPE takes its long factors for all of a call in which any position needs them."""
        frequencies = self.frequencies
        if self.original:
            frequencies = frequencies.where(position.max() < self.original, self.beyond)
        table = cos_sin(position, frequencies)
        return table if self.magnitude == 1 else table.mul_(self.magnitude)
