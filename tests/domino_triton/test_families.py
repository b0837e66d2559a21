"""gpt-oss, Gemma 4, GLM, MiniMax and DeepSeek with every feature, against transformers and TRL."""

import copy
import json
from itertools import cycle

import pytest
import torch
import transformers
import trl

import domino_triton as dt
from domino_triton.cli import verify
from domino_triton.cli.trial import Trial
from domino_triton.data.tokenizer import byte_tokenizer_files
from domino_triton.models import decoder
from domino_triton.models.configs import config_from_settings, load_config
from domino_triton.models.meta_model import meta_model
from domino_triton.training.unpack import export_checkpoint
from tests.adapters import lora
from tests.command import metrics
from tests.compare import assert_close
from tests.domino_triton import test_fp8 as fp8
from tests.domino_triton import test_score_head as score_head
from tests.domino_triton import test_trl
from tests.domino_triton.test_linear_attention import PLANS, assert_any_layout_matches, layouts
from tests.domino_triton.test_ordering import batch_of, shuffled
from tests.domino_triton.test_replays import gpu_ranks
from tests.jobs import train
from tests.pairs import SGD, Pair
from tests.ranks import late, mesh, on_ranks, rank
from tests.reference import (
    EAGER,
    FAMILIES,
    assert_parity,
    assert_same_tensors,
    config_of,
    gradients_of,
    loaded_in_transformers,
    ours_like,
    padded_batch,
    ragged_batch,
    reference_model,
    tokens,
)
from tests.test_hooks import assert_same_probes
from tests.trainers import assert_same_files, assert_same_logs, finish, settings

# gemma4_text's tiny config has experts, and gemma4_unified_text is its dense form.
MAIN = ["gpt_oss", "gemma4_text", "gemma4_unified_text", "glm4_moe", "minimax_m2", "deepseek_v3"]
SLIDING = "sliding_attention"
FULL = "full_attention"
# What Kimi K2's config has beside the sizes.
REMOTE_CODE = {
    "model_type": "kimi_k2",
    "auto_map": {"AutoConfig": "own_code.Config", "AutoModelForCausalLM": "own_code.Model"},
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "aux_loss_alpha": 0.001,
    "seq_aux": True,
    "num_nextn_predict_layers": 0,
}


def save_on_first(model, folder, tokenizer=False):
    if rank() == 0:
        model.save_pretrained(folder)
        for name, data in byte_tokenizer_files().items() if tokenizer else ():
            (folder / name).write_bytes(data)
    torch.distributed.barrier()


def verify_status(folder, tp, dtype="float32", layers=None, **options):
    trial = Trial.of(str(folder), tp, None, layers, 2, 16, **options)
    return verify.compare(trial, dtype, "off", "cpu", False)


@pytest.mark.parametrize("tp", [2, pytest.param(3, marks=pytest.mark.slow)])
@on_ranks(lambda given: given["tp"])
def test_packed_and_padded_documents_under_every_plan_in_shuffled_orders(tp):
    ranks = shuffled(tp)
    for family, (overlap, recompute) in zip(MAIN, cycle(PLANS[tp - 2 :]), strict=False):
        reference = reference_model(family)
        model = ours_like(reference, ranks, overlap=overlap, recompute=recompute)
        assert_any_layout_matches(model, reference)


@pytest.mark.slow
@on_ranks(2)
def test_sharded_weights():
    ranks = late(mesh(1))
    families = ["gpt_oss", "gemma4_text", "minimax_m2", "deepseek_v3"]
    for family, recompute in zip(families, cycle(["sublayers", None]), strict=False):
        pair = Pair(ranks, family, 2, recompute=recompute, shard_weights=True)
        optimizer = dt.ShardedOptimizer(pair.model, SGD)
        pair.backward()
        pair.assert_same_gradients()
        pair.step(optimizer)
        assert_close(pair.loss(1), pair.their_loss(1), 1e-3)


