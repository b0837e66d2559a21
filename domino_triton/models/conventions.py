"""The attributes and methods that trainers expect of a transformers model."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..nn.embedding import Embedding
from ..nn.lm_head import LMHead
from ..nn.planned import PlannedModule
from ..sharding.full_tensors import placements
from .family import Family
from .hub import GENERATION
from .model_folder import Origin
from .tokenizer_files import has_vocabulary, tokenizer_among

_CHECKPOINTING = [
    *(("use_reentrant", True), ("use_reentrant", False), ("preserve_rng_state", True)),
    *(("every_n_layers", 1), ("offload", False)),
]


class LikeTransformers(PlannedModule):
    main_input_name, input_modalities = "input_ids", "text"
    supports_gradient_checkpointing = accepts_loss_kwargs = True
    model_tags: list[str] | None = None
    revision: str | None = None  # on the hub
    resized = False  # The embeddings are no longer those of the model's files.
    has_experts: bool
    config: Any
    family: Family
    tied_names: dict[str, str]  # transformers' second name for a tensor, and its first
    embedding: Embedding
    head: LMHead
    tokenizer_files: dict[str, bytes]  # the tokenizer's files, for an export
    made_at: float  # by the wall clock
    base_folders: frozenset[Path] = (
        frozenset()
    )  # those that the whole model was loaded from or saved to

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.weight.dtype

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def loss_type(self) -> str | None:
        """transformers takes it from the class's name. With none, as for GPT-2, its Trainer counts first labels too."""
        return "ForCausalLM" if self.family.architecture.endswith("ForCausalLM") else None

    @property
    def name_or_path(self) -> str:
        return self.config.name_or_path

    @cached_property
    def generation_config(self) -> Any:
        """An export has it as it then stands."""
        return self._stored_generation_config()

    def _stored_generation_config(self) -> Any:
        from transformers import GenerationConfig

        if GENERATION in self.tokenizer_files:
            return GenerationConfig.from_dict(json.loads(self.tokenizer_files[GENERATION]))
        return GenerationConfig.from_model_config(self.config)

    def take_tokenizer_files(self, tokenizer_files: dict[str, bytes]) -> None:
        """Takes the files that came with loaded weights, and their generation config unless the user changed it."""
        cached = vars(self).get("generation_config")
        if cached is not None and cached == self._stored_generation_config():
            del self.generation_config
        self.tokenizer_files = tokenizer_files
        self._loaded_tokenizer = tokenizer_among(tokenizer_files)

    def origin(self) -> Origin:
        """What an export needs to know beside the weights and the config."""
        tokenizer = tokenizer_among(self.tokenizer_files)
        named = {Path(self.name_or_path).expanduser().resolve()} if self.name_or_path else set()
        return Origin(
            tokenizer_files=self.exported_tokenizer_files(),
            tokenizer_given=has_vocabulary(tokenizer) and tokenizer != self._loaded_tokenizer,
            made_at=self.made_at,
            base_folders=self.base_folders | named,
        )

    def exported_tokenizer_files(self) -> dict[str, bytes]:
        if "generation_config" not in vars(self):
            return self.tokenizer_files
        return self.tokenizer_files | {GENERATION: self.generation_config.to_json_string().encode()}

    def can_generate(self) -> bool:
        """There is no KV cache, and no `generate`."""
        return False

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.embedding.vocabulary

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.head.vocabulary

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Of the whole model, not of this rank's shards."""
        left_out = set(self.embedding.parameters()) if exclude_embeddings else set()
        chosen = (
            (p, each)
            for p, each in placements(self).items()
            if p.requires_grad or not only_trainable
        )
        shapes = {
            box.name: box.shape
            for p, each in chosen
            if p not in left_out
            for box in each.boxes(p.detach())
        }
        return sum(map(math.prod, shapes.values()))

    def add_model_tags(self, tags: list[str] | str) -> None:
        self.model_tags = list(
            dict.fromkeys([*(self.model_tags or ()), *([tags] if isinstance(tags, str) else tags)])
        )

    def enable_input_require_grads(self) -> None:
        """Recomputation here reaches an adapter without it, so what it asks for already holds."""

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: dict[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """Sets `recompute="sublayers"`. That is right under either `use_reentrant`, and repeats dropout's masks."""
        given = {
            **(gradient_checkpointing_kwargs or {}),
            "every_n_layers": every_n_layers,
            "offload": offload,
        }
        for name, value in given.items():
            if (name, value) not in _CHECKPOINTING:
                raise ValueError(
                    f"gradient checkpointing with {name}={value!r} is not supported; leave it out"
                )
        self.recompute = "sublayers"

    def gradient_checkpointing_disable(self) -> None:
        self.recompute = None

    @property
    def is_gradient_checkpointing(self) -> bool:
        return self.recompute == "sublayers"
