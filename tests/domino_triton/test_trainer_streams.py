"""Trainers on data that can only be iterated: on several replicas, and resumed."""

import random

import pytest
import torch
import transformers
import trl

import domino_triton as dt
from tests.domino_triton import test_trl
from tests.domino_triton.test_trainer import accuracy, build, rows
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.reference import ours_like, reference_model
from tests.trainers import assert_same_files, assert_same_logs, finish, settings

EVALUATING = {"eval_strategy": "steps", "eval_steps": 4}
# Rows and shards. A global batch has four rows, so the last one is full, or leaves a replica fewer
# rows, or none.
STREAMS = [(12, 3), (7, 2), (9, 1)]


def small(family="llama", **changes):
    return reference_model(family, num_hidden_layers=1, **changes)


def on_streams(kind, model, options, count, shards):
    data = {"train_dataset": rows(count), "eval_dataset": rows(count, 1)}
    streams = {name: each.to_iterable_dataset(num_shards=shards) for name, each in data.items()}
    return build(kind, model, options, compute_metrics=accuracy, **streams)


@on_ranks(lambda p: p["tp"] * p["dp"])
def follow(device, tp, dp, folder, want):
    link = mesh(tp, device)
    for (count, shards), logs in want.items():
        options = settings(
            folder / f"our {count}", dp, dataloader_pin_memory=device == "cuda", **EVALUATING
        )
        got = finish(on_streams(dt.Trainer, ours_like(small(), link), options, count, shards))
        assert_same_logs(got, logs, but=["total_flos"])
        assert got[-2]["eval_rows"] == count
        assert_same_files(folder / f"our {count}", folder / str(count))


@pytest.mark.parametrize(
    ("device", "tp", "dp"),
    [
        ("cpu", 1, 2),
        pytest.param("cpu", 1, 1, marks=pytest.mark.slow),
        pytest.param("cpu", 2, 2, marks=pytest.mark.slow),
        pytest.param("cuda", 1, 2, marks=pytest.mark.gpu),
    ],
)
def test_each_row_of_a_stream_is_learnt_and_evaluated_once_a_pass(device, tp, dp, tmp_path):
    want = {}
    for count, shards in STREAMS:
        options = settings(tmp_path / str(count), use_cpu=True, **EVALUATING)
        want[count, shards] = finish(
            on_streams(transformers.Trainer, small(), options, count, shards)
        )
    follow(device=device, tp=tp, dp=dp, folder=tmp_path, want=want)


def trl_on_a_stream(kind, method, model, options, count, **more):
    stream = test_trl.data(method, count, 0).to_iterable_dataset(num_shards=3)
    return finish(
        test_trl.build(
            kind, method, model, options, train_dataset=stream, eval_dataset=None, **more
        )
    )


@on_ranks(2)
def follow_trl(folder, want):
    link = mesh(1)
    for (method, family, count), logs in want.items():
        name = f"{method} {count}"
        model = ours_like(small(family), link)
        got = trl_on_a_stream(
            getattr(test_trl, method), method, model, settings(folder / f"our {name}", 2), count
        )
        # A replica with filler adds nothing to the logged loss, not even its share of the balancing
        # loss.
        unlike = ["loss", "train_loss"] if family == "mixtral" else []
        assert_same_logs(
            got, logs, but=["total_flos", "rewards/accuracies", *unlike], tolerance=5e-4
        )
        assert_same_files(folder / f"our {name}", folder / name, 1e-3)


@pytest.mark.slow
def test_trls_trainers_on_a_stream_that_ends_in_a_short_batch(tmp_path):
    want = {}
    for method, family, count in ("SFT", "mixtral", 5), ("DPO", "llama", 5), ("DPO", "llama", 7):
        options = settings(tmp_path / f"{method} {count}", use_cpu=True)
        more = {"ref_model": small(family)} if method == "DPO" else {}
        kind = getattr(trl, f"{method}Trainer")
        want[method, family, count] = trl_on_a_stream(
            kind, method, small(family), options, count, **more
        )
    follow_trl(folder=tmp_path, want=want)


