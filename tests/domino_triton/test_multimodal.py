"""Checkpoints that also see images: we train the text model, and an export keeps all the rest."""

import copy
import os
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import domino_triton as dt
from domino_triton.cli import verify
from domino_triton.cli.trial import Trial
from domino_triton.models import export
from domino_triton.models.configs import load_config
from tests.adapters import lora, with_peft
from tests.compare import assert_close
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.reference import config_of, loaded_in_transformers, reference_model, tokens
from tests.whole_models import (
    PROCESSOR_FILES,
    WHOLE,
    assert_carried,
    image_batch,
    loaded_whole,
    mtp_tensors,
    publish,
    set_tying,
    stored_config,
    stored_tensors,
    whole_config,
    whole_model,
)

IDS = tokens(2, 12).clamp(4, 90)


def logits_of(model):
    return model(IDS, use_cache=False).logits


def take_a_step(model, **options):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    model(IDS, labels=IDS, use_cache=False, **options).loss.backward()
    optimizer.step()


def on_first(work):
    return gathered(work() if rank() == 0 else None)[0]


@pytest.mark.slow
@on_ranks(2)
def test_a_trained_export_is_the_whole_model_as_it_was_published(tmp_path):
    link = mesh(2)
    for family in WHOLE:
        whole = whole_model(family, **({"output_router_logits": False} if "moe" in family else {}))
        source = tmp_path / family
        out = tmp_path / f"{family}-out"
        published = on_first(lambda: publish(whole, source))  # noqa: B023
        with warnings.catch_warnings(action="error", category=UserWarning):
            model = dt.from_pretrained(source, link)
            take_a_step(model)
            model.save_pretrained(out)

        batch = image_batch(whole.config)
        before = whole(**batch).logits
        take_a_step(whole)
        want = whole(**batch).logits
        assert not torch.allclose(want, before, atol=1e-2)
        back = loaded_whole(out)
        assert type(back) is type(whole)
        assert_close(back(**batch).logits, want, 1e-4, family)
        assert_carried(out, published)
        for name, data in PROCESSOR_FILES.items():
            assert (out / name).read_bytes() == data
        old = stored_config(source)
        new = stored_config(out)
        for name in old.keys() - {"text_config", "dtype"}:
            assert new[name] == old[name], name
        assert back.config.text_config.rope_parameters == whole.config.text_config.rope_parameters
        if "qwen" in family:  # transformers 4 reads this.
            sections = old["text_config"]["rope_parameters"]["mrope_section"]
            assert new["text_config"]["rope_scaling"]["mrope_section"] == sections
        assert_close(logits_of(dt.from_pretrained(out, link)), logits_of(whole), 1e-4, family)


@pytest.mark.parametrize(
    "family",
    [
        "gemma3_text",
        "qwen3_5_moe_text",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("gemma4_text", "gemma4_unified_text", "mistral", "qwen3_vl_moe_text")
        ),
    ],
)
@on_ranks(1)
def test_a_model_in_memory_and_transformers_own_files_export_as_published(tmp_path, family):
    link = mesh()
    whole = whole_model(family)
    published = publish(whole, tmp_path / "published")
    published = {name: each for name, each in published.items() if not name.startswith("mtp.")}
    whole.save_pretrained(tmp_path / "saved")  # Qwen3.5 then has a matrix for each expert.
    whole.save_pretrained(tmp_path / "as in memory", save_original_format=False)
    batch = image_batch(whole.config)
    models = {
        "copied": dt.from_transformers(whole, link),
        "as in memory": dt.from_pretrained(tmp_path / "as in memory", link),
        "saved": dt.from_pretrained(tmp_path / "saved", link),
    }
    for name, model in models.items():
        out = tmp_path / f"{name}-out"
        copy.deepcopy(model).save_pretrained(out)
        back = loaded_whole(out)
        torch.testing.assert_close(back.state_dict(), whole.state_dict(), rtol=0, atol=0)
        assert_close(back(**batch).logits, whole(**batch).logits, 1e-5)
        if (family, name) != ("gemma3_text", "saved"):  # That tower's names stay as they came.
            assert_carried(out, published)