@on_ranks(2)
def test_whole_experts_load_train_and_export_as_slices_do(tmp_path):
    link = mesh()
    for family in "gpt_oss", "gemma4_text", "deepseek_v3", "mixtral":
        reference = reference_model(family)
        save_on_first(reference, tmp_path / family)
        model = dt.from_pretrained(tmp_path / family, link, whole_experts=True)
        assert len(model.layers[1]["mlp"].own_experts) < model.layers[1]["mlp"].experts
        assert_parity(model, reference, padded_batch())
        model.save_pretrained(tmp_path / "out")
        got = loaded_in_transformers(tmp_path / "out").state_dict()
        assert_same_tensors(got, reference.state_dict(), 1e-12)
    with pytest.raises(ValueError, match="whole_experts=True needs a model with experts"):
        dt.from_config("tiny", link, whole_experts=True)


@pytest.mark.fp8
@on_ranks(1)
def test_fp8_rounds_as_the_recipe_does(tmp_path):
    """Every expert is chosen, so that rounding cannot send a token elsewhere."""
    link = mesh()
    batch = batch_of(tokens(1, 19))
    for family, changes in [
        ("gpt_oss", {"num_experts_per_tok": 5}),
        ("gemma4_text", {"top_k_experts": 5}),
        ("deepseek_v3", {"num_experts_per_tok": 12, "topk_group": 3}),
    ]:
        reference = reference_model(family, **changes)
        exact, rounded = fp8.exact_and_rounded(reference, batch)
        got = fp8.ours(ours_like(reference, link, precision="fp8"), batch)
        print(family, fp8.distance(got, rounded), fp8.distance(rounded, exact))
        assert fp8.distance(got, rounded) < 1e-3 < 0.03 < fp8.distance(rounded, exact)
    reference_model("deepseek_v3").save_pretrained(tmp_path)
    assert verify_status(tmp_path, 1, precision="fp8") == 0


@on_ranks(2)
def test_router_logits_and_the_balancing_loss_are_transformers():
    link = mesh(1)
    batch = padded_batch(2, 11)
    own = {name: value[rank(), None] for name, value in batch.items()}
    real = own["attention_mask"][0].bool()
    for family in "gpt_oss", "minimax_m2", "deepseek_v3", "gemma4_text":
        reference = reference_model(family)
        got = ours_like(reference, link)(**own, output_router_logits=True)
        want = reference(**batch, output_router_logits=True)
        assert_close(got.loss, want.loss)
        for ours, theirs in zip(got.router_logits, want.router_logits, strict=True):
            assert_close(ours[real], theirs.chunk(2)[rank()][real], 1e-4)
        assert ("aux_loss" in got) == ("aux_loss" in want) == (family in ("gpt_oss", "minimax_m2"))
        if "aux_loss" in want:
            assert_close(got.aux_loss, want.aux_loss)


@on_ranks(2)
def test_buffers_go_wherever_the_weights_go_and_a_bias_is_never_rounded(tmp_path):
    link = mesh()
    for family, name, fresh in [
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias", 0),
        ("gemma4_text", "model.layers.1.layer_scalar", 1),
    ]:
        reference = reference_model(family)
        want = reference.state_dict()[name]
        assert not torch.equal(want, want.bfloat16().float())
        folder = tmp_path / family
        save_on_first(reference, folder / "given")
        model = dt.from_pretrained(folder / "given", link, dtype=torch.bfloat16)
        model.save_pretrained(folder / "saved")
        dt.save_checkpoint(folder / "saves", model)
        resumed = dt.from_config(reference.config, link, dtype=torch.bfloat16)
        assert dt.full_state_dict(resumed)[name].eq(fresh).all()
        dt.load_checkpoint(folder / "saves", resumed)
        if rank() == 0:
            export_checkpoint(folder / "saves", folder / "exported", torch.bfloat16)
        torch.distributed.barrier()
        states = [
            dict(model.stream_weights()),
            dt.full_state_dict(resumed),
            dt.full_state_dict(dt.from_transformers(reference, link).bfloat16()),
            dt.full_state_dict(dt.from_pretrained(folder / "saved", link)),
        ]
        if family == "deepseek_v3":
            states.append(loaded_in_transformers(folder / "exported").state_dict())
        assert [torch.equal(state[name], want) for state in states] == [True] * len(states)


