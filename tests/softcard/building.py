"""Builds native/ into the library that stands in for NVIDIA's, once for each source version."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
BUILT = Path(sys.prefix) / "softcard-build"
LIBRARY_NAME = "libcuda.so.1"
FLAGS = ["-std=c++17", "-fPIC", "-march=native", "-fwrapv", "-fno-strict-aliasing"]
FLAGS += ["-fno-trapping-math", "-fno-math-errno"]
# For the loops that run kernels. -O3 would add a third to the build, and gain nothing.
VECTORISING = [
    "-O2",
    "-ftree-vectorize",
    "-fvect-cost-model=dynamic",
    "--param=vect-epilogues-nomask=0",
]
OPTIMISATION = dict.fromkeys(
    ["elementwise", "loads_and_stores", "machine", "products"], VECTORISING
)


class CannotBuild(Exception):
    pass


def _version():
    """Hashes the sources, the flags, and the instruction set that the library is built for."""
    features = [
        line
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if line.startswith(("flags", "Feat"))
    ]
    digest = hashlib.sha256(repr([FLAGS, OPTIMISATION, features[:1]]).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.name.encode() + source.read_bytes())
    return digest.hexdigest()[:16]


def _include_flags():
    """Finds CUDA's headers: torch's wheels have all but the folder crt/, which Triton's has."""
    folders = []
    for packages in sysconfig.get_path("platlib"), *sys.path:
        folders += [
            Path(packages, "nvidia/cu13/include"),
            Path(packages, "triton/backends/nvidia/include"),
        ]
    if not any((folder / "cuda_runtime_api.h").exists() for folder in folders[::2]):
        raise CannotBuild(
            "the simulated card needs a build of torch for CUDA 13, such as the one on PyPI"
        )
    return [f"-I{folder}" for folder in folders if folder.exists()]


def _run(*command):
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise CannotBuild(
            f"the simulated card does not compile (it needs g++ 12 or later):\n{finished.stderr}"
        )


def _build(library):
    compiler = shutil.which("g++")
    if compiler is None:
        raise CannotBuild("the simulated card needs a C++ compiler: install g++")
    includes = _include_flags()
    print("softcard: building the simulated card", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:

        def compile_source(source):
            made = Path(scratch, source.stem + ".o")
            _run(
                compiler,
                *OPTIMISATION.get(source.stem, ["-O1"]),
                *FLAGS,
                *includes,
                "-c",
                source,
                "-o",
                made,
            )
            return made

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_source, sorted(SOURCES.glob("*.cpp"))))
        linked = Path(scratch, LIBRARY_NAME)
        linker_flags = f"-Wl,-soname,{LIBRARY_NAME},--version-script,{SOURCES / 'exports.map'}"
        _run(compiler, "-shared", linker_flags, *objects, "-o", linked)
        nvml = library.with_name("libnvidia-ml.so.1")
        nvml.unlink(missing_ok=True)
        nvml.symlink_to(LIBRARY_NAME)
        linked.replace(library)


@cache
def build_library():
    """Returns the library's path."""
    library = BUILT / f"library-{_version()}" / LIBRARY_NAME
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _build(library)
    return library
