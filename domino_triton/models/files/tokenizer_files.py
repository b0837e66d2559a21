"""Which tokenizer files belong to a model after a resize, with an adapter, and in an export."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...folders import writing
from .hub import GENERATION, PROCESSOR_TEMPLATE, TEMPLATES, TOKENIZER, VOCABULARIES, matches

SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
# A vocabulary that is resized to a multiple of this has been padded, and not given new tokens.
PADDING_UNIT = 64

Files = Mapping[str, bytes]  # by relative posix name


@contextmanager
def in_temporary_folder(files: Files) -> Iterator[str]:
    """Yields a folder with these files, since transformers loads a tokenizer only from one."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            path = Path(folder, name)
            with writing(path, "free some space, or set TMPDIR"):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)
        yield folder


def tokenizer_among(files: Files, patterns: tuple[str, ...] = TOKENIZER) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if matches(name, patterns)}


def without_tokenizer(files: Files) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if not matches(name, TOKENIZER)}


def has_vocabulary(files: Files) -> bool:
    return any(matches(name, VOCABULARIES) for name in files)


def has_template(files: Files) -> bool:
    if any(matches(name, TEMPLATES) for name in files):
        return True
    with suppress(KeyError, ValueError, TypeError):
        return bool(json.loads(files[SETTINGS])["chat_template"])
    return False


def processor_template(old: Files, new: Files) -> dict[str, bytes]:
    """Returns the processor's template among `old`, unless the `new` tokenizer brings a template.

    It belongs to the processor, so it outlasts a change of tokenizer.
    """
    return {} if has_template(new) else tokenizer_among(old, (PROCESSOR_TEMPLATE,))


def lend_processor_template(tokenizer: Any, files: Files) -> None:
    """Gives a loaded tokenizer that has no chat template the processor's, if there is one."""
    if tokenizer.chat_template or PROCESSOR_TEMPLATE not in files:
        return
    try:
        tokenizer.chat_template = json.loads(files[PROCESSOR_TEMPLATE]).get("chat_template")
    except (ValueError, AttributeError) as error:
        raise ValueError(
            f"the model's {PROCESSOR_TEMPLATE} is not a JSON object: {error}"
        ) from None


def vocabulary(files: Files) -> dict[str, int] | None:
    """Returns every token's id, or None without a sound tokenizer.json or vocab.json."""
    from tokenizers import Tokenizer

    with suppress(Exception):  # The tokenizers library raises bare Exceptions.
        if "tokenizer.json" in files:
            ids = Tokenizer.from_buffer(files["tokenizer.json"]).get_vocab()
        else:
            ids = json.loads(files["vocab.json"])
            ids |= json.loads(files.get("added_tokens.json", b"{}"))
        added = json.loads(files.get(SETTINGS, b"{}")).get("added_tokens_decoder", {})
        return ids | {token["content"]: int(number) for number, token in added.items()}
    return None


def after_resize(files: Files, tokens: int) -> dict[str, bytes]:
    """Leaves out the tokenizer, if a model resized to this many tokens is meant for another."""
    ids = vocabulary(files)
    size = max(ids.values()) + 1 if ids else 0
    padded = tokens > size and tokens % PADDING_UNIT == 0
    if tokens == size or padded:
        return dict(files)
    return without_tokenizer(files) | processor_template(files, {})


def with_adapter(files: Files, adapters: Files) -> dict[str, bytes]:
    """Returns the base's `files` with an adapter's put over them.

    An adapter's tokenizer replaces all of the base's. If it has only chat templates, they replace
    all of the base's templates.
    """
    if has_vocabulary(adapters):
        files = without_tokenizer(files) | processor_template(files, adapters)
    elif any(matches(name, TEMPLATES) for name in adapters):
        files = {name: data for name, data in files.items() if not matches(name, TEMPLATES)}
    elif not has_vocabulary(files):  # Settings with no vocabulary would read as an empty tokenizer.
        adapters = {name: data for name, data in adapters.items() if name == GENERATION}
    return {**files, **adapters}


def with_special_tokens_in_settings(files: Files) -> dict[str, bytes]:
    """Returns the same tokenizer with no special_tokens_map.json.

    That file would override a tokenizer that is saved over this one later: transformers 5 still
    reads it, and neither writes nor removes it.
    """
    others = {name: data for name, data in files.items() if name != SPECIAL_TOKENS}
    try:
        special = json.loads(files[SPECIAL_TOKENS])
        settings = json.loads(files.get(SETTINGS, b"{}"))
        if "added_tokens_decoder" in settings:  # Then no version reads the map.
            return others
        merged = _merge_special_tokens(settings, special)
        if merged == settings:
            return others
        return others | {SETTINGS: json.dumps(merged, indent=2, ensure_ascii=False).encode()}
    except (KeyError, ValueError, TypeError, AttributeError):
        return dict(files)  # Files that we cannot read stay as they came.


def _merge_special_tokens(settings: dict[str, Any], special: dict[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for key, value in special.items():
        if isinstance(value, list):
            known = settings.get(key) or []
            contents = [_content(token) for token in known]
            new = [_as_setting(token) for token in value if _content(token) not in contents]
            merged[key] = known + new
        elif key == "extra_special_tokens":
            merged[key] = value
        else:
            merged[key] = _as_setting(value)
    return merged


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _as_setting(token: Any) -> Any:
    return {"__type": "AddedToken", **token, "special": True} if isinstance(token, dict) else token