@on_ranks(1)
def test_in_bf16_a_router_chooses_as_transformers_does_with_its_fp32_weight(tmp_path):
    """As published, the weight is bf16 and the bias fp32, and far larger than its spread."""
    reference = reference_model("deepseek_v3").bfloat16().float()
    reference.model.layers[1].mlp.gate.e_score_correction_bias += 40
    reference.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16", **EAGER)
    router = theirs.model.layers[1].mlp.gate
    assert router.weight.dtype == torch.float32

    ours = dt.from_pretrained(tmp_path, mesh(), dtype=torch.bfloat16).layers[1]["mlp"]
    alone = dt.nn.Experts(**ours.options | {"norm": None})
    stack = dt.nn.Stack([alone], mesh(), dtype=torch.bfloat16)
    alone.load_state_dict(ours.state_dict(), strict=False)
    x = 4 * torch.randn(1, 300, 32).bfloat16()
    want = theirs.model.layers[1].mlp(x).float()

    def tokens_sent_elsewhere(output):
        return ((output - want).norm(dim=-1) > 0.05 * want.norm(dim=-1)).sum()

    assert tokens_sent_elsewhere(stack(x).float() - x.float()) == 0
    router.e_score_correction_bias = router.e_score_correction_bias.bfloat16().float()
    assert tokens_sent_elsewhere(theirs.model.layers[1].mlp(x).float()) > 30


@on_ranks(2)
def test_kimi_k2_loads_as_published_and_its_code_never_runs(tmp_path):
    link = mesh()
    reference = reference_model("deepseek_v3")
    save_on_first(reference, tmp_path / "given")
    if rank() == 0:
        published = reference.stored_settings | REMOTE_CODE
        (tmp_path / "given/config.json").write_text(json.dumps(published))
        (tmp_path / "given/own_code.py").write_text("raise SystemExit('it ran')")
    torch.distributed.barrier()
    model = dt.from_pretrained(tmp_path / "given", link)
    assert_parity(model, reference, padded_batch())
    model.save_pretrained(tmp_path / "out")
    assert type(loaded_in_transformers(tmp_path / "out")) is type(reference)
    assert verify_status(tmp_path / "given", 2) == 0
    with pytest.raises(ValueError, match="own code, which is never run"):
        dt.from_pretrained(tmp_path / "given", link, trust_remote_code=True)


@pytest.mark.slow
@on_ranks(2)
def test_verify_follows_each_router_and_fails_if_we_leave_out_the_bias(tmp_path):
    mesh()
    for family in MAIN:
        save_on_first(reference_model(family), tmp_path / family)
    assert [verify_status(tmp_path / family, 2) for family in MAIN] == [0] * len(MAIN)
    for family in "gemma4_text", "minimax_m2", "deepseek_v3":
        assert verify_status(tmp_path / family, 2, "bfloat16") == 0

    run = decoder.Decoder.run

    def run_without_bias(self, *given):
        for experts in self.experts:
            experts.selection_bias.zero_()
        return run(self, *given)

    decoder.Decoder.run = run_without_bias
    assert verify_status(tmp_path / "deepseek_v3", 2) == 1 - rank()


@on_ranks(1)
def test_loras_default_targets_in_latent_attention():
    for rank_of_queries, query in (14, "q_b_proj"), (None, "q_proj"):
        model = dt.from_config(config_of("deepseek_v3", q_lora_rank=rank_of_queries), mesh())
        model.add_adapter(lora(target_modules=None))
        adapted = {name.split(".")[4] for name in dt.full_state_dict(model) if "lora_" in name}
        assert adapted == {query, "kv_b_proj"}


@on_ranks(2)
def test_a_score_head_and_hooks():
    link = mesh()
    for family in "gpt_oss", "deepseek_v3":
        reference = score_head.classifier(family, num_labels=3)
        batch = score_head.batch_of(torch.tensor([2, 1, 0, 1]))
        score_head.assert_like(dt.from_transformers(reference, link), reference, batch, link)
    reference = reference_model("gemma4_text")
    assert_same_probes(ours_like(reference, link), reference, ragged_batch([9, 3, 14]))


