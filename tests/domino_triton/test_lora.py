"""LoRA against peft in one process."""

import copy
import itertools
import json
import warnings
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import domino_triton as dt
from domino_triton.kernels.randomness import Dropout, dropout_factors, dropout_key
from domino_triton.nn.lora import FIRST_SALT
from domino_triton.scheduler.plan import COMM
from domino_triton.training.unpack import export_checkpoint
from tests.adapters import (
    adapted_pair,
    assert_like_peft,
    assert_same_gradients,
    lora,
    our_name,
    trainable,
    with_peft,
)
from tests.compare import assert_close
from tests.domino_triton.test_ordering import shuffled
from tests.domino_triton.test_replays import assert_as_eager, gpu_ranks
from tests.ranks import devices, gathered, mesh, on_card, on_ranks, rank
from tests.reference import (
    BLOCKS,
    FAMILIES,
    FIRST_FAMILIES,
    SPARSE_FAMILIES,
    assert_parity,
    assert_same_tensors,
    config_of,
    ours_like,
    padded_batch,
    reference_model,
    tokens,
)

OPTIONS = [
    {"target_modules": None, "modules_to_save": ["lm_head"]},
    {
        "target_modules": ["k_proj", "up_proj"],
        "use_rslora": True,
        "modules_to_save": ["embed_tokens", "lm_head"],
    },
    {
        "target_modules": r".*\.1\..*(v|down)_proj",
        "r": 9,
        "modules_to_save": ["embed_tokens", "input_layernorm"],
    },
    {
        "rank_pattern": {"q_proj": 2, r"layers.1.mlp.gate_proj": 7},
        "alpha_pattern": {"o_proj": 3, "up_proj": 20},
    },
    {
        "exclude_modules": ["o_proj", "k_proj"],
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
    {
        "target_modules": ["q_proj", "down_proj"],
        "layers_to_transform": [1],
        "layers_pattern": "layers",
    },
    {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]},
]


def logits_of(model):
    with torch.no_grad():
        return model(tokens(2, 9)).logits


@devices
@pytest.mark.parametrize("tp", [1, 2, 3])
@on_ranks(lambda p: p["tp"])
def test_every_familys_gradients_are_pefts(device, tp):
    link = mesh(tp, device)
    families = FIRST_FAMILIES + BLOCKS
    if device == "cuda":  # Each family and each tp has shapes of its own to compile.
        families = families[tp - 1 :: 3]
    elif tp == 1:
        families = [family for family in FAMILIES if family not in BLOCKS]
    elif tp == 2:
        families = FIRST_FAMILIES
    for family in families:
        config = (
            lora(target_modules=["q_proj", "k_proj", "o_proj"])
            if family in SPARSE_FAMILIES
            else None
        )
        assert_like_peft(*adapted_pair(family, link, config), padded_batch())


@pytest.mark.slow
@on_ranks(2)
def test_each_option_trains_saves_disables_and_merges_as_in_peft(tmp_path):
    link = mesh()
    batch = padded_batch()
    base = reference_model("llama")
    warnings.simplefilter("ignore", UserWarning)  # peft's advice on tied weights
    for number, options in enumerate(OPTIONS):
        model, theirs = adapted_pair("llama", link, lora(**options))
        assert_like_peft(model, theirs, batch)
        with model.disable_adapter():
            assert_close(logits_of(model), logits_of(base), 1e-4)

        folder = tmp_path / str(number)
        model.save_pretrained(folder)
        want = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
        assert_same_tensors(load_file(folder / "adapter_model.safetensors"), want, 1e-7)
        assert_close(
            logits_of(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)),
            logits_of(theirs),
        )

        dt.save_checkpoint(folder, model)
        want = logits_of(theirs)
        streamed = dict(model.stream_weights())
        assert model.merge_and_unload() is model and not trainable(model)
        assert_same_tensors(dt.full_state_dict(model), streamed, 1e-7)
        assert ("lm_head.weight" in streamed) != model.config.tie_word_embeddings
        model.save_pretrained(folder / "merged")
        exported = folder / f"export {rank()}"
        export_checkpoint(folder, exported, torch.float32)
        for merged in (
            model,
            *map(AutoModelForCausalLM.from_pretrained, (folder / "merged", exported)),
        ):
            assert_close(logits_of(merged), want, 1e-4)


