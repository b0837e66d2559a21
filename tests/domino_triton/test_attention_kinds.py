"""Sinks, Gemma 4's options and latent attention in a stack, against transformers' modules."""

import pytest
import torch
from torch import nn
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.gemma4 import modeling_gemma4 as gemma
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

import domino_triton as dt
from domino_triton.cli.rounding import round_to_fp8
from domino_triton.nn.lora import LoRA, Target
from domino_triton.nn.rope import Rope
from domino_triton.nn.stack import trial_like
from domino_triton.sharding.factory import ParameterFactory
from domino_triton.sharding.ranks import ranks_of
from domino_triton.sharding.record import placement_of
from tests.domino_triton.test_extending import HIDDEN, PLANS, link_on
from tests.domino_triton.test_fp8 import assert_as_accurate, distance
from tests.ranks import mesh, on_ranks
from tests.reference import assert_same_tensors, same_normal

POSITIONS = torch.tensor([[*range(9), *range(4)]])  # two documents
YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.5,
}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
SIZES = {"hidden_size": HIDDEN, "num_attention_heads": 6, "attn_implementation": "eager"}
LATENT = {"kv_rank": 12, "nope_size": 8, "rope_size": 4, "value_size": 6}
RENAMED = {"_proj_with_mqa": "", "o_proj": "out", "_proj": "", "layernorm": "norm", "block.": ""}


class Residual(nn.Module):
    """x + block(norm(x)), for one of transformers' attention modules on packed documents."""

    def __init__(self, block, angles, window=100, **extra):
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN, 1e-5)
        self.block = block
        row = torch.arange(POSITIONS.shape[1])[:, None]
        seen = (row >= row.T) & (row - POSITIONS.T <= row.T) & (row - window < row.T)
        mask = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]
        self.given = {"position_embeddings": angles, "attention_mask": mask, **extra}

    def get_output_embeddings(self):
        return None

    def forward(self, x, position_ids):
        return x + self.block(self.norm(x), **self.given)[0]


def with_sinks():
    """Like the next, it has three KV heads, so that two ranks share the middle one."""
    rope = YARN | {"truncate": False}
    config = gpt_oss.GptOssConfig(
        **SIZES, num_key_value_heads=3, head_dim=8, rope_parameters=dict(rope)
    )
    angles = gpt_oss.GptOssRotaryEmbedding(config)(torch.ones(1), POSITIONS)
    ours = dt.nn.Attention(HIDDEN, 6, 3, head_size=8, rope=rope, window=5, bias=True, sinks=True)
    return ours, Residual(gpt_oss.GptOssAttention(config, 0), angles, window=5)


def like_gemma(k_eq_v):
    config = gemma.Gemma4TextConfig(
        **SIZES,
        num_hidden_layers=1,
        layer_types=["full_attention"],
        num_key_value_heads=3,
        num_global_key_value_heads=3,
        head_dim=8,
        global_head_dim=8,
        attention_k_eq_v=k_eq_v,
        attention_bias=True,
        rms_norm_eps=1e-5,
        rope_parameters={"full_attention": PROPORTIONAL | {"factor": 2.0}},
    )
    angles = gemma.Gemma4TextRotaryEmbedding(config)(torch.ones(1), POSITIONS, "full_attention")
    ours = dt.nn.Attention(
        HIDDEN,
        6,
        3,
        head_size=8,
        rope=PROPORTIONAL | {"factor": 2.0},
        qk_norm=True,
        scale=1.0,
        bias=True,
        k_eq_v=k_eq_v,
        v_norm=True,
    )
    return ours, Residual(gemma.Gemma4TextAttention(config, 0), angles, shared_kv_states={})


def latent(q_rank):
    """It has five heads, so two ranks have different numbers."""
    rope = YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}
    config = deepseek.DeepseekV3Config(
        **SIZES | {"num_attention_heads": 5},
        num_key_value_heads=5,
        q_lora_rank=q_rank,
        kv_lora_rank=12,
        qk_nope_head_dim=8,
        qk_rope_head_dim=4,
        v_head_dim=6,
        attention_bias=True,
        rope_interleave=q_rank is not None,
        rope_parameters=dict(rope),
    )
    block = deepseek.DeepseekV3Attention(config, 0)
    angles = deepseek.DeepseekV3RotaryEmbedding(config)(torch.ones(1), POSITIONS)
    ours = dt.nn.LatentAttention(
        HIDDEN,
        5,
        **LATENT,
        q_rank=q_rank,
        rope=rope,
        interleaved=config.rope_interleave,
        scale=block.scaling,
        bias=True,
    )
    return ours, Residual(block, angles)


KINDS = [
    with_sinks,
    lambda: like_gemma(k_eq_v=True),
    lambda: like_gemma(k_eq_v=False),
    lambda: latent(q_rank=10),
    lambda: latent(q_rank=None),
]


def our_name(name):
    for theirs, ours in RENAMED.items():
        name = name.replace(theirs, ours)
    return f"layers.0.{name}"


def add_low_rank_term(layer, inputs, output):
    return output + 0.5 * inputs[0] @ layer.lora_A.weight.T @ layer.lora_B.weight.T