@pytest.mark.slow
@on_ranks(2)
def test_the_train_command_has_transformers_loss_and_learns(tmp_path):
    mesh()
    ids = tokens(2, 12)
    data = tmp_path / "a.jsonl"
    if rank() == 0:
        rows = ids.tolist()
        data.write_text("".join(json.dumps({"input_ids": r, "labels": r}) + "\n" for r in rows))
    job = {"data": [str(data)], "tp": 2, "seq": 12, "batch": 2, "lr": 1e-2}
    for family in "gpt_oss", "gemma4_text", "minimax_m2", "deepseek_v3":
        reference = reference_model(family, vocab_size=257)
        save_on_first(reference, tmp_path / family, tokenizer=True)
        out = tmp_path / f"{family} run"
        train(model=str(tmp_path / family), out=str(out), overlap_check=False, steps=1, **job)
        train(out=str(out), resume=True, steps=3, whole_experts=True)
        losses = metrics(out)
        assert losses[0] == pytest.approx(reference(ids, labels=ids).loss.item(), rel=1e-4)
        assert loaded_in_transformers(out / "model")(ids, labels=ids).loss < losses[0] - 0.5


# The trainer, the family and the arguments. By default TRL adds the config's balancing loss.
TRL_JOBS = [
    ("SFT", "gpt_oss", {}),
    ("SFT", "gemma4_text", {}),
    ("SFT", "minimax_m2", {}),
    ("SFT", "glm4_moe", {"router_aux_loss_coef": 0.5}),
    ("DPO", "deepseek_v3", {}),
]


@on_ranks(2)
def follow_trl(folder, want):
    link = mesh()
    for method, family, changes in TRL_JOBS:
        options = settings(folder / f"our {family}", max_steps=2, **changes)
        model = ours_like(reference_model(family), link)
        got = finish(test_trl.build(getattr(test_trl, method), method, model, options))
        but = ["total_flos", "rewards/accuracies"]
        assert_same_logs(got, want[family], but=but, tolerance=5e-4)
        assert_same_files(folder / f"our {family}", folder / family, 1e-3)


@pytest.mark.slow
def test_trl_logs_and_saves_what_the_stock_trainers_do(tmp_path):
    want = {}
    for method, family, changes in TRL_JOBS:
        options = settings(tmp_path / family, use_cpu=True, max_steps=2, **changes)
        options["gradient_checkpointing"] = False
        model = reference_model(family)
        more = {"ref_model": copy.deepcopy(model)} if method == "DPO" else {}
        kind = getattr(trl, f"{method}Trainer")
        want[family] = finish(test_trl.build(kind, method, model, options, **more))
    follow_trl(folder=tmp_path, want=want)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "deepseek_v3"])
@on_ranks(2)
def test_packed_documents_replayed_on_a_card(family):
    reference = reference_model(family)
    model = ours_like(reference, gpu_ranks(2), overlap=dt.Overlap(2))
    documents, _, packed = layouts()
    for _ in range(3):
        model.zero_grad()
        got = model(**packed).loss
        got.backward()
    assert model.engine.replays.replayed
    want = reference(**documents).loss
    want.backward()
    assert_close(got, want, 1e-4)
    assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


def heads_of(source, **overrides):
    """Each layer's head size and KV heads, from the shapes of its tensors."""
    model = meta_model(load_config(source, **overrides), 1)
    attentions = [layer["attention"].options for layer in model.layers]
    return [(each["head_size"], each["kv_heads"]) for each in attentions]


def test_overrides_keep_gemma_4s_heads_in_step():
    tiny = config_of("gemma4_text")  # It has `per_layer_config`, and not the published settings.
    local = (12, 2)
    assert heads_of("gemma4-31b", num_hidden_layers=6) == [(256, 16)] * 5 + [(512, 4)]
    assert heads_of(tiny) == [local, (16, 1)]
    assert heads_of(tiny, head_dim=8) == [(8, 2), (16, 1)]
    assert heads_of(tiny, global_head_dim=24) == [local, (24, 1)]
    assert heads_of(tiny, num_global_key_value_heads=4) == [local, (16, 4)]
    assert heads_of(tiny, layer_types=[FULL, FULL]) == [(16, 1)] * 2
    assert heads_of(tiny, num_hidden_layers=3) == [local, local, (16, 1)]
    assert heads_of(tiny, per_layer_config={0: {"head_dim": 20}}) == [(20, 2), local]
    deeper = config_of("gemma4_text", num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2)
    assert heads_of(deeper, num_hidden_layers=2) == [local, (16, 1)]


