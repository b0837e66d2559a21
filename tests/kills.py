"""Kills a piece of work at each of its file operations in turn, in a fork for each."""

import errno
import itertools
import os
import shutil
import sys
import traceback
from pathlib import Path

CHANGES = {
    "os.rename",
    "os.remove",
    "os.rmdir",
    "os.mkdir",
    "os.link",
    "os.symlink",
    "os.truncate",
    "os.utime",
}
KILLED = 9


def _die_at(number, root):
    seen = itertools.count()

    def hook(event, arguments):
        writes = (
            event == "open"
            and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            and not isinstance(arguments[0], int)
        )
        if not (writes or event in CHANGES):
            return
        path = os.fsdecode(arguments[1 if event == "os.symlink" else 0])
        if (not os.path.isabs(path) or path.startswith(str(root))) and next(seen) == number:
            os._exit(KILLED)

    sys.addaudithook(hook)


def killed_at(number, root, work):
    """Whether the work was killed before its nth operation under `root`, and did not end first."""
    child = os.fork()
    if child == 0:
        try:
            _die_at(number, root)
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, KILLED)
    return status == KILLED


def every_kill(root, work):
    """Yields after each kill and after the whole work. `root` is put back before each."""
    spare = shutil.copytree(root, root.with_name(f"{root.name} as it was"), symlinks=True)
    for number in itertools.count():
        killed = killed_at(number, root, work)
        yield number
        if not killed:
            shutil.rmtree(spare)
            return
        for path in root.iterdir():  # It may be the working directory, so it stays.
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        shutil.copytree(spare, root, symlinks=True, dirs_exist_ok=True)


def visible(folder):
    """What a tool that knows nothing of us reads there."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    names = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if "/." not in f"/{name}"}


def leftovers(folder):
    """Links and work folders that a finished save must not leave."""
    return [path for path in folder.rglob("*") if path.is_symlink() or "saving" in path.name]


def forbid_links(patch):
    """As on exFAT."""

    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    patch.setattr(os, "link", refuse)
    patch.setattr(os, "symlink", refuse)
