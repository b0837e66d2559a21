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


def fetch(name: str | os.PathLike[str], files: list[str]) -> Path:
    """The folder that holds those of `files` that the model has."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

        quiet = WEIGHTS[0] not in files and not are_progress_bars_disabled()
        try:
            if quiet:
                disable_progress_bars()
            folder = Path(snapshot_download(str(name), allow_patterns=["config.json", *files]))
        except Exception as error:  # The hub's client raises a dozen kinds.
            reason = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            raise FileNotFoundError(
                f"model {str(name)!r} is not a folder, a preset ({', '.join(PRESETS)}) or a model on the hub ({reason})"
            ) from None
        finally:
            if quiet:
                enable_progress_bars()
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"model {str(name)!r} has no config.json")
    return folder


def read_companions(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in COMPANIONS if (folder / name).is_file()}