@pytest.mark.parametrize(("device", "tp", "dp"), [("cpu", 3, 1), ("cpu", 2, 2), on_card(2, 2)])
@on_ranks(lambda p: p["tp"] * p["dp"])
def test_steps_a_checkpoint_and_the_saved_adapter_follow_pefts(device, tp, dp, tmp_path):
    def start():
        model, theirs = adapted_pair("llama", link, lora(modules_to_save=["lm_head"]))
        return model, dt.ShardedOptimizer(model, clip=0.5, **settings), theirs

    link = mesh(tp, device)
    settings = {"lr": 1e-2, "eps": 1e-4}
    model, optimizer, theirs = start()
    plain = torch.optim.AdamW(trainable(theirs), **settings)
    for step in range(4):
        ids = tokens(2 * dp, 13, step)
        own = ids.chunk(dp)[rank() // tp]
        got = model(own, labels=own).loss
        got.backward()
        want = theirs(ids, labels=ids).loss
        want.backward()
        norm = torch.nn.utils.clip_grad_norm_(trainable(theirs), 0.5)
        for each in optimizer, plain:
            each.step()
            each.zero_grad()
        assert_close(torch.stack([got, optimizer.grad_norm]), torch.stack([want, norm]), 1e-4)
        if step in (1, 2):
            dt.save_checkpoint(tmp_path, model, optimizer, frozen=step == 1)
            model, optimizer, _ = start()
            dt.load_checkpoint(tmp_path, model, optimizer)
    model.save_pretrained(tmp_path)
    want = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    assert_same_tensors(load_file(tmp_path / "adapter_model.safetensors"), want, 1e-4)
    whole, small = (
        sum(file.stat().st_size for file in save.glob("rank*"))
        for save in sorted(tmp_path.glob("save-*"))
    )
    assert whole - small > 4 * reference_model("llama").num_parameters()
    with pytest.raises(ValueError, match="no frozen weights"):
        export_checkpoint(tmp_path, tmp_path / "export", torch.float32)
    with pytest.raises(ValueError, match="lora_alpha is 12"):
        dt.load_checkpoint(
            tmp_path,
            adapted_pair("llama", link, lora(modules_to_save=["lm_head"], lora_alpha=3))[0],
        )


@on_ranks(2)
def test_every_plan_and_recomputation_in_shuffled_orders():
    ranks = shuffled(2)
    plans = [dt.Overlap(1, sharded=False), dt.Overlap(3, 2)]
    for family, overlap, recompute in itertools.product(
        ("gpt2", "qwen3"), plans, ("off", "regather", "sublayers")
    ):
        pair = adapted_pair(family, ranks, overlap=overlap, recompute=recompute)
        ids = tokens(1, 19)
        assert_like_peft(*pair, {"input_ids": ids, "labels": ids})


@on_ranks(4)
def test_replicated_factors_that_are_summed_early_keep_their_gradients():
    pytest.MonkeyPatch().setattr("domino_triton.planning.accumulator.REPLICATED_BYTES", 3000)
    ranks = shuffled(2)
    ids = tokens(2, 19)
    for sharded in False, True:
        model, theirs = adapted_pair("llama", ranks)
        optimizer = sharded and dt.ShardedOptimizer(model, bucket_bytes=2000)
        own = ids[ranks.dp.rank, None]
        model(own, labels=own).loss.backward()
        theirs(ids, labels=ids).loss.backward()
        assert str(model.program).count("replicated gradients") > 2
        assert_same_gradients(model, theirs)
        del optimizer


@devices
@on_ranks(2)
def test_an_fp32_adapter_on_a_bf16_base_is_as_exact_as_pefts(device):
    def error(got):
        return sum((got[name].float() - want).square().sum() for name, want in exact.items()).sqrt()

    def gradients(theirs):
        theirs(**padded_batch()).loss.backward()
        return {our_name(name): p.grad for name, p in theirs.named_parameters() if p.requires_grad}

    model, theirs = adapted_pair("qwen3", mesh(2, device), dtype=torch.bfloat16)
    rounded = copy.deepcopy(theirs)
    for parameter in rounded.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    exact = gradients(theirs)
    model(**padded_batch()).loss.backward()
    assert {p.dtype for p in trainable(model)} == {torch.float32} and model.dtype == torch.bfloat16
    assert error(dt.full_gradients(model)) < 1.5 * error(gradients(rounded))


@devices
@on_ranks(3)
def test_dropout_is_pefts_with_our_masks_at_any_split(device):
    class Masked(torch.nn.Module):
        def __init__(self, number):
            super().__init__()
            self.dropout = Dropout(
                0.25, dropout_key(torch.tensor(7), torch.arange(22)), FIRST_SALT + number
            )

        def forward(self, x):
            factors = dropout_factors(
                self.dropout, torch.arange(x[..., 0].numel())[:, None], torch.arange(x.shape[-1])
            )
            assert 0.65 < factors.bool().float().mean() < 0.85
            return x * factors.view_as(x)

    link = mesh(3, device)
    ids = tokens(2, 11)
    for family, overlap, recompute in (
        ("llama", dt.Overlap(3, 2), "sublayers"),
        ("gpt2", dt.Overlap(1), "off"),
    ):
        model, theirs = adapted_pair(
            family, link, lora(lora_dropout=0.25), overlap=overlap, recompute=recompute
        )
        assert_close(logits_of(model.eval()), logits_of(theirs.eval()), 1e-4)
        for target in (
            target for each in model.adapter.projections.values() for target in each.targets
        ):
            theirs.base_model.model.get_submodule(target.module).lora_dropout["default"] = Masked(
                target.number
            )
        model.train()(ids, labels=ids, dropout_key=7).loss.backward()
        theirs(ids, labels=ids).loss.backward()
        assert_same_gradients(model, theirs)
        assert model(ids, labels=ids).loss != model(ids, labels=ids).loss


@on_ranks(2)
def test_a_new_adapter_starts_as_pefts_does_and_alike_at_any_tp():
    links = (mesh(2), mesh(1))
    base = reference_model("llama")
    for how in True, "gaussian", False:
        found = []
        config = lora(r=16, init_lora_weights=how)
        for link in links:
            torch.manual_seed(rank())
            model = ours_like(base, link)
            model.add_adapter(config)
            found.append(
                {
                    name: tensor
                    for name, tensor in dt.full_state_dict(model).items()
                    if "lora_" in name
                }
            )
        assert_same_tensors(*found, 1e-7)
        theirs = peft.get_peft_model(copy.deepcopy(base), config)
        want = {our_name(name): p for name, p in theirs.named_parameters() if p.requires_grad}
        assert model.num_parameters(only_trainable=True) == theirs.num_parameters(
            only_trainable=True
        )
        for name, tensor in want.items():
            assert found[0][name].std().item() == pytest.approx(tensor.std().item(), rel=0.2), name


@on_ranks(2)
def test_a_frozen_base_costs_no_state_no_needless_activation_and_no_collective():
    def kept(model):
        saved = model(ids, labels=ids).last_hidden_state.grad_fn
        while not hasattr(saved, "run_backward"):
            saved = saved.next_functions[0][0]
        return {name.split("[")[0].strip() for name in saved.run_backward.args[-1]}

    def collectives(model):
        schedules = model.program.forward(), model.program.backward().schedule
        return [sum(step.op.lane == COMM for step in schedule.steps) for schedule in schedules]

    link = mesh()
    ids = tokens(2, 12)
    base = reference_model("mistral")
    full, every, few = (ours_like(base, link) for _ in range(3))
    every.add_adapter(lora())
    few.add_adapter(lora(target_modules=["q_proj"], layers_to_transform=[1]))
    needless = {
        "layers.0.attention packed",
        "layers.0.mlp pre activation",
        "layers.1.mlp normed",
        "layers.1.mlp activation",
    }
    assert needless <= kept(full) and needless <= kept(every) and not needless & kept(few)
    assert all(
        ours <= plain for ours, plain in zip(collectives(every), collectives(full), strict=True)
    )

    optimizer = dt.ShardedOptimizer(every)
    every(ids, labels=ids).loss.backward()
    assert all("lora_" in name for name in dt.full_gradients(every))
    optimizer.step()
    assert optimizer.slices.keys() == set(trainable(every)) and len(optimizer.state) == len(
        optimizer.slices
    )


@pytest.mark.gpu
@on_ranks(2)
def test_replayed_steps_with_dropout_and_a_reference_pass():
    def job(wrap, batches):
        model = dt.from_config(config_of("llama", num_hidden_layers=1), ranks)
        model.add_adapter(lora(lora_dropout=0.1, init_lora_weights=False))
        optimizer = dt.ShardedOptimizer(model, partial(torch.optim.SGD, lr=0.125, fused=True))

        @wrap
        def step(ids):
            with model.disable_adapter():
                reference = model(ids, labels=ids).token_logprobs
            loss = (model(ids, labels=ids).token_logprobs - reference - 1).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        return step, {
            f"loss {n}": step(next(batches)).detach() for n in range(6)
        } | dt.full_state_dict(model)

    ranks = gpu_ranks(2)
    assert assert_as_eager(job, ranks).replays == 4


@pytest.mark.gpu
@on_ranks(2)
def test_a_captured_lora_step_equals_an_eager_one():
    link = mesh(2, "cuda")
    found = []
    for wrap in lambda step: step, dt.graphed:
        model, _ = adapted_pair("llama", link, lora(lora_dropout=0.1))
        model.graphs = False
        optimizer = dt.ShardedOptimizer(model, lr=1e-2, eps=1e-4)
        ids = tokens(2, 12).cuda()
        step = wrap(
            lambda ids, m=model, o=optimizer: (
                m(ids, labels=ids, dropout_key=3).loss.backward(),
                o.step(),
            )
        )
        for _ in range(5):
            step(ids)
        found.append(dt.full_state_dict(model))
    assert step.replays == 3
    assert_same_tensors(*found, 1e-3)


@on_ranks(2)
def test_what_is_not_plain_lora_is_refused_by_name_and_changes_nothing():
    base = reference_model("llama")
    model = ours_like(base, mesh())
    refused = {
        "use_dora": True,
        "bias": "all",
        "lora_bias": True,
        "init_lora_weights": "pissa",
        "r": 0,
    }
    refused |= {"layer_replication": [(0, 1)], "target_parameters": ["mlp.up"]}
    refused |= {
        "task_type": "SEQ_CLS",
        "lora_dropout": 1.0,
        "modules_to_save": ["score"],
        "rank_pattern": {"(": 2},
    }
    cases = [({name: value}, name) for name, value in refused.items()]
    cases += [({"target_modules": [name]}, name) for name in ("lm_head", "embed_tokens", "c_attn")]
    for options, named in [*cases, ({"modules_to_save": ["q_proj"]}, "k_proj")]:
        with pytest.raises(ValueError, match=named):
            model.add_adapter(lora(**options))
    for options in (
        {"target_modules": "all-linear", "layers_to_transform": 0},
        {"layers_pattern": "layers"},
    ):
        # A LoraConfig refuses these itself.
        with pytest.raises(ValueError, match="layers_to_transform"):
            model.add_adapter(options)
    with pytest.raises(ValueError, match="IA3"):
        model.add_adapter(peft.IA3Config())
    for call in model.merge_and_unload, model.disable_adapter().__enter__:
        with pytest.raises(ValueError, match="has none"):
            call()
    assert_parity(model, base, padded_batch())
    model.add_adapter(lora())
    with pytest.raises(ValueError, match="already has an adapter"):
        model.add_adapter(lora())


@on_ranks(1)
def test_all_linear_is_saved_as_names_that_select_the_same_modules(tmp_path):
    config = lora(exclude_modules=["h.0.mlp.c_proj"])
    base = reference_model("gpt2")
    model = ours_like(base, mesh())
    model.add_adapter(config)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == [
        "c_attn",
        "c_fc",
        "c_proj",
    ]
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert loaded.targeted_module_names == with_peft(base, config).targeted_module_names


@on_ranks(2)
def test_a_bad_adapter_folder_is_refused_and_leaves_the_model_whole(tmp_path):
    base = reference_model("llama")
    model = ours_like(base, mesh())
    folder = tmp_path / str(rank())
    with_peft(base, lora(modules_to_save=["lm_head"])).save_pretrained(
        folder, save_embedding_layers=False
    )
    config = folder / "adapter_config.json"
    weights = folder / "adapter_model.safetensors"
    settings = json.loads(config.read_text())
    tensors = {k: v.clone() for k, v in load_file(weights).items()}
    for damage, message in [
        (lambda: config.write_text(json.dumps(settings | {"r": 5})), r"lora_A.weight is \[4, 72\]"),
        (lambda: config.write_text(json.dumps(settings | {"use_dora": True})), "use_dora"),
        (lambda: config.write_text("{"), "adapter_config.json"),
        (lambda: save_file(dict(list(tensors.items())[1:]), weights), "lacks 1 tensor"),
        (lambda: weights.write_bytes(weights.read_bytes()[:-9]), "damaged"),
        (lambda: weights.rename(folder / "adapter_model.bin"), "never loaded"),
    ]:
        damage()
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            model.load_adapter(folder)
        config.write_text(json.dumps(settings), "utf-8-sig")
        save_file(tensors, weights)
    assert_parity(model, base, padded_batch())
    model.load_adapter(folder)
    assert len(set(gathered(model.num_parameters(only_trainable=True)))) == 1
