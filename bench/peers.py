"""Megatron-Core's and PyTorch's own tensor parallelism, at the same shapes.

They do a little less work than we do: no rotary embedding, and RMSNorm even for GPT-3.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard, parallel

from bench.harness import Bench, Call
from bench.workloads import Shape

RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")  # torchao's for fp8


class Sizes(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    width: int
    gated: bool

    @classmethod
    def of(cls, shape: Shape) -> "Sizes":
        config = shape.config
        gated = "llama" in shape.preset
        kv_heads = config.num_key_value_heads if gated else config.n_head
        width = config.intermediate_size if gated else 4 * config.n_embd
        return cls(config.hidden_size, config.num_attention_heads, kv_heads, width, gated)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention, from [sequence, batch, heads, size] to [sequence, batch, heads * size]."""
    q, k, v = (t.permute(1, 2, 0, 3) for t in (q, k, v))
    grouped = k.shape[1] < q.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    return out.permute(2, 0, 1, 3).flatten(2)


def _forward_and_backward(
    bench: Bench,
    shape: Shape,
    layers: nn.Module,
    run: Callable[[Tensor], Tensor],
    sharded: bool,
) -> Call:
    length = shape.seq // bench.ranks.tp.size if sharded else shape.seq
    size = (2, length, shape.batch, Sizes.of(shape).hidden)
    source, dy = torch.randn(size, device=bench.device, dtype=bench.dtype)

    def call() -> Tensor:
        x = source.detach().requires_grad_()
        run(x).backward(dy)
        layers.zero_grad()
        assert x.grad is not None
        return x.grad[0, 0, 0].clone()

    return call


class _Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.size = sizes.hidden // sizes.heads
        self.q = nn.Linear(sizes.hidden, sizes.heads * self.size, bias=False)
        self.k = nn.Linear(sizes.hidden, sizes.kv_heads * self.size, bias=False)
        self.v = nn.Linear(sizes.hidden, sizes.kv_heads * self.size, bias=False)
        self.out = nn.Linear(sizes.hidden, sizes.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = (part(x).unflatten(-1, (-1, self.size)) for part in (self.q, self.k, self.v))
        return self.out(_attend(*heads))


class _MLP(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.up = nn.Linear(sizes.hidden, sizes.width, bias=False)
        self.down = nn.Linear(sizes.width, sizes.hidden, bias=False)
        self.gate = nn.Linear(sizes.hidden, sizes.width, bias=False) if sizes.gated else None

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(F.gelu(self.up(x), approximate="tanh"))
        return self.down(F.silu(self.gate(x)) * self.up(x))


class _Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.first = nn.RMSNorm(sizes.hidden)
        self.second = nn.RMSNorm(sizes.hidden)
        self.attention = _Attention(sizes)
        self.mlp = _MLP(sizes)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def with_torchao(module: nn.Module, recipe: str, bench: Bench) -> None:
    """Converts the linear layers to fp8. Without a GPU they round alike, and multiply in fp32."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=not bench.gpu)
    convert_to_float8_training(module, config=config)


def _styles(recipe: str | None) -> tuple[Any, Any, Any]:
    """Returns the column-parallel style, the row-parallel one, and the gather.

    With one scale for each tensor, torchao gathers in fp8.
    """
    if recipe != "tensorwise":
        return parallel.ColwiseParallel, parallel.RowwiseParallel, parallel.PrepareModuleInput
    from torchao.float8 import float8_tensor_parallel as fp8

    return fp8.Float8ColwiseParallel, fp8.Float8RowwiseParallel, fp8.PrepareFloat8ModuleInput


def pytorch_tp(bench: Bench, shape: Shape, recipe: str | None = None) -> Call:
    """torchtitan's way: sequence-parallel norms, a gather before each sublayer, compiled blocks."""
    sizes = Sizes.of(shape)
    blocks = nn.Sequential()
    by_columns, by_rows, gather = _styles(recipe)
    columns = ["attention.q", "attention.k", "attention.v", "mlp.up"]
    if sizes.gated:
        columns.append("mlp.gate")
    torch._dynamo.config.recompile_limit = 64  # Past its limit, a block would run uncompiled.
    mesh = bench.mesh["tp"]  # With another object for each block, it would be compiled twice.
    for _ in range(shape.layers):
        with bench.device:
            block = _Block(sizes).to(bench.dtype)
        if recipe:
            with_torchao(block, recipe, bench)
        plan: dict[str, Any] = {name: by_columns() for name in columns}
        for norm, sublayer, last in ("first", "attention", "out"), ("second", "mlp", "down"):
            plan[norm] = parallel.SequenceParallel(sequence_dim=0)
            plan[sublayer] = gather(input_layouts=(Shard(0),), desired_input_layouts=(Replicate(),))
            plan[f"{sublayer}.{last}"] = by_rows(output_layouts=Shard(0))
        parallel.parallelize_module(block, mesh, plan, src_data_rank=None)
        blocks.append(block)
        if bench.gpu:
            block.compile(dynamic=False)
    return _forward_and_backward(bench, shape, blocks, blocks, sharded=True)


class _CoreAttention(nn.Module):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return _attend(q, k, v)


class _RMSNorm(nn.RMSNorm):
    """A class, since Megatron-Core 0.16 would take a function for the norm itself."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **options: Any) -> None:
        super().__init__(hidden_size, eps)


def megatron_core(bench: Bench, shape: Shape, sharded: bool) -> Call:
    """Megatron's layers and fusions, with SDPA and torch's RMSNorm for Transformer Engine's."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, build_module

    sizes = Sizes.of(shape)
    tp = bench.ranks.tp.size
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(tp, create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    # A real job has one shape, so its fusions must not become generic at a second one here.
    torch._dynamo.config.automatic_dynamic_shapes = False
    torch._dynamo.config.recompile_limit = 64
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=sizes.hidden,
        num_attention_heads=sizes.heads,
        num_query_groups=sizes.kv_heads,
        ffn_hidden_size=sizes.width,
        gated_linear_unit=sizes.gated,
        activation_func=F.silu if sizes.gated else F.gelu,
        add_bias_linear=not sizes.gated,
        normalization="RMSNorm",
        tensor_model_parallel_size=tp,
        sequence_parallel=sharded,
        params_dtype=bench.dtype,
        bf16=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    parts = spec.submodules
    parts.self_attention.submodules.core_attention = _CoreAttention
    parts.input_layernorm = _RMSNorm
    parts.pre_mlp_layernorm = _RMSNorm
    layers = nn.ModuleList(
        build_module(spec, config=config, layer_number=n + 1) for n in range(shape.layers)
    )

    def run(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, attention_mask=None)[0]
        return x

    return _forward_and_backward(bench, shape, layers.to(bench.device, bench.dtype), run, sharded)
