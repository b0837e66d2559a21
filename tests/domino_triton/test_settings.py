"""For a change to any field of a family's config, we match transformers or refuse it by name."""

import dataclasses
import re

import pytest
import torch
import transformers

import domino_triton as dt
from domino_triton.models import families
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks
from tests.reference import (
    FAMILIES,
    HYBRID_FAMILIES,
    assert_parity,
    config_folder,
    config_of,
    ours_like,
    padded_batch,
    reference_model,
)

YARN = {
    "rope_type": "yarn",
    "rope_theta": 70.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
# Where twice the value, or the opposite flag, would say too little or is not to be had. The first
# that differs counts.
VALUES = {
    **dict.fromkeys(("hidden_act", "hidden_activation", "activation_function"), ("relu2", "gelu")),
    **dict.fromkeys(
        ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"), (0.3,)
    ),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), (0.7,)),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), (3, 7)),
    **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), (40,)),
    **dict.fromkeys(("summary_type", "summary_activation"), ("mean",)),
    "layer_types": (
        ["full_attention", "sliding_attention"],
        ["sliding_attention", "full_attention"],
    ),
    "no_rope_layers": ([0, 1],),
    "mlp_only_layers": ([1],),
    "rope_parameters": (YARN,),
    "sliding_window": (3,),
    "num_key_value_heads": (1, 2),
    "head_dim": (16, 20),
    "n_inner": (50,),
    "linear_conv_kernel_dim": (3,),
    "use_bidirectional_attention": (True,),
    "mlp_layer_types": (["sparse", "dense"],),
    "layer_rope_theta": ([20.0, 70.0],),
    "q_lora_rank": (None, 14),
    "topk_method": ("greedy", "group_limited_greedy"),
    "hidden_size_per_layer_input": (4,),
    **dict.fromkeys(("n_group", "topk_group"), (2,)),
    "num_mtp_layers": (1, 0),
    "mtp_layer_types": (["full_attention"],),
    "mtp_mlp_layer_types": (["dense"],),
}
# A config may have these though its class does not declare them, and transformers may then fail.
UNDECLARED = {"head_dim": 16, "partial_rotary_factor": 0.5, "sliding_window": 3, "is_causal": False}
# They describe the file, a classifier's labels or the output's class. The type is the one that
# `dtype=` gives.
NOT_OF_THE_MODEL = {
    "transformers_version",
    "architectures",
    "id2label",
    "label2id",
    "problem_type",
    "dtype",
    "return_dict",
}
# None of them should matter, so they change together.
IDLE = re.compile(
    "use_cache|[be]os_token_id|chunk_size_feed_forward|is_encoder_decoder|pretraining_tp|summary_"
    "|mtp_|num_mtp_"
)
# Each sets a part of the model that the others leave alone, so none can hide another or pass for
# it. They too change together, where the family takes them.
APART = re.compile(
    "(rms|layer)_norm_eps|hidden_act|intermediate_size$|vocab_size$|tie_word_embeddings"
    "|pad_token_id|attention_bias|initializer_range|attention_dropout"
)
REFUSED = {"output_hidden_states", "is_causal", "partial_rotary_factor"}
RANDOM = re.compile("dropout|pdrop|noise")
LISTS = {"layer_types", "mlp_layer_types", "layer_rope_theta"}
SIZES = "hidden_size", "num_attention_heads", "head_dim"


def other_value(config, name):
    value = getattr(config.per_layer_config[0], name)
    if name == "rope_parameters" and "full_attention" in value:
        return {
            "full_attention": {"rope_type": "linear", "rope_theta": 20.0, "factor": 2.0},
            "sliding_attention": YARN,
        }
    if name == "rope_parameters" and config.model_type == "phi3":  # It has no YaRN.
        return {"rope_type": "default", "rope_theta": 70.0}
    if name == "rope_parameters" and config.model_type == "ministral3":
        return YARN | {"original_max_position_embeddings": 3, "llama_4_scaling_beta": 0.7}
    if name == "layer_types" and "linear_attention" in value:
        return value[::-1]
    if name == "use_bidirectional_attention" and config.model_type.startswith("gemma4"):
        return "all" if value else "vision"
    if name == "q_lora_rank" and config.model_type == "axk1":  # It always has one.
        return 2 * value
    if name in VALUES:
        return next(each for each in VALUES[name] if each != value)
    assert isinstance(value, int | float), f"{name} needs an entry in VALUES"
    return not value if isinstance(value, bool) else 0.3 if RANDOM.search(name) else 2 * value or 1


