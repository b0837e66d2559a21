"""GRPO and RLOO on real ranks. TRL in one process then trains on the same completions."""

import json
import random
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import transformers
import trl

import domino_triton as dt
from domino_triton.integrations.groups import grouped_order
from tests.adapters import lora
from tests.online import (
    TIMED,
    Dice,
    dice_game,
    nearness,
    online_settings,
    prompts,
    save_judges,
    save_policy,
    shortness,
)
from tests.ranks import gathered, mesh, on_card, on_ranks, rank
from tests.reference import EAGER, assert_same_tensors
from tests.trainers import assert_same_files, assert_same_logs, finish, texts

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3, "num_generations_eval": 2}
ONE_BATCH = {"gradient_accumulation_steps": 1}
ENTROPY = {"use_adaptive_entropy": True, "entropy_coef": 0.02, "entropy_target": 9.0}
# The trainer, the family, and the arguments
JOBS = {
    "lora": ("GRPO", "llama", {"beta": 0.1, "num_iterations": 2, "temperature": 0.7} | EVALUATING),
    "off-policy": (
        "GRPO",
        "llama",
        {"beta": 0.1, "steps_per_generation": 2, "loss_type": "grpo", "epsilon": 0.02} | ONE_BATCH,
    ),
    "entropy": (
        "GRPO",
        "llama",
        {"loss_type": "bnpo", "top_entropy_quantile": 0.6, "mask_truncated_completions": True}
        | ENTROPY,
    ),
    "experts": ("GRPO", "qwen3_moe", {"router_aux_loss_coef": 0.5} | ONE_BATCH),
    "stream": ("GRPO", "llama", ONE_BATCH | EVALUATING | {"num_generations_eval": 1}),
    "rloo": ("RLOO", "llama", {"normalize_advantages": True, "num_iterations": 2} | EVALUATING),
}
# Means over micro-batches of means over their tokens. Ours hold whole groups, and TRL's do not.
BY_MICRO_BATCH = ["entropy", "kl"]
BY_MICRO_BATCH += [f"clip_ratio/{name}_mean" for name in ("low", "high", "region")]
BY_MICRO_BATCH += ["clip_ratio/low_min", "clip_ratio/high_max"]
SPREADS = ["eval_reward_std", "eval_rewards/nearness/std", "eval_rewards/shortness/std"]
DIFFERING = {"lora": BY_MICRO_BATCH, "rloo": BY_MICRO_BATCH, "stream": SPREADS}


def build(kind, name, folder, model, dp=1, use_cpu=True, **more):
    method, _, changes = JOBS[name]
    options = online_settings(folder / kind.__name__ / name, dp, use_cpu=use_cpu, **changes)
    data = {"train_dataset": prompts(8), "eval_dataset": prompts(4, seed=1)}
    if name == "stream":  # Its last batch leaves a replica nothing.
        data = {"train_dataset": prompts(8), "eval_dataset": prompts(5, seed=1)}
        data = {key: rows.to_iterable_dataset() for key, rows in data.items()}
    rewards = [nearness, shortness]
    if name in ("lora", "rloo"):
        rewards += [str(folder / "judge"), str(folder / "bert")]
    return kind(model, rewards, getattr(trl, f"{method}Config")(**options), **data, **more)


def recording(base, completions):
    class Ours(base):
        def _generate_single_turn(self, prompt_ids, *arguments):
            # Both replicas evaluate an uneven batch, and must then agree.
            is_greedy = self.num_generations_eval == 1 and not self.model.training
            self.generation_config.top_k = int(is_greedy)
            result = super()._generate_single_turn(prompt_ids, *arguments)
            own = result[0] if isinstance(result, tuple) else result
            by_rank = gathered(list(zip(prompt_ids, own, strict=True)))
            completions.append(
                [row for rows in by_rank[:: self.model.ranks.tp.size] for row in rows]
            )
            return result

    return Ours


def replaying(base, completions):
    class Stock(base):
        def _generate_single_turn(self, prompt_ids, *arguments):
            asked, given = zip(*completions.pop(0)[: len(prompt_ids)], strict=True)
            assert list(asked) == prompt_ids
            return (list(given), None, None) if base is trl.GRPOTrainer else list(given)

    return Stock


