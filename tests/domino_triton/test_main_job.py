"""The README's jobs with real weights on two cards, as users get them: tuned, checked, captured."""

import io
import json
import os
import re
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch
import transformers

import domino_triton as dt
from domino_triton.cli import app
from domino_triton.run import overlap_check
from domino_triton.tuning import plans, timing
from tests import softcard
from tests.command import ROOT, metrics
from tests.ranks import on_ranks, rank, run_forked
from tests.records import lines, reply, user, write
from tests.reference import loaded_in_transformers, ragged_batch
from tests.shortened import SMOLLM2, save_shortened
from tests.timeless import without_values

pytestmark = [pytest.mark.gpu, pytest.mark.main, pytest.mark.hub]


def use_two_cards(tmp_path):
    """Sets users' defaults. Returns whether ranks tune, which they do not on one real card."""
    os.environ.update(SOFTCARD_CARDS="2", DOMINO_TRITON_CACHE=str(tmp_path / "cache"))
    for default in "DOMINO_TRITON_TUNE", "DOMINO_TRITON_CHECK":
        del os.environ[default]
    return softcard.active() or torch.cuda.device_count() > 1


@on_ranks(2)
def train_on_two_cards(flags, tmp_path):
    tunes = use_two_cards(tmp_path)
    timing.elapsed_ms = plans.elapsed_ms = without_values(timing.elapsed_ms)
    # The first two show any race between chunks.
    plans.Rehearsal.measure = without_values(plans.Rehearsal.measure, but_first=2)
    overlap_check.measure_overlap = without_values(overlap_check.measure_overlap)
    sys.argv = ["domino-triton", *map(str, flags)]
    shown = io.StringIO()
    with redirect_stdout(shown), redirect_stderr(shown), pytest.raises(SystemExit) as end:
        app.main()
    assert not end.value.code and not re.search(
        "^warning|Warning:", shown.getvalue(), re.MULTILINE
    ), shown.getvalue()
    lines = ["over nccl", "captured in a CUDA graph"]
    if tunes:
        lines += ["Triton, tuned", "tuning: chose"]
    assert rank() or all(line in shown.getvalue() for line in lines)


def cached(tmp_path):
    return [json.loads(path.read_text()) for path in (tmp_path / "cache/tuning").glob("*.json")]


def test_train_on_chats_follows_a_cpu_and_exports(tmp_path):
    save_shortened(SMOLLM2, tmp_path / "base", vocabulary=4096, layers=2)
    chats = [{"messages": [user(f"{n} squared?"), reply(f"It is {n * n}.")]} for n in (3, 7)]
    flags = [
        "train",
        "--model",
        tmp_path / "base",
        "--chat-template",
        "chatml",
        "--tp",
        2,
        "--share-gpu",
        "--seq",
        32,
    ]
    flags += [
        "--data",
        write(tmp_path / "chats.jsonl", lines(*chats)),
        "--batch",
        1,
        "--epochs",
        3,
        "--lr",
        3e-4,
    ]
    run_forked(
        "domino_triton",
        *flags,
        "--tp",
        1,
        "--device",
        "cpu",
        "--dtype",
        "bfloat16",
        "--out",
        tmp_path / "cpu",
    )
    train_on_two_cards(flags=[*flags, "--out", tmp_path / "tuned"], tmp_path=tmp_path)
    verdicts = " ".join(entry["key"] for entry in cached(tmp_path) if entry["choice"] == "passed")
    assert all(
        f"'{name}'" in verdicts
        for name in ("matmul", "attention_bwd", "add_norm_fwd", "cross_entropy_bwd", "replay")
    )
    losses = metrics(tmp_path / "tuned")
    cpu = metrics(tmp_path / "cpu")
    assert len(losses) == 6
    assert losses[-1] < losses[0] / 2
    assert losses == pytest.approx(cpu, rel=0.02)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned/model")(
        "It is 49.", return_tensors="pt"
    ).input_ids
    ours, theirs, base = (
        loaded_in_transformers(tmp_path / name).float()(ids).logits
        for name in ("tuned/model", "cpu/model", "base")
    )
    assert (ours - theirs).norm() < 0.2 * (base - theirs).norm()


@on_ranks(2)
def test_the_plain_loop_on_ragged_batches_follows_transformers(tmp_path):
    """The README's own lines, with a smaller model, other batches, and always two chunks."""
    use_two_cards(tmp_path)
    os.environ["DOMINO_TRITON_TUNE"] = "0"
    options = {"n_layer": 1, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", **options
    ).train()
    reference.resize_token_embeddings(4099)  # As the whole vocabulary, it splits unevenly.
    model = dt.from_transformers(reference, dt.init(tp=2, share_gpu=True))
    (line,) = re.findall(r"optimizer = (dt.ShardedOptimizer.*)", (ROOT / "README.md").read_text())
    optimizer = eval(line)
    theirs = torch.optim.AdamW(reference.parameters(), lr=1e-4)
    for number, lengths in enumerate([[5, 9], [12, 1], [11, 7, 6], [3, 3, 4], [2, 15]]):
        batch = ragged_batch(lengths, number)
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        want = reference(**batch).loss
        want.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        theirs.step()
        theirs.zero_grad()
        assert loss.item() == pytest.approx(want.item(), rel=1e-3)
    assert len(model.program.setup.chunks) == 2 and model.engine.replays.replayed == 4
    model.save_pretrained(tmp_path / "out")
    assert loaded_in_transformers(tmp_path / "out")(**batch).loss.item() == pytest.approx(
        reference(**batch).loss.item(), rel=1e-3
    )
