"""Attention's cache: this rank's keys and values, with each prompt's stored once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..nn.attention import Attention
from ..nn.attention_parts import AttentionContext
from ..nn.latent_attention import LatentAttention
from ..planning.rows import LEAST_STEP, pad_rows
from ..planning.setup import Setup
from ..scheduler.plan import Op
from .caches import Cache, CacheSources, cache_buffer
from .inputs import CachedInputs

AnyAttention = Attention | LatentAttention


class KVCache(Cache):
    """Keys are stored after their rotation, so their order does not matter.

    State:
        prompts  [any, kv width]: the prompts end to end, or under a window the end of each. The
                 last row takes whatever is not kept.
        own      [rows, capacity, kv width]: the new tokens'. Under a window it is a ring.
    """

    def __init__(
        self,
        sublayer: AnyAttention,
        prompt_lengths: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.window = _window(sublayer)
        kept = int(_kept_lengths(torch.tensor(prompt_lengths, device="cpu"), self.window).sum())
        width = sublayer.heads.kv_width
        rows = (kept // LEAST_STEP + 1) * LEAST_STEP
        self.prompts = torch.empty(rows, width, dtype=dtype, device=device)
        self.own = self.prompts.new_empty(len(prompt_lengths), 0, width)

    def select(self, rows: Tensor, capacity: int) -> None:
        old = self.own
        self.own = old.new_empty(len(rows), self._slots(capacity), old.shape[2])
        self.own[:, : old.shape[1]] = old[rows]

    def growth(self, rows: int, capacity: int) -> int:
        return rows * self._slots(capacity) * self.prompts[0].nbytes - self.own.nbytes

    def _slots(self, capacity: int) -> int:
        return min(capacity, self.window or capacity)

    @staticmethod
    def sources(sublayer: AnyAttention, setup: Setup, decoding: bool) -> CacheSources:
        window = _window(sublayer)

        def prompt_rows(inputs: CachedInputs) -> Tensor:
            """Returns where each row goes in `prompts`."""
            lengths = inputs.prompt_lengths
            kept = _kept_lengths(lengths, window)
            to_end = lengths[inputs.prompt] - inputs.rows.position
            is_kept = inputs.rows.real & (to_end <= kept[inputs.prompt])
            rows = (kept.cumsum(0)[inputs.prompt] - to_end).where(is_kept, -1)
            return pad_rows(rows, setup.rows, -1)

        def step_rows(inputs: CachedInputs) -> _StepRows:
            return _StepRows(inputs, window)

        return {_rows_buffer(window): step_rows if decoding else prompt_rows}

    @staticmethod
    def mixed(ctx: AttentionContext) -> str:
        return ctx.attended

    @staticmethod
    def prefill_ops(sublayer: AnyAttention, ctx: AttentionContext, mixing: Op) -> list[Op]:
        def store(cache: KVCache, packed: Tensor, rows: Tensor) -> None:
            cache.prompts[rows] = packed[:, -sublayer.heads.kv_width :]

        if ctx.later is not None:
            return [mixing]
        op = ctx.op(
            "store keys",
            store,
            cache=cache_buffer(ctx.name),
            packed=ctx.packed,
            rows=_rows_buffer(_window(sublayer)),
            writes=[ctx.kv_ready],
            after=mixing.after,
        )
        return [mixing, op]

    @staticmethod
    def decode_op(sublayer: AnyAttention, ctx: AttentionContext) -> Op:
        heads = sublayer.heads

        def attend(cache: KVCache, packed: Tensor, rows: _StepRows, sinks: Tensor | None) -> Tensor:
            cache.own.index_copy_(1, rows.slot, packed[:, None, -heads.kv_width :])
            caches = cache.prompts, cache.own.flatten(0, 1)
            visible = rows.visible(cache.own.shape[1])
            return ctx.setup.kernels.decode_attention(packed, caches, visible, heads, sinks)

        return ctx.op(
            "cached attention",
            attend,
            cache=cache_buffer(ctx.name),
            packed=ctx.packed,
            rows=_rows_buffer(_window(sublayer)),
            sinks=ctx.setup.stored(sublayer.parts().core.sinks),
            writes=[ctx.attended],
            after=[ctx.packed_ready],
        )


class _StepRows:
    """The cached rows that one step writes and reads, in all layers that have one window."""

    def __init__(self, inputs: CachedInputs, window: int | None) -> None:
        assert inputs.cached is not None
        self.live = inputs.rows.real
        self.slot = inputs.cached.view(1)
        self.own_count = inputs.cached + 1
        kept = _kept_lengths(inputs.prompt_lengths, window)
        self.prompt_end = kept.cumsum(0)[inputs.prompt]
        self.prompt_count = kept[inputs.prompt]
        if window is not None:
            self.slot = self.slot % window
            self.own_count = self.own_count.clamp(max=window)
            self.prompt_count = self.prompt_count.minimum(window - self.own_count)
        self._visible: Tensor | None = None

    def visible(self, slots: int) -> Tensor:
        """Returns the kernel's argument, for caches with that many slots in a row of `own`."""
        if self._visible is None:
            end = self.prompt_end
            own = torch.arange(0, len(end) * slots, slots, device=end.device)
            bounds = torch.stack([end - self.prompt_count, end, own, own + self.own_count], 1)
            self._visible = (bounds * self.live[:, None]).int()
        return self._visible


def _window(sublayer: AnyAttention) -> int | None:
    return sublayer.parts().core.window


def _kept_lengths(lengths: Tensor, window: int | None) -> Tensor:
    return lengths if window is None else lengths.clamp(max=window - 1)


def _rows_buffer(window: int | None) -> str:
    return f"cache rows, window {window}"
