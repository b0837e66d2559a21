"""peft's `trainable_token_indices`: puts trainable rows on a model, and merges them in."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...nn.embedding import Embedding
from ...nn.lm_head import LMHead
from ...nn.token_rows import ChosenTokens
from ...sharding.factory import ParameterFactory
from ...sharding.placement import Placement, split_evenly
from ...sharding.record import placement_of
from ...sharding.sharded_tensor import copy_of_parameter, store_tp_shard, tp_shard
from ..attached import with_names
from ..decoder import Decoder
from ..multimodal import name_in_base
from .lora_settings import LoraSettings

# What follows a module's name in peft's files: for the trained rows, and before the frozen
# matrix's ".weight".
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
BASE_LAYER = ".token_adapter.base_layer"

End = Embedding | LMHead


def _token_ids(decoder: Decoder, settings: LoraSettings, tied: bool) -> dict[str, list[int]]:
    """Returns the checked ids for "embedding" and "head", where the settings name them."""
    config = decoder.config
    names = decoder.family.names
    modules = {role: name_in_base(config, names[role]) for role in decoder.vocabulary_ends}
    ids = settings.token_ids(modules)
    kept_tied = tied and settings.ensure_weight_tying
    for role, tokens in ids.items():
        if max(tokens) >= config.vocab_size:
            raise ValueError(
                f"trainable_token_indices has {max(tokens)}, but this model has "
                f"{config.vocab_size} tokens; call resize_token_embeddings first"
            )
        same_weight = modules.values() if kept_tied else [modules[role]]
        if any(map(settings.saves, same_weight)):
            raise ValueError(
                f"modules_to_save trains all of {modules[role]}, and trainable_token_indices "
                "only some rows; leave it out of one of them"
            )
    if kept_tied and len(ids) == 2 and ids["embedding"] != ids["head"]:
        raise ValueError(
            "ensure_weight_tying needs the same trainable_token_indices "
            "for the embedding and the head"
        )
    return ids


class TrainableTokens:
    """The embedding's and the head's trainable rows, of which there may be none.

    Making one checks the settings, and `attach` then changes the model.

    State:
        ids      The tokens of each end that has any. Once attached, that end holds their rows as
                 `token_rows`, [tokens, hidden] in fp32, and every tp rank holds all of them.
        shared   Whether both ends use one parameter. As in peft, a tied head does, unless it is
                 given other tokens or is in `modules_to_save`, which makes it a copy.
        modules  transformers' name for each end.
    """

    def __init__(self, decoder: Decoder, settings: LoraSettings) -> None:
        self.ranks = decoder.ranks
        self.embedding = decoder.embedding
        self.head = decoder.head
        self.modules: dict[End, str] = {
            decoder.embedding: decoder.family.names["embedding"],
            decoder.head: decoder.family.names["head"],
        }
        tied = decoder.head.weight is decoder.embedding.weight
        ids = _token_ids(decoder, settings, tied)
        self.shared = (
            tied
            and "embedding" in ids
            and ids.get("head", ids["embedding"]) == ids["embedding"]
            and not settings.saves(self.modules[decoder.head])
        )
        if self.shared:
            ids["head"] = ids["embedding"]
        self.ids: dict[End, list[int]] = {
            getattr(decoder, role): tokens for role, tokens in ids.items()
        }

    def attach(self, factory: ParameterFactory) -> list[Tensor]:
        """Gives the ends their rows, and returns the new parameters, which are not yet filled."""
        parameters: list[Tensor] = []
        for end, ids in self.ids.items():
            own = split_evenly(end.size, factory.size, "vocabulary entries")[factory.rank]
            end.chosen = ChosenTokens(ids, own, factory.device)
            if not (self.shared and parameters):
                piece = factory.whole(self.modules[end] + TOKEN_ROWS, len(ids))
                parameters.append(factory.matrix([piece], end.hidden, replicated=True))
            end.token_rows = parameters[-1]
        return parameters

    def _attached(self) -> Iterator[tuple[End, ChosenTokens, Tensor]]:
        for end in self.ids:
            assert end.chosen is not None
            assert end.token_rows is not None
            yield end, end.chosen, end.token_rows

    @torch.no_grad()
    def initialise(self) -> None:
        """Starts the rows as the model's own. Every tp rank calls it."""
        for end, chosen, token_rows in self._attached():
            own_rows = chosen.frozen_rows(tp_shard(end.weight))
            store_tp_shard(token_rows, self.ranks.tp.all_reduce(own_rows))

    @torch.no_grad()
    def moved(self) -> list[Tensor]:
        """Returns for each matrix whether the trained rows differ from this rank's frozen ones."""
        return [(self._merged(end) != tp_shard(end.weight)).any() for end in self.ids]

    @torch.no_grad()
    def _merged(self, end: End) -> Tensor:
        if end.chosen is None or end.token_rows is None:
            return tp_shard(end.weight)
        return end.chosen.replaced(tp_shard(end.weight), tp_shard(end.token_rows))

    def _unties(self) -> bool:
        """Whether the embedding and the head have one weight, but put different rows into it."""
        return bool(self.ids) and not self.shared and self.head.weight is self.embedding.weight

    def _head_placement(self) -> Placement:
        placement = placement_of(self.head.weight)
        assert placement is not None
        return with_names(placement, [f"{self.modules[self.head]}.weight"])

    def merged(self, parameter: Tensor, placement: Placement) -> Iterator[tuple[Tensor, Placement]]:
        """Yields what any parameter becomes in `merge`. A tied weight may become two."""
        if parameter is self.embedding.weight:
            yield self._merged(self.embedding), placement
            if self._unties():
                yield self._merged(self.head), self._head_placement()
        elif parameter is self.head.weight:
            yield self._merged(self.head), placement
        else:
            yield parameter, placement

    @torch.no_grad()
    def merge(self, decoder: Decoder) -> None:
        if self._unties():
            self.head.weight = copy_of_parameter(self.head.weight, self._head_placement())
            decoder.tied_names = {}
        for end in self.ids:
            store_tp_shard(end.weight, self._merged(end))
        self.remove()

    def remove(self) -> None:
        for end in self.ids:
            end.chosen = None
            end.token_rows = None

    def stored_name(self, name: str) -> str:
        """Returns peft's name for a tensor. A matrix with trained rows is in a wrapper there."""
        for end in self.ids:
            if name == f"{self.modules[end]}.weight":
                return f"{self.modules[end]}{BASE_LAYER}.weight"
        return name

    def aliases(self) -> list[str]:
        """Returns the second name under which peft may store shared rows."""
        return [self.modules[self.head] + TOKEN_ROWS] if self.shared else []
