"""The decoding loop: every sequence gains a token in each step, until it stops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.sampling import Noise
from ..planning.batch import Batch
from ..planning.passes import Buffers
from ..planning.rows import Rows, pad_rows
from .caches import Cache, cache_buffer
from .inputs import CachedInputs
from .passes import Passes
from .prefill import prefill
from .programs import GenerationProgram, cache_types
from .sampler import Sampler
from .step_graph import StepGraph

NO_TOKEN = -100
FIRST_CAPACITY = 256  # new tokens that the caches have room for. It doubles when they are full.
STEPS_BETWEEN_WAITS = 8  # on a GPU, where counting the live rows makes the host wait


class Sequences(NamedTuple):
    """What is to be continued."""

    prompts: Sequence[Tensor]  # the distinct ones, as ids on the host
    prompt: Sequence[int]  # each sequence's
    numbers: Sequence[int]  # each sequence's place in the whole batch, which its noise follows
    last_position: int  # of the whole batch, so that LongRoPE's factors suit all that is cached
    first_step: int  # how many tokens of a prompt have been generated already


class NewTokens(NamedTuple):
    """Each is [sequences, steps]. After a sequence's end they have `NO_TOKEN` and 0."""

    ids: Tensor
    logprobs: Tensor


@dataclass(frozen=True, kw_only=True)
class _RowState:
    """What each row of a step stands for. A step changes the last four in place."""

    sequence: Tensor  # its place among the `Sequences`
    number: Tensor
    prompt: Tensor
    live: Tensor  # False for filler, and once the row has stopped
    token: Tensor  # the latest
    logprob: Tensor
    seen: Tensor  # see `Sampler.tokens_seen`

    def selected(self, rows: Tensor, size: int) -> Self:
        """Returns those rows, filled up to `size` with ones that are not live."""
        return type(self)(**{name: pad_rows(each[rows], size) for name, each in vars(self).items()})