@pytest.mark.slow
@on_ranks(1)
def test_square_experts_are_turned_neither_way_as_in_transformers(tmp_path):
    whole = whole_model("qwen3_vl_moe_text", moe_intermediate_size=16)
    dt.from_transformers(whole, mesh()).save_pretrained(tmp_path)
    assert torch.equal(logits_of(loaded_whole(tmp_path)), logits_of(whole))
    assert_close(logits_of(dt.from_pretrained(tmp_path, mesh())), logits_of(whole), 1e-4)


@on_ranks(1)
def test_the_source_may_be_written_over_changed_or_deleted(tmp_path):
    source = tmp_path / "source"
    published = publish(whole_model("qwen3_5_text"), source)
    model = dt.from_pretrained(source, mesh())
    weights = source / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    export.FILE_BYTES = 20_000
    model.save_pretrained(source)
    assert len(list(source.glob("*.safetensors"))) > 2
    assert_carried(source, published)

    model = dt.from_pretrained(source, mesh())
    shutil.rmtree(source)
    model.save_pretrained(tmp_path / "out")
    assert_carried(tmp_path / "out", published)
    assert not list((tmp_path.parent / "cache").glob("tmp*"))

    last = max((tmp_path / "out").glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1] + b"\x55")
    with pytest.raises(ValueError, match=r"damaged: mtp.* does not match its checksum"):
        dt.from_pretrained(tmp_path / "out", mesh())


@on_ranks(2)
def test_a_replica_loads_alone_and_a_full_cache_folder_loses_nothing(tmp_path):
    link = mesh(1)
    published = on_first(lambda: publish(whole_model(), tmp_path / "source"))
    os.environ["DOMINO_TRITON_CACHE"] = __file__

    def load():
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = dt.from_pretrained(tmp_path / "source", link)
        assert any("stay in the host's memory" in str(each) for each in caught) == (rank() == 0)
        return model

    for turn in range(2):
        if rank() == turn:
            model = load()
        torch.distributed.barrier()
    shutil.rmtree(tmp_path / "source", ignore_errors=True)
    model.save_pretrained(tmp_path / "out")
    assert_carried(tmp_path / "out", published)


def test_only_the_outer_config_ties_the_head_as_in_transformers(tmp_path):
    for family in WHOLE:
        whole_config(family).save_pretrained(tmp_path)
        for outer, inner in (None, None), (None, True), (None, False), (False, True), (True, False):
            set_tying(tmp_path, outer, inner)
            want = transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings
            assert load_config(tmp_path).tie_word_embeddings == want, (family, outer, inner)
    set_tying(tmp_path, "false", None)
    with pytest.raises(ValueError, match="tie_word_embeddings='false'"):
        load_config(tmp_path)


@on_ranks(1)
def test_experts_load_with_one_stack_split_as_the_text_class_saves_them(tmp_path):
    publish(whole_model("qwen3_5_moe_text"), tmp_path / "whole")
    text = loaded_in_transformers(tmp_path / "whole")
    text.save_pretrained(tmp_path / "text")
    assert_close(logits_of(dt.from_pretrained(tmp_path / "text", mesh())), logits_of(text), 1e-4)


@on_ranks(1)
def test_an_export_leaves_no_earlier_weights_in_mistrals_format(tmp_path):
    source = tmp_path / "source"
    publish(whole_model("ministral3"), source)
    names = {"consolidated-00001-of-00002.safetensors", "consolidated.safetensors", "params.json"}
    for folder in source, tmp_path:
        for name in names:
            (folder / name).write_text("{}")
    model = dt.from_pretrained(source, mesh())
    with pytest.raises(FileExistsError, match="a model in Mistral's format"):
        model.save_pretrained(tmp_path)
    assert set(os.listdir(tmp_path)) == names | {"source"}
    with pytest.warns(UserWarning, match=r"also removes consolidated.*params.json"):
        model.save_pretrained(source)
    assert names.isdisjoint(os.listdir(source))


