"""Times layers of gpt-oss and Gemma 4 beside transformers, and experts in fp8 and held whole.

It adds to step.json.
"""

import sys
from pathlib import Path

# Run as a file: bench/kernels.py must not shadow the `kernels` that transformers looks for.
if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from collections.abc import Sequence
from functools import partial
from typing import Any

from transformers.utils import is_flash_attn_2_available

from bench.harness import Bench
from bench.layers import profile
from bench.parts import Part, run_parts
from bench.training import one_at_a_time
from bench.transformers_layers import LayersForm, transformers_layers
from bench.workloads import Layers, Shape

TP = 8
GPT_OSS = Shape("gpt-oss-20b", 4, 4, 4096)
FLEX = "flex_attention"
Results = tuple[dict[str, Any], float]  # the details, and the headline


def _beside_transformers(
    bench: Bench,
    shape: Shape,
    needed: Sequence[LayersForm],
    optional: Sequence[LayersForm],
) -> Results:
    peers = {str(form): partial(transformers_layers, bench, shape, form) for form in needed}
    peers |= {str(form): partial(transformers_layers, bench, shape, form) for form in optional}
    ours = partial(Layers, bench, shape, None, ranks=bench.alone)
    return one_at_a_time(bench, ours, peers, optional=[str(form) for form in optional])


def gpt_oss(bench: Bench, shape: Shape) -> Results:
    """SDPA and FlashAttention 2 have no sinks, and eager attention's scores do not fit.

    transformers refuses "sonicmoe" for experts that clip, as these do.
    """
    if not bench.gpu:
        return _beside_transformers(bench, shape, [LayersForm("eager", "grouped_mm")], [])
    optional = [LayersForm(FLEX, "grouped_mm", compiled=True), LayersForm(FLEX, "eager")]
    for attention in "flash_attention_4", "kernels-community/vllm-flash-attn3":
        optional += [LayersForm(attention, "grouped_mm", each) for each in (False, True)]
    return _beside_transformers(bench, shape, [LayersForm(FLEX, "grouped_mm")], optional)


def gemma4(bench: Bench, shape: Shape) -> Results:
    """FlashAttention has no heads of 512, so the peer may mix two kinds of attention."""
    if not bench.gpu:
        forms = [LayersForm(), LayersForm("eager", full_attention="sdpa")]
        return _beside_transformers(bench, shape, forms, [])
    needed = [LayersForm(compiled=True)]
    windowed = [FLEX, "flash_attention_2"] if is_flash_attn_2_available() else [FLEX]
    optional = [LayersForm(each, compiled=True, full_attention="sdpa") for each in windowed]
    optional += [LayersForm(each, full_attention="sdpa") for each in windowed]
    return _beside_transformers(bench, shape, needed, [*optional, LayersForm(FLEX, compiled=True)])


def _ratio(bench: Bench, base: tuple[str, Layers], other: tuple[str, Layers]) -> Results:
    """Returns the other arm's speed over the base's."""
    arms = {name: bench.captured(layers) for name, layers in (base, other)}
    times = bench.in_turns(arms)
    details: dict[str, Any] = {"arms": times}
    if bench.gpu:
        details["profiles"] = {name: profile(step) for name, step in arms.items()}
    return details, times[base[0]]["ms"] / times[other[0]]["ms"]


def experts_in_fp8(bench: Bench, shape: Shape) -> Results:
    """Times the experts without attention. Each call casts the weights anew."""
    layers = partial(Layers, bench, shape, None, ranks=bench.alone, roles={"mlp"})
    details, speed = _ratio(bench, ("bf16", layers()), ("fp8", layers(precision="fp8")))
    return {"link": "none needed", **details}, speed


def whole_experts(bench: Bench, shape: Shape) -> Results:
    """Random routers load the ranks evenly, which is the best case for whole experts."""
    layers = partial(Layers, bench, shape, None)
    return _ratio(bench, ("slices", layers()), ("whole", layers(whole_experts=True)))


PARTS = {
    "gpt-oss": Part(gpt_oss, GPT_OSS, "gpt-oss.over_transformers"),
    "gemma4": Part(gemma4, Shape("gemma4-31b", 6, 4, 4096), "gemma4.over_transformers"),
    "moe-fp8": Part(experts_in_fp8, GPT_OSS, "moe.fp8_over_bf16"),
    "moe-whole": Part(
        whole_experts,
        Shape("qwen3-30b-a3b", 4, 4, 4096),
        "qwen3-30b-a3b.nvls.whole_over_slices",
    ),
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS, TP)
