"""Which kernels a plan runs on."""

from dataclasses import replace
from types import MappingProxyType

from triton import knobs

from ..kernels import cards
from ..kernels.suite import (
    REFERENCE_KERNELS,
    KernelSuite,
    triton_suite,
    vendor_suite,
    with_attention,
    with_experts,
)
from ..planning.overlap import Overlap
from ..sharding.ranks import Ranks
from .cache import tuning_is_on
from .tiles import TileTuner

# The SMs that a collective holds, the most first. docs/clusters.md says where each figure comes from.
COLLECTIVE_SMS = MappingProxyType(
    {"A100": (24, 16), "L40S": (4, 2), "H100": (24, 16), "B200": (32, 24, 16), "MI300X": (112, 64)}
)


def tunes(ranks: Ranks) -> bool:
    """Ranks that share a card take turns on it, so their times mean nothing."""
    return ranks.device.type == "cuda" and tuning_is_on() and not ranks.shared_gpu


def choose_suites(
    overlap: Overlap, ranks: Ranks, borrows: bool = False
) -> tuple[KernelSuite, KernelSuite]:
    """The plan's kernels, and the same with no SM budget. See `TileTuner` for `borrows`."""
    if ranks.device.type != "cuda":
        if overlap.kernels != "tuned" or overlap.sms:
            raise ValueError(f"kernels={overlap.kernels!r} with sms={overlap.sms} needs a GPU")
        return REFERENCE_KERNELS, REFERENCE_KERNELS
    if knobs.runtime.interpret:
        raise ValueError(
            "TRITON_INTERPRET is set, and Triton's interpreter computes bf16 and fp8 wrongly; unset it"
        )
    if overlap.kernels == "vendor":
        return vendor_suite(), vendor_suite()
    if not tunes(ranks):
        return triton_suite(overlap.sms), triton_suite()

    def tuned(sms: int | None, held: int) -> KernelSuite:
        tuner = TileTuner(
            ranks.device, sms, held, vendor=overlap.kernels == "tuned", borrows=borrows
        )
        suite = replace(triton_suite(), matmul=tuner.multiply, fp8_matmul=tuner.multiply_fp8)
        return with_attention(with_experts(suite, tuner.grouped), tuner.attention_tiles)

    card, beside = (
        cards.of(ranks.device),
        ranks.tp.size > 1 and overlap.chunks * overlap.columns > 1,
    )
    held = (
        max(card.sms - overlap.sms, 0)
        if overlap.sms
        else overlap.ctas or COLLECTIVE_SMS[card.like][0]
    )
    return tuned(overlap.sms, held if beside else 0), tuned(None, 0)


def describe_kernels(overlap: Overlap, ranks: Ranks) -> str:
    if ranks.device.type != "cuda":
        return "torch twins"
    if overlap.kernels == "vendor":
        return "cuBLAS and cuDNN"
    if not tunes(ranks):
        return "Triton, default tiles"
    return "Triton, tuned" + (
        ", with cuBLAS and cuDNN where they win" if overlap.kernels == "tuned" else ""
    )
