"""What the host does around a step: its launches and its waits, wherever the batch is."""

import itertools
import warnings

import pytest
import torch
import transformers

import domino_triton as dt
from domino_triton.graphs.history import SAMPLE, History
from domino_triton.integrations.host_copies import mirrored, on_host, send
from domino_triton.integrations.wrapped import Wrapped
from domino_triton.sharding import store_vote
from tests.compare import assert_close
from tests.domino_triton.test_replays import gpu_ranks
from tests.domino_triton.test_trl import build, data
from tests.ranks import mesh, on_ranks, rank
from tests.reference import (
    VOCABULARY,
    assert_parity,
    assert_same_tensors,
    config_of,
    gradients_of,
    ours_like,
    ragged_batch,
    reference_model,
    same_normal,
    tokens,
)
from tests.trainers import settings


class Watch:
    """Counts the simulated card's launches from the host, and its waits, within a block."""

    def __enter__(self):
        self.before = self._now()
        return self

    def __exit__(self, *error):
        self.launches, self.waits = (b - a for a, b in zip(self.before, self._now(), strict=True))

    def _now(self):
        from tests.softcard import work

        kinds = "aten", "triton", "collective", "replay"
        return sum(work.counts[kind] for kind in kinds), work.waits()


def placed(batch, *on_card):
    return {name: value.cuda() if name in on_card else value for name, value in batch.items()}


@pytest.mark.gpu
@pytest.mark.softcard
@pytest.mark.parametrize("tp", [1, 2])
@on_ranks(lambda p: p["tp"])
def test_a_steady_step_takes_few_launches_and_waits_only_for_a_mask_on_the_card(tp):
    ranks = gpu_ranks(tp)
    model = dt.from_config(config_of("mistral", num_hidden_layers=1), ranks)
    optimizer = dt.ShardedOptimizer(model, lr=1e-3, clip=1.0)
    ids = tokens(2, 16)
    whole = {"input_ids": ids, "labels": ids}
    ragged = ragged_batch([12, 3, 14])
    for batch, waits in (
        (placed(whole, *whole), 0),
        (whole, 0),
        (ragged, 0),
        (placed(ragged, *ragged), 1),
        (placed(ragged, "input_ids", "labels"), 0),
    ):
        for _ in range(4):
            with Watch() as step:
                model(**batch).loss.backward()
                optimizer.step()
        passes = 2
        assert step.waits == waits and step.launches - passes < 20

    stack = dt.nn.Stack([dt.nn.Attention(16, 2)], ranks)
    x = same_normal(3, 14, 16).cuda()
    whole_x = same_normal(2, 16, 16).cuda()
    for _ in range(4):
        with Watch() as step:
            stack(x, ragged["attention_mask"]).sum().backward()
    assert step.waits == 0
    for _ in range(4):
        with Watch() as step:
            stack.zero_grad()
            stack(whole_x).backward(whole_x)
    assert step.waits == 0 and step.launches - passes < 20


@pytest.mark.gpu
@on_ranks(2)
def test_a_batch_gives_transformers_gradients_wherever_its_parts_are():
    ranks = gpu_ranks(2)
    reference = reference_model("mistral", num_hidden_layers=1)
    model = ours_like(reference, ranks)
    assert_parity(model, reference, ragged_batch([12, 3, 14]))
    places = [(), ("attention_mask",), ("labels",), ("input_ids", "attention_mask", "labels")]
    # Each comes often enough for its small graph, and the two ranks need not have it alike.
    for number, on_card in enumerate(each for each in places for _ in range(3)):
        batch = ragged_batch([12, 3, 14], number)
        got = model(**placed(batch, *(on_card if rank() or number % 2 else ())))
        assert_close(got.loss, reference(**batch).loss, 1e-4)
    outputs = []
    for number in range(4):
        ids = tokens(2, 16, number)
        on_card = ids.cuda()
        positions = torch.arange(16).expand(2, -1)
        got = model(on_card, position_ids=positions, labels=on_card)
        outputs.append((got, reference(ids, labels=ids)))
        on_card.zero_()
    for got, want in outputs:  # Later calls have used the small graph's memory since.
        assert_close(-got.token_logprobs.sum() / 30, want.loss, 1e-4)