def pair(kind, ranks, adapted=False, **options):
    """Returns a stack and its reference, perhaps with an adapter on every matrix."""
    attention, reference = kind()
    stack = dt.nn.Stack([attention], ranks, **options)
    if adapted:
        factory = ParameterFactory(ranks, torch.float32)
        for key, projection in attention.projections.items():
            pieces = placement_of(projection.weight).pieces
            names = dict.fromkeys(piece.name.removesuffix(".weight") for piece in pieces)
            targets = [Target(module=name, rank=2, scale=0.5, number=0) for name in names]
            attention.projections[key] = LoRA(projection, targets, 0.0, factory)
        for layer in [each for each in reference.modules() if isinstance(each, nn.Linear)]:
            layer.lora_A = nn.Linear(layer.in_features, 2, bias=False)
            layer.lora_B = nn.Linear(2, layer.out_features, bias=False)
            layer.register_forward_hook(add_low_rank_term)
    for seed, parameter in enumerate(reference.parameters()):
        spread = 0.3 if parameter.ndim == 2 else 1.0
        parameter.data = same_normal(*parameter.shape, seed=seed) * spread
    weights = {our_name(name): value for name, value in reference.named_parameters()}
    dt.load_full_state_dict(stack, weights)
    return stack, reference


def results(module, device="cpu"):
    """Returns the branch's output and all gradients, under the stack's names."""
    x, dy = same_normal(2, *POSITIONS.shape, HIDDEN).to(device)
    module.zero_grad()
    y = module(x.requires_grad_(), position_ids=POSITIONS.to(device))
    y.backward(dy)
    if isinstance(module, dt.nn.Stack):
        gradients = dt.full_gradients(module)
    else:
        gradients = {our_name(name): each.grad for name, each in module.named_parameters()}
    return gradients | {"branch": (y - x).detach(), "x": x.grad}


@on_ranks(2)
def test_each_kind_under_every_plan_and_with_lora():
    ranks = link_on("cpu")
    for kind in KINDS:
        for (overlap, recompute), adapted in zip(PLANS, [False, True, True], strict=True):
            stack, reference = pair(kind, ranks, adapted, overlap=overlap, recompute=recompute)
            assert_same_tensors(results(stack), results(reference))


@pytest.mark.gpu
@on_ranks(2)
def test_each_kind_on_the_card_eagerly_and_replayed():
    ranks = link_on("cuda")
    for number, recompute in (0, "off"), (1, "sublayers"), (3, "off"), (4, "sublayers"):
        kind = KINDS[number]
        stack, reference = pair(kind, ranks, overlap=dt.Overlap(2), recompute=recompute)
        want = results(reference)
        for _ in range(4):
            assert_same_tensors(results(stack, "cuda"), want)


@pytest.mark.slow
@on_ranks(2)
def test_each_kind_in_fp8_rounds_as_the_recipe_does():
    """At tp=2 each rank rounds its own term of a latent's gradient, so the bits differ."""
    both = link_on("cpu")
    alone = ranks_of(mesh(1)["tp"].get_group())
    for kind in KINDS:
        options = {"overlap": dt.Overlap(2, 2), "recompute": "sublayers", "precision": "fp8"}
        stack, reference = pair(kind, alone, **options)
        exact = results(reference)
        rounded = results(round_to_fp8(reference))
        assert distance(results(stack), rounded) < 1e-3 < 0.03 < distance(rounded, exact)
        stack, _ = pair(kind, both, **options)
        assert_as_accurate(results(stack), exact, rounded)


@on_ranks(2)
def test_k_eq_v_alone_and_beside_a_gate_is_attention_with_two_equal_weights():
    ranks = link_on("cpu")
    for options in {}, {"output_gate": True, "qk_norm": "all", "v_norm": True, "rope": 50.0}:
        layers = [dt.nn.Attention(HIDDEN, 6, 3, k_eq_v=each, **options) for each in (True, False)]
        one, two = (dt.nn.Stack([layer], ranks) for layer in layers)
        shapes = {name: each.shape for name, each in dt.full_state_dict(one).items()}
        weights = {
            name: same_normal(*shape, seed=seed) * 0.3
            for seed, (name, shape) in enumerate(shapes.items())
        }
        dt.load_full_state_dict(one, weights)
        dt.load_full_state_dict(two, weights | {"layers.0.v.weight": weights["layers.0.k.weight"]})
        want = results(two)
        want["layers.0.k.weight"] += want.pop("layers.0.v.weight")
        assert_same_tensors(results(one), want)


@on_ranks(2)
def test_the_tuners_layers_have_the_same_options():
    ranks = link_on("cpu")
    for kind in KINDS:
        stack, reference = pair(kind, ranks)
        trial = trial_like(list(stack.layers), None).build(ranks, torch.float32, None)
        weights = {our_name(name): value for name, value in reference.named_parameters()}
        dt.load_full_state_dict(trial, weights)
        assert_same_tensors(results(trial), results(reference))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rope": None}, "needs rope"),
        ({"kv_rank": None}, "needs kv_rank"),
        ({"q_rank": 0}, "q_rank=0"),
        ({"rope_size": 3}, "rope_size=3 is odd"),
        ({"value_size": 257}, "at most 256"),
        ({"latent_eps": -1.0}, "latent_eps=-1.0"),
    ],
)
def test_latent_attention_names_a_bad_option(options, message):
    with pytest.raises(ValueError, match=message):
        dt.nn.LatentAttention(HIDDEN, 2, **LATENT | {"rope": 50.0} | options)


@pytest.mark.parametrize("bad", [{"partial_rotary_factor": 1.01}, {"factor": 0}])
def test_proportional_rope_names_a_bad_setting(bad):
    with pytest.raises(ValueError, match="at most 1, and a positive factor"):
        Rope(PROPORTIONAL | bad, 8)
