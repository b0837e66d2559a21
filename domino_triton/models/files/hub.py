"""Finds a model's files, in a folder or on the Hugging Face hub."""

import glob
import json
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from ..presets import PRESETS
from .replacing import recover_for_reading

CONFIG = "config.json"
GENERATION = "generation_config.json"
VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v*",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
)
PROCESSOR_TEMPLATE = "chat_template.json"  # transformers' tokenizers neither read nor write it.
TEMPLATES = ("chat_template.jinja", PROCESSOR_TEMPLATE, "additional_chat_templates/*.jinja")
TOKENIZER = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *VOCABULARIES,
    *TEMPLATES,
)
# What turns a multimodal model's images and videos into tensors.
PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
REMOTE_CODE = "*.py"  # only the modules that an `auto_map` leads to; they are copied and never run
# Patterns of the files that travel with a model's weights. They are copied as they came, since
# transformers 4 cannot read a tokenizer that version 5 has saved.
TOKENIZER_FILES = (
    *TOKENIZER,
    *PROCESSOR,
    GENERATION,
    REMOTE_CODE,
    "custom_generate/*.py",
    "custom_generate/requirements.txt",
)
# A single file of weights, an index, and the usual names of its shards.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
JSON_BYTES = 2**26  # The index of the largest models has a quarter of that.

# The imports in remote code: `from .module import name`, and `from . import module, other`.
_FROM_SIBLING = re.compile(r"^[ \t]*from[ \t]+\.(\w+)", re.MULTILINE)
_FROM_PACKAGE = re.compile(r"^[ \t]*from[ \t]+\.[ \t]+import[ \t]+(\([^)]*|.*)", re.MULTILINE)


# Finding a model's folder.


def is_local(name: str | os.PathLike[str]) -> bool:
    return Path(name).expanduser().is_dir()


def fetch(
    name: str | os.PathLike[str],
    files: list[str],
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    config: bool = True,
    subfolder: str = "",
    **options: Any,
) -> Path:
    """Returns a folder with those of `files` that the model has, and downloads them if need be.

    With an index come the shards that it names. There must be a config.json, unless `config` is
    False. `options` are those of the hub's `snapshot_download`.
    """

    def download(patterns: list[str]) -> Path:
        within = [PurePosixPath(glob.escape(subfolder), pattern).as_posix() for pattern in patterns]
        return _download(str(name), within, revision, token, **options) / subfolder

    if is_local(name):
        if revision:
            raise ValueError(
                f"revision {revision!r} needs a model on the hub, and {name} is a folder"
            )
        folder = Path(name).expanduser() / subfolder
        recover_for_reading(folder)
    else:
        folder = download([CONFIG, *files])
        single, index = WEIGHTS[:2]
        if index in files and (folder / index).is_file() and not (folder / single).is_file():
            others = [glob.escape(shard) for shard in shards(folder) if not matches(shard, WEIGHTS)]
            if others:
                folder = download(others)

    if config and not (folder / CONFIG).is_file():
        message = f"model {str(name)!r} has no {PurePosixPath(subfolder, CONFIG)}"
        if (folder / ADAPTER[0]).exists():
            message += "; it is an adapter, so load its base and call load_adapter"
        raise FileNotFoundError(message)
    return folder


def _download(
    name: str,
    files: list[str],
    revision: str | None,
    token: str | bool | None,
    **options: Any,
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    # Only weights are worth a progress bar.
    quiet = not any("safetensors" in file for file in files) and not are_progress_bars_disabled()
    try:
        if quiet:
            disable_progress_bars()
        folder = snapshot_download(
            name,
            allow_patterns=files,
            revision=revision,
            token=token,
            **options,
        )
        return Path(folder)
    except Exception as error:  # The hub's client raises a dozen kinds.
        at_revision = f" at revision {revision!r}" if revision else ""
        raise FileNotFoundError(
            f"model {name!r} is not a folder, a preset ({', '.join(PRESETS)}) or a model on the "
            f"hub{at_revision} ({download_failure(error, token)}); "
            "a gated or private one needs an access token"
        ) from None
    finally:
        if quiet:
            enable_progress_bars()


def download_failure(error: Exception, token: str | bool | None) -> str:
    """Returns the first line of an error of the hub's client, without the access token."""
    first_line = str(error).strip().partition("\n")[0]
    reason = f"{type(error).__name__}: {first_line}"
    if isinstance(token, str) and token.strip():
        return reason.replace(token.strip(), "***")
    return reason


# Reading its small files.


def read_json(path: Path) -> Any:
    """Reads a JSON object, in any of the encodings that JSON is saved in, with or without a BOM."""
    if path.stat().st_size > JSON_BYTES:
        raise ValueError(
            f"{path} is larger than the limit of {JSON_BYTES >> 20} MiB for a config or an index"
        )
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}, not a JSON object")
    return value


def shards(folder: Path) -> list[str]:
    """Returns the files that the folder's index names, whatever they are called."""
    index = folder / WEIGHTS[1]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{index} names {name!r}, which is no file inside the model's folder")
    return sorted(set(weight_map.values()))


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a relative posix name fits one of the patterns, in which `*` stands for no slash."""
    return any(
        name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns
    )


def is_tokenizer_file(name: str) -> bool:
    """Whether a file of this relative posix name can travel with a model's weights."""
    return matches(name, TOKENIZER_FILES)


def tokenizer_file_names(folder: Path, patterns: tuple[str, ...] = TOKENIZER_FILES) -> list[str]:
    """Returns the relative posix names of the files in `folder` that fit the patterns."""
    names: set[str] = set()
    for pattern in patterns:
        if pattern == REMOTE_CODE:
            names |= _remote_code(folder)
        else:
            paths = [path for path in folder.glob(pattern) if path.is_file()]
            names |= {path.relative_to(folder).as_posix() for path in paths}
    return sorted(name for name in names if not PurePosixPath(name).name.startswith("."))


def read_tokenizer_files(
    folder: Path,
    patterns: tuple[str, ...] = TOKENIZER_FILES,
) -> dict[str, bytes]:
    """Reads a model's tokenizer, templates, processor, generation config and remote code."""
    return {name: (folder / name).read_bytes() for name in tokenizer_file_names(folder, patterns)}


def _remote_code(folder: Path) -> set[str]:
    """Returns the modules that an `auto_map` names, and those that they import.

    A user's scripts beside them are left out.
    """
    classes = []
    for name in CONFIG, "tokenizer_config.json", *PROCESSOR:
        classes += _auto_map_classes(folder / name)
    # A class that is written "repo--module.Class" is in another repository.
    waiting = [name.partition(".")[0] for name in classes if "--" not in name]
    found = set()
    while waiting:
        name = f"{waiting.pop()}.py"
        if name in found or not is_tokenizer_file(name) or not (folder / name).is_file():
            continue
        found.add(name)
        source = (folder / name).read_text("utf-8", "replace")
        waiting += _FROM_SIBLING.findall(source)
        for names in _FROM_PACKAGE.findall(source):
            waiting += re.findall(r"\w+", names)
    return found


def _auto_map_classes(path: Path) -> list[str]:
    """Returns the classes that a config names, each as `module.Class`."""
    try:
        auto_map = read_json(path).get("auto_map") or {}
    except (OSError, ValueError):  # A config that cannot be read is reported elsewhere.
        return []
    entries = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    names = []
    for entry in entries:
        names += entry if isinstance(entry, list) else [entry]
    return [name for name in names if isinstance(name, str)]
