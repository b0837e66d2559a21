"""The other commands, and what every command refuses."""

import json
import re
import sys

import huggingface_hub
import pytest
import torch
import transformers

import domino_triton as dt
from domino_triton.cli import app, verify
from domino_triton.cli.trial import Trial
from domino_triton.planning.accumulator import GradientAccumulator
from domino_triton.run import job, loop, machine
from domino_triton.run.settings import Settings, combine, read_toml
from domino_triton.scheduler.collectives import Collectives
from domino_triton.scheduler.emulated import emulate
from domino_triton.scheduler.links import PRESETS
from domino_triton.sharding.ranks import Ranks
from tests.command import run
from tests.ranks import mesh, on_ranks, rank, run_forked
from tests.records import BYTES, lines, write
from tests.reference import config_of, reference_model


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """In this process, for commands that end before any rank starts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "_free_bytes", lambda device: 80 * 2**30)
    monkeypatch.setattr(app, "preload", lambda *modules: None)
    monkeypatch.setattr(app, "launch", lambda *arguments: pytest.fail("ranks were started"))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["domino-triton", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            app.main()
        return end.value.code, *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data a.txt missing.txt", "data file missing.txt does not exist"),
        ("train --tp 9", "tp=9 is more than this model's 8 heads; use tp <= 8"),
        (
            "train --tp 2",
            "2 ranks need 2 GPUs, and this machine has 1; use fewer ranks, or --share-gpu",
        ),
        ("train --model ./no/such/folder", "is not a folder, a preset"),
        ("train --seq 4096", "--seq 4096 is more than this model's 2048 positions"),
        ("train --batch 0", "--batch 0 must be a number of at least 1"),
        ("train --lr nan", "--lr nan must be"),
        ("train --dtype int8", "--dtype int8 is not one of"),
        ("train --config a.txt", "a.txt is not valid TOML"),
        ("train --out old", "old already holds a run; add --resume or --overwrite"),
        ("train --out theirs --resume", "theirs has no settings.toml of a run's"),
        ("train --out theirs --overwrite", "theirs has no settings.toml of a run's"),
        ("train --steps 5 --epochs 1", "--steps and --epochs both"),
        ("train --precision fp4", "--precision fp4 is not one of 'auto', 'bf16' or 'fp8'"),
        ("train --precision bf16 --dtype float16", "--precision bf16 contradicts --dtype float16"),
        (
            "train --model qwen3-30b-a3b --selection-bias-rate 0.001",
            "--selection-bias-rate needs routers with a selection bias",
        ),
        ("train --whole-experts", "--whole-experts needs a model with experts"),
        ("train --epochs 1e308", "--epochs 1e+308 must be a number of at most 1,000,000,000"),
        ("train --timeout 1e300", "--timeout 1e+300 must be a number of at most"),
        ("train --chunks 100000", "--chunks 100000 must be a number of at most 256"),
        ("verify tiny --chunks 100000", "chunks=100000 is over the limit of 256"),
        (
            "train --data a.txt long.jsonl --data-weights 1",
            "--data-weights has 1 number(s), and --data 2 name(s)",
        ),
        (
            "train --data a.txt long.jsonl --data-weights 1 0",
            "--data-weights must be numbers above 0",
        ),
        ("train --data a.txt --eval-data a.txt", "all of --data a.txt is in --eval-data too"),
        (
            "train --template-date 2026-01-31",
            "--template-date needs a chat template that prints the date",
        ),
        ("train --epochs 0", "--epochs 0 must be"),
        (
            "train --schedule step",
            "--schedule step is not one of 'cosine', 'linear', 'constant' or 'wsd'",
        ),
        ("train --revision v2", "--revision v2 needs a model on the hub, and tiny is a preset"),
        (
            "train --model old --revision v2",
            "revision 'v2' needs a model on the hub, and old is a folder",
        ),
        ("train --chat-template missing.jinja", "--chat-template missing.jinja does not exist"),
        ("train --chat-template old", "--chat-template old has no chat template"),
        ("train --data a.txt --text-column body", "a.txt has no columns"),
        ("train --data long.jsonl --seq 4", "nothing is left to train on"),
        ("data --data bad.jsonl", "bad.jsonl, line 2"),
        ("train --out old --overwrite --data old/metrics.jsonl", "would be replaced"),
        ("train --out old --overwrite --data bad.jsonl", "bad.jsonl, line 2"),
        ("overlap --link wifi", "the presets are nvlink-ring"),
        ("verify tiny --layers 4", "--layers 4 is more than this model's 3 layers"),
        ("export old new", "old holds no checkpoint"),
        ("export old old", "old is not empty"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(
    command, arguments, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    files = {
        "a.txt": "some text",
        "bad.jsonl": '{"text": "a"}\n{oops}',
        "old/metrics.jsonl": "kept",
    }
    files |= {
        "old/settings.toml": Settings().to_toml(),
        "long.jsonl": lines({"prompt": "abcd", "completion": "e"}),
    }
    files |= {
        "theirs/settings.toml": "version = 1",
        "theirs/model/config.json": "{}",
        "theirs/checkpoints/a.pt": "a",
    }
    for name, text in files.items():
        write(tmp_path / name, text)
    status, _, errors = command(*arguments.split())
    assert status == 1
    assert errors.startswith("error: ")
    assert errors.count("\n") == 1
    assert message in errors
    assert all((tmp_path / name).read_text() == text for name, text in files.items())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "train --model org/rewards --tp 2 --data missing.txt",
        "train --model org/rewards --dry-run",
        "verify org/rewards",
        "overlap --model org/rewards",
    ],
)
def test_a_classifier_is_refused_by_its_config_alone(command, arguments, tmp_path, monkeypatch):
    def download(name, allow_patterns, **options):
        asked.update(allow_patterns)
        return tmp_path / "hub"

    asked = set()
    config = reference_model("llama").config
    config.architectures = ["LlamaForSequenceClassification"]
    config.save_pretrained(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("domino_triton.cli.overlap.launch", app.launch)
    status, _, errors = command(*arguments.split())
    assert status == 1
    assert errors == (
        "error: org/rewards is a LlamaForSequenceClassification, and this needs a language model; "
        "train it with --objective reward, or with dt.Trainer\n"
    )
    assert asked == {"config.json"}
    assert [path.name for path in tmp_path.iterdir()] == ["hub"]


def test_a_classifiers_checkpoint_is_exported(command, tmp_path):
    config = reference_model("llama", num_labels=3).config
    reference = transformers.AutoModelForSequenceClassification.from_config(config)
    reference.save_pretrained(tmp_path / "base")
    save_a_checkpoint(tmp_path=tmp_path)
    assert command("export", "saves", "out")[0] == 0
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), reference.state_dict(), rtol=0, atol=0)


@on_ranks(1)
def save_a_checkpoint(tmp_path):
    model = dt.from_pretrained(tmp_path / "base", mesh(1), dtype=torch.float32)
    dt.save_checkpoint(tmp_path / "saves", model, dt.ShardedOptimizer(model))


@pytest.mark.parametrize("arguments", ["", "train --nope", "train --steps x", "verify tiny --tp 0"])
def test_a_command_line_that_does_not_parse_exits_with_2(command, arguments):
    assert command(*arguments.split())[0] == 2


def test_a_users_text_stays_text(command):
    assert (
        command("train", "--data", "a\n\x1b[2J[red].txt")[2]
        == "error: data file a \\x1b[2J[red].txt does not exist\n"
    )


def test_data_counts_and_shows_what_is_trained_on(command, tmp_path):
    pairs = [
        ("2+2=\x1b[2J", "4"),
        ("[red]9+9=", "eighteen"),
        ("a prompt that is far too long", "x"),
    ]
    write(
        tmp_path / "a.jsonl",
        lines(*({"prompt": prompt, "completion": rest} for prompt, rest in pairs)),
    )
    status, shown, warned = command("data", "--data", "a.jsonl", "--seq", 12, "--show", 2)
    assert warned.startswith("warning: 2 of the 3 example(s) in --data are longer than --seq 12")
    assert status == 0
    assert shown.splitlines() == [
        "documents  3: 3 example(s), 0 of plain text",
        "tokens     59",
        "lengths    shortest 10, median 18, 99th percentile 31, longest 31",
        "rows       2 of 12 tokens in an epoch, 91.7% filled",
        "learnt     8.5% of the tokens (5)",
        "cut        62.7% of the tokens (37): 1 example(s) lose their end, 1 are left out",
        "",
        "document 1: 10 tokens",
        r"  context  '2+2=\x1b[2J'",
        "  learnt   '4<|endoftext|>'",
        "",
        "document 2: 18 tokens",
        "  context  '[red]9+9='",
        "  learnt   'eig'",
        "  cut      'hteen<|endoftext|>'",
    ]


def test_data_shows_the_samples_that_train_makes(command, tmp_path):
    write(tmp_path / "a.jsonl", lines({"prompt": "a", "completion": "b" * 200}))
    write(tmp_path / "b.txt", "c" * 600)
    shown = command(
        "data", "--data", "a.jsonl", "b.txt", "--data-weights", 0.5, 0.5, "--device", "cpu"
    )[1]
    assert "6 of 256 tokens in an epoch" in shown
    assert "mix        50.0% a.jsonl, seen 3 time(s)" in shown
    assert "x 256" in command("train", "--data", "a.jsonl", "--device", "cpu", "--dry-run")[1]


def test_a_revision_and_a_token_reach_the_hub_and_the_token_is_kept_nowhere(tmp_path, monkeypatch):
    def download(name, allow_patterns, revision, token):
        asked.add((name, revision, token))
        if name == "org/gated":
            raise PermissionError(f"401 for Bearer {token}")
        return tmp_path

    asked = set()
    reference_model("gpt2", vocab_size=257).save_pretrained(tmp_path)
    for name, data in (BYTES | {"a.txt": b"some text"}).items():
        write(tmp_path / name, data)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    flags = {
        "revision": "v2",
        "token": "secret",
        "data": [str(tmp_path / "a.txt")],
        "out": str(tmp_path / "run"),
    }
    settings = job.prepare(
        combine(flags | {"model": "org/model", "tokenizer": "org/other"}, None)
    ).settings
    assert asked == {("org/model", "v2", "secret"), ("org/other", None, "secret")}
    assert 'revision = "v2"' in settings.to_toml()
    assert "secret" not in settings.to_toml() + repr(settings)
    alone = Ranks(Collectives(None), Collectives(None), torch.device("cpu"))
    asked.clear()
    dt.from_pretrained("org/model", alone, revision="v3", token="secret")
    assert asked == {("org/model", "v3", "secret")}
    with pytest.raises(FileNotFoundError, match=r"Bearer \*\*\*.*needs an access token"):
        dt.from_pretrained("org/gated", alone, token="secret")


def test_version_and_a_dry_run(command):
    assert command("--version")[:2] == (0, f"domino-triton {dt.__version__}\n")
    status, shown, _ = command("train", "--model", "llama3-70b", "--tp", 8, "--dp", 4, "--dry-run")
    assert status == 0
    assert shown.splitlines()[3].split() == [
        "0",
        "8",
        "1",
        "3584",
        "16032",
        "8,820,367,360",
    ]
    assert "masters and AdamW     24.65 GiB" in shown
    shown = command("train", "--model", "llama3.2-1b", "--lora", 16, "--dry-run")[1]
    assert "1,247,086,592" in shown
    assert "masters and AdamW      0.08 GiB" in shown  # 11,272,192 of them are trained.


def test_a_dry_run_shows_the_heads_of_each_kind_that_the_model_has(command, tmp_path):
    def table(**changes):
        config_of("qwen3_5_text", **changes).save_pretrained(tmp_path)
        status, shown, _ = command("train", "--model", tmp_path, "--tp", 2, "--dry-run")
        assert status == 0
        titles, *rows = (re.split(" {2,}", line.strip()) for line in shown.splitlines()[2:5])
        return dict(zip(titles, zip(*rows, strict=True), strict=True))

    both = table()
    assert (both["heads"], both["KV heads"]) == (("2", "2"), ("1", "1"))
    linear = table(layer_types=["linear_attention"] * 2)
    assert "heads" not in linear and "KV heads" not in linear
    for each in both, linear:
        assert (each["DeltaNet key heads"], each["value heads"]) == (("2", "1"), ("4", "2"))


def test_settings_survive_their_file_and_flags_win(tmp_path):
    settings = Settings(model='a "b"\\ \x7f\N{SNOWMAN}\n', data=("x", "y"), lr=1e-5, graph=False)
    file = tmp_path / "settings.toml"
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        file.write_text(settings.to_toml().replace("\n", "\r\n"), encoding)
        assert Settings(**read_toml(file)) == settings
    assert read_toml(write(tmp_path / "a.toml", 'out = "caf\xe9"'.encode("cp1252"))) == {
        "out": "caf\xe9"
    }
    resumed = combine({"resume": True, "out": str(tmp_path), "lr": 2.0}, None)
    assert (resumed.lr, resumed.data) == (2.0, ("x", "y"))
    file.write_text(Settings(steps=9, revision="v2").to_toml())
    resumed = combine({"resume": True, "out": str(tmp_path), "epochs": 2.0, "model": "other"}, None)
    assert (resumed.steps, resumed.epochs, resumed.revision) == (None, 2, None)
    for text, message in (
        ("data = 3", "must be a path or a list"),
        ("graph = 1", "must be of type bool"),
        ("stepz = 1", "'stepz' is not a setting"),
        ('steps = "9"', "must be of type int"),
        ("version = 2", "version 2"),
    ):
        file.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_toml(file)


@pytest.mark.slow
@on_ranks(1)
def test_training_names_ways_out_of_memory_and_refuses_the_emulated_link(tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    prepared = job.prepare(
        Settings(data=(str(tmp_path / "a.txt"),), out=str(tmp_path / "run"), device="cpu")
    )
    loop.Worker.step = lambda *inputs: torch.empty(2**50)
    with pytest.raises(MemoryError, match="--micro-batch 4, --recompute sublayers"):
        loop.train(prepared)
    torch.distributed.destroy_process_group()
    emulate(8, PRESETS["none"])
    with pytest.raises(RuntimeError, match="cannot train on the emulated back end"):
        loop.train(prepared)


@pytest.mark.slow
def test_two_chunks_hide_more_than_one(tmp_path):
    reports = []
    for chunks in 1, 2:
        shown = run_forked(
            "domino_triton",
            "overlap",
            "--chunks",
            chunks,
            "--device",
            "cpu",
            "--out",
            tmp_path,
            ranks=2,
        )
        reports.append(json.loads((tmp_path / "overlap.json").read_text()))
        assert "emulated link" in shown and "emulated link" in reports[-1]["link"]
    assert reports[1]["hidden_fraction"] >= reports[0]["hidden_fraction"] + 0.2
    assert "one chunk" in reports[0]["likely_cause"]
    assert reports[0]["nvml"]["power_w"].startswith("not available")
    names = {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    assert {
        "layers.2.mlp up [1]",
        "embedding forward reduce_scatter [0]",
        "head backward all_gather [1]",
    } <= names


@pytest.mark.gpu
@pytest.mark.real_gpu("it reads the profiler's kernels")
def test_a_replays_kernels_are_named_on_the_emulated_link(tmp_path):
    run("overlap", "--tp", 8, "--link", "pcie", "--chunks", 2, "--out", tmp_path)
    report = json.loads((tmp_path / "overlap.json").read_text())
    assert report["replayed"]
    assert report["link"] == "emulated link pcie"
    assert report["collective_ms"] > 0
    assert "layers.0.mlp forward" in {boundary["name"] for boundary in report["exposed_boundaries"]}
    names = {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    assert {"layers.0.mlp up [0]", "layers.2.attention backward all_gather [1]"} <= names


def test_verify_passes(tmp_path):
    reference_model("qwen3").save_pretrained(tmp_path)
    shown = run_forked(
        "domino_triton",
        "verify",
        tmp_path,
        "--layers",
        1,
        "--dtype",
        "bfloat16",
        "--share-gpu",
        ranks=3,
    )
    assert "1 layer(s)" in shown and "passed" in shown


@on_ranks(2)
def test_verify_fails_when_a_gradient_is_wrong():
    trials = [Trial.of("tiny", 2, None, 1, 2, 16, precision) for precision in ("auto", "fp8")]
    assert not any(verify.compare(trial, "float32", "off", "cpu", False) for trial in trials)
    sum_replicated = GradientAccumulator._sum_replicated
    GradientAccumulator._sum_replicated = lambda self, parameters: [
        op if n else type(op)(**vars(op) | {"run": lambda *shares: torch.cat(shares)})
        for n, op in enumerate(sum_replicated(self, parameters))
    ]
    assert [verify.compare(trial, "float32", "off", "cpu", False) for trial in trials] == [
        rank() == 0
    ] * 2
