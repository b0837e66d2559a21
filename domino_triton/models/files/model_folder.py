"""Puts a model or an adapter into a folder in place of what was there.

The user's own files are left alone. The hard case is a tokenizer that we did not write, which may
be meant for the new weights or only for the earlier ones.
"""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from .carried import CarriedTensors
from .hub import (
    ADAPTER,
    CONFIG,
    GENERATION,
    PROCESSOR_TEMPLATE,
    TOKENIZER,
    WEIGHTS,
    is_tokenizer_file,
    read_tokenizer_files,
    shards,
    tokenizer_file_names,
)
from .replacing import replacing
from .tensor_files import (
    CONFIG_KEY,
    ExportRecord,
    MetaTensors,
    crc32,
    record_in,
    write_weights,
    written_by_us,
)
from .tokenizer_files import (
    SETTINGS,
    has_template,
    has_vocabulary,
    processor_template,
    tokenizer_among,
    vocabulary,
    with_special_tokens_in_settings,
    without_tokenizer,
)

# Mistral publishes a model a second time in a format of its own, which vLLM prefers.
_MISTRAL_WEIGHTS = ("consolidated*.safetensors", "consolidated.safetensors.index.json")
_MISTRAL_CONFIG = "params.json"
# gpt-oss and Llama have copies for their makers' own runtimes, which no server prefers.
_OTHER_COPIES = ("original/*.safetensors", "original/*.pth", "metal/*.bin")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where the weights that are being saved come from."""

    tokenizer_files: Mapping[str, bytes]
    # Whether a trainer or a run gave the tokenizer, and it was not just loaded with the weights.
    tokenizer_given: bool = False
    # When the model was made. A tokenizer that was saved since then is meant for it.
    made_at: float = math.inf
    # The folders that hold an adapter's base.
    base_folders: frozenset[Path] = frozenset()
    # The tensors that came with them, and are no part of the model.
    carried: CarriedTensors = field(default_factory=CarriedTensors)
    # As in `ExportRecord`.
    checkpoint: str | None = None


@dataclass(frozen=True)
class FolderContents:
    """The files of the model and of the adapter that a folder holds, by relative posix name."""

    folder: Path
    model: list[str]  # weights, index and config
    adapter: list[str]

    @classmethod
    def of(cls, folder: Path) -> Self:
        model = set(tokenizer_file_names(folder, WEIGHTS))
        with suppress(OSError, ValueError):
            for name in shards(folder):
                if "/" not in name and (folder / name).is_file():
                    model.add(name)
        if model and (folder / CONFIG).is_file():
            model.add(CONFIG)
        return cls(folder, sorted(model), tokenizer_file_names(folder, ADAPTER))

    def weights(self, names: list[str] | None = None) -> list[Path]:
        """Returns the safetensors files among `names`, or among all."""
        if names is None:
            names = [*self.model, *self.adapter]
        return [self.folder / name for name in names if name.endswith(".safetensors")]

    def are_ours(self, names: list[str] | None = None) -> bool:
        """Whether there are weights among `names`, or among all, and we wrote every one."""
        weights = self.weights(names)
        return bool(weights) and all(map(written_by_us, weights))

    def records(self) -> list[ExportRecord]:
        """Returns the model's record and the adapter's, where they have one."""
        first_files = [*self.weights(self.model)[:1], *self.weights(self.adapter)]
        return [record for record in map(record_in, first_files) if record is not None]

    def recorded_tokenizer_files(self) -> dict[str, str]:
        """Returns the checksums of the tokenizer files that we wrote with the weights."""
        return {
            name: checksum
            for record in self.records()
            for name, checksum in record.files.items()
            if is_tokenizer_file(name)
        }


def replace_model(
    folder: Path,
    origin: Origin,
    *,
    settings: Mapping[str, Any],
    files: Mapping[str, MetaTensors],
    tensors: Iterator[tuple[str, Tensor]],
    index: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model's or an adapter's weights, config and tokenizer files as one step.

    `files` says which of `tensors` go into each safetensors file.
    """
    is_adapter = ADAPTER[1] in files
    stamp = {CONFIG_KEY: crc32(_as_json(settings))}
    if is_adapter:
        # peft warns of a key that it does not know, but not of one within this.
        mapping = (settings.get("auto_mapping") or {}) | stamp
        small_files = {ADAPTER[0]: _as_json({**settings, "auto_mapping": mapping})}
    else:
        small_files = {CONFIG: _as_json({**settings, **stamp})}
    if index is not None:
        small_files[WEIGHTS[1]] = _as_json(index)

    with replacing(folder) as replacement:
        contents = FolderContents.of(folder)
        keep_model = is_adapter and _keeps_model(origin, contents)
        tokenizer, staying = _choose_tokenizer(origin, contents, keep_model)
        small_files |= tokenizer | without_tokenizer(origin.tokenizer_files)
        replacement.outdated |= _outdated_files(contents, staying, keep_model)
        if not is_adapter:
            replacement.outdated |= _copy_in_mistrals_format(contents)
            _warn_of_other_copies(folder)

        recorded = contents.recorded_tokenizer_files()
        checksums = {name: checksum for name, checksum in recorded.items() if name in staying}
        for name, data in small_files.items():
            replacement.write(name, data)
            checksums[name] = crc32(data)
        record = ExportRecord(
            config=stamp[CONFIG_KEY],
            files=checksums,
            checkpoint=origin.checkpoint,
        )
        paths = {replacement.staging / name: held for name, held in files.items()}
        write_weights(paths, tensors, record)


