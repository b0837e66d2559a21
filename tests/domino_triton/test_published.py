"""gpt-oss, Gemma 4, DeepSeek, GLM and MiniMax go from their published folders back into such."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

import domino_triton as dt
from domino_triton.cli import verify
from domino_triton.cli.trial import Trial
from domino_triton.models import quantized
from domino_triton.models.configs import load_config
from domino_triton.training.unpack import export_checkpoint
from tests.adapters import lora
from tests.compare import assert_close
from tests.domino_triton.test_exports import on_first_rank
from tests.domino_triton.test_loading import serve
from tests.domino_triton.test_published_templates import CHAT, SORTING, kimis_files, source_of
from tests.domino_triton.test_quantized import (
    assert_equal_tensors,
    assert_says_unquantized,
    dequantized,
)
from tests.jobs import train
from tests.kills import visible
from tests.quantizing import rewrite, to_fp8, to_mxfp4
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.records import lines, reply, user, with_tokens, write
from tests.reference import EAGER, loaded_in_transformers, reference_model, tokens
from tests.trainers import settings
from tests.whole_models import (
    image_batch,
    loaded_whole,
    publish,
    stored_config,
    stored_tensors,
    whole_config,
    whole_model,
)

IDS = tokens(2, 9)
MTP = "num_nextn_predict_layers"
OTHER_FORMATS = ("original/model.safetensors", "original/config.json", "metal/model.bin")


class SFT(dt.TrainerMixin, trl.SFTTrainer):
    pass


def save_gpt_oss(folder, **changes):
    reference_model("gpt_oss", hidden_size=64, intermediate_size=96, **changes).save_pretrained(
        folder
    )
    to_mxfp4(folder)
    for name in OTHER_FORMATS:
        write(folder / name, "the same model for another runtime")


def save_with_mtp(folder, family):
    """Saves in fp8, with a copy of the last layer after it. Returns the values in the files."""
    model = reference_model(family)
    model.save_pretrained(folder)
    tensors = stored_tensors(folder)
    depth = model.config.num_hidden_layers
    last = f"model.layers.{depth - 1}."
    extra = f"model.layers.{depth}."
    tensors |= {name.replace(last, extra): -each for name, each in tensors.items() if last in name}
    tensors[f"{extra}eh_proj.weight"] = torch.linspace(-1, 1, 96).view(4, 24)
    tensors[f"{extra}shared_head.head.weight"] = tensors["lm_head.weight"]
    code = {"AutoModelForCausalLM": "modeling_own.Own", "AutoConfig": "lost.Config"}
    rewrite(folder, tensors, auto_map=code, **{MTP: 1})
    write(folder / "modeling_own.py", "raise SystemExit")
    return to_fp8(folder, (8, 8))


@on_ranks(2)
def test_gpt_oss_in_mxfp4_loads_as_transformers_expands_it(tmp_path):
    quantized.EXPANDED_VALUES = 1000
    links = {tp: mesh(tp) for tp in (1, 2)}
    folder = tmp_path / "base"
    on_first_rank(save_gpt_oss, folder)
    want = dequantized(folder)
    for tp, options in (1, {"shard_weights": True}), (2, {"whole_experts": True}), (2, {}):
        model = dt.from_pretrained(folder, links[tp], **options)
        assert_equal_tensors(dt.full_state_dict(model), want.state_dict())

    model.save_pretrained(tmp_path / "out")
    assert_says_unquantized(tmp_path / "out")
    assert not visible(tmp_path / "out").keys() & set(OTHER_FORMATS)
    assert_equal_tensors(stored_tensors(tmp_path / "out"), want.state_dict())
    assert_close(loaded_in_transformers(tmp_path / "out")(IDS).logits, want(IDS).logits)

    cache = tmp_path / f"cache-{rank()}"
    serve(folder, cache)
    dt.from_pretrained("someone/model", links[2])
    assert visible(folder).keys() - visible(cache).keys() == set(OTHER_FORMATS)


@on_ranks(1)
def test_saving_over_gpt_oss_warns_of_its_other_copies(tmp_path):
    save_gpt_oss(tmp_path)
    with pytest.warns(UserWarning, match="earlier model's weights in metal/ and original/"):
        dt.from_pretrained(tmp_path, mesh()).save_pretrained(tmp_path)
    assert visible(tmp_path).keys() >= set(OTHER_FORMATS)


@on_ranks(1)
def test_kimi_goes_through_trl_and_is_saved_as_it_was_published(tmp_path):
    link = mesh()
    files = kimis_files(*SORTING) | {"configuration_own.py": b"raise SystemExit"}
    tools = '[{"b": 1, "a": 2}]'
    data = datasets.Dataset.from_list([{"messages": CHAT, "tools": tools}] * 4)
    for model_type in "deepseek_v3", "kimi_k2":  # Moonlight has the first.
        base = tmp_path / model_type
        reference_model("deepseek_v3", vocab_size=272).save_pretrained(base)
        code = {"AutoConfig": "configuration_own.Config"}
        rewrite(base, stored_tensors(base), model_type=model_type, auto_map=code)
        for name, content in files.items():
            write(base / name, content)
        out = tmp_path / f"{model_type}-out"
        arguments = trl.SFTConfig(**settings(out, max_steps=1))
        trainer = SFT(model=dt.from_pretrained(base, link), args=arguments, train_dataset=data)
        tokenizer = trainer.processing_class
        assert tokenizer.encode("aBc") == [97, 257]
        assert tokenizer.decode(trainer.train_dataset[0]["input_ids"]).startswith('[{"a": 2, "b"')
        trainer.train()
        trainer.save_model()
        assert {name: (out / name).read_bytes() for name in files} == files
        assert not (out / "tokenizer.json").exists()
        assert stored_config(out)["model_type"] == model_type

    dt.save_checkpoint(tmp_path / "saves", dt.from_pretrained(out, link))
    export_checkpoint(tmp_path / "saves", tmp_path / "unpacked", torch.float32)
    assert stored_config(tmp_path / "unpacked")["model_type"] == "kimi_k2"
    config = transformers.DeepseekV3Config.from_pretrained(out, model_type="deepseek_v3")
    theirs = transformers.DeepseekV3ForCausalLM.from_pretrained(out, config=config, **EAGER)
    assert_close(trainer.model.eval()(IDS).logits, theirs(IDS).logits, 1e-4)

    tokenizer.add_tokens(["new"])  # Its code would not know this one.
    trainer.save_model(tmp_path / "changed")
    assert (
        visible(tmp_path / "changed").keys().isdisjoint(["tiktoken.model", "tokenization_kimi.py"])
    )
    assert stored_config(tmp_path / "changed")["model_type"] == "deepseek_v3"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "changed").encode("new") == [266]


@on_ranks(1)
def test_gemma4_is_exported_with_the_published_settings_if_they_describe_it(tmp_path):
    link = mesh()
    publish(whole_model("gemma4_text"), tmp_path / "whole")
    dt.from_pretrained(tmp_path / "whole", link).save_pretrained(tmp_path / "whole")
    assert "global_head_dim" in stored_config(tmp_path / "whole")["text_config"]
    assert "per_layer_config" not in stored_config(tmp_path / "whole")["text_config"]

    def heads(config):
        return [(each.head_dim, each.num_key_value_heads) for each in config.per_layer_config]

    sizes = {"head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    for family in "gemma4_text", "gemma4_unified_text":
        tiny = reference_model(family).config
        for k_eq_v, by_layer, published in [
            (True, {1: {"head_dim": 16, "num_key_value_heads": 1}}, (16, 1)),
            (True, {}, (8, 2)),
            (False, {1: {"head_dim": 16}}, (16, None)),
            (False, {1: {"num_key_value_heads": 1}}, None),
            (True, {0: {"head_dim": 16}}, None),
        ]:
            config = load_config(tiny, **sizes, attention_k_eq_v=k_eq_v, per_layer_config=by_layer)
            dt.from_config(config, link).save_pretrained(tmp_path / "text")
            stored = stored_config(tmp_path / "text")
            assert ("per_layer_config" in stored) == (published is None)
            if published:
                assert (
                    stored["global_head_dim"],
                    stored["num_global_key_value_heads"],
                ) == published
            assert heads(transformers.AutoConfig.from_pretrained(tmp_path / "text")) == heads(
                config
            )


@on_ranks(2)
def test_layers_of_multi_token_prediction_are_carried_and_counted(tmp_path):
    link = mesh()
    for family in "deepseek_v3", "glm4_moe", "glm4_moe_lite":
        folder = tmp_path / family
        want = gathered(save_with_mtp(folder, family) if rank() == 0 else None)[0]
        model = dt.from_pretrained(folder, link, whole_experts=family == "glm4_moe")
        dt.save_checkpoint(folder / "saves", model)
        on_first_rank(export_checkpoint, folder / "saves", folder / "unpacked", torch.float32)
        model.save_pretrained(folder / "out")
        for out in folder / "out", folder / "unpacked":
            assert_says_unquantized(out)
            assert_equal_tensors(stored_tensors(out), want)
            assert stored_config(out)[MTP] == 1
            assert stored_config(out)["auto_map"] == {"AutoModelForCausalLM": "modeling_own.Own"}
            assert (out / "modeling_own.py").is_file()
        logits = dequantized(folder / "out")(IDS).logits
        assert_close(model(IDS).logits, logits, 1e-4)
        assert_close(dt.from_pretrained(folder / "out", link)(IDS).logits, logits, 1e-4)

    on_first_rank(export_checkpoint, folder / "saves", tmp_path / "bf16", torch.bfloat16)
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(stored_tensors(tmp_path / "bf16")[bias], want[bias])

    dt.from_pretrained(folder, link, num_hidden_layers=1).save_pretrained(tmp_path / "cut")
    moved = stored_tensors(tmp_path / "cut")["model.layers.1.eh_proj.weight"]
    assert torch.equal(moved, want["model.layers.2.eh_proj.weight"])
    with pytest.raises(ValueError, match=r"lacks .* model\.layers\.2\."):
        dt.from_pretrained(folder, link, num_hidden_layers=3)
    with pytest.warns(match="leaves out a checkpoint's multi-token prediction"):
        copied = dt.from_transformers(dequantized(folder), link)
    copied.save_pretrained(tmp_path / "copied")
    assert stored_config(tmp_path / "copied")[MTP] == 0
    assert stored_config(tmp_path / "copied")["auto_map"] == {}


@on_ranks(1)
def test_minimax_keeps_its_own_names_for_the_experts(tmp_path):
    reference_model("minimax_m2").save_pretrained(tmp_path)
    want = to_fp8(tmp_path, (8, 8))
    assert "model.layers.0.block_sparse_moe.experts.0.w3.weight_scale_inv" in stored_tensors(
        tmp_path
    )
    model = dt.from_pretrained(tmp_path, mesh())
    model.save_pretrained(tmp_path)
    assert_equal_tensors(stored_tensors(tmp_path), want)
    assert_close(model(IDS).logits, loaded_in_transformers(tmp_path)(IDS).logits, 1e-4)


@on_ranks(1)
def test_gemma4s_adapter_spares_its_towers_and_its_media_are_refused(tmp_path):
    link = mesh()
    whole = whole_model("gemma4_text")
    publish(whole, tmp_path / "whole")
    model = dt.from_pretrained(tmp_path / "whole", link)
    model.add_adapter(lora(target_modules=["q_proj", "o_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(loaded_whole(tmp_path / "whole"), tmp_path / "adapter")
    assert_close(model(IDS).logits, theirs(input_ids=IDS, use_cache=False).logits, 1e-4)

    with pytest.raises(ValueError, match="the batch has pixel_values"):
        model(**image_batch(whole.config))
    with pytest.raises(ValueError, match="the batch has input_features_mask"):
        model(IDS, input_features_mask=torch.ones(2, 4))
    with pytest.raises(ValueError, match="marks a token of an image"):
        model(IDS, mm_token_type_ids=torch.full_like(IDS, 3))

    config = whole_config("gemma4_text")
    config.audio_token_id = 7
    model = dt.from_config(config, link)
    with pytest.raises(ValueError, match="token id 7 stands for an image, a video or a sound"):
        model(torch.tensor([[5, 7, 6]]))


@pytest.mark.slow
@on_ranks(1)
def test_verify_compares_with_transformers_on_the_expanded_weights(tmp_path):
    save_gpt_oss(tmp_path / "mxfp4")
    save_with_mtp(tmp_path / "fp8", "deepseek_v3")  # Its last blocks are partial.
    for name in "mxfp4", "fp8":
        trial = Trial.of(str(tmp_path / name), 1, None, None, 2, 16)
        assert verify.compare(trial, "float32", "off", "cpu", False) == 0


@pytest.mark.slow
@on_ranks(1)
def test_a_run_takes_gpt_oss_as_it_is_published(tmp_path):
    base = tmp_path / "base"
    save_gpt_oss(base, vocab_size=264, max_position_embeddings=512)
    special = ("<|end|>", "<|return|>", "<|start|>", "<|message|>", "<|channel|>")
    for name, data in with_tokens(*special, template=source_of("gptoss")).items():
        write(base / name, data)
    chat = [user("q"), reply("a"), user("r"), reply("b", thinking="hm"), user("s")]
    data = write(tmp_path / "chats.jsonl", lines({"messages": chat}))
    for name, flags in ("full", {}), ("adapted", {"lora": 2}):
        run = tmp_path / name
        train(model=str(base), data=(str(data),), out=str(run), batch=1, steps=1, **flags)
        train(resume=True, out=str(run), steps=2)
        export_checkpoint(run, tmp_path / f"{name}-out", torch.bfloat16)
    for folder in tmp_path / "full" / "model", tmp_path / "full-out", tmp_path / "adapted-out":
        assert_says_unquantized(folder)
        stops = loaded_in_transformers(folder).generation_config.eos_token_id
        assert 258 in stops and 257 not in stops
        assert "strftime_now" in (folder / "chat_template.jinja").read_text()
