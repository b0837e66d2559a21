"""Gives the simulated card its Python half as soon as torch or Triton is imported.

Python runs this file at start-up in every process that has its folder on PYTHONPATH.
"""

import importlib
import os
import sys
from importlib.machinery import PathFinder

ROOT = os.path.abspath(os.path.join(__file__, "../../../.."))
PARTS = {
    "torch": ["work", "aten", "nccl"],
    "triton": ["triton_compiler", "triton_launcher"],
    "domino_triton.scheduler.pinned": ["host"],
}
if os.environ.get("SOFTCARD_REHEARSAL"):
    PARTS["bench.harness"] = ["rehearsal"]


class Finder:
    """Finds `tests` from any folder, and makes importing torch and Triton install the card."""

    def find_spec(self, name, path, target=None):
        if name == "tests":
            return PathFinder.find_spec(name, [ROOT])
        if name not in PARTS:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            for part in PARTS[name]:
                importlib.import_module(f"tests.softcard.{part}").install()

        spec.loader.exec_module = execute_and_install
        return spec


if "libcuda.so.1" in os.environ.get("LD_PRELOAD", ""):
    sys.meta_path.insert(0, Finder())
