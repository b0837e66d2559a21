"""A run's folder is safe, and a run does what its flags say.

Each run is in its test's own process, to be quick.
"""

import json
import os
import shutil
import signal
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers

from domino_triton.profiling import tracing
from domino_triton.profiling.timeline import Timeline
from domino_triton.run import diagnoses, loop, overlap_check
from domino_triton.run.job import prepare
from domino_triton.run.ownership import HAS_SAVED
from domino_triton.run.run_folder import RunFolder
from domino_triton.run.schedules import rate_factor
from domino_triton.run.settings import combine
from domino_triton.run.worker import Worker
from domino_triton.training.unpack import export_checkpoint
from tests import jobs
from tests.command import metrics
from tests.compare import assert_close
from tests.ranks import gathered, on_ranks, rank
from tests.records import BYTES, lines, write
from tests.reference import reference_model, tokens

RUN = Path("run")
PAIRS = [{"prompt": f"{n} squared is ", "completion": str(n * n)} for n in range(11)]


@pytest.fixture
def home(tmp_path):
    reference_model("llama", vocab_size=257, num_hidden_layers=1).save_pretrained(tmp_path / "base")
    for name, data in BYTES.items():
        write(tmp_path / "base" / name, data)
    write(tmp_path / "data/a.jsonl", lines(*PAIRS))
    write(tmp_path / "held.jsonl", lines(*reversed(PAIRS)))
    return tmp_path


def train(home, status=0, **flags):
    """Returns what was shown; None if the run had finished before."""
    os.chdir(home)
    fresh = {"model": "base", "data": ["data"], "seq": 24, "batch": 2} | (
        {} if "epochs" in flags else {"steps": 2}
    )
    return jobs.train(status, **({} if flags.get("resume") else fresh) | flags)


def contents(folder=RUN):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.is_file()
    }


@on_ranks(2)
def test_a_lora_run_resumes_at_another_layout_and_leaves_an_adapter_for_peft(home):
    flags = {"lora": 4, "lr": 1e-2, "warmup": 0, "schedule": "constant", "overlap_check": False}
    assert "LoRA of rank 4" in train(home, tp=2, steps=4, out="whole", **flags) or rank()
    train(home, tp=1, recompute="sublayers", **flags)
    torch.distributed.barrier()
    with pytest.raises(ValueError, match="a run with --lora 4"):
        train(home, resume=True, lora=8, steps=4)
    train(home, resume=True, tp=2, steps=4)
    torch.distributed.barrier()
    assert metrics(RUN) == pytest.approx(metrics(Path("whole")), rel=1e-4)
    assert train(home, resume=True) is None

    merged = Path(f"merged {rank()}")
    export_checkpoint(RUN, merged, torch.float32)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(RUN / "model")
    want = transformers.AutoModelForCausalLM.from_pretrained(merged)(tokens(1, 9)).logits
    assert_close(adapted(tokens(1, 9)).logits, want, 1e-4)
    with adapted.disable_adapter():
        assert (adapted(tokens(1, 9)).logits - want).abs().max() > 0.1
    torch.distributed.barrier()
    train(home, overwrite=True, steps=1)
    assert not list(RUN.glob("model/adapter*"))


@on_ranks(1)
def test_overwriting_deletes_only_what_the_run_wrote_and_only_after_a_step(home):
    train(home, save_every=1, tensorboard=True)
    theirs = [
        "notes.txt",
        "model/README.md",
        "model/vocab.json",
        "checkpoints/best/a.pt",
        "tensorboard/other/events",
    ]
    for name in theirs:
        write(RUN / name, "theirs")
    before = contents()
    step = Worker.step
    Worker.step = lambda *inputs: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train(home, overwrite=True, tensorboard=True)
    Worker.step = step
    describe_job = loop.Loop._describe_job
    loop.Loop._describe_job = lambda self: signal.raise_signal(signal.SIGTERM)
    assert "before the first step" in train(home, 143, overwrite=True)
    assert contents() == before

    loop.Loop._describe_job = describe_job
    train(home, overwrite=True, steps=1)
    assert all((RUN / name).read_text() == "theirs" for name in theirs)
    assert metrics(RUN, "step") == [1]
    assert sorted(os.listdir(RUN / "checkpoints")) == ["best", "save-000001"]
    assert os.listdir(RUN / "tensorboard") == ["other"]