class Decoding:
    """Continues some prompts.

    The loop goes in stages, each with a fixed number of rows, fixed caches and so one graph. A
    stage ends when the caches are full, or when half of its rows would do.

    State:
        buffers   The prepared weights, and the caches.
        program   The stage's.
        rows      The stage's `_RowState`.
        capacity  The new tokens that the stage's caches have room for.
        chosen    On the device, how many tokens each sequence has gained.
        history   For each step, its rows' `sequence`, `token` and `logprob`.
    """

    program: GenerationProgram

    def __init__(
        self,
        passes: Passes,
        weights: Buffers,
        sampler: Sampler,
        sequences: Sequences,
        seed: Tensor,
    ) -> None:
        self.passes = passes
        self.sampler = sampler
        self.sequences = sequences
        self.seed = seed
        self.capacity = 0
        self.history: list[tuple[Tensor, Tensor, Tensor]] = []
        self.graph = StepGraph(passes.engine)

        lengths = [len(ids) for ids in sequences.prompts]
        planned = _new_caches(passes, lengths, torch.device("meta"))
        passes.make_room(sum(cache.nbytes for cache in planned.values()))
        self.caches = _new_caches(passes, lengths, seed.device)
        self.buffers = weights | self.caches
        self.prompt_lengths = seed.new_tensor(lengths)
        self.last_position = seed.new_tensor(sequences.last_position)
        self.chosen = seed.new_zeros(())
        prompt = seed.new_tensor(sequences.prompt)
        self.rows = _RowState(
            sequence=torch.arange(len(prompt), device=seed.device),
            number=seed.new_tensor(sequences.numbers),
            prompt=prompt,
            live=torch.ones_like(prompt, dtype=torch.bool),
            token=torch.zeros_like(prompt),
            logprob=torch.zeros_like(prompt, dtype=torch.float32),
            seen=sampler.tokens_seen(list(sequences.prompts))[prompt],
        )

    def run(self, steps: int) -> NewTokens:
        """Generates up to that many tokens a sequence. It is collective over tp."""
        try:
            self._choose_first(steps)
            self._loop(steps)
        finally:
            self.graph.release()
            self.caches.clear()
            self.buffers.clear()
        return self._new_tokens()

    def _choose_first(self, steps: int) -> None:
        hidden = prefill(
            self.passes,
            self.buffers,
            self.sequences.prompts,
            self.prompt_lengths,
            self.last_position,
        )
        self._begin_stage(self.rows.sequence, self.rows.prompt, min(FIRST_CAPACITY, steps - 1))
        with self.program.setup.watch_launch(("first", self.sampler.sampling.do_sample), True):
            self._choose(hidden[self.rows.prompt])
        self._note()

    def _loop(self, steps: int) -> None:
        captures = self.passes.engine.captures(self.passes.call)
        between_waits = STEPS_BETWEEN_WAITS if self.seed.is_cuda else 1
        for cached in range(steps - 1):
            full = cached == self.capacity
            if full or (cached % between_waits == 0 and len(self.sampler.stop_tokens)):
                live = self.rows.live.nonzero()[:, 0]
                if not len(live):
                    return
                if full or 2 * self.passes.step_rows(len(live)) <= len(self.rows.live):
                    capacity = min(2 * self.capacity, steps - 1) if full else self.capacity
                    self._begin_stage(live, live, capacity)
            if captures:
                self.graph.run(self._step)
            else:
                self._step()
            self._note()

    def _begin_stage(self, kept: Tensor, cache_rows: Tensor, capacity: int) -> None:
        """Keeps those rows, whose earlier tokens are in the caches' `cache_rows`."""
        self.graph.reset()
        self.program = self.passes.step(len(kept))
        size = self.program.setup.rows
        self.passes.make_room(sum(each.growth(size, capacity) for each in self.caches.values()))
        cache_rows = pad_rows(cache_rows, size)
        for cache in self.caches.values():
            cache.select(cache_rows, capacity)
        self.rows = self.rows.selected(kept, size)
        self.capacity = capacity

    def _step(self) -> None:
        """Reads each row's latest token, and chooses its next."""
        rows = self.rows
        cached = self.chosen - 1
        live = rows.live[:, None]
        batch = Batch(
            shape=live.shape,
            real=live,
            position=(self.prompt_lengths[rows.prompt] + cached)[:, None],
            begins=live,
            masked=False,
            packed=False,
        )
        inputs = CachedInputs(
            rows=Rows(batch, len(live), None),
            ids=rows.token,
            prompt_lengths=self.prompt_lengths,
            prompt=rows.prompt,
            last_position=self.last_position,
            cached=cached,
        )
        with self.program.setup.watch_launch(("step", self.sampler.sampling.do_sample), True):
            self._choose(self.program.hidden_states(self.buffers, inputs))

    def _choose(self, hidden: Tensor) -> None:
        rows = self.rows
        logits = self.program.logits(self.buffers, hidden)
        noise = Noise(self.seed, self.chosen + self.sequences.first_step, rows.number)
        tokens, logprobs = self.sampler.choose(logits, rows.seen, noise, self.program.setup.kernels)
        rows.token.copy_(tokens.where(rows.live, NO_TOKEN))
        rows.logprob.copy_(logprobs.where(rows.live, 0))
        rows.live.logical_and_((tokens[:, None] != self.sampler.stop_tokens).all(1))
        self.chosen += 1

    def _note(self) -> None:
        self.history.append(
            (self.rows.sequence, self.rows.token.clone(), self.rows.logprob.clone())
        )

    def _new_tokens(self) -> NewTokens:
        sequence, token, logprob = map(torch.cat, zip(*self.history, strict=True))
        sizes = self.seed.new_tensor([len(rows) for rows, _, _ in self.history])
        real = token != NO_TOKEN
        places = sequence[real], torch.repeat_interleave(sizes)[real]
        shape = len(self.sequences.prompt), int(places[1].max()) + 1
        return NewTokens(
            ids=token.new_full(shape, NO_TOKEN).index_put_(places, token[real]),
            logprobs=logprob.new_zeros(shape).index_put_(places, logprob[real]),
        )


def _new_caches(passes: Passes, lengths: Sequence[int], device: torch.device) -> dict[str, Cache]:
    sublayers = passes.engine.sublayers
    return {
        cache_buffer(name): kind(sublayers[name], lengths, passes.call.dtype, device)
        for name, kind in cache_types(sublayers).items()
    }
