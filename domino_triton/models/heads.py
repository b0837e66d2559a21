"""The kinds of head, and which of them a config or a call asks for."""

from collections.abc import Mapping
from typing import Any

from .causal_lm import CausalLM
from .model import Model
from .sequence_classifier import SequenceClassifier

# By the ending of transformers' class. Any other architecture is a language model.
HEADS: dict[str, type[Model]] = {"ForSequenceClassification": SequenceClassifier}


def model_class(config: Any) -> type[Model]:
    """Returns the class for the head that the config's `architectures` name."""
    for ending, head in HEADS.items():
        if any(name.endswith(ending) for name in config.architectures or ()):
            return head
    return CausalLM


def choose_head(config: Any, keywords: Mapping[str, Any]) -> None:
    """Notes in the config the head that a keyword such as `num_labels` asks for, if any does."""
    for head in HEADS.values():
        if head.chosen_by in keywords:
            head.choose(config)
