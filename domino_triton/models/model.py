"""A model as users and trainers see it: a decoder, behind transformers' and peft's methods.

Each method here only calls a function that does the work. A head is a subclass with a `forward`;
see causal_lm.py and sequence_classifier.py.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..nn.engine import Engine, FromEngine
from ..nn.options import EngineOptions
from ..sharding.device_errors import Messages
from ..sharding.module import ShardedModule
from ..sharding.ranks import Ranks
from . import balancing, peft_methods, transformers_methods
from .adapters.adapter import Adapter
from .decoder import Decoder
from .dequantizing import dequantize
from .families import family_of
from .family import Family
from .lone_rank import refuse_if_alone
from .media import refuse_media_inputs
from .resizing import resize_vocabulary


class Model(ShardedModule):
    """A whole model, from `dt.from_pretrained`, `dt.from_config` or `dt.from_transformers`.

    Its children are the decoder's `embedding`, `layers` and `head`, any adapter as `peft`, and
    whatever a user attaches (see attached.py). Every rank calls each method that reads or changes
    weights.
    """

    main_input_name = "input_ids"
    input_modalities = "text"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True

    overlap = FromEngine()
    recompute = FromEngine()
    offload = FromEngine()
    partial_sums = FromEngine()
    precision = FromEngine()
    graphs = FromEngine()
    share_prompts = FromEngine()
    program = FromEngine()

    def __init__(
        self,
        config: Any,
        ranks: Ranks,
        dtype: torch.dtype,
        options: EngineOptions,
    ) -> None:
        super().__init__(ranks)
        family = self.family_of(config)
        messages = self.error_messages(config)
        self.decoder = Decoder(self, family, config, ranks, dtype, options, messages)
        self.model_tags: list[str] | None = None

    def __call__(self, *positional: Any, **inputs: Any) -> Any:
        refuse_if_alone(self.ranks)
        refuse_media_inputs(inputs)
        return super().__call__(*positional, **inputs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._check_attachment(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if module is not None:
            self._check_attachment(name, module)
        super().add_module(name, module)

    def _check_attachment(self, name: str, module: nn.Module) -> None:
        """Refuses a name under which a user's module would hide, or be hidden by, one of ours."""
        taken = name in ("decoder", "ranks") or hasattr(type(self), name)
        if taken or (name == "peft" and not isinstance(module, Adapter)):
            raise AttributeError(f"a model has its own {name}; give the module another name")
        if not hasattr(self, "decoder"):  # The decoder is adding its own modules.
            return
        families = (self.decoder.family, family_of(self.config))
        if any(family.owns(f"{name}.") for family in families):
            parameters = set(module.parameters())
            is_alias = bool(parameters) and parameters <= self.prenamed_tensors()
            if not is_alias:
                raise AttributeError(
                    f"in a save, {name} names tensors of the model's own; "
                    "give the module another name"
                )

    # What a head defines, beside `forward`.

    chosen_by: str | None = None  # the keyword of `from_pretrained` that asks for it

    @classmethod
    def choose(cls, config: Any) -> None:
        """Notes this head in the config, so that checkpoints and exports have it too."""
        architecture = cls.family_of(config).architecture
        config.architectures = list(dict.fromkeys([*(config.architectures or ()), architecture]))

    @classmethod
    def family_of(cls, config: Any) -> Family:
        """Returns the config's table, with this head's block and names in it."""
        return family_of(config)

    @classmethod
    def error_messages(cls, config: Any) -> Messages:
        """Returns the words for the errors that this head finds on the device."""
        return {}

    # The engine and the shards.

    @property
    def engine(self) -> Engine:
        return self.decoder.engine

    @property
    def tied_names(self) -> dict[str, str]:
        return self.decoder.tied_names

    def prenamed_tensors(self) -> set[Tensor]:
        """The tensors whose placements have transformers' names, in place of their paths here."""
        return {*peft_methods.base_and_adapter_parameters(self.decoder), *self.decoder.buffers}

    def no_sync(self) -> AbstractContextManager[None]:
        """A context in which gradients stay on this dp rank, until a backward pass outside it."""
        return self.engine.no_sync()

    def finish_pending(self) -> None:
        refuse_if_alone(self.ranks)
        super().finish_pending()
        self.engine.errors.check()

    def make_room(self) -> None:
        self.engine.make_room()

    def graph_state(self) -> tuple[Any, ...]:
        return self.engine.graph_state(), self.decoder.hooks.graph_state()

    def stream_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields full weights on the device, with transformers' names and any adapter merged in.

        Every rank takes all of them, since each is gathered as it is asked for.
        """
        self.finish_pending()
        self.make_room()
        yield from transformers_methods.stream_weights(self.decoder)

    def update_selection_bias(self, counts: Tensor, rate: float = 1e-3) -> None:
        """Balances the experts as DeepSeek-V3 does. Every rank calls it, after a step's backward.

        `counts` is the sum of that step's `expert_counts`. The bias of an expert that had fewer
        tokens than the mean, over all dp replicas, rises by `rate`, and that of a busier one falls.
        """
        balancing.update_selection_bias(self.decoder, counts, rate)

    # As in transformers.

    @property
    def config(self) -> Any:
        return self.decoder.config

    @config.setter
    def config(self, config: Any) -> None:
        self.decoder.config = config

    @property
    def generation_config(self) -> Any:
        return self.decoder.source.generation_config(self.config)

    @generation_config.setter
    def generation_config(self, generation_config: Any) -> None:
        self.decoder.source.set_generation_config(generation_config)

    @property
    def device(self) -> torch.device:
        return self.decoder.embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.embedding.weight.dtype

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def name_or_path(self) -> str:
        return self.config.name_or_path

    @property
    def loss_type(self) -> str | None:
        return transformers_methods.loss_type(self.decoder.family)

    @property
    def is_loaded_in_4bit(self) -> bool:
        return self.engine.options.quantization_config is not None

    def dequantize(self) -> Self:
        """Expands any weights that are in nf4 to the model's type, in place."""
        dequantize(self.decoder)
        return self

    def can_generate(self) -> bool:
        return self.decoder.family.vocabulary_head

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embedding.vocabulary

    def get_output_embeddings(self) -> nn.Module | None:
        head = self.decoder.vocabulary_ends.get("head")
        return None if head is None else head.vocabulary

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Counts the whole model's parameters, and not only this rank's."""
        return transformers_methods.count_parameters(
            self.decoder,
            only_trainable,
            exclude_embeddings,
        )

    def add_model_tags(self, tags: list[str] | str) -> None:
        new = [tags] if isinstance(tags, str) else tags
        self.model_tags = list(dict.fromkeys([*(self.model_tags or ()), *new]))

    def enable_input_require_grads(self) -> None:
        """Gives the tensors that hooks get a gradient, even behind a frozen embedding.

        Recomputation here reaches an adapter without it, so a model without hooks ignores it.
        """
        self.decoder.input_requires_grad = True

    def disable_input_require_grads(self) -> None:
        self.decoder.input_requires_grad = False

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: dict[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """Sets `recompute="sublayers"`, under either `use_reentrant`, and can set `offload`."""
        options = {"every_n_layers": every_n_layers, "offload": offload}
        options |= gradient_checkpointing_kwargs or {}
        transformers_methods.check_checkpointing(options)
        self.recompute = "sublayers"
        if options["offload"]:
            self.offload = True

    def gradient_checkpointing_disable(self) -> None:
        self.recompute = None

    @property
    def is_gradient_checkpointing(self) -> bool:
        return self.recompute == "sublayers"

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> nn.Module:
        """Gives the vocabulary another size. Call it before there is an adapter or an optimizer."""
        resize_vocabulary(self.decoder, new_num_tokens, pad_to_multiple_of, mean_resizing)
        return self.get_input_embeddings()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads, or with an adapter, one that peft loads."""
        transformers_methods.save_pretrained(self.decoder, folder)

    # As in peft.

    @property
    def adapter(self) -> Adapter | None:
        return peft_methods.adapter_of(self.decoder)

    def add_adapter(self, config: Any) -> None:
        """Freezes the base, and adds LoRA as a `peft.LoraConfig` says."""
        peft_methods.add_adapter(self.decoder, config)

    def load_adapter(
        self,
        folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
    ) -> None:
        """Freezes the base, and adds a trainable adapter from peft's folder or the hub."""
        peft_methods.load_adapter(self.decoder, folder, revision, token)

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        """Counts the whole model's trainable parameters, and all of them."""
        return self.num_parameters(only_trainable=True), self.num_parameters()

    def print_trainable_parameters(self) -> None:
        """Prints those counts on the model's first rank, in peft's format."""
        trainable, total = self.get_nb_trainable_parameters()
        if self.ranks.tp.rank == 0 and self.ranks.dp.rank == 0:
            counts = f"trainable params: {trainable:,} || all params: {total:,}"
            print(f"{counts} || trainable%: {100 * trainable / total:.4f}")

    def disable_adapter(self) -> AbstractContextManager[None]:
        """A context in which calls are the base model's, and give the adapter no gradient."""
        return peft_methods.disable_adapter(self.decoder)

    def merge_and_unload(self) -> Self:
        """Adds the adapter into the weights, in place. As in peft, they stay frozen."""
        peft_methods.merge_adapter(self.decoder)
        return self
