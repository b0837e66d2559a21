"""TRL's trainers with a model's name, as the scripts in its docs give it."""

import contextlib
import io
import os

import datasets
import peft
import pytest
import torch
import transformers
import trl

import domino_triton as dt
from tests.adapters import lora
from tests.online import save_policy
from tests.ranks import on_ranks, rank
from tests.reference import assert_same_tensors
from tests.trainers import settings, texts

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def printed(model):
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        model.print_trainable_parameters()
    return shown.getvalue()


@on_ranks(2)
def load(folder):
    os.chdir(folder)
    columns = ["prompt", "chosen", "rejected"]
    pairs = datasets.Dataset.from_dict({name: texts(4, n) for n, name in enumerate(columns)})
    stock = transformers.AutoModelForCausalLM.from_pretrained("llama")

    # With no dt.init, and arguments that have started torch.distributed, each rank is a replica.
    args = trl.DPOConfig(**settings("out", max_steps=1, use_cpu=True))
    trainer = dt.DPOTrainer("llama", "llama", args, train_dataset=pairs)
    assert (trainer.model.ranks.tp.size, trainer.model.ranks.dp.size) == (1, 2)
    assert_same_tensors(dt.full_state_dict(trainer.ref_model.module), stock.state_dict(), 0)
    assert trainer.train().training_loss == pytest.approx(0.693147, rel=1e-4)

    dt.init(tp=2)
    trainer = dt.RewardTrainer(folder / "llama", train_dataset=pairs)
    assert trainer.args.output_dir == "llama-Reward" and trainer.model.ranks.tp.size == 2
    assert trainer.model.config.num_labels == 1 and not trainer.model.can_generate()

    def sft(model="llama", options=None, **more):
        args = trl.SFTConfig(**settings("out", model_init_kwargs=options))
        return dt.SFTTrainer(
            model, args, train_dataset=pairs.rename_column("prompt", "text"), **more
        )

    options = {"dtype": "bfloat16", "attn_implementation": "sdpa", "recompute": "regather"}
    trainer = sft(options=options, peft_config=lora())
    model = trainer.model
    assert (model.dtype, model.recompute) == (torch.bfloat16, "regather") and model.can_generate()
    assert trainer.args.model_init_kwargs == options
    assert printed(model) == ("" if rank() else printed(peft.get_peft_model(stock, lora())))
    assert sft(quantization_config=NF4, peft_config=lora()).model.is_loaded_in_4bit

    for words, arguments in {
        "model_init_kwargs=.* the model is loaded already": (model, options),
        "device_map='auto' is not supported": ("llama", {"device_map": "auto"}),
    }.items():
        with pytest.raises(ValueError, match=words):
            sft(*arguments)
    with pytest.raises(ValueError, match="quantization_config does nothing"):
        sft(model, quantization_config=NF4)
    with pytest.raises(ValueError, match="to the trainer and in model_init_kwargs"):
        sft(options={"quantization_config": NF4}, quantization_config=NF4)
    with pytest.raises(TypeError, match=r"args is a DPOConfig; give a trl\.SFTConfig"):
        dt.SFTTrainer("llama", args, train_dataset=pairs)


def test_a_name_is_loaded_on_the_latest_mesh_with_the_configs_keywords(tmp_path):
    save_policy(tmp_path / "llama")
    load(folder=tmp_path)
