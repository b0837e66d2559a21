"""The arithmetic and the bytes of one call of a torch operator, from its arguments."""

from math import prod

import torch

from tests.softcard.tally import Cost

# Each product's left operand, and its right one. An operator in place has its plain one's.
PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "_int_mm": ("self", "mat2"),
    "_scaled_mm": ("self", "mat2"),
    "_scaled_mm_v2": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "_addmm_activation": ("mat1", "mat2"),
    "addbmm": ("batch1", "batch2"),
    "baddbmm": ("batch1", "batch2"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "vdot": ("self", "other"),
}
# Any other operator with one of these in its name multiplies matrices too, and has no formula.
MULTIPLYING = ("_mm", "matmul", "attention", "convolution")
# They write their first argument without reading it.
OVERWRITING = {"fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}
OVERWRITING |= {"_foreach_zero_", "_foreach_copy_"}
# They read no more of their first argument than they return.
GATHERING = {"index_select", "gather", "index", "take"}
# They touch no more of their first argument than this one holds.
SCATTERING = {"index_add_": "source", "index_copy_": "source", "scatter_add_": "src"}
SCATTERING |= {"scatter_": "index"}


def bytes_of(tensor):
    """The bytes of a tensor's distinct elements: a broadcast dimension counts once."""
    sizes = [size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
    return prod(sizes) * tensor.itemsize if tensor.numel() else 0


def device_bytes(value):
    """The bytes of a tensor, or of all in a list. Those on the host are left out."""
    if isinstance(value, list | tuple):
        return sum(map(device_bytes, value))
    return bytes_of(value) if isinstance(value, torch.Tensor) and value.is_cuda else 0


def _attention_flops(name, named):
    """Forward, two products for each query and key that it sees. Backward, five."""
    batch, heads, queries, size = named["query"].shape
    _, _, keys, value_size = named["value"].shape
    pairs = queries * keys
    if named.get("is_causal"):
        triangle = min(queries, keys)
        pairs = triangle * (triangle + 1) // 2 + (queries - triangle) * keys
    columns = 3 * size + 2 * value_size if name.endswith("backward") else size + value_size
    return 2 * batch * heads * pairs * columns


def _arithmetic(name, named):
    operands = PRODUCTS.get(name.removesuffix("_"))
    if operands:
        left, right = (named[operand] for operand in operands)
        columns = right.shape[-1] if right.ndim > 1 else 1
        flops = 2 * left.numel() * columns
        in_fp8 = left.is_floating_point() and left.itemsize == 1
        return Cost(fp8_flops=flops) if in_fp8 else Cost(flops=flops)
    if name.startswith("_scaled_dot_product"):
        return Cost(flops=_attention_flops(name, named))
    if any(word in name for word in MULTIPLYING):
        raise NotImplementedError(f"softcard cannot count the arithmetic of aten's {name}")
    return Cost()


def _bytes_moved(operator, named, results):
    name = operator.name
    read = {argument: device_bytes(value) for argument, value in named.items()}
    written = {argument: read.get(argument, 0) for argument in operator.written}
    new = [
        result for result, same in zip(results, operator.result_names, strict=True) if same is None
    ]
    for argument in operator.op._schema.arguments:
        if argument.is_out:
            read[argument.name] = 0

    if name in OVERWRITING or (name.removesuffix("_") in PRODUCTS and named.get("beta") == 0):
        read["self"] = 0
    elif name in GATHERING:
        read["self"] = min(read["self"], device_bytes(results))
    elif name in SCATTERING:
        touched = named[SCATTERING[name]].numel() * named["self"].itemsize
        written["self"] = min(written["self"], touched)
        read["self"] = written["self"] if "add" in name else 0
    elif name.startswith("_fused_adam") and named.get("grad_scale") is None:
        written["grads"] = 0  # It stores them only to unscale them.
    return sum(read.values()) + sum(written.values()) + device_bytes(new)


def of_operator(operator, named, results):
    """The cost of an `Operator`'s call, from its arguments by name and its results."""
    cost = _arithmetic(operator.name, named)
    return cost._replace(bytes=_bytes_moved(operator, named, results))


def of_copy(target, source):
    return Cost(bytes=device_bytes([target, source]))
