"""Mends Triton's CPU interpreter: bf16 and fp8 dots and casts, descriptor reductions, loop bounds, and threads."""

import threading
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

FP8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e4b8: torch.float8_e4m3fnuz}


def widened(handle):
    if kind := FP8.get(handle.dtype.scalar):
        return interpreter.TensorHandle(torch.from_numpy(np.array(handle.data)).view(kind).float().numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((np.asarray(handle.data).astype(np.uint32) << 16).view(np.float32), tl.float32)


@cache
def mend():
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    patch, dot, cast, launch = interpreter._patch_lang_tensor, builder.create_dot, builder.cast_impl, executor.__call__
    lock = threading.Lock()

    def with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def with_amds_fp8(lang, scope, core=interpreter._patch_lang_core):
        core(lang, scope)
        to_ir = lang.dtype.to_ir
        scope.set_attr(lang.dtype, "to_ir", lambda self, builder: self if self in FP8 else to_ir(self, builder))

    def rounding_cast(self, source, kind, mode=None):
        if fp8 := FP8.get(kind.scalar):  # As the hardware does: to the nearest, saturating.
            wide, largest = torch.from_numpy(np.array(widened(source).data)), torch.finfo(fp8).max
            return interpreter.TensorHandle(
                wide.clamp(-largest, largest).to(fp8).view(torch.uint8).numpy(), kind.scalar
            )
        if kind.scalar != tl.bfloat16:
            return cast(self, widened(source), kind)
        rounded = torch.from_numpy(np.array(widened(source).data)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def add_through_descriptor(self, kind, descriptor, value, indices):
        assert kind.name == "ADD" and value.dtype.scalar == tl.float32
        unused = [None] * (self.create_descriptor_load.__code__.co_argcount - 3)
        old = self.create_descriptor_load(descriptor, indices, *unused)
        self.create_descriptor_store(descriptor, interpreter.TensorHandle(old.data + value.data, tl.float32), indices)

    def one_at_a_time(self, *args, **kwargs):
        with lock, np.errstate(over="ignore", invalid="ignore"):
            return launch(self, *args, **kwargs)

    interpreter._patch_lang_tensor, interpreter._patch_lang_core = with_index, with_amds_fp8
    builder.cast_impl, builder.create_descriptor_reduce = rounding_cast, add_through_descriptor
    builder.create_fp_to_fp = rounding_cast
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    executor.__call__ = one_at_a_time
