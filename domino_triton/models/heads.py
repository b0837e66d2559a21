"""The kinds of head, and which of them a config or a call asks for."""

from collections.abc import Mapping, Sequence
from typing import Any

from .causal_lm import CausalLM
from .model import Model
from .sequence_classifier import SequenceClassifier

# By the ending of transformers' class. Any other architecture is a language model.
HEADS: dict[str, type[Model]] = {"ForSequenceClassification": SequenceClassifier}


def model_class(config: Any) -> type[Model]:
    """Returns the class for the head that the config's `architectures` name."""
    return _class_of(config.architectures)


def _class_of(architectures: Sequence[str] | None) -> type[Model]:
    for ending, head in HEADS.items():
        if any(name.endswith(ending) for name in architectures or ()):
            return head
    return CausalLM


def check_same_head(model: Model, settings: Mapping[str, Any], source: object) -> None:
    """Refuses stored weights whose config, `settings`, has another head than the model."""
    stored = _class_of(settings.get("architectures"))
    own = model_class(model.config)
    if stored is own:
        return
    advice = f"with {stored.chosen_by}" if stored.chosen_by else f"without {own.chosen_by}"
    raise ValueError(
        f"{source} is of a {stored.__name__}, and this model is a {own.__name__}; "
        f"make the model {advice}"
    )


def choose_head(config: Any, keywords: Mapping[str, Any]) -> None:
    """Notes in the config the head that a keyword such as `num_labels` asks for, if any does."""
    for head in HEADS.values():
        if head.chosen_by in keywords:
            head.choose(config)