@on_ranks(2)
def test_a_processors_token_types_are_taken_if_all_are_text():
    link = mesh(1)
    zeros = torch.zeros_like(IDS)
    for head in {}, {"num_labels": 1, "pad_token_id": 3}:
        model = dt.from_config(whole_config(), link, **head)
        for name in "token_type_ids", "mm_token_type_ids":
            assert torch.equal(model(IDS, **{name: zeros}).logits, model(IDS).logits)
            with pytest.raises(ValueError, match="marks a token of an image"):
                model(IDS, **{name: zeros + rank()})
    with pytest.raises(ValueError, match="token_type_ids is not supported for a gpt2"):
        dt.from_config(config_of("gpt2"), link)(IDS, token_type_ids=zeros)


@on_ranks(1)
def test_the_whole_config_follows_the_text_models(tmp_path):
    whole = whole_model()
    published = publish(whole, tmp_path / "source")
    changes = {"num_hidden_layers": 1, "rms_norm_eps": 0.5, "eos_token_id": 7, "pad_token_id": 9}
    model = dt.from_pretrained(tmp_path / "source", mesh(), dtype=torch.bfloat16, **changes)
    model.resize_token_embeddings(104)
    model.add_adapter(lora(modules_to_save=["lm_head"], init_lora_weights=False))
    model.merge_and_unload().save_pretrained(tmp_path / "out")

    back = loaded_whole(tmp_path / "out")
    for name, value in (changes | {"vocab_size": 104, "tie_word_embeddings": False}).items():
        assert getattr(back.config.text_config, name) == value
    assert (back.config.eos_token_id, back.config.tie_word_embeddings) == (7, False)
    assert back.dtype == torch.bfloat16
    assert_close(logits_of(back), logits_of(model), 3e-2)
    stored = stored_tensors(tmp_path / "out")
    tower = [name for name in published if "language_model" not in name]
    assert all(torch.equal(stored[name], published[name]) for name in tower)


@on_ranks(1)
def test_text_checkpoints_keep_their_multi_token_prediction_and_their_type(tmp_path):
    for family in "qwen3_next", "qwen3_5_text":
        reference = reference_model(family).bfloat16()
        reference.save_pretrained(tmp_path / family)
        reference.config.dtype = None
        reference.config.save_pretrained(tmp_path / family)
        tensors = stored_tensors(tmp_path / family) | mtp_tensors()
        for name in min(tensors), "model.layers.0.linear_attn.A_log":
            tensors[name] = tensors[name].float()
        # transformers saves Qwen3.5's text model so, if it has read it from the whole.
        prefix = "model." if family == "qwen3_next" else "model.language_model."
        renamed = {name.replace("model.", prefix): each for name, each in tensors.items()}
        save_file(renamed, tmp_path / family / "model.safetensors")

        model = dt.from_pretrained(tmp_path / family, mesh(), dtype="auto")
        assert model.dtype == torch.bfloat16
        model.save_pretrained(tmp_path / "out")
        assert_carried(tmp_path / "out", tensors)
        back = loaded_in_transformers(tmp_path / "out")
        assert type(back) is type(reference)
        for got, want in zip(back.parameters(), reference.parameters(), strict=True):
            assert torch.equal(got, want)


