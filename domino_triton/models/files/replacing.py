"""Replaces several files of a folder as one step: a kill leaves all the old or all the new.

The folder itself is never moved, so it may be the working directory, a link or a mount point, and
its other files stay. Only plain renames are needed, which NFS has too. In a hidden work folder:

1. The new files are written to `new/`.
2. `old/` gets a hard link to each file that is to change, and `current` is made a symbolic link to
   `old/`.
3. Each name that is to change becomes a symbolic link to `current/NAME`. Every reader still sees
   the old files.
4. One rename points `current` to `new/`. Every reader now sees the new files.
5. Each link is replaced by the file that it leads to, and the work folder is removed.

After a kill, step 5 alone tidies up, whichever side `current` is on. A folder that does not exist
yet is written under a hidden name beside its own, and renamed.

Some file systems have no links, such as exFAT and most mounted buckets. There the commit is a
rename that makes `outdated/`, a list of what has to go, and `recover` carries it out. Meanwhile the
configs are away, so no tool loads a mixture.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from ...folders import writing

WORK = ".domino-triton-saving"
LOCK_SECONDS = 1800  # for another process that is writing the same folder
_NO_LINKS = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EINVAL)


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes) -> None:
    """Writes one file, which is the old one or the new one whenever the process is killed."""
    partial = path.with_name(f".{path.name}")
    with writing(path):
        partial.write_bytes(data)
        sync_to_disk(partial)
    os.replace(partial, path)


@dataclass
class Replacement:
    """What a folder is to get and to lose, by relative posix name."""

    staging: Path  # the new files
    outdated: set[str] = field(default_factory=set)  # removed, unless a new file has that name

    def write(self, name: str, data: bytes) -> None:
        _with_parent(self.staging / name).write_bytes(data)


def _with_parent(path: Path) -> Path:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def names_in(root: Path) -> list[str]:
    """Returns the relative posix names of all files and links below a folder, following no link."""
    if root.is_symlink():
        return []
    paths = []
    for parent, folders, files in os.walk(root):
        paths += [Path(parent, name) for name in folders + files]
    return sorted(path.relative_to(root).as_posix() for path in paths if _is_file_or_link(path))


def _work_folders(folder: Path) -> tuple[Path, Path]:
    """Returns the work folder inside it, and the one beside it for when it does not exist."""
    return folder / WORK, folder.parent / f".{folder.name}{WORK}"


def _lock_file(work: Path) -> Path:
    return work.with_name(f"{work.name}.lock")


@contextmanager
def _locked(work: Path) -> Iterator[None]:
    path = _lock_file(work)
    try:
        held = FileLock(path, timeout=LOCK_SECONDS).acquire()
    except Timeout:
        raise TimeoutError(
            f"another process is writing to {work.parent}; if there is none, remove {path}"
        ) from None
    with held:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _link_text(folder: Path, work: Path, name: str) -> str:
    """Returns a link's target. It is relative, so a folder can be moved after a kill."""
    return os.path.relpath(work / "current" / name, (folder / name).parent.resolve())


def _point(link: Path, text: str, work: Path) -> None:
    """Makes `link` a symbolic link in one rename, whatever was there."""
    os.symlink(text, work / "link")
    os.replace(work / "link", link)


def _commit_with_links(folder: Path, work: Path, names: list[str]) -> None:
    """Does steps 2 to 4."""
    os.symlink("old", work / "current")
    for name in names:
        path = folder / name
        if path.is_symlink():
            os.symlink(path.resolve(), _with_parent(work / "old" / name))
        elif path.exists():
            os.link(path, _with_parent(work / "old" / name))
    sync_to_disk(work)
    for name in names:
        _point(_with_parent(folder / name), _link_text(folder, work, name), work)
    sync_to_disk(folder)
    _point(work / "current", "new", work)
    sync_to_disk(work)


def _is_config(name: str) -> bool:
    return name.endswith("config.json")


def _commit_with_list(folder: Path, work: Path, names: list[str]) -> None:
    (work / "list").mkdir()
    for name in names:
        if _is_config(name) or not (work / "new" / name).exists():
            _with_parent(work / "list" / name).touch()
    os.rename(work / "list", work / "outdated")
    sync_to_disk(work)


