"""Folders in fp8 and mxfp4, as models are published in them."""

import json
import math
import re

import torch
from safetensors.torch import save_file

from tests.whole_models import stored_config, stored_tensors

LAYERS_MATRICES = r"layers\..*(proj|proj_with_mqa|\.w[123])(\.weight)?$"


def rewrite(folder, tensors=None, **settings):
    """Replaces a folder's tensors, and updates its config."""
    if tensors is not None:
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(stored_config(folder) | settings))


def to_fp8(folder, block, scale_dtype=torch.float32, matrices=LAYERS_MATRICES, **settings):
    """Quantizes a folder, with scales that differ widely between blocks.

    Returns all of its tensors' values in fp32.
    """
    random = torch.Generator().manual_seed(0)
    stored = {}
    values = {}
    for name, tensor in stored_tensors(folder).items():
        if not re.search(matrices, name) or tensor.ndim < 2:
            stored[name] = tensor
            values[name] = tensor.float()
            continue
        *leading, height, width = tensor.shape
        rows, columns = block or (height, width)
        grid = (*leading, math.ceil(height / rows), math.ceil(width / columns))
        exponents = torch.randint(-8, -2, grid, generator=random)
        scales = torch.exp2(exponents.float())
        if scale_dtype.itemsize > 1:
            scales = (scales * (1 + torch.rand(grid, generator=random))).to(scale_dtype)
        factors = torch.kron(scales.float(), torch.ones(rows, columns))[..., :height, :width]
        stored[name] = (tensor / factors).clamp(-448, 448).to(torch.float8_e4m3fn)
        values[name] = stored[name].float() * factors

        if scale_dtype.itemsize == 1:
            scales = (exponents + 127).to(torch.uint8).view(scale_dtype)
        if block is None:
            scales = scales.reshape(leading)
            stored[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.5)
        stored[f"{name}_scale_inv"] = scales
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic" if block else "static",
        "weight_block_size": block,
    }
    rewrite(folder, stored, quantization_config=quantization | settings)
    return values


def to_mxfp4(folder):
    """Replaces gpt-oss's experts by random ones, in which every code occurs."""
    random = torch.Generator().manual_seed(0)
    stored = stored_tensors(folder)
    for name in sorted(name for name in stored if re.search(r"experts\.\w+_proj$", name)):
        experts, inputs, outputs = stored.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        stored[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=random).byte()
        stored[f"{name}_scales"] = torch.randint(120, 125, groups, generator=random).byte()
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    rewrite(folder, stored, quantization_config=quantization)
