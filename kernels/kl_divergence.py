"""The KL divergence between two softmaxes, in both directions, over one block of the vocabulary.

s is the student's z and t the teacher's, each as cross_entropy.py makes it of the logits. A
`limit` is as there too.

Shapes:
    T      rows
    V      the block's columns
    stats  fp32 [4, T]. For each row:
             0  the log-sum-exp of s
             1  the mean of s - t under the student's softmax
             2  the log-sum-exp of t
             3  the mean of t - s under the teacher's softmax
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import cards
from .cross_entropy import BLOCK, LogitScale, load_logits, soft_cap
from .launch import Kernel
from .limits import copy_below, is_past, zeros_past


@triton.jit
def _add_block(sums: tl.tuple, z: tl.tensor, difference: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """One step of an online softmax, which also sums `difference` under it."""
    z_max, sum_e, sum_weighted = sums
    z = tl.where(mask, z, -float("inf"))
    new_max = tl.maximum(z_max, tl.max(z))
    rescale = tl.exp(z_max - new_max)
    e = tl.exp(z - new_max)
    return new_max, sum_e * rescale + tl.sum(e), sum_weighted * rescale + tl.sum(e * difference)


@Kernel
@triton.jit
def _kl_fwd_kernel(
    logits: tl.tensor,  # [T, V]
    teacher_logits: tl.tensor,  # [T, V]
    stats: tl.tensor,  # written
    V: tl.tensor,
    stride: tl.tensor,
    teacher_stride: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_tanh_scale: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one row."""
    row = tl.program_id(0)
    T = tl.num_programs(0)
    if is_past(row, limit):
        for i in tl.static_range(4):
            tl.store(stats + i * T + row, 0.0)
        return
    logits += row.to(tl.int64) * stride
    teacher_logits += row.to(tl.int64) * teacher_stride
    student = (tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32))
    teacher = (tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32))
    for first in range(0, V, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        s = load_logits(logits + columns, columns < V, tanh_scale) * scale
        t = load_logits(teacher_logits + columns, columns < V, teacher_tanh_scale) * teacher_scale
        student = _add_block(student, s, s - t, columns < V)
        teacher = _add_block(teacher, t, t - s, columns < V)
    tl.store(stats + row, student[0] + tl.log(student[1]))
    tl.store(stats + T + row, student[2] / student[1])
    tl.store(stats + 2 * T + row, teacher[0] + tl.log(teacher[1]))
    tl.store(stats + 3 * T + row, teacher[2] / teacher[1])


@Kernel
@triton.jit
def _kl_bwd_kernel(
    logits: tl.tensor,  # [T, V]
    teacher_logits: tl.tensor,  # [T, V], overwritten
    stats: tl.tensor,
    weights: tl.tensor,  # fp32 [2, T]
    V: tl.tensor,
    stride: tl.tensor,
    teacher_stride: tl.tensor,
    scale: tl.tensor,
    tanh_scale: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_tanh_scale: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes BLOCK columns of one row."""
    row = tl.program_id(0)
    T = tl.num_programs(0)
    if is_past(row, limit):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ptrs = teacher_logits + row.to(tl.int64) * teacher_stride + columns
    x = load_logits(logits + row.to(tl.int64) * stride + columns, columns < V, tanh_scale)
    s = x * scale
    t = load_logits(ptrs, columns < V, teacher_tanh_scale) * teacher_scale
    p = tl.exp(s - tl.load(stats + row))
    teacher_p = tl.exp(t - tl.load(stats + 2 * T + row))
    gradient = (p - teacher_p) * tl.load(weights + row)
    gradient += p * (s - t - tl.load(stats + T + row)) * tl.load(weights + T + row)
    if tanh_scale is not None:
        gradient *= (1 - x * x) * tanh_scale
    tl.store(ptrs, gradient * scale, columns < V)


def kl_fwd(
    logits: Tensor,
    teacher_logits: Tensor,
    student: LogitScale,
    teacher: LogitScale,
    limit: Tensor | None = None,
) -> Tensor:
    T, V = logits.shape
    stats = logits.new_empty(4, T, dtype=torch.float32)
    _kl_fwd_kernel[(T,)](
        logits,
        teacher_logits,
        stats,
        V,
        logits.stride(0),
        teacher_logits.stride(0),
        *student,
        *teacher,
        limit,
        BLOCK,
        num_warps=8,
    )
    return stats


def kl_bwd(
    logits: Tensor,
    teacher_logits: Tensor,
    student: LogitScale,
    teacher: LogitScale,
    stats: Tensor,
    weights: Tensor,
    limit: Tensor | None = None,
) -> None:
    T, V = logits.shape
    _kl_bwd_kernel[T, cards.ceil_div(V, BLOCK)](
        logits,
        teacher_logits,
        stats,
        weights,
        V,
        logits.stride(0),
        teacher_logits.stride(0),
        *student,
        *teacher,
        limit,
        BLOCK,
        num_warps=8,
    )


def merge_kl_stats(stats: Tensor) -> Tensor:
    """The stats of whole rows, from [blocks, 4, T]."""
    lse, means = stats.unflatten(1, (2, 2)).unbind(2)
    return torch.stack([lse.logsumexp(0), (lse.softmax(0) * means).sum(0)], 1).flatten(0, 1)


def divergences(stats: Tensor) -> tuple[Tensor, Tensor]:
    """KL(teacher || student) and KL(student || teacher), from the stats of whole rows."""
    student_lse, student_mean, teacher_lse, teacher_mean = stats
    return teacher_mean + (student_lse - teacher_lse), student_mean + (teacher_lse - student_lse)


def _z(logits: Tensor, of: LogitScale) -> Tensor:
    return soft_cap(logits, of.tanh_scale).float() * of.scale


def kl_fwd_reference(
    logits: Tensor,
    teacher_logits: Tensor,
    student: LogitScale,
    teacher: LogitScale,
    limit: Tensor | None = None,
) -> Tensor:
    s = _z(logits, student)
    t = _z(teacher_logits, teacher)
    student_mean = torch.linalg.vecdot(s.softmax(1), s - t)
    teacher_mean = torch.linalg.vecdot(t.softmax(1), t - s)
    stats = torch.stack([s.logsumexp(1), student_mean, t.logsumexp(1), teacher_mean])
    return zeros_past(limit, stats)


def kl_bwd_reference(
    logits: Tensor,
    teacher_logits: Tensor,
    student: LogitScale,
    teacher: LogitScale,
    stats: Tensor,
    weights: Tensor,
    limit: Tensor | None = None,
) -> None:
    student_lse, student_mean, teacher_lse, _ = stats[:, :, None]
    s = _z(logits, student)
    t = _z(teacher_logits, teacher)
    p = (s - student_lse).exp_()
    gradient = (p - (t - teacher_lse).exp_()) * weights[0, :, None]
    gradient += p * (s - t - student_mean) * weights[1, :, None]
    if student.tanh_scale is not None:
        gradient *= (1 - (s / student.scale).square()) * student.tanh_scale
    copy_below(limit, teacher_logits, gradient * student.scale)
