"""The signature of each kernel in a `KernelSuite`, with its shapes and types.

The Triton launcher and the torch reference both have it. A launcher may take a tile and an SM
budget besides. Where no type is given, a tensor has the model's: fp32, bf16 or fp16.

Shapes:
    T         rows, one a token
    M, N, K   a product's rows, columns and depth
    H, KV, D  in attention: this rank's query heads, its KV heads, and the head size
    DV        the size of a value, which is usually D
    E, k      the experts, and how many each row chooses
    G         the grouped rows, T * k
    R         the rank of a low-rank term
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .activations import Activation
from .add_norm import UNCHANGED, AddNormGradients, Branch, Norm
from .cross_entropy import Entropy, LogitScale
from .delta_heads import Carry, DeltaHeads, DeltaWeights
from .epilogues import PLAIN, Epilogue, LowRank
from .fp8 import Amax, Fp8Layouts, Fp8Tensor
from .fp8_sums import Fp8Blocks
from .gating import Gating
from .heads import HeadLayout, Span
from .nf4 import Nf4Values
from .randomness import Dropout
from .rotary import CosSin, HeadNorm, ValueStep
from .routing import ExpertGroups, RouterRule, Routing
from .sampling import Noise


class MatmulFn(Protocol):
    def __call__(self, a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue = PLAIN) -> Tensor:
        """Writes out = epilogue(a @ b), and returns it.

        a    [M, K], which may be a transposed view
        b    [K, N], likewise; under a gated `Activate`, [K, 2N]
        out  [M, N]; under a gated `ActivateGradient`, [M, 2N]. Under `Accumulate` it may be fp32.
        """


class Fp8MatmulFn(Protocol):
    def __call__(
        self,
        a: Fp8Tensor,
        b: Fp8Tensor,
        out: Tensor,
        epilogue: Epilogue = PLAIN,
        amax: Amax | None = None,
        fast_sum: bool = False,
    ) -> Tensor:
        """Writes out = epilogue(a @ b.T), and returns it.

        a         fp8 [M, K]
        b         fp8 [N, K]; under a gated `Activate`, [2N, K]
        out       as in `MatmulFn`
        amax      zeros, which an activation or its gradient raises to the amax of `out`
        fast_sum  leaves the whole sum to the matrix units, which may keep fewer bits than fp32
        """


class Fp8QuantizeFn(Protocol):
    def __call__(
        self,
        source: Tensor | Fp8Tensor,
        rows: bool,
        columns: bool,
        amax: Amax | None = None,
        out: Fp8Layouts | None = None,
    ) -> Fp8Layouts:
        """Returns the source in fp8 if `rows`, and its transpose if `columns`, from one pass.

        source   [M, N], which may be fp8 already
        amax     the source's, from the kernel that made it. Otherwise an earlier pass finds it.
        out      the results, if they are not to be allocated
        returns  fp8 [M, N] or None, and fp8 [N, M] or None. Each has a scale for each of its rows.
        """


class Nf4ExpandFn(Protocol):
    def __call__(self, values: Nf4Values, corner: int, width: int, out: Tensor) -> Tensor:
        """out [matrices, rows, columns] = a rectangle of matrices in nf4; see nf4.py."""


class AttentionFwdFn(Protocol):
    def __call__(
        self,
        packed: Tensor,
        lse: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Attention for the span's queries.

        packed   [T, heads.width] for the whole batch, read up to `span.end`
        lse      fp32 [H, T] from `row_statistics`. The call may write the span's columns.
        sinks    [H]: for each head one more score, which has no value
        returns  the output [span.rows, H * DV], and whatever else the backward pass needs
        """


class AttentionBwdFn(Protocol):
    def __call__(
        self,
        packed: Tensor,
        lse: Tensor,
        forward: tuple[Tensor, Any],
        d_out: Tensor,
        delta: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None = None,
        sinks: Tensor | None = None,
        sink_terms: Tensor | None = None,
    ) -> Tensor:
        """The gradient of the span's rows of `packed`.

        The later spans up to `span.reach` must have come first: keys collect their gradient from
        those rows' `d_out` and `delta`.

        forward     what the same suite's `attention_fwd` returned for this `packed` and `lse`
        d_out       [T, H * DV] for the whole batch
        delta       fp32 [H, T] from `row_statistics`. The call may write the span's columns.
        sink_terms  with `sinks`, contiguous fp32 [span.rows, H]. The call writes the terms whose
                    column sums are their gradient.
        returns     [span.rows, heads.width]
        """


