"""The command and the trainers on a checkpoint that also sees images, and on records with some."""

import json
import shutil
import warnings

import datasets
import peft
import pytest
import torch
import transformers
import trl

import domino_triton as dt
from domino_triton.run.settings import Settings
from domino_triton.run.sources import RunSources
from domino_triton.training.manifest import MANIFEST, Manifest
from domino_triton.training.unpack import export_checkpoint
from tests.compare import assert_close
from tests.jobs import train
from tests.ranks import mesh, on_ranks, rank
from tests.reference import loaded_in_transformers, tokens
from tests.trainers import settings, texts, tokenizer
from tests.whole_models import (
    PROCESSOR_FILES,
    assert_carried,
    loaded_whole,
    publish,
    set_tying,
    stored_tensors,
    whole_model,
)

IDS = tokens(2, 12).clamp(4, 90)
PARTS = [{"type": "image"}, {"type": "text", "text": "4"}]


class SFT(dt.TrainerMixin, trl.SFTTrainer):
    pass


def start_a_run(home, family, **flags):
    """Returns the tensors of its model."""
    published = publish(whole_model(family), home / "base")
    tokenizer().save_pretrained(home / "base")
    lines = [json.dumps({"text": text}) for text in texts(20, 0)]
    (home / "data.jsonl").write_text("\n".join(lines))
    flags |= {"model": str(home / "base"), "data": (str(home / "data.jsonl"),)}
    train(**flags, out=str(home / "run"), seq=16, batch=2, steps=1, lr=1e-2)
    return published


def as_an_earlier_release_saved(run):
    """Its checkpoints had neither the vision tower nor the whole model's config."""
    manifest = Manifest.read(run / "checkpoints")
    del manifest.state["config"]["whole_config"]
    for name in manifest.files.keys() & {"carried.safetensors", *PROCESSOR_FILES}:
        del manifest.files[name]
        (manifest.folder / name).unlink()
    (manifest.folder / MANIFEST).write_bytes(manifest.to_bytes())
    shutil.rmtree(run / "model")


@on_ranks(1)
def test_a_run_exports_the_whole_model_and_so_does_an_earlier_releases_once_resumed(tmp_path):
    run = tmp_path / "run"
    tokenizer().save_pretrained(tmp_path / "other")
    published = start_a_run(tmp_path, "gemma3_text", tokenizer=str(tmp_path / "other"))
    assert_carried(run / "model", published)
    first = stored_tensors(run / "model")
    assert not any(torch.equal(first[name], published[name]) for name in first if "mlp.up" in name)

    as_an_earlier_release_saved(run)
    with pytest.warns(UserWarning, match="no vision tower.*resume the run for a step"):
        export_checkpoint(run, tmp_path / "text", torch.float32)
    assert "resume   after step 1" in train(resume=True, out=str(run), steps=2)
    assert_carried(run / "model", published)
    assert loaded_whole(run / "model").config.eos_token_id == 100
    for name in "preprocessor_config.json", "processor_config.json":
        assert (run / "model" / name).read_bytes() == PROCESSOR_FILES[name]

    as_an_earlier_release_saved(run)
    (tmp_path / "base" / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="no vision tower"):
        train(resume=True, out=str(run), steps=3)
    assert type(loaded_in_transformers(run / "model")) is transformers.Gemma3ForCausalLM


@on_ranks(1)
def test_a_checkpoint_has_all_that_an_export_needs(tmp_path):
    words = tmp_path / "words"
    tokenizer().save_pretrained(words)
    for lora in None, 2:
        home = tmp_path / str(lora)
        home.mkdir()
        published = start_a_run(home, "qwen3_5_moe_text", lora=lora, tokenizer=str(words))
        base = loaded_whole(home / "base")
        (home / "base" / "model.safetensors").unlink()
        train(resume=True, out=str(home / "run"), steps=2)
        export_checkpoint(home / "run", home / "out", torch.float32)
        assert_carried(home / "out", published)
        for name in "preprocessor_config.json", "video_preprocessor_config.json":
            assert (home / "out" / name).read_bytes() == PROCESSOR_FILES[name]

        before = base(IDS).logits
        if lora:
            trained = peft.PeftModel.from_pretrained(base, home / "run" / "model")
        else:
            assert_carried(home / "run" / "model", published)
            trained = loaded_whole(home / "run" / "model")
        assert not torch.allclose(trained(IDS).logits, before, atol=1e-2)
        assert_close(loaded_whole(home / "out")(IDS).logits, trained(IDS).logits, 1e-4)


