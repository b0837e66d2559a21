"""What a family's table holds, and how it becomes sublayers. The tables are in tables/."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

from ..planning.sublayer import Sublayer

# A sublayer's keywords. Each is a constant, or a function of the config and the layer's number.
Options = Mapping[str, Any]


@dataclass(frozen=True)
class Setting:
    """An option that is a field of the config, as it stands."""

    name: str

    def __call__(self, config: Any, layer: int) -> Any:
        return getattr(config, self.name, None)


@dataclass(frozen=True)
class Block:
    """How to make one kind of sublayer: `kind(hidden_size, **options)`.

    `role` is its name in a layer, as in `model.layers[0]["mlp"]`, and begins its entries in
    `Family.names`. Blocks that stand in for each other, as experts do for an MLP, share a role.
    """

    kind: Callable[..., Sublayer]
    role: str
    options: Options

    def make(self, config: Any, shared: Options, layer: int = 0) -> Sublayer:
        """Makes the sublayer. `shared` are the options that it has in common with others."""
        options = {**shared, **self.options}
        values = {
            name: option(config, layer) if callable(option) else option
            for name, option in options.items()
        }
        try:
            for name in _needed_arguments(self.kind):
                if name in values and values[name] is None:
                    raise ValueError(f"the config has {name}=None, and this model needs a value")
            return self.kind(config.hidden_size, **values)
        except ValueError as error:
            raise ValueError(_in_the_configs_words(str(error), options)) from None


@cache
def _needed_arguments(kind: Callable[..., Sublayer]) -> list[str]:
    parameters = inspect.signature(kind).parameters
    return [name for name, each in parameters.items() if each.default is each.empty]


def _in_the_configs_words(message: str, options: Options) -> str:
    """Replaces each "option=" by the name of the setting that it was read from."""
    fields = {name: each.name for name, each in options.items() if isinstance(each, Setting)}
    return re.sub(r"\w+(?==)", lambda name: fields.get(name[0], name[0]), message)


@dataclass(frozen=True, kw_only=True)
class Family:
    """A family of models, as a table."""

    # transformers' class.
    architecture: str
    # From our name for a module, "role.part", to transformers'. Several of ours may lie end to
    # end in one of theirs.
    names: Mapping[str, str]
    # The kinds of sublayer, by name. Every family has an "embedding" and a "head".
    blocks: Mapping[str, Block]
    # The names of a layer's blocks, in order, given the config and the layer's number.
    sublayers: Callable[[Any, int], Sequence[str]]
    # Options of the head and of every sublayer of the layers.
    norms: Options
    # Options of every sublayer of the layers.
    layers: Options = field(default_factory=dict)
    # Whole names, for the tensors whose own name differs too, and not only their module's.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    # Settings of the config for which we support one value only, or a tuple of values.
    required: Mapping[str, Any] = field(default_factory=dict)
    # Settings that the config's `per_layer_config` may change.
    per_layer: tuple[str, ...] = ()
    # Whether transformers adds the experts' balancing loss when it returns the router logits.
    aux_loss: bool = True
    # Whether what transformers returns as the router logits is their softmax.
    returns_probabilities: bool = False
    # Whether the head has a row for each token, so that it can be tied and resized.
    vocabulary_head: bool = True
    # peft's name for what the head does.
    task_type: str = "CAUSAL_LM"
    # The prefix that some checkpoints leave out.
    base: str = "model."
    layer_prefix: str = "model.layers.{}."
    # The targets of a LoraConfig that names none.
    lora_targets: tuple[str, ...] = ("q_proj", "v_proj")
    # Whether the layers' matrices are stored [in, out].
    transposed: bool = False
    # Whether the experts' are, both in the files and in transformers' model.
    transposed_experts: bool = False
    # The tensors that start random in their own way, with the setting that has their deviation.
    initial_std: Mapping[str, str] = field(default_factory=dict)
    # The modules whose initial values are smaller by sqrt(2 * layers).
    scaled: tuple[str, ...] = ()
    # Endings of stored tensors that are not weights.
    ignored: tuple[str, ...] = ("rotary_emb.inv_freq",)
    # Parts of names that are others in the files.
    stored_as: Mapping[str, str] = field(default_factory=dict)
    # The names of gate, up and down, where the files have a matrix for each expert.
    per_expert: tuple[str, ...] = ()

    def but(self, architecture: str, **changes: Any) -> Self:
        """Returns a family like this one.

        A `Block` is added under its keyword. A mapping updates the options of the block with that
        name, or else the field. Any other value replaces the field.
        """
        blocks = dict(self.blocks)
        fields: dict[str, Any] = {}
        for name, value in changes.items():
            if isinstance(value, Block):
                blocks[name] = value
            elif name in blocks:
                blocks[name] = replace(blocks[name], options={**blocks[name].options, **value})
            elif isinstance(value, Mapping):
                fields[name] = {**getattr(self, name), **value}
            else:
                fields[name] = value
        return replace(self, architecture=architecture, blocks=blocks, **fields)

    def owns(self, name: str) -> bool:
        """Whether a tensor of that name is the model's own, and not one that a user attached."""
        return name.startswith((self.base, f"{self.names['head']}."))

    def name_of(self, role: str, name: str) -> str:
        """Returns transformers' name for a sublayer's tensor, without the layer's prefix."""
        ours = f"{role}.{name}"
        if ours in self.tensor_names:
            return self.tensor_names[ours]
        module, _, ending = ours.rpartition(".")
        if name.startswith("experts."):  # Stacked experts are parameters, and not modules.
            return self.names[module] + ("_bias" if ending == "bias" else "")
        return f"{self.names[module]}.{ending}"

    def reads(self, setting: str) -> bool:
        """Whether a block takes that field of the config as an option."""
        return any(Setting(setting) in block.options.values() for block in self.blocks.values())

    def make_embedding(self, config: Any) -> Sublayer:
        return self.blocks["embedding"].make(config, {})

    def make_layer(self, config: Any, number: int) -> dict[str, Sublayer]:
        """Returns the layer's sublayers in order, by role."""
        blocks = [self.blocks[name] for name in self.sublayers(config, number)]
        shared = {**self.norms, **self.layers}
        return {block.role: block.make(config, shared, number) for block in blocks}

    def make_head(self, config: Any) -> Sublayer:
        return self.blocks["head"].make(config, self.norms)
