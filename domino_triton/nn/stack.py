"""A row of sublayers for use inside one's own model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..planning.batch import Batch
from ..planning.call import Inputs
from ..planning.overlap import Overlap
from ..planning.rows import Rows
from ..planning.sublayer import Sublayer
from ..sharding.consistency import digest, unlike_rows
from ..sharding.factory import ParameterFactory, initialise
from ..sharding.pipeline import fit_into_pipelines
from ..sharding.ranks import Mesh, Ranks, ranks_of
from ..tuning.plans import TrialLayers
from .balance import balancing_loss, expert_usage
from .ends import Entry, Exit
from .experts import Experts
from .planned import PlannedModule

TRIAL_SUBLAYERS = 8


def trial_like(sublayers: Sequence[Sublayer], precision: str | None) -> TrialLayers | None:
    """For the tuner: new stacks like the first few of these."""
    like = [(type(each), each.options) for each in sublayers if each.options][:TRIAL_SUBLAYERS]

    def build(ranks: Ranks, dtype: torch.dtype, recompute: str | None) -> Stack:
        fresh = [kind(**options) for kind, options in like]
        return Stack(fresh, ranks, dtype=dtype, recompute=recompute, precision=precision, seed=0)

    return (
        TrialLayers(shapes=[options for _, options in like], precision=precision, build=build)
        if like
        else None
    )


class Stack(PlannedModule):
    """Pre-norm residual sublayers, run with their collectives hidden. It has no final norm.

    `overlap=None` leaves the plan to the tuner. `recompute` is "off", "regather" or "sublayers". `precision` is
    "fp8" or "bf16" for the matmuls, or None to follow `dtype` and autocast. With `graphs`, calls that recur are
    replayed from CUDA graphs. The weights of all but `Custom` start from `seed` (by default drawn from torch's
    generator), and are the same at any tp.
    """

    def __init__(
        self,
        sublayers: Sequence[Sublayer],
        mesh: Mesh,
        *,
        dtype: torch.dtype = torch.float32,
        overlap: Overlap | None = None,
        recompute: str | None = None,
        precision: str | None = None,
        graphs: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(ranks := ranks_of(mesh), overlap, recompute, precision, graphs, {})
        self.layers = nn.ModuleList(sublayers := list(sublayers))
        for sublayer in sublayers:
            if not isinstance(sublayer, Sublayer):
                raise TypeError(
                    f"a {type(sublayer).__name__} is not a sublayer; wrap it in dt.nn.Custom"
                )
        if len(sizes := {sublayer.hidden for sublayer in sublayers}) != 1:
            raise ValueError(
                f"a stack needs sublayers of one hidden size, and these have {sorted(sizes)}"
            )
        self.hidden, seed = sizes.pop(), ranks.common_seed() if seed is None else seed
        named = {f"layers.{number}": sublayer for number, sublayer in enumerate(sublayers)}
        for name, sublayer in named.items():
            sublayer.bind(ParameterFactory(ranks.tp.rank, ranks.tp.size, ranks.device, dtype))
            for parameter in sublayer.parameters(recurse=False):
                initialise(parameter, seed, name)
        self.arrange({"entry": Entry(self.hidden), **named, "exit": Exit(self.hidden)}, trial_like)
        fit_into_pipelines(ranks.tp.size * ranks.dp.size)

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        dropout_key: Tensor | int | None = None,
        first_row: Tensor | int | None = None,
        return_aux_loss: bool = False,
    ) -> Any:
        """[batch, sequence, hidden] in and out, the same on every tp rank. Padded places come out as zeros.

        With `return_aux_loss` the result is a pair, whose second is the balancing loss of the `Experts` on these rows.
        """
        if (
            return_aux_loss
            and len(counts := {each.experts for each in self.layers if isinstance(each, Experts)})
            != 1
        ):
            raise ValueError(
                f"return_aux_loss needs Experts that all have one count, and these have {sorted(counts)}"
            )
        if x.ndim != 3 or x.shape[2] != self.hidden:
            raise ValueError(f"x is {list(x.shape)}, not [batch, sequence, {self.hidden}]")
        if x.device != self.ranks.device or x.dtype not in (
            torch.float32,
            torch.bfloat16,
            torch.float16,
        ):
            raise ValueError(
                f"x is {x.dtype} on {x.device}; it must be fp32, bf16 or fp16 on {self.ranks.device}"
            )
        self.errors.check()
        fault, count = self._examine(
            x, batch := Batch.of(x.shape, attention_mask, position_ids, x.device)
        )
        rows = Rows.of(batch, count)
        inputs = Inputs(rows=rows, x=rows.take(x), dropout_key=dropout_key, first_row=first_row)
        call = self.describe(inputs)
        self.agree(call, fault)
        (chunks,), usages = self.run(call, inputs)
        y = rows.put_back(chunks)
        return (y, balancing_loss(expert_usage(usages))) if return_aux_loss else y

    def _examine(self, x: Tensor, batch: Batch) -> tuple[Tensor | None, Tensor | None]:
        """The tp group's worst fault, and its count of real places."""
        fault, count = batch.holes() if batch.masked else None, batch.count
        if self.ranks.tp.size > 1:
            layout = batch.shape_number + (
                digest(batch.position) if batch.masked or batch.packed else 0
            )
            unlike, count = unlike_rows(self.ranks.tp, x, layout, batch.real.sum())
            fault = unlike if fault is None else fault.maximum(unlike)
        return fault, count
