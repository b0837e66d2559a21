"""The samples that `train` prints at each evaluation."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from domino_triton.data.tokenizer import BUILT_IN
from domino_triton.models.causal_lm import CausalLM
from domino_triton.run.settings import combine
from tests.command import metrics
from tests.jobs import train
from tests.ranks import on_ranks, rank
from tests.records import lines, reply, user, with_tokens, write
from tests.reference import reference_model

QUESTIONS = ["Why?", "Why?", "x" * 90, "\x1b[2J[red]Who[/red]\x9b\u202e?", "And where?"]
FLAGS = {"model": "model", "data": "chats.jsonl", "eval_data": "held.jsonl", "seq": 96}
FLAGS |= {"steps": 2, "batch": 2, "lr": 1e-3, "overlap_check": False}


@pytest.fixture
def home(tmp_path):
    """A model with dropout, whose own generation config asks for what a sample must not do."""
    sizes = {"vocab_size": 259, "n_layer": 1, "n_positions": 128}
    reference_model("gpt2", resid_pdrop=0.2, **sizes).save_pretrained(tmp_path / "model")
    files = with_tokens("<|im_start|>", "<|im_end|>", template=BUILT_IN["chatml"].read_text())
    own = {"do_sample": True, "num_beams": 2, "eos_token_id": [256, 258]}
    for name, data in (files | {"generation_config.json": json.dumps(own)}).items():
        write(tmp_path / "model" / name, data)
    for name, texts in ("chats", "abc"), ("held", QUESTIONS):
        chats = ({"messages": [user(text), reply("So.")]} for text in texts)
        write(tmp_path / f"{name}.jsonl", lines(*chats))
    write(tmp_path / "held.txt", "A mill by the river")
    return tmp_path


def exported(run):
    return {path.name: path.read_bytes() for path in Path(run, "model").iterdir()}


@pytest.mark.filterwarnings("ignore:.*longer than --seq")
@on_ranks(2)
def test_samples_are_transformers_greedy_replies_as_text_and_change_nothing(home):
    os.chdir(home)
    state = {}
    for run, more in ("none", {"samples": 0}), ("some", {"samples": 2, "sample_tokens": 6}):
        shown = train(**FLAGS, **more, eval_every=1, out=run, tp=1, shard_weights=True)
        state[run] = torch.get_rng_state()
    assert torch.equal(*state.values())
    if rank():
        return
    assert metrics(Path("some")) == metrics(Path("none"))
    assert metrics(Path("none"), "samples") == [None, None]
    assert exported("some") == exported("none")

    model = transformers.AutoModelForCausalLM.from_pretrained("some/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("some/model")
    want = []
    for question in QUESTIONS[0], QUESTIONS[3]:  # The second is no news, and the third too long.
        prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True)
        ids = torch.tensor([prompt["input_ids"]])
        written = model.generate(ids, do_sample=False, num_beams=1, max_new_tokens=6)
        texts = map(tokenizer.decode, (ids[0], written[0, ids.shape[1] :]))
        want.append(dict(zip(("prompt", "reply"), texts, strict=True)))
    first, last = metrics(Path("some"), "samples")
    assert len(first) == 2 and last == want
    assert f"  prompt {want[1]['prompt']!r}\n  reply  {want[1]['reply']!r}\n" in shown
    for text in shown, Path("some/metrics.jsonl").read_text():
        assert text.replace("\n", "").isprintable()


@on_ranks(1)
def test_plain_text_is_continued_and_a_failure_costs_only_the_samples(home):
    def generate(*given, **named):
        raise torch.OutOfMemoryError("no room")

    os.chdir(home)
    flags = FLAGS | {"eval_data": "held.txt", "steps": 1, "sample_tokens": 2}
    assert "  prompt 'A mill by '\n  reply  " in train(**flags, samples=3, out="text")
    CausalLM.generate = generate
    assert "no samples: OutOfMemoryError: no room" in train(**flags, samples=3, out="failed")
    assert metrics(Path("failed"), "eval_loss") == metrics(Path("text"), "eval_loss")
    assert exported("failed") == exported("text")
    with pytest.raises(ValueError, match=r"--sample-tokens 128 leaves no room .* 128 positions"):
        train(**flags | {"sample_tokens": 128})


def test_samples_need_held_out_data_and_a_language_model():
    with pytest.raises(ValueError, match="--samples needs --eval-data"):
        combine({"samples": 2}, None)
    with pytest.raises(ValueError, match="--samples does not work with --objective reward"):
        combine({"samples": 2, "eval_data": "a", "objective": "reward"}, None)
