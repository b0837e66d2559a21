"""Finds the files that `--data` means, through folders, links and the hub.

A file that is held out is never among them. A data set on the Hugging Face hub is named
ORG/NAME[@REVISION][:CONFIG][:SPLIT].
"""

import filecmp
import os
import re
import sysconfig
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...models.files.hub import download_failure
from .files import KINDS, UNREADABLE, DataFile, indexed_file, kind_of, suffix_of
from .splits import DOCUMENTS, one_split, read_card, wanted_split

# Up to so many scripts beside records are taken for the tools that made them. More may be a
# corpus of code.
MOST_SCRIPTS = 10

_ABOUT_THE_SET = re.compile(
    r"((readme|licen[cs]e|requirements)([-_.][\w.-]*)?"
    r"|copying|notice|notes|todo|changelog|citation|contributing)\.(md|rst|txt)"
    r"|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
# What `save_to_disk` and `map` leave beside the records.
_BESIDE_ARROW = re.compile(r"state\.json|cache-\w+\.arrow")
_HIDDEN = (".", "~$", "__pycache__")  # The second is Excel's lock on an open workbook.
_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?(?P<choices>(:[^:]+){0,2})"
)


@dataclass
class Finder:
    """Finds the files of --data, or with `held_out` those of --eval-data."""

    held_out: bool = False
    skip: Callable[[Path], bool] = lambda path: False  # what in a folder is no data
    token: str | None = None  # for the hub
    # The files of --eval-data. They are left out under any name, and so are their copies.
    excluded: Sequence[DataFile] = ()
    left_out: list[Path] = field(default_factory=list, init=False)  # of those, by the last `find`

    def find(self, names: Sequence[str]) -> list[DataFile]:
        """Returns the files that the names mean; with no names, Python's standard library.

        An indexed data set comes last, as its .idx.
        """
        self.left_out.clear()
        found = [file for name in names for file in self._files_named(name)]
        if not names:
            library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
            found = self._without_excluded([DataFile(path, "text") for path in library])
        if not found and not self.left_out:
            raise ValueError(f"{' '.join(names)} holds only files that describe a data set")
        if not found:
            raise ValueError(
                f"all of --data {' '.join(names)} is in --eval-data too, so nothing is left to "
                "train on; put the held-out records in a file of their own, and give that to "
                "--eval-data"
            )
        if self.left_out:
            warnings.warn(
                f"left {len(self.left_out)} file(s) of --eval-data out of training, "
                f"such as {self.left_out[0]}",
                stacklevel=1,
            )
        others = [file for file in found if file.kind != "indexed"]
        indexes = [indexed_file(file.path, ".idx") for file in found if file.kind == "indexed"]
        return others + [DataFile(path, "indexed") for path in dict.fromkeys(indexes)]

    def _files_named(self, name: str) -> list[DataFile]:
        path = Path(name).expanduser()
        if path.is_dir():
            return self._files_in(path, [])
        if path.exists():
            return self._without_excluded([DataFile(path, kind_of(path) or "text")])
        if indexed_file(path, ".idx").is_file():
            return self._without_excluded([DataFile(path, "indexed")])
        folder_name, *choices = path.name.split(":")
        if choices and (path.parent / folder_name).is_dir():
            return self._files_in(path.parent / folder_name, choices)
        hub_name = _parse_hub_name(name)
        if hub_name:
            folder, choices = _download(hub_name, self.held_out, self.token)
            return self._files_in(folder, choices, from_hub=True)
        link = f": it is a broken link to {os.readlink(path)}" if path.is_symlink() else ""
        raise FileNotFoundError(f"data file {path} does not exist{link}")

    def _files_in(
        self,
        folder: Path,
        choices: Sequence[str],
        from_hub: bool = False,
    ) -> list[DataFile]:
        paths = sorted(_walk(folder, self.skip, set()), key=lambda path: str(path).lower())
        if from_hub:
            paths = [path for path in paths if suffix_of(path) not in DOCUMENTS]
        card = read_card(folder, choices)
        if card:  # It says what is data, so another file that cannot be read is no loss.
            paths = [
                path
                for path in paths
                if suffix_of(path) not in UNREADABLE
                or card.lists(path.relative_to(folder).as_posix())
            ]
        files = _data_files(folder, paths)
        kept = self._without_excluded(files)
        plain_documents = len(kept) == len(files) and all(file.kind == "text" for file in files)
        if not plain_documents:
            kept = _without_tools(folder, kept)
        if not kept:
            return []
        return one_split(folder, kept, card, choices, self.held_out)

    def _without_excluded(self, files: list[DataFile]) -> list[DataFile]:
        kept = []
        for file in files:
            if self._is_excluded(_contents_path(file)):
                self.left_out.append(file.path)
            else:
                kept.append(file)
        return kept

    def _is_excluded(self, path: Path) -> bool:
        return path.is_file() and any(
            path.samefile(other) or filecmp.cmp(path, other, shallow=False)
            for other in self._excluded_by_size.get(path.stat().st_size, [])
        )

    @cached_property
    def _excluded_by_size(self) -> dict[int, list[Path]]:
        by_size = defaultdict(list)
        for path in map(_contents_path, self.excluded):
            if path.is_file():
                by_size[path.stat().st_size].append(path)
        return by_size


