"""Which tokenizer belongs to a model after a resize, with an adapter, and in a folder that already has one."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .hub import GENERATION, TEMPLATES, TOKENIZER, VOCABULARIES, matches

SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
PADDING_UNIT = (
    64  # A vocabulary that is resized to a multiple of this has been padded, not given new tokens.
)
Files = Mapping[str, bytes]


def tokenizer_among(files: Files) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if matches(name, TOKENIZER)}


def without_tokenizer(files: Files) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if not matches(name, TOKENIZER)}


def has_vocabulary(files: Files) -> bool:
    return any(matches(name, VOCABULARIES) for name in files)


def vocabulary(files: Files) -> dict[str, int] | None:
    """Each token's id, added tokens included. None unless a sound tokenizer.json or vocab.json says."""
    from tokenizers import Tokenizer

    with suppress(Exception):  # The tokenizers library raises bare Exceptions.
        if "tokenizer.json" in files:
            ids = Tokenizer.from_buffer(files["tokenizer.json"]).get_vocab()
        else:
            ids = json.loads(files["vocab.json"]) | json.loads(
                files.get("added_tokens.json", b"{}")
            )
        added = json.loads(files.get(SETTINGS, b"{}")).get("added_tokens_decoder", {})
        return ids | {token["content"]: int(number) for number, token in added.items()}
    return None


def after_resize(files: Files, tokens: int) -> dict[str, bytes]:
    """Without the tokenizer, if a model that is resized to this many tokens is meant for another."""
    ids = vocabulary(files)
    size = max(ids.values()) + 1 if ids else 0
    padded = tokens > size and tokens % PADDING_UNIT == 0
    return dict(files) if tokens == size or padded else without_tokenizer(files)


def with_adapter(files: Files, adapters: Files) -> dict[str, bytes]:
    """An adapter's tokenizer takes the place of its base's, and so do its chat templates if it has only those."""
    if has_vocabulary(adapters):
        files = without_tokenizer(files)
    elif any(matches(name, TEMPLATES) for name in adapters):
        files = {name: data for name, data in files.items() if not matches(name, TEMPLATES)}
    elif not has_vocabulary(files):  # Settings with no vocabulary would read as an empty tokenizer.
        adapters = {name: data for name, data in adapters.items() if name == GENERATION}
    return {**files, **adapters}


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _as_setting(token: Any) -> Any:
    return {"__type": "AddedToken", **token, "special": True} if isinstance(token, dict) else token


def with_special_tokens_in_settings(files: Files) -> dict[str, bytes]:
    """The same tokenizer with no special_tokens_map.json, which would override one that is saved over it later.

    transformers 5 still reads that file, and neither writes nor removes it.
    """
    others = {name: data for name, data in files.items() if name != SPECIAL_TOKENS}
    with suppress(
        KeyError, ValueError, TypeError, AttributeError
    ):  # Files that we cannot read stay as they came.
        special = json.loads(files[SPECIAL_TOKENS])
        settings = json.loads(files.get(SETTINGS, b"{}"))
        if "added_tokens_decoder" in settings:  # Then no version reads the map.
            return others
        merged = dict(settings)
        for key, value in special.items():
            if isinstance(value, list):
                known = settings.get(key) or []
                contents = [_content(token) for token in known]
                merged[key] = known + [
                    _as_setting(token) for token in value if _content(token) not in contents
                ]
            else:
                merged[key] = value if key == "extra_special_tokens" else _as_setting(value)
        if merged == settings:
            return others
        return others | {SETTINGS: json.dumps(merged, indent=2, ensure_ascii=False).encode()}
    return dict(files)