@on_ranks(1)
def test_with_no_tower_to_carry_an_export_says_so(tmp_path):
    link = mesh()
    model = dt.from_config(whole_config(), link)
    with pytest.warns(UserWarning, match="a Gemma3ForCausalLM with no vision tower"):
        model.save_pretrained(tmp_path / "text")
    back = loaded_in_transformers(tmp_path / "text")
    assert type(back) is transformers.Gemma3ForCausalLM and back.config.eos_token_id == [1, 6]
    assert_close(logits_of(back), logits_of(model), 1e-4)
    # That is the folder that earlier releases wrote of any Gemma 3.
    assert "whole_config" not in stored_config(tmp_path / "text")
    with warnings.catch_warnings(action="error", category=UserWarning):
        dt.from_pretrained(tmp_path / "text", link).save_pretrained(tmp_path / "again")
    assert torch.equal(logits_of(loaded_in_transformers(tmp_path / "again")), logits_of(back))

    model = dt.from_config(whole_config("qwen3_vl_text"), link)
    with pytest.warns(UserWarning, match="a Qwen3VLForConditionalGeneration with no vision tower"):
        model.save_pretrained(tmp_path / "qwen")
    back = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "qwen")
    assert_close(logits_of(back), logits_of(model), 1e-4)

    with pytest.warns(UserWarning, match="leaves out a checkpoint's multi-token prediction"):
        dt.from_transformers(whole_model("qwen3_5_text", mtp_num_hidden_layers=1), link)
    with pytest.raises(ValueError, match="final_logit_softcapping=3"):
        load_config(whole_config(final_logit_softcapping=3.0))
    with pytest.raises(ValueError, match=r"text_config.model_type='llama'"):
        load_config(whole_config("mistral", model_type="llama"))
    with pytest.raises(ValueError, match="the batch has pixel_values"):
        model(**image_batch(back.config))


@pytest.mark.slow
@on_ranks(1)
def test_it_verifies(tmp_path):
    publish(whole_model(), tmp_path)
    trial = Trial.of(str(tmp_path), 1, None, 1, 2, 16)
    assert verify.compare(trial, "float32", "off", "cpu", False) == 0


def assert_loads_in_peft(model, base, folder):
    model.save_pretrained(folder)
    with warnings.catch_warnings(action="error", category=UserWarning):  # as of a missing tensor
        theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
    assert_close(logits_of(model), logits_of(theirs), 1e-4)
    assert not torch.allclose(logits_of(theirs), logits_of(base), atol=0.1)


@on_ranks(1)
def test_adapters_go_both_ways_with_peft_on_the_whole_model(tmp_path):
    link = mesh()
    whole = whole_model()
    theirs = with_peft(whole, lora(target_modules=["q_proj", "up_proj"]))
    theirs.save_pretrained(tmp_path / "with the tower")
    model = dt.from_transformers(whole, link)
    with pytest.raises(ValueError, match=r"changes the vision tower, as in model.vision_tower"):
        model.load_adapter(tmp_path / "with the tower")
    for name, parameter in theirs.named_parameters():
        if "vision_tower" in name and "lora_B" in name:  # as training on text leaves it
            parameter.data.zero_()
    theirs.save_pretrained(tmp_path / "theirs")
    model.load_adapter(tmp_path / "theirs")
    assert_close(logits_of(model), logits_of(theirs), 1e-4)
    assert_loads_in_peft(model, whole, tmp_path / "again")

    model = dt.from_transformers(whole, link)
    for option in (
        {"target_modules": ["q_proj", "fc1"]},
        {"target_modules": r".*(vision_tower|language_model).*q_proj"},
        {"target_modules": r".*\.(q_proj|fc2)"},
        {"modules_to_save": ["multi_modal_projector"]},
    ):
        with pytest.raises(ValueError, match=f"{min(option)} reaches model.*only the text model"):
            model.add_adapter(lora(**option))
    model.add_adapter(lora(init_lora_weights=False, exclude_modules=["v_proj"]))
    assert_loads_in_peft(model, whole, tmp_path / "ours")