@on_ranks(1)
def test_a_strangers_files_are_not_written_over_or_rotated_away(home):
    train(home)
    write(RUN / "checkpoints/save-000001/converted/a.bin", "theirs")
    with pytest.raises(ValueError, match=r"did not write run/checkpoints/save-000001/converted"):
        train(home, overwrite=True)
    with pytest.warns(match="kept run/checkpoints/save-000001"):
        train(home, resume=True, steps=4, keep=1, save_every=1)
    assert sorted(os.listdir(RUN / "checkpoints")) == ["save-000001", "save-000003"]
    shutil.copytree("base", RUN / "model", dirs_exist_ok=True)
    for flags in {"overwrite": True}, {"resume": True, "steps": 5}:
        with pytest.raises(ValueError, match=r"did not write run/model/config.json"):
            train(home, **flags)


@on_ranks(1)
def test_a_run_that_an_earlier_release_left_half_exported_is_taken(home):
    train(home)
    (RUN / "model/.writing-abc").mkdir()
    (RUN / "model/model.safetensors").rename(RUN / "model/.writing-abc/model.safetensors")
    (RUN / "loss.png").unlink()
    shutil.copytree(RUN, "copy")
    train(home, resume=True)
    train(home, overwrite=True, lora=2, out="copy")
    assert (RUN / "model/model.safetensors").exists()
    assert not {"config.json", ".writing-abc"} & set(os.listdir("copy/model"))


@on_ranks(1)
def test_a_run_whose_checkpoints_are_gone_is_not_resumed(home):
    def stop_in_step_2(self, real=Worker.advance):
        if self.steps_done == 1:
            ending()
        return real(self)

    train(home)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "advance", stop_in_step_2)
        ending = partial(signal.raise_signal, signal.SIGTERM)
        train(home, 143, steps=3, out="stopped")
        ending = sys.exit
        write(Path("never saved", HAS_SAVED), "")  # of a run whose visible files were deleted
        with pytest.raises(SystemExit):
            train(home, out="never saved")
    assert "from the start" in train(home, resume=True, out="never saved")

    shutil.rmtree("run/checkpoints")
    shutil.rmtree("stopped/checkpoints/save-000001")
    # The model alone is enough, as in the folder of an earlier release.
    for name in "loss.png", HAS_SAVED:
        (RUN / name).unlink()
    for out, message in (
        ("run", "has a finished model but no checkpoint"),
        ("stopped", "saves are gone"),
    ):
        before = contents(Path(out))
        with pytest.raises(ValueError, match=message):
            train(home, resume=True, out=out)
        assert contents(Path(out)) == before
    train(home, overwrite=True, steps=1, out="stopped")


@on_ranks(2)
def test_a_second_run_in_one_folder_is_refused_on_every_rank(home):
    train(home)
    job = prepare(combine({"resume": True, "steps": 3, "device": "cpu"}, None))
    before = contents()
    torch.distributed.barrier()
    with RunFolder("run").locked_for_run() if rank() else RunFolder("other").locked_for_run():
        torch.distributed.barrier()
        for attempt in lambda: train(home, overwrite=True), lambda: loop.train(job):
            with pytest.raises(ValueError, match="run is in use by another run"):
                attempt()
    assert all(contents()[path] == before[path] for path in before if path.name != "loss.png")


@on_ranks(1)
def test_a_signal_in_the_last_evaluation_loses_nothing_and_a_finished_run_stays_as_it_is(home):
    def evaluate(self, interrupted, real=Worker.evaluate):
        assert RunFolder("run").last_checkpoint().state["extra"]["step"] == 2
        signal.raise_signal(signal.SIGTERM)
        return real(self, interrupted)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "evaluate", evaluate)
        assert "go on with --resume --out run" in train(home, 143, eval_data=["held.jsonl"], keep=1)
    saves = contents(RUN / "checkpoints")
    train(home, resume=True)
    assert metrics(RUN, "eval_loss")[1] > 0
    assert (RUN / "model").exists()
    assert contents(RUN / "checkpoints") == saves
    before = contents()
    assert train(home, resume=True) is None and contents() == before


