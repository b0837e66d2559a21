"""Finds the files that `--data` means: through folders and links, and of a data set with splits only one."""

import os
import re
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from .files import KINDS, DataFile, begins_as_json, kind_of, partner, suffix_of

Skip = Callable[[Path], bool]
# The words by which Hugging Face's `datasets` knows a split, in a file's or a folder's name.
SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}
_ABOUT_THE_SET = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_BESIDE_ARROW = re.compile(r"state\.json|cache-\w+\.arrow")  # what `save_to_disk` and `map` leave beside the rows
_DOCUMENTS = (".md", ".rst", ".py")  # A project's test_x.py is no split.


def _walk(folder: Path, skip: Skip, seen: set[Path]) -> Iterator[Path]:
    """Each folder once, so that links may form a loop."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if path.name.startswith(".") or skip(path):
            continue
        if not path.exists():
            warnings.warn(f"left out {path}, a broken link to {os.readlink(path)}", stacklevel=1)
        elif path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            yield from _walk(path, skip, seen)


def _kind_in_folder(path: Path) -> str | None:
    suffix = suffix_of(path)
    return KINDS.get(suffix) or ("json" if not suffix and begins_as_json(path) else None)


def _split_named(name: str) -> str | None:
    """By the first such word, so that a folder's name outranks a file's."""
    words = re.findall(r"[a-z]+", name.lower())
    return next((split for word in words for split, names in SPLITS.items() if word in names.split("|")), None)


def _splits_on_card(card: Path) -> dict[str, str | None]:
    """The patterns that a data set's README.md lists for its default configuration, each with its split."""
    from huggingface_hub import metadata_load

    try:
        configs: list[Any] = (metadata_load(card) or {}).get("configs", [])
        default = [c for c in configs if len(configs) == 1 or c.get("default") or c.get("config_name") == "default"]
        entries = [(e["path"], e["split"]) for config in default[:1] for e in config["data_files"]]
        return {p: _split_named(split) for path, split in entries for p in ([path] if isinstance(path, str) else path)}
    except Exception:  # Any README may lie here. One that lists no splits leaves them to the files' names.
        return {}


def _one_split(folder: Path, files: list[DataFile], held_out: bool) -> list[DataFile]:
    names = {file: file.path.relative_to(folder).as_posix() for file in files}
    card = _splits_on_card(folder / "README.md")
    splits = {file: next((s for p, s in card.items() if fnmatch(name, p)), None) for file, name in names.items()}
    if not (listed := any(splits.values())):
        splits = {f: None if suffix_of(f.path) in _DOCUMENTS else _split_named(name) for f, name in names.items()}
    found = set(splits.values())
    if not listed and found.isdisjoint(("validation", "test")):
        return files
    unnamed = [file for file in files if not splits[file] and suffix_of(file.path) not in _DOCUMENTS]
    if not listed and all(file.kind == "text" for file in files) and (unnamed or "train" not in found):
        return files  # The words are likelier parts of titles.
    wanted = [split for split in (("validation", "test") if held_out else ("train", None)) if split in found]
    if not wanted or len(found) == 1:
        return files
    left = [names[file] for file in files if splits[file] != wanted[0]]
    took = f"its {wanted[0]} split" if wanted[0] else "the files that are not held out"
    warnings.warn(
        f"{folder} has splits: took {took}, and left out {len(left)} file(s), such as {left[0]}", stacklevel=1
    )
    return [file for file in files if splits[file] == wanted[0]]


def _describes_the_set(path: Path) -> bool:
    saved_to_disk = _BESIDE_ARROW.fullmatch(path.name) and path.with_name("dataset_info.json").exists()
    return bool(saved_to_disk or _ABOUT_THE_SET.fullmatch(path.name))


def _in_folder(folder: Path, skip: Skip, held_out: bool) -> list[DataFile]:
    kinds = {path: _kind_in_folder(path) for path in sorted(_walk(folder, skip, set()), key=lambda p: str(p).lower())}
    if not (known := [DataFile(path, kind) for path, kind in kinds.items() if kind]):
        raise ValueError(f"{folder} holds no {', '.join(KINDS)} file")
    if others := [path for path, kind in kinds.items() if not kind]:
        warnings.warn(
            f"left out {len(others)} file(s) of other kinds in {folder}, such as {others[0].name}", stacklevel=1
        )
    if any(file.kind != "text" for file in known):  # Among plain documents, a README is one more.
        known = [file for file in known if not _describes_the_set(file.path)] or known
    return _one_split(folder, known, held_out)


def list_files(
    names: Sequence[str], in_folder: Callable[[Path], list[DataFile]], kind: Callable[[Path], str]
) -> list[DataFile]:
    """With no names, the Python standard library's own source files. An indexed data set comes last, as its .idx."""
    if not names:
        return [DataFile(path, "text") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    found: list[DataFile] = []
    for path in (Path(name).expanduser() for name in names):
        if path.exists():
            found += in_folder(path) if path.is_dir() else [DataFile(path, kind(path))]
        elif partner(path, ".idx").is_file():
            found.append(DataFile(path, "indexed"))
        else:
            link = f": it is a broken link to {os.readlink(path)}" if path.is_symlink() else ""
            raise FileNotFoundError(f"data file {path} does not exist{link}")
    indexed = dict.fromkeys(DataFile(partner(f.path, ".idx"), f.kind) for f in found if f.kind == "indexed")
    return [*(file for file in found if file.kind != "indexed"), *indexed]


def find_files(names: Sequence[str], skip: Skip, held_out: bool) -> list[DataFile]:
    """`skip` says what in a folder is no data. `held_out` takes a data set's validation or test split."""
    return list_files(names, lambda folder: _in_folder(folder, skip, held_out), kind_of)
