"""A tokenizer as its files, which go into checkpoints and exports: where they come from, and what a run changes."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..folders import writing
from .files import check_text, open_text

END = "<|endoftext|>"
SETTINGS, TEMPLATE, GENERATION = "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
BUILT_IN = {"chatml": Path(__file__).with_name("chatml.jinja")}
NO_TOKENIZER = "the model has no tokenizer files; name a model that has with --tokenizer"
Files = Mapping[str, bytes]


def byte_tokenizer_files() -> dict[str, bytes]:
    """Token i is byte i, and 256 ends a document."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # ByteLevel shows a byte as itself if it is printable, and otherwise as the next character from 256 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (character for character in alphabet if ord(character) > 255)
    tokenizer = Tokenizer(models.BPE({chr(b) if chr(b) in alphabet else next(others): b for b in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "pad_token": END}
    settings_file = json.dumps(settings | {"model_input_names": ["input_ids", "attention_mask"]}, indent=2).encode()
    return {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": settings_file}


def is_tokenizer(files: Files) -> bool:
    return bool(files.keys() & {"tokenizer.json", "vocab.json", "tokenizer.model"})


def load_tokenizer(files: Files) -> Any:
    """An older model's tokenizer learns its class, and so its special tokens, only from a config.json among them."""
    from transformers import AutoTokenizer

    if not is_tokenizer(files):
        raise ValueError(NO_TOKENIZER)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            with writing(path := Path(folder) / name, "free some space, or set TMPDIR"):
                path.write_bytes(data)
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, model_max_length=2**62)
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise ValueError(f"the tokenizer's files cannot be read: {error}") from None


def settings_in(files: Files, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"the model's {name} is not a JSON object: {error}") from None


def _saved(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=2, ensure_ascii=False).encode()


def standing_alone(files: Files, tokenizer: Any) -> dict[str, bytes]:
    """With its class and special tokens written out, so that it reads the same beside another model's config.json."""
    if "tokenizer_class" in (settings := settings_in(files, SETTINGS)):
        return dict(files)
    implied = {"tokenizer_class": type(tokenizer).__name__, **tokenizer.special_tokens_map}
    return {**files, SETTINGS: _saved(implied | settings)}


def template_in(files: Files) -> Any:
    """A template's source, a list of named ones, or None."""
    if TEMPLATE in files:
        return files[TEMPLATE].decode()
    return settings_in(files, SETTINGS).get("chat_template") or settings_in(files, "chat_template.json").get(
        "chat_template"
    )


def read_template(path: Path) -> Any:
    """From a Jinja file, or from a JSON file such as tokenizer_config.json."""
    with open_text(path) as file:
        data = check_text(file.read(), path, 1).encode()
    return template_in({SETTINGS if path.suffix.lower() == ".json" else TEMPLATE: data})


def with_template(files: Files, template: Any) -> dict[str, bytes]:
    """No trace of the old template stays, for any reader to prefer."""
    settings = {key: value for key, value in settings_in(files, SETTINGS).items() if key != "chat_template"}
    others = {name: data for name, data in files.items() if not name.startswith("chat_template.")}
    if isinstance(template, str):
        return others | {SETTINGS: _saved(settings), TEMPLATE: template.encode()}
    return others | {SETTINGS: _saved(settings | {"chat_template": template})}


def stopping_at(files: Files, stops: Sequence[int], defaults: dict[str, Any]) -> tuple[dict[str, bytes], list[int]]:
    """Generation ends at `stops` too. `defaults` stand in for a missing generation_config.json.

    Returns the files, untouched if they already say so, and all the tokens at which generation ends.
    """
    settings = settings_in(files, GENERATION) if GENERATION in files else defaults
    known = settings.get("eos_token_id")
    known = known if isinstance(known, list) else [] if known is None else [known]
    if set(stops) <= set(known):
        return dict(files), known
    every = list(dict.fromkeys([*stops, *known]))
    settings = {key: value for key, value in settings.items() if key != "_from_model_config"}
    return {**files, GENERATION: _saved(settings | {"eos_token_id": every})}, every
