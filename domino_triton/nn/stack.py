"""A stack of sublayers, for use inside one's own model."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..graphs.small import SmallGraph
from ..planning.batch import Batch
from ..planning.call import Inputs
from ..planning.rows import Rows
from ..planning.sublayer import Sublayer
from ..scheduler.capturing import bound_for_a_graph
from ..sharding.consistency import digest, gather_samples, unlike_samples
from ..sharding.factory import ParameterFactory, allocate_deferred, initialise
from ..sharding.module import ShardedModule
from ..sharding.ranks import Mesh, Ranks, ranks_of
from ..sharding.stage_trial import in_uninitialised_trial
from ..sharding.store_vote import StoreVote
from ..tuning.plans import TrialLayers
from .balance import balancing_loss, expert_usage, move_selection_biases
from .ends import STREAM_DTYPES, StackInput, StackOutput
from .engine import Engine, FromEngine, GraphsAllowed
from .experts import Experts
from .hooks import HookedCall, HookPoint, Hooks, hooks_digest
from .nf4 import quantized_weights, use_nf4
from .nf4_config import Nf4Config
from .options import EngineOptions

TRIAL_SUBLAYERS = 8


class Stack(ShardedModule):
    """Pre-norm residual sublayers, run with their collectives hidden. It has no final norm.

    The weights of all but `Custom` start from `seed`, by default drawn from torch's generator,
    and are the same at any tp. `options` are those of `EngineOptions`.
    """

    overlap = FromEngine()
    recompute = FromEngine()
    offload = FromEngine()
    partial_sums = FromEngine()
    precision = FromEngine()
    graphs = FromEngine()
    program = FromEngine()

    def __init__(
        self,
        sublayers: Sequence[Sublayer],
        mesh: Mesh,
        *,
        dtype: torch.dtype = torch.float32,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        ranks = ranks_of(mesh)
        super().__init__(ranks)
        if "share_prompts" in options:
            raise TypeError("share_prompts is an option of models; a stack has no ids to compare")
        engine_options = EngineOptions(**options)
        sublayers = list(sublayers)
        self.layers = nn.ModuleList(sublayers)
        self.hidden = _hidden_size(sublayers)

        engine_options.apply_before_binding(sublayers)
        if seed is None:
            seed = ranks.common_seed()
        quantization = engine_options.quantization_config
        factory = ParameterFactory(ranks, dtype, deferred=quantization is not None)
        named = {f"layers.{number}": sublayer for number, sublayer in enumerate(sublayers)}
        for name, sublayer in named.items():
            sublayer.bind(factory)
            if quantization is not None:
                use_nf4([sublayer], quantization, f"{name}.{{}}".format)
                allocate_deferred(sublayer.parameters())
            for parameter in sublayer.parameters(recurse=False):
                initialise(parameter, seed, name)

        first: dict[str, Sublayer] = {"entry": StackInput(self.hidden)}
        last: dict[str, Sublayer] = {"exit": StackOutput(self.hidden)}
        self.engine = Engine(self, [first, named, last], ranks, engine_options, trial_like)
        points = [HookPoint(name, named[name], n, n + 1) for n, name in enumerate(named, start=1)]
        self._hooks = Hooks(self.engine, points)
        self._latest_rows: Rows | None = None
        self._judging: SmallGraph[Tensor] = SmallGraph(ranks, GraphsAllowed([self.engine]))
        self.engine.shard_weights()

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        dropout_key: Tensor | int | None = None,
        first_row: Tensor | int | None = None,
        return_aux_loss: bool = False,
        return_expert_counts: bool = False,
    ) -> Any:
        """Takes and returns [batch, sequence, hidden], the same on every tp rank.

        Padding comes out as zeros. With `return_aux_loss` or `return_expert_counts` the result is
        a tuple, which goes on with the `Experts`' balancing loss on these tokens, and then with
        how many chose each expert, as [`Experts` sublayers, experts].
        """
        if return_aux_loss or return_expert_counts:
            self._experts("return_aux_loss" if return_aux_loss else "return_expert_counts")
        self._check_input(x)
        if in_uninitialised_trial():
            # A pipeline's trial on uninitialised memory, which would be refused as a bad batch.
            x = x.masked_fill(x.new_ones((), dtype=torch.bool), 0)
            attention_mask = None
            position_ids = None
        rows = None
        in_graph = bound_for_a_graph()
        if attention_mask is None and position_ids is None and not in_graph:
            rows = self._whole_rows(x)
        batch = rows.batch if rows else Batch.of(x.shape, attention_mask, position_ids, x.device)
        count = None if attention_mask is None or in_graph else int(attention_mask.count_nonzero())
        hooked = self._hooks.find()
        error, count = self._check_batch(x, batch, count, hooks_digest(hooked))
        rows = rows or Rows.of(batch, count)
        inputs = Inputs(rows=rows, x=rows.take(x), dropout_key=dropout_key, first_row=first_row)
        if hooked:
            results = HookedCall(self._hooks, hooked, inputs, error).run()
        else:
            results = self.engine.run(inputs, error)
        y = rows.put_back(results.outputs[0])
        if not (return_aux_loss or return_expert_counts):
            return y
        usage = expert_usage(results.side_outputs)
        loss = [balancing_loss(usage)] if return_aux_loss else []
        counts = [usage[:, 1].detach()] if return_expert_counts else []
        return y, *loss, *counts

    def update_selection_bias(self, counts: Tensor, rate: float = 1e-3) -> None:
        """Moves each selection bias by `rate` towards an even load. Every rank calls it."""
        move_selection_biases(self._experts("update_selection_bias"), counts, rate, self.ranks)

    def no_sync(self) -> Any:
        """A context in which gradients stay on this dp rank, until a backward pass outside it."""
        return self.engine.no_sync()

    def finish_pending(self) -> None:
        super().finish_pending()
        self.engine.errors.check()

    def make_room(self) -> None:
        self.engine.make_room()

    def graph_state(self) -> tuple[Any, ...]:
        return self.engine.graph_state(), self._hooks.graph_state()

    def _experts(self, asker: str) -> list[Experts]:
        """Returns the `Experts` sublayers, whose statistics must fit one tensor."""
        layers = [each for each in self.layers if isinstance(each, Experts)]
        counts = {each.experts for each in layers}
        if len(counts) != 1:
            raise ValueError(
                f"{asker} needs Experts that all have one count, and these have {sorted(counts)}"
            )
        return layers

    def _check_input(self, x: Tensor) -> None:
        if x.ndim != 3 or x.shape[2] != self.hidden:
            raise ValueError(f"x is {list(x.shape)}, not [batch, sequence, {self.hidden}]")
        device = self.ranks.device
        if x.device != device or x.dtype not in STREAM_DTYPES:
            raise ValueError(
                f"x is {x.dtype} on {x.device}; it must be fp32, bf16 or fp16 on {device}"
            )

    def _check_batch(
        self,
        x: Tensor,
        batch: Batch,
        count: int | None,
        hooked: int,
    ) -> tuple[Tensor | None, int | None]:
        """Returns the tp group's worst error code, and any largest count of real tokens."""
        error = batch.holes() if batch.masked else None
        if self.ranks.tp.size == 1:
            return error, count
        layout: Tensor | int = batch.shape_number + hooked
        if batch.masked or batch.packed:
            layout = layout + digest(batch.position + batch.real)
        vote = None if count is None else StoreVote(self.ranks.tp, x.device, count)
        own_count = batch.padded_size if count is None else count
        everyone = gather_samples(self.ranks.tp, x, layout, own_count)
        if vote is not None and not vote.agreed():
            count = int(everyone[:, 1].max())
        mismatch = self._judging.run(unlike_samples, everyone)
        return mismatch if error is None else error.maximum(mismatch), count

    def _whole_rows(self, x: Tensor) -> Rows:
        """Returns the rows of a batch with no mask or positions, which follow from its shape."""
        rows = self._latest_rows
        if rows is None or rows.batch.shape != x.shape[:2]:
            with torch.inference_mode(False):
                rows = Rows.of(Batch.of(x.shape, None, None, x.device), None).prepared()
        self._latest_rows = rows
        return rows


