"""TRL's vLLM server mode against a local stand-in for the server. No real vLLM runs here."""

import json

import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file, save_file

import domino_triton as dt
from tests import vllm_stand_in
from tests.adapters import lora, with_peft
from tests.online import TIMED, dice_game, nearness, online_settings, prompts, save_policy
from tests.ranks import gathered, mesh, on_ranks, rank
from tests.reference import EAGER, assert_same_tensors
from tests.trainers import assert_same_logs, finish, tokenizer
from tests.whole_models import GEMMA4_IMAGE, publish, whole_model

# The trainer, the family, and the release of vLLM. TRL sends weights in another way from 0.33 on.
JOBS = {"lora": ("GRPO", "llama", "0.30.0"), "experts": ("RLOO", "qwen3_moe", "0.35.0")}


def start(name, folder):
    """Returns the server, on the first rank, and its address."""
    _, family, version = JOBS[name]
    vllm_stand_in.install(version)
    config = transformers.AutoConfig.from_pretrained(folder / family)
    server = vllm_stand_in.Server(config) if rank() == 0 else None
    return server, gathered(server and server.url)[0]


def build(library, name, model, folder, url, dp=1, inputs=None, **changes):
    method = JOBS[name][0]
    options = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
    options |= {"gradient_accumulation_steps": 1, "temperature": 0.8, "beta": 0.1, "use_cpu": True}
    args = getattr(trl, f"{method}Config")(**online_settings(folder, dp, **options | changes))
    inputs = inputs or {"reward_funcs": nearness, "train_dataset": prompts(4)}
    return getattr(library, f"{method}Trainer")(model, args=args, **inputs)


@on_ranks(1)
def run_stock(names, folder):
    mesh()
    for name in names:
        server, url = start(name, folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / JOBS[name][1], **EAGER)
        if name == "lora":
            with_peft(model, lora()).save_pretrained(folder / "adapter")
            model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
        logs = finish(build(trl, name, model, folder / "stock", url, model_init_kwargs=EAGER))
        (folder / f"{name}.json").write_text(json.dumps(logs))
        save_file(server.updates[-1], folder / f"{name}.safetensors")


@on_ranks(lambda p: p["tp"] * p["dp"])
def run_ours(tp, dp, names, folder):
    link = mesh(tp)
    for name in names:
        server, url = start(name, folder)
        model = dt.from_pretrained(folder / JOBS[name][1], link)
        if name == "lora":
            model.load_adapter(folder / "adapter")
        logs = finish(build(dt, name, model, folder / "ours", url, dp))
        want = json.loads((folder / f"{name}.json").read_text())
        # TRL averages the first over replicas' means. It is rounding, which the next line bounds.
        gaps = [f"sampling/sampling_logp_difference/{each}" for each in ("mean", "max")]
        assert_same_logs(logs, want, but=TIMED + gaps, tolerance=5e-4)
        assert name != "lora" or max(line[gaps[1]] for line in logs[:-1]) < 1e-4
        if server:
            assert len(server.updates) == 3
            assert_same_tensors(server.updates[-1], load_file(folder / f"{name}.safetensors"), 1e-3)

    def train(**changes):
        return finish(build(dt, "lora", str(folder / "llama"), folder / "out", url, dp, **changes))

    server, url = start("lora", folder)
    with dice_game() as (inputs, changes):  # The replicas need different numbers of turns.
        assert sum(line["tools/call_frequency"] for line in train(inputs=inputs, **changes)[:2]) > 0
    with pytest.raises(ValueError, match="sampling mask are not supported"):
        train(top_k=5)
    for path in "/v1/models", "/start_weight_update", "/v1/completions":
        if server:
            server.failing = path
        with pytest.raises(Exception, match=r"400.*out of order"):
            train()
    untied = dt.from_pretrained(folder / "llama", link)
    untied.add_adapter(lora(modules_to_save=["lm_head"]))
    with pytest.raises(ValueError, match="vLLM server holds them as one tensor"):
        build(dt, "lora", untied, folder / "failing", url, dp)


@pytest.mark.slow
@on_ranks(1)
def test_the_text_model_of_a_multimodal_one_sends_its_tower_and_samples_no_image(tmp_path):
    link = mesh()
    whole = whole_model("gemma4_text")
    published = publish(whole, tmp_path / "whole")
    tokenizer().save_pretrained(tmp_path / "whole")
    vllm_stand_in.install("0.35.0")
    server = vllm_stand_in.Server(whole.config)
    model = dt.from_pretrained(tmp_path / "whole", link)
    build(dt, "lora", model, tmp_path, server.url, max_steps=1).train()
    torch.testing.assert_close(server.updates[0], published, rtol=0, atol=0)
    assert server.biases[str(GEMMA4_IMAGE)] == -100

    model.generation_config.suppress_tokens = [n for n in range(101) if n not in (7, GEMMA4_IMAGE)]
    trainer = build(dt, "lora", model, tmp_path, server.url, max_steps=1, use_vllm=False)
    assert finish(trainer)[0]["first_token"] == 7


@pytest.mark.slow
def test_the_server_gets_trls_weights_and_its_errors_reach_every_rank(tmp_path):
    for _, family, _ in JOBS.values():
        save_policy(tmp_path / family, family)
    run_stock(names=list(JOBS), folder=tmp_path)
    run_ours(tp=2, dp=2, names=list(JOBS), folder=tmp_path)
