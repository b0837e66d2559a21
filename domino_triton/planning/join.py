"""The ops that carry out a `BoundarySpec` on one chunk's summed rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..kernels.boundary import Norm
from ..kernels.randomness import Dropout
from ..scheduler.plan import COMM, Op
from .boundary_spec import BoundarySpec
from .site import KEY, Contribution, Site


@dataclass(frozen=True)
class Join:
    """With `on_shard` it runs on the comm lane, and fills only this rank's rows of the full buffer that it writes."""

    spec: BoundarySpec
    left: Site
    right: Site
    on_shard: bool

    @property
    def _lane(self) -> str:
        return COMM if self.on_shard else self.left.chunk.lane

    @property
    def _key(self) -> str | None:
        return KEY if self.spec.dropout else None

    @property
    def _norm_reads(self) -> dict[str, Any]:
        stored = self.left.setup.stored
        return {"weight": stored(self.spec.norm_weight), "shift": stored(self.spec.norm_bias)}

    def _norm(self, weight: Tensor | None, shift: Tensor | None) -> Norm | None:
        return None if weight is None else Norm(weight, shift, self.spec.eps, self.spec.centred)

    def _full_rows(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A new buffer, and the part of it to fill."""
        full = self.left.empty(self.spec.hidden, dtype)
        return full, self.left.setup.tp.shard(full) if self.on_shard else full

    def _rows_like(self, piece: Tensor) -> Tensor:
        return piece.new_empty(piece.shape[0], self.spec.hidden, dtype=self.left.setup.call.residual_dtype)

    def _dropout(self, key: Tensor | None, rows: Tensor) -> Dropout | None:
        if key is None:
            return None
        row = self.left.chunk.begin + (self.left.setup.tp.rank * rows.shape[0] if self.on_shard else 0)
        return self.left.dropout(self.spec.dropout, key, 0, row)

    def _stream(self, rows: Tensor) -> Tensor:
        """The residual stream's part of what the kernel has worked on."""
        return self.left.setup.tp.shard(rows) if not self.on_shard and self.left.setup.sharded else rows

    def _branch_site(self, number: int) -> Site:
        return replace(
            self.left, name=f"{self.left.name} branch {number}", chunk=self.left.chunk._replace(lane=self._lane)
        )

    def _branch_rows(self, prefix: str = "") -> list[str]:
        """The rows before each step of the branch, and after the last."""
        return [self.left.named(f"{prefix}branch {number}") for number in range(len(self.spec.branch) + 1)]

    def forward(self, pieces: Sequence[str]) -> list[Op]:
        """Writes the next sublayer's `normed` and `residual`."""
        spec, left, right, kernels = self.spec, self.left, self.right, self.left.setup.kernels

        def add_bias(pieces: Sequence[Tensor], bias: Tensor | None) -> Tensor:
            kernels.join(pieces, rows := self._rows_like(pieces[0]), bias)
            return rows

        def join(pieces: Sequence[Tensor], bias: Any, key: Any, residual: Any, weight: Any, shift: Any) -> tuple:
            full, out = self._full_rows(spec.dtype)
            joined = self._rows_like(out) if spec.keeps_residual else None
            kernels.join(pieces, out, bias, self._dropout(key, out), residual, joined, self._norm(weight, shift))
            return full, None if joined is None else self._stream(joined)

        ops, bias = [], left.setup.stored(spec.bias)
        if spec.branch:
            rows = self._branch_rows()
            ops.append(left.op("bias", add_bias, pieces=pieces, bias=bias, writes=rows[:1], lane=self._lane))
            for n, step in enumerate(spec.branch):
                ops += step.forward(self._branch_site(n), rows[n], rows[n + 1])
            pieces, bias = rows[-1:], None
        fused = left.op(
            "forward norm",
            join,
            pieces=pieces,
            bias=bias,
            key=self._key,
            residual=left.residual if spec.takes_residual else None,
            writes=[right.normed, right.residual],
            lane=self._lane,
            **self._norm_reads,
        )
        return [*ops, fused]

    def backward(self, pieces: Sequence[str]) -> list[Op]:
        """Writes the earlier sublayer's `d_partial` and `d_residual`."""
        spec, left, right, kernels = self.spec, self.left, self.right, self.left.setup.kernels

        def join(pieces: Sequence[Tensor], key: Any, joined: Any, later: Any, weight: Any, shift: Any) -> tuple:
            full, out = (self._rows_like(pieces[0]),) * 2 if spec.branch else self._full_rows(spec.gradient_dtype)
            stream = pieces[0] if joined is None else joined
            found = kernels.join_backward(
                pieces, out, stream, self._dropout(key, out), later, self._norm(weight, shift)
            )
            return full, self._stream(found.residual), found.sums

        def widen(rows: Tensor) -> Tensor:
            full, out = self._full_rows(spec.gradient_dtype)
            out.copy_(rows)
            return full

        rows, d_rows = self._branch_rows(), self._branch_rows("d ")
        ops = [
            right.op(
                "backward norm",
                join,
                pieces=pieces,
                key=self._key,
                joined=right.residual,
                later=right.d_residual if spec.gives_residual else None,
                writes=[d_rows[-1] if spec.branch else left.d_partial, left.d_residual, right.norm_sums],
                lane=self._lane,
                **self._norm_reads,
            )
        ]
        if spec.branch:
            for n, step in reversed(list(enumerate(spec.branch))):
                ops += step.backward(self._branch_site(n), rows[n], d_rows[n + 1], d_rows[n])
            ops.append(left.op("branch gradient", widen, rows=d_rows[0], writes=[left.d_partial], lane=self._lane))
        return ops

    def normalise_again(self) -> Op:
        """Writes the next sublayer's `normed` from the residual stream."""
        right = self.right

        def normalise(joined: Tensor, weight: Tensor | None, shift: Tensor | None) -> Tensor:
            full, out = self._full_rows(self.spec.dtype)
            right.setup.kernels.join([joined], out, norm=self._norm(weight, shift))
            return full

        reads = {"joined": right.residual, **self._norm_reads}
        return right.op("regather norm", normalise, writes=[right.normed], lane=self._lane, **reads)

    def weight_gradients(self) -> list[Contribution]:
        spec, left = self.spec, self.left
        return [
            left.row_sum(spec.bias, left.d_partial, left.setup.tp.shard),
            left.row_sum(spec.norm_weight, self.right.norm_sums, itemgetter(0)),
            left.row_sum(spec.norm_bias, self.right.norm_sums, itemgetter(1)),
            *(share for n, step in enumerate(spec.branch) for share in step.weight_gradients(self._branch_site(n))),
        ]
