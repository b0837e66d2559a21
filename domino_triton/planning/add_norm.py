"""The ops that carry out a `BoundarySpec` on one chunk's summed rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..kernels.add_norm import Branch
from ..kernels.fp8 import Fp8Tensor
from ..kernels.randomness import Dropout
from ..scheduler.plan import COMM, Op
from .boundary_spec import BoundarySpec
from .op_context import KEY, OpContext, PartialGradient, fp8_of
from .reads import Product


def shards_of(pieces: Sequence[str]) -> list[str]:
    """The buffers with this rank's rows of their sums."""
    return [f"{piece} shard" for piece in pieces]


@dataclass(frozen=True)
class FusedAddNorm:
    """With `on_shard` it runs on the comm lane, and fills only this rank's rows of the full buffer that it writes."""

    spec: BoundarySpec
    left: OpContext
    right: OpContext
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
        return {"weight": stored(self.spec.norm.weight), "shift": stored(self.spec.norm.bias)}

    @property
    def normed(self) -> str:
        """The full buffer that the forward pass writes."""
        return fp8_of(self.right.normed) if self.spec.fp8 else self.right.normed

    @property
    def d_partial(self) -> str:
        return fp8_of(self.left.d_partial) if self.spec.gradient_fp8 else self.left.d_partial

    def _full_rows(self, dtype: torch.dtype, fp8: bool) -> tuple[Tensor, Any]:
        """A new buffer, and the part of it to fill."""
        ctx, hidden = self.left, self.spec.hidden
        rows, device = ctx.chunk.end - ctx.chunk.begin, ctx.setup.ranks.device
        full = Fp8Tensor.memory(rows, hidden, device) if fp8 else ctx.empty(hidden, dtype)
        own = ctx.setup.tp.shard(full) if self.on_shard else full
        return full, Fp8Tensor.within(own, hidden) if fp8 else own

    def _rows_like(self, piece: Tensor, dtype: torch.dtype) -> Tensor:
        return piece.new_empty(piece.shape[0], self.spec.hidden, dtype=dtype)

    def _dropout(self, key: Tensor | None, rows: Tensor) -> Dropout | None:
        if key is None:
            return None
        row = self.left.chunk.begin + (
            self.left.setup.tp.rank * rows.shape[0] if self.on_shard else 0
        )
        return self.left.dropout(self.spec.dropout, key, 0, row)

    def _stream(self, rows: Tensor) -> Tensor:
        """The residual stream's part of what the kernel has worked on."""
        return (
            self.left.setup.tp.shard(rows)
            if not self.on_shard and self.left.setup.sharded
            else rows
        )

    def _branch(
        self, weight: Tensor | None, pieces: Sequence[Tensor] = (), bias: Tensor | None = None
    ) -> Branch:
        scale = None if self.spec.scale == 1 else self.spec.scale
        return Branch(self.spec.post_norm.given(weight), scale, pieces, bias)

    def forward(self, pieces: Sequence[str]) -> list[Op]:
        """Writes the next sublayer's `normed` and `residual`."""
        spec, left, right, kernels = self.spec, self.left, self.right, self.left.setup.kernels

        def join(
            pieces: Sequence[Tensor],
            bias: Any,
            post: Any,
            key: Any,
            residual: Any,
            weight: Any,
            shift: Any,
        ) -> tuple:
            (full, out), norm = (
                self._full_rows(spec.dtype, spec.fp8),
                spec.norm.given(weight, shift),
            )
            joined = (
                self._rows_like(pieces[0], left.setup.call.residual_dtype)
                if spec.keeps_residual
                else None
            )
            kernels.add_norm_fwd(
                pieces,
                out,
                bias,
                self._dropout(key, pieces[0]),
                residual,
                joined,
                norm,
                self._branch(post),
            )
            if joined is not None and (own := self._stream(joined)) is not joined:
                joined = own.clone()  # A view would keep all the rows until the backward pass.
            return full, joined

        fused = left.op(
            "forward norm",
            join,
            pieces=pieces,
            bias=left.setup.stored(spec.bias),
            post=left.setup.stored(spec.post_norm.weight),
            key=self._key,
            residual=left.residual if spec.takes_residual else None,
            writes=[self.normed, right.residual],
            lane=self._lane,
            **self._norm_reads,
        )
        return [fused]

    def _branch_again(self) -> Product:
        """A post-norm's input is not stored: the summed pieces are kept in its place."""
        left, stored = self.left, self.left.setup.stored
        if self.spec.post_norm.weight is None:
            return Product(self._branch, {"weight": None})
        pieces = shards_of(left.partial) if self.on_shard else left.partial
        reads = {
            "weight": stored(self.spec.post_norm.weight),
            "pieces": pieces,
            "bias": stored(self.spec.bias),
        }
        return Product(self._branch, reads)

    def backward(self, pieces: Sequence[str]) -> list[Op]:
        """Writes the earlier sublayer's `d_partial` and `d_residual`."""
        spec, left, right, kernels = self.spec, self.left, self.right, self.left.setup.kernels

        def join(
            pieces: Sequence[Tensor],
            key: Any,
            joined: Any,
            later: Any,
            weight: Any,
            shift: Any,
            branch: Any,
        ) -> tuple:
            (full, out), fp8 = self._full_rows(spec.gradient_dtype, spec.gradient_fp8), None
            if (
                spec.gradient_fp8
            ):  # The wider rows serve a bias's gradient, and most often as the residual's too.
                out, fp8 = self._rows_like(pieces[0], spec.gradient_dtype), out
            stream, norm = pieces[0] if joined is None else joined, spec.norm.given(weight, shift)
            found = kernels.add_norm_bwd(
                pieces, out, stream, self._dropout(key, out), later, norm, branch(), fp8
            )
            own = (out if self.on_shard else left.setup.tp.shard(out)) if fp8 else None
            return full, own, self._stream(found.residual), found.sums, found.branch_sums

        fused = right.op(
            "backward norm",
            join,
            pieces=pieces,
            key=self._key,
            joined=right.residual,
            later=right.d_residual if spec.gives_residual else None,
            branch=self._branch_again(),
            writes=[
                self.d_partial,
                left.own_d_partial,
                left.d_residual,
                right.norm_sums,
                left.post_norm_sums,
            ],
            lane=self._lane,
            **self._norm_reads,
        )
        return [fused]

    def normalise_again(self) -> Op:
        """Writes the next sublayer's `normed` from the residual stream."""
        right = self.right

        def normalise(joined: Tensor, weight: Tensor | None, shift: Tensor | None) -> Tensor:
            full, out = self._full_rows(self.spec.dtype, self.spec.fp8)
            right.setup.kernels.add_norm_fwd(
                [joined], out, norm=self.spec.norm.given(weight, shift)
            )
            return full

        reads = {"joined": right.residual, **self._norm_reads}
        return right.op("regather norm", normalise, writes=[self.normed], lane=self._lane, **reads)

    def weight_gradients(self) -> list[PartialGradient]:
        spec, left = self.spec, self.left
        own = (
            (left.own_d_partial, lambda rows: rows)
            if spec.gradient_fp8
            else (left.d_partial, left.setup.tp.shard)
        )
        return [
            left.row_sum(spec.bias, *own),
            left.row_sum(spec.norm.weight, self.right.norm_sums, itemgetter(0)),
            left.row_sum(spec.norm.bias, self.right.norm_sums, itemgetter(1)),
            left.row_sum(spec.post_norm.weight, left.post_norm_sums, lambda rows: rows),
        ]
