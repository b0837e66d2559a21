"""NCCL's collectives between one machine's processes. Ranks that would hang get an error."""

import ctypes
import struct
from collections import defaultdict
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import partial

import torch

from tests.softcard import regions, settings, tally, wire, work
from tests.softcard.host_views import BelowTorch, view_of_bytes
from tests.softcard.library import callback, native

# In the order of NCCL's own numbers.
TYPES = [
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
    torch.float16,
    torch.float32,
]
TYPES += [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
REDUCTIONS = [torch.sum, torch.prod, torch.amax, torch.amin, torch.mean]
INTERNAL_ERROR = 3


class Communicator(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("size", c_int), ("rank", c_int))


class Call(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("communicator", POINTER(Communicator)),
        ("source", c_void_p),
        ("target", c_void_p),
        ("count", c_size_t),
        ("type", c_int),
        ("stream", c_void_p),
        ("reduction", c_int),  # or -1
        ("peer", c_int),  # or the root, or -1
    )


def _send(communicator, peer, description, data):
    wire.send((communicator.id, communicator.rank, peer), description.encode() + b"\n" + data)


def _receive(communicator, peer, description):
    message = wire.receive((communicator.id, peer, communicator.rank))
    if message is None:
        raise RuntimeError(
            f"softcard: NCCL would hang: rank {peer} of the group never joined {description}"
        )
    theirs, _, data = message.partition(b"\n")
    if theirs.decode() != description:
        raise RuntimeError(
            f"softcard: NCCL would hang or corrupt: this rank is in {description}, "
            f"and rank {peer} in {theirs.decode()}"
        )
    return data


def _describe(call):
    """Describes all that ranks must agree on.

    NCCL also wants them to launch alike: all from a graph, or all from the host.
    """
    name = call.kind.decode()
    if name in ("send", "recv"):
        name = "a send and receive"
    elif call.peer >= 0:
        name += f" with root {call.peer}"
    if call.reduction >= 0:
        name += f" by {REDUCTIONS[call.reduction].__name__}"
    origin = "a graph" if work.capturing(call.stream) else "the host"
    return f"{name} of {call.count} {TYPES[call.type]} from {origin}"


class Collective:
    """One rank's part in a collective, a send or a receive.

    `post` sends each peer its piece of the source, and `collect` makes the target of the pieces
    that they have sent. Every piece carries a description of the call, on which the ranks must
    agree.
    """

    def __init__(self, call):
        self.kind = call.kind.decode()
        self.communicator = call.communicator.contents
        self.source = call.source
        self.target = call.target
        self.dtype = TYPES[call.type]
        self.piece_bytes = call.count * self.dtype.itemsize
        self.reduction = REDUCTIONS[call.reduction] if call.reduction >= 0 else None
        self.scatters = self.kind in ("reduce_scatter", "all_to_all")
        self.piece_for_self = b""

        size = self.communicator.size
        self.source_bytes = self.piece_bytes * size if self.scatters else self.piece_bytes
        self.target_bytes = (
            self.piece_bytes * size
            if self.kind in ("all_gather", "all_to_all")
            else self.piece_bytes
        )
        self.receivers = range(size)
        self.senders = range(size)
        if self.kind == "send":
            self.receivers = [call.peer]
            self.senders = []
            self.target_bytes = 0
        elif self.kind == "recv":
            self.receivers = []
            self.senders = [call.peer]
            self.source_bytes = 0
        elif self.kind == "broadcast" and self.communicator.rank != call.peer:
            self.source_bytes = 0
        elif self.kind == "reduce" and self.communicator.rank != call.peer:
            self.target_bytes = 0
        self.moves_data = settings.computes(max(self.source_bytes, self.target_bytes))
        self.description = _describe(call)

    def regions(self):
        reads = regions.of_bytes(regions.READ, self.source, self.source_bytes)
        return reads + regions.of_bytes(regions.WRITE, self.target, self.target_bytes)

    def post(self):
        for peer in self.receivers:
            piece = b""
            if self.source_bytes and self.moves_data:
                offset = peer * self.piece_bytes if self.scatters else 0
                piece = ctypes.string_at(self.source + offset, self.piece_bytes)
            if self.keeps_piece_for(peer):
                self.piece_for_self = piece
            else:
                _send(self.communicator, peer, self.description, piece)

    def keeps_piece_for(self, peer):
        return peer == self.communicator.rank and self.kind not in ("send", "recv")

    def collect(self):
        pieces = bytearray()
        for peer in self.senders:
            if self.keeps_piece_for(peer):
                pieces += self.piece_for_self
            else:
                pieces += _receive(self.communicator, peer, self.description)
        self.piece_for_self = b""
        if not pieces or not self.target_bytes:
            return
        with BelowTorch():
            result = torch.frombuffer(pieces, dtype=self.dtype)
            if self.reduction:
                result = self.reduction(result.view(len(self.senders), -1), 0)
            view_of_bytes(self.target, self.target_bytes, self.dtype).copy_(result)


def _run_together(collectives):
    for collective in collectives:
        collective.post()
    for collective in collectives:
        collective.collect()


@callback(POINTER(Call), c_int, failure=INTERNAL_ERROR)
def _launch_group(calls, count):
    by_stream = defaultdict(list)
    for call in calls[:count]:
        by_stream[call.stream].append(Collective(call))
    work.count("captured nccl launch" if any(map(work.capturing, by_stream)) else "nccl launch")
    # Work is done as it is submitted, so streams that only send go before those that wait for a
    # peer.
    for stream in sorted(
        by_stream, key=lambda stream: any(each.senders for each in by_stream[stream])
    ):
        collectives = by_stream[stream]
        name = " + ".join(dict.fromkeys(each.kind for each in collectives))
        touched = [word for each in collectives for word in each.regions()]
        moved = sum(each.source_bytes + each.target_bytes for each in collectives)
        work.submit(
            "collective",
            name,
            stream,
            partial(_run_together, collectives),
            touched,
            len(collectives),
            partial(tally.Cost, bytes=moved),
        )


@callback(POINTER(Communicator), c_int, c_int, POINTER(c_int), failure=INTERNAL_ERROR)
def _gather_choices(parent, colour, key, choices):
    communicator = parent.contents
    for peer in range(communicator.size):
        _send(communicator, peer, "a split", struct.pack("ii", colour, key))
    for peer in range(communicator.size):
        choices[2 * peer], choices[2 * peer + 1] = struct.unpack(
            "ii", _receive(communicator, peer, "a split")
        )


@callback(failure=INTERNAL_ERROR)
def _count_communicator():
    work.count("communicator")


def install():
    native.soft_on_nccl(_launch_group, _gather_choices, _count_communicator)