@on_ranks(lambda p: p["tp"] * p["dp"])
def run_ours(device, tp, dp, names, folder):
    mesh(tp, device)
    for name in names:
        method, family, _ = JOBS[name]
        completions = []
        kind = recording(getattr(dt, f"{method}Trainer"), completions)
        adapter = {"peft_config": lora()} if name == "lora" else {}
        trainer = build(kind, name, folder, str(folder / family), dp, device == "cpu", **adapter)
        if adapter:
            trainer.model.save_pretrained(folder / "first adapter")
            assert trainer.ref_model.base and not trainer.ref_model.copies
        logs = finish(trainer)
        calls = trainer.model.engine.programs.kept
        assert "Logits" not in {type(call.objective).__name__ for call in calls}
        if rank() == 0:
            (folder / f"{name}.json").write_text(json.dumps([logs, completions]))


@pytest.mark.parametrize(
    ("device", "tp", "dp", "names"),
    [
        ("cpu", 2, 1, ["off-policy", "entropy"]),
        ("cpu", 2, 2, ["lora", "rloo"]),
        pytest.param("cpu", 1, 2, ["experts", "stream"], marks=pytest.mark.slow),
        on_card(2, 1, ["lora"]),
    ],
    ids=lambda value: "jobs" if isinstance(value, list) else None,
)
def test_logs_and_saved_weights_are_trls(device, tp, dp, names, tmp_path):
    save_judges(tmp_path)
    for family in {JOBS[name][1] for name in names}:
        save_policy(tmp_path / family, family)
    run_ours(device=device, tp=tp, dp=dp, names=names, folder=tmp_path)
    for name in names:
        method, family, _ = JOBS[name]
        got, completions = json.loads((tmp_path / f"{name}.json").read_text())
        assert len({len(completion) for rows in completions for _, completion in rows}) > 1
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / family, **EAGER)
        if name == "lora":
            model = peft.PeftModel.from_pretrained(
                model, tmp_path / "first adapter", is_trainable=True
            )
        kind = replaying(getattr(trl, f"{method}Trainer"), completions)
        want = finish(build(kind, name, tmp_path, model))
        assert not completions and want[0]["grad_norm"] > 0.01
        assert_same_logs(got, want, but=TIMED + DIFFERING.get(name, []), tolerance=5e-4)
        assert_same_files(tmp_path / "Ours" / name, tmp_path / "Stock" / name, 1e-3)


def small(kind, folder, rewards=nearness, model=None, inputs=None, dp=1, **changes):
    config = trl.RLOOConfig if issubclass(kind, trl.RLOOTrainer) else trl.GRPOConfig
    args = config(**online_settings(folder / "out", dp, **{"use_cpu": True} | changes))
    inputs = {"train_dataset": prompts(8)} | (inputs or {})
    return kind(model or str(folder / "llama"), rewards, args, **inputs)