@on_ranks(1)
def test_a_run_inside_its_data_resumes_but_not_with_another_model(home):
    os.environ["DOMINO_TRITON_CACHE"] = str(home / "data/cache")
    out = {"out": "data/run"}
    shutil.copytree(home / "base", home / "data/a model")
    train(home, **out)
    assert "after step 2" in train(home, resume=True, steps=3, **out)
    config = json.loads(Path("base/config.json").read_text())
    for change, message in (
        ({"rope_parameters": {"rope_theta": 9.0}}, "rope"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
    ):
        write(Path("base/config.json"), json.dumps(config | change))
        with pytest.raises(ValueError, match=f"--model differs from that of .*: {message}"):
            train(home, resume=True, steps=4, **out)


@on_ranks(2)
def test_epochs_show_each_example_that_often_and_the_loss_is_transformers(home):
    def next_inputs(self, real=Worker.next_inputs):
        batches, key = real(self)
        seen.extend(
            bytes(row[(row > 0) & (row < 256)].tolist())
            for row in batches[:, 0].flatten(0, 1)
            if row.any()
        )
        return batches, key

    seen = []
    Worker.next_inputs = next_inputs
    train(home, epochs=1, tp=1, dp=2, batch=4, lr=0, eval_data=["held.jsonl"], overlap_check=False)
    torch.distributed.barrier()
    train(home, resume=True, epochs=2, batch=5)
    both = gathered(seen)
    assert sorted(both[0] + both[1]) == sorted(
        (pair["prompt"] + pair["completion"]).encode() for pair in PAIRS * 2
    )
    assert metrics(RUN, "step") == [1, 2, 3, 4, 5, 6] and not (RUN / "overlap").exists()
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    total = 0
    for pair in PAIRS:
        prompt = list(pair["prompt"].encode())
        rest = [*pair["completion"].encode(), 256]
        labels = torch.tensor([[-100] * len(prompt) + rest])
        total += model(
            torch.tensor([prompt + rest]), labels=labels, num_items_in_batch=1
        ).loss.item()
    assert metrics(RUN, "eval_loss")[-1] == pytest.approx(total / 30, rel=1e-4)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1] * 8),
        ("linear", [n / 8 for n in range(8, 0, -1)]),
        ("wsd", [1] * 6 + [2 / 3, 1 / 3]),
        ("cosine", [1, 0.9554, 0.8306, 0.6501, 0.4499, 0.2694, 0.1446, 0.1]),
    ],
)
def test_schedules(schedule, rates):
    assert [rate_factor(schedule, step, 2, 10) for step in range(1, 11)] == pytest.approx(
        [0.5, 1, *rates], abs=1e-4
    )


@on_ranks(2)
def test_no_error_of_the_overlap_check_ends_a_run_or_changes_it(home):
    def out_of_memory(step, *inputs):
        step(*inputs)
        raise torch.OutOfMemoryError("no room")

    train(home, steps=3, schedule="linear", lr=0.03, overlap_check=False, out="unchecked")
    tracing.cpu_timeline = lambda call: (call(), Timeline([]))[1]
    for out in "blind", "full":
        shown = train(home, steps=3, schedule="linear", lr=0.03, out=out)
        assert rank() or "overlap  not available" in shown
        assert metrics(Path(out)) == metrics(Path("unchecked"))
        overlap_check.measure_overlap = out_of_memory
    assert metrics(Path("full"), "lr") == pytest.approx([0.03, 0.02, 0.01])


@on_ranks(2)
def test_a_rank_that_fails_alone_inside_the_check_says_why_and_does_not_hang(home):
    def measure(step, *inputs):
        if rank():
            raise torch.OutOfMemoryError("no room")
        while not (home / "told").exists():  # As if inside a collective.
            time.sleep(0.01)
        os._exit(0)

    overlap_check.measure_overlap = measure
    diagnoses.GRACE = 0.2
    with pytest.raises(MemoryError, match="out of memory; try"):
        train(home)
    (home / "told").touch()
    os._exit(0)


@on_ranks(1)
def test_a_users_text_stays_text(home):
    warnings.simplefilter("ignore")
    os.rename(home / "base", home / "a\x1b[2J")
    shown = train(home, model="a\x1b[2J", out="b\x1b]0;c\a")
    assert "\x1b" not in shown and r"a\x1b[2J" in shown and r"b\x1b]0;c\x07" in shown
