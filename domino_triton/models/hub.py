"""Finds a model's files, in a folder or on the Hugging Face hub."""

import os
from pathlib import Path

from .presets import PRESETS

# Copied into an export as they came: transformers 4 cannot read a tokenizer that version 5 has saved.
COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "generation_config.json"),
)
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


def read_companions(folder: Path, names: tuple[str, ...] = COMPANIONS) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