@on_ranks(1)
def test_an_adapter_of_either_class_loads_on_the_other(tmp_path):
    link = mesh()
    whole = whole_model("qwen3_5_text")
    publish(whole, tmp_path / "whole")
    text = transformers.Qwen3_5ForCausalLM(whole.config.text_config)
    text.model = whole.model.language_model
    text.lm_head = whole.lm_head
    for base, other, prefix in (text, whole, "model"), (whole, text, "model.language_model"):
        config = lora(
            target_modules=rf"{prefix}\.layers\.\d\.(self_attn.q|mlp.up|linear_attn.out)_proj",
            alpha_pattern={f"{prefix}.layers.1.mlp.up_proj": 30},
            rank_pattern={f"{prefix}.layers.0.mlp.up_proj": 2},
            modules_to_save=[f"{prefix}.norm"],
        )
        theirs = with_peft(base, config)
        theirs.save_pretrained(tmp_path / "theirs")
        model = dt.from_transformers(other, link)
        model.load_adapter(tmp_path / "theirs")
        assert_close(logits_of(model), logits_of(theirs), 1e-4)
        assert_loads_in_peft(model, other, tmp_path / "ours")

    model = dt.from_transformers(whole, link)
    model.add_adapter(lora(init_lora_weights=False, modules_to_save=["norm"]))  # The tower has one.
    assert_loads_in_peft(model, whole, tmp_path / "ours")


@on_ranks(1)
def test_the_auto_classes_load_an_adapter_onto_the_right_base(tmp_path):
    link = mesh()
    for family in "qwen3_5_text", "ministral3":
        publish(whole_model(family, tie_word_embeddings=True), tmp_path / family)
        model = dt.from_pretrained(tmp_path / family, link)
        model.add_adapter(lora(target_modules="all-linear", init_lora_weights=False))
        model.save_pretrained(tmp_path / "adapter")
        kinds = [peft.AutoPeftModelForCausalLM, transformers.AutoModelForImageTextToText]
        if family == "qwen3_5_text":
            kinds.append(transformers.AutoModelForCausalLM)
        for kind in kinds:
            theirs = kind.from_pretrained(tmp_path / "adapter")
            assert_close(logits_of(theirs), logits_of(model), 1e-4, kind.__name__)
            assert theirs.generate(input_ids=IDS, max_new_tokens=1).shape == (2, 13)
    with pytest.raises(ValueError, match="task_type='CAUSAL_LM'"):
        dt.from_pretrained(tmp_path / family, link, num_labels=1).load_adapter(tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@on_ranks(1)
def test_it_takes_a_score_head(tmp_path, family):
    link = mesh()
    auto = transformers.AutoModelForSequenceClassification
    ids = IDS.clone()
    ids[0, 7:] = 3
    config = whole_config(family, pad_token_id=3)
    config.pad_token_id = 2  # transformers pools by the text model's.
    config.num_labels = 3
    theirs = auto.from_config(config)
    theirs.save_pretrained(tmp_path / "classifier")
    for model in (
        dt.from_transformers(theirs, link),
        dt.from_pretrained(tmp_path / "classifier", link),
    ):
        assert_close(model(ids).logits, theirs(ids).logits, 1e-4)
        model.save_pretrained(tmp_path / "out")
        back = loaded_whole(tmp_path / "out", auto)
        batch = image_batch(config)
        assert type(back) is type(theirs)
        assert_close(back(**batch).logits, theirs(**batch).logits, 1e-4)

    publish(whole_model(family), tmp_path / "whole")
    model = dt.from_pretrained(tmp_path / "whole", link, num_labels=1, pad_token_id=3)
    model.add_adapter(lora(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    want = model(ids).logits
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    base = auto.from_pretrained(tmp_path / "whole", num_labels=1)
    base.config.text_config.pad_token_id = 3
    for each in (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter"),
        loaded_whole(tmp_path / "merged", auto),
        dt.from_pretrained(tmp_path / "merged", link),
    ):
        assert_close(each(ids).logits, want, 1e-4)


@pytest.mark.slow
@on_ranks(1)
def test_a_score_head_that_only_the_text_model_has_in_transformers(tmp_path):
    publish(whole_model("ministral3"), tmp_path / "whole")
    model = dt.from_pretrained(tmp_path / "whole", mesh(), num_labels=1, pad_token_id=3)
    with pytest.warns(UserWarning, match=r"no vision tower, since .* no counterpart with a score"):
        model.save_pretrained(tmp_path / "out")
    back = loaded_whole(tmp_path / "out", transformers.AutoModelForSequenceClassification)
    assert_close(logits_of(back), logits_of(model), 1e-4)
