"""A model of a step's time, by which layouts are ranked. It is no measurement.

A micro-batch has three parts that run side by side:

    arithmetic  The matmuls and attention, with whatever is recomputed.
    link        The collectives over tp and over dp.
    host        Saved activations, on their way out and back.

It takes as long as the longest, and `EXPOSED` of the others. Over PCIe the last two share a bus,
and count as one. An offloaded optimizer's copies come after the last micro-batch, and nothing hides
them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ..models.model import Model
from ..nn import Attention, Experts, LatentAttention
from ..scheduler.links import PRESETS, Link, find_link
from .layout import Layout
from .machine import Machine

EXPOSED = 0.15
WAITS_FOR_COPIES = 0.03  # of a pass, however little it offloads
PASS_TOKENS = 256  # Reading the weights for a pass takes as long as so many tokens' matmuls.
PRESET_SHARE = 7 / 8  # of a tensor, that a rank sends in a collective of the presets' eight ranks
FP8_SUMS = 0.52  # of the bytes of 16-bit partial sums, with their scales


class Speeds(NamedTuple):
    tflops: float  # of a card's 16-bit matmuls
    host_rate: float  # bytes a second between a card and its host, each way


SERVER = Speeds(tflops=600, host_rate=25e9)  # about an H100's
DESKTOP = Speeds(tflops=150, host_rate=12e9)  # about an RTX 4090's, on eight lanes


@dataclass(frozen=True, kw_only=True)
class Work:
    """The sizes of a whole model that its time depends on."""

    hidden: int
    sublayers: int  # without the embedding and the head
    parameters: int
    trained: int  # of those
    multiplied: float  # the weights of the layers that one token meets
    head: int  # its weights
    inner: float  # the values inside the sublayers that a token leaves for the backward pass
    attention: float  # a token's multiplications by keys and values

    @classmethod
    def of(cls, model: Model, seq: int) -> Self:
        """`model` has all of its weights on one rank."""
        body = model.decoder.sublayers[1:-1]
        head = model.decoder.head
        multiplied = 0.0
        inner = 0.0
        attention = 0.0
        for sublayer in body:
            for matrix in sublayer.matrices():
                *bank, rows, columns = matrix.shape
                used = sublayer.top_k if bank and isinstance(sublayer, Experts) else 1
                multiplied += used * rows * columns
                inner += used * (rows + columns - head.hidden)
            if isinstance(sublayer, Attention | LatentAttention):
                heads = sublayer.heads
                keys = min(getattr(sublayer, "window", None) or seq, seq / 2)
                attention += keys * heads.queries * (heads.size + heads.output_size)
        return cls(
            hidden=head.hidden,
            sublayers=len(body),
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            trained=model.num_parameters(only_trainable=True),
            multiplied=multiplied,
            head=head.weight.numel(),
            inner=inner,
            attention=attention,
        )


def _over_pcie(machine: Machine) -> bool:
    return find_link(machine.link).name.startswith("pcie")


def _speeds(machine: Machine) -> Speeds:
    usual = DESKTOP if _over_pcie(machine) else SERVER
    return usual._replace(tflops=machine.tflops or usual.tflops)


def in_words(machine: Machine) -> str:
    speeds = _speeds(machine)
    return (
        f"{speeds.tflops:g} TFLOP/s, the link {find_link(machine.link).name}, "
        f"{speeds.host_rate / 1e9:g} GB/s to the host, "
        f"and {1 - EXPOSED:.0%} hidden of what overlaps"
    )


def step_seconds(work: Work, layout: Layout, machine: Machine) -> float:
    speeds = _speeds(machine)
    within_host = find_link(machine.link)
    tp_link = within_host if layout.tp <= machine.cards_a_host else PRESETS["infiniband"]
    dp_link = within_host if layout.ranks <= machine.cards_a_host else PRESETS["infiniband"]

    arithmetic = _flops(work, layout) / (1e12 * speeds.tflops)
    link = _tp_seconds(work, layout, tp_link) + _dp_seconds(work, layout, dp_link)
    host = 2 * saved_bytes(work, layout) / speeds.host_rate if layout.offloads_activations else 0
    parts = [arithmetic, link + host] if _over_pcie(machine) else [arithmetic, link, host]
    seconds = layout.micro_batches * (max(parts) + EXPOSED * (sum(parts) - max(parts)))
    if layout.offloads_activations:
        seconds *= 1 + WAITS_FOR_COPIES
    if layout.offloads_optimizer:  # A master and two moments, whose two ways overlap.
        seconds += 12 * work.trained / layout.ranks / speeds.host_rate
    return seconds


def _flops(work: Work, layout: Layout) -> float:
    """Those of a rank in one micro-batch."""
    forwards = 2 if layout.recompute == "sublayers" else 1
    if layout.objective == "dpo":  # The reference's, which without an adapter comes beforehand.
        forwards += 1
    products = forwards + 1 + work.trained / work.parameters  # The last is the weights' gradient.
    layers = work.multiplied / 2 if layout.precision == "fp8" else work.multiplied
    a_token = products * (layers + work.head) + (forwards + 2.5) * work.attention
    return 2 * (layout.tokens * a_token + products * PASS_TOKENS * work.parameters) / layout.tp


def _tp_seconds(work: Work, layout: Layout, link: Link) -> float:
    """Each boundary reduces and gathers in both passes, and to recompute it gathers once more."""
    full = layout.tokens * work.hidden * layout.itemsize
    sent = full * FP8_SUMS if layout.partial_sums else full
    gathers = 2 if layout.recompute == "off" else 3
    boundary = 2 * _collective(link, "reduce_scatter", sent, layout.tp)
    boundary += gathers * _collective(link, "all_gather", full, layout.tp)
    return (work.sublayers + 1) * boundary


def _dp_seconds(work: Work, layout: Layout, link: Link) -> float:
    """Every micro-batch reduces fp32 gradients. Sharded weights are gathered in both its passes."""
    gathered = layout.itemsize * work.trained / layout.micro_batches
    if layout.shard_weights:
        gathered = 2 * layout.itemsize * work.parameters
    seconds = _collective(link, "reduce_scatter", 4 * work.trained / layout.tp, layout.dp)
    return seconds + _collective(link, "all_gather", gathered / layout.tp, layout.dp)


def _collective(link: Link, kind: str, full_bytes: float, ranks: int) -> float:
    return link.seconds(kind, int(full_bytes)) * (1 - 1 / ranks) / PRESET_SHARE


def saved_bytes(work: Work, layout: Layout) -> float:
    """Those that a rank keeps from a micro-batch's forward pass for its backward pass."""
    inputs = work.sublayers * work.hidden
    a_token = inputs / layout.tp
    if layout.recompute != "sublayers":
        a_token += work.inner / layout.tp
    if layout.recompute == "off":
        a_token += inputs
    return layout.tokens * a_token * layout.itemsize
