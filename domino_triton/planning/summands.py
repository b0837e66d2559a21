"""A sublayer's output that is a sum of terms, each with an RMSNorm of its own.

    merged = norm_1(sum over tp of partial_1) + norm_2(sum over tp of partial_2)

A norm needs the whole sum, so each term crosses the ranks apart, in both passes. The boundary then
treats `merged` as it does any other sublayer's summed output.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..kernels.add_norm import Branch
from ..scheduler.plan import Op
from .op_context import OpContext, PartialGradient
from .sublayer import NormSpec


@dataclass(frozen=True, kw_only=True)
class Summands:
    """Makes the ops that merge one chunk's terms, and that give each its gradient.

    A term's buffers are those of `ctx.part(name)`. With `on_shard` the ops work on this rank's
    rows. `summed` has a buffer with the sum over tp of each of `partials`.
    """

    norms: Mapping[str, NormSpec]
    ctx: OpContext
    on_shard: bool
    lane: str

    @property
    def partials(self) -> list[str]:
        return [partial for part, _ in self._terms() for partial in part.partial]

    @property
    def d_partials(self) -> list[str]:
        """The full buffers that the backward ops write."""
        return [part.d_partial for part, _ in self._terms()]

    def forward_op(self, summed: Sequence[str]) -> Op:
        """Returns the op that writes `ctx.merged`."""
        setup = self.ctx.setup

        def merge(summed: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor | None:
            merged = None
            terms = zip(self.norms.values(), weights, self._runs(), strict=True)
            for norm, weight, run in terms:
                out = summed[0].new_empty(summed[0].shape[0], len(weight))
                branch = Branch(norm.for_kernel(weight))
                setup.kernels.add_norm_fwd(summed[run], out, residual=merged, branch=branch)
                merged = out
            return merged

        return self.ctx.op(
            "merge",
            merge,
            summed=summed,
            weights=[setup.stored(norm.weight) for norm in self.norms.values()],
            writes=[self.ctx.merged],
            lane=self.lane,
        )

    def backward_ops(self, summed: Sequence[str]) -> list[Op]:
        """Returns the ops from `ctx.d_merged` to each term's `d_partial`."""
        terms = zip(self._terms(), self._runs(), strict=True)
        return [self._backward_op(part, norm, summed[run]) for (part, norm), run in terms]

    def weight_gradients(self) -> list[PartialGradient]:
        return [part.row_sum(norm.weight, part.post_norm_sums) for part, norm in self._terms()]

    def _terms(self) -> Iterator[tuple[OpContext, NormSpec]]:
        return ((self.ctx.part(name), norm) for name, norm in self.norms.items())

    def _runs(self) -> list[slice]:
        """Returns where each term's buffers lie in `partials`."""
        count = len(self.ctx.columns)
        return [slice(n * count, (n + 1) * count) for n in range(len(self.norms))]

    def _backward_op(self, part: OpContext, norm: NormSpec, summed: Sequence[str]) -> Op:
        setup = part.setup

        def differentiate(
            d_merged: Tensor,
            summed: Sequence[Tensor],
            weight: Tensor,
        ) -> tuple[Tensor, Tensor | None]:
            full = part.empty(len(weight))
            out = setup.tp.shard(full) if self.on_shard else full
            branch = Branch(norm.for_kernel(weight), blocks=summed)
            gradients = setup.kernels.add_norm_bwd([d_merged], out, d_merged, branch=branch)
            return full, gradients.branch_sums

        return part.op(
            "backward norm",
            differentiate,
            d_merged=self.ctx.d_merged,
            summed=summed,
            weight=setup.stored(norm.weight),
            writes=[part.d_partial, part.post_norm_sums],
            lane=self.lane,
        )
