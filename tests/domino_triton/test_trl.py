"""TRL's SFT, DPO and KTO with our mixin on real ranks, against TRL in one process."""

import copy
import json
import math
import warnings

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file, save_file

import domino_triton as dt
from domino_triton.sharding.ranks import ranks_of
from tests.adapters import adapted_pair, lora, our_name, with_peft
from tests.compare import assert_close
from tests.domino_triton.test_head import way_of
from tests.ranks import mesh, on_card, on_ranks, rank
from tests.reference import assert_same_tensors, ours_like, reference_model
from tests.trainers import assert_same_files, assert_same_logs, finish, settings, texts, tokenizer

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
DROPPING = {"attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1}
# The trainer, the family, whether it has an adapter, and the arguments
JOBS = {
    "sft": ("SFT", "llama", True, {}),
    "sft, packed": ("SFT", "qwen3", False, {"packing": True, "max_length": 24, "loss_type": "dft"}),
    "sft, padding-free": ("SFT", "mistral", False, {"padding_free": True, "max_length": None}),
    "dpo": ("DPO", "llama", True, EVALUATING),
    "dpo, full": ("DPO", "gpt2", False, {"loss_type": ["sigmoid", "ipo"], "use_weighting": True}),
    "dpo, precomputed": ("DPO", "qwen2", False, {"precompute_ref_log_probs": True}),
    "sft, experts": ("SFT", "qwen3_moe", False, {"router_aux_loss_coef": 0.5}),
    "dpo, experts": ("DPO", "olmoe", False, {}),
    "kto": ("KTO", "llama", True, EVALUATING | {"desirable_weight": 1.5}),
    "kto, precomputed": ("KTO", "qwen2", False, {"precompute_ref_log_probs": True}),
}


class SFT(dt.TrainerMixin, trl.SFTTrainer):
    pass


class DPO(dt.TrainerMixin, trl.DPOTrainer):
    pass


class KTO(dt.TrainerMixin, trl.KTOTrainer):
    pass


def data(method, count, seed):
    if method == "KTO":
        return data("SFT", count, seed).add_column("label", [n % 3 > 0 for n in range(count)])
    columns = ["prompt", "completion"] if method == "SFT" else ["prompt", "chosen", "rejected"]
    return datasets.Dataset.from_dict(
        {name: texts(count, seed + n) for n, name in enumerate(columns)}
    )


def build(kind, method, model, options, **more):
    args = getattr(trl, f"{method}Config")(**{"max_steps": 3, "pad_to_multiple_of": None} | options)
    sets = {"train_dataset": data(method, 24, 0), "eval_dataset": data(method, 8, 5)}
    return kind(model, args=args, processing_class=tokenizer(), **sets | more)


def base_of(family):
    return reference_model(family, **DROPPING if family == "gpt2" else {})


def stock(name, folder):
    method, family, adapted, changes = JOBS[name]
    model = (
        with_peft(base_of(family), lora(lora_dropout=0.1 * (method == "DPO")))
        if adapted
        else base_of(family)
    )
    more = {"ref_model": base_of(family)} if name in ("dpo, full", "dpo, experts") else {}
    options = settings(
        folder / name, use_cpu=True, max_steps=3, gradient_checkpointing=False, **changes
    )
    return finish(build(getattr(trl, f"{method}Trainer"), method, model, options, **more))


@on_ranks(lambda p: p["tp"] * p["dp"])
def follow(device, tp, dp, folder, want):
    link = mesh(tp, device)
    for name, logs in want.items():
        method, family, adapted, changes = JOBS[name]
        config = lora(lora_dropout=0.1 * (method == "DPO"))
        model = (
            adapted_pair(family, link, config)[0] if adapted else ours_like(base_of(family), link)
        )
        options = settings(folder / f"our {name}", dp, max_steps=3, **changes)
        got = finish(build({"SFT": SFT, "DPO": DPO, "KTO": KTO}[method], method, model, options))
        # The operations count padding and TRL's second adapter, and rounding decides between
        # rewards that tie.
        assert_same_logs(got, logs, but=["total_flos", "rewards/accuracies"], tolerance=5e-4)
        assert_same_files(folder / f"our {name}", folder / name, 1e-3)
        assert "forward" not in vars(model) and model.is_gradient_checkpointing


@pytest.mark.parametrize(
    ("device", "tp", "dp", "names"),
    [
        ("cpu", 1, 1, ["sft", "dpo"]),
        ("cpu", 3, 1, ["dpo"]),
        ("cpu", 2, 1, ["sft, packed", "sft, padding-free", "dpo, full", "dpo, experts", "kto"]),
        ("cpu", 2, 2, ["sft", "dpo", "dpo, precomputed", "sft, experts", "kto, precomputed"]),
        # On a card each job runs once, since each layout compiles its own shapes.
        on_card(1, 1, ["sft, padding-free", "dpo, full", "sft, experts"]),
        on_card(2, 1, ["sft, packed", "dpo", "dpo, experts"]),
        on_card(2, 2, ["sft", "dpo, precomputed"]),
    ],
    ids=lambda value: "jobs" if isinstance(value, list) else None,
)
def test_logs_and_saved_weights_are_trls(device, tp, dp, names, tmp_path):
    follow(
        device=device,
        tp=tp,
        dp=dp,
        folder=tmp_path,
        want={name: stock(name, tmp_path) for name in names},
    )


@on_ranks(1)
def test_sft_makes_large_logits_once_and_logs_trls_means_over_steps(tmp_path):
    def job(kind, model, name, **more):
        options = settings(tmp_path / name, use_cpu=True, gradient_checkpointing=False)
        options |= {"logging_steps": 2, "max_length": None} | EVALUATING
        rows = datasets.Dataset.from_dict({"text": ["".join(texts(20, n)) for n in range(12)]})
        return finish(build(kind, "SFT", model, options, train_dataset=rows, **more))

    class Looking(transformers.TrainerCallback):
        def on_optimizer_step(self, *given, **others):
            ways.append(way_of(model))

    reference = reference_model("llama", num_hidden_layers=1, max_position_embeddings=256)
    model = ours_like(reference, mesh())
    ways = []
    got = job(SFT, model, "ours", callbacks=[Looking()])
    assert_same_logs(got, job(trl.SFTTrainer, reference, "theirs"), but=["total_flos"])
    assert_same_files(tmp_path / "ours", tmp_path / "theirs", 1e-3)
    assert ways == ["ahead"] * 4


@on_ranks(1)
def test_a_trainer_that_trl_builds_on_sft_keeps_its_own_loss(tmp_path):
    class Doubling(trl.SFTTrainer):
        __module__ = "trl.trainer"

        def compute_loss(self, *given, **named):
            return 2 * super().compute_loss(*given, **named)

    class Ours(dt.TrainerMixin, Doubling):
        pass

    def loss(kind):
        model = ours_like(reference_model("llama", num_hidden_layers=1), ranks)
        return build(kind, "SFT", model, settings(tmp_path, max_steps=1)).train().training_loss

    ranks = mesh()
    assert loss(Ours) == pytest.approx(2 * loss(SFT), 1e-5)


@on_ranks(2)
def test_a_peft_config_adds_an_adapter_whose_reference_is_the_base_at_no_memory(tmp_path):
    link = mesh()
    found = []
    for given in False, True:
        model = ours_like(base_of("llama"), link)
        more = {"ref_model": ours_like(base_of("llama"), link)} if given else {}
        trainer = build(
            DPO, "DPO", model, settings(tmp_path, max_steps=3), peft_config=lora(), **more
        )
        found.append(finish(trainer))
        assert given or (trainer.ref_model.base and not trainer.ref_model.copies)
        # The reference has the same plan.
        assert {call.recompute for call in model.engine.programs.kept} == {"sublayers"}
    assert_same_logs(*found)
    assert found[0][0]["loss"] == pytest.approx(0.693147, rel=1e-4) != found[0][2]["loss"]
    assert (tmp_path / "adapter_config.json").is_file()


def first_log(trainer):
    trainer.train()
    return trainer.state.log_history[0]


@on_ranks(2)
def test_precomputed_log_probabilities_are_reused_only_for_the_same_reference(tmp_path):
    link = mesh()
    if rank() == 0:
        data("DPO", 4, 0).save_to_disk(tmp_path / "data")
    torch.distributed.barrier()
    base = reference_model("qwen2", num_hidden_layers=1, max_window_layers=0)
    other_head = copy.deepcopy(base)
    other_head.lm_head.weight.data[60:] *= 3  # The second rank holds these rows.
    other_config = reference_model(
        "qwen2", num_hidden_layers=1, max_window_layers=0, rms_norm_eps=0.1
    )
    cases = [(base, {}), (base, {}), (other_head, {}), (other_config, {})]
    cases += [(base, {"ld_alpha": 0.1}), (base, {"max_length": 14})]
    computed = []
    for reference, changes in cases:
        model = ours_like(reference, link)
        model.config.name_or_path = "base"
        options = settings(tmp_path / "out", max_steps=1, precompute_ref_log_probs=True, **changes)
        rows = datasets.load_from_disk(tmp_path / "data")
        trainer = build(DPO, "DPO", model, options, train_dataset=rows, eval_dataset=None)
        computed.append(model.program is not None)
        assert first_log(trainer)["loss"] == pytest.approx(math.log(2), abs=1e-5), changes
    assert computed == [True, False, True, True, True, True]


@on_ranks(2)
def test_the_padding_of_packed_rows_is_left_out_of_the_balancing_loss(tmp_path):
    link = mesh()
    reference = base_of("qwen3_moe")
    rows = datasets.Dataset.from_dict({"text": texts(6, 0)})
    found = []
    ways = [{}, {"packing": True, "max_length": 20}, {"padding_free": True, "max_length": None}]
    for changes in ways:
        options = settings(
            tmp_path, max_steps=1, per_device_train_batch_size=6, pad_to_multiple_of=16, **changes
        )
        first = first_log(
            build(SFT, "SFT", ours_like(reference, link), options, train_dataset=rows)
        )
        found.append([first[name] for name in ("aux_loss", "loss", "grad_norm")])
    batch = tokenizer()([text + "100" for text in rows["text"]], padding=True, return_tensors="pt")
    assert found[0][0] == pytest.approx(
        reference(batch.input_ids, batch.attention_mask).aux_loss.item(), rel=1e-5
    )
    assert found[1] == pytest.approx(found[0], rel=1e-5)
    assert found[2] == pytest.approx(found[0], rel=1e-5)


TEMPLATE = "{% for m in messages %}<start> {{ m.content }} <end> {% endfor %}"


def chat_job(kind, model, folder, name, adapter=None, **changes):
    """Its template comes from a tokenizer with two more tokens, of which one is the EOS."""
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
        for text in texts(8, 0)
    ]
    options = settings(
        folder / name, max_steps=3, chat_template_path=str(folder / "source"), **changes
    )
    rows = datasets.Dataset.from_dict({"messages": chats})
    config = lora(
        target_modules=["c_attn"] if model.config.model_type == "gpt2" else ["q_proj"],
        **adapter or {},
    )
    return build(
        kind, "SFT", model, options, train_dataset=rows, eval_dataset=None, peft_config=config
    )


