"""The options that say how an engine runs, which stacks and models all take."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from ..planning.overlap import Overlap
from ..planning.plans import RECOMPUTE
from ..planning.sublayer import Sublayer
from .experts import Experts
from .nf4_config import Nf4Config

PRECISIONS = (None, "bf16", "fp8")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Keywords of `dt.nn.Stack`, `dt.from_pretrained`, `dt.from_config` and `dt.from_transformers`.

    overlap:   a `dt.Overlap` that pins the plan, or None to leave it to the tuner.
    recompute: "regather" or "sublayers" to save memory. None and "off" keep all activations.
    precision: "fp8" or "bf16" for the matmuls, or None to follow the parameters and autocast.
    graphs:    whether calls that recur are replayed from CUDA graphs.
    shard_weights: whether dp shards the weights too, which is ZeRO-3.
    whole_experts: whether a tp rank holds some experts whole, in place of a slice of each.
    share_prompts: whether a model computes once what several sequences of a batch begin with.
    offload:   whether saved activations wait in host memory.
    partial_sums: "fp8" sends a boundary's partial sums in fp8. None keeps the matmuls' type.
    quantization_config: a `BitsAndBytesConfig` for nf4, or its dict. It becomes an `Nf4Config`.
    """

    overlap: Overlap | None = None
    recompute: str | None = None
    precision: str | None = None
    graphs: bool = True
    shard_weights: bool = False
    whole_experts: bool = False
    share_prompts: bool = True
    offload: bool = False
    partial_sums: str | None = None
    quantization_config: Any = None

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
        if self.partial_sums not in (None, "fp8"):
            raise ValueError(f"partial_sums={self.partial_sums!r} is not 'fp8' or None")
        for name in "graphs", "shard_weights", "whole_experts", "share_prompts", "offload":
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name}={getattr(self, name)!r} is not True or False")
        if self.quantization_config is not None:
            object.__setattr__(self, "quantization_config", Nf4Config.of(self.quantization_config))
            self._check_beside_nf4()

    def _check_beside_nf4(self) -> None:
        if self.precision == "fp8":
            raise ValueError("precision='fp8' does not work on weights in nf4; drop one of them")
        if self.shard_weights:
            raise ValueError(
                "shard_weights=True does not work on weights in nf4; use a larger tp to split them"
            )
        if self.precision == "bf16" and self.quantization_config.compute_dtype == torch.float16:
            raise ValueError(
                "precision='bf16' contradicts bnb_4bit_compute_dtype=torch.float16; drop one"
            )

    def compute_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Returns the matmuls' type for parameters of that one, before autocast and `precision`."""
        config = self.quantization_config
        return (
            stored if config is None or config.compute_dtype.itemsize > 2 else config.compute_dtype
        )

    def apply_before_binding(self, sublayers: Iterable[Sublayer]) -> None:
        """Tells sublayers how to split. A stack or a decoder calls it before it binds them."""
        if not self.whole_experts:
            return
        mixtures = [each for each in sublayers if isinstance(each, Experts)]
        if not mixtures:
            raise ValueError("whole_experts=True needs a model with experts; leave it out")
        for mixture in mixtures:
            mixture.hold_whole_experts()

    @classmethod
    def split(cls, keywords: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Returns the options among `keywords`, and the other keywords."""
        rest = dict(keywords)
        own = {field.name: rest.pop(field.name) for field in fields(cls) if field.name in rest}
        return cls(**own), rest