def with_what_it_needs(family, name, value):
    """For transformers to take the change."""
    tiny = FAMILIES[family]
    more = {}
    if name == "num_hidden_layers":
        more = {each: tiny[each] * 2 for each in tiny.keys() & LISTS}
    if name == "layer_types" and family.startswith("qwen") and family not in HYBRID_FAMILIES:
        more = {"use_sliding_window": True, "sliding_window": 4}
    if name in ("rope_parameters", "partial_rotary_factor", *SIZES) and "rope_scaling" in tiny:
        more = {"rope_scaling": None}
    if name in SIZES and family in ("helium", "mistral"):
        more = {"hidden_size": 64, "head_dim": 8 if name == "num_attention_heads" else 16}
    if name == "num_attention_heads" and family == "phi3":
        more["partial_rotary_factor"] = 0.5
    if name == "rope_parameters" and family == "mixtral":
        more = {"head_dim": 8}
    if name == "num_attention_heads" and "kv_lora_rank" in tiny:
        more["num_key_value_heads"] = value
    if name == "num_kv_shared_layers":
        more = {"layer_types": ["full_attention"] * 2}
    if name == "add_cross_attention" and family == "gpt_bigcode":
        more = {"multi_query": False}
    return more | {name: value}


def changes_of(family):
    """Each with whether the config's class declares it."""
    config = config_of(family)
    names = [
        field.name for field in dataclasses.fields(config) if field.name not in NOT_OF_THE_MODEL
    ]
    assert len(names) > 15
    apart = filter(APART.match, set(names) - families.FAMILIES[family].required.keys())
    together = {name: other_value(config, name) for name in [*filter(IDLE.match, names), *apart]}
    yield "use_cache", together, True
    alone = [name for name in names if name not in together]
    for name in alone + sorted(UNDECLARED.keys() - names):
        value = other_value(config, name) if name in names else UNDECLARED[name]
        yield name, with_what_it_needs(family, name, value), name in names


def is_random(model, batch):
    with torch.no_grad():
        return not torch.equal(*(model.train()(**batch).loss for _ in range(2)))


def check(family, name, change, declared, link):
    batch = padded_batch(2, 14)
    try:
        reference = reference_model(family, **change).eval()
        declared or reference(**batch)
    except Exception:
        assert not declared
        return
    try:
        model = ours_like(reference, link)
    except ValueError as error:
        refused = REFUSED | families.FAMILIES[family].required.keys()
        if "kv_lora_rank" in FAMILIES[family]:
            refused |= {"head_dim", "num_key_value_heads"}
        assert name in str(error) and name in refused, error
        return
    assert_parity(model.eval(), reference, batch)
    if any(map(RANDOM.search, change)):
        assert is_random(model, batch) == is_random(reference, batch)
    if "initializer_range" in change:
        with config_folder(reference.stored_settings) as folder:
            ours = dt.full_state_dict(dt.from_config(folder, link))
        for key, tensor in type(reference)(reference.config).state_dict().items():
            if key.endswith(("sinks", "router.bias")):  # Ours start at 0, and theirs near it.
                assert not ours[key].any() and tensor.abs().max() < 0.2
                continue
            spread = 0.2 + 2 * tensor.numel() ** -0.5
            assert_close(
                ours[key].square().mean().sqrt(), tensor.square().mean().sqrt(), spread, key
            )


def test_every_family_has_a_tiny_config():
    assert FAMILIES.keys() == families.FAMILIES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
@on_ranks(1)
def test_every_field_of_every_config(part):
    transformers.logging.set_verbosity_error()
    link = mesh()
    for family in list(FAMILIES)[part::4]:
        for name, change, declared in changes_of(family):
            try:
                check(family, name, change, declared, link)
            except Exception as error:
                raise AssertionError(f"{family} with {change}") from error


@on_ranks(1)
def test_each_kind_of_rope_on_both_sides_of_its_original_length():
    link = mesh()
    long = {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.2, 1.5],
        "long_factor": [1.1, 2.0, 5.0],
    }
    for family, rope in [
        ("phi3", long),
        ("phi3", long | {"factor": 3.0}),
        ("phi3", long | {"attention_factor": 1.4}),
        (
            "qwen3",
            YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False, "finetuned": True},
        ),
        ("qwen3", YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5}),
        ("glm4", YARN | {"attention_factor": 0.7}),
        ("qwen3", {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}),
        ("deepseek_v3", YARN | {"mscale_all_dim": 0.5}),
        ("qwen3", {"rope_type": "dynamic", "factor": 4.0}),
    ]:
        reference = reference_model(family, rope_scaling=rope)
        model = ours_like(reference, link)
        for length in 12, 13, 64:
            assert_parity(model, reference, padded_batch(2, length))
