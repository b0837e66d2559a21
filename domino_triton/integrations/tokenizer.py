"""Passes a tokenizer between a trainer and the files that its model is saved with."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..models.files.hub import PROCESSOR, PROCESSOR_TEMPLATE, TOKENIZER, fetch, read_tokenizer_files
from ..models.files.kimi_tokenizer import MODULES, is_kimis, prepare_chats_as_its_code, without_code
from ..models.files.tokenizer_files import (
    SETTINGS,
    in_temporary_folder,
    lend_processor_template,
    processor_template,
    tokenizer_among,
    vocabulary,
)
from ..models.model import Model

_HOW_IT_WAS_LOADED = ("is_local", "local_files_only", "name_or_path")


def own_tokenizer(model: Model, trust_remote_code: bool) -> Any:
    """Loads the model's tokenizer as TRL would, and with any template that is the processor's."""
    files = model.decoder.source.tokenizer_files
    if is_kimis(files) and not trust_remote_code:
        tokenizer = _loaded(AutoTokenizer, _readable(files))
        prepare_chats_as_its_code(tokenizer, files)
        return tokenizer
    name = model.name_or_path
    revision = model.decoder.source.revision
    tokenizer = AutoTokenizer.from_pretrained(
        name,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    if not tokenizer.chat_template:
        folder = fetch(name, [PROCESSOR_TEMPLATE], revision=revision, config=False)
        lend_processor_template(tokenizer, read_tokenizer_files(folder, (PROCESSOR_TEMPLATE,)))
    return tokenizer


def _readable(files: Mapping[str, bytes]) -> Mapping[str, bytes]:
    """Converts Kimi's tokenizer to files that transformers reads without code."""
    return without_code(files, json.loads(files.get(SETTINGS, b"{}"))) if is_kimis(files) else files


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _loaded(kind: Any, files: Mapping[str, bytes]) -> Any:
    with in_temporary_folder(files) as folder:
        return kind.from_pretrained(folder)


def _comparable(files: Mapping[str, bytes]) -> dict[str, Any]:
    settings = json.loads(files[SETTINGS])
    for key in _HOW_IT_WAS_LOADED:
        settings.pop(key, None)
    return {**files, SETTINGS: settings}


def _is_unchanged(
    tokenizer: Any,
    files: Mapping[str, bytes],
    original: Mapping[str, bytes],
) -> bool:
    """Whether the tokenizer, which saves itself as `files`, is still what `original` describes."""
    if "tokenizer.json" not in original or vocabulary(original) != vocabulary(files):
        return False
    try:
        reloaded = _loaded(type(tokenizer), original)
    except (OSError, ValueError):  # It is a processor, and the model came without one.
        return False
    if tokenizer.chat_template:
        lend_processor_template(reloaded, original)
    return _comparable(_files_of(reloaded)) == _comparable(files)


def give_tokenizer(model: Model, tokenizer: Any) -> None:
    """Replaces the model's tokenizer files, unless they describe this tokenizer or processor.

    Those are worth keeping, since transformers 4 cannot read what version 5 saves.
    """
    source = model.decoder.source
    files = _files_of(tokenizer)
    is_processor = not files.keys().isdisjoint(PROCESSOR)
    replaced = (*TOKENIZER, *PROCESSOR) if is_processor else TOKENIZER
    original = tokenizer_among(source.tokenizer_files, replaced)
    described = original
    with suppress(ValueError):  # A damaged vocabulary describes no tokenizer.
        described = tokenizer_among(_readable(source.tokenizer_files), replaced)
    if tokenizer_among(files, replaced) == original or _is_unchanged(tokenizer, files, described):
        return
    outdated = {*original, *MODULES} if "tokenizer.json" in files else set(original)
    kept = {name: data for name, data in source.tokenizer_files.items() if name not in outdated}
    source.take_files(kept | processor_template(original, files) | files, model.config)
