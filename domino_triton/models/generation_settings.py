"""Reads transformers' `GenerationConfig`, and refuses by name what we do not do."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from ..generation.sampler import Sampling

DEFAULT_NEW_TOKENS = 20
SUPPORTED = (
    *Sampling.__dataclass_fields__,
    "max_length",
    "max_new_tokens",
    "min_length",
    "num_return_sequences",
    "pad_token_id",
    "return_dict_in_generate",
)
# These say nothing about the result. Most choose among transformers' own ways of computing it.
WITHOUT_EFFECT = (
    "_commit_hash",
    "_from_model_config",
    "_original_object_hash",
    "bos_token_id",
    "compile_config",
    "decoder_start_token_id",
    "disable_compile",
    "max_cache_len",
    "transformers_version",
    "use_cache",
)
EXACT_CACHES = (None, "dynamic", "static", "hybrid", "hybrid_chunked", "sliding_window")


class GenerationSettings(NamedTuple):
    sampling: Sampling
    max_new_tokens: int
    num_return_sequences: int
    pad_token_id: int | None  # as given; the first stop token pads if there is none
    return_dict_in_generate: bool


def read_settings(
    stored: Any,
    given: Any,
    keywords: Mapping[str, Any],
    width: int,
    positions: int,
) -> GenerationSettings:
    """Merges the model's config, a call's config and its keywords. Later ones win.

    `width` is that of the padded prompts, and `positions` the model's.
    """
    from transformers import GenerationConfig

    if not (given is None or isinstance(given, GenerationConfig)):
        raise TypeError(
            f"generation_config is a {type(given).__name__}, not a GenerationConfig; "
            "give the attention mask by its keyword"
        )
    known = vars(GenerationConfig())
    defaults = GenerationConfig._get_default_generation_params()
    # As in transformers, what a model's file has beside the known fields is for other programs.
    own = {name: value for name, value in _set_fields(stored).items() if name in known}
    of_call = {
        name: value
        for name, value in _set_fields(given).items()
        if name in known or not hasattr(stored, name)
    }
    of_call |= keywords
    fields = defaults | {"max_length": None} | own | of_call
    _refuse_unsupported(fields, defaults, of_call)
    if not fields["do_sample"] and "do_sample" not in of_call:
        _refuse_options_of_sampling(of_call)

    if fields.get("max_new_tokens") is not None:
        new_tokens = _whole(fields, "max_new_tokens", least=1)
    elif fields["max_length"] is None:
        new_tokens = max(min(DEFAULT_NEW_TOKENS, positions - width), 1)
    else:
        length = _whole(fields, "max_length", least=1)
        new_tokens = (length if "max_length" in of_call else min(length, positions)) - width
        if new_tokens < 1:
            raise ValueError(
                f"max_length={length} leaves no room after prompts of {width} tokens; "
                "set max_new_tokens"
            )
    pad = _token_ids(fields, "pad_token_id")
    return GenerationSettings(
        sampling=_sampling(fields, width),
        max_new_tokens=new_tokens,
        num_return_sequences=_returns(fields),
        pad_token_id=pad[0] if pad else None,
        return_dict_in_generate=bool(fields["return_dict_in_generate"]),
    )


def check_room(longest: int, new_tokens: int, positions: int, option: str) -> None:
    """Refuses what would pass the model's positions. `option` is the user's name for the second."""
    if longest + new_tokens > positions:
        raise ValueError(
            f"a prompt of {longest} tokens and {new_tokens} new ones are more than this "
            f"model's {positions} positions; lower {option}, or use shorter prompts"
        )


def _set_fields(config: Any) -> dict[str, Any]:
    fields = {} if config is None else vars(config)
    return {name: value for name, value in fields.items() if value is not None}


def _refuse_unsupported(
    fields: Mapping[str, Any],
    defaults: Mapping[str, Any],
    of_call: Mapping[str, Any],
) -> None:
    for name, value in fields.items():
        if name in SUPPORTED or name in WITHOUT_EFFECT or value is None or value is False:
            continue
        if isinstance(value, Real | str) and value == defaults.get(name):
            continue
        if name == "cache_implementation" and value in EXACT_CACHES:
            continue
        shown = f"{name}={value!r}" if isinstance(value, Real | str) else name
        if name in of_call:
            raise ValueError(f"generate does not support {shown}; leave it out")
        raise ValueError(
            f"generate does not support {shown}, which the model's generation_config has; "
            f"pass {name}=None"
        )


def _refuse_options_of_sampling(of_call: Mapping[str, Any]) -> None:
    for name in "temperature", "top_k", "top_p", "min_p":
        if of_call.get(name) not in (None, 0, getattr(Sampling, name)):
            raise ValueError(
                f"{name}={of_call[name]!r} does nothing to greedy decoding; pass do_sample=True"
            )


def _sampling(fields: Mapping[str, Any], width: int) -> Sampling:
    if fields.get("min_new_tokens") is None:
        least = max(_whole(fields, "min_length", least=0) - width, 0)
    else:
        least = _whole(fields, "min_new_tokens", least=0)
    settings: dict[str, Any] = {
        "repetition_penalty": _positive(fields, "repetition_penalty"),
        "min_new_tokens": least,
        "eos_token_id": _token_ids(fields, "eos_token_id"),
        "suppress_tokens": _token_ids(fields, "suppress_tokens"),
    }
    if not fields["do_sample"]:
        return Sampling(**settings)
    if fields["temperature"] == 0:
        raise ValueError("temperature=0 cannot be sampled at; pass do_sample=False instead")
    return Sampling(
        do_sample=True,
        temperature=_positive(fields, "temperature"),
        top_k=_whole(fields, "top_k", least=0),
        top_p=_fraction(fields, "top_p", unset=1.0),
        min_p=_fraction(fields, "min_p", unset=0.0),
        **settings,
    )


def _returns(fields: Mapping[str, Any]) -> int:
    count = _whole(fields, "num_return_sequences", least=1)
    if count > 1 and not fields["do_sample"]:
        raise ValueError(f"num_return_sequences={count} would all be equal; pass do_sample=True")
    return count


def _whole(fields: Mapping[str, Any], name: str, least: int) -> int:
    """Returns a field, which is `least` if it is not set."""
    value = fields.get(name)
    if value is None:
        return least
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} is not a whole number of at least {least}")
    return int(value)


def _positive(fields: Mapping[str, Any], name: str) -> float:
    value = fields.get(name)
    if value is None:
        return 1.0
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name}={value!r} is not a positive number")
    return float(value)


def _fraction(fields: Mapping[str, Any], name: str, unset: float) -> float:
    value = fields.get(name)
    if value is None:
        return unset
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise ValueError(f"{name}={value!r} is not a number from 0 to 1")
    return float(value)


def _token_ids(fields: Mapping[str, Any], name: str) -> tuple[int, ...]:
    value = fields.get(name)
    if isinstance(value, Tensor):
        value = value.tolist()
    ids = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, Integral) for each in ids):
        raise ValueError(f"{name}={value!r} is not a token's id or a list of ids")
    return tuple(map(int, ids))
