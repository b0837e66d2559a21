"""The decoder: an embedding, layers and a head from a family's table, and the engine for them."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..nn.attention import Attention
from ..nn.embedding import Embedding
from ..nn.engine import Engine, EngineResults, GraphsAllowed
from ..nn.experts import Experts
from ..nn.forked_objective import for_rows, takes_forks
from ..nn.hooks import HookPoint, Hooks, hooks_digest
from ..nn.latent_attention import LatentAttention
from ..nn.matrix_view import HOOK_FOR_HEAD
from ..nn.nf4 import quantized_weights, use_nf4
from ..nn.nf4_config import Nf4Config
from ..nn.options import EngineOptions
from ..nn.stack import trial_like
from ..planning.batch import to_device
from ..planning.call import Inputs
from ..planning.sublayer import Sublayer
from ..sharding.device_errors import Messages
from ..sharding.factory import ParameterFactory, allocate_deferred
from ..sharding.ranks import Ranks
from ..sharding.record import holds_experts, placement_of
from ..sharding.sharded_tensor import set_placement
from .family import Family
from .files.source import ModelSource
from .hooked_call import HookedModelCall
from .multimodal import name_in_base
from .token_reader import BatchTensors, ReadOptions, TokenReader

NEEDS_ADAPTER = (
    "weights in nf4 are frozen, so this model needs an adapter to be trained; call add_adapter. "
    "To train only other parts, call requires_grad_(False) and then switch those on"
)


class Layer(nn.ModuleDict):
    """A layer's sublayers in order, by role."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a layer runs only inside its model; call the model")


class Tokens(NamedTuple):
    """A batch that has been checked, and is ready for the engine."""

    inputs: Inputs
    labelled: Tensor  # [batch, sequence]: whether the token has a target
    label_count: Tensor  # of those that have
    error: Tensor  # the tp group's worst error code
    ids: Tensor  # [batch, sequence], with the padding
    hooked: list[HookPoint]  # the modules that have hooks