class Watching(dt.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        self.batches = [*getattr(self, "batches", ()), inputs]
        return super()._compute_loss(model, inputs)


@on_ranks(2)
def share_rewards(folder):
    link = mesh()
    judge = dt.from_pretrained(folder / "judge", link)
    calls = []

    def lucky(completions, log_extra, **others):
        calls.append(len(completions))
        log_extra("note", ["seen"] * len(completions))
        return (torch.rand(len(completions)) + random.SystemRandom().random()).tolist()

    def judging(completion_ids, **others):
        with torch.no_grad():
            scores = judge(torch.tensor([ids[:1] for ids in completion_ids]), torch.ones(8, 1))
        return (scores.logits[:, 0] + torch.rand(8) * rank()).tolist()

    with pytest.raises(ValueError, match="set its attribute on_every_rank = True"):
        small(dt.GRPOTrainer, folder, judging).train()
    judging.on_every_rank = True
    trainer = small(Watching, folder, [lucky, judging], max_steps=2, log_completions=True)
    logs = [{k: v for k, v in line.items() if k not in TIMED} for line in finish(trainer)]
    assert calls == ([] if rank() else [8, 8])
    first, second = gathered((logs, [each["advantages"].tolist() for each in trainer.batches]))
    assert first == second
    # TRL's shuffle would have mixed the two groups of each step.
    assert [len(each["prompt_ids"].unique(dim=0)) for each in trainer.batches] == [1] * 4
    table = datasets.Dataset.from_parquet(
        str(folder / "out/completions/completions_00002.parquet"), cache_dir=folder / str(rank())
    )
    assert list(table["note"]) == ["seen"] * 8 and len(set(table["prompt"])) == 2

    def failing(**inputs):
        return [{}["answer"]]

    with pytest.raises(Exception, match="answer") as caught:
        small(dt.RLOOTrainer, folder, [failing, judge]).train()
    assert "a reward of dp replica 0 failed" in str(caught.value) or caught.type is KeyError

    refusals = {
        "vllm_mode='colocate'": {"use_vllm": True},
        "use_transformers_continuous_batching": {"use_transformers_continuous_batching": True},
        "use_liger_kernel": {"use_liger_kernel": True},
        "cache_implementation='quantized'": {"cache_implementation": "quantized"},
        "num_beams=2": {"generation_kwargs": {"num_beams": 2}},
        "lower max_completion_length": {"max_completion_length": 64},
        "cast_lm_head_to_fp32": {"cast_lm_head_to_fp32": True},
        "sync_ref_model": {"sync_ref_model": True, "beta": 0.1},
        "is 8, which is no multiple of the 16 generations": {"num_generations": 16},
    }
    for words, changes in refusals.items():
        with pytest.raises(ValueError, match=words):
            small(dt.GRPOTrainer, folder, **changes)
    with pytest.raises(TypeError, match="among reward_funcs needs a score head"):
        small(dt.GRPOTrainer, folder, trainer.model)
    with pytest.raises(ValueError, match="is a LlamaForCausalLM and has no score head"):
        small(dt.GRPOTrainer, folder, str(folder / "llama"))
    with pytest.raises(ValueError, match=r"per_device_eval_batch_size \* dp is 2"):
        small(dt.GRPOTrainer, folder, per_device_eval_batch_size=2).evaluate(prompts(2))
    with pytest.warns(UserWarning, match="generation_batch_size is 16 and not 32"):
        small(dt.GRPOTrainer, folder, generation_batch_size=32)


def test_a_tp_group_shares_its_rewards_and_its_errors(tmp_path):
    save_judges(tmp_path)
    save_policy(tmp_path / "llama")
    share_rewards(folder=tmp_path)


@pytest.mark.parametrize(
    ("changes", "pools"),
    [
        ({}, [0, 0, 1, 1]),
        ({"num_iterations": 2, "gradient_accumulation_steps": 3}, [0, 0, 1, 2]),
        ({"gradient_accumulation_steps": 4}, [0, 0, 0, 0]),
        ({"loss_type": "bnpo"}, [0, 1, 2, 3]),
        ({"entropy_coef": 0.1}, [0, 1, 2, 3]),
    ],
)
def test_rows_are_grouped_only_where_that_changes_no_step(changes, pools):
    args = {"steps_per_generation": 4, "num_iterations": 1, "gradient_accumulation_steps": 2}
    args = SimpleNamespace(**args | changes)
    trainer = SimpleNamespace(args=args, aux_loss_enabled=False, _step=0)
    groups = torch.arange(16) // 4
    batch = {"prompt_ids": groups[:, None], "prompt_mask": torch.ones(16, 1)}
    shuffled = torch.randperm(16)
    order = grouped_order(trainer, batch, shuffled)
    pool_of_row = torch.tensor(pools).repeat_interleave(4)
    for pool in set(pools):
        rows = order[pool_of_row == pool]
        assert sorted(rows.tolist()) == sorted(shuffled[pool_of_row == pool].tolist())
        assert (groups[rows].diff() >= 0).all()


@on_ranks(2)
def resume(folder):
    mesh(1)
    changes = {"beta": 0.1, "max_steps": 4, "save_strategy": "steps", "save_steps": 2} | ENTROPY
    changes |= {"model_init_kwargs": {"shard_weights": True}}

    def unseeded(completion_ids, **others):
        return [ids[0] / 100 for ids in completion_ids]

    whole = small(Watching, folder, unseeded, dp=2, **changes)
    want = finish(whole)
    resumed = small(dt.GRPOTrainer, folder, unseeded, dp=2, **changes)
    got = finish(resumed, resume_from_checkpoint=str(folder / "out/checkpoint-2"))
    assert_same_logs(got[:-1], want[:-1], but=TIMED, tolerance=1e-5)
    assert want[3]["kl"] > 1e-4 and want[3]["entropy_coef"] > want[0]["entropy_coef"]
    assert_same_tensors(dt.full_state_dict(resumed.model), dt.full_state_dict(whole.model), 1e-6)
    rows = datasets.Dataset.from_dict({"prompt": ["5 6", "7 " * 60]})  # One replica gets each.
    with pytest.raises(ValueError, match="a prompt of 60 tokens and 6 new ones"):
        small(dt.GRPOTrainer, folder, unseeded, inputs={"train_dataset": rows}, dp=2).train()
    with pytest.raises(ValueError, match=r"tools=.* with shard_weights=True"):
        small(dt.GRPOTrainer, folder, inputs={"tools": [abs]}, dp=2, **changes)


@pytest.mark.slow
def test_a_resumed_run_draws_the_same_completions_and_keeps_its_reference(tmp_path):
    save_policy(tmp_path / "llama")
    resume(folder=tmp_path)


def parity(prompts, completion_ids, **others):
    """Whether a completion's first token is even just if the prompt's last one is."""
    pairs = zip(prompts, completion_ids, strict=True)
    return [float(int(prompt.split()[-1]) % 2 == ids[0] % 2) for prompt, ids in pairs]


@on_ranks(2)
def learn(folder):
    mesh()
    asked = [f"{text}{5 + n % 2}" for n, text in enumerate(texts(80, 0))]
    rows = datasets.Dataset.from_dict({"prompt": asked})
    inputs = {"train_dataset": rows.select(range(48)), "eval_dataset": rows.select(range(48, 80))}
    changes = {"max_steps": 12, "max_completion_length": 1, "num_generations": 8} | ONE_BATCH
    changes |= {"per_device_train_batch_size": 64, "per_device_eval_batch_size": 256}
    changes |= {"learning_rate": 1e-2, "activation_checkpointing": False}
    trainer = small(dt.GRPOTrainer, folder, parity, inputs=inputs, **changes)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    assert trainer.model.program.call.size <= 256  # The 64 sequences have over 500 tokens.
    # A policy that ignored the prompt would get 0.5, give or take 0.03.
    after = trainer.evaluate()["eval_reward"]
    assert before < 0.6 and after > 0.75, (before, after)


def test_grpo_raises_a_checked_reward_on_prompts_that_it_has_not_seen(tmp_path):
    save_policy(tmp_path / "llama")
    learn(folder=tmp_path)


def assert_ranks_trained_alike(trainer):
    trainer.train()
    batches = [{key: value.tolist() for key, value in each.items()} for each in trainer.batches]
    first, second = gathered(batches)
    assert first == second and trainer.state.log_history[0]["grad_norm"] > 0


@on_ranks(2)
def act(folder):
    mesh()
    with dice_game() as (inputs, changes):
        trainer = small(Watching, folder, [], inputs=inputs, **changes)
        assert_ranks_trained_alike(trainer)
    assert bool(Dice.rolls) == (rank() == 0)
    assert any((each["tool_mask"] == 0).any() for each in trainer.batches)

    def roll_out(prompts, trainer):
        ids = torch.tensor([[5, 6]] * len(prompts))
        new = trainer.model.generate(ids, do_sample=True, max_new_tokens=2)[:, 2:]
        completions = [[*each, 7 + rank()] for each in new.tolist()]
        return {"prompt_ids": ids.tolist(), "completion_ids": completions, "logprobs": None}

    trainer = small(Watching, folder, inputs={"rollout_func": roll_out}, max_steps=1)
    assert_ranks_trained_alike(trainer)

    def sample_alone(*arguments, **others):
        if rank() == 0:
            trainer.model.generate(torch.tensor([[5]]), max_new_tokens=1)

    trainer = small(dt.GRPOTrainer, folder, sample_alone)
    with pytest.raises(ValueError, match="set its attribute on_every_rank = True"):
        trainer.train()
    callback = type("Sampling", (transformers.TrainerCallback,), {"on_step_begin": sample_alone})
    trainer = small(dt.GRPOTrainer, folder, inputs={"callbacks": [callback]})
    with pytest.raises(ValueError, match="on_step_begin uses the model on only some ranks"):
        trainer.train()


@pytest.mark.slow
def test_random_tools_environments_and_rollouts_reach_a_whole_tp_group(tmp_path):
    save_policy(tmp_path / "llama")
    act(folder=tmp_path)
