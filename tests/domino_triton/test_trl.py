"""TRL's SFT and DPO with our mixin on real ranks, against TRL in one process."""

import warnings

import datasets
import pytest
import trl

import domino_triton as dt
from domino_triton.sharding.ranks import ranks_of
from tests.adapters import adapted_pair, lora, with_peft
from tests.ranks import devices, mesh, on_ranks
from tests.reference import ours_like, reference_model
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
}


class SFT(dt.TrainerMixin, trl.SFTTrainer):
    pass


class DPO(dt.TrainerMixin, trl.DPOTrainer):
    pass


def data(method, count, seed):
    columns = ["prompt", "completion"] if method == "SFT" else ["prompt", "chosen", "rejected"]
    return datasets.Dataset.from_dict({name: texts(count, seed + n) for n, name in enumerate(columns)})


def build(kind, method, model, options, **more):
    args = getattr(trl, f"{method}Config")(**{"max_steps": 3, "pad_to_multiple_of": None} | options)
    sets = {"train_dataset": data(method, 24, 0), "eval_dataset": data(method, 8, 5)}
    return kind(model, args=args, processing_class=tokenizer(), **sets, **more)


def base_of(family):
    return reference_model(family, **DROPPING if family == "gpt2" else {})


def stock(name, folder):
    method, family, adapted, changes = JOBS[name]
    model = with_peft(base_of(family), lora(lora_dropout=0.1 * (method == "DPO"))) if adapted else base_of(family)
    more = {"ref_model": base_of(family)} if name in ("dpo, full", "dpo, experts") else {}
    options = settings(folder / name, use_cpu=True, max_steps=3, gradient_checkpointing=False, **changes)
    return finish(build(getattr(trl, f"{method}Trainer"), method, model, options, **more))


@on_ranks(lambda p: p["tp"] * p["dp"])
def follow(device, tp, dp, folder, want):
    link = mesh(tp, device)
    for name, logs in want.items():
        method, family, adapted, changes = JOBS[name]
        config = lora(lora_dropout=0.1 * (method == "DPO"))
        model = adapted_pair(family, link, config)[0] if adapted else ours_like(base_of(family), link)
        options = settings(folder / f"our {name}", dp, max_steps=3, **changes)
        got = finish(build({"SFT": SFT, "DPO": DPO}[method], method, model, options))
        # The operations count padding and TRL's second adapter, and rounding decides between rewards that tie.
        assert_same_logs(got, logs, but=["total_flos", "rewards/accuracies"], tolerance=5e-4)
        assert_same_files(folder / f"our {name}", folder / name, 1e-3)
        assert "forward" not in vars(model) and model.is_gradient_checkpointing


@devices
@pytest.mark.parametrize(
    ("tp", "dp", "names"),
    [
        (1, 1, ["sft", "dpo"]),
        (3, 1, ["sft", "dpo"]),
        (2, 1, [*list(JOBS)[1:3], "dpo, experts"]),
        (2, 2, ["sft", *list(JOBS)[3:7]]),
    ],
    ids=["1", "3", "2", "2x2"],
)
def test_logs_and_saved_weights_are_trls(device, tp, dp, names, tmp_path):
    follow(device=device, tp=tp, dp=dp, folder=tmp_path, want={name: stock(name, tmp_path) for name in names})


@on_ranks(2)
def test_a_peft_config_adds_an_adapter_whose_reference_is_the_base_at_no_memory(tmp_path):
    link, found = mesh(), []
    for given in False, True:
        model, more = (
            ours_like(base_of("llama"), link),
            {"ref_model": ours_like(base_of("llama"), link)} if given else {},
        )
        trainer = build(DPO, "DPO", model, settings(tmp_path, max_steps=3), peft_config=lora(), **more)
        found.append(finish(trainer))
        assert given or (trainer.ref_model.base and not trainer.ref_model.copies)
        assert {call.recompute for call in model.programs.kept} == {"sublayers"}  # The reference has the same plan.
    assert_same_logs(*found)
    assert found[0][0]["loss"] == pytest.approx(0.693147, rel=1e-4) != found[0][2]["loss"]
    assert (tmp_path / "adapter_config.json").is_file()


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
            assert {call.recompute for call in model.programs.kept} == {"sublayers" if wanted else None}
            assert not [each for each in vars(model) if "checkpointing" in each]
        partly = {name: True, f"{name}_kwargs": {"every_n_layers": 2}}
        with pytest.raises(ValueError, match="every_n_layers=2 is not supported"):
            build(DPO, "DPO", model, settings(tmp_path, **partly)).train()


@on_ranks(1)
def test_what_trl_cannot_do_here_is_refused_by_name(tmp_path):
    model = ours_like(base_of("llama"), mesh())
    for name in "sync_ref_model", "activation_offloading":
        with pytest.raises(ValueError, match=name):
            build(DPO, "DPO", model, settings(tmp_path, **{name: True}))
    with pytest.raises(TypeError, match="from_pretrained"):
        build(SFT, "SFT", "distilbert/distilgpt2", settings(tmp_path))
    with pytest.raises(TypeError, match="RewardTrainer is not supported"):
        type("Reward", (dt.TrainerMixin, trl.RewardTrainer), {})


@pytest.mark.gpu
@pytest.mark.main
@on_ranks(2)
def test_a_trainers_calls_capture_themselves(tmp_path):
    """DPO has them all: a reference pass, accumulation, recomputation, evaluation, and replicas of unlike sizes."""
    ranks, logs = ranks_of(mesh(1, "cuda")), []
    for graphs in False, True:
        model = ours_like(reference_model("llama", num_hidden_layers=1), ranks)
        model.graphs, options = graphs, settings(tmp_path / str(graphs), 2, **EVALUATING)
        logs.append(finish(build(DPO, "DPO", model, options, peft_config=lora())))
    assert_same_logs(*logs, but=["rewards/accuracies"])
    assert_same_files(tmp_path / "True", tmp_path / "False")
    assert model.replays.replayed >= 12
