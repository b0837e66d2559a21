"""DeltaNet's cache: each sequence's state, and the rows that its convolution reaches back to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.delta_heads import Carry, DeltaWeights
from ..nn.deltanet import DeltaNet, DeltaNetContext
from ..planning.setup import Setup
from ..scheduler.plan import Op
from .caches import Cache, CacheSources, cache_buffer
from .inputs import PromptRows

PROMPT_ROWS = "prompt rows"
LIVE = "live rows"


class DeltaCache(Cache):
    """A `Carry` for each row, whose size does not depend on the length.

    State:
        states   fp32 [rows, value heads, value size, key size]
        earlier  [rows, conv size - 1, width]
    """

    def __init__(
        self,
        sublayer: DeltaNet,
        prompt_lengths: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        like = Carry.empty(sublayer.heads, dtype, device)
        self.states, self.earlier = (
            part.new_zeros(len(prompt_lengths), *part.shape) for part in like
        )

    def select(self, rows: Tensor, capacity: int) -> None:
        self.states = self.states[rows]
        self.earlier = self.earlier[rows]

    def growth(self, rows: int, capacity: int) -> int:
        return (rows - len(self.states)) * (self.states[0].nbytes + self.earlier[0].nbytes)

    @staticmethod
    def sources(sublayer: DeltaNet, setup: Setup, decoding: bool) -> CacheSources:
        if decoding:
            return {LIVE: lambda inputs: inputs.rows.real}
        return {PROMPT_ROWS: lambda inputs: inputs.prompt_rows}

    @staticmethod
    def mixed(ctx: DeltaNetContext) -> str:
        return ctx.gated

    @staticmethod
    def prefill_ops(sublayer: DeltaNet, ctx: DeltaNetContext, mixing: Op) -> list[Op]:
        """The kernels give the state only where their rows end, so each prompt has a call."""
        chunk = ctx.chunk

        def mix(
            cache: DeltaCache,
            projected: Tensor,
            weights: Sequence[Tensor],
            prompts: Sequence[PromptRows],
        ) -> tuple[Tensor, None]:
            gated = ctx.empty(sublayer.heads.output_width).zero_()
            for prompt, begin, end in prompts:
                first = max(begin - chunk.begin, 0)
                stop = min(end - chunk.begin, chunk.size)
                if first >= stop:
                    continue
                start = gated.new_empty(stop - first, dtype=torch.int32)
                gated[first:stop], carry, _ = ctx.setup.kernels.deltanet_fwd(
                    projected[first:stop],
                    DeltaWeights(*weights),
                    Carry(cache.states[prompt], cache.earlier[prompt]),
                    start.fill_(min(begin - chunk.begin, 0)),
                    sublayer.heads,
                    sublayer.eps,
                )
                cache.states[prompt] = carry.state
                cache.earlier[prompt] = carry.rows
            return gated, None

        earlier_chunks = ctx.setup.chunks[: chunk.number]
        op = ctx.op(
            "delta rule",
            mix,
            cache=cache_buffer(ctx.name),
            projected=ctx.projected,
            weights=_weights(sublayer, ctx.setup),
            prompts=PROMPT_ROWS,
            writes=[ctx.gated, ctx.carry],
            after=[ctx.at(each).carry for each in earlier_chunks[-1:]],
        )
        return [op]

    @staticmethod
    def decode_op(sublayer: DeltaNet, ctx: DeltaNetContext) -> Op:
        def mix(
            cache: DeltaCache,
            projected: Tensor,
            weights: Sequence[Tensor],
            live: Tensor,
        ) -> Tensor:
            recent = torch.cat([cache.earlier, projected[:, None]], 1)
            cache.earlier.copy_(recent[:, 1:])
            kernel = ctx.setup.kernels.decode_deltanet
            small = DeltaWeights(*weights)
            return kernel(recent, small, cache.states, live, sublayer.heads, sublayer.eps)

        return ctx.op(
            "cached delta rule",
            mix,
            cache=cache_buffer(ctx.name),
            projected=ctx.projected,
            weights=_weights(sublayer, ctx.setup),
            live=LIVE,
            writes=[ctx.gated],
        )


def _weights(sublayer: DeltaNet, setup: Setup) -> list[str | None]:
    return [setup.stored(weight) for weight in sublayer.small_weights]