class Decoder:
    """What every model has, whatever its head does.

    State:
        embedding, layers, head  This rank's shards. They are registered on `module`, the model
                                 that users see, and their placements have transformers' names.
        experts                  Those sublayers of the layers that have a router.
        engine                   Runs them.
        hooks                    Finds the hooks on the layers and on the embedding's matrix.
        input_requires_grad      Whether the tensors that hooks get need a gradient, even behind
                                 frozen weights. A call without hooks has no use for one.
        tied_names               transformers' second name for a tensor, and its first.
        source                   The files that the model came from, which an export carries on.

    The weights are allocated here, and filled by loading.py.
    """

    def __init__(
        self,
        module: nn.Module,
        family: Family,
        config: Any,
        ranks: Ranks,
        dtype: torch.dtype,
        options: EngineOptions,
        error_messages: Messages,
    ) -> None:
        if ranks.pp.size > 1:
            raise ValueError(
                f"a whole model cannot be one of pp={ranks.pp.size} stages; "
                "make each of a dt.nn.Stack"
            )
        self.family = family
        self.config = config
        self.ranks = ranks
        self.source = ModelSource()
        self._error_messages = error_messages

        embedding = family.make_embedding(config)
        assert isinstance(embedding, Embedding)
        self.embedding = embedding
        self.layers = [family.make_layer(config, n) for n in range(config.num_hidden_layers)]
        self.head: Any = family.make_head(config)
        self.experts = [
            each for layer in self.layers for each in layer.values() if isinstance(each, Experts)
        ]
        options.apply_before_binding(self.experts)
        quantization = options.quantization_config
        sharded = options.shard_weights and ranks.dp.size > 1
        self._make_parameters(dtype, deferred=sharded or quantization is not None)

        self.tied_names: dict[str, str] = {}
        if family.vocabulary_head and config.tie_word_embeddings:
            self.head.weight = embedding.weight
            names = family.names
            self.tied_names = {f"{names['head']}.weight": f"{names['embedding']}.weight"}

        if quantization is not None:
            self._quantize(quantization)

        module.embedding = embedding
        layers = nn.ModuleList(Layer(layer) for layer in self.layers)
        module.layers = layers
        module.head = self.head
        self.engine = Engine(module, self._named_layers(), ranks, options, trial_like)
        self.hooks = Hooks(self.engine, self._hook_points(layers))
        self.input_requires_grad = False
        self._refuse_other_hooks()
        self.engine.shard_weights()
        self.update_token_checks()

    @property
    def module(self) -> nn.Module:
        return self.engine.module

    @property
    def sublayers(self) -> list[Sublayer]:
        """All of them in order, from the embedding to the head."""
        return list(self.engine.sublayers.values())

    @property
    def has_experts(self) -> bool:
        return bool(self.experts)

    @property
    def buffers(self) -> list[Tensor]:
        """The sublayers' own: they are saved with the weights, and have no gradient."""
        held = (buffer for each in self.sublayers for buffer in each.buffers(recurse=False))
        return [buffer for buffer in held if placement_of(buffer)]

    @property
    def vocabulary_ends(self) -> dict[str, Any]:
        """The sublayers that have a row for each token, by role."""
        if self.family.vocabulary_head:
            return {"embedding": self.embedding, "head": self.head}
        return {"embedding": self.embedding}

    def update_token_checks(self) -> None:
        """Reads the limits on ids and positions from the config."""
        self._reader = TokenReader(self.config, self.ranks, GraphsAllowed([self.engine]))
        self.engine.add_error_messages({**self._reader.checks.messages, **self._error_messages})

    def read_tokens(
        self,
        given: BatchTensors,
        error: Tensor | None = None,
        digest: Tensor | int = 0,
        *,
        share_prompts: bool = False,
        objective: Hashable | None = None,
        **inputs: Any,
    ) -> Tokens:
        """Checks a batch, and drops its padding.

        `error` is a code that this rank has found already, and `digest` a number for anything else
        that the ranks of a tp group must agree on. `inputs` are further fields of `Inputs`.

        With `share_prompts` the rows may be `SharedRows`. The caller then reads what depends on the
        targets through `put_back_predictions`.
        """
        hooked = self.hooks.find()
        masked = given.attention_mask is not None
        options = ReadOptions(
            digest=hooks_digest(hooked) + (digest if isinstance(digest, int) else 0),
            shares=share_prompts and masked and not hooked and self._can_share_prompts(),
            forking=takes_forks(objective),
        )
        reading = self._reader.read(given, options, digest if isinstance(digest, Tensor) else None)
        by_row = Inputs(
            rows=reading.rows,
            ids=reading.ids,
            targets=reading.targets,
            objective=for_rows(objective, reading.rows),
            **inputs,
        )
        return Tokens(
            inputs=by_row,
            labelled=reading.labelled,
            label_count=reading.label_count,
            error=reading.error if error is None else error.maximum(reading.error),
            ids=reading.padded_ids,
            hooked=hooked,
        )

    def _can_share_prompts(self) -> bool:
        if not self.engine.options.share_prompts or any(each.drops() for each in self.sublayers):
            return False
        inner = (each for layer in self.layers for each in layer.values())
        return all(each.row_wise or isinstance(each, Attention | LatentAttention) for each in inner)

    def run(self, tokens: Tokens, label_count: Tensor | None) -> EngineResults:
        """Runs the forward pass: as one program, or as several if there are hooks."""
        if tokens.hooked:
            results = self._run_hooked(tokens, label_count)
        else:
            results = self.engine.run(tokens.inputs, tokens.error, label_count)
        node = results.outputs[0][0].grad_fn
        if node is not None and self.lacks_adapter():
            node.register_prehook(_refuse_training)  # A call for its values alone is fine.
        return results

    def lacks_adapter(self) -> bool:
        """Whether it is in nf4 and as it was loaded, so that only the norms and ends would train.

        A user who has frozen any of those has chosen what to train.
        """
        if self.engine.options.quantization_config is None or self.engine.adapter_parameters:
            return False
        parameters = {each for sublayer in self.sublayers for each in sublayer.own_parameters()}
        quantized = quantized_weights(parameters)
        return bool(quantized) and all(each.requires_grad for each in parameters - set(quantized))

    def _run_hooked(self, tokens: Tokens, label_count: Tensor | None) -> EngineResults:
        call = HookedModelCall(
            self.hooks,
            tokens.hooked,
            tokens.inputs,
            tokens.error,
            label_count,
            ids=tokens.ids,
            input_requires_grad=self.input_requires_grad,
        )
        return call.run()

    def sum_over_replicas(self, own: Tensor, error: Tensor) -> Tensor:
        """Returns the sum over dp, or NaN after an error.

        Gradients are averaged over dp, so this replica's term counts dp times in them.
        """
        dp = self.ranks.dp
        total = own
        if dp.size > 1:
            total = dp.all_reduce(own.detach().clone()) + (own - own.detach()) * dp.size
        return total.masked_fill(error.bool(), torch.nan)

    def divisor(self, count: Tensor | int) -> Tensor | int:
        """What a summed loss is divided by: `count`, on the device and at least 1."""
        if isinstance(count, Tensor):
            return to_device(count, self.ranks.device).reshape(()).clamp(min=1)
        return max(count, 1)

    def _named_layers(self) -> list[dict[str, Sublayer]]:
        layers = [
            {f"layers.{number}.{role}": sublayer for role, sublayer in layer.items()}
            for number, layer in enumerate(self.layers)
        ]
        return [{"embedding": self.embedding}, *layers, {"head": self.head}]

    def _hook_points(self, layers: nn.ModuleList) -> list[HookPoint]:
        starts = self.engine.layer_starts
        points = [HookPoint("the embedding", self.embedding.vocabulary, 0, 1)]
        for n, layer in enumerate(layers):
            points.append(HookPoint(f"layers.{n}", layer, starts[n + 1], starts[n + 2]))
        return points

    def _refuse_other_hooks(self) -> None:
        self.embedding.hook_instead = "model.get_input_embeddings()"
        for n, layer in enumerate(self.layers):
            for sublayer in layer.values():
                sublayer.hook_instead = f"model.layers[{n}]"
        self.head.hook_instead = HOOK_FOR_HEAD

    def _make_parameters(self, dtype: torch.dtype, deferred: bool) -> None:
        std = self.config.initializer_range
        factory = ParameterFactory(self.ranks, dtype, std, deferred)
        for number, layer in enumerate(self.layers):
            for role, sublayer in layer.items():
                sublayer.bind(factory)
                for tensor in *sublayer.parameters(), *sublayer.buffers():
                    self._rename(tensor, role, self.family.layer_prefix.format(number))
        for role, end in ("embedding", self.embedding), ("head", self.head):
            end.bind(factory)
            for parameter in end.parameters():
                self._rename(parameter, role, prefix="")

    def _quantize(self, config: Nf4Config) -> None:
        """As in transformers, a list of modules to skip takes the place of the head's exemption."""
        sublayers = [sublayer for layer in self.layers for sublayer in layer.values()]
        head_may_be = self.family.vocabulary_head and not self.tied_names
        head_is_open = config.skip is not None or config.stored is not None
        chosen = [*sublayers, self.head] if head_may_be and head_is_open else sublayers
        use_nf4(chosen, config, partial(name_in_base, self.config))
        for sublayer in self.embedding, *sublayers, self.head:
            allocate_deferred(sublayer.parameters())

    def _rename(self, tensor: Tensor, role: str, prefix: str) -> None:
        """Gives a tensor's pieces the names and the layout that transformers has for them."""
        family = self.family
        placement = placement_of(tensor)
        assert placement is not None
        their_names = {}
        offsets = {}  # of each of our tensors, within transformers' tensor
        lengths = Counter[str]()  # of transformers' tensors
        std = placement.std
        for name, length in {piece.name: piece.length for piece in placement.pieces}.items():
            ours = f"{role}.{name}"
            theirs = prefix + family.name_of(role, name)
            their_names[name] = theirs
            offsets[name] = lengths[theirs]
            lengths[theirs] += length
            if ours.rpartition(".")[0] in family.scaled:
                std = placement.std * (2 * len(self.layers)) ** -0.5
            if ours in family.initial_std:
                std = getattr(self.config, family.initial_std[ours])
        pieces = tuple(
            piece._replace(
                name=their_names[piece.name],
                length=lengths[their_names[piece.name]],
                offset=offsets[piece.name] + piece.offset,
            )
            for piece in placement.pieces
        )
        if holds_experts(tensor):
            transposed = family.transposed_experts
        else:
            transposed = family.transposed and bool(prefix) and tensor.ndim == 2
        set_placement(tensor, replace(placement, pieces=pieces, transposed=transposed, std=std))


def _refuse_training(_: Any) -> None:
    raise RuntimeError(NEEDS_ADAPTER)


def check_ids(name: str, ids: Tensor, shape: torch.Size) -> None:
    if ids.ndim != 2 or ids.is_floating_point() or ids.shape != shape:
        raise ValueError(
            f"{name} is {ids.dtype} {list(ids.shape)}; it must be integers, [batch, sequence]"
        )


def check_unsupported(use_cache: bool | None, return_dict: bool | None) -> None:
    """Refuses any but the usual values of two of transformers' keywords, which trainers pass."""
    if use_cache:
        raise ValueError(f"use_cache={use_cache!r} is not supported; leave it out")
    if return_dict is False:
        raise ValueError("return_dict=False is not supported; leave it out")
