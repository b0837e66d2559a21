"""The text model of a Gemma 3 checkpoint that also sees images."""

import copy
import warnings

import peft
import pytest
import torch
import transformers

import domino_triton as dt
from domino_triton.cli import verify
from domino_triton.cli.trial import Trial
from domino_triton.models.configs import load_config
from tests.adapters import lora, with_peft
from tests.compare import assert_close
from tests.ranks import mesh, on_ranks
from tests.reference import FAMILIES, loaded_in_transformers, reference_model, tokens

VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
VISION |= {"image_size": 8, "patch_size": 4}


def config_of(**text):
    text = copy.deepcopy(FAMILIES["gemma3_text"]) | text
    return transformers.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=4, eos_token_id=[1, 6]
    )


def whole_model():
    model = transformers.Gemma3ForConditionalGeneration(config_of())
    model.model.language_model.load_state_dict(reference_model("gemma3_text").model.state_dict())
    return model


@on_ranks(1)
def test_it_loads_verifies_and_exports_as_a_text_model(tmp_path):
    link = mesh()
    whole = whole_model()
    ids = tokens(2, 12)
    whole.save_pretrained(tmp_path / "published")
    whole.save_pretrained(tmp_path / "as in memory", save_original_format=False)
    with pytest.warns(UserWarning, match="only the text model"):
        models = [
            dt.from_transformers(whole, link),
            *(dt.from_pretrained(each, link) for each in tmp_path.iterdir()),
        ]
    models[1].save_pretrained(tmp_path / "out")
    back = loaded_in_transformers(tmp_path / "out")
    for model in *models, back:
        assert_close(model(ids).logits, whole(ids).logits)
    assert type(back) is transformers.Gemma3ForCausalLM and back.config.eos_token_id == [1, 6]
    assert (
        verify.compare(
            Trial.of(str(tmp_path / "published"), 1, None, 1, 2, 16), "float32", "off", "cpu", False
        )
        == 0
    )
    with pytest.raises(ValueError, match="final_logit_softcapping=3"):
        load_config(config_of(final_logit_softcapping=3.0))


@on_ranks(1)
def test_adapters_go_both_ways_with_peft_on_the_whole_model(tmp_path):
    link = mesh()
    whole = whole_model()
    ids = tokens(2, 12)
    theirs = with_peft(whole, lora(target_modules=r".*language_model.*\.(q|up)_proj"))
    theirs.save_pretrained(tmp_path / "theirs")
    model = dt.from_transformers(whole, link)
    model.load_adapter(tmp_path / "theirs")
    assert_close(model(ids).logits, theirs(ids).logits, 1e-4)

    model = dt.from_transformers(whole, link)
    model.add_adapter(lora(init_lora_weights=False))
    model.save_pretrained(tmp_path / "ours")
    before = whole(ids).logits
    with warnings.catch_warnings(action="error"):  # peft only warns of a missing tensor.
        theirs = peft.PeftModel.from_pretrained(whole, tmp_path / "ours")
    assert_close(model(ids).logits, theirs(ids).logits, 1e-4)
    assert not torch.allclose(theirs(ids).logits, before, atol=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:only the text model")
@on_ranks(1)
def test_it_takes_a_score_head(tmp_path):
    link = mesh()
    ids = tokens(2, 12).clamp(min=4)
    ids[0, 7:] = 3
    config = config_of(pad_token_id=3)
    config.pad_token_id = 2  # transformers pools by the text model's.
    config.num_labels = 3
    theirs = transformers.Gemma3ForSequenceClassification(config)
    theirs.save_pretrained(tmp_path / "classifier")
    for model in (
        dt.from_transformers(theirs, link),
        dt.from_pretrained(tmp_path / "classifier", link),
    ):
        assert_close(model(ids).logits, theirs(ids).logits, 1e-4)

    whole_model().save_pretrained(tmp_path / "whole")
    settings = {"num_labels": 1, "pad_token_id": 3}
    model = dt.from_pretrained(tmp_path / "whole", link, **settings)
    model.add_adapter(lora(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    want = model(ids).logits
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    base = load(tmp_path / "whole", num_labels=1)
    base.config.text_config.pad_token_id = 3
    for each in (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter"),
        load(tmp_path / "merged"),
    ):
        assert_close(each(ids).logits, want, 1e-4)