def _remove(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    _remove_empty_parents(folder, name)


def _remove_empty_parents(folder: Path, name: str) -> None:
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):  # It stays if it is a link, or holds other files.
            (folder / parent).rmdir()


def _resolve_links(folder: Path, work: Path) -> None:
    """Does step 5."""
    for name in sorted({*names_in(work / "old"), *names_in(work / "new")}):
        path = folder / name
        if path.is_symlink() and os.readlink(path) == _link_text(folder, work, name):
            if os.path.lexists(work / "current" / name):
                os.replace(work / "current" / name, path)
            else:
                path.unlink()
        if not os.path.lexists(path):
            _remove_empty_parents(folder, name)


def _carry_out_list(folder: Path, work: Path) -> None:
    """Moves the new files in and the outdated ones out. The configs go first and come last.

    An entry is struck off the list once it is done, so this can be repeated.
    """
    outdated = names_in(work / "outdated")
    new = names_in(work / "new")

    def remove(configs: bool) -> None:
        for name in outdated:
            if _is_config(name) == configs:
                _remove(folder, name)
                (work / "outdated" / name).unlink()

    def add(configs: bool) -> None:
        for name in new:
            if _is_config(name) == configs:
                os.replace(work / "new" / name, _with_parent(folder / name))

    remove(configs=True)
    add(configs=False)
    remove(configs=False)
    add(configs=True)


def _tidy(folder: Path, work: Path) -> None:
    if work.is_symlink() or not work.is_dir():
        return
    if (work / "outdated").is_dir():
        _carry_out_list(folder, work)
    elif (work / "current").is_symlink() and os.readlink(work / "current") in ("old", "new"):
        _resolve_links(folder, work)
    if folder.is_dir():
        sync_to_disk(folder)
    shutil.rmtree(work)


def _commit(folder: Path, work: Path, outdated: set[str]) -> None:
    new = names_in(work / "new")
    new_files = {work / "new" / name for name in new}
    for path in new_files | {file.parent for file in new_files}:
        sync_to_disk(path)
    if not folder.exists():
        os.rename(work / "new", folder)
        sync_to_disk(folder.parent)
        return
    for name in new:
        if (folder / name).is_dir():
            raise IsADirectoryError(
                f"{folder / name} is a folder, where a file is to be written; move it"
            )
    removed = [name for name in outdated if _is_file_or_link(folder / name)]
    names = sorted({*new, *removed})
    try:
        _commit_with_links(folder, work, names)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        _resolve_links(folder, work)
        _commit_with_list(folder, work, names)


def recover(folder: Path) -> None:
    """Tidies up after a replacement that was killed. It writes nothing where there was none."""
    folder = folder.resolve()
    for work in _work_folders(folder):
        if work.exists() or _lock_file(work).exists():
            with _locked(work):
                _tidy(folder, work)


def recover_for_reading(folder: Path) -> None:
    """Finishes a killed replacement where a reader needs that: on a file system without links.

    The folder may come from anywhere, so nothing is done that would reach outside it.
    """
    folder = folder.resolve()
    work = folder / WORK
    if (work / "outdated").is_dir():
        names = [*names_in(work / "outdated"), *names_in(work / "new")]
        if all((folder / name).parent.resolve().is_relative_to(folder) for name in names):
            recover(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[Replacement]:
    """A context that collects a replacement, and applies it if the block ends without an error.

    Several writers of one folder wait for each other.
    """
    resolved = folder.resolve()
    if resolved.exists() and not resolved.is_dir():
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    inside, beside = _work_folders(resolved)
    with writing(folder):
        while True:
            recover(resolved)
            work = inside if resolved.exists() else _with_parent(beside)
            with _locked(work):
                if work == beside and resolved.exists():  # The writer before us has made it.
                    continue
                _tidy(resolved, work)
                try:
                    (work / "new").mkdir(parents=True)
                    replacement = Replacement(work / "new")
                    yield replacement
                    _commit(resolved, work, replacement.outdated)
                finally:
                    _tidy(resolved, work)
                return
