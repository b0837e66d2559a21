"""The options of a plan."""

from dataclasses import dataclass

KERNELS = ("tuned", "triton", "vendor")
MOST_PIECES = 256  # A plan lists ops for each chunk and column piece of each sublayer.


@dataclass(frozen=True)
class Overlap:
    """Pins a plan in place of the tuner's choice. No option changes a result beyond rounding.

    chunks:  row ranges that take turns to compute and to communicate; 1 blocks.
    columns: pieces in which a sublayer's last matmul is computed and reduced.
    sharded: reduce-scatter, normalise 1/tp of the rows, all-gather; otherwise all-reduce and normalise all.
    streams: alternate chunks between two compute streams.
    sms:     how many SMs a Triton matmul may take; None is all.
    ctas:    NCCL's max_ctas, 8 or 16, on a mesh from `dt.init`; None leaves it to NCCL.
    kernels: "tuned" takes the fastest for each shape (on a CPU, the torch twins), "triton" always ours,
             "vendor" cuBLAS and cuDNN wherever they apply.
    staggered: on two streams, a chunk waits until the other has reached the last op of its turn.
    """

    chunks: int = 2
    columns: int = 1
    sharded: bool = True
    streams: bool = True
    sms: int | None = None
    ctas: int | None = None
    kernels: str = "tuned"
    staggered: bool = False

    def __post_init__(self) -> None:
        for name in "chunks", "columns", "sms", "ctas":
            value = getattr(self, name)
            if not (type(value) is int and value >= 1) and not (
                value is None and name in ("sms", "ctas")
            ):
                raise ValueError(f"{name}={value!r} is not a whole number of at least 1")
        for name in "chunks", "columns":
            if getattr(self, name) > MOST_PIECES:
                raise ValueError(
                    f"{name}={getattr(self, name)} is over the limit of {MOST_PIECES}; 2 to 4 hide most"
                )
        if self.kernels not in KERNELS:
            raise ValueError(f"kernels={self.kernels!r} is not one of {', '.join(KERNELS)}")
        if self.kernels == "vendor" and self.sms:
            raise ValueError(
                f"sms={self.sms} needs our matmul, since cuBLAS takes no budget; drop kernels='vendor'"
            )
        if self.staggered and not (self.streams and self.chunks > 1):
            raise ValueError(
                "staggered orders the chunks of two streams, so it needs streams and chunks > 1"
            )

    def __str__(self) -> str:
        words = [
            f"{self.chunks} chunk{'s' * (self.chunks > 1)}",
            self.columns > 1 and f"{self.columns} column pieces",
            f"{'sharded' if self.sharded else 'all-reduce'} boundary",
            self.streams and self.chunks > 1 and f"2{' staggered' * self.staggered} streams",
            self.sms and f"matmuls on {self.sms} SMs",
            self.ctas and f"NCCL on {self.ctas} CTAs",
        ]
        return ", ".join(word for word in words if isinstance(word, str))


BLOCKING = Overlap(chunks=1, sharded=False, streams=False)  # Megatron's plan
DOMINO = Overlap(chunks=2, sharded=False, streams=False)  # the plan that DeepSpeed released
