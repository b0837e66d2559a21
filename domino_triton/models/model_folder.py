"""Puts a model or an adapter into a folder in place of what was there, and leaves the user's own files alone."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from .checksums import CONFIG_KEY, Outline, Record, crc32, record_in, write_weights, written_by_us
from .hub import (
    ADAPTER,
    CONFIG,
    GENERATION,
    TOKENIZER,
    WEIGHTS,
    is_tokenizer_file,
    read_tokenizer_files,
    shards,
    tokenizer_file_names,
)
from .replacing import replacing
from .tokenizer_files import (
    SETTINGS,
    has_vocabulary,
    tokenizer_among,
    vocabulary,
    with_special_tokens_in_settings,
    without_tokenizer,
)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where the weights that are being saved come from."""

    tokenizer_files: Mapping[str, bytes]
    tokenizer_given: bool = False  # by a trainer or a run, and not just loaded with the weights
    made_at: float = (
        math.inf
    )  # when the model was made; a tokenizer that was saved since then is meant for it
    base_folders: frozenset[Path] = frozenset()  # those that hold an adapter's base
    checkpoint: str | None = None  # as in `Record`


@dataclass(frozen=True)
class Contents:
    """The model and the adapter that a folder holds, by relative posix name."""

    folder: Path
    model: list[str]  # weights, index and config
    adapter: list[str]

    @classmethod
    def of(cls, folder: Path) -> "Contents":
        model = set(tokenizer_file_names(folder, WEIGHTS))
        with suppress(OSError, ValueError):
            model.update(
                name for name in shards(folder) if "/" not in name and (folder / name).is_file()
            )
        if model and (folder / CONFIG).is_file():
            model.add(CONFIG)
        return cls(folder, sorted(model), tokenizer_file_names(folder, ADAPTER))

    def weights(self, names: list[str] | None = None) -> list[Path]:
        names = [*self.model, *self.adapter] if names is None else names
        return [self.folder / name for name in names if name.endswith(".safetensors")]

    def are_ours(self, names: list[str] | None = None) -> bool:
        weights = self.weights(names)
        return bool(weights) and all(map(written_by_us, weights))

    def records(self) -> list[Record]:
        firsts = [*self.weights(self.model)[:1], *self.weights(self.adapter)]
        return [record for record in map(record_in, firsts) if record is not None]

    def recorded_tokenizer_files(self) -> dict[str, str]:
        """The checksums of those that we wrote with the weights."""
        return {
            name: crc
            for record in self.records()
            for name, crc in record.files.items()
            if is_tokenizer_file(name)
        }


def _is_meant_for(
    origin: Origin, contents: Contents, present: Mapping[str, bytes], foreign: set[str]
) -> bool:
    """Whether tokenizer files that we did not write are for the new weights, or only for the earlier ones."""
    single_files = foreign.isdisjoint((SETTINGS, "tokenizer.json"))
    if origin.tokenizer_given:
        return single_files and foreign.isdisjoint(origin.tokenizer_files)
    if not contents.weights():
        return True
    if any((contents.folder / name).stat().st_mtime >= origin.made_at for name in foreign):
        return True
    if contents.records() and single_files:
        return True
    ours = vocabulary(origin.tokenizer_files) or {}
    theirs = vocabulary(present) or {}
    if (
        contents.records()
    ):  # They were saved or edited on purpose, but perhaps for a model with another vocabulary.
        return ours.items() <= theirs.items()
    return bool(ours) and ours.items() < theirs.items()


def _choose_tokenizer(
    origin: Origin, contents: Contents, keep_model: bool
) -> tuple[dict[str, bytes], set[str]]:
    """The tokenizer files to write, and the names of those in the folder that stay."""
    own = tokenizer_among(origin.tokenizer_files)
    present = read_tokenizer_files(contents.folder, TOKENIZER)
    recorded = contents.recorded_tokenizer_files()
    foreign = {name for name, data in present.items() if recorded.get(name) != crc32(data)}
    if present == own:
        return {}, set(present)
    if not has_vocabulary(own):
        saved_at = max((path.stat().st_mtime for path in contents.weights()), default=0.0)
        saved_since = any((contents.folder / name).stat().st_mtime > saved_at for name in present)
        if foreign or saved_since or keep_model:
            return {name: data for name, data in own.items() if name not in present}, set(present)
    own = with_special_tokens_in_settings(own)
    if not foreign or not _is_meant_for(origin, contents, present, foreign):
        return own, set()
    if SETTINGS in foreign and has_vocabulary(
        present
    ):  # A whole tokenizer, which any file of ours could contradict.
        return {}, set(present)
    return {name: data for name, data in own.items() if name not in foreign}, foreign


def _keeps_model(origin: Origin, contents: Contents) -> bool:
    """Whether the model in a folder stays under an adapter. transformers will apply the adapter to it."""
    if not contents.model:
        return False
    if contents.folder.resolve() in origin.base_folders:
        return True
    if contents.are_ours(contents.model):
        return False
    raise FileExistsError(
        f"{contents.folder} holds a model that is not this adapter's base, and that we did not write; "
        "save the adapter to a folder of its own"
    )


def _as_json(settings: Mapping[str, Any]) -> bytes:
    return json.dumps(settings, indent=2, sort_keys=True).encode()


def replace_model(
    folder: Path,
    origin: Origin,
    *,
    settings: Mapping[str, Any],
    files: Mapping[str, Outline],
    tensors: Iterator[tuple[str, Tensor]],
    index: Mapping[str, Any] | None = None,
) -> None:
    """Writes the weights `files` of a model or of an adapter, with its config and companions, as one step."""
    is_adapter = ADAPTER[1] in files
    stamp = {CONFIG_KEY: crc32(_as_json(settings))}
    if is_adapter:  # peft warns of a key that it does not know, and reads this one only if there is no task_type.
        small = {ADAPTER[0]: _as_json({**settings, "auto_mapping": stamp})}
    else:
        small = {CONFIG: _as_json({**settings, **stamp})}
    if index is not None:
        small[WEIGHTS[1]] = _as_json(index)

    with replacing(folder) as replacement:
        contents = Contents.of(folder)
        keep_model = is_adapter and _keeps_model(origin, contents)
        tokenizer, staying = _choose_tokenizer(origin, contents, keep_model)
        small |= tokenizer | without_tokenizer(origin.tokenizer_files)
        recorded = contents.recorded_tokenizer_files()

        replacement.outdated.update(
            contents.adapter, set(tokenizer_file_names(folder, TOKENIZER)) - staying
        )
        if not keep_model:
            replacement.outdated.update(contents.model, recorded.keys() - staying)
        if not keep_model and contents.weights() and not contents.records():
            replacement.outdated.add(GENERATION)  # It says where the earlier model stops.

        checksums = {name: crc for name, crc in recorded.items() if name in staying}
        for name, data in small.items():
            replacement.write(name, data)
            checksums[name] = crc32(data)
        record = Record(config=stamp[CONFIG_KEY], files=checksums, checkpoint=origin.checkpoint)
        write_weights(
            {replacement.staging / name: outline for name, outline in files.items()},
            tensors,
            record,
        )
