"""A simulated CUDA card beneath the real CUDA build of torch and Triton. See README.md.

Importing this is cheap, and gives no card: a process has one only if it was started with
`environment()`.
"""

import ctypes
import os
import sys
from pathlib import Path

from tests.softcard.building import BUILT, LIBRARY_NAME, build_library

STARTUP = Path(__file__).parent / "startup"
TRITON_CACHE = BUILT / "triton"


def active():
    """Whether this process has the simulated card, and CUDA_VISIBLE_DEVICES does not hide it."""
    return (
        hasattr(ctypes.CDLL(None), "soft_enqueue") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    )


def _entries(variables, name):
    return [entry for entry in variables.get(name, "").split(os.pathsep) if entry]


def environment_without_card():
    """Returns this process's environment, for a subprocess that is to have no simulated card."""
    variables = dict(os.environ)
    libraries = [
        entry for entry in _entries(variables, "LD_PRELOAD") if Path(entry).name == LIBRARY_NAME
    ]
    ours = {str(STARTUP), str(TRITON_CACHE), *libraries, *map(os.path.dirname, libraries)}
    for name in (
        "LD_PRELOAD",
        "LD_LIBRARY_PATH",
        "PYTHONPATH",
        "TRITON_LIBCUDA_PATH",
        "TRITON_CACHE_DIR",
    ):
        kept = [entry for entry in _entries(variables, name) if entry not in ours]
        variables.pop(name, None)
        if kept:
            variables[name] = os.pathsep.join(kept)
    return variables


def environment(**settings):
    """The environment for a subprocess with the card, which is built if need be.

    Each setting is an environment variable, as in `environment(SOFTCARD_SM=80)`. One that is None
    is removed.
    """
    library = build_library()
    variables = environment_without_card()
    for name, value in settings.items():
        variables.pop(name, None)
        if value is not None:
            variables[name] = str(value)
    first_entries = {
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": library.parent,
        "PYTHONPATH": STARTUP,
        "PATH": Path(sys.executable).parent,
    }
    for name, entry in first_entries.items():
        variables[name] = os.pathsep.join([str(entry), *_entries(variables, name)])
    variables["TRITON_LIBCUDA_PATH"] = str(library.parent)
    variables.setdefault("TRITON_CACHE_DIR", str(TRITON_CACHE))
    variables.setdefault("OMP_NUM_THREADS", "1")
    return variables
