"""A trainer's folders: killed at every file operation, damaged, and from an earlier release."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import domino_triton as dt
from domino_triton.scheduler.collectives import Collectives
from domino_triton.sharding.ranks import Ranks, ranks_of
from tests.adapters import lora
from tests.domino_triton.test_trainer import build, rows
from tests.kills import every_kill, leftovers, visible
from tests.ranks import mesh, on_ranks, rank
from tests.reference import ours_like, reference_model
from tests.trainers import finish, settings, tokenizer

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
# Written by commit bdb653f at dp=2, and left without training_args.bin.
STORED = Path(__file__).parent / "trainer_v1"


def tiny(link):
    return ours_like(reference_model("llama", **TINY), link)


def saving(link, folder, **changes):
    options = settings(
        folder, ranks_of(link).dp.size, save_strategy="steps", save_steps=1, max_steps=3
    )
    return build(dt.Trainer, tiny(link), options | changes)


def losses_of(trainer, **options):
    trainer.train(**options)
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def on_first_rank(action, *arguments):
    torch.distributed.barrier()
    if rank() == 0:
        action(*arguments)
    torch.distributed.barrier()


@on_ranks(2)
def test_checkpoints_of_an_earlier_release_resume(tmp_path):
    """The adapter's run is on a stream, and in its second pass."""
    link = mesh(2)
    on_first_rank(shutil.copytree, STORED, tmp_path / "stored")
    for name, want in json.loads((STORED / "losses.json").read_text()).items():
        model = tiny(link)
        more = {}
        if name == "adapter":
            model.add_adapter(lora(r=2))
            more = {"train_dataset": rows(16).to_iterable_dataset()}
        options = settings(
            tmp_path / "stored" / name, max_steps=6, save_strategy="steps", save_steps=3
        )
        trainer = build(dt.Trainer, model, options | {"save_total_limit": 1}, **more)
        assert losses_of(trainer, resume_from_checkpoint=True) == pytest.approx(want, rel=1e-5)
        assert [path.name for path in (tmp_path / "stored" / name).iterdir()] == ["checkpoint-6"]