def _contents_path(file: DataFile) -> Path:
    return indexed_file(file.path, ".bin") if file.kind == "indexed" else file.path


# Folders


def _walk(folder: Path, skip: Callable[[Path], bool], seen: set[Path]) -> Iterator[Path]:
    """Yields the files under a folder. It enters each folder once, so links may form a loop."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if path.name.startswith(_HIDDEN) or skip(path):
            continue
        if not path.exists():
            raise FileNotFoundError(
                f"{path} is a broken link to {os.readlink(path)}; mend it or remove it"
            )
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            yield from _walk(path, skip, seen)


def _data_files(folder: Path, paths: list[Path]) -> list[DataFile]:
    """Returns those of a folder's files that hold data, and warns of the others."""
    files = []
    others = []
    for path in paths:
        kind = kind_of(path) if suffix_of(path) in ("", *KINDS, *UNREADABLE) else None
        if kind:
            files.append(DataFile(path, kind))
        else:
            others.append(path)
    if not files:
        raise ValueError(f"{folder} holds no {', '.join(KINDS)} file")
    if others:
        warnings.warn(
            f"left out {len(others)} file(s) of other kinds in {folder}, such as {others[0].name}",
            stacklevel=1,
        )
    return files


def _describes_the_set(path: Path) -> bool:
    if _BESIDE_ARROW.fullmatch(path.name) and path.with_name("dataset_info.json").exists():
        return True
    return bool(_ABOUT_THE_SET.fullmatch(path.name))


def _without_tools(folder: Path, files: list[DataFile]) -> list[DataFile]:
    """Drops the files that describe a data set, and the scripts that made its records."""
    files = [file for file in files if not _describes_the_set(file.path)]
    records = [file.path for file in files if file.kind != "text"]
    scripts = [file for file in files if suffix_of(file.path) == ".py"]
    if not records or not scripts:
        return files
    if len(scripts) > MOST_SCRIPTS:
        raise ValueError(
            f"{folder} has {len(scripts)} scripts, and records such as {records[0]}; "
            "name what you mean"
        )
    warnings.warn(
        f"left out {len(scripts)} script(s) beside records, such as {scripts[0].path}",
        stacklevel=1,
    )
    return [file for file in files if file not in scripts]


# The hub


def is_on_hub(name: str) -> bool:
    return _parse_hub_name(name) is not None


def pin_revision(name: str, token: str | None) -> str:
    """Puts today's commit into a hub name, so that a run resumes on the same data.

    A path stays as it is.
    """
    hub_name = _parse_hub_name(name)
    if hub_name is None:
        return name
    commit = _snapshot(hub_name, ["README.md"], token).name
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        return name
    return f"{hub_name['repo']}@{commit}{hub_name['choices']}"


def _parse_hub_name(name: str) -> re.Match[str] | None:
    """Returns None for a path: one that begins with an existing folder, or ends as data does."""
    hub_name = _HUB_NAME.fullmatch(name)
    if hub_name is None or Path(name).exists():
        return None
    repo = Path(hub_name["repo"])
    if not hub_name["revision"] and (repo.parent.exists() or suffix_of(repo) in KINDS):
        return None
    return hub_name


def _download(hub_name: re.Match[str], held_out: bool, token: str | None) -> tuple[Path, list[str]]:
    """Returns a data set's folder, and the choices to make in it.

    If its card lists splits, only one of them is fetched.
    """
    choices = hub_name["choices"].split(":")[1:]
    card = read_card(_snapshot(hub_name, ["README.md"], token), choices)
    if card is None or not card.splits:
        subfolder = card.subfolder if card else ""
        patterns = [f"{subfolder}*{suffix}*" for suffix in KINDS if suffix not in DOCUMENTS]
    else:
        split = wanted_split(Path(hub_name["repo"]), list(card.splits), card.asked, held_out)
        # The client's * crosses folders.
        patterns = [pattern.replace("**/", "*") for pattern in card.splits[split]]
        if not card.asked:
            choices.append(split)
    return _snapshot(hub_name, patterns, token), choices


def _snapshot(hub_name: re.Match[str], patterns: list[str], token: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            hub_name["repo"],
            repo_type="dataset",
            allow_patterns=patterns,
            revision=hub_name["revision"],
            token=token,
        )
        return Path(folder)
    except Exception as error:  # The hub's client raises a dozen kinds.
        raise FileNotFoundError(
            f"data {hub_name[0]!r} is not a file, a folder or a data set on the hub "
            f"({download_failure(error, token)}); a gated or private one needs an access token"
        ) from None
