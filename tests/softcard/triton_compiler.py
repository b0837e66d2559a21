"""Stops Triton's compiler once it knows what a kernel needs, since the binary would never run.

By then it has specialised the kernel, chosen its layouts, pipelined its loops and allocated its
shared and tensor memory. Lowering to LLVM, LLVM itself and ptxas, which take about twice as long as
all that, run only with SOFTCARD_COMPILE=full. A kernel that is cut short has a cache key of its
own, so nothing else can be given one.
"""

import os
from functools import cache

import triton
from triton._C import libtriton
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime import cache as triton_cache

from tests.softcard import settings, work

_add_stages = CUDABackend.add_stages
_backend_hash = CUDABackend.hash
_add_lowering_to_llvm = libtriton.nvidia.passes.ttgpuir.add_to_llvmir

# Each field of a kernel's metadata, the attribute of the module that it comes from, and its value
# without that.
RESOURCES = [
    ("shared", "ttg.shared", 0),
    ("tmem_size", "ttg.tensor_memory_size", 0),
    ("global_scratch_size", "ttg.global_scratch_memory_size", 0),
    ("global_scratch_align", "ttg.global_scratch_memory_alignment", 1),
    ("profile_scratch_size", "ttg.profile_scratch_memory_size", 0),
    ("profile_scratch_align", "ttg.profile_scratch_memory_alignment", 1),
]


class _ReachedLowering(Exception):
    """Carries Triton's own list of the passes before the lowering to LLVM. Versions differ."""


def _stop_before_lowering(passes, *arguments):
    if settings.compiles_fully():
        return _add_lowering_to_llvm(passes, *arguments)
    raise _ReachedLowering(passes)


def _allocate_resources(make_llir, module, metadata):
    metadata["name"] = module.get_entry_func_name()
    try:
        make_llir(module, metadata)
    except _ReachedLowering as reached:
        reached.args[0].run(module, "make_llir")
    metadata["num_warps"] = module.get_int_attr("ttg.total-num-warps") or metadata["num_warps"]
    for field, attribute, default in RESOURCES:
        metadata[field] = module.get_int_attr(attribute) or default
    return ""


def _add_fewer_stages(backend, stages, *arguments):
    work.count("build")  # Triton asks for the stages only when its cache has missed.
    _add_stages(backend, stages, *arguments)
    if settings.compiles_fully():
        return
    make_llir = stages["llir"]
    stages["llir"] = lambda module, metadata: _allocate_resources(make_llir, module, metadata)
    stages["ptx"] = lambda llir, metadata: ""
    stages["cubin"] = lambda ptx, metadata: b"softcard"


def _hash_with_mode(backend):
    return (
        _backend_hash(backend)
        if settings.compiles_fully()
        else f"softcard-cut-short-{backend.target.arch}"
    )


@cache
def _quick_triton_key():
    """Triton's own key reads its whole library, which takes most of a second in every process."""
    status = os.stat(libtriton.__file__)
    return f"softcard-{triton.__version__}-{status.st_size}-{status.st_mtime_ns}"


def install():
    CUDABackend.add_stages = _add_fewer_stages
    CUDABackend.hash = _hash_with_mode
    libtriton.nvidia.passes.ttgpuir.add_to_llvmir = _stop_before_lowering
    triton_cache.triton_key = _quick_triton_key
