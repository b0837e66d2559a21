"""Plain torch for the CUDA kernels that have no good CPU kernel.

Each takes the arguments of its aten operator.
"""

import torch

# Attention. q is [batch, heads, queries, size]; k and v are [batch, KV heads, keys, size].
# The results have the real kernels' layouts, which torch.compile's code asserts.


def _for_each_head(kv, q):
    return kv.float().repeat_interleave(q.shape[1] // kv.shape[1], 1)


def _scores(q, k, bias, causal, scale):
    scores = q.float() @ _for_each_head(k, q).mT * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    return scores


def _attend(q, k, v, bias, dropout, causal, scale):
    if dropout:
        raise NotImplementedError("softcard has no dropout in SDPA")
    scores = _scores(q, k, bias, causal, scale or q.shape[-1] ** -0.5)
    out = scores.softmax(-1).nan_to_num() @ _for_each_head(v, q)
    return out.to(q.dtype), scores.logsumexp(-1)


def _tokens_first(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _laid_out_as(model, tensor):
    if model.shape != tensor.shape:
        return _tokens_first(tensor)
    return torch.empty_like(model).copy_(tensor)


def _attend_backward(d_out, q, k, v, bias, causal, scale):
    scale = scale or q.shape[-1] ** -0.5
    d_out = d_out.float()
    p = _scores(q, k, bias, causal, scale).softmax(-1).nan_to_num()
    d_p = d_out @ _for_each_head(v, q).mT
    d_scores = p * (d_p - (d_p * p).sum(-1, keepdim=True)) * scale
    d_q = d_scores @ _for_each_head(k, q)
    d_k = (d_scores.mT @ q.float()).unflatten(1, (k.shape[1], -1)).sum(2)
    d_v = (p.mT @ d_out).unflatten(1, (v.shape[1], -1)).sum(2)
    return _laid_out_as(q, d_q), _laid_out_as(k, d_k), _laid_out_as(v, d_v)


def _cudnn(q, k, v, bias, keeps_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, lse = _attend(q, k, v, bias, dropout, causal, scale)
    nothing = q.new_empty(0)
    seed = q.new_zeros((), dtype=torch.int64)
    out = _laid_out_as(q, out)
    return out, lse[..., None], nothing, nothing, q.shape[2], k.shape[2], seed, seed, nothing


def _flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, lse, *sizes, _, _, nothing = _cudnn(q, k, v, None, True, dropout, causal, scale=scale)
    seed = q.new_empty(2, dtype=torch.uint64)
    offset = q.new_empty((), dtype=torch.uint64)
    return out, lse[..., 0], *sizes, seed, offset, nothing


def _efficient(q, k, v, bias, keeps_lse, dropout=0.0, causal=False, *, scale=None):
    out, lse = _attend(q, k, v, bias, dropout, causal, scale)
    seed = q.new_zeros((), dtype=torch.int64)
    padded_lse = torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32))
    return _tokens_first(out), padded_lse, seed, seed


def _cudnn_backward(d_out, q, k, v, out, lse, seed, offset, bias, *rest, scale=None):
    return _attend_backward(d_out, q, k, v, bias, causal=rest[-1], scale=scale)


def _flash_backward(
    d_out, q, k, v, out, lse, q_starts, k_starts, queries, keys, dropout, causal, *rest, scale=None
):
    return _attend_backward(d_out, q, k, v, None, causal, scale)


def _efficient_backward(
    d_out, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    return *map(_tokens_first, _attend_backward(d_out, q, k, v, bias, causal, scale)), None


# Norms and softmax.


def _rms_norm(x, shape, weight, eps):
    inverse = (
        x.float().square().mean(-1, keepdim=True) + (eps or torch.finfo(x.dtype).eps)
    ).rsqrt()
    normed = x * inverse
    return (normed if weight is None else normed * weight).to(x.dtype), inverse


def _rms_norm_backward(d_out, x, shape, inverse, weight, wanted):
    normed = x * inverse
    d_normed = d_out.float() if weight is None else d_out.float() * weight
    d_x = (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)) * inverse
    d_weight = (
        None
        if weight is None
        else (d_out * normed).reshape(-1, x.shape[-1]).sum(0).to(weight.dtype)
    )
    return d_x.to(x.dtype), d_weight


def _softmax(x, dim, widens):
    return torch.ops.aten._softmax(x.float() if widens else x, dim, False)


def _log_softmax(x, dim, widens):
    return torch.ops.aten._log_softmax(x.float() if widens else x, dim, False)


# Products. The CPU's own are very slow in 16 bits, and none gives a result of another type than its
# operands'.


def _summing_in_fp32(function):
    def product(*operands, out=None, **factors):
        types = {operand.dtype for operand in operands} | (
            {out.dtype} if out is not None else set()
        )
        if types not in ({torch.float16}, {torch.bfloat16}):
            return function(*operands, out=out, **factors)
        result = function(*[operand.float() for operand in operands], **factors)
        return result.to(types.pop()) if out is None or not out.numel() else out.copy_(result)

    return product


def _product(a, b, dtype):
    return (a.float() @ b.float()).to(dtype)


def _mm_into(a, b, dtype, *, out):
    return torch.mm(a.to(dtype), b.to(dtype), out=out)


def _addmm(addend, a, b, dtype, **factors):
    return torch.addmm(addend.float(), a.float(), b.float(), **factors).to(dtype)


def _addmm_into(addend, a, b, dtype, *, out, **factors):
    return torch.addmm(addend.to(dtype), a.to(dtype), b.to(dtype), out=out, **factors)


# What transformers' experts and its DeltaNet layers call.


def _histc(x, bins=100, low=0, high=0):
    return torch.histc(x.double(), bins, low, high).to(x.dtype)


def _depthwise(x, weight, size, bias, stride, padding, dilation):
    return torch.conv2d(x, weight, bias, stride, padding, dilation, groups=x.shape[1])


STAND_INS = {
    "histc": _histc,
    "_conv_depthwise2d": _depthwise,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "mm": _summing_in_fp32(torch.mm),
    "mm.out": _summing_in_fp32(torch.mm),
    "bmm": _summing_in_fp32(torch.bmm),
    "bmm.out": _summing_in_fp32(torch.bmm),
    "addmm": _summing_in_fp32(torch.addmm),
    "addmm.out": _summing_in_fp32(torch.addmm),
    "mm.dtype": _product,
    "bmm.dtype": _product,
    "mm.dtype_out": _mm_into,
    "addmm.dtype": _addmm,
    "addmm.dtype_out": _addmm_into,
}