@on_ranks(2)
def follow_template(folder, want):
    link = mesh()
    model = ours_like(base_of("qwen3"), link)
    trainer = chat_job(SFT, model, folder, "ours")
    dt.load_full_state_dict(
        model, dt.full_state_dict(model) | load_file(folder / "start.safetensors")
    )
    assert_same_logs(finish(trainer), want, but=["total_flos"], tolerance=5e-4)
    ours, theirs = (
        load_file(folder / name / "adapter_model.safetensors") for name in ("ours", "stock")
    )
    # peft stores the frozen embedding too, but only where it can read the base's config and see
    # that it has grown.
    del ours["base_model.model.model.embed_tokens.token_adapter.base_layer.weight"]
    assert_same_tensors(ours, theirs, 1e-3)
    ours, theirs = (
        json.loads((folder / name / "adapter_config.json").read_text())
        for name in ("ours", "stock")
    )
    assert all(
        ours[name] == theirs[name] for name in ("trainable_token_indices", "modules_to_save")
    )

    for adapter, chosen, saved in [
        ({"trainable_token_indices": [7]}, {"embed_tokens": [7, *range(101, 128)]}, None),
        ({"modules_to_save": ["embed_tokens"]}, None, ["embed_tokens", "lm_head"]),
    ]:
        made = chat_job(
            SFT, ours_like(base_of("llama"), link), folder, "unused", adapter
        ).model.adapter.settings
        assert (made.trainable_token_indices, made.modules_to_save) == (chosen, saved)

    for family in "qwen3", "llama", "gpt2":  # The last two are tied.
        model = ours_like(base_of(family), link)
        trainer = chat_job(SFT, model, folder, family)
        before = dt.full_state_dict(model)
        finish(trainer)
        saved = transformers.AutoTokenizer.from_pretrained(folder / family)
        assert (saved.chat_template, saved.eos_token, len(saved)) == (TEMPLATE, "<end>", 128)
        ids = torch.tensor([saved.encode("<start> 5 6 <end>")])
        base = base_of(family)
        base.resize_token_embeddings(len(saved))
        adapted = peft.PeftModel.from_pretrained(base, folder / family).eval()
        assert_close(model.eval()(ids).logits, adapted(ids).logits, 1e-4)
        (rows,) = (name for name in before if "trainable_tokens_delta" in name)
        assert (dt.full_state_dict(model)[rows][:2] != before[rows][:2]).any(1).all()

        model.merge_and_unload().save_pretrained(folder / f"{family}, merged")
        assert len(transformers.AutoTokenizer.from_pretrained(folder / f"{family}, merged")) == 128
        assert (
            transformers.GenerationConfig.from_pretrained(folder / f"{family}, merged").eos_token_id
            == 102
        )


