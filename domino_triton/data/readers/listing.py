"""Finds the files that `--data` means: through folders, links and the hub, and never one that is held out."""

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

from . import hub_sets
from .files import KINDS, UNREADABLE, DataFile, kind_of, partner, suffix_of
from .splits import DOCUMENTS, one_split, read_card

SCRIPTS = 10  # Beside records, so many are taken for the tools that made them. More may be a corpus of code.
_ABOUT_THE_SET = re.compile(
    r"((readme|licen[cs]e|requirements)([-_.][\w.-]*)?|copying|notice|notes|todo|changelog|citation|contributing)"
    r"\.(md|rst|txt)|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)
_BESIDE_ARROW = re.compile(
    r"state\.json|cache-\w+\.arrow"
)  # what `save_to_disk` and `map` leave beside the rows
_HIDDEN = (".", "~$", "__pycache__")  # The second is Excel's lock on an open workbook.


def _walk(folder: Path, skip: Callable[[Path], bool], seen: set[Path]) -> Iterator[Path]:
    """Each folder once, so that links may form a loop."""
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


def _kind_in_folder(path: Path) -> str | None:
    return kind_of(path) if suffix_of(path) in ("", *KINDS, *UNREADABLE) else None


def _describes_the_set(path: Path) -> bool:
    saved_to_disk = (
        _BESIDE_ARROW.fullmatch(path.name) and path.with_name("dataset_info.json").exists()
    )
    return bool(saved_to_disk or _ABOUT_THE_SET.fullmatch(path.name))


def _without_tools(folder: Path, files: list[DataFile]) -> list[DataFile]:
    """A data set's files, less what describes it and the scripts that made its records."""
    files = [file for file in files if not _describes_the_set(file.path)]
    records = next((file.path for file in files if file.kind != "text"), None)
    scripts = [file for file in files if records and suffix_of(file.path) == ".py"]
    if len(scripts) > SCRIPTS:
        raise ValueError(
            f"{folder} has {len(scripts)} scripts, and records such as {records}; name what you mean"
        )
    if scripts:
        warnings.warn(
            f"left out {len(scripts)} script(s) beside records, such as {scripts[0].path}",
            stacklevel=1,
        )
    return [file for file in files if file not in scripts]


def _contents(file: DataFile) -> Path:
    return partner(file.path, ".bin") if file.kind == "indexed" else file.path


@dataclass
class Finder:
    """Finds the files of --data, or with `held_out` those of --eval-data."""

    held_out: bool = False
    skip: Callable[[Path], bool] = lambda path: False  # what in a folder is no data
    token: str | None = None  # for the hub
    excluded: Sequence[
        DataFile
    ] = ()  # the files of --eval-data, which are left out under any name, copies too
    left_out: list[Path] = field(default_factory=list, init=False)

    @cached_property
    def _excluded_by_size(self) -> dict[int, list[Path]]:
        by_size = defaultdict(list)
        for path in map(_contents, self.excluded):
            if path.is_file():
                by_size[path.stat().st_size].append(path)
        return by_size

    def _not_excluded(self, files: list[DataFile]) -> list[DataFile]:
        kept = []
        for file in files:
            path = _contents(file)
            alike = self._excluded_by_size.get(path.stat().st_size, []) if path.is_file() else []
            if any(
                path.samefile(other) or filecmp.cmp(path, other, shallow=False) for other in alike
            ):
                self.left_out.append(file.path)
            else:
                kept.append(file)
        return kept

    def _in_folder(
        self, folder: Path, choices: Sequence[str], from_hub: bool = False
    ) -> list[DataFile]:
        paths = sorted(_walk(folder, self.skip, set()), key=lambda path: str(path).lower())
        if from_hub:
            paths = [path for path in paths if suffix_of(path) not in DOCUMENTS]
        card = read_card(folder, choices)
        if card:  # It says what is data, so another file that cannot be read is no loss.
            paths = [
                p
                for p in paths
                if suffix_of(p) not in UNREADABLE or card.lists(p.relative_to(folder).as_posix())
            ]
        kinds = {path: _kind_in_folder(path) for path in paths}
        files = [DataFile(path, kind) for path, kind in kinds.items() if kind]
        if not files:
            raise ValueError(f"{folder} holds no {', '.join(KINDS)} file")
        if others := [path for path, kind in kinds.items() if not kind]:
            warnings.warn(
                f"left out {len(others)} file(s) of other kinds in {folder}, such as {others[0].name}",
                stacklevel=1,
            )
        kept = self._not_excluded(files)
        if len(kept) < len(files) or any(
            file.kind != "text" for file in files
        ):  # It is no folder of plain documents.
            kept = _without_tools(folder, kept)
        return one_split(folder, kept, card, choices, self.held_out) if kept else []

    def _named(self, name: str) -> list[DataFile]:
        path = Path(name).expanduser()
        if path.is_dir():
            return self._in_folder(path, [])
        if path.exists():
            return self._not_excluded([DataFile(path, kind_of(path) or "text")])
        if partner(path, ".idx").is_file():
            return self._not_excluded([DataFile(path, "indexed")])
        folder, *choices = path.name.split(":")
        if choices and (path.parent / folder).is_dir():
            return self._in_folder(path.parent / folder, choices)
        if hub_sets.is_on_hub(name):
            return self._in_folder(
                *hub_sets.download(name, self.held_out, self.token), from_hub=True
            )
        link = f": it is a broken link to {os.readlink(path)}" if path.is_symlink() else ""
        raise FileNotFoundError(f"data file {path} does not exist{link}")

    def find(self, names: Sequence[str]) -> list[DataFile]:
        """With no names, the Python standard library's own source. An indexed data set comes last, as its .idx."""
        self.left_out.clear()
        found = [file for name in names for file in self._named(name)]
        if not names:
            library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
            found = self._not_excluded([DataFile(path, "text") for path in library])
        if not found and not self.left_out:
            raise ValueError(f"{' '.join(names)} holds only files that describe a data set")
        if not found:
            raise ValueError(
                f"all of --data {' '.join(names)} is in --eval-data too, so nothing is left to train on; "
                "put the held-out records in a file of their own, and give that to --eval-data"
            )
        if self.left_out:
            warnings.warn(
                f"left {len(self.left_out)} file(s) of --eval-data out of training, such as {self.left_out[0]}",
                stacklevel=1,
            )
        indexed = dict.fromkeys(
            DataFile(partner(f.path, ".idx"), f.kind) for f in found if f.kind == "indexed"
        )
        return [*(file for file in found if file.kind != "indexed"), *indexed]