class Shuffled(torch.utils.data.IterableDataset):
    """By Python's global generator, which also changes each row as it is read."""

    def __init__(self, count):
        self.rows = rows(count).select_columns(["input_ids", "labels"]).to_list()

    def __iter__(self):
        for row in random.sample(self.rows, len(self.rows)):
            yield row | {"input_ids": [random.randrange(99), *row["input_ids"][1:]]}


@on_ranks(2)
def test_workers_share_a_stream_and_replicas_that_read_unlike_streams_are_refused(tmp_path):
    model = ours_like(small(), mesh(1))
    options = settings(
        tmp_path, 2, dataloader_num_workers=2, dataloader_multiprocessing_context="fork"
    )
    trainer = build(
        dt.Trainer, model, options, train_dataset=rows(18).to_iterable_dataset(num_shards=3)
    )
    seen = gathered(
        [
            tuple(row)
            for batch in trainer.get_train_dataloader()
            for row in batch["input_ids"].tolist()
        ]
    )
    assert len(seen[0] + seen[1]) == len(set(seen[0] + seen[1])) == 18

    for data in rows(8).shuffle(seed=rank()), rows(12).select(range(4 + 4 * rank())):
        stream = data.to_iterable_dataset()
        trainer = build(
            dt.Trainer, model, settings(tmp_path, 2), train_dataset=stream, eval_dataset=stream
        )
        for use in trainer.train, trainer.evaluate:
            with pytest.raises(ValueError, match="read different rows"):
                use()
        assert trainer.state.global_step == 0


def resumable(link, folder, data, **changes):
    """Two rows a micro-batch, over all replicas."""
    options = settings(
        folder, max_steps=9, save_strategy="steps", save_steps=1, gradient_accumulation_steps=1
    )
    options["per_device_train_batch_size"] = 2 // link["dp"].size()
    return build(
        dt.Trainer,
        ours_like(small(attention_dropout=0.1), link),
        options | changes,
        train_dataset=data,
    )


def assert_resumes(link, folder, data, steps, other_link=None, **changes):
    want = finish(resumable(link, folder / "whole", data, **changes))
    for step in steps:
        trainer = resumable(
            other_link or link, folder / "resumed", data, **changes | {"save_strategy": "no"}
        )
        got = finish(trainer, resume_from_checkpoint=str(folder / f"whole/checkpoint-{step}"))
        assert_same_logs(got, want, but=["train_loss", "total_flos"])
        assert_same_files(folder / "resumed", folder / "whole")


@on_ranks(1)
def test_a_stream_resumes_at_its_place_in_a_later_pass(tmp_path):
    assert_resumes(mesh(), tmp_path, rows(8).to_iterable_dataset(), [4, 6], save_steps=2)


@pytest.mark.slow
@on_ranks(2)
def test_any_stream_resumes_as_the_unbroken_run_went_on(tmp_path):
    links = {tp: mesh(tp) for tp in (1, 2)}
    shuffled = rows(10).to_iterable_dataset(num_shards=3).shuffle(seed=1, buffer_size=4)
    assert_resumes(
        links[1], tmp_path / "layout", shuffled, [3, 7], links[2], gradient_accumulation_steps=2
    )
    assert_resumes(links[1], tmp_path / "global", Shuffled(7), [2, 4, 6], save_steps=2)
    by_epoch = {"save_strategy": "epoch", "eval_strategy": "epoch"}
    assert_resumes(links[2], tmp_path / "epoch", Shuffled(8), [4, 8], **by_epoch)
    by_length = {"train_sampling_strategy": "group_by_length", "save_steps": 6}
    assert_resumes(links[2], tmp_path / "length", rows(8), [6], **by_length)

    constant = {"lr_scheduler_type": "constant", "save_steps": 3}
    stream = rows(8).to_iterable_dataset()
    want = finish(resumable(links[2], tmp_path / "long", stream, **constant))
    finish(resumable(links[2], tmp_path / "short", stream, max_steps=3, **constant))
    got = finish(
        resumable(links[2], tmp_path / "short", stream, **constant), resume_from_checkpoint=True
    )
    assert_same_logs(got, want, but=["train_loss", "epoch"])
