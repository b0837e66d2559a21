"""The options that say how an engine runs, which stacks and models all take."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from ..planning.overlap import Overlap
from ..planning.plans import RECOMPUTE

PRECISIONS = (None, "bf16", "fp8")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Keywords of `dt.nn.Stack`, `dt.from_pretrained`, `dt.from_config` and `dt.from_transformers`.

    overlap:   a `dt.Overlap` that pins the plan, or None to leave it to the tuner.
    recompute: "regather" or "sublayers" to save memory. None and "off" keep all activations.
    precision: "fp8" or "bf16" for the matmuls, or None to follow the parameters and autocast.
    graphs:    whether calls that recur are replayed from CUDA graphs.
    shard_weights: whether dp shards the weights too, which is ZeRO-3.
    """

    overlap: Overlap | None = None
    recompute: str | None = None
    precision: str | None = None
    graphs: bool = True
    shard_weights: bool = False

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision={self.precision!r} is not 'fp8', 'bf16' or None")
        if not (self.overlap is None or isinstance(self.overlap, Overlap)):
            raise TypeError(
                f"overlap={self.overlap!r} is not a dt.Overlap; None leaves the plan to the tuner"
            )
        if self.recompute == "off":
            object.__setattr__(self, "recompute", None)
        if self.recompute not in RECOMPUTE:
            raise ValueError(
                f"recompute={self.recompute!r} is not 'off', 'regather' or 'sublayers'"
            )
        for name in "graphs", "shard_weights":
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name}={getattr(self, name)!r} is not True or False")

    @classmethod
    def split(cls, keywords: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Returns the options among `keywords`, and the other keywords."""
        rest = dict(keywords)
        own = {field.name: rest.pop(field.name) for field in fields(cls) if field.name in rest}
        return cls(**own), rest