@pytest.mark.gpu
@on_ranks(2)
def test_bad_batches_on_the_host_are_refused_on_every_rank_with_no_hang():
    def refused(batch, message):
        for _ in range(3):
            model(**good).loss.backward()
        model.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        assert loss.isnan() and not any(each.grad.any() for each in model.parameters())
        with pytest.raises(ValueError, match=message):
            model(**good)

    model = dt.from_config(config_of("mistral", num_hidden_layers=1), gpu_ranks(2))
    good = ragged_batch([12, 3, 14])
    refused(good | {"input_ids": good["input_ids"] + VOCABULARY}, "token id")
    refused(ragged_batch([12, 3, 14], seed=rank()), "different batches")
    other_bucket = ragged_batch([12, 3, 14 + 20 * rank()])
    refused(other_bucket, "different batches")
    refused(placed(other_bucket, *["labels"][: rank()]), "different batches")

    # A peer that is late with its post leaves the answer to the device.
    store_vote.StoreVote.agreed = lambda self: False
    refused(other_bucket, "different batches")
    assert model(**good).loss.isfinite()


@pytest.mark.gpu
@pytest.mark.softcard
@on_ranks(4)
def test_a_trainers_step_does_not_wait(tmp_path):
    class Counting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **more):
            waits.append(work.waits())

    def collate(rows):
        return ragged_batch([12, 3, 14], rows[0]["input_ids"])

    from tests.softcard import work

    waits = []
    model = dt.from_config(config_of("mistral", num_hidden_layers=1), mesh(2, "cuda"))
    args = transformers.TrainingArguments(**settings(tmp_path, 2, max_steps=7, logging_steps=99))
    data = [{"input_ids": number} for number in range(64)]
    trainer = dt.Trainer(model, args, collate, data, callbacks=[Counting()])
    assert trainer.train().training_loss < 5
    assert waits[-1] == waits[-3] and args.logging_nan_inf_filter