def _as_json(settings: Mapping[str, Any]) -> bytes:
    return json.dumps(settings, indent=2, sort_keys=True).encode()


def _keeps_model(origin: Origin, contents: FolderContents) -> bool:
    """Whether the folder's model stays under a new adapter, which transformers will apply to it."""
    if not contents.model:
        return False
    if contents.folder.resolve() in origin.base_folders:
        return True
    if contents.are_ours(contents.model):
        return False
    raise FileExistsError(
        f"{contents.folder} holds a model that is not this adapter's base, and that we did not "
        "write; save the adapter to a folder of its own"
    )


def _outdated_files(contents: FolderContents, staying: set[str], keep_model: bool) -> set[str]:
    tokenizer = set(tokenizer_file_names(contents.folder, TOKENIZER))
    outdated = {*contents.adapter, *(tokenizer - staying)}
    if keep_model:
        return outdated
    outdated.update(contents.model, contents.recorded_tokenizer_files().keys() - staying)
    if contents.weights() and not contents.records():
        outdated.add(GENERATION)  # It says where the earlier model stops.
    return outdated


def _copy_in_mistrals_format(contents: FolderContents) -> set[str]:
    """Returns the files of the earlier model's second copy, and warns that they are to go."""
    folder = contents.folder
    names = tokenizer_file_names(folder, _MISTRAL_WEIGHTS)
    if not names:
        return set()
    names += tokenizer_file_names(folder, (_MISTRAL_CONFIG,))
    listed = ", ".join(names)
    if not contents.model or contents.are_ours(contents.model):  # They may be the only copy.
        raise FileExistsError(
            f"{folder} holds a model in Mistral's format ({listed}), which vLLM would serve in "
            "place of this one; move those files away, or save to another folder"
        )
    warnings.warn(
        f"saving to {folder} also removes {listed}: they are the earlier model in Mistral's "
        "format, which vLLM would serve in place of this one",
        stacklevel=1,
    )
    return set(names)


def _warn_of_other_copies(folder: Path) -> None:
    names = tokenizer_file_names(folder, _OTHER_COPIES)
    if names:
        listed = " and ".join(sorted({f"{Path(name).parent}/" for name in names}))
        warnings.warn(
            f"saving to {folder} leaves the earlier model's weights in {listed}; "
            "remove them before you share the folder",
            stacklevel=1,
        )


def _choose_tokenizer(
    origin: Origin,
    contents: FolderContents,
    keep_model: bool,
) -> tuple[dict[str, bytes], set[str]]:
    """Returns the tokenizer files to write, and the names of those in the folder that stay."""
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
            if has_template(present):
                own.pop(PROCESSOR_TEMPLATE, None)
            return {name: data for name, data in own.items() if name not in present}, set(present)

    own = with_special_tokens_in_settings(own)
    if not foreign or not _is_meant_for(origin, contents, present, foreign):
        return own, set()
    # A whole tokenizer stays as it is, since any file of ours could contradict it.
    if SETTINGS in foreign and has_vocabulary(present):
        return processor_template(own, present), set(present)
    return {name: data for name, data in own.items() if name not in foreign}, foreign


def _is_meant_for(
    origin: Origin,
    contents: FolderContents,
    present: Mapping[str, bytes],
    foreign: set[str],
) -> bool:
    """Whether the `foreign` tokenizer files, which we did not write, are for the new weights."""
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
    if contents.records():
        # They were saved or edited on purpose, but perhaps for a model with another vocabulary.
        return ours.items() <= theirs.items()
    return bool(ours) and ours.items() < theirs.items()