def _hidden_size(sublayers: Sequence[Sublayer]) -> int:
    for sublayer in sublayers:
        if not isinstance(sublayer, Sublayer):
            raise TypeError(
                f"a {type(sublayer).__name__} is not a sublayer; wrap it in dt.nn.Custom"
            )
    sizes = {sublayer.hidden for sublayer in sublayers}
    if len(sizes) != 1:
        raise ValueError(
            f"a stack needs sublayers of one hidden size, and these have {sorted(sizes)}"
        )
    return sizes.pop()


def trial_like(sublayers: Sequence[Sublayer], precision: str | None) -> TrialLayers | None:
    """Tells the tuner how to build stacks like a few of these sublayers."""
    recipes = [(type(each), each.options) for each in sublayers if each.options]
    if not recipes:
        return None
    recipes = recipes[_most_typical([kind for kind, _ in recipes])]

    # In 16 bits and with their gradients, they might not fit beside a model in nf4.
    in_nf4 = any(quantized_weights(each.parameters()) for each in sublayers)

    def build(ranks: Ranks, dtype: torch.dtype, recompute: str | None) -> Stack:
        return Stack(
            [kind(**options) for kind, options in recipes],
            ranks,
            dtype=dtype,
            seed=0,
            recompute=recompute,
            precision=precision,
            quantization_config=Nf4Config(double=True) if in_nf4 else None,
        )

    shapes = [options | {"nf4": True} if in_nf4 else options for _, options in recipes]
    return TrialLayers(shapes=shapes, precision=precision, build=build)


def _most_typical(kinds: Sequence[type]) -> slice:
    """Returns the first run of sublayers that has the most kinds, in shares nearest the model's."""
    totals = Counter(kinds)

    def distance(run: slice) -> tuple[int, int]:
        counts = Counter(kinds[run])
        gaps = (counts[kind] * len(kinds) - totals[kind] * counts.total() for kind in totals)
        return len(totals) - len(counts), sum(map(abs, gaps))

    last_start = max(len(kinds) - TRIAL_SUBLAYERS, 0)
    starts = range(0, last_start + 1, 2)  # A layer is usually a pair.
    return min((slice(start, start + TRIAL_SUBLAYERS) for start in starts), key=distance)
