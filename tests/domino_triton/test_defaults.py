"""What `train` does with the user's data and no other flag, and what it logs."""

import datetime
import json
import os
import shutil
import struct
import sys
from pathlib import Path

import pytest

from domino_triton.run import sources, trackers
from domino_triton.run.job import prepare
from domino_triton.run.settings import Settings, combine
from domino_triton.run.worker import Worker
from tests.command import metrics
from tests.jobs import train
from tests.ranks import on_ranks
from tests.records import BYTES, lines, reply, user, write
from tests.reference import reference_model

RUN = Path("run")


@pytest.fixture
def home(tmp_path):
    model = reference_model(
        "llama", vocab_size=257, num_hidden_layers=1, max_position_embeddings=512
    )
    model.save_pretrained(tmp_path / "base")
    for name, data in BYTES.items():
        write(tmp_path / "base" / name, data)
    write(
        tmp_path / "a.jsonl",
        lines(*({"prompt": f"{n:02}?", "completion": "x" * 10 * n} for n in range(1, 21))),
    )
    return tmp_path


@on_ranks(1)
def test_a_run_is_one_epoch_on_sequences_that_cut_nothing_and_counts_its_real_tokens(home):
    def next_inputs(self, real=Worker.next_inputs):
        batches, key = real(self)
        seen.append(batches[:, 0].flatten().tolist())
        return batches, key

    os.chdir(home)
    seen = []
    Worker.next_inputs = next_inputs
    assert "batch    8 x 256 tokens, 2 step(s)" in train(model="base", data=["a.jsonl"])
    text = bytes(token % 256 or 10 for step in seen for token in step if token)
    assert sorted(text.split()) == [b"%02d?" % n + b"x" * 10 * n for n in range(1, 21)]
    assert metrics(RUN, "tokens") == [sum(map(bool, step)) for step in seen]


def test_the_default_length_fits_held_out_examples_too_and_never_cuts(home, monkeypatch):
    monkeypatch.chdir(home)
    flags = {"model": "base", "data": ("a.jsonl",), "eval_data": ("b.jsonl",), "device": "cpu"}
    write(home / "b.jsonl", lines({"prompt": "a", "completion": "b" * 300}, {"text": "c" * 900}))
    assert prepare(Settings(**flags)).layout.seq == 384
    write(home / "b.jsonl", lines({"prompt": "a", "completion": "b" * 600}))
    with pytest.raises(
        ValueError, match=r"in --eval-data has 602 tokens.* 512 positions.* give --seq 512 to cut"
    ):
        prepare(Settings(**flags))
    with pytest.warns(match="1 cut at the sequence's end"):
        prepare(Settings(**flags, seq=512))


def test_a_model_with_an_adapter_beside_it_is_not_trained_without_it(home):
    write(home / "base/adapter_config.json", "{}")
    with pytest.raises(ValueError, match="holds an adapter beside its model"):
        prepare(Settings(model=str(home / "base"), data=(str(home / "a.jsonl"),), device="cpu"))


