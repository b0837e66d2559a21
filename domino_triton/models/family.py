"""What a family's table holds, and how it becomes sublayers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

from ..nn.attention import Attention
from ..nn.embedding import Embedding
from ..nn.experts import Experts
from ..nn.lm_head import LMHead
from ..nn.mlp import MLP

T = TypeVar("T")
Options = Mapping[
    str, Any
]  # of a sublayer: each a constant, or a function of the config and the layer's number


@dataclass(frozen=True)
class Setting:
    """An option that is a field of the config, as it stands."""

    name: str

    def __call__(self, config: Any, layer: int) -> Any:
        return getattr(config, self.name, None)


class Parts(NamedTuple):
    embedding: Embedding
    layers: list[tuple[Attention, MLP | Experts]]
    head: LMHead


def _make(kind: Callable[..., T], options: Options, config: Any, layer: int = 0) -> T:
    values = {
        name: option(config, layer) if callable(option) else option
        for name, option in options.items()
    }
    try:
        return kind(config.hidden_size, **values)
    except ValueError as error:
        theirs = {
            name: option.name for name, option in options.items() if isinstance(option, Setting)
        }
        raise ValueError(
            re.sub(r"\w+(?==)", lambda name: theirs.get(name[0], name[0]), str(error))
        ) from None


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    names: Mapping[
        str, str
    ]  # ours, less ".weight" or ".bias", to transformers'; several may lie end to end in one
    embedding: Options
    norms: Options  # of every sublayer and the head
    layers: Options = field(default_factory=dict)  # of every sublayer
    attention: Options
    mlp: Options
    experts: Options = field(default_factory=dict)
    sparse: Callable[[Any, int], bool] = lambda config, layer: (
        False
    )  # whether a layer has experts in place of the MLP
    head: Options
    required: Mapping[str, Any] = field(
        default_factory=dict
    )  # settings of which we have one value only

    base: str = "model."  # the prefix that some checkpoints leave out
    layer: str = "model.layers.{}."
    lora_targets: tuple[str, ...] = ("q_proj", "v_proj")  # when a LoraConfig names none
    transposed: bool = False  # the layers' matrices are stored [in, out]
    scaled: tuple[str, ...] = ()  # these start 1 / sqrt(2 * layers) smaller
    ignored: tuple[str, ...] = (
        "rotary_emb.inv_freq",
    )  # endings of stored tensors that are not weights
    stored_as: Mapping[str, str] = field(
        default_factory=dict
    )  # parts of names that are others in the files
    per_expert: tuple[
        str, ...
    ] = ()  # gate, up and down, where the files have a matrix for each expert

    def but(self, architecture: str, **changes: Any) -> Self:
        """Another family, whose mappings are these with some entries changed or added."""
        for name, value in changes.items():
            if isinstance(value, Mapping):
                changes[name] = {**getattr(self, name), **value}
        return replace(self, architecture=architecture, **changes)

    def _layer(self, config: Any, number: int) -> tuple[Attention, MLP | Experts]:
        common, sparse = {**self.norms, **self.layers}, self.sparse(config, number)
        kind: Callable[..., MLP | Experts] = Experts if sparse else MLP
        return (
            _make(Attention, {**common, **self.attention}, config, number),
            _make(kind, {**common, **(self.experts if sparse else self.mlp)}, config, number),
        )

    def build(self, config: Any) -> Parts:
        return Parts(
            embedding=_make(Embedding, self.embedding, config),
            layers=[self._layer(config, number) for number in range(config.num_hidden_layers)],
            head=_make(LMHead, {**self.norms, **self.head}, config),
        )
