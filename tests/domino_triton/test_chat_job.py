"""From chats with tool calls to a model that transformers loads, that answers, and that stops."""

import json

import peft
import pytest
import torch
import transformers

from domino_triton.run import loop
from domino_triton.run.job import prepare
from domino_triton.run.settings import Settings
from domino_triton.run.worker import Worker
from domino_triton.sharding.ranks import ranks_of
from domino_triton.training.unpack import export_checkpoint
from tests.command import metrics
from tests.ranks import mesh, on_ranks
from tests.records import call, lines, reply, user, with_tokens, write
from tests.shortened import SMOLLM2, save_shortened

TOOLS = [{"name": "depth"}]
CHAT = [
    user("How deep?"),
    call("depth", '{"at": "mill"}'),
    {"role": "tool", "content": "3"},
    reply("Three feet."),
]
ANSWERS = {
    1: '<tool_call>\n{"name": "depth", "arguments": {"at": "mill"}}\n</tool_call>',
    3: "Three feet.",
}


def assert_answers_and_stops(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [CHAT[0], call("depth", {"at": "mill"}) | {"content": ""}, CHAT[2]]
    for count, answer in ANSWERS.items():
        prompt = tokenizer.apply_chat_template(
            messages[:count], TOOLS, add_generation_prompt=True, return_tensors="pt"
        )
        written = model.generate(**prompt, do_sample=False, max_new_tokens=99)[
            0, prompt["input_ids"].shape[1] :
        ]
        assert tokenizer.decode(written) == answer + "<|im_end|>"


@pytest.fixture
def chats(tmp_path):
    return write(tmp_path / "chats.jsonl", lines({"messages": CHAT, "tools": TOOLS}))


@pytest.fixture
def tiny(chats, tmp_path):
    """Settings for a model with no weights to download, and a tokenizer from `save_pretrained`."""
    files = tmp_path / "files"
    for name, data in with_tokens("<|im_start|>", "<|im_end|>").items():
        write(files / name, data)
    transformers.AutoTokenizer.from_pretrained(files).save_pretrained(tmp_path / "tokenizer")
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=264, **sizes)
    ).save_pretrained(tmp_path / "base")
    names = {
        name: str(tmp_path / folder)
        for name, folder in (("model", "base"), ("tokenizer", "tokenizer"), ("out", "run"))
    }
    return names | {
        "chat_template": "chatml",
        "tp": 2,
        "steps": 120,
        "batch": 1,
        "seq": 256,
        "lr": 1e-2,
    }


def train(**settings):
    """In the test's own ranks, which spares a start of the command."""
    assert loop.train(prepare(Settings(**settings, device="cpu", overlap_check=False))) == 0


@on_ranks(2)
def train_on_two_ranks(settings):
    train(**settings)


@on_ranks(1)
def test_with_a_tokenizer_from_elsewhere_and_through_export(tiny, chats, tmp_path):
    train(**tiny | {"tp": 1}, data=(str(chats),))
    export_checkpoint(tmp_path / "run", tmp_path / "exported", torch.float32)
    for folder in "run/model", "exported":
        assert_answers_and_stops(tmp_path / folder)
        assert json.loads((tmp_path / folder / "config.json").read_text())["eos_token_id"] == [
            258,
            256,
        ]