@pytest.mark.slow
def test_an_adapter_learns_the_tokens_that_a_chat_template_adds(tmp_path):
    source = tokenizer()
    source.add_tokens(["<start>", "<end>"], special_tokens=True)
    source.eos_token = "<end>"
    source.chat_template = TEMPLATE
    source.save_pretrained(tmp_path / "source")
    trainer = chat_job(trl.SFTTrainer, base_of("qwen3"), tmp_path, "stock", use_cpu=True)
    # The new rows and the adapter's first factors are random, so ours starts from these.
    start = {
        our_name(name).replace(".token_adapter.base_layer", ""): tensor.clone()
        for name, tensor in trainer.model.state_dict().items()
        if "lora_A" in name or "embed_tokens" in name or "lm_head" in name
    }
    save_file(start, tmp_path / "start.safetensors")
    follow_template(folder=tmp_path, want=finish(trainer))


@on_ranks(1)
def test_either_spelling_turns_recomputation_on_with_no_warning(tmp_path):
    link = mesh()
    for name in "gradient_checkpointing", "activation_checkpointing":
        for wanted in True, False:
            model = ours_like(reference_model("llama", num_hidden_layers=1), link)
            trainer = build(DPO, "DPO", model, settings(tmp_path, max_steps=1, **{name: wanted}))
            with warnings.catch_warnings(action="error", category=FutureWarning):
                trainer.train()
                trainer.evaluate()
            assert {call.recompute for call in model.engine.programs.kept} == {
                "sublayers" if wanted else None
            }
            assert not [each for each in vars(model) if "checkpointing" in each]
        partly = {name: True, f"{name}_kwargs": {"every_n_layers": 2}}
        with pytest.raises(ValueError, match="every_n_layers=2 is not supported"):
            build(DPO, "DPO", model, settings(tmp_path, **partly)).train()


