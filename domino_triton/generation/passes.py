"""One batch's access to an engine: its programs, and the weights as they read them."""

from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.cards import ceil_div, next_power_of_2
from ..nn.engine import Engine
from ..planning.call import Call
from ..planning.overlap import BLOCKING, MAX_SPLITS, Overlap
from ..planning.passes import Buffers
from ..planning.program import PROGRAMS_KEPT, recent
from ..planning.rows import token_bucket
from ..planning.setup import Setup
from ..sharding.record import owners_of
from ..sharding.sharded_tensor import local_of
from ..sharding.weight_ring import RingBucket
from .programs import GenerationProgram, OwnLogits

CHUNK_ROWS = 8192  # the most in a chunk of a prefill, which bounds the MLP's buffers


class Passes:
    """Gives the programs for one call of `generate`, from the engine's cache of them.

    `call` is what the engine would make of a forward pass now.
    """

    def __init__(self, engine: Engine, call: Call) -> None:
        self.engine = engine
        self.call = replace(call, recompute=None, offload=False, shard_weights=False)
        self.kernels = call.overlap.kernels if call.overlap else Overlap.kernels

    def prefill(self, rows: int) -> GenerationProgram:
        """With no collective to hide it has one lane, since a second would keep buffers alive."""
        overlaps = self.engine.ranks.tp.size > 1
        chunks = min(max(ceil_div(rows, CHUNK_ROWS), 2 if overlaps else 1), MAX_SPLITS)
        return self._program(rows, Overlap(chunks, streams=overlaps), decoding=False)

    def step_rows(self, sequences: int) -> int:
        """Returns the rows that a step takes. Only on a CPU are fewer than 16 any faster."""
        rows = token_bucket(sequences)
        if self.engine.ranks.device.type == "cpu":
            rows = min(rows, next_power_of_2(sequences))
        tp = self.engine.ranks.tp.size
        return ceil_div(rows, tp) * tp

    def step(self, sequences: int) -> GenerationProgram:
        return self._program(self.step_rows(sequences), BLOCKING, decoding=True)

    def _program(self, rows: int, overlap: Overlap, decoding: bool) -> GenerationProgram:
        engine = self.engine
        overlap = replace(overlap, kernels=self.kernels)
        call = replace(self.call, size=rows, overlap=overlap, objective=OwnLogits(decoding))

        def build() -> GenerationProgram:
            return GenerationProgram(engine.setup_for(call), engine.sublayers)

        return recent(engine.programs.for_generation, call, build, PROGRAMS_KEPT)

    def make_room(self, needed: int) -> None:
        """Frees training's graphs if the device lacks that many bytes. It is collective over tp."""
        ranks = self.engine.ranks
        if ranks.device.type != "cuda":
            return
        if needed > torch.cuda.mem_get_info(ranks.device)[0]:
            torch.cuda.empty_cache()
        if ranks.tp.any(needed > torch.cuda.mem_get_info(ranks.device)[0], ranks.device):
            self.engine.replays.release()

    def weights(self, setup: Setup) -> Buffers:
        """Returns this rank's tp shard of every parameter and buffer, by its name in a plan.

        Weights that are sharded over dp are gathered here for the whole batch. A gather in each
        step would cost more than the step, and would hold the replicas in lockstep.
        """
        read = {each: setup.stand_ins.get(each, each) for each in setup.call.parameters}
        buckets = [owner for owner in owners_of(read.values()) if isinstance(owner, RingBucket)]
        gathered: dict[Tensor, Tensor] = {}
        if buckets:
            self.make_room(sum(bucket.own.nbytes * bucket.peers.size for bucket in buckets))
        for bucket in buckets:
            gathered |= bucket.gather_copy()
        weights: Buffers = dict(setup.call.module_buffers)
        for parameter, values in read.items():
            weights[str(setup.stored(parameter))] = gathered.get(values, local_of(values))
        return weights