@pytest.mark.hub
@on_ranks(1)
def test_a_tokenizer_that_only_its_config_explains_survives_another_models_export(tiny, tmp_path):
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig.from_pretrained(tiny["model"], vocab_size=50257)
    ).save_pretrained(tiny["model"])
    data = write(tmp_path / "a.txt", "Six legs")
    train(
        model=tiny["model"],
        tokenizer="distilbert/distilgpt2",
        data=(str(data),),
        out=tiny["out"],
        steps=1,
        seq=4,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert tokenizer(" six")["input_ids"] == [2237] and tokenizer.eos_token_id == 50256
    assert (
        transformers.GenerationConfig.from_pretrained(tmp_path / "run/model").eos_token_id == 50256
    )


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2(chats, tmp_path):
    save_shortened(SMOLLM2, tmp_path / "base", vocabulary=8192, layers=3)
    train_on_two_ranks(
        settings={
            "model": str(tmp_path / "base"),
            "data": (str(chats),),
            "out": str(tmp_path / "run"),
            "chat_template": "chatml",
            "tp": 2,
            "epochs": 24,
            "batch": 1,
            "seq": 112,
            "lr": 1e-3,
            "schedule": "wsd",
        }
    )
    assert_answers_and_stops(tmp_path / "run/model")


@pytest.mark.slow
@pytest.mark.hub
@on_ranks(1)
def test_a_short_lora_run_teaches_a_base_model_to_stop(tmp_path):
    """At the default rate. The base gives the end of turn 1e-9, and peft stops only at its EOS."""
    cities = "Oslo", "Paris", "Rome", "Lima"
    chats = (
        [user(f"How warm is {city}?"), reply(f"It is {n + 3} degrees in {city}.")]
        for n, city in enumerate(cities)
    )
    data = write(tmp_path / "a.jsonl", lines(*({"messages": chat} for chat in chats)))
    options = {
        "chat_template": "chatml",
        "lora": 16,
        "epochs": 9,
        "batch": 1,
        "out": str(tmp_path / "run"),
    }
    train(model=SMOLLM2, data=(str(data),), **options)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "run/model", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    prompt = tokenizer.apply_chat_template(
        [user("How warm is Cairo?")], add_generation_prompt=True, return_tensors="pt"
    )
    written = model.generate(**prompt, do_sample=False, max_new_tokens=30)[
        0, prompt["input_ids"].shape[1] :
    ]
    assert 3 < len(written) < 30 and tokenizer.decode(written).endswith(
        "<|im_end|><|endoftext|>"
    ), tokenizer.decode(written)


@on_ranks(1)
def test_lora_trains_a_templates_tokens_and_hurries_only_a_stop_that_is_new(tiny, chats, tmp_path):
    def rates(**flags):
        job = prepare(
            Settings(
                **tiny | {"tp": 1, "steps": 4, "lr": 1e-3, "lora": 2, "data": (str(chats),)} | flags
            )
        )
        worker = Worker(job, ranks_of(mesh()))
        worker.advance()
        endings.append(job.data.document(0)[-3:].tolist())
        return job.trained_tokens, [group["lr"] for group in worker.optimizer.param_groups]

    endings = []
    assert rates(schedule="constant") == ([257, 258], [1e-3, 1e-3, 40 / 64 / 4])
    assert rates(steps=6)[0] == [2, 257, 258]
    assert rates(lr=0.0)[1] == [0, 0, 0]
    assert rates(
        data=(str(write(tmp_path / "a.jsonl", lines({"prompt": "a", "completion": "b"}))),)
    ) == (
        [],
        [1e-3] * 2,
    )
    transformers.LlamaConfig.from_pretrained(
        tiny["model"], eos_token_id=[256, 258]
    ).save_pretrained(tiny["model"])
    assert rates() == ([257, 258], [1e-3] * 3)
    assert endings[0] == [258, 2, ~10]  # The base stopped at 2.
    assert endings[-1] == [ord("."), 258, ~10]


@pytest.mark.gpu
@on_ranks(1)
def test_a_captured_lora_run_trains_the_templates_tokens_as_an_eager_one_does(
    tiny, chats, tmp_path
):
    flags = tiny | {
        "tp": 1,
        "steps": 6,
        "lr": 1e-3,
        "lora": 8,
        "data": (str(chats),),
        "dtype": "float32",
    }
    losses = []
    for graph in True, False:
        run = loop.Loop(
            prepare(Settings(**flags | {"out": str(tmp_path / str(graph))}, graph=graph))
        )
        assert run.run() == 0 and run.step.replays == (4 if graph else 0)
        losses.append(metrics(tmp_path / str(graph)))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and losses[0][-1] < losses[0][0]
