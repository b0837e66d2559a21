"""The workspace that cuBLAS uses in each matrix product.

In torch 2.14 it belongs to the thread and the stream, and lasts until torch clears its workspaces,
even if a graph still points at it. torch 2.16 allocates one for each product, unless
TORCH_CUBLAS_WORKSPACE_CACHE=1.
"""

import ctypes

import torch

from tests.softcard.library import native

PRODUCTS = {
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "addbmm",
    "addmv",
    "dot",
    "vdot",
    "_addmm_activation",
    "_int_mm",
}
PRODUCTS |= {"addmm_", "baddbmm_", "addbmm_", "addmv_"}
SCRIBBLED_BYTES = 4096


def fetch_workspace():
    """Gets the current stream's workspace as a product would.

    Returns its address, and its owner if that is not torch.
    """
    torch._C._cuda_getCurrentBlasHandle()
    address = native.soft_cublas_workspace()
    if address or not hasattr(torch._C, "_cuda_getCublasWorkspaceSize"):
        return address, None
    owner = torch.empty(torch._C._cuda_getCublasWorkspaceSize(), dtype=torch.uint8, device="cuda")
    return owner.data_ptr(), owner


def scribble(address):
    ctypes.memset(address, 0xFF, SCRIBBLED_BYTES)
