"""How a trained model comes to stop at the end of its replies.

A chat template ends a reply with a token of its own, such as <|im_end|>. A base model never writes
that token, and its generation does not stop there.

A full fine-tune trains every weight, so its export only has to list the token: `with_stops`.

A LoRA run needs more. Its embedding and head are frozen, and peft and transformers stop an
adapter's generation at the base's tokens, whatever lies in the adapter's folder. So:

1. Each chat's last reply goes on to one of the base's own stops: `end_with_stop`.
2. The adapter trains the embeddings of the template's tokens, and if the end of turn is new to the
   model, that of the base's stop too: `tokens_to_train`.
3. With a new end of turn, those embeddings get a higher learning rate: `token_learning_rate`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..models.files.hub import GENERATION
from ..models.files.tokenizer_files import Files
from .tokenizer import json_file, settings_in

# In a shorter run, one step at the tokens' rate has the model write its EOS everywhere.
STEPS_FOR_EOS = 6
STOP_LOGITS = 40  # how far a new stop token's logit can rise in a run


def model_stops(files: Files, config: Any) -> tuple[int, ...]:
    """Returns the tokens at which a model stops as it comes, by its generation config or config."""
    stops = _as_list(settings_in(files, GENERATION).get("eos_token_id"))
    if not stops:
        stops = _as_list(getattr(config, "eos_token_id", None))
    return tuple(stop for stop in stops if 0 <= stop < config.vocab_size)


def with_stops(
    files: Files,
    stops: Sequence[int],
    defaults: dict[str, Any],
) -> tuple[dict[str, bytes], list[int]]:
    """Makes generation end at `stops` too. `defaults` stand for a missing generation_config.json.

    Returns the files, untouched if they already say so, and all the tokens that end generation.
    """
    settings = settings_in(files, GENERATION) if GENERATION in files else dict(defaults)
    known = _as_list(settings.get("eos_token_id"))
    if set(stops) <= set(known):
        return dict(files), known
    all_stops = list(dict.fromkeys([*stops, *known]))
    settings.pop("_from_model_config", None)
    settings["eos_token_id"] = all_stops
    return {**files, GENERATION: json_file(settings)}, all_stops


def end_with_stop(ids: np.ndarray, own_stops: Sequence[int]) -> np.ndarray:
    """Adds the model's first stop to a chat's last reply, unless that ends in one of its stops.

    `ids` is [tokens], with ~id for a token that carries no loss.
    """
    trained = np.flatnonzero(ids >= 0)
    if not len(trained) or np.isin(ids[trained[-2:]], own_stops).any():
        return ids
    return np.insert(ids, trained[-1] + 1, own_stops[0])


def has_new_stop(
    data_stops: Sequence[int],
    control_tokens: Sequence[int],
    own_stops: Sequence[int],
) -> bool:
    """Whether the data's replies end in a template's token at which the model does not stop yet."""
    return any(stop in control_tokens and stop not in own_stops for stop in data_stops)


def tokens_to_train(
    control_tokens: Sequence[int],
    own_stops: Sequence[int],
    new_stop: bool,
    steps: int,
) -> list[int]:
    """Returns the tokens whose embeddings an adapter trains, in a run of so many steps."""
    tokens = set(control_tokens)
    if new_stop and steps >= STEPS_FOR_EOS:
        tokens.update(own_stops[:1])
    return sorted(tokens)


def token_learning_rate(
    adapter_rate: float,
    new_stop: bool,
    hidden_size: int,
    steps: int,
    schedule: Callable[[int], float],
) -> float:
    """Returns the peak learning rate of those embeddings. `schedule` gives a step's share of it.

    A base model's logit for a chat's end of turn is some 20 too low. A step of Adam moves that
    logit by about the rate times the hidden size, so after a short run at the adapter's own rate
    the model would never stop.
    """
    if not (adapter_rate and new_stop):
        return adapter_rate
    counted = range(1, min(steps, 10**4) + 1)  # A longer run has time enough.
    steps_at_peak = sum(map(schedule, counted))
    return max(adapter_rate, STOP_LOGITS / (hidden_size * steps_at_peak))


def _as_list(eos_token_id: Any) -> list[int]:
    if eos_token_id is None:
        return []
    return eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