class ChunkAttentionFwdFn(Protocol):
    def __call__(
        self,
        packed: Tensor,
        kv: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Attention for the span's queries, in a batch of which only the keys and values exist.

        packed   [span.rows, heads.width], of which only the queries are read
        kv       [T, heads.kv_width] for the whole batch, read up to `span.end`
        returns  the output [span.rows, H * DV], and whatever else the backward pass needs
        """


class ChunkAttentionBwdFn(Protocol):
    def __call__(
        self,
        packed: Tensor,
        kv: Tensor,
        forward: tuple[Tensor, Any],
        d_out: Tensor,
        kv_sums: Tensor,
        heads: HeadLayout,
        span: Span,
        dropout: Dropout | None = None,
        sinks: Tensor | None = None,
        sink_terms: Tensor | None = None,
    ) -> Tensor:
        """The gradient of `packed`. All later spans must have come first.

        forward     what the same suite's `chunk_attention_fwd` returned
        d_out       [span.rows, H * DV]
        kv_sums     from `kv_gradient_sums`. The call adds its queries' part, up to `span.end`.
        sink_terms  as for `attention_bwd`
        """


class DeltaNetFwdFn(Protocol):
    def __call__(
        self,
        projected: Tensor,
        weights: DeltaWeights,
        carry: Carry,
        start: Tensor,
        heads: DeltaHeads,
        eps: float,
    ) -> tuple[Tensor, Carry, Any]:
        """All of DeltaNet between its two projections, on one chunk.

        projected  [T, heads.width]
        carry      from the rows before these
        start      int32 [T], never falling: the first row of each row's document, which is
                   negative if that lies before these
        eps        of the output's RMSNorm
        returns    the output [T, heads.output_width], the carry for the rows after these, and
                   whatever the same suite's `deltanet_bwd` needs
        """


class DeltaNetBwdFn(Protocol):
    def __call__(
        self,
        projected: Tensor,
        weights: DeltaWeights,
        carry: Carry,
        start: Tensor,
        heads: DeltaHeads,
        eps: float,
        saved: Any,
        d_out: Tensor,
        d_carry: Carry,
    ) -> tuple[Tensor, Carry, DeltaWeights]:
        """The gradients of `projected` and of `carry`, and the terms of the weights'.

        saved           the last result of `deltanet_fwd` on the arguments before it
        d_out, d_carry  the gradients of its other two results
        """


class ApplyRotaryFn(Protocol):
    def __call__(
        self,
        packed: Tensor,
        angles: CosSin | None,
        heads: HeadLayout,
        norm: HeadNorm | None = None,
        backward: bool = False,
        values: ValueStep | None = None,
    ) -> tuple[Tensor, ...] | None:
        """Normalises and then rotates the queries and keys, in place.

        packed   [T, heads.width], or if `backward` its gradient
        heads    If the keys have a tail, only that and the queries' last columns rotate, and there
                 is no `norm` and no `values`.
        values   what the same pass does to the values
        returns  None; but backward with a norm, two fp32 matrices whose column sums are the
                 gradients of the query weight and of the key weight
        """


class QkNormSumsFn(Protocol):
    def __call__(
        self,
        packed: Tensor,
        angles: CosSin | None,
        heads: HeadLayout,
        norm: HeadNorm,
        backward: bool = False,
    ) -> Tensor:
        """This rank's part of the sums that a norm over all heads needs. It changes nothing.

        packed   as `apply_rotary` is about to get it
        returns  fp32 [2, T], for the queries and the keys. Summed over the ranks, that is
                 `norm.squares`, or if `backward`, `norm.dots`.
        """


class AddNormFwdFn(Protocol):
    def __call__(
        self,
        blocks: Sequence[Tensor],
        out: Tensor | Fp8Tensor,
        bias: Tensor | None = None,
        dropout: Dropout | None = None,
        residual: Tensor | None = None,
        joined: Tensor | None = None,
        norm: Norm | None = None,
        branch: Branch = UNCHANGED,
    ) -> None:
        """Writes joined = residual + dropout(branch(input + bias)), and out = norm(joined).

        The branch's `stream_scale` multiplies all of `joined`.

        blocks            the [T, hidden] input in blocks of columns, all but the last of one width
        out               [T, hidden]
        bias              [hidden]
        residual, joined  [T, hidden], in the residual stream's type

        All are contiguous. A step whose argument is None is left out.
        """


class AddNormBwdFn(Protocol):
    def __call__(
        self,
        d_blocks: Sequence[Tensor],
        out: Tensor,
        joined: Tensor,
        dropout: Dropout | None = None,
        d_joined: Tensor | None = None,
        norm: Norm | None = None,
        branch: Branch = UNCHANGED,
        fp8: Fp8Tensor | None = None,
    ) -> AddNormGradients:
        """Writes the gradient of `add_norm_fwd`'s input, and returns the other gradients.

        d_blocks  the [T, hidden] gradient of the forward pass's `out`, in blocks of columns
        out, fp8  [T, hidden]: both get the input's gradient
        joined    [T, hidden], as the forward pass wrote it
        d_joined  [T, hidden]: its gradient from later in the residual stream

        Where no branch, dropout or cast stands between them, the residual's gradient may be `out`
        itself.
        """


class CrossEntropyFwdFn(Protocol):
    def __call__(
        self,
        logits: Tensor,
        targets: Tensor,
        scale: float = 1.0,
        details: bool = False,
        tanh_scale: float | None = None,
        limit: Tensor | None = None,
    ) -> Tensor:
        """The softmax statistics of logits * scale, or of tanh(logits * tanh_scale) * scale.

        logits   [T, columns]: one block of the vocabulary
        targets  integer [T], counted from the block's first column. They may lie outside it.
        limit    on the rows, here and in the next three kernels; see limits.py
        returns  fp32 [3, T], or with `details` [7, T]. cross_entropy.py lists them.
        """


class CrossEntropyBwdFn(Protocol):
    def __call__(
        self,
        logits: Tensor,
        targets: Tensor,
        lse: Tensor,
        weights: Tensor,
        scale: float = 1.0,
        entropy: Entropy | None = None,
        tanh_scale: float | None = None,
        limit: Tensor | None = None,
    ) -> None:
        """Overwrites the logits with the gradient of sum(weights * loss), and of the entropy.

        logits, targets  as in `CrossEntropyFwdFn`
        lse              fp32 [T]: the log-sum-exp over the whole vocabulary
        weights          fp32 [T]
        entropy          two fp32 [T]: the entropy over the whole vocabulary, and its gradient
        """


class KlFwdFn(Protocol):
    def __call__(
        self,
        logits: Tensor,
        teacher_logits: Tensor,
        student: LogitScale,
        teacher: LogitScale,
        limit: Tensor | None = None,
    ) -> Tensor:
        """The statistics of two [T, V] blocks of logits, fp32 [4, T]; see kl_divergence.py."""


class KlBwdFn(Protocol):
    def __call__(
        self,
        logits: Tensor,
        teacher_logits: Tensor,
        student: LogitScale,
        teacher: LogitScale,
        stats: Tensor,
        weights: Tensor,
        limit: Tensor | None = None,
    ) -> None:
        """Overwrites `teacher_logits` with the gradient of the student's `logits`.

        stats    fp32 [4, T], contiguous: over the whole vocabulary
        weights  fp32 [2, T]: the gradients of KL(teacher || student) and of its reverse
        """


class DecodeAttentionFn(Protocol):
    def __call__(
        self,
        packed: Tensor,
        caches: Sequence[Tensor],
        visible: Tensor,
        heads: HeadLayout,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention of each row's queries over the cached rows that it sees, in any order.

        packed   [T, heads.width], of which only the queries are read
        caches   two of [any, heads.kv_width]
        visible  int32 [T, 4]: a row's range of the first cache, and then of the second
        sinks    [H]
        returns  [T, H * DV], with zeros for a row that sees nothing
        """


class DecodeDeltaNetFn(Protocol):
    def __call__(
        self,
        recent: Tensor,
        weights: DeltaWeights,
        states: Tensor,
        live: Tensor,
        heads: DeltaHeads,
        eps: float,
    ) -> Tensor:
        """All of DeltaNet between its two projections, on one new token of each of T sequences.

        recent   [T, heads.conv_size, heads.width], contiguous: the last rows of `projected`
        states   fp32 [T, value heads, value size, key size], which it updates
        live     bool [T]. The state of any other row is neither read nor written.
        returns  [T, heads.output_width]
        """


class DrawTokensFn(Protocol):
    def __call__(
        self,
        scores: Tensor,
        floors: Tensor,
        noise: Noise,
        first_id: int,
    ) -> tuple[Tensor, Tensor]:
        """Adds Gumbel noise to the scores that reach their row's floor, and finds the largest.

        scores    fp32 [T, V], contiguous
        floors    fp32 [T]
        first_id  the token of the first column
        returns   the largest values, fp32 [T], and their columns, int64 [T]
        """


class QuantizePartialFn(Protocol):
    def __call__(self, partial: Tensor, out: Fp8Blocks) -> None:
        """Rounds a partial sum to e4m3, with a scale for each block of a row.

        partial  [T, N], contiguous
        out      [T, N]
        """


class SumPartialsFn(Protocol):
    def __call__(self, partials: Fp8Blocks, out: Tensor) -> None:
        """Writes the sum of the ranks' partial sums, which are added in fp32 and in their order.

        partials  [ranks * T, N]
        out       [T, N], contiguous
        """


class SumRowsFn(Protocol):
    def __call__(self, rows: Tensor, total: Tensor | None, out: Tensor) -> None:
        """Writes out = total + rows.sum(0), summed in fp32.

        rows   [T, N]
        total  fp32 [N]. It may be `out` itself, and None counts as zero.
        out    [N]
        """


class SumTermsFn(Protocol):
    def __call__(self, terms: Tensor, written: Tensor | None) -> Tensor:
        """The sum [T, W] of each row's terms.

        terms    [T, count, W]
        written  bool [T, at most count]: which of the first terms count. The others are not read.
        """


class ScatterRowsFn(Protocol):
    def __call__(self, rows: Tensor, ids: Tensor, table: Tensor) -> None:
        """table[ids[i]] += rows[i], for the ids that lie inside the table.

        rows   [T, N], contiguous
        ids    integer [T]
        table  fp32 [any, N], contiguous
        """


class ApplyActivationFn(Protocol):
    def __call__(
        self,
        activation: Activation,
        pre: Tensor,
        out: Tensor,
        d_activation: Tensor | None = None,
    ) -> None:
        """Writes out = activation(pre), or given `d_activation`, the gradient of `pre`.

        pre           [T, N], or if gated [T, 2N]
        out           [T, N], or for the gradient like `pre`
        d_activation  [T, N]

        All are contiguous.
        """


class ApplyDropoutFn(Protocol):
    def __call__(
        self,
        x: Tensor,
        out: Tensor,
        dropout: Dropout,
        first_column: int,
        add: bool = False,
    ) -> Tensor:
        """Writes out = dropout(x), or with `add`, out += dropout(x), and returns it.

        x, out        [T, N]
        first_column  where x begins in the whole row, of which other ranks may hold the rest
        """


class RouterFwdFn(Protocol):
    def __call__(
        self,
        x: Tensor,
        router: Tensor,
        real: Tensor,
        rule: RouterRule,
        bias: Tensor | None = None,
        selection_bias: Tensor | None = None,
        low_rank: LowRank | None = None,
    ) -> Routing:
        """Each row's experts under the rule, for the logits x @ router.T + bias.

        x               [T, hidden]
        router          [E, hidden]
        real            bool [T]: the rows that count in the experts' usage
        bias            [E]
        selection_bias  fp32 [E]
        low_rank        a further term of the logits: [T, R], and a transposed view [R, E]
        """


class GroupedUpFwdFn(Protocol):
    def __call__(
        self,
        x: Tensor | Fp8Tensor,
        weight: Tensor | Fp8Tensor,
        groups: ExpertGroups,
        gating: Gating,
        bias: Tensor | None,
        dtype: torch.dtype,
        low_rank: LowRank | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The experts' gate and up projections, and their gated activation.

        x         [T, hidden]
        weight    [E, 2 * width, hidden], gates first unless the gating is interleaved
        bias      [E, 2 * width]
        low_rank  a further term of the product: [G, R], and a transposed view [E, R, 2 * width]
        returns   in `dtype`, the pre-activation [G, 2 * width], and the activation [G, width] times
                  the routing weight
        """


class GroupedActivationBwdFn(Protocol):
    def __call__(
        self,
        dy: Tensor | Fp8Tensor,
        weight: Tensor | Fp8Tensor,
        groups: ExpertGroups,
        gating: Gating,
        pre: Tensor,
        low_rank: LowRank | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The backward pass through the experts' down projection and their activation.

        dy        [T, hidden]: the gradient of the experts' summed output
        weight    the down projection: [E, hidden, width], or in fp8 [E, width, hidden]
        pre       [G, 2 * width], from `grouped_up_fwd`
        low_rank  a further term of the product: [G, R] and [E, R, width]
        returns   the gradient of `pre`, and that of the routing weights, fp32 [T, k]
        """


class GroupedScatterMatmulFn(Protocol):
    def __call__(
        self,
        rows: Tensor | Fp8Tensor,
        weight: Tensor | Fp8Tensor,
        groups: ExpertGroups,
        out: Tensor,
        fast_sum: bool = False,
        low_rank: LowRank | None = None,
    ) -> None:
        """Multiplies each grouped row by its expert's matrix, and stores that with its token.

        rows      [G, K]
        weight    [E, K, N], which may be a transposed view, or in fp8 [E, N, K]
        out       [T, k, N], which may be a slice of a [T, more than k, N]
        fast_sum  as for `fp8_matmul`
        low_rank  a further term of the product: [G, R], and [E, R, N] or a transposed view
        """


class GroupedWeightGradientFn(Protocol):
    def __call__(
        self,
        dy: Tensor,
        x: Tensor,
        groups: ExpertGroups,
        gather_x: bool,
        total: Tensor | None,
        out: Tensor,
    ) -> None:
        """Writes out = total + dy.T @ x for each expert, over that expert's rows.

        dy     [G, M] if `gather_x`, and otherwise [T, M]
        x      [T, N] if `gather_x`, and otherwise [G, N]
        total  fp32 [E, M, N]. It may be `out` itself, and None counts as zero.
        out    [E, M, N]
        """


class GroupedFactorMatmulFn(Protocol):
    def __call__(self, rows: Tensor, weight: Tensor, groups: ExpertGroups, gather: bool) -> Tensor:
        """Multiplies each grouped row by its expert's low-rank factor.

        rows     [G, K], or with `gather` [T, K]
        weight   [E, K, R], which may be a transposed view
        returns  [G, R]
        """


class GroupedFactorGradientFn(Protocol):
    def __call__(self, rows: Tensor, low: Tensor, groups: ExpertGroups, gather: bool) -> Tensor:
        """Returns rows.T @ low for each expert, over that expert's rows.

        rows     [G, K], or with `gather` [T, K]
        low      [G, R]
        returns  fp32 [E, K, R]
        """


class GroupedFp8QuantizeFn(Protocol):
    def __call__(
        self,
        source: Tensor,
        groups: ExpertGroups,
        gather: bool,
        rows: bool,
        columns: bool,
    ) -> Fp8Layouts:
        """Grouped rows in fp8, with a scale a row.

        source   [G, N]. With `gather` it is [T, N], and `rows` must be False.
        returns  with `rows` [G, N], and with `columns` the transpose in blocks: see grouped_fp8.py
        """


class GroupedFp8WeightGradientFn(Protocol):
    def __call__(
        self,
        dy: Fp8Tensor,
        x: Fp8Tensor,
        groups: ExpertGroups,
        total: Tensor | None,
        out: Tensor,
    ) -> None:
        """As `grouped_weight_gradient`, for the transposes that `grouped_fp8_quantize` makes."""