@pytest.mark.slow
@on_ranks(2)
def test_a_checkpoint_gives_a_fresh_model_its_vision_tower(tmp_path):
    whole = whole_model()
    published = publish(whole, tmp_path / f"base {rank()}")
    dt.save_checkpoint(tmp_path / "saves", dt.from_transformers(whole, mesh(2)))
    model = dt.from_config(whole.config, mesh(1))
    dt.load_checkpoint(tmp_path / "saves", model)
    model.save_pretrained(tmp_path / "out")
    assert_carried(tmp_path / "out", published)


@on_ranks(1)
def test_a_trainer_saves_the_whole_model_and_its_processor_as_they_came(tmp_path):
    base = tmp_path / "base"
    published = publish(whole_model(), base)
    for name in PROCESSOR_FILES:
        (base / name).unlink()
    named = {"image_token": "98", "boi_token": "97", "eoi_token": "96"}
    tokenizer().save_pretrained(base)
    transformers.AutoTokenizer.from_pretrained(base, **named).save_pretrained(base)
    images = {"image_processor_type": "Gemma3ImageProcessor", "do_normalize": True}
    (base / "preprocessor_config.json").write_text(json.dumps(images))
    (base / "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))
    processor = transformers.AutoProcessor.from_pretrained(base)

    model = dt.from_pretrained(base, mesh())
    out = tmp_path / "out"
    trainer = SFT(
        model=model,
        args=trl.SFTConfig(**settings(out, max_steps=1, save_strategy="steps", warmup_steps=0)),
        train_dataset=datasets.Dataset.from_dict({"text": texts(8, 0)}),
        processing_class=processor,
    )
    trainer.train()
    trainer.save_model()
    for folder in out, out / "checkpoint-1":
        assert_carried(folder, published)
        assert_close(loaded_whole(folder)(IDS).logits, model(IDS).logits, 1e-4)
        for name in "preprocessor_config.json", "processor_config.json":
            assert (folder / name).read_bytes() == (base / name).read_bytes()

    processor.image_processor.do_normalize = False
    trainer.save_model()
    assert transformers.AutoProcessor.from_pretrained(out).image_processor.do_normalize is False


TEMPLATE = (
    "{% for m in messages %}{{ '7' if m.role == 'user' else '8' }} {{ m.content }} 100 {% endfor %}"
    "{% if add_generation_prompt %}8 {% endif %}"
)
CHATS = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": text}]}
    for text in texts(8, 0)
]


def publish_with_a_processors_template(folder, family):
    publish(whole_model(family), folder)
    tokenizer().save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def processors_template(folder):
    file = folder / "chat_template.json"
    return json.loads(file.read_text())["chat_template"] if file.exists() else None


@on_ranks(1)
def test_a_run_finds_the_processors_template_and_unties_a_head_of_its_own(tmp_path):
    base = tmp_path / "base"
    run = tmp_path / "run"
    publish_with_a_processors_template(base, "mistral")
    set_tying(base, None, False)  # Mistral 3 then ties, unless the files have another head.
    data = tmp_path / "chats.jsonl"
    data.write_text("\n".join(map(json.dumps, CHATS)))
    train(model=str(base), data=(str(data),), out=str(run), seq=32, batch=2, steps=1, lr=1e-9)
    train(resume=True, out=str(run), steps=2)
    trained = loaded_whole(run / "model")
    assert not trained.config.tie_word_embeddings
    assert_close(trained(IDS).logits, loaded_whole(base)(IDS).logits, 1e-4)
    assert processors_template(run / "model") == TEMPLATE


