"""Balancing by the selection bias, against the same rule on transformers' routers."""

import json

import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

import domino_triton as dt
from domino_triton.cli.same_experts import routers_of
from domino_triton.run.job import prepare
from domino_triton.run.settings import combine
from tests.adapters import lora
from tests.compare import assert_close
from tests.domino_triton import test_score_head as score_head
from tests.domino_triton import test_trainer as trainer
from tests.domino_triton import test_trl
from tests.domino_triton.test_families import save_on_first
from tests.jobs import train
from tests.pairs import SGD
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.reference import ours_like, padded_batch, reference_model, tokens
from tests.trainers import assert_same_files, assert_same_logs, finish, settings

FAMILY = "glm4_moe"
SPARSE = {"first_k_dense_replace": 0, "output_router_logits": False}
RATE = 0.05  # It changes many choices in the next step.


class Balancer(transformers.TrainerCallback):
    """Counts the choices of a transformers model's real tokens, and applies the sign update."""

    def __init__(self, model):
        self.counts = dict.fromkeys(routers_of(model), 0)
        model.model.register_forward_pre_hook(self.note_mask, with_kwargs=True)
        for router in self.counts:
            router.register_forward_hook(self.count)

    def note_mask(self, module, positional, named):
        mask = named.get("attention_mask")
        self.real = slice(None) if mask is None else mask.flatten().bool()

    def count(self, router, inputs, output):
        if torch.is_grad_enabled():
            chosen = output[2][self.real].flatten()
            self.counts[router] += chosen.bincount(minlength=router.num_experts).double()

    def on_optimizer_step(self, *given, **named):
        for router, counts in self.counts.items():
            router.e_score_correction_bias += RATE * (counts.mean() - counts).sign().float()
            self.counts[router] = 0


def biases_in(tensors):
    return torch.stack([tensors[name] for name in sorted(tensors) if "correction_bias" in name])


@on_ranks(4)
def test_ones_own_loop_counts_all_replicas_real_tokens_with_labels_or_without():
    reference = reference_model(FAMILY, **SPARSE)
    model = ours_like(reference, mesh(2))
    balancer = Balancer(reference)
    replica = model.ranks.dp.rank
    for step, names in enumerate([("labels",), ()]):
        counts = 0
        for micro in range(2):
            batch = padded_batch(2, 13, seed=2 * step + micro)
            reference(**batch)
            own = {
                name: batch[name][replica, None] for name in ("input_ids", "attention_mask", *names)
            }
            counts += model(**own).expert_counts
        model.update_selection_bias(counts, RATE)
        balancer.on_optimizer_step()
        want = biases_in(reference.state_dict())
        for got in gathered(biases_in(dt.full_state_dict(model))):
            assert_close(got, want, 1e-6)
    model.update_selection_bias(counts * torch.nan)  # as after a refused batch
    assert_close(biases_in(dt.full_state_dict(model)), want, 1e-6)