@pytest.mark.gpu
@pytest.mark.softcard
@on_ranks(1)
def test_trls_trainers_call_the_model_with_no_wait_and_sft_never_waits(tmp_path):
    def watched(*given, **named):
        with Watch() as call:
            output = run(*given, **named)
        in_calls.append(call.waits)
        return output

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *given, **more):
            waits.append(work.waits())

    from tests.softcard import work

    run = Wrapped._run
    Wrapped._run = watched
    ranks = mesh(1, "cuda")
    for method in "SFT", "DPO", "KTO", "GRPO":
        model = dt.from_config(config_of("mistral", num_hidden_layers=1), ranks, graphs=False)
        options = settings(tmp_path, max_steps=3, logging_steps=99)
        more = {"train_dataset": data(method, 24, 0), "callbacks": [Counting()]}
        if method == "GRPO":
            options |= {"num_generations": 2, "max_completion_length": 2, "beta": 0.1}
            more["reward_funcs"] = lambda completions, **others: list(map(len, completions))
        in_calls = []
        waits = []
        build(getattr(dt, f"{method}Trainer"), method, model, options, **more).train()
        assert len(in_calls) >= 6 and not any(in_calls[len(in_calls) // 3 :]), method
        assert method != "SFT" or waits[-1] == waits[-2]


@on_ranks(1)
def test_a_trainer_logs_the_mean_so_far_for_a_loss_that_is_not_finite(tmp_path):
    def logged(kind, model):
        class Spoiling(kind):
            def training_step(self, *given):
                loss = super().training_step(*given)
                return loss * torch.nan if next(calls) in (3, 4) else loss

        calls = itertools.count()
        args = transformers.TrainingArguments(**settings(tmp_path, logging_steps=4, use_cpu=True))
        trainer = Spoiling(model, args, lambda rows: ragged_batch([9, 9]), [{"input_ids": 0}] * 32)
        trainer.train()
        return trainer.state.log_history[0]["loss"]

    warnings.simplefilter("ignore")
    reference = reference_model("mistral", num_hidden_layers=1)
    ours = logged(dt.Trainer, ours_like(reference, mesh()))
    assert ours == pytest.approx(logged(transformers.Trainer, reference), 1e-3)


@pytest.mark.gpu
@on_ranks(1)
def test_a_batch_that_a_trainer_changes_on_the_card_is_read_from_there(tmp_path):
    class Masking(dt.Trainer):
        def compute_loss(self, model, inputs, **more):
            inputs["labels"].data[:, :5] = -100
            loss = super().compute_loss(model, inputs)
            fetched = {name: value.cpu() for name, value in inputs.items()}
            with torch.no_grad():
                assert_close(loss, self.model(**fetched).loss, 1e-5)
            return loss

    model = dt.from_config(config_of("mistral", num_hidden_layers=1), mesh(1, "cuda"))
    args = transformers.TrainingArguments(**settings(tmp_path, max_steps=1))
    Masking(model, args, lambda rows: ragged_batch([12, 9]), [{"input_ids": 0}] * 8).train()


@pytest.mark.gpu
def test_a_host_copy_stands_only_for_a_tensor_that_is_unchanged():
    def has_its_copy(tensor):
        return on_host(tensor).is_cpu and torch.equal(on_host(tensor), tensor.cpu())

    sent = send(torch.arange(4).expand(2, -1), torch.device("cuda"))
    ids = mirrored(sent)
    row = torch.cat([ids, ids], dim=1)[:1]
    labels = row.masked_fill(row == 2, -100)
    tail = labels[:, 1:]
    assert all(map(has_its_copy, [sent, ids, row, labels, tail]))
    labels[:, :2] = -100
    assert has_its_copy(labels) and has_its_copy(row) and on_host(tail).is_cuda
    assert type(ids + 1) is type(ids.masked_fill(ids > 1, 0)) is torch.Tensor
    assert on_host(sent.add_(1)) is sent and type(on_host(ids)) is torch.Tensor
    assert on_host(ids).is_cuda and on_host(ids[:1]).is_cuda
    assert has_its_copy(mirrored(ids, fetch=True))
    with torch.inference_mode():
        assert on_host(mirrored(sent + 1, fetch=True)).is_cuda


def test_the_sizes_to_expect_reach_past_those_so_far_on_both_sides():
    def expected(*sizes):
        history = History()
        for size in itertools.islice(itertools.cycle(sizes), SAMPLE):
            assert history.expected_sizes() == []
            history.recurs((), size, at_any_size=False)
        return history.expected_sizes()

    assert expected(1024) == expected(1024, 2048) == []
    assert sorted(expected(1024, 1152, 1280)) == [832, 896, 960, 1024, 1152, 1280, 1408]
    wide = expected(320, 1024, 4096)
    assert (wide[0], min(wide), max(wide)) == (1024, 160, 5120)


@pytest.mark.gpu
@on_ranks(2)
def test_sizes_that_were_captured_ahead_give_transformers_gradients():
    ranks = gpu_ranks(2)
    reference = reference_model("mistral", num_hidden_layers=1)
    model = ours_like(reference, ranks)
    for length in itertools.islice(itertools.cycle([11, 15, 19]), SAMPLE):
        model(**ragged_batch([length] * 4 + [1])).loss.backward()
    replays = model.engine.replays
    before = replays.captures, replays.replayed
    for length in 7, 23:
        assert_parity(model, reference, ragged_batch([length] * 4 + [1]))
    assert (replays.captures, replays.replayed) == (before[0], before[1] + 2)


@pytest.mark.gpu
@on_ranks(1)
def test_a_pass_overwrites_the_last_steps_gradients_and_adds_to_its_own_steps():
    def step(*orders):
        """Each of `orders` has the batches whose forward passes come before any backward pass."""
        reference.zero_grad()
        for seeds in orders:
            batches = [ragged_batch([12, 3, 14], seed) for seed in seeds]
            for loss in [model(**batch).loss for batch in batches]:
                loss.backward()
            for batch in batches:
                reference(**batch).loss.backward()
        assert_same_tensors(dt.full_gradients(model), gradients_of(reference))
        optimizer.step()

    reference = reference_model("mistral", num_hidden_layers=1)
    model = ours_like(reference, gpu_ranks(1))
    optimizer = dt.ShardedOptimizer(model, lr=0.0)
    for number in range(3):
        step([number], [number + 1])
    assert len(model.engine.replays.kept) == 2
    assert all(bucket.gradients.memory.any() for bucket in optimizer.buckets)  # No zeros came.
    for number in range(3):
        step([number, number + 1])
    step([7])

    # A parameter that gets no gradient counts for nothing in the norm.
    model.head.norm_weight.requires_grad_(False)
    reference.model.norm.weight.requires_grad_(False)
    step([8])
    norms = torch.stack([each.norm() for each in gradients_of(reference).values()])
    assert_close(optimizer.grad_norm, norms.norm(), 1e-4)