@on_ranks(2)
def test_resuming_passes_over_half_written_checkpoints_and_refuses_a_damaged_one(tmp_path):
    def cut_off():
        """As the stock trainer, or an earlier release of ours, leaves them."""
        (tmp_path / "checkpoint-9").mkdir()
        (tmp_path / "checkpoint-3/progress.json").unlink()
        (tmp_path / "checkpoint-3/trainer_state.json").write_text('{"global_st')

    def edit(path, old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    link = mesh(1)
    with pytest.raises(ValueError, match="holds no finished checkpoint"):
        saving(link, tmp_path).train(resume_from_checkpoint=True)
    want = losses_of(saving(link, tmp_path))
    on_first_rank(cut_off)
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        saving(link, tmp_path).train(str(tmp_path / "checkpoint-3"))
    assert losses_of(
        saving(link, tmp_path, save_total_limit=1), resume_from_checkpoint=True
    ) == pytest.approx(want)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-3", "checkpoint-9"]
    assert not leftovers(tmp_path)

    for name, old, new in (
        ("trainer_state.json", '"global_step": 3', '"global_step": 2'),
        ("progress.json", "false", "true"),
    ):
        on_first_rank(edit, tmp_path / "checkpoint-3" / name, old, new)
        with pytest.raises(ValueError, match="is damaged"):
            saving(link, tmp_path).train(resume_from_checkpoint=True)
        on_first_rank(edit, tmp_path / "checkpoint-3" / name, new, old)
    on_first_rank(edit, tmp_path / "checkpoint-3/progress.json", '"version": 1', '"version": 2')
    with pytest.raises(ValueError, match="format version 2"):
        saving(link, tmp_path).train(resume_from_checkpoint=True)


def alone():
    """With no process group, whose threads a fork would lack."""
    return Ranks(Collectives(None), Collectives(None), torch.device("cpu"))


def checkpoints_in(folder):
    return {path.name: visible(path) for path in folder.glob("checkpoint-*")}


def in_a_fork(work):
    def run():
        transformers.set_seed(0)  # The generators are saved, and a fork reseeds Python's.
        work()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("earlier_steps", [2, 3], ids=["new", "over an old one"])
def test_a_kill_during_a_save_or_rotation_leaves_only_whole_checkpoints(earlier_steps, tmp_path):
    link = alone()
    folder = tmp_path / "out"
    want = losses_of(saving(link, tmp_path / "unbroken", max_steps=4, lr_scheduler_type="constant"))
    saving(link, folder, max_steps=2, lr_scheduler_type="constant").train()
    if earlier_steps == 3:
        saving(link, tmp_path / "other", learning_rate=0.5, save_steps=3).train()
        shutil.copytree(tmp_path / "other/checkpoint-3", folder / "checkpoint-3")
    trainer = saving(
        link, folder, save_strategy="no", save_total_limit=2, lr_scheduler_type="constant"
    )
    trainer.train()
    save = in_a_fork(lambda: trainer._save_checkpoint(trainer.model, None))

    old = checkpoints_in(folder)
    seen = []
    for _ in every_kill(folder, save):
        found = checkpoints_in(folder)
        if found in seen:
            continue
        seen.append(found)
        if found.get("checkpoint-3") is not None and found["checkpoint-3"] == old.get(
            "checkpoint-3"
        ):
            continue  # It is of the other run.
        again = saving(link, folder, max_steps=4, save_total_limit=2, lr_scheduler_type="constant")
        assert losses_of(again, resume_from_checkpoint=True) == pytest.approx(want)
        assert sorted(path.name for path in folder.iterdir()) == ["checkpoint-3", "checkpoint-4"]
    new = seen[-1]
    assert sorted(new) == ["checkpoint-2", "checkpoint-3"]
    assert seen == [old, old | new, new]


@pytest.mark.slow
def test_a_kill_while_all_but_the_best_are_removed_leaves_only_whole_checkpoints(tmp_path):
    folder = tmp_path / "out"
    trainer = saving(alone(), folder, max_steps=2)
    trainer.train()
    trainer.args.save_total_limit = 1
    trainer.state.best_model_checkpoint = str(folder / "checkpoint-1")
    old = checkpoints_in(folder)
    seen = [
        checkpoints_in(folder)
        for _ in every_kill(folder, lambda: trainer._finalize_training(None, 1, 0.0))
    ]
    assert all(found in (old, {"checkpoint-1": old["checkpoint-1"]}) for found in seen)
    assert seen[0] == old != seen[-1]


def with_template(template):
    made = tokenizer()
    made.chat_template = template
    return made


@pytest.mark.slow
def test_a_kill_during_save_model_leaves_the_old_or_the_new_model_with_its_tokenizer(tmp_path):
    link = alone()
    folder = tmp_path / "out"
    first = build(
        dt.Trainer,
        tiny(link),
        settings(folder),
        processing_class=with_template({"default": "a", "rag": "b"}),
    )
    first.save_model()
    with_template("by the user").save_pretrained(folder)
    trainer = build(
        dt.Trainer, tiny(link), settings(folder, max_steps=2), processing_class=with_template("c")
    )
    trainer.train()
    trainer.save_model(tmp_path / "new")
    old = visible(folder)
    new = visible(tmp_path / "new")
    assert old["model.safetensors"] != new["model.safetensors"]
    for _ in every_kill(folder, trainer.save_model):
        assert visible(folder) in (old, new)
        trainer.save_model()
        assert visible(folder) == new
        assert not leftovers(folder)


@on_ranks(2)
def test_every_save_has_the_trainers_tokenizer_as_it_then_is(tmp_path):
    link = mesh()
    on_first_rank(reference_model("llama", **TINY).save_pretrained, tmp_path / "base")
    on_first_rank(with_template("old").save_pretrained, tmp_path / "base")
    on_first_rank(with_template("old").save_pretrained, tmp_path / "out")
    settings_file = tmp_path / "base/tokenizer_config.json"
    on_first_rank(
        lambda: settings_file.write_text(json.dumps(json.loads(settings_file.read_text())))
    )
    model = dt.from_pretrained(tmp_path / "base", link)
    own = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    options = settings(tmp_path / "out", max_steps=1, save_strategy="steps")
    trainer = build(dt.Trainer, model, options, processing_class=own)
    trainer.save_model(tmp_path / "unchanged")
    assert (tmp_path / "unchanged/tokenizer_config.json").read_bytes() == settings_file.read_bytes()

    own.chat_template = "new"
    own.eos_token = "7"
    finish(trainer)
    model.save_pretrained(tmp_path / "by the model")
    for name in "out", "out/checkpoint-1", "out/checkpoint-1/save-000001", "by the model":
        saved = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / name)
        assert (saved.chat_template, saved.eos_token) == ("new", "7"), name
    assert torch.load(tmp_path / "out/training_args.bin", weights_only=False).max_steps == 1
