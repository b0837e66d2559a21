"""The settings that size a rank's work, once their defaults are filled in."""

from dataclasses import dataclass, field
from typing import Any

from ..nn.nf4_config import Nf4Config
from ..planning.overlap import Overlap

QLORA = Nf4Config(double=True)  # what `--quantize nf4` asks for


@dataclass(frozen=True)
class Layout:
    """How a run is split, and how it saves memory. Each field is the flag of its name."""

    tp: int
    dp: int
    device: str
    dtype: str
    seq: int
    micro_batch: int  # sequences, or pairs, in one forward pass of a replica
    micro_batches: int  # forward passes in a step
    precision: str | None = None
    optimizer: str = "adamw"
    shard_weights: bool = False
    whole_experts: bool = False
    recompute: str = "off"
    offload: str = "off"
    quantize: Nf4Config | None = field(default=None, hash=False)  # or by the model's files
    partial_sums: str | None = None
    chunks: int | None = None
    graph: bool = True
    objective: str = "sft"

    @property
    def ranks(self) -> int:
        return self.tp * self.dp

    @property
    def has_pairs(self) -> bool:
        return self.objective != "sft"

    @property
    def sequences(self) -> int:
        """Those of one forward pass. A pair is two."""
        return 2 * self.micro_batch if self.has_pairs else self.micro_batch

    @property
    def tokens(self) -> int:
        """The most that one forward pass can have."""
        return self.sequences * self.seq

    @property
    def captures_steps(self) -> bool:
        """Whether a step is one graph.

        Pairs would then keep their padding, and compute each prompt twice. So there the model
        replays its own passes, from a graph for each token bucket.
        """
        return self.graph and not self.has_pairs

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def offloads_activations(self) -> bool:
        return self.offload in ("activations", "both")

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "both")

    def engine_options(self) -> dict[str, Any]:
        """Returns the fields of `EngineOptions` for a model that runs in this layout."""
        return {
            "overlap": Overlap(self.chunks, sharded=self.tp > 1) if self.chunks else None,
            "recompute": self.recompute,
            "precision": self.precision,
            "graphs": self.graph and not self.captures_steps,
            "shard_weights": self.shard_weights,
            "whole_experts": self.whole_experts,
            "offload": self.offloads_activations,
            "partial_sums": self.partial_sums,
            "quantization_config": self.quantize,
        }

    def batch_in_words(self, size: int) -> str:
        if self.has_pairs:
            return f"{size} pair(s) of up to {self.seq} tokens a side"
        return f"{size} x {self.seq} tokens"

    def as_flags(self) -> str:
        """Spells the split, the micro-batch, and whatever trades time for memory."""
        flags = [f"--tp {self.tp}", f"--dp {self.dp}", f"--micro-batch {self.micro_batch}"]
        if self.recompute != "off":
            flags.append(f"--recompute {self.recompute}")
        if self.offload != "off":
            flags.append(f"--offload {self.offload}")
        if self.shard_weights:
            flags.append("--shard-weights")
        return " ".join(flags)


def types_in_words(dtype: str, precision: str | None, quantize: Nf4Config | None = None) -> str:
    words = dtype
    if precision is not None and (dtype, precision) != ("bfloat16", "bf16"):
        words += f" with {precision} matmuls"
    return f"{words} over nf4 weights" if quantize else words
