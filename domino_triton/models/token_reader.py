"""From the tensors that a model is given to checked rows on the device, in a few launches.

Checking a batch and dropping its padding are some fifty small operations. Where they run depends
on where the batch is:

    all on the host          On the host. One copy takes the results to the device.
    the mask on the device   The same, after one wait for the batch. The count of its real tokens
                             selects the program, so the host must have that.
    any other                On the device, as one small graph if the shape stays the same.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graphs.small import SmallGraph
from ..planning.batch import NO_LABEL, Batch, to_device
from ..planning.packed import Packed
from ..planning.rows import Rows
from ..planning.shared_rows import has_shared_prompts, share_rows
from ..scheduler.capturing import bound_for_a_graph
from ..sharding.consistency import compare_votes, digest, judge_votes, votes_for
from ..sharding.ranks import Ranks
from ..sharding.store_vote import StoreVote
from .token_checks import TokenChecks, document_starts


class BatchTensors(NamedTuple):
    """A call's tensors, on the host or the device. All but the bounds are [batch, sequence]."""

    input_ids: Tensor
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    labels: Tensor | None = None
    cu_seq_lens_q: Tensor | None = None
    cu_seq_lens_k: Tensor | None = None
    seq_idx: Tensor | None = None
    token_type_ids: Tensor | None = None
    mm_token_type_ids: Tensor | None = None

    @property
    def token_types(self) -> tuple[Tensor | None, Tensor | None]:
        return self.token_type_ids, self.mm_token_type_ids

    @property
    def on_host(self) -> bool:
        return all(each is None or each.is_cpu for each in self)

    def to(self, device: torch.device) -> "BatchTensors":
        return BatchTensors._make(
            None if each is None else to_device(each, device) for each in self
        )

    def fetched(self) -> "BatchTensors":
        """Returns them on the host, after one copy and one wait."""
        mask = self.attention_mask
        given = self
        if mask is not None and mask.is_floating_point():
            given = self._replace(attention_mask=mask != 0)
        away = {name: each for name, each in given._asdict().items() if _is_on_gpu(each)}
        joined = torch.cat([each.flatten().long() for each in away.values()]).cpu()
        parts = joined.split([each.numel() for each in away.values()])
        pairs = zip(away.items(), parts, strict=True)
        fetched = {name: part.view(like.shape).to(like.dtype) for (name, like), part in pairs}
        return given._replace(**fetched)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A batch that has been checked. Its tensors are copies, so the caller may reuse its own."""

    rows: Rows
    ids: Tensor  # [rows]
    targets: Tensor  # [rows]
    padded_ids: Tensor  # [batch, sequence]
    labelled: Tensor  # [batch, sequence]: whether the token has a target
    label_count: Tensor
    error: Tensor  # the tp group's worst error code
    votes: Tensor  # for the tp ranks to compare


class ReadOptions(NamedTuple):
    """What a reading depends on beside the tensors. The ranks of a tp group must agree on it."""

    digest: int  # of anything else that they must agree on
    shares: bool  # Prompts may be shared.
    forking: bool  # The head takes forks; see planning/shared_rows.py.


class TokenReader:
    """Reads one model's batches. `graphs_allowed` says whether it may use small graphs."""

    def __init__(self, config: Any, ranks: Ranks, graphs_allowed: Callable[[], bool]) -> None:
        self.ranks = ranks
        self.checks = TokenChecks(config, ranks.device)
        self._reading: SmallGraph[Packed[Reading]] = SmallGraph(ranks, graphs_allowed)
        self._judging: SmallGraph[None] = SmallGraph(ranks, graphs_allowed)

    def read(
        self, given: BatchTensors, options: ReadOptions, more: Tensor | None = None
    ) -> Reading:
        """`more` is a number on the device that the tp ranks must agree on too."""
        self.checks.check_token_types(given.input_ids.shape, given.token_types)
        device = self.ranks.device
        mask = given.attention_mask
        if bound_for_a_graph():
            return self._judged(self._examine(given.to(device), options, None), more)
        if mask is not None and (not mask.is_cpu or self._is_worth_a_wait(given, options)):
            given = given.fetched()
            mask = given.attention_mask

        if mask is None and given.on_host:
            return self._judged(self._sent(self._examine(given, options, None)), more)
        if mask is None:
            return self._on_device(given, options, None, more)
        return self._with_mask(given, options, int(mask.count_nonzero()), more)

    def _with_mask(
        self, given: BatchTensors, options: ReadOptions, count: int, more: Tensor | None
    ) -> Reading:
        """The tp ranks must know that their counts are equal before they choose a program."""
        tp = self.ranks.tp
        device = self.ranks.device
        if given.on_host:
            reading = self._examine(given, options, count, searches=options.shares)
            vote = StoreVote(tp, device, int(reading.votes[0]))
            reading = self._sent(reading)
            compare_votes(tp, reading.votes, more)
            agreed = vote.agreed()
            if more is not None or not agreed:
                judge_votes(reading.votes, reading.error)
        else:
            vote = StoreVote(tp, device, count)
            reading = self._on_device(given, options, count, more)
            agreed = vote.agreed()
        if agreed:
            return reading

        # Even a call that is refused must have the same rows on every rank of the group.
        code, largest = torch.stack([reading.error, reading.votes[2]]).tolist()
        if not code:
            return reading
        return replace(self._examine(given.to(device), options, largest), error=reading.error)

    def _is_worth_a_wait(self, given: BatchTensors, options: ReadOptions) -> bool:
        """Whether there are prompts to share, for which the host needs the labels too."""
        ids = given.input_ids
        mask = given.attention_mask
        possible = options.shares and ids.is_cpu and not given.on_host
        return possible and mask is not None and has_shared_prompts(ids, mask)

    def _sent(self, reading: Reading) -> Reading:
        device = self.ranks.device
        if device.type == "cpu":
            return reading
        packed = Packed(reading, pinned=device.type == "cuda")
        return packed.within(to_device(packed.memory, device))

    def _on_device(
        self,
        given: BatchTensors,
        options: ReadOptions,
        count: int | None,
        more: Tensor | None,
    ) -> Reading:
        def examine(*tensors: Tensor | None) -> Packed[Reading]:
            return Packed(self._examine(BatchTensors._make(tensors), options, count))

        packed = self._reading.run(examine, *given.to(self.ranks.device), key=(options, count))
        if self.ranks.tp.size > 1:
            reading = packed.within(packed.memory)
            compare_votes(self.ranks.tp, reading.votes, more)
            judge = partial(judge_votes, reading.votes, reading.error)
            self._judging.run(judge, key=(reading.votes.data_ptr(), reading.error.data_ptr()))
        return packed.within(packed.memory.clone())

    def _judged(self, reading: Reading, more: Tensor | None) -> Reading:
        if self.ranks.tp.size > 1:
            compare_votes(self.ranks.tp, reading.votes, more)
            judge_votes(reading.votes, reading.error)
        return reading

    def _examine(
        self,
        given: BatchTensors,
        options: ReadOptions,
        count: int | None,
        searches: bool = False,
    ) -> Reading:
        """Reads the batch where it is. `count` is that of its real tokens, if it is known."""
        shape = given.input_ids.shape
        device = given.input_ids.device
        bounds = given.cu_seq_lens_q, given.cu_seq_lens_k
        documents, error = document_starts(shape, *bounds, given.seq_idx)
        batch = Batch.of(shape, given.attention_mask, given.position_ids, device, documents)
        ids = given.input_ids.long()
        if given.labels is None:
            targets = torch.full_like(ids, NO_LABEL)
        else:
            targets = batch.targets(given.labels.long())
        labelled = targets != NO_LABEL
        values = torch.stack([ids, targets, batch.position])
        error = self.checks.examine(values, labelled, batch, error, given.token_types)

        shared = None
        if searches and count is not None and not error:
            shared = share_rows(batch, ids, targets, options.forking)
        rows = (shared or Rows.of(batch, count)).prepared()

        own = error
        if self.ranks.tp.size > 1:
            described = (batch.shape_number, rows.size, rows.shared, *options)
            own = digest(values) + digest(batch.marks) + error + hash(described)
        return Reading(
            rows=rows,
            ids=rows.take(values[0], NO_LABEL),
            targets=rows.take(targets, NO_LABEL),
            padded_ids=values[0],
            labelled=labelled,
            label_count=labelled.sum(),
            error=error,
            votes=votes_for(own, batch.real.sum()),
        )


def _is_on_gpu(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor.is_cpu
