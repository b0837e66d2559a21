"""The functions of native/ that Python calls. They can be imported without the card."""

import ctypes
import traceback
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p

# Each function's result, and then its arguments.
SIGNATURES = {
    "cudaGetLastError": [c_int],
    "cudaStreamSynchronize": [c_int, c_void_p],
    "soft_all_allocated": [c_bool, c_char_p, c_size_t],
    "soft_cublas_workspace": [c_void_p],
    "soft_enqueue": [c_int64, c_void_p, c_void_p],
    "soft_forget_touches": [None],
    "soft_history_add": [c_char_p, c_void_p, c_void_p, c_char_p, c_char_p, c_size_t],
    "soft_history_begin": [c_void_p, c_bool],
    "soft_history_end": [None, c_void_p],
    "soft_is_capturing": [c_bool, c_void_p],
    "soft_kernel_stayed_within": [c_bool, c_char_p, c_size_t],
    "soft_loop_names": [c_char_p],
    "soft_on_nccl": [None, c_void_p, c_void_p, c_void_p],
    "soft_on_replay": [None, c_void_p],
    "soft_position_bytes": [c_int],
    "soft_programs_race": [c_bool],
    "soft_run_kernel": [
        c_char_p,
        c_char_p,
        c_size_t,
        c_char_p,
        c_size_t,
        c_char_p,
        c_size_t,
        c_size_t,
        c_bool,
    ],
    "soft_take_dead_graph": [c_uint64],
    "soft_waits": [c_uint64],
}


def _preloaded():
    process = ctypes.CDLL(None)
    if hasattr(process, "soft_enqueue"):
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(process, name)
            function.restype = result
            function.argtypes = arguments
    return process


native = _preloaded()


def callback(*arguments, failure):
    """Makes a function callable by the library. An exception is printed, and gives `failure`."""

    def decorate(function):
        def call(*values):
            try:
                function(*values)
            except BaseException:
                traceback.print_exc()
                return failure
            return 0

        return ctypes.CFUNCTYPE(c_int, *arguments)(call)

    return decorate
