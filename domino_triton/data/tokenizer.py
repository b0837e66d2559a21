"""A tokenizer as its files, which go into checkpoints and exports: where they come from, and what a run changes."""

import datetime
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..folders import writing
from ..models.hub import GENERATION, TEMPLATES, matches
from ..models.tokenizer_files import SETTINGS, Files
from .readers.files import read_text

END = "<|endoftext|>"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"  # the folder of all but the default one
BUILT_IN = {"chatml": Path(__file__).with_name("chatml.jinja")}
NO_TOKENIZER = "the model has no tokenizer files; name a model that has with --tokenizer"
_ASKS_FOR_DATE = re.compile(r"strftime_now\s*\(")
_WITH_A_FORMAT = re.compile(
    r"""strftime_now\s*\(\s*(?P<quote>["'])(?P<format>[^"'\\]*)(?P=quote)\s*\)"""
)
Templates = dict[str, str]  # by name, of which one is "default"


def byte_tokenizer_files() -> dict[str, bytes]:
    """Token i is byte i, and 256 ends a document."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # ByteLevel shows a byte as itself if it is printable, and otherwise as the next character from 256 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    others = (character for character in alphabet if ord(character) > 255)
    tokenizer = Tokenizer(
        models.BPE({chr(b) if chr(b) in alphabet else next(others): b for b in range(256)}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "pad_token": END}
    settings_file = json.dumps(
        settings | {"model_input_names": ["input_ids", "attention_mask"]}, indent=2
    ).encode()
    return {"tokenizer.json": tokenizer.to_str().encode(), SETTINGS: settings_file}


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
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)
        try:
            return AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, model_max_length=2**62
            )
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


def templates_in(files: Files) -> Templates:
    """As in transformers, files of their own win over the settings."""
    own = {
        Path(name).stem: data
        for name, data in files.items()
        if name.startswith(f"{NAMED_TEMPLATES}/")
    }
    if TEMPLATE in files:
        own["default"] = files[TEMPLATE]
    if own:
        return {name: data.decode() for name, data in own.items()}
    given = settings_in(files, SETTINGS).get("chat_template")
    given = given or settings_in(files, "chat_template.json").get("chat_template") or {}
    try:
        if isinstance(given, list):
            return {each["name"]: each["template"] for each in given}
        return {"default": given} if isinstance(given, str) else dict(given)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            "chat_template must be a template, or a list of them, each with name and template"
        ) from None


def read_templates(path: Path) -> Templates:
    """From a Jinja file, or from a JSON file such as tokenizer_config.json."""
    text = read_text(path)
    return (
        templates_in({SETTINGS if path.suffix.lower() == ".json" else TEMPLATE: text.encode()})
        if text
        else {}
    )


def with_templates(files: Files, templates: Templates) -> dict[str, bytes]:
    """No trace of the old templates stays, for any reader to prefer."""
    settings = {
        key: value for key, value in settings_in(files, SETTINGS).items() if key != "chat_template"
    }
    changed = {name: data for name, data in files.items() if not matches(name, TEMPLATES)}
    changed[SETTINGS] = _saved(settings)
    for name, source in templates.items():
        if not re.fullmatch(r"\w[\w.-]*", str(name)) or not isinstance(source, str):
            raise ValueError(
                f"the chat template {name!r} needs a plain name, and a string as its source"
            )
        changed[TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"] = (
            source.encode()
        )
    return changed


def prints_the_date(files: Files) -> bool:
    return any(map(_ASKS_FOR_DATE.search, templates_in(files).values()))


def on_date(files: Files, date: datetime.date) -> dict[str, bytes]:
    """With templates that take `date` for today, so that the same tokens can be made on any day."""
    templates = {}
    for name, source in templates_in(files).items():
        templates[name] = _WITH_A_FORMAT.sub(
            lambda call: json.dumps(date.strftime(call["format"])), source
        )
        if _ASKS_FOR_DATE.search(templates[name]):
            raise ValueError(
                "the chat template asks for today's date in a format that it computes, so a run could not be resumed "
                "on another day; give --chat-template a copy with the format written out in strftime_now(...)"
            )
    return with_templates(files, templates)


def ends_in(settings: dict[str, Any]) -> list[int]:
    """The tokens at which a config or a generation config stops."""
    ends = settings.get("eos_token_id")
    if ends is None:
        return []
    return ends if isinstance(ends, list) else [ends]


def stopping_at(
    files: Files, stops: Sequence[int], defaults: dict[str, Any]
) -> tuple[dict[str, bytes], list[int]]:
    """Generation ends at `stops` too. `defaults` stand in for a missing generation_config.json.

    Returns the files, untouched if they already say so, and all the tokens at which generation ends.
    """
    settings = settings_in(files, GENERATION) if GENERATION in files else defaults
    known = ends_in(settings)
    if set(stops) <= set(known):
        return dict(files), known
    every = list(dict.fromkeys([*stops, *known]))
    settings = {key: value for key, value in settings.items() if key != "_from_model_config"}
    return {**files, GENERATION: _saved(settings | {"eos_token_id": every})}, every
