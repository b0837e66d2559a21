"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from .presets import PRESETS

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
TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *VOCABULARIES, *TEMPLATES)
REMOTE_CODE = "*.py"  # only the modules that an `auto_map` leads to; they are copied and never run
# Patterns of the files that travel with a model's weights. They are copied as they came, since transformers 4 cannot
# read a tokenizer that version 5 has saved.
COMPANIONS = (*TOKENIZER, GENERATION, REMOTE_CODE, "custom_generate/*.py", "custom_generate/requirements.txt")
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


def _download(name: str, files: list[str], revision: str | None, token: str | bool | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    quiet = WEIGHTS[0] not in files and not are_progress_bars_disabled()
    try:
        if quiet:
            disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=["config.json", *files], revision=revision, token=token))
    except Exception as error:  # The hub's client raises a dozen kinds.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        reason = reason.replace(token.strip(), "***") if isinstance(token, str) and token.strip() else reason
        at = f" at revision {revision!r}" if revision else ""
        raise FileNotFoundError(
            f"model {name!r} is not a folder, a preset ({', '.join(PRESETS)}) or a model on the hub{at} ({reason}); "
            "a gated or private one needs an access token"
        ) from None
    finally:
        if quiet:
            enable_progress_bars()


def fetch(
    name: str | os.PathLike[str],
    files: list[str],
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    config: bool = True,
) -> Path:
    """The folder that holds those of `files` that the model has, and unless `config` is False, a config.json."""
    if not (folder := Path(name).expanduser()).is_dir():
        folder = _download(str(name), files, revision, token)
    elif revision:
        raise ValueError(f"revision {revision!r} needs a model on the hub, and {name} is a folder")
    if config and not (folder / "config.json").is_file():
        adapter = "; it is an adapter, so load its base and call load_adapter" * (folder / ADAPTER[0]).is_file()
        raise FileNotFoundError(f"model {str(name)!r} has no config.json{adapter}")
    return folder


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Whether a relative posix name fits one of the patterns, in which `*` stands for no slash."""
    return any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)


def is_companion(name: str) -> bool:
    """Whether a file of this relative posix name can be one of those that travel with a model's weights."""
    return matches(name, COMPANIONS)


def _auto_map_classes(path: Path) -> Iterator[str]:
    """The classes that a config names, each as `module.Class`. A config that cannot be read is reported elsewhere."""
    with suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        auto_map = json.loads(path.read_bytes()).get("auto_map") or {}
        for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            yield from (name for name in (entry if isinstance(entry, list) else [entry]) if isinstance(name, str))


def _remote_code(folder: Path) -> set[str]:
    """The modules that an `auto_map` names, and those that they import. A user's scripts beside them are left out."""
    classes = [name for file in ("config.json", "tokenizer_config.json") for name in _auto_map_classes(folder / file)]
    waiting = [name.partition(".")[0] for name in classes if "--" not in name]  # "repo--module.Class" is elsewhere.
    found = set()
    while waiting:
        name = f"{waiting.pop()}.py"
        if name in found or not is_companion(name) or not (folder / name).is_file():
            continue
        found.add(name)
        source = (folder / name).read_text("utf-8", "replace")
        waiting += re.findall(r"^[ \t]*from[ \t]+\.(\w+)", source, re.MULTILINE)
        for names in re.findall(r"^[ \t]*from[ \t]+\.[ \t]+import[ \t]+(\([^)]*|.*)", source, re.MULTILINE):
            waiting += re.findall(r"\w+", names)
    return found


def companion_names(folder: Path, patterns: tuple[str, ...] = COMPANIONS) -> list[str]:
    """The relative posix names of the files in `folder` that fit the patterns."""
    names = _remote_code(folder) if REMOTE_CODE in patterns else set()
    for pattern in patterns:
        if pattern != REMOTE_CODE:
            names.update(path.relative_to(folder).as_posix() for path in folder.glob(pattern) if path.is_file())
    return sorted(name for name in names if not PurePosixPath(name).name.startswith("."))


def read_companions(folder: Path, patterns: tuple[str, ...] = COMPANIONS) -> dict[str, bytes]:
    """A model's tokenizer files, chat templates, generation config and remote code, by relative posix name."""
    return {name: (folder / name).read_bytes() for name in companion_names(folder, patterns)}