@on_ranks(1)
def test_what_would_be_lost_or_has_no_bias_is_refused(tmp_path):
    link = mesh()
    reference = reference_model(FAMILY, **SPARSE, vocab_size=257)
    model = ours_like(reference, link)
    counts = torch.ones(2, 12)
    for arguments, message in [
        ((counts[0],), r"counts is \[12\]; it must be \[2, 12\]"),
        ((None,), "counts is NoneType"),
        ((counts, -1.0), "needs a positive rate"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.update_selection_bias(*arguments)
    options = settings(tmp_path / "out")
    with pytest.raises(ValueError, match=r"selection_bias_rate .* adapter cannot carry"):
        test_trl.build(
            test_trl.SFT, "SFT", model, options, selection_bias_rate=RATE, peft_config=lora()
        )
    model.add_adapter(lora(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match=r"update_selection_bias .* adapter cannot carry"):
        model.update_selection_bias(counts)
    mixtral = ours_like(reference_model("mixtral"), link)
    with pytest.raises(ValueError, match=r"selection_bias_rate needs .* this mixtral has none"):
        trainer.build(dt.Trainer, mixtral, options, selection_bias_rate=RATE)

    save_on_first(reference, tmp_path / "model", tokenizer=True)
    flags = {"selection_bias_rate": RATE, "out": str(tmp_path / "run"), "device": "cpu"}
    for more, message in [
        ({}, "this llama has none"),
        ({"model": str(tmp_path / "model"), "lora": 2}, "adapter cannot carry"),
    ]:
        with pytest.raises(ValueError, match=f"--selection-bias-rate .*{message}"):
            prepare(combine(flags | more, None))


@pytest.mark.gpu
@on_ranks(2)
def test_a_graphed_step_and_replayed_passes_follow_the_bias():
    def step(ids):
        out = model(ids, labels=ids)
        out.loss.backward()
        optimizer.step()
        model.update_selection_bias(out.expert_counts, RATE)
        return out.loss

    link = mesh(1, "cuda")
    reference = reference_model("deepseek_v3")
    results = []
    for run, graphs in (step, False), (step, True), (dt.graphed(step), True):
        model = ours_like(reference, link, graphs=graphs)
        optimizer = dt.ShardedOptimizer(model, SGD, lr=0.01)
        losses = [run(tokens(2, 16, seed)[rank(), None].cuda()).item() for seed in range(5)]
        results.append((torch.tensor(losses), biases_in(dt.full_state_dict(model))))
    assert run.captured
    eager_losses, eager_biases = results[0]
    assert (eager_biases - biases_in(reference.state_dict())).abs().max() > 4.5 * RATE
    for losses, biases in results[1:]:
        assert_close(losses, eager_losses, 1e-5)
        assert torch.equal(biases, eager_biases)


@pytest.mark.slow
@on_ranks(2)
def test_the_train_command_counts_a_whole_step_and_resumes_exactly(tmp_path):
    mesh()
    reference = reference_model(FAMILY, **SPARSE, vocab_size=257)
    rows = [tokens(1, length, seed=length) for length in (12, 9, 11, 8)]
    if rank() == 0:
        lines = ({"input_ids": row[0].tolist(), "labels": row[0].tolist()} for row in rows)
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    save_on_first(reference, tmp_path / "model", tokenizer=True)
    job = {"model": str(tmp_path / "model"), "data": [str(tmp_path / "a.jsonl")], "tp": 1}
    job |= {"seq": 12, "batch": 4, "micro_batch": 1, "lr": 0.0, "selection_bias_rate": RATE}
    shown = train(**job, out=str(tmp_path / "whole"), steps=3)  # It has the overlap check too.
    assert rank() or "selection bias moves by 0.05" in shown
    train(**job, out=str(tmp_path / "resumed"), steps=1)
    train(out=str(tmp_path / "resumed"), resume=True, steps=3, overlap_check=False)

    balancer = Balancer(reference)
    for _ in range(3):
        for row in rows:
            reference(row)
        balancer.on_optimizer_step()
    whole, resumed = (
        biases_in(load_file(tmp_path / name / "model/model.safetensors"))
        for name in ("whole", "resumed")
    )
    assert torch.equal(whole, resumed)
    assert_close(whole, biases_in(reference.state_dict()), 1e-6)


@on_ranks(2)
def follow_trainers(folder, want):
    link = mesh(1)

    def model():
        return ours_like(reference_model(FAMILY, **SPARSE), link)

    options = settings(folder / "our trainer", 2, save_strategy="steps", save_steps=2)
    balanced = {"selection_bias_rate": RATE}
    assert_same_logs(
        finish(trainer.build(dt.Trainer, model(), options, **balanced)), want["trainer"]
    )
    assert_same_files(folder / "our trainer", folder / "trainer")
    options["output_dir"] = str(folder / "resumed")
    resumed = trainer.build(dt.Trainer, model(), options, **balanced)
    finish(resumed, resume_from_checkpoint=str(folder / "our trainer/checkpoint-2"))
    assert_same_files(folder / "resumed", folder / "our trainer", 1e-7)

    # Its reference must keep the biases that the model began with.
    options = settings(folder / "our DPO", 2, max_steps=3)
    got = finish(test_trl.build(test_trl.DPO, "DPO", model(), options, **balanced))
    assert_same_logs(got, want["DPO"], but=["total_flos", "rewards/accuracies"], tolerance=5e-4)
    assert_same_files(folder / "our DPO", folder / "DPO", 1e-3)


@pytest.mark.slow
def test_the_trainers_balance_as_a_callback_on_the_stock_ones_does(tmp_path):
    first, second, frozen = (reference_model(FAMILY, **SPARSE) for _ in range(3))
    options = settings(tmp_path / "DPO", use_cpu=True, max_steps=3, gradient_checkpointing=False)
    more = {"ref_model": frozen, "callbacks": [Balancer(second)]}
    want = {
        "trainer": trainer.stock(first, tmp_path / "trainer", {}, callbacks=[Balancer(first)]),
        "DPO": finish(test_trl.build(trl.DPOTrainer, "DPO", second, options, **more)),
    }
    follow_trainers(folder=tmp_path, want=want)


@on_ranks(2)
def test_a_replica_with_no_sample_of_its_own_counts_nothing(tmp_path):
    """A score head's one sample leaves the second replica a copy of it, as filler."""
    reference = score_head.classifier("deepseek_v3", num_labels=3)
    model = dt.from_transformers(reference, mesh(1))
    seen = []
    update = model.update_selection_bias
    model.update_selection_bias = lambda counts, rate: (seen.append(counts), update(counts, rate))
    arguments = transformers.TrainingArguments(**settings(tmp_path, 2, max_steps=1))
    data = [{"input_ids": tokens(1, 9)[0], "labels": 1}]
    dt.Trainer(model, arguments, train_dataset=data, selection_bias_rate=RATE).train()
    assert [counts.sum() for counts in seen] == [0 if rank() else 9 * 2]

    balancer = Balancer(reference)
    reference(tokens(1, 9))
    balancer.on_optimizer_step()
    assert_close(biases_in(dt.full_state_dict(model)), biases_in(reference.state_dict()), 1e-6)


@on_ranks(1)
def test_a_step_that_a_trainer_skips_leaves_the_bias_alone(tmp_path):
    class Overflowing(dt.Trainer):
        def compute_loss(self, *given, **named):
            return super().compute_loss(*given, **named) * torch.inf

    reference = reference_model(FAMILY, **SPARSE)
    model = dt.from_transformers(reference, mesh())
    arguments = transformers.TrainingArguments(**settings(tmp_path, 1, max_steps=1))
    data = [dict.fromkeys(("input_ids", "labels"), tokens(1, 9)[0])]
    with pytest.warns(UserWarning, match="skipped"):
        Overflowing(model, arguments, train_dataset=data, selection_bias_rate=RATE).train()
    assert torch.equal(biases_in(dt.full_state_dict(model)), biases_in(reference.state_dict()))