def test_a_run_says_if_the_exports_tokenizer_would_be_misread(tmp_path):
    tokenizer().save_pretrained(tmp_path / "words")

    def exported(family):
        publish_with_a_processors_template(tmp_path / family, family)
        flags = Settings(model=str(tmp_path / family), tokenizer=str(tmp_path / "words"))
        return RunSources(flags).files_for_export([])

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert "chat_template.json" in exported("gemma3_text")
    with pytest.warns(UserWarning, match=r"beside a qwen3_5 .* TokenizersBackend.from_pretrained"):
        exported("qwen3_5_text")
    advised = transformers.TokenizersBackend.from_pretrained(tmp_path / "qwen3_5_text")
    assert advised("4 56").input_ids == [4, 56]


@on_ranks(1)
def test_the_processors_template_is_used_and_outlasts_a_change_of_tokenizer(tmp_path):
    base = tmp_path / "base"
    publish_with_a_processors_template(base, "gemma3_text")
    model = dt.from_pretrained(base, mesh())
    table = datasets.Dataset.from_list([chat | {"images": [], "image": None} for chat in CHATS])
    stream = table.to_iterable_dataset()
    for data in table, stream, stream.map(dict):  # The last does not know its columns.
        arguments = trl.SFTConfig(**settings(tmp_path / "sft", max_steps=1))
        trainer = SFT(model=model, args=arguments, train_dataset=data)
        assert next(iter(trainer.train_dataset))["input_ids"][0] == 7
        trainer.train()
    trainer.save_model()
    for name in "chat_template.json", "tokenizer_config.json":
        assert (tmp_path / "sft" / name).read_bytes() == (base / name).read_bytes()

    model = dt.from_pretrained(base, mesh())
    changed = transformers.AutoTokenizer.from_pretrained(base)
    changed.add_tokens(["new"])
    model.resize_token_embeddings(len(changed))
    changed.save_pretrained(tmp_path / "by hand")
    model.save_pretrained(tmp_path / "by hand")
    assert processors_template(tmp_path / "by hand") == TEMPLATE
    for template, want in (None, TEMPLATE), ("{{ messages }}", None):
        changed.chat_template = template
        arguments = transformers.TrainingArguments(**settings(tmp_path / "out"))
        dt.Trainer(model=model, args=arguments, processing_class=changed).save_model()
        assert processors_template(tmp_path / "out") == want


class Lazy(torch.utils.data.Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


@on_ranks(2)
def test_trainers_refuse_records_with_images_on_every_rank(tmp_path):
    model = dt.from_transformers(whole_model(), mesh(2))
    plain = {"input_ids": [4, 5, 6], "labels": [4, 5, 6]}
    records = [plain | {"pixel_values": None}] * 3 + [plain | {"pixel_values": [[0.5]]}]
    table = datasets.Dataset.from_list(records)
    arguments = transformers.TrainingArguments(**settings(tmp_path))
    for data in records, table, table.to_iterable_dataset(), Lazy(records):
        with pytest.raises(ValueError, match=r"a record of .* has 'pixel_values'"):
            dt.Trainer(model=model, args=arguments, train_dataset=data).train()
    trainer = dt.Trainer(model=model, args=arguments)
    with pytest.raises(ValueError, match=r"a record of eval_dataset\['a'\] has 'pixel_values'"):
        trainer.evaluate({"a": table})
    assert trainer.evaluate(table.select(range(3)))["eval_loss"] > 0

    # Only one replica reads this record.
    trainer = dt.Trainer(
        model=dt.from_config("tiny", mesh(1)),
        args=transformers.TrainingArguments(**settings(tmp_path, dp=2)),
        train_dataset=Lazy([plain] * 9 + [plain | {"image": "a.png"}] + [plain] * 6),
    )
    for run in trainer.train, lambda: trainer.evaluate(trainer.train_dataset):
        with pytest.raises(ValueError, match=r"a record of .*image.* only text is trained on"):
            run()

    def chat(content):
        return [{"role": "user", "content": content}]

    for columns, name in (
        ({"messages": [chat(PARTS[1:]), chat(PARTS)]}, "a message with 'image'"),
        ({"text": ["4", "5"], "images": [[], ["a.png"]]}, "'images'"),
    ):
        with pytest.raises(ValueError, match=f"a record of train_dataset has {name}"):
            SFT(
                model=model,
                args=trl.SFTConfig(**settings(tmp_path)),
                train_dataset=datasets.Dataset.from_dict(columns),
                processing_class=tokenizer(),
            )
