"""Qwen3.5 and Qwen3-Next with every feature, against transformers, peft and TRL.

transformers' torch path carries a state from one packed document into the next, so there each
document has a row of its own.
"""

import copy
import functools
import json
import sys
from itertools import cycle

import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

import domino_triton as dt
from domino_triton.cli import verify
from domino_triton.cli.trial import Trial
from domino_triton.data.tokenizer import byte_tokenizer_files
from domino_triton.models.configs import load_config
from domino_triton.models.layer_lists import INTERVAL
from domino_triton.models.meta_model import meta_model
from domino_triton.nn.stack import trial_like
from domino_triton.planning.overlap import BLOCKING, DOMINO
from domino_triton.planning.rows import Rows
from domino_triton.sharding.ranks import ranks_of
from tests import test_muon as muon
from tests.adapters import adapted_pair, assert_like_peft, assert_same_gradients, lora, with_peft
from tests.command import metrics
from tests.compare import assert_close
from tests.domino_triton import test_fp8 as fp8
from tests.domino_triton import test_score_head as score_head
from tests.domino_triton import test_trainer as trainer
from tests.domino_triton import test_trl
from tests.domino_triton.test_ordering import batch_of, shuffled
from tests.domino_triton.test_replays import gpu_ranks
from tests.jobs import train
from tests.pairs import SGD, Pair
from tests.ranks import late, mesh, on_ranks, rank
from tests.reference import (
    HYBRID_FAMILIES,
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
from tests.whole_models import whole_model

DENSE = "qwen3_5_text"
LINEAR = "linear_attention"
FULL = "full_attention"
ONLY_LINEAR = {"layer_types": [LINEAR, LINEAR]}
# Two are shorter than the convolution, and the plans' chunks cut the long ones.
LENGTHS = [6, 1, 23, 2, 11]
PLANS = [
    (dt.Overlap(3), "off"),
    (dt.Overlap(2, 2, staggered=True), "regather"),
    (dt.Overlap(4, sharded=False), "sublayers"),
    (DOMINO, "off"),
    (BLOCKING, "sublayers"),
]


def layouts():
    """The same documents padded on the right, padded on the left, and packed."""
    right = ragged_batch(LENGTHS)
    real = right["attention_mask"].bool()
    ids = right["input_ids"][real][None]
    left = {name: torch.empty_like(value) for name, value in right.items()}
    for name, value in right.items():
        left[name][real.flip(1)] = value[real]
        left[name][~real.flip(1)] = value[~real]
    positions = (real.cumsum(1) - 1)[real][None]
    return right, left, {"input_ids": ids, "labels": ids, "position_ids": positions}


def assert_any_layout_matches(model, reference, same_gradients=None, only_packed=False):
    batches = layouts()
    reference.zero_grad()
    want = reference(**batches[0], use_cache=False).loss
    want.backward()
    for batch in batches[-1:] if only_packed else batches:
        model.zero_grad()
        got = model(**batch).loss
        got.backward()
        assert_close(got, want, 1e-5, "loss")
        if same_gradients:
            same_gradients(model, reference)
        else:
            assert_same_tensors(dt.full_gradients(model), gradients_of(reference))


def test_the_tiny_models_would_show_a_state_that_crosses_documents():
    """Even on tokens that the convolution cannot reach from the document before."""
    reference = reference_model(DENSE, **ONLY_LINEAR)
    ids = tokens(1, 30)
    together = reference(ids, use_cache=False).logits[:, 15:]
    alone = reference(ids[:, 15:], use_cache=False).logits
    assert (together - alone)[:, 8:].norm() > 0.03 * alone[:, 8:].norm()


@pytest.mark.parametrize("tp", [2, *(pytest.param(tp, marks=pytest.mark.slow) for tp in (1, 3))])
@on_ranks(lambda given: given["tp"])
def test_packed_and_padded_documents_under_every_plan_in_shuffled_orders(tp):
    ranks = shuffled(tp)
    for (overlap, recompute), family in zip(PLANS[tp - 1 :], HYBRID_FAMILIES, strict=False):
        reference = reference_model(family)
        model = ours_like(reference, ranks, overlap=overlap, recompute=recompute)
        assert_any_layout_matches(model, reference)


@pytest.mark.slow
@on_ranks(8)
def test_two_or_four_kv_heads_at_tp_8():
    link = mesh()
    heads = {"num_attention_heads": 8, "linear_num_key_heads": 9, "linear_num_value_heads": 9}
    reference = reference_model(DENSE, **heads, attention_bias=True)
    assert_parity(ours_like(reference, link), reference, padded_batch())
    base = reference_model(DENSE, **heads, num_key_value_heads=4)
    assert_like_peft(*adapted_pair(DENSE, link, base=base), padded_batch())


@on_ranks(2)
def test_only_linear_layers_and_sequences_of_several_blocks():
    reference = reference_model(DENSE, **ONLY_LINEAR, max_position_embeddings=512)
    model = ours_like(reference, mesh(), overlap=dt.Overlap(3))
    assert_any_layout_matches(model, reference)
    assert_parity(model, reference, ragged_batch([150, 70]) | {"use_cache": False})
    with pytest.raises(ValueError, match=r"leaves no module; this model has .*in_proj_qkv"):
        model.add_adapter(lora(target_modules=None))


@on_ranks(2)
def test_sharded_weights():
    ranks = late(mesh(1))
    for family, recompute in (DENSE, "sublayers"), ("qwen3_next", None):
        pair = Pair(ranks, family, 2, recompute=recompute, shard_weights=True)
        optimizer = dt.ShardedOptimizer(pair.model, SGD)
        for step in range(2):
            pair.backward(step)
            # A step this large makes the first pass's rounding 30 times larger in the second.
            tolerance = 1e-3 if step else 1e-4
            got = dt.full_gradients(pair.model)
            assert_same_tensors(got, gradients_of(pair.reference), tolerance)
            pair.step(optimizer, tolerance=tolerance)
            optimizer.zero_grad()


@on_ranks(2)
def test_in_bf16_and_under_autocast_the_error_is_about_transformers_own():
    link = mesh()
    batch = padded_batch()
    reference = reference_model(DENSE).bfloat16().float()
    rounded = copy.deepcopy(reference).bfloat16()
    for each in reference, rounded:
        each(**batch).loss.backward()
    exact = gradients_of(reference)
    theirs = fp8.distance(gradients_of(rounded), exact)
    for dtype in torch.bfloat16, torch.float32:
        model = ours_like(reference, link, dtype)
        with torch.autocast("cpu", enabled=dtype == torch.float32):
            loss = model(**batch).loss
        loss.backward()
        assert 0.2 * theirs < fp8.distance(dt.full_gradients(model), exact) < 1.5 * theirs


@pytest.mark.gpu
@pytest.mark.parametrize("feature", ["plain", "lora", pytest.param("fp8", marks=pytest.mark.fp8)])
@on_ranks(2)
def test_replayed_on_a_card_in_bf16_with_sharded_weights_lora_or_fp8(feature):
    """No row of the DeltaNet's projection is a multiple of 16 bytes."""
    ranks = gpu_ranks(1 if feature == "plain" else 2)
    reference = reference_model(DENSE).bfloat16().float()
    options = {"dtype": torch.bfloat16, "overlap": dt.Overlap(2), "recompute": "sublayers"}
    if feature == "lora":
        model, reference = adapted_pair(DENSE, ranks, base=reference, **options)
    elif feature == "fp8":
        model = ours_like(reference, ranks, precision="fp8", **options)
    else:
        model = ours_like(reference, ranks, shard_weights=True, **options)

    documents, _, packed = layouts()
    optimizer = dt.ShardedOptimizer(model, SGD)
    for _ in range(3):
        optimizer.zero_grad()
        model(**packed).loss.backward()
    assert model.engine.replays.replayed
    got = dt.full_gradients(model)
    if feature == "fp8":
        fp8.assert_as_accurate(got, *fp8.exact_and_rounded(reference, documents))
        return
    reference(**documents, use_cache=False).loss.backward()
    if feature == "lora":
        assert_same_gradients(model, reference, 0.1)
    else:
        assert_same_tensors(got, gradients_of(reference), 0.1)


@pytest.mark.fp8
@on_ranks(2)
def test_fp8_rounds_as_the_recipe_does():
    both = mesh()
    batch = batch_of(tokens(1, 19))
    reference = reference_model(DENSE)
    exact, rounded = fp8.exact_and_rounded(reference, batch)
    for overlap, recompute in PLANS[:3]:
        options = {"overlap": overlap, "recompute": recompute, "precision": "fp8"}
        got = fp8.ours(ours_like(reference, muon.alone(), **options), batch)
        assert fp8.distance(got, rounded) < 1e-3 < 0.03 < fp8.distance(rounded, exact)
    # Each of two ranks rounds its own terms, so only the size of the error is the same.
    got = fp8.ours(ours_like(reference, both, precision="fp8"), batch)
    fp8.assert_as_accurate(got, exact, rounded)


@on_ranks(2)
def test_lora_trains_saves_and_merges_as_in_peft(tmp_path):
    link = mesh()
    plans = cycle(PLANS)
    cases = [
        (DENSE, lora()),
        (DENSE, lora(target_modules=["in_proj_a", "q_proj"], modules_to_save=["conv1d"])),
        (DENSE, lora(target_modules=["k_proj"], modules_to_save=["linear_attn"])),
        ("qwen3_5_moe_text", lora(target_modules=["in_proj_qkv", "in_proj_z", "o_proj"])),
        ("qwen3_next", lora(target_modules=["in_proj_qkvz", "in_proj_ba", "out_proj", "v_proj"])),
    ]
    for number, (family, config) in enumerate(cases):
        overlap, recompute = next(plans)
        base = reference_model(family)
        options = {"overlap": overlap, "recompute": recompute}
        model, theirs = adapted_pair(family, link, config, base, **options)
        assert_any_layout_matches(model, theirs, assert_same_gradients, only_packed=True)

        folder = tmp_path / str(number)
        model.save_pretrained(folder)
        want = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
        assert_same_tensors(load_file(folder / "adapter_model.safetensors"), want, 1e-7)
        merged = dt.full_state_dict(model.merge_and_unload())
        assert_same_tensors(merged, theirs.merge_and_unload().state_dict(), 1e-6)


@on_ranks(1)
def test_loras_default_targets_and_those_that_it_refuses():
    def adapted_kinds(model):
        names = [name for name in dt.full_state_dict(model) if "lora_" in name]
        return {name.split(".lora_")[0].rpartition(".")[2] for name in names}

    link = mesh()
    model = ours_like(reference_model(DENSE), link)
    for targets, named in (["conv1d"], "conv1d"), (["linear_attn"], "linear_attn"):
        with pytest.raises(ValueError, match=f"layers.0.*{named}, which is not supported"):
            model.add_adapter(lora(target_modules=targets))
    with pytest.raises(ValueError, match=r"in_proj_z.* are one weight here"):
        model.add_adapter(lora(modules_to_save=["in_proj_z"]))
    model.add_adapter(lora(target_modules=None))
    adapted = {name.split(".lora_")[0] for name in dt.full_state_dict(model) if "lora_" in name}
    assert adapted == {f"model.layers.1.self_attn.{name}_proj" for name in "qv"}

    sparse = ours_like(reference_model("qwen3_next"), link)
    sparse.add_adapter(lora())
    assert {"in_proj_ba", "in_proj_qkvz", "experts"} <= adapted_kinds(sparse)
    whole = dt.from_transformers(whole_model("qwen3_5_moe_text"), link)
    pattern = r"model\.language_model\..*\.(out|up)_proj"
    with pytest.raises(ValueError, match=r"only one of the gate and the up .* model.layers.0.mlp"):
        whole.add_adapter(lora(target_modules=pattern))
    whole.add_adapter(lora(target_modules=pattern, target_parameters=[]))
    assert adapted_kinds(whole) == {"out_proj", "up_proj"}  # The latter is the shared expert's.


@pytest.mark.slow
@on_ranks(2)
def test_muon_takes_transformers_matrices_and_leaves_the_convolution_to_adamw():
    link = mesh()
    for family in DENSE, "qwen3_next":
        muon.follow_torch(family, link)


@pytest.mark.slow
@on_ranks(3)
def test_a_checkpoint_goes_on_at_another_tp(tmp_path):
    def step(model, optimizer, seed):
        optimizer.zero_grad()
        model(**padded_batch(seed=seed)).loss.backward()
        optimizer.step()

    def trained(reference, link):
        model = ours_like(reference, link)
        return model, dt.ShardedOptimizer(model, torch.optim.AdamW, lr=1e-2, eps=1e-4)

    links = mesh(3), mesh(1)
    for family in DENSE, "qwen3_next":
        reference = reference_model(family, output_router_logits=False)
        model, optimizer = trained(reference, links[0])
        step(model, optimizer, 0)
        dt.save_checkpoint(tmp_path / family, model, optimizer)
        model, optimizer = trained(reference, links[1])
        dt.load_checkpoint(tmp_path / family, model, optimizer)
        step(model, optimizer, 1)
        theirs = torch.optim.AdamW(reference.parameters(), lr=1e-2, eps=1e-4)
        for seed in range(2):
            step(reference, theirs, seed)
        assert_same_tensors(dt.full_state_dict(model), reference.state_dict())

    # Other heads, with tensors of the same shapes.
    other = reference_model(DENSE, linear_num_key_heads=6, linear_key_head_dim=4)
    with pytest.raises(ValueError, match="linear_num_key_heads is 3"):
        dt.load_checkpoint(tmp_path / DENSE, ours_like(other, links[1]))


@on_ranks(2)
def test_a_score_head_and_hooks():
    link = mesh()
    for family in DENSE, "qwen3_next":
        reference = score_head.classifier(family, num_labels=3)
        batch = score_head.batch_of(torch.tensor([2, 1, 0, 1]))
        score_head.assert_like(dt.from_transformers(reference, link), reference, batch, link)
    reference = reference_model(DENSE)
    assert_same_probes(ours_like(reference, link), reference, ragged_batch([9, 3, 14]))


@on_ranks(2)
def test_verify_passes_without_fla_and_fails_if_our_state_crosses_documents(tmp_path):
    def status(family, layers=None):
        trial = Trial.of(str(tmp_path / family), 2, None, layers, 2, 16)
        return verify.compare(trial, "float32", "off", "cpu", False)

    mesh()
    for family in HYBRID_FAMILIES:
        reference = reference_model(family)
        reference.save_pretrained(tmp_path / family)
    torch.distributed.barrier()

    module = sys.modules[type(reference).__module__]

    @functools.wraps(module.torch_chunk_gated_delta_rule)
    def in_fla(*args, **kwargs):
        raise AssertionError("the reference is not plain torch")

    module.torch_chunk_gated_delta_rule = in_fla
    assert [status(family) for family in HYBRID_FAMILIES] == [0, 0, 0]
    assert module.torch_chunk_gated_delta_rule is in_fla
    assert status(DENSE, layers=1) == 0  # It has no attention.
    Rows.earlier = property(lambda self: torch.arange(self.size))
    assert status(DENSE, layers=1) == 1 - rank()


@pytest.mark.slow
@on_ranks(2)
def test_the_train_command_learns_and_its_loss_is_that_of_each_document_alone(tmp_path):
    documents = [f"{n} squared is {n * n}" for n in range(40)]
    mesh()
    if rank() == 0:
        reference_model(DENSE, vocab_size=257).save_pretrained(tmp_path / "model")
        for name, data in byte_tokenizer_files().items():
            (tmp_path / "model" / name).write_bytes(data)
        for name, texts in ("a", documents), ("held", documents[:3]):
            lines = (json.dumps({"text": text}) + "\n" for text in texts)
            (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    torch.distributed.barrier()
    out = tmp_path / "out"
    files = {"data": [str(tmp_path / "a.jsonl")], "eval_data": [str(tmp_path / "held.jsonl")]}
    train(model=str(tmp_path / "model"), out=str(out), **files, tp=2, seq=64, steps=6, lr=1e-2)

    losses = metrics(out)
    assert losses[-1] < losses[0] - 1
    model = loaded_in_transformers(out / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    ids = torch.tensor([[*tokenizer(text).input_ids, 256] for text in documents[:3]])
    want = model(ids, labels=ids).loss.item()
    assert metrics(out, "eval_loss")[-1] == pytest.approx(want, rel=1e-4)


@on_ranks(2)
def follow_trainers(folder, want):
    link = mesh()
    reference = reference_model(DENSE)
    options = settings(folder / "our trainer")
    got = finish(trainer.build(dt.Trainer, ours_like(reference, link), options))
    assert_same_logs(got, want["trainer"])
    assert_same_files(folder / "our trainer", folder / "trainer")

    # Ours packs each batch into one sequence, where TRL's own had a row for each.
    flattened = {"padding_free": True, "max_length": None}
    options = settings(folder / "our SFT", max_steps=3, **flattened)
    got = finish(test_trl.build(test_trl.SFT, "SFT", ours_like(reference, link), options))
    assert_same_logs(got, want["SFT"], but=["total_flos"], tolerance=5e-4)
    assert_same_files(folder / "our SFT", folder / "SFT", 1e-3)

    options = settings(folder / "our DPO", max_steps=3)
    got = finish(test_trl.build(test_trl.DPO, "DPO", adapted_pair(DENSE, link)[0], options))
    assert_same_logs(got, want["DPO"], but=["total_flos", "rewards/accuracies"], tolerance=5e-4)
    assert_same_files(folder / "our DPO", folder / "DPO", 1e-3)


@pytest.mark.slow
def test_trainer_and_trl_log_and_save_what_the_stock_ones_do(tmp_path):
    def stock(method, model, **changes):
        options = settings(tmp_path / method, use_cpu=True, max_steps=3, **changes)
        options["gradient_checkpointing"] = False
        return finish(test_trl.build(getattr(trl, f"{method}Trainer"), method, model, options))

    want = {
        "trainer": trainer.stock(reference_model(DENSE), tmp_path / "trainer", {}),
        "SFT": stock("SFT", reference_model(DENSE)),
        "DPO": stock("DPO", with_peft(reference_model(DENSE), lora())),
    }
    follow_trainers(folder=tmp_path, want=want)


@on_ranks(1)
def test_the_tuner_times_layers_of_both_kinds_in_the_models_shares():
    ranks = ranks_of(mesh())
    for interval, want in (4, "DDDA"), (2, "DADA"), (8, "DDDA"), (17, "DDDD"):
        config = load_config(config_of(DENSE), num_hidden_layers=16, **{INTERVAL: interval})
        trial = trial_like(meta_model(config, 1).decoder.sublayers, None)
        stack = trial.build(ranks, torch.float32, None)
        assert "".join(type(each).__name__[0] for each in stack.layers[::2]) == want
        assert stack(torch.ones(1, 5, config.hidden_size)).isfinite().all()


def kinds_of(source, **overrides):
    layers = meta_model(load_config(source, **overrides), 1).layers
    return "".join("L" if LINEAR in layer else "F" for layer in layers)


def test_overrides_keep_the_kinds_of_layer_in_step():
    tiny = config_of(DENSE)
    assert kinds_of("qwen3.5-9b", num_hidden_layers=5) == "LLLFL"
    assert kinds_of("qwen3.5-9b", num_hidden_layers=2, layer_types=[FULL, LINEAR]) == "FL"
    assert kinds_of(tiny, num_hidden_layers=1) == "L"
    assert kinds_of(tiny, num_hidden_layers=5) == "LFLFL"
    assert kinds_of(tiny, full_attention_interval=1) == "FF"
    assert kinds_of(tiny, full_attention_interval=3, num_hidden_layers=4) == "LLFL"
    # An export has the interval too, so it must not be one that the list contradicts.
    assert load_config(tiny, full_attention_interval=3).to_dict()[INTERVAL] == 3
    assert INTERVAL not in load_config("qwen3.5-9b", layer_types=[LINEAR] * 32).to_dict()


@pytest.mark.parametrize(
    ("stored", "overrides", "message"),
    [
        ({}, {INTERVAL: 0}, "full_attention_interval=0"),
        ({}, {INTERVAL: 2, **ONLY_LINEAR}, "full_attention_interval=2 contradicts layer_types"),
        ({"layer_types": [FULL, LINEAR]}, {"num_hidden_layers": 3}, "no period to go on with"),
        ({}, {"num_hidden_layers": 3, **ONLY_LINEAR}, "layer_types"),
        ({}, {"layer_types": [LINEAR, "sliding_attention"]}, "layer_types='sliding_attention'"),
        ({}, {"linear_num_value_heads": 4}, "linear_num_key_heads=3 does not divide linear_num_v"),
        ({}, {"linear_num_key_heads": 2000}, "linear_num_key_heads=2000 is more than the limit"),
        ({}, {"linear_value_head_dim": 256}, "linear_value_head_dim=256 is not supported"),
        ({}, {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim=5 is not supported"),
        ({}, {}, "tp=4 is more than this model's 3 DeltaNet key heads"),
    ],
)
def test_what_we_lack_is_refused_by_name(stored, overrides, message):
    with pytest.raises(ValueError, match=message):
        meta_model(load_config(config_of(DENSE, **stored), **overrides), 4)
