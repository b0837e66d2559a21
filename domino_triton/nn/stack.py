"""A row of sublayers for use inside one's own model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..scheduler.plan import Op
from .faults import HOLES, flag
from .overlap import Overlap
from .pipeline import Pipeline
from .placement import Maker, initialise
from .ranks import Mesh, ranks_of
from .rows import Rows
from .site import Site
from .sublayer import Sublayer


class Entry(Sublayer):
    exact = complete = True

    def outer_ops(self, site: Site) -> list[Op]:
        return [site.op("rows", lambda x: x[site.chunk.rows], ["input"], [site["partial 0"]])]


class Exit(Sublayer):
    exact = complete = True


class Stack(Pipeline):
    """Pre-norm residual sublayers, run with their collectives hidden. It has no final norm.

    `overlap=None` leaves the plan to the tuner. `recompute` is "off", "regather" or "sublayers". The weights of
    `Attention` and `MLP` start from `seed` (by default drawn from torch's generator), and are the same at any tp.
    """

    outputs = (("normed", "d normed 0"),)

    def __init__(
        self,
        sublayers: Sequence[Sublayer],
        mesh: Mesh,
        *,
        dtype: torch.dtype = torch.float32,
        overlap: Overlap | None = None,
        recompute: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(ranks := ranks_of(mesh), overlap, recompute, [HOLES])
        self.layers = nn.ModuleList(sublayers := list(sublayers))
        for sublayer in sublayers:
            if not isinstance(sublayer, Sublayer):
                raise TypeError(f"a {type(sublayer).__name__} is not a sublayer; wrap it in dt.nn.Custom")
        if len(sizes := {sublayer.hidden for sublayer in sublayers}) != 1:
            raise ValueError(f"a stack needs sublayers of one hidden size, and these have {sorted(sizes)}")
        self.hidden, seed = sizes.pop(), ranks.common_seed() if seed is None else seed
        named = {f"layers.{number}": sublayer for number, sublayer in enumerate(sublayers)}
        for name, sublayer in named.items():
            sublayer.bind(Maker(ranks.tp.rank, ranks.tp.size, ranks.device, dtype))
            for parameter in sublayer.parameters(recurse=False):
                initialise(parameter, seed, name)
        self.sublayers = {"entry": Entry(self.hidden), **named, "exit": Exit(self.hidden)}

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        dropout_key: Tensor | int | None = None,
        first_row: Tensor | int | None = None,
    ) -> Tensor:
        """[batch, sequence, hidden] in and out, the same on every tp rank."""
        if x.ndim != 3 or x.shape[2] != self.hidden:
            raise ValueError(f"x is {list(x.shape)}, not [batch, sequence, {self.hidden}]")
        if x.device != self.ranks.device or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"x is {x.dtype} on {x.device}; it must be fp32, bf16 or fp16 on {self.ranks.device}")
        self.faults.check()
        rows = Rows.of(x.shape, attention_mask, position_ids, x.device)
        if attention_mask is not None:
            self.faults.record(flag(torch.arange(rows.batch, device=x.device), rows.holes())[None])
        (chunks,) = self.run(rows, {}, x.reshape(rows.tokens, -1), dropout_key, first_row)
        return torch.cat(chunks)[: rows.tokens].view(x.shape)