@on_ranks(1)
def test_a_template_with_todays_date_resumes_on_another_day(home):
    class Tomorrow(datetime.date):
        today = classmethod(lambda cls: today + datetime.timedelta(1))

    os.chdir(home)
    today = datetime.date.today()
    os.environ["DOMINO_TRITON_CACHE"] = "cache"
    dated = (
        "{{ strftime_now('%d %b %Y') }}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    write(home / "dated.jinja", dated)
    write(home / "chats.jsonl", lines({"messages": [user("q"), reply("a")]}))
    flags = {"model": "base", "data": ["chats.jsonl"], "chat_template": "dated.jinja"}
    job = prepare(combine(flags | {"device": "cpu"}, None))
    first = bytes(~token for token in job.data.document(0)[:11].tolist()).decode()
    assert first == datetime.date.fromisoformat(job.settings.template_date).strftime("%d %b %Y")
    train(**flags)
    shutil.rmtree("cache")
    sources.datetime = type("module", (), {"date": Tomorrow})
    assert "resume   after step 1\n" in train(resume=True, epochs=2)
    assert (RUN / "model/chat_template.jinja").read_text() == dated
    assert (
        prepare(combine(flags | {"device": "cpu", "out": "new"}, None)).data.fingerprint
        != job.data.fingerprint
    )


@on_ranks(2)
def test_a_mix_trains_in_its_shares_and_resumes_at_another_layout(home):
    os.chdir(home)
    write(home / "b.txt", "y" * 100)
    flags = {
        "model": "base",
        "data": ["a.jsonl", "b.txt"],
        "data_weights": [3, 1],
        "batch": 4,
        "schedule": "constant",
    }
    shown = train(**flags, steps=3, tp=2, out="whole", overlap_check=False)
    assert os.environ["RANK"] == "1" or "mix      25.0% " in shown
    train(**flags, steps=1, dp=2, tp=1, overlap_check=False)
    train(resume=True, steps=3, tp=2)
    assert metrics(RUN) == pytest.approx(metrics(Path("whole")), rel=1e-4)
    with pytest.raises(ValueError, match=r"--data, or its weights.* differs"):
        train(resume=True, steps=4, data_weights=[1, 1])


def wandb_history(folder):
    """The rows in the client's own logs: blocks of 32 KiB of records, each cut into pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("offline-run-*/*.wandb")):
        data = file.read_bytes()
        at = 7
        pieces = b""
        while at < len(data):
            if -at % 2**15 in range(1, 7):
                at += -at % 2**15
            size, kind = struct.unpack_from("<HB", data, at + 4)
            pieces = pieces + data[at + 7 : at + 7 + size]
            at = at + 7 + size
            if kind in (1, 4):  # whole, or the last piece
                items = Record.FromString(pieces).history.item
                pieces = b""
                if items:
                    yield (
                        file.stem,
                        {
                            item.key or "/".join(item.nested_key): json.loads(item.value_json)
                            for item in items
                        },
                    )


@pytest.mark.slow
@on_ranks(1)
def test_wandb_and_mlflow_get_the_numbers_as_one_run_across_a_resume(home):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        del os.environ[name]
    os.environ.update(
        HOME=str(home), WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"
    )
    os.chdir(home)
    with pytest.raises(ValueError, match=r"--wandb cannot start: you are not logged in"):
        trackers.check_trackers(Settings(wandb=True), connect=True)
    os.environ["WANDB_MODE"] = "offline"
    trackers.check_trackers(Settings(wandb=True, mlflow=True), connect=True)
    write(home / "b.txt", "held out")
    sys.argv += ["--token", "hf_secret"]
    flags = {
        "wandb": True,
        "mlflow": True,
        "token": "hf_secret",
        "eval_data": ["b.txt"],
        "batch": 1,
    }
    train(model="base", data=["a.jsonl"], steps=2, **flags)
    train(resume=True, steps=3)

    names, rows = zip(*wandb_history(RUN / "wandb"), strict=True)
    assert len(set(names)) == 1
    assert [(r["step"], r["loss"]) for r in rows if "loss" in r] == [*enumerate(metrics(RUN), 1)]
    assert [row["eval_loss"] for row in rows if "eval_loss" in row] == metrics(RUN, "eval_loss")[1:]
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{home}/run/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("domino-triton").experiment_id])
    assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")] == [
        *enumerate(metrics(RUN), 1)
    ]
    assert run.data.params["batch"] == "1" and run.info.status == "FINISHED"
    assert not [
        path for path in home.rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()
    ]
    assert not Path("mlruns").exists()

    # This process keeps the first one's database open.
    shutil.copytree(RUN, "other", symlinks=True)
    train(model="base", data=["a.jsonl"], steps=1, overwrite=True, out="other", **flags)
    assert Path("other/wandb/run-id.txt").read_text() not in names[0]
    assert Path("other/mlflow/run-id.txt").read_text() != run.info.run_id
