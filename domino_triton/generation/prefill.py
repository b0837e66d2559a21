"""Reads the prompts into the caches, a group at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..planning.batch import Batch, to_device
from ..planning.passes import Buffers
from ..planning.rows import Rows
from .inputs import CachedInputs, PromptRows
from .passes import Passes

GROUP_ROWS = 16384  # A group has at most these, unless it is one prompt.


def prefill(
    passes: Passes,
    buffers: Buffers,
    prompts: Sequence[Tensor],
    lengths: Tensor,
    last_position: Tensor,
) -> Tensor:
    """Fills the caches among `buffers`. Returns each prompt's last hidden state.

    `prompts` are ids on the host. The other two are fields of `CachedInputs`.
    """
    device = lengths.device
    last_hidden = []
    for group in _groups(prompts):
        sizes = [end - begin for _, begin, end in group]
        ids = torch.cat([prompts[each.prompt] for each in group])
        positions = torch.cat([torch.arange(size, device="cpu") for size in sizes])
        numbers = (positions == 0).cumsum(0) + (group[0].prompt - 1)
        ids, positions, numbers = to_device(torch.stack([ids, positions, numbers])[:, None], device)
        rows = Rows.of(Batch.of(ids.shape, None, positions, device), None)
        inputs = CachedInputs(
            rows=rows,
            ids=rows.take(ids, -100),
            prompt_lengths=lengths,
            prompt=rows.take(numbers),
            last_position=last_position,
            prompt_rows=group,
        )
        program = passes.prefill(rows.size)
        with program.setup.watch_launch("prefill", True):
            last_rows = lengths[group[0].prompt : group[-1].prompt + 1].cumsum(0) - 1
            last_hidden.append(program.hidden_states(buffers, inputs)[last_rows])
    return torch.cat(last_hidden)


def _groups(prompts: Sequence[Tensor]) -> Iterator[list[PromptRows]]:
    group: list[PromptRows] = []
    for number, ids in enumerate(prompts):
        if group and group[-1].end + len(ids) > GROUP_ROWS:
            yield group
            group = []
        begin = group[-1].end if group else 0
        group.append(PromptRows(number, begin, begin + len(ids)))
    yield group
