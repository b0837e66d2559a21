"""Describes the device memory that some work touches, in the form that native/races.cpp reads.

A region is a list of integers: how it is touched, its address, the bytes up to its end, the bytes
of each unbroken run, the number of axes along which the runs repeat, and then each axis's size and
step. Regions are joined with `+`.
"""

READ = 0
WRITE = 1
ARGUMENT = 3  # A kernel may touch it, and reports what it does touch.


def extent(tensor):
    """The bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.numel() * tensor.itemsize
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return (last + 1) * tensor.itemsize


def of_bytes(access, address, size):
    return [access, address, size, size, 0] if size else []


def of_tensor(access, tensor):
    if tensor.is_contiguous():
        return of_bytes(access, tensor.data_ptr(), extent(tensor))
    run = 1
    axes = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride == run and not axes:
            run *= size
        elif stride and size > 1:
            axes = [size, stride * tensor.itemsize, *axes]
    return [access, tensor.data_ptr(), extent(tensor), run * tensor.itemsize, len(axes) // 2, *axes]


def of_tensors(access, tensors):
    """Those on the host are left out."""
    regions = []
    for tensor in tensors:
        if tensor.is_cuda:
            regions += of_tensor(access, tensor)
    return regions
