"""A tokenizer as its files, which go into checkpoints and exports, and what a run changes."""

import datetime
import json
import re
from pathlib import Path
from typing import Any

from ..models.files.hub import CONFIG, PROCESSOR_TEMPLATE, TEMPLATES, matches
from ..models.files.kimi_tokenizer import is_kimis, prepare_chats_as_its_code, without_code
from ..models.files.tokenizer_files import (
    SETTINGS,
    Files,
    in_temporary_folder,
    lend_processor_template,
)
from .readers.files import read_text

END_OF_TEXT = "<|endoftext|>"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"  # the folder of all but the default one
BUILT_IN = {"chatml": Path(__file__).with_name("chatml.jinja")}
NO_TOKENIZER = (
    "the model has no tokenizer files that can be read without running its own code; "
    "give --tokenizer a model or a folder that has a tokenizer.json"
)

_ASKS_FOR_DATE = re.compile(r"strftime_now\s*\(")
_ASKS_WITH_A_FORMAT = re.compile(
    r"""strftime_now\s*\(\s*(?P<quote>["'])(?P<format>[^"'\\]*)(?P=quote)\s*\)"""
)

Templates = dict[str, str]  # by name, of which one is "default"


def byte_tokenizer_files() -> dict[str, bytes]:
    """Returns a tokenizer whose token i is byte i, and whose token 256 ends a document."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # ByteLevel shows a printable byte as itself, and any other as the next character from 256 up.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = (character for character in alphabet if ord(character) > 255)
    vocabulary = {}
    for byte in range(256):
        character = chr(byte) if chr(byte) in alphabet else next(substitutes)
        vocabulary[character] = byte
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {"tokenizer.json": tokenizer.to_str().encode(), SETTINGS: json_file(settings)}


def can_load_tokenizer(files: Files) -> bool:
    """Whether the files have a vocabulary that transformers reads whatever the tokenizer's class.

    `has_vocabulary` allows more, since those files only need copying. From some of them, such as a
    lone tokenizer.model.v3 or *.tiktoken, transformers makes an empty tokenizer with no error.
    """
    usual = ("tokenizer.json", "vocab.json", "tokenizer.model")
    return is_kimis(files) or not files.keys().isdisjoint(usual)


def load_tokenizer(files: Files) -> Any:
    """Loads a tokenizer with transformers.

    An older model's gets its class, and so its special tokens, only from a config.json among the
    files.
    """
    from transformers import AutoTokenizer

    if not can_load_tokenizer(files):
        raise ValueError(NO_TOKENIZER)
    readable = without_code(files, settings_in(files, SETTINGS)) if is_kimis(files) else files
    with in_temporary_folder(readable) as folder:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder,
                trust_remote_code=False,
                model_max_length=2**62,
            )
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise ValueError(f"the tokenizer's files cannot be read: {error}") from None
    lend_processor_template(tokenizer, files)
    if is_kimis(files):
        prepare_chats_as_its_code(tokenizer, files)
    return tokenizer


def is_misread_beside(model_type: str, files: Files, tokenizer: Any) -> bool:
    """Whether `AutoTokenizer` makes another tokenizer of these files beside such a model's config.

    For some model types it takes a class of its own choosing, whatever the files say.
    """
    try:
        read = load_tokenizer({**files, CONFIG: json_file({"model_type": model_type})})
    except ValueError:
        return True
    return type(read) is not type(tokenizer) and _splitting(read) != _splitting(tokenizer)


def _splitting(tokenizer: Any) -> Any:
    """Returns all that decides which tokens a text becomes."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return type(tokenizer)
    parts = json.loads(tokenizer.backend_tokenizer.to_str())
    return [parts[name] for name in ("normalizer", "pre_tokenizer", "model")]


def settings_in(files: Files, name: str) -> dict[str, Any]:
    """Parses the JSON file of that name. A missing one has no settings."""
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"the model's {name} is not a JSON object: {error}") from None


def json_file(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=2, ensure_ascii=False).encode()


def self_contained(files: Files, tokenizer: Any) -> dict[str, bytes]:
    """Writes out the class and special tokens, so that no other model's config.json alters them."""
    settings = settings_in(files, SETTINGS)
    if "tokenizer_class" in settings:
        return dict(files)
    implied = {"tokenizer_class": type(tokenizer).__name__, **tokenizer.special_tokens_map}
    return {**files, SETTINGS: json_file(implied | settings)}


def with_pad_token(files: Files, tokenizer: Any) -> dict[str, bytes]:
    """Has a tokenizer without one pad with its EOS, as TRL does, so that it can make batches."""
    if tokenizer.pad_token is not None or tokenizer.eos_token is None:
        return dict(files)
    settings = settings_in(files, SETTINGS) | {"pad_token": tokenizer.eos_token}
    return {**files, SETTINGS: json_file(settings)}


def templates_in(files: Files) -> Templates:
    """Returns the chat templates. As in transformers, files of their own win over the settings."""
    from_files = {
        Path(name).stem: data
        for name, data in files.items()
        if name.startswith(f"{NAMED_TEMPLATES}/")
    }
    if TEMPLATE in files:
        from_files["default"] = files[TEMPLATE]
    if from_files:
        return {name: data.decode() for name, data in from_files.items()}

    given = settings_in(files, SETTINGS).get("chat_template")
    if not given:
        given = settings_in(files, PROCESSOR_TEMPLATE).get("chat_template") or {}
    try:
        if isinstance(given, list):
            return {each["name"]: each["template"] for each in given}
        return {"default": given} if isinstance(given, str) else dict(given)
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            "chat_template must be a template, or a list of them, each with name and template"
        ) from None


def read_templates(path: Path) -> Templates:
    """Reads chat templates from a Jinja file, or from a JSON file such as tokenizer_config.json."""
    text = read_text(path)
    if not text:
        return {}
    name = SETTINGS if path.suffix.lower() == ".json" else TEMPLATE
    return templates_in({name: text.encode()})


def with_templates(files: Files, templates: Templates) -> dict[str, bytes]:
    """Replaces the chat templates, and leaves no trace of the old ones for a reader to prefer."""
    settings = settings_in(files, SETTINGS)
    settings.pop("chat_template", None)
    changed = {name: data for name, data in files.items() if not matches(name, TEMPLATES)}
    changed[SETTINGS] = json_file(settings)
    for name, source in templates.items():
        if not re.fullmatch(r"\w[\w.-]*", str(name)) or not isinstance(source, str):
            raise ValueError(
                f"the chat template {name!r} needs a plain name, and a string as its source"
            )
        file_name = TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"
        changed[file_name] = source.encode()
    return changed


def prints_the_date(files: Files) -> bool:
    return any(map(_ASKS_FOR_DATE.search, templates_in(files).values()))


def with_fixed_date(files: Files, date: datetime.date) -> dict[str, bytes]:
    """Has the templates take `date` for today, so that the same tokens can be made on any day."""

    def as_literal(call: re.Match[str]) -> str:
        return json.dumps(date.strftime(call["format"]))

    templates = {}
    for name, source in templates_in(files).items():
        templates[name] = _ASKS_WITH_A_FORMAT.sub(as_literal, source)
        if _ASKS_FOR_DATE.search(templates[name]):
            raise ValueError(
                "the chat template asks for today's date in a format that it computes, so a run "
                "could not be resumed on another day; give --chat-template a copy with the format "
                "written out in strftime_now(...)"
            )
    return with_templates(files, templates)
