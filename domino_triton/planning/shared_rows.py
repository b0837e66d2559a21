"""A batch's rows when a prompt that several documents share has rows only once.

    batch   a b c d e        rows   a b c d e | x y | z      x and y see a b c, and z sees a b
            a b c x y
            a b z

A leader comes whole, and then the rest of each of its followers; see prompts.py. A prompt's last
row may have to predict several tokens, as c does d and x. The row itself has its leader's target.
Each other one is a fork, which the head adds to a chunk's results. For an objective that takes no
forks, a follower repeats that row instead. Where no follower has a target in its prompt, as with a
system prompt, the head needs no forks and works as in any other call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.cards import next_power_of_2
from ..kernels.heads import PromptRanges
from .batch import NO_LABEL, Batch, to_device
from .prompts import Prompt, find_prompts
from .rows import LEAST_STEP, Rows, token_bucket

# The part of a batch's tokens that sharing must save. Such a call needs programs of its own.
LEAST_SAVING = 1 / 8


class Run(NamedTuple):
    """The rows that one document has for itself, and those of its prompt, if it follows."""

    token: int  # the index of the document's first token in the flattened batch
    own: range
    prompt: range


class Forks(NamedTuple):
    """The forks in the order of their rows, and then filler. All are int64 [forks]."""

    rows: Tensor
    targets: Tensor
    tokens: Tensor  # the index in the flattened batch of the token that predicts; without filler


@dataclass(frozen=True)
class SharedRows(Rows):
    """Row i sees rows start[i]..i, and a follower's row also sees its prompt."""

    runs: Sequence[Run]
    targets: np.ndarray  # those of the flattened batch
    forking: bool  # whether the head makes room for forks

    @property
    def shared(self) -> bool:
        return True

    @property
    def fork_slots(self) -> int:
        # It selects the program, so it follows from the batch's size and not from its tokens.
        return max(next_power_of_2(len(self.runs)), LEAST_STEP) if self.forking else 0

    @cached_property
    def copies(self) -> Tensor:
        sources = self._sources
        return self._on_device(np.bincount(sources[sources >= 0], minlength=self.size)).float()

    @cached_property
    def forks(self) -> Forks:
        tokens = []
        first_tokens = {run.own.start: run.token for run in self.runs if not run.prompt}
        for run in sorted(self.runs, key=lambda run: run.prompt.stop):
            last = len(run.prompt) - 1
            if run.prompt:
                leaders = self.targets[first_tokens[run.prompt.start] + last]
                if self.targets[run.token + last] != leaders:
                    tokens.append(run.token + last)
        rows = np.full(self.fork_slots, self.size - 1)
        targets = np.full(self.fork_slots, NO_LABEL)
        rows[: len(tokens)] = self._sources[tokens]
        targets[: len(tokens)] = self.targets[tokens]
        return Forks(*map(self._on_device, (rows, targets, np.array(tokens, np.int64))))

    def put_back(self, chunks: Sequence[Tensor]) -> Tensor:
        return self._spread(chunks, self._sources_on_device)

    def put_back_predictions(self, chunks: Sequence[Tensor]) -> Tensor:
        if not self.forking:
            return self.put_back(chunks)
        slots = self.fork_slots
        size = len(chunks[0]) - slots
        sources = self._sources_on_device
        tokens = self.forks.tokens
        index = (sources + sources // size * slots).clamp_(min=-1)
        first_slot = sources[tokens] // size * (size + slots) + size
        index[tokens] = first_slot + torch.arange(len(tokens), device=index.device)
        return self._spread(chunks, index)

    def attention_ranges(
        self,
        total: int,
        window: int | None,
    ) -> tuple[Tensor, Tensor, PromptRanges]:
        """Returns the `start`, `stop` and `prompts` of attention's `Span`."""
        start = self._start(max(total, self.size), window)
        stop = np.searchsorted(start, np.arange(len(start)), side="right").astype(np.int32)
        first = start.copy()
        end = start.copy()
        for run in self.runs:
            if not run.prompt:
                continue
            # Each of the follower's rows has room in its window for one key of the prompt fewer.
            reach = len(run.prompt) + len(run.own) if window is None else window - 1
            rows = run.own[:reach]
            oldest = run.prompt.stop - reach
            first[rows.start : rows.stop] = np.arange(oldest, oldest + len(rows)).clip(
                min=run.prompt.start
            )
            end[rows.start : rows.stop] = run.prompt.stop
            stop[max(oldest, run.prompt.start) : run.prompt.stop] = rows.stop
        ranges = [
            self._on_device(each[:total]) for each in (start, stop.clip(max=total), first, end)
        ]
        return ranges[0], ranges[1], PromptRanges(ranges[2], ranges[3], window is not None)

    def _start(self, total: int, window: int | None) -> np.ndarray:
        index = np.arange(total, dtype=np.int32)
        start = index.copy()
        for run in self.runs:
            start[run.own.start : run.own.stop] = run.own.start
        return start if window is None else np.maximum(start, index - min(window - 1, total))

    @cached_property
    def _sources(self) -> np.ndarray:
        """The row of each token of the flattened batch, or -1 for padding."""
        sources = np.full(self.batch.padded_size, -1)
        for run in self.runs:
            rows = [np.arange(part.start, part.stop) for part in (run.prompt, run.own)]
            sources[run.token : run.token + len(run.prompt) + len(run.own)] = np.concatenate(rows)
        return sources

    @cached_property
    def _sources_on_device(self) -> Tensor:
        return self._on_device(self._sources)

    def _spread(self, chunks: Sequence[Tensor], index: Tensor) -> Tensor:
        """Gives each token the row with its index, and zeros for -1."""
        row_shape = chunks[0].shape[1:]
        table = torch.cat([chunks[0].new_zeros(1, *row_shape), *chunks])
        # Unlike `index_select`'s, this gradient adds a row's copies in a fixed order.
        found = F.embedding(index + 1, table.view(len(table), -1), padding_idx=0)
        return found.view(*self.batch.shape, *row_shape)

    def _on_device(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self.batch.real.device)


def share_rows(batch: Batch, ids: Tensor, targets: Tensor, forking: bool) -> SharedRows | None:
    """Lays out a batch on the host with its prompts shared, if that saves enough."""
    marks, flat_ids, positions, flat_targets = (
        each.flatten().numpy() for each in (batch.marks, ids, batch.position, targets)
    )
    # With its predecessor's target in a token's values, a prompt's last target may differ.
    values = np.stack([flat_ids, positions, np.roll(flat_targets, 1 if forking else 0)], 1)
    runs = _runs_worth_sharing(marks, values)
    if not runs:
        return None
    own_tokens = [run.token + len(run.prompt) + np.arange(len(run.own)) for run in runs]
    order = torch.from_numpy(np.concatenate(own_tokens))
    in_prompts = np.concatenate([flat_targets[run.token :][: len(run.prompt)] for run in runs])
    forking = forking and bool((in_prompts != NO_LABEL).any())
    return SharedRows(batch, token_bucket(len(order)), order, runs, flat_targets, forking)


def has_shared_prompts(ids: Tensor, mask: Tensor) -> bool:
    """Whether ids on the host have prompts that are worth sharing, whatever their labels are."""
    marks = Batch.of(ids.shape, mask, None, ids.device).marks
    return bool(_runs_worth_sharing(marks.flatten().numpy(), ids.reshape(-1, 1).numpy()))


def _runs_worth_sharing(marks: np.ndarray, values: np.ndarray) -> list[Run]:
    """Returns each document's run, or none if they would save too little.

    `marks` are those of the flattened batch, and `values` is [tokens, any].
    """
    firsts = np.flatnonzero(marks == Batch.FIRST)
    edges = np.append(np.flatnonzero(marks != Batch.LATER), len(marks))
    ends = edges[np.searchsorted(edges, firsts, side="right")]
    documents = [range(first, end) for first, end in zip(firsts, ends, strict=True)]
    prompts = find_prompts([values[each.start : each.stop] for each in documents])
    count = sum(map(len, documents))
    saved = sum(prompt.length for prompt in prompts.values())
    if saved < LEAST_SAVING * count or token_bucket(count - saved) == token_bucket(count):
        return []
    return _runs(documents, prompts)


def _runs(documents: Sequence[range], prompts: Mapping[int, Prompt]) -> list[Run]:
    """Puts each leader before its followers, and those in the order that `PromptRanges` needs."""

    def place(number: int) -> tuple[int, bool, int]:
        leader, length = prompts.get(number, (number, 0))
        return leader, number != leader, -length

    runs = []
    row = 0
    leaders_row = 0
    for number in sorted(range(len(documents)), key=place):
        document = documents[number]
        shared = prompts[number].length if number in prompts else 0
        if not shared:
            leaders_row = row
        own = range(row, row + len(document) - shared)
        runs.append(Run(document.start, own, range(leaders_row, leaders_row + shared)))
        row = own.stop
    return runs
