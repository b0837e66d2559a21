"""Finds the faults in a language model's batch, in a few kernels and without the host."""

import torch
from torch import Tensor

from ..planning.batch import Batch
from ..sharding.consistency import digest, unlike_numbers
from ..sharding.device_errors import LARGEST, ErrorKind, Messages
from ..sharding.ranks import Ranks


class TokenChecks:
    def __init__(self, vocabulary: int, positions: int, ranks: Ranks) -> None:
        outside = f"is outside this model's vocabulary of {vocabulary}"
        self.messages: Messages = {
            ErrorKind.TOKEN: f"token id {{}} {outside}".format,
            ErrorKind.LABEL: f"label {{}} {outside}; -100 marks a token with no label".format,
            ErrorKind.POSITION: f"position {{}} is outside this model's {positions} positions; use shorter sequences".format,
        }
        table = [[vocabulary, vocabulary, positions], [kind.code for kind in self.messages]]
        self.limits, self.codes = torch.tensor(table, device=ranks.device)[:, :, None, None]
        self.tp = ranks.tp

    def examine(
        self,
        ids: Tensor,
        targets: Tensor,
        labelled: Tensor,
        batch: Batch,
        found: Tensor | None,
        shared: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """A copy of the ids, which the caller may go on to overwrite; the tp group's worst fault and its count.

        `found` is a fault that this rank has found already. `shared` is a digest of anything else
        that the tp ranks must agree on.
        """
        values, count = torch.stack([ids, targets, batch.position]), batch.count
        bad = ((values < 0) | (values >= self.limits)) & torch.stack(
            [batch.real, labelled, batch.real]
        )
        fault = values.clamp(-LARGEST, LARGEST).add_(self.codes).mul_(bad).max()
        if found is not None:
            fault = fault.maximum(found)
        if batch.masked:
            fault = fault.maximum(batch.holes())
        if self.tp.size > 1:
            own = digest(values) + batch.shape_number + (0 if found is None else found)
            if shared is not None:
                own = own + shared
            unlike, count = unlike_numbers(self.tp, own, batch.real.sum())
            fault = fault.maximum(unlike)
        return values[0], fault, count
