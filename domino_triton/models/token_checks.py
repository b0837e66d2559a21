"""Finds the faults in a language model's batch, in a few kernels and without the host."""

import torch
from torch import Tensor

from ..planning.rows import Rows
from ..sharding.agreement import digest, unlike_numbers
from ..sharding.faults import LARGEST, Kind, Messages
from ..sharding.ranks import Ranks


class TokenChecks:
    def __init__(self, vocabulary: int, positions: int, ranks: Ranks) -> None:
        outside = f"is outside this model's vocabulary of {vocabulary}"
        self.messages: Messages = {
            Kind.TOKEN: f"token id {{}} {outside}".format,
            Kind.LABEL: f"label {{}} {outside}; -100 marks a token with no label".format,
            Kind.POSITION: f"position {{}} is outside this model's {positions} positions; use shorter sequences".format,
        }
        table = [[vocabulary, vocabulary, positions], [kind.code for kind in self.messages]]
        self.limits, self.codes = torch.tensor(table, device=ranks.device)[:, :, None, None]
        self.tp = ranks.tp

    def examine(
        self, ids: Tensor, targets: Tensor, labelled: Tensor, rows: Rows, masked: bool
    ) -> tuple[Tensor, Tensor]:
        """A copy of the ids, which the caller may go on to overwrite, and the tp group's worst fault."""
        values = torch.stack([ids, targets, rows.position])
        bad = ((values < 0) | (values >= self.limits)) & torch.stack([rows.real, labelled, rows.real])
        fault = values.clamp(-LARGEST, LARGEST).add_(self.codes).mul_(bad).max()
        if masked:
            fault = fault.maximum(rows.holes())
        if self.tp.size > 1:
            fault = fault.maximum(unlike_numbers(self.tp, digest(values) + rows.shape_number))
        return values[0], fault
