"""How the command fits a job to cards: `fit`, `train`'s own choice, and the flags that it needs."""

import json
import os
import re
import shlex
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bench import fits
from domino_triton.cli import app, verify
from domino_triton.cli.trial import Trial
from domino_triton.cluster.start import init
from domino_triton.data.packing import pack
from domino_triton.models.configs import load_config
from domino_triton.run import machine
from domino_triton.run.job import lay_out, prepare, search_for
from domino_triton.run.machine import GIB, described_machine
from domino_triton.run.overrides import as_toml, read_overrides
from domino_triton.run.settings import Settings, combine, read_toml
from domino_triton.run.sources import RunSources
from domino_triton.training.unpack import export_checkpoint
from tests.command import metrics
from tests.jobs import train
from tests.nf4 import in_bitsandbytes, nf4
from tests.nf4 import rounded as nf4_values
from tests.ranks import on_ranks, rank
from tests.records import BYTES
from tests.reference import reference_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SHORT = "--model llama3-8b --set num_hidden_layers=8 --seq 8192"


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """In this process, on a machine with no card, for commands that start no rank."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(app, "preload", lambda *modules: None)
    monkeypatch.setattr(app, "launch", lambda *arguments: pytest.fail("ranks were started"))

    def call(line):
        monkeypatch.setattr(sys, "argv", ["domino-triton", *shlex.split(line)])
        with pytest.raises(SystemExit) as end:
            app.main()
        return end.value.code, "".join(capsys.readouterr())

    return call


def save_base(folder, **changes):
    reference = reference_model("llama", vocab_size=257, **changes)
    reference.save_pretrained(folder)
    for name, contents in BYTES.items():
        (folder / name).write_bytes(contents)
    return {"model": str(folder), "data": (__file__,), "batch": 2, "steps": 4}


# --set


def test_overrides_are_read_alike_from_flags_and_files_and_saved_whole(tmp_path):
    given = ["a=1", "b=False", "c=null", "d=gelu", 'e={"f": null}', "g='12'", "h=[1, 2]", "i=1e-5"]
    want = {"a": 1, "b": False, "c": None, "d": "gelu", "e": {"f": None}, "g": "12"}
    want |= {"h": [1, 2], "i": 1e-5}
    assert read_overrides(given, "--set") == want == read_overrides(as_toml(want), "set")
    file = tmp_path / "run.toml"
    file.write_text(combine({"set": given}, None).to_toml())
    assert read_toml(file)["set"] == want
    assert combine({"set": ["a=2", "z=3"]}, file).set == want | {"a": 2, "z": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --set max_position_embedings=64", "max_position_embedings=64 is not a setting"),
        ("train --set rope_theta", "--set rope_theta is not NAME=VALUE"),
        ("train --set rope_theta=NaN", "is not a value of JSON"),
        ("train --set dtype=float16", "use --dtype"),
        ("train --set 'rope_parameters={factor: 4'", "is not valid JSON"),
        (
            """train --set 'rope_parameters={"betafast": 9}'""",
            "betafast",
        ),
        ("verify tiny --set hiden_size=64", "hiden_size=64 is not a setting"),
        ("train --quantize nf4", "it needs --lora"),
        ("train --quantize nf4 --lora 4 --shard-weights", "does not work with --shard-weights"),
        ("train --partial-sums fp8", "tp is 1"),
        ("train --card-memory 24", "are for runs on GPUs"),
        ("overlap --quantize nf4", "it needs --lora"),
        ("fit", "this machine has no GPU"),
        ("fit --card-memory 24 --cards 4 --tp 3", "is not the 4 card(s)"),
        ("fit --card-memory 24 --link wifi", "the presets are"),
    ],
)
def test_bad_flags_get_one_line(command, line, message):
    status, shown = command(line)
    assert status == 1 and message in shown and shown.count("\n") == 1


@pytest.mark.slow
@on_ranks(1)
def test_yarn_is_trained_as_in_transformers_and_holds_through_a_resume_and_the_export(tmp_path):
    flags = save_base(tmp_path / "base", max_position_embeddings=16) | {"seq": 64, "lr": 0.0}
    assignments = ["max_position_embeddings=64", f"rope_parameters={json.dumps(YARN)}"]
    out = tmp_path / "run"
    train(**flags | {"steps": 1}, set=assignments, out=str(out))
    train(resume=True, steps=2, out=str(out))

    exported = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    assert exported.config.rope_parameters.items() >= YARN.items()
    assert exported.config.max_position_embeddings == 64
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    job = prepare(combine({"resume": True, "out": str(out), "device": "cpu"}, None))
    for step, loss in enumerate(metrics(out)):
        samples = pack(job.data, 64, 0).batch(range(2 * step, 2 * step + 2), 2)
        ids, positions, labels = torch.from_numpy(samples)
        theirs, without = (
            model(ids, position_ids=positions, labels=labels, use_cache=False).loss.item()
            for model in (exported, plain)
        )
        assert loss == pytest.approx(theirs, rel=1e-5) and loss != pytest.approx(without, rel=1e-4)

    with pytest.raises(ValueError, match="max_position_embeddings is 64 there, and 128 here"):
        train(resume=True, steps=3, set=["max_position_embeddings=128"], out=str(out))
    trial = Trial.of(flags["model"], 1, None, None, 2, 64, assignments=assignments)
    assert verify.compare(trial, "float32", "off", "cpu", False) == 0


# --quantize, --offload and --partial-sums


@pytest.mark.slow
@on_ranks(2)
def test_qlora_resumes_at_another_split_with_offloading_and_exports_its_merge(tmp_path):
    if rank() == 0:
        save_base(tmp_path / "base")
    init(device="cpu")
    torch.distributed.barrier()
    flags = {"model": str(tmp_path / "base"), "data": (__file__,), "batch": 2, "seq": 32}
    flags |= {"lora": 4, "quantize": "nf4", "lr": 0.01, "warmup": 0, "schedule": "constant"}
    flags |= {"overlap_check": False}
    whole, halves, rounded = (tmp_path / name for name in ("whole", "halves", "rounded"))
    assert "over nf4 weights" in train(**flags, steps=4, tp=2, out=str(whole)) or rank()
    train(**flags, steps=2, tp=2, out=str(halves))
    train(resume=True, steps=4, tp=1, offload="both", out=str(halves), overlap_check=False)
    assert metrics(halves) == pytest.approx(metrics(whole), rel=1e-5)
    train(**flags, steps=1, tp=2, partial_sums="fp8", out=str(rounded))
    assert 1e-6 < abs(metrics(rounded)[0] / metrics(whole)[0] - 1) < 2e-2
    trial = Trial.of(flags["model"], 2, None, None, 2, 16, quantize="nf4", offload="activations")
    assert verify.compare(trial, "float32", "off", "cpu", False) == 0
    if rank():
        return

    export_checkpoint(halves, tmp_path / "merged", torch.float32)
    module = "model.layers.1.mlp.down_proj"
    base = load_file(tmp_path / "base/model.safetensors")[f"{module}.weight"]
    base = nf4_values(base, double=True)
    adapter = load_file(halves / "model/adapter_model.safetensors")
    a, b = (adapter[f"base_model.model.{module}.lora_{side}.weight"] for side in "AB")
    merged = load_file(tmp_path / "merged/model.safetensors")[f"{module}.weight"]
    assert b.any() and torch.allclose(merged, base + 2 * b @ a, atol=1e-6)


@pytest.mark.slow
@on_ranks(1)
def test_a_model_that_is_stored_in_nf4_needs_no_flag(tmp_path):
    flags = save_base(tmp_path / "base", intermediate_size=64) | {"seq": 32}
    flags |= {"lr": 0.01, "warmup": 0, "schedule": "constant"}
    folder = tmp_path / "in nf4"
    in_bitsandbytes(flags["model"], nf4(bnb_4bit_compute_dtype=torch.bfloat16)).save_pretrained(
        folder
    )
    for name, contents in BYTES.items():
        (folder / name).write_bytes(contents)
    stored = flags | {"model": str(folder)}
    with pytest.raises(ValueError, match="which is in nf4, has frozen layers"):
        train(**stored, out=str(tmp_path / "none"))

    whole, halves = (tmp_path / name for name in ("whole", "halves"))
    train(**stored, lora=4, out=str(whole))
    train(**stored | {"steps": 2}, lora=4, out=str(halves))
    train(resume=True, steps=4, out=str(halves))
    assert metrics(halves) == metrics(whole)
    trial = Trial.of(str(folder), 1, None, None, 2, 16)
    assert verify.compare(trial, "float32", "off", "cpu", False) == 0


# The search


def search_on(cards, card_gib, host_gib=None, **flags):
    sources = RunSources(combine({"dry_run": True} | flags, None))
    described = described_machine(cards, card_gib, host_gib)
    return search_for(sources, lay_out(sources, described), described, [])


@pytest.mark.slow
def test_the_search_skips_no_layout_that_fits_and_is_faster():
    flags = {"model": "llama3-8b", "set": {"num_hidden_layers": 6}, "seq": 8192, "batch": 4}
    search = search_on(2, 80, **flags, dp=2, offload="off")
    every = sorted(search._layouts, key=search.seconds)
    needs = {layout: search.need(layout).card for layout in every}
    assert len(every) == 8 and len(set(needs.values())) == 8
    for layout, need in needs.items():
        assert max(bound.card for bound in search._bounds(layout)) <= need + 2**20
        smaller = replace(search, machine=replace(search.machine, card_bytes=need + 2**20))
        assert next(smaller.fitting()) == next(
            each for each in every if needs[each] <= need + 2**20
        )


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["off", "activations"])
def test_a_few_layers_foretell_all_of_them(offload):
    flags = {"model": "llama3.2-1b", "tp": 2, "seq": 2048, "batch": 1, "recompute": "sublayers"}
    search = search_on(1, 80, **flags, offload=offload)
    need = search.need(search.given)
    assert search.estimator._in_passes.cache_info().currsize == 3
    counted = search.estimator.need_in_full(search.given)
    assert need.tensors == pytest.approx(counted.tensors, rel=0.01)
    assert need.host == pytest.approx(counted.host, abs=2**27)


@pytest.mark.slow
def test_fit_lists_the_fastest_first_and_its_command_fits(command):
    status, shown = command(f"fit {SHORT} --cards 2 --card-memory 24 --host-memory 64 --show 3")
    lines = shown.splitlines()
    rows = [line.split() for line in lines[4:7]]
    seconds = [float(row[-1]) for row in rows]
    assert status == 0 and seconds == sorted(seconds) and "were not measured" in shown
    assert all(float(row[-3]) <= 24 and float(row[-2]) <= 64 for row in rows)

    again = lines[-1].removeprefix("domino-triton ") + " --dry-run --card-memory"
    assert f"takes about {rows[0][-3]} of a card's 24.0 GiB" in command(f"{again} 24")[1]
    assert "does not fit" in command(f"{again} 6")[1]


@pytest.mark.slow
def test_a_pair_counts_as_two_sequences_and_a_reward_model_has_no_logits(command):
    def memory(flags):
        status, shown = command(
            f"train --dry-run --model llama3.2-1b --set num_hidden_layers=2 {flags}"
        )
        assert not status, shown
        return {use: float(size) for use, size in re.findall(r"  (\w+) +([\d.]+) GiB", shown)}

    plain = memory("--batch 8")
    assert memory("--batch 4 --objective dpo") == plain
    reward = memory("--batch 4 --objective reward")
    assert reward["logits"] == 0 < plain["logits"] and reward["weights"] == plain["weights"]
    _, shown = command("fit --objective reward --lora 4 --card-memory 24")
    assert re.search(r"domino-triton train --objective reward --lora 4 --tp 1 .* 8\n", shown)


def test_where_nothing_fits_each_suggestion_does(command):
    line = f"fit {SHORT} --card-memory 16 --host-memory 8 --show 1"
    status, shown = command(line)
    assert status == 1 and "does not fit" in shown
    ways = shown.partition("it would fit ")[2].strip().split("; or ")
    assert "with --lora 16" in ways
    for way in ways:
        flags = way.removeprefix("with ")
        if not flags.startswith("--"):
            (number,) = re.findall(r"[\d.]+", way)
            names = {"host": "--host-memory", "such": "--cards", "cards of": "--card-memory"}
            flags = f"{next(flag for word, flag in names.items() if word in way)} {number}"
        assert command(f"{line} {flags}")[0] == 0, way


def test_a_job_that_cannot_fit_is_refused_before_any_weights_are_fetched(tmp_path, monkeypatch):
    def download(name, allow_patterns, **options):
        asked.update(allow_patterns)
        return tmp_path / "hub"

    asked = set()
    load_config("llama3-8b", num_hidden_layers=2).save_pretrained(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    flags = {"model": "org/large", "out": str(tmp_path / "run"), "offload": "off", "batch": 1}
    with pytest.raises(MemoryError, match=r"does not fit.*it would fit with .*--offload optimizer"):
        prepare(combine(flags, None), described_machine(1, 16))
    assert asked == {"config.json"} and not (tmp_path / "run").exists()


def test_train_chooses_only_what_is_open_and_leaves_it_open_for_a_resume(tmp_path, monkeypatch):
    def prepared(cards, card_gib, **more):
        return prepare(combine(flags | more, None), described_machine(cards, card_gib, 512))

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    flags = {"model": "llama3-8b", "set": {"num_hidden_layers": 2}, "seq": 4096, "batch": 2}
    flags |= {"data": (__file__,), "out": str(tmp_path)}
    assert prepared(2, 80).layout.as_flags() == "--tp 1 --dp 1 --micro-batch 2"
    job = prepared(2, 22, recompute="off")
    assert job.layout.ranks == 2 and job.layout.recompute == "off" and "fits with" in job.fit[0]
    saved = tomllib.loads(job.settings.to_toml())
    assert not saved.keys() & {"tp", "micro_batch", "shard_weights"} and saved["offload"] == "auto"
    assert prepared(2, 22, tp=1).layout.offloads_optimizer

    # It has no room for the margins, and may yet run.
    need = search_on(1, 80, **flags, micro_batch=1, recompute="sublayers", offload="off")
    tight = need.need(next(need.fitting())).tensors / GIB + 0.5
    assert "may not fit" in prepared(1, tight, offload="off").fit[0]


def test_a_run_of_an_earlier_release_leaves_nothing_open():
    out = Path(__file__).parent / "earlier_runs" / "f7c3877-text"
    settings = combine({"resume": True, "out": str(out)}, None)
    choices = ("tp", "micro_batch", "recompute", "offload", "shard_weights")
    assert [getattr(settings, name) for name in choices] == [1, 2, "off", "off", False]


# On the card


@pytest.mark.softcard
@on_ranks(2)
def test_ranks_with_unlike_cards_all_plan_for_the_smallest():
    os.environ["SOFTCARD_CARDS"] = "2"
    machine._free_bytes = lambda device: (30 - 10 * rank()) * GIB
    found = machine.machine_for(Settings())
    assert (found.cards, found.card_bytes) == (2, 20 * GIB)


@pytest.mark.softcard
@pytest.mark.parametrize(
    ("name", "card_gib", "seq", "chosen"),
    [
        ("70b-qlora-on-two", 5.5, 2048, "--tp 2"),
        ("70b", 5.75, 4096, "--offload optimizer"),
    ],
)
@on_ranks(1)
def test_a_few_layers_of_the_benchmarks_jobs_fit_a_smaller_card(name, card_gib, seq, chosen):
    job = fits.JOBS[name]
    overrides = job.flags.get("set", {}) | {"num_hidden_layers": 2}
    job = replace(job, flags=job.flags | {"set": overrides, "seq": seq}, card_gib=card_gib)
    os.environ.update(fits.card_settings(job))
    without_launcher = {key: value for key, value in os.environ.items() if key != "RANK"}
    with patch.dict(os.environ, without_launcher, clear=True):
        result = fits.run_first_rank(job)
    print(result)
    assert chosen in result["layout"]
    assert result["dry_run_over_peak"] == pytest.approx(1, abs=0.05)
