"""An export or an adapter carries the model's own files, and is checked when it is read back."""

import json
import os
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import domino_triton as dt
from domino_triton.models import export
from domino_triton.models.files import tensor_files
from domino_triton.models.files.hub import read_tokenizer_files
from domino_triton.training.unpack import export_checkpoint
from tests.adapters import lora
from tests.compare import assert_close
from tests.kills import visible
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.records import BYTES
from tests.reference import reference_model, tokens

TEMPLATES = {
    "default": "plain {{ messages[0].content }}",
    "tool_use": "tools {{ messages[0].content }}",
}
CODE = {
    "modeling_own.py": "from transformers import LlamaForCausalLM\nfrom .marks import MARK\n\n"
    "class Own(LlamaForCausalLM):\n    mark = MARK\n",
    "marks.py": "MARK = 7\n",
}


def tokenizer_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def save_base(folder, templates=None, **changes):
    reference_model(
        "llama", **{"vocab_size": 257, "num_hidden_layers": 1} | changes
    ).save_pretrained(folder)
    for name, data in BYTES.items():
        (folder / name).write_bytes(data)
    if templates:
        tokenizer = tokenizer_in(folder)
        tokenizer.chat_template = templates
        tokenizer.save_pretrained(folder)
    return folder


def in_transformers(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def on_first_rank(work, *arguments, **options):
    torch.distributed.barrier()
    if rank() == 0:
        work(*arguments, **options)
    torch.distributed.barrier()


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@on_ranks(1)
def test_named_templates_and_remote_code_travel_with_the_model(tmp_path):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")
    base = save_base(tmp_path / "base", TEMPLATES)
    edit(base / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    for name, source in (CODE | {"train.py": "print('mine')"}).items():
        (base / name).write_text(source)
    model = dt.from_pretrained(base, mesh())
    model.save_pretrained(tmp_path / "export")
    for _ in range(2):
        save = dt.save_checkpoint(tmp_path / "saves", model, keep=1).result()
    dt.load_checkpoint(save, model)
    assert os.listdir(tmp_path / "saves") == ["save-000002"]
    export_checkpoint(save, tmp_path / "unpacked", torch.float32)
    model.add_adapter(lora())
    model.save_pretrained(tmp_path / "adapter")

    for folder in tmp_path / "export", tmp_path / "unpacked", tmp_path / "adapter":
        assert tokenizer_in(folder).chat_template == TEMPLATES
        assert not (folder / "train.py").exists()
    for folder in tmp_path / "export", tmp_path / "unpacked":
        assert read_tokenizer_files(folder) == read_tokenizer_files(base)
        assert in_transformers(folder, trust_remote_code=True).mark == 7
    dt.from_transformers(in_transformers(base), mesh()).save_pretrained(tmp_path / "no code")
    assert (
        type(in_transformers(tmp_path / "no code", trust_remote_code=True))
        is transformers.LlamaForCausalLM
    )


@on_ranks(1)
def test_a_tokenizer_that_is_saved_before_or_after_the_model_is_the_one_that_loads(tmp_path):
    base = save_base(tmp_path / "base", TEMPLATES)
    special = {"eos_token": {"content": "<|endoftext|>", "lstrip": False}, "bos_token": "a"}
    (base / "special_tokens_map.json").write_text(json.dumps(special))
    dt.from_pretrained(base, mesh()).save_pretrained(tmp_path / "earlier export")
    assert (
        tokenizer_in(tmp_path / "earlier export").special_tokens_map
        == tokenizer_in(base).special_tokens_map
    )
    for eos in "<stop>", "z":  # Only the first needs a new row.
        tokenizer = tokenizer_in(base)
        tokenizer.add_special_tokens({"eos_token": eos})
        model = dt.from_pretrained(base, mesh())
        model.resize_token_embeddings(len(tokenizer))
        for number, order in enumerate(
            [(tokenizer, model), (model, tokenizer), (model, tokenizer, model, model)] * 2
        ):
            folder = tmp_path / f"{eos} {number}"
            if number >= 3:
                shutil.copytree(tmp_path / "earlier export", folder)
            for each in order:
                each.save_pretrained(folder)
            back = tokenizer_in(folder)
            assert (back.eos_token, back.get_vocab()) == (eos, tokenizer.get_vocab())
            assert back.chat_template == TEMPLATES and in_transformers(
                folder
            ).config.vocab_size == len(back)


@on_ranks(1)
def test_the_tokenizer_of_an_earlier_model_goes_with_it(tmp_path):
    base = save_base(tmp_path / "base")
    other = save_base(tmp_path / "other", TEMPLATES)
    vocabulary = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(
        vocabulary.replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97')
    )
    dt.from_pretrained(other, mesh()).save_pretrained(tmp_path / "ours")
    dt.from_pretrained(other, mesh()).save_pretrained(tmp_path / "edited")
    edit(tmp_path / "edited/tokenizer_config.json", model_max_length=9)
    for folder in tmp_path / "ours", tmp_path / "edited", other:
        dt.from_pretrained(base, mesh()).save_pretrained(folder)
        assert read_tokenizer_files(folder) == read_tokenizer_files(base)

    model = dt.from_pretrained(base, mesh())
    tokenizer_in(base).save_pretrained(tmp_path / "early")
    given = {"chat_template.jinja": b"given"}  # as a trainer does
    model.decoder.source.tokenizer_files = model.decoder.source.tokenizer_files | given
    model.save_pretrained(tmp_path / "early")
    assert tokenizer_in(tmp_path / "early").chat_template == "given"

    for sizes, kept in (
        ((None, 8), True),
        ((257, 8), True),
        ((320,), True),
        ((259,), False),
        ((192,), False),
    ):
        model = dt.from_pretrained(base, mesh())
        model.save_pretrained(tmp_path / "ours")
        model.resize_token_embeddings(*sizes)
        model.save_pretrained(tmp_path / "ours")
        assert (tmp_path / "ours/tokenizer.json").exists() == kept


@on_ranks(1)
def test_a_merged_adapter_brings_its_tokenizer(tmp_path):
    base = save_base(tmp_path / "base", TEMPLATES)
    tokenizer = tokenizer_in(base)
    tokenizer.add_special_tokens({"eos_token": "<stop>", "pad_token": "<pad>"})
    tokenizer.chat_template = "new"
    theirs = in_transformers(base)
    theirs.resize_token_embeddings(len(tokenizer))
    theirs = peft.get_peft_model(theirs, lora(init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    transformers.GenerationConfig(eos_token_id=257).save_pretrained(tmp_path / "adapter")

    model = dt.from_pretrained(base, mesh())
    assert model.generation_config.eos_token_id != 257
    model.resize_token_embeddings(len(tokenizer))
    model.load_adapter(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    back = tokenizer_in(tmp_path / "merged")
    assert (len(back), back.eos_token, back.chat_template) == (259, "<stop>", "new")
    merged = in_transformers(tmp_path / "merged")
    assert merged.generation_config.eos_token_id == 257
    assert_close(merged(tokens(1, 9)).logits, theirs(tokens(1, 9)).logits, 1e-4)


@on_ranks(2)
def test_an_adapter_and_a_model_in_one_folder(tmp_path):
    link = mesh()
    base = tmp_path / "base"
    ids = tokens(1, 9)
    on_first_rank(save_base, base)
    on_first_rank(shutil.copytree, base, tmp_path / "theirs")
    before = visible(base)
    model = dt.from_pretrained(base, link)
    model.save_pretrained(tmp_path / "own base")
    dt.from_config(model.config, link).save_pretrained(tmp_path / "unrelated")
    model.add_adapter(lora(init_lora_weights=False))
    want = model(ids).logits
    with pytest.raises(OSError, match="holds a model that is not this adapter's base"):
        model.save_pretrained(tmp_path / "theirs")
    assert visible(tmp_path / "theirs") == before

    for folder in base, tmp_path / "own base", tmp_path / "unrelated":
        model.save_pretrained(folder)
        with warnings.catch_warnings(action="error"):
            peft.PeftConfig.from_pretrained(folder)
        assert_close(in_transformers(folder)(ids).logits, want, 1e-4)
    assert (
        visible(base).items() > before.items() and not (tmp_path / "unrelated/config.json").exists()
    )
    model = dt.from_pretrained(tmp_path / "own base", link)
    assert_close(model(ids).logits, want, 1e-4)
    model.merge_and_unload().save_pretrained(tmp_path / "own base")
    assert_close(in_transformers(tmp_path / "own base")(ids).logits, want, 1e-4)
    assert not list(tmp_path.glob("own base/adapter*"))


@on_ranks(2)
def test_a_flipped_bit_is_refused_on_every_rank_and_each_checks_its_share(tmp_path):
    link = mesh()
    export.FILE_BYTES = 100000
    model = dt.from_config(reference_model("mixtral").config, link)
    model.save_pretrained(tmp_path / "model")
    model.add_adapter(lora(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "adapter")

    checked = []
    is_sound = tensor_files._Span.is_sound
    tensor_files._Span.is_sound = lambda span: checked.append(span.size) or is_sound(span)
    model = dt.from_pretrained(tmp_path / "model", link)
    shares = gathered(sum(checked))
    assert sum(shares) == 4 * model.num_parameters() and max(shares) < 0.6 * sum(shares)

    for file in (
        *sorted(tmp_path.glob("model/*.safetensors")),
        tmp_path / "adapter/adapter_model.safetensors",
    ):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for place in (
            0,
            30,
            50,
            data.index(b"tensors") + 12,
            start - 1,
            start,
            (start + len(data)) // 2,
            -1,
        ):
            on_first_rank(flip, file, place)
            with pytest.raises(ValueError, match=f"{file.name} is damaged"):
                model.load_adapter(file.parent) if "adapter" in file.name else dt.from_pretrained(
                    file.parent, link
                )
            on_first_rank(flip, file, place)
    model.load_adapter(tmp_path / "adapter")


def rewrite(path):
    """As a tool that scales the weights, and keeps the file's metadata."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({name: tensor * 1.5 for name, tensor in load_file(path).items()}, path, metadata)


@on_ranks(1)
def test_edits_are_taken_but_not_the_files_of_two_saves(tmp_path):
    link = mesh()
    ids = tokens(1, 9)
    export.FILE_BYTES = 150000
    base = save_base(tmp_path / "base")
    for name, changes in ("a", {}), ("b", {"rms_norm_eps": 0.1}), ("c", {}):
        model = dt.from_pretrained(base, link, **changes)
        model.head.weight.data += name == "c"
        model.save_pretrained(tmp_path / name)
        model.add_adapter(lora(lora_alpha=ord(name), init_lora_weights=False))
        model.save_pretrained(tmp_path / f"adapter {name}")
    shard = min(tmp_path.glob("a/*.safetensors")).name
    for source, name, message in [
        ("b", "config.json", "config.json was written with other weights"),
        ("c", shard, "are of different exports"),
        ("adapter b", "adapter_config.json", "adapter_config.json was written with other weights"),
    ]:
        mixed = shutil.copytree(tmp_path / (source[:-1] + "a"), tmp_path / f"mixed {source}")
        shutil.copy(tmp_path / source / name, mixed)
        with pytest.raises(ValueError, match=message):
            dt.from_pretrained(base, link).load_adapter(
                mixed
            ) if "adapter" in name else dt.from_pretrained(mixed, link)

    edit(tmp_path / "a/config.json", rms_norm_eps=0.3)
    edit(tmp_path / "adapter a/adapter_config.json", lora_alpha=3)
    for file in None, tmp_path / "a" / shard, tmp_path / "adapter a/adapter_model.safetensors":
        if file:
            rewrite(file)
        model = dt.from_pretrained(tmp_path / "a", link)
        model.load_adapter(tmp_path / "adapter a")
        theirs = peft.PeftModel.from_pretrained(
            in_transformers(tmp_path / "a"), tmp_path / "adapter a"
        )
        assert_close(model(ids).logits, theirs(ids).logits, 1e-4)
    in_transformers(tmp_path / "b").save_pretrained(tmp_path / "again")
    dt.from_pretrained(tmp_path / "again", link, rms_norm_eps=0.2).save_pretrained(
        tmp_path / "again"
    )
    assert dt.from_pretrained(tmp_path / "again", link).config.rms_norm_eps == 0.2