def test_overrides_reach_what_follows_from_them():
    def layers(family, **overrides):
        return meta_model(load_config(config_of(family), **overrides), 1).layers

    def with_experts(family, **overrides):
        return [isinstance(each["mlp"], dt.nn.Experts) for each in layers(family, **overrides)]

    assert with_experts("glm4_moe_lite", num_hidden_layers=1) == [False]
    assert with_experts("glm4_moe_lite", num_hidden_layers=3) == [False, True, True]
    assert with_experts("exaone_moe", first_k_dense_replace=0) == [True, True]
    assert [each["attention"].window for each in layers("dots1", max_window_layers=0)] == [5, 5]
    first, second = (each["attention"].rope for each in layers("granite_swa", rope_theta=77.0))
    assert (first.theta, second) == (77.0, None)
    config = load_config(config_of("deepseek_v3"), qk_rope_head_dim=8)
    assert (config.head_dim, config.qk_head_dim) == (8, 14)


@pytest.mark.parametrize(
    ("family", "stored", "overrides", "message"),
    [
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, {}, "hidden_size_per_layer_input=8"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, {}, "num_kv_shared_layers=1"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, {}, "bidirectional_attention='all"),
        ("gemma4_text", {"per_layer_config": {1: {"sliding_window": 3}}}, {}, "per_layer_config="),
        (
            "gemma4_text",
            {"layer_types": [FULL, FULL], "per_layer_config": {1: {"head_dim": 8}}},
            {},
            "per_layer_config is not valid",
        ),
        (
            "gemma4_text",
            {"per_layer_config": {0: {"head_dim": 8}}},
            {"global_head_dim": 8},
            "cannot be applied to per_layer_config",
        ),
        ("gemma4_text", {}, {"num_hidden_layers": 1}, "would end with sliding attention"),
        ("gemma4_text", {"global_head_dim": 1024}, {}, "1024"),
        ("gemma4_text", {"num_experts": None}, {}, "num_experts=None"),
        (
            "gemma4_text",
            {"attention_k_eq_v": False},
            {"num_global_key_value_heads": 1},
            "needs attention_k_eq_v",
        ),
        ("deepseek_v3", REMOTE_CODE | {"scoring_func": "softmax"}, {}, "scoring_func='softmax'"),
        ("deepseek_v3", REMOTE_CODE | {"topk_method": "greedy"}, {}, "topk_method='greedy'"),
        ("deepseek_v3", REMOTE_CODE | {"moe_layer_freq": 2}, {}, "moe_layer_freq=2"),
        ("deepseek_v3", {"n_group": 5}, {}, "n_group=5"),
        ("deepseek_v3", {"topk_group": 4}, {}, "topk_group=4"),
        ("deepseek_v3", {"n_shared_experts": 0}, {}, "n_shared_experts=0"),
        ("deepseek_v3", {"num_key_value_heads": 2}, {}, "num_key_value_heads=2"),
        ("deepseek_v3", {"n_routed_experts": 10**6}, {}, "n_routed_experts=1000000 is more than"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, {}, "topk_method='noaux_tc'"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, {}, "mlp_layer_types"),
        ("minimax_m2", {"use_routing_bias": False}, {}, "use_routing_bias=False"),
        ("gpt_oss", {"swiglu_limit": -1.0}, {}, "swiglu_limit=-1"),
    ],
)
def test_what_we_lack_is_refused_by_name(family, stored, overrides, message):
    given = {"model_type": family} | FAMILIES[family] | stored
    with pytest.raises(ValueError, match=message):
        meta_model(config_from_settings(given, overrides), 1)
