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
        c, gated = shape.config, "llama" in shape.preset
        kv_heads, width = (
            (c.num_key_value_heads, c.intermediate_size) if gated else (c.n_head, 4 * c.n_embd)
        )
        return cls(c.hidden_size, c.num_attention_heads, kv_heads, width, gated)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From [sequence, batch, heads, size] to [sequence, batch, heads * size]."""
    q, k, v = (t.permute(1, 2, 0, 3) for t in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=k.shape[1] < q.shape[1]
    )
    return out.permute(2, 0, 1, 3).flatten(2)


def _forward_and_backward(
    bench: Bench, shape: Shape, layers: nn.Module, run: Callable[[Tensor], Tensor], sharded: bool
) -> Call:
    rows = shape.seq // bench.ranks.tp.size if sharded else shape.seq
    source, dy = torch.randn(
        2, rows, shape.batch, Sizes.of(shape).hidden, device=bench.device, dtype=bench.dtype
    )

    def call() -> Tensor:
        run(x := source.detach().requires_grad_()).backward(dy)
        layers.zero_grad()
        assert x.grad is not None
        return x.grad[0, 0, 0].clone()

    return call


class _Attention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.size = sizes.hidden // sizes.heads
        self.q, self.k, self.v = (
            nn.Linear(sizes.hidden, n * self.size, False)
            for n in (sizes.heads, sizes.kv_heads, sizes.kv_heads)
        )
        self.out = nn.Linear(sizes.hidden, sizes.hidden, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(
            _attend(*(part(x).unflatten(-1, (-1, self.size)) for part in (self.q, self.k, self.v)))
        )


class _MLP(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.up, self.down = (
            nn.Linear(sizes.hidden, sizes.width, False),
            nn.Linear(sizes.width, sizes.hidden, False),
        )
        self.gate = nn.Linear(sizes.hidden, sizes.width, False) if sizes.gated else None

    def forward(self, x: Tensor) -> Tensor:
        return self.down(
            F.silu(self.gate(x)) * self.up(x)
            if self.gate
            else F.gelu(self.up(x), approximate="tanh")
        )


class _Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.first, self.second = nn.RMSNorm(sizes.hidden), nn.RMSNorm(sizes.hidden)
        self.attention, self.mlp = _Attention(sizes), _MLP(sizes)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def with_torchao(module: nn.Module, recipe: str, bench: Bench) -> None:
    """Its linear layers in fp8, in place. Without a GPU torchao rounds alike, and multiplies in fp32."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=not bench.gpu)
    convert_to_float8_training(module, config=config)


def _styles(recipe: str | None) -> tuple[Any, Any, Any]:
    """Column-parallel, row-parallel, and the gather. With one scale a tensor, torchao gathers in fp8."""
    if recipe != "tensorwise":
        return parallel.ColwiseParallel, parallel.RowwiseParallel, parallel.PrepareModuleInput
    from torchao.float8 import float8_tensor_parallel as fp8

    return fp8.Float8ColwiseParallel, fp8.Float8RowwiseParallel, fp8.PrepareFloat8ModuleInput


def pytorch_tp(bench: Bench, shape: Shape, recipe: str | None = None) -> Call:
    """torchtitan's way: sequence-parallel norms, one gather before each sublayer, and a compiled block."""
    sizes, blocks, (by_columns, by_rows, gather) = Sizes.of(shape), nn.Sequential(), _styles(recipe)
    columns = ["attention.q", "attention.k", "attention.v", "mlp.up", *["mlp.gate"] * sizes.gated]
    torch._dynamo.config.recompile_limit = 64  # Past its limit, a block would run uncompiled.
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
        blocks.append(
            parallel.parallelize_module(block, bench.mesh["tp"], plan, src_data_rank=None)
        )
        if bench.gpu:
            block.compile(dynamic=False)
    return _forward_and_backward(bench, shape, blocks, blocks, sharded=True)


class _CoreAttention(nn.Module):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return _attend(q, k, v)


def megatron_core(bench: Bench, shape: Shape, sharded: bool) -> Call:
    """Its own layers and fusions, with SDPA and torch's RMSNorm where Transformer Engine would be."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, build_module

    sizes, tp = Sizes.of(shape), bench.ranks.tp.size
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(tp, create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    # A real job has one shape, so its fusions must not turn generic when they meet a second one here.
    torch._dynamo.config.automatic_dynamic_shapes, torch._dynamo.config.recompile_limit = False, 64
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
        **dict.fromkeys(("bf16", "bias_activation_fusion", "bias_dropout_fusion"), True),
        **dict.fromkeys(("hidden_dropout", "attention_dropout"), 0.0),
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    parts = spec.submodules
    parts.self_attention.submodules.core_attention = _CoreAttention
    parts.input_layernorm = parts.pre_mlp_layernorm = lambda config, hidden_size, eps, **_: (
        nn.RMSNorm(hidden_size, eps)
    )
    layers = nn.ModuleList(
        build_module(spec, config=config, layer_number=n + 1) for n in range(shape.layers)
    )

    def run(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, attention_mask=None)[0]
        return x

    return _forward_and_backward(bench, shape, layers.to(bench.device, bench.dtype), run, sharded)