@on_ranks(1)
def test_either_name_for_offloading_turns_ours_on(tmp_path):
    recomputing = {"gradient_checkpointing": True}
    for asked in (
        {"activation_offloading": True},
        {"gradient_checkpointing_kwargs": {"offload": True}},
    ):
        model = ours_like(base_of("llama"), mesh())
        trainer = build(SFT, "SFT", model, settings(tmp_path, max_steps=1, **recomputing, **asked))
        trainer.train()
        assert model.offload and model.program.offloading is not None
        assert trainer.args.activation_offloading == ("activation_offloading" in asked)


@on_ranks(1)
def test_what_trl_cannot_do_here_is_refused_by_name(tmp_path):
    model = ours_like(base_of("llama"), mesh())
    with pytest.raises(ValueError, match="sync_ref_model"):
        build(DPO, "DPO", model, settings(tmp_path, sync_ref_model=True))
    with pytest.raises(TypeError, match=r"a LlamaForCausalLM is not supported.*from_pretrained"):
        build(SFT, "SFT", base_of("llama"), settings(tmp_path))
    with pytest.raises(TypeError, match="DistillationTrainer is not supported"):
        type("Distillation", (dt.TrainerMixin, trl.DistillationTrainer), {})


@pytest.mark.gpu
@pytest.mark.main
@on_ranks(2)
def test_a_trainers_calls_capture_themselves(tmp_path):
    """DPO has every kind of call.

    They are a reference pass, accumulation, recomputation, evaluation, and replicas
    of unlike sizes.
    """
    ranks = ranks_of(mesh(1, "cuda"))
    logs = []
    for graphs in False, True:
        model = ours_like(reference_model("llama", num_hidden_layers=1), ranks)
        model.graphs = graphs
        options = settings(tmp_path / str(graphs), 2, **EVALUATING)
        logs.append(finish(build(DPO, "DPO", model, options, peft_config=lora())))
    assert_same_logs(*logs, but=["rewards/accuracies"])
    assert_same_files(tmp_path / "True", tmp_path / "False")
    assert model.engine.replays.replayed >= 12
