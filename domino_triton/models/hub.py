"""Finds a model's files, in a folder or on the Hugging Face hub."""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from .presets import PRESETS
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
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *VOCABULARIES,
    *TEMPLATES,
)
REMOTE_CODE = "*.py"  # only the modules that an `auto_map` leads to; they are copied and never run
# Patterns of the files that travel with a model's weights. They are copied as they came, since transformers 4 cannot
# read a tokenizer that version 5 has saved.
TOKENIZER_FILES = (
    *TOKENIZER,
    GENERATION,
    REMOTE_CODE,
    "custom_generate/*.py",
    "custom_generate/requirements.txt",
)
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
JSON_BYTES = 2**26  # The index of the largest models has a quarter of that.


def read_json(path: Path) -> Any:
    """A JSON object, in any of the encodings that JSON is saved in, with or without a BOM."""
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
    """The files that the folder's index names, whatever they are called."""
    index = folder / WEIGHTS[1]
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise ValueError(f"{index} has no weight_map")
    for name in homes.values():
        if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{index} names {name!r}, which is no file inside the model's folder")
    return sorted(set(homes.values()))


def download_failure(error: Exception, token: str | bool | None) -> str:
    """The first line of an error of the hub's client, without the access token."""
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(token, str) and token.strip():
        return reason.replace(token.strip(), "***")
    return reason


def _download(
    name: str, files: list[str], revision: str | None, token: str | bool | None, **options: Any
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    quiet = not any("safetensors" in file for file in files) and not are_progress_bars_disabled()
    try:
        if quiet:
            disable_progress_bars()
        return Path(
            snapshot_download(name, allow_patterns=files, revision=revision, token=token, **options)
        )
    except Exception as error:  # The hub's client raises a dozen kinds.
        reason = download_failure(error, token)
        at = f" at revision {revision!r}" if revision else ""
        raise FileNotFoundError(
            f"model {name!r} is not a folder, a preset ({', '.join(PRESETS)}) or a model on the hub{at} ({reason}); "
            "a gated or private one needs an access token"
        ) from None
    finally:
        if quiet:
            enable_progress_bars()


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
    """The folder that holds those of `files` that the model has, and unless `config` is False, a config.json.

    With an index come the shards that it names. `options` are those of the hub's `snapshot_download`.
    """

    def download(patterns: list[str]) -> Path:
        within = [PurePosixPath(glob.escape(subfolder), pattern).as_posix() for pattern in patterns]
        return _download(str(name), within, revision, token, **options) / subfolder

    if not is_local(name):
        folder = download([CONFIG, *files])
        if (
            WEIGHTS[1] in files
            and (folder / WEIGHTS[1]).is_file()
            and not (folder / WEIGHTS[0]).is_file()
        ):
            others = [glob.escape(shard) for shard in shards(folder) if not matches(shard, WEIGHTS)]
            folder = download(others) if others else folder
    elif revision:
        raise ValueError(f"revision {revision!r} needs a model on the hub, and {name} is a folder")
    else:
        folder = Path(name).expanduser() / subfolder
        recover_for_reading(folder)
    if config and not (folder / CONFIG).is_file():
        advice = (
            "; it is an adapter, so load its base and call load_adapter"
            if (folder / ADAPTER[0]).exists()
            else ""
        )
        raise FileNotFoundError(
            f"model {str(name)!r} has no {PurePosixPath(subfolder, CONFIG)}{advice}"
        )
    return folder


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a relative posix name fits one of the patterns, in which `*` stands for no slash."""
    return any(
        name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns
    )


def is_tokenizer_file(name: str) -> bool:
    """Whether a file of this relative posix name can be one of those that travel with a model's weights."""
    return matches(name, TOKENIZER_FILES)


def _auto_map_classes(path: Path) -> Iterator[str]:
    """The classes that a config names, each as `module.Class`. A config that cannot be read is reported elsewhere."""
    with suppress(OSError, ValueError):
        auto_map = read_json(path).get("auto_map") or {}
        for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            yield from (
                name
                for name in (entry if isinstance(entry, list) else [entry])
                if isinstance(name, str)
            )


def _remote_code(folder: Path) -> set[str]:
    """The modules that an `auto_map` names, and those that they import. A user's scripts beside them are left out."""
    classes = [
        name
        for file in (CONFIG, "tokenizer_config.json")
        for name in _auto_map_classes(folder / file)
    ]
    waiting = [
        name.partition(".")[0] for name in classes if "--" not in name
    ]  # "repo--module.Class" is elsewhere.
    found = set()
    while waiting:
        name = f"{waiting.pop()}.py"
        if name in found or not is_tokenizer_file(name) or not (folder / name).is_file():
            continue
        found.add(name)
        source = (folder / name).read_text("utf-8", "replace")
        waiting += re.findall(r"^[ \t]*from[ \t]+\.(\w+)", source, re.MULTILINE)
        for names in re.findall(
            r"^[ \t]*from[ \t]+\.[ \t]+import[ \t]+(\([^)]*|.*)", source, re.MULTILINE
        ):
            waiting += re.findall(r"\w+", names)
    return found


def tokenizer_file_names(folder: Path, patterns: tuple[str, ...] = TOKENIZER_FILES) -> list[str]:
    """The relative posix names of the files in `folder` that fit the patterns."""
    names = _remote_code(folder) if REMOTE_CODE in patterns else set()
    for pattern in patterns:
        if pattern != REMOTE_CODE:
            names.update(
                path.relative_to(folder).as_posix()
                for path in folder.glob(pattern)
                if path.is_file()
            )
    return sorted(name for name in names if not PurePosixPath(name).name.startswith("."))


def read_tokenizer_files(
    folder: Path, patterns: tuple[str, ...] = TOKENIZER_FILES
) -> dict[str, bytes]:
    """A model's tokenizer files, chat templates, generation config and remote code, by relative posix name."""
    return {name: (folder / name).read_bytes() for name in tokenizer_file_names(folder, patterns)}
