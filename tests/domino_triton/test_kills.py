"""A kill leaves a folder that we write as the old one or the new, and the command repeatable."""

import os
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure

import domino_triton as dt
from domino_triton.models import export
from domino_triton.models.files.replacing import recover, recover_for_reading, replacing
from domino_triton.run.job import prepare
from domino_triton.run.run_folder import RunFolder
from domino_triton.run.settings import combine
from domino_triton.training.manifest import Manifest
from domino_triton.training.unpack import export_checkpoint
from tests.adapters import lora
from tests.command import metrics
from tests.domino_triton.test_exports import TEMPLATES, save_base, tokenizer_in
from tests.domino_triton.test_run_folder import PAIRS, RUN, train
from tests.kills import every_kill, forbid_links, leftovers, visible
from tests.ranks import mesh, on_ranks
from tests.records import lines, write

OLD = {
    "config.json": b"old",
    "a.bin": b"old",
    "gone.bin": b"old",
    "inner/gone": b"old",
    "mine.txt": b"mine",
}
NEW = {"config.json": b"new", "a.bin": b"new", "added.bin": b"new", "other/added": b"new"}


def replace(folder, files=NEW):
    with replacing(folder) as replacement:
        replacement.outdated.update(("gone.bin", "inner/gone", "never there"))
        for name, data in files.items():
            replacement.write(name, data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "working directory",
        "new",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("link", "no links")),
    ],
)
@on_ranks(1)
def test_a_replacement_is_all_or_nothing(kind, tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    folder = root if kind == "working directory" else root / "folder"
    old = {} if kind == "new" else OLD
    new = NEW if kind == "new" else NEW | {"mine.txt": b"mine"}
    for name, data in old.items():
        write(folder / name, data)
    given = folder
    if kind == "working directory":
        os.chdir(folder)
        given = Path()
    if kind == "link":  # with a file that is a link too, as in the hub's cache
        given = tmp_path / "link"
        given.symlink_to(folder)
        (folder / "a.bin").rename(tmp_path / "blob")
        (folder / "a.bin").symlink_to("../../blob")
    if kind == "no links":
        forbid_links(pytest.MonkeyPatch())

    seen = []
    for _ in every_kill(root, partial(replace, given)):
        if kind == "no links":
            assert visible(given) in (old, new) or "config.json" not in visible(given)
            recover_for_reading(given)
        state = visible(given)
        assert state in (old, new)
        assert kind != "new" or folder.exists() == bool(state)
        recover(given)
        assert visible(given) == state
        replace(given)
        assert visible(given) == new and not leftovers(root) and not (folder / "inner").exists()
        seen.append(state == new)
    assert seen == sorted(seen) and seen.count(False) > 5 and seen.count(True) > 1
    assert kind != "link" or (given.is_symlink() and (tmp_path / "blob").read_bytes() == b"old")


def test_writers_of_one_folder_take_turns_and_a_failure_changes_nothing(tmp_path):
    versions = [dict.fromkeys(NEW, bytes([number])) for number in range(4)]
    writers = [
        threading.Thread(target=replace, args=(tmp_path / "out", files)) for files in versions
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    before = visible(tmp_path / "out")
    assert before in versions
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "out") as replacement:
        replacement.write("a.bin", b"half")
        raise KeyboardInterrupt
    assert visible(tmp_path / "out") == before and not leftovers(tmp_path)


def variant(name, base, link):
    """A model that differs from the other variants in its weights, config and set of files."""
    model = dt.from_pretrained(base, link, **({"rms_norm_eps": 0.1} if name == "sharded" else {}))
    if name == "sharded":
        model.head.weight.data += 1
    if name.startswith("rank"):
        model.add_adapter(lora(r=int(name[-1])))
    if name == "single":
        del model.decoder.source.tokenizer_files["additional_chat_templates/tool_use.jinja"]

    def save(folder):
        export.FILE_BYTES = 150000 if name == "sharded" else 10**9
        model.save_pretrained(folder)

    return save


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("rank 2", "rank 4"),
        pytest.param("single", "sharded", marks=pytest.mark.slow),
        pytest.param("sharded", "rank 2", marks=pytest.mark.slow),
        pytest.param("rank 2", "single", marks=pytest.mark.slow),
    ],
)
@on_ranks(1)
def test_a_save_over_another_is_the_old_or_the_new(first, second, tmp_path):
    base = save_base(tmp_path / "base", TEMPLATES)
    folder = tmp_path / "root" / "out"
    save_first, save_second = (variant(name, base, mesh()) for name in (first, second))
    save_first(folder)
    save_second(tmp_path / "alone")
    for each in folder, tmp_path / "alone":
        write(each / "notes/mine.txt", "mine")
    old = visible(folder)
    new = visible(tmp_path / "alone")
    for number in every_kill(folder.parent, partial(save_second, folder)):
        assert visible(folder) in (old, new)
        if number % 8 == 0:
            assert tokenizer_in(folder).chat_template in (TEMPLATES, TEMPLATES["default"])
        save_second(folder)
        assert visible(folder) == new and not leftovers(folder.parent)
    assert number > 20


@pytest.mark.slow
@on_ranks(1)
def test_a_killed_checkpoint_or_export_command_can_be_repeated(tmp_path):
    model = dt.from_pretrained(save_base(tmp_path / "base", TEMPLATES), mesh())
    saves = tmp_path / "root" / "saves"

    def save(extra):
        dt.save_checkpoint(saves, model, extra=extra, keep=1)

    save("old")
    for _ in every_kill(saves.parent, partial(save, "new")):
        assert dt.load_checkpoint(saves, model) in ("old", "new")
        save("again")
        assert len(os.listdir(saves)) == 1

    export_checkpoint(saves, tmp_path / "whole", torch.float32)
    (tmp_path / "exports" / "empty").mkdir(parents=True)
    for folder in tmp_path / "exports" / "new", tmp_path / "exports" / "empty":
        command = partial(export_checkpoint, saves, folder, torch.float32)
        for _ in every_kill(folder.parent, command):
            assert visible(folder) in ({}, visible(tmp_path / "whole"))
            command()
            assert visible(folder) == visible(tmp_path / "whole") and not leftovers(folder.parent)
    save("later")
    with pytest.raises(ValueError, match="is not empty"):
        command()


def start_home(home):
    save_base(home / "base")
    write(home / "data/a.jsonl", lines(*PAIRS))


@pytest.mark.slow
@on_ranks(1)
def test_overwriting_a_run_is_all_or_nothing(tmp_path):
    start_home(tmp_path)
    train(tmp_path, save_every=1)
    for name in (
        "wandb/offline-run-1/files/log",
        "mlflow/mlflow.db",
        "wandb/mine.txt",
        "model/README.md",
    ):
        write(RUN / name, "log")
    (RUN / "wandb/latest-run").symlink_to("offline-run-1")
    flags = {
        "model": "base",
        "data": ["data"],
        "seq": 24,
        "batch": 2,
        "steps": 1,
        "device": "cpu",
        "overwrite": True,
    }
    settings = prepare(combine(flags, None)).settings
    folder = RunFolder("run")
    old = visible(RUN)
    new = {"settings.toml": settings.to_toml().encode(), "metrics.jsonl": b""}
    new |= {"wandb/mine.txt": b"log", "model/README.md": b"log"}
    for _ in every_kill(tmp_path / "run", partial(folder.begin, settings, 0)):
        state = visible(RUN)
        assert state in (old, new)
        folder.check(combine({"resume": True}, None))
        assert (folder.last_checkpoint() is None) == (state == new)
        folder.begin(settings, 0)
        assert visible(RUN) == new and not leftovers(RUN)


@pytest.mark.slow
@on_ranks(1)
def test_a_run_that_is_killed_at_any_file_operation_resumes_to_the_same_model(tmp_path):
    start_home(tmp_path)
    flags = {"schedule": "constant", "warmup": 0, "keep": 1, "lora": 2}
    train(tmp_path, steps=2, out="whole", **flags)
    # Drawing is most of so short a run, and touches no file.
    drawn = Path("whole/loss.png").read_bytes()
    Figure.savefig = lambda figure, buffer, format: buffer.write(drawn)
    train(tmp_path, steps=1, **flags)
    old = visible(RUN / "model")
    new = visible(Path("whole/model"))
    for _ in every_kill(tmp_path / "run", partial(train, tmp_path, resume=True, steps=2)):
        assert visible(RUN / "model") in (old, new)
        Manifest.read(RUN / "checkpoints").verify()
        train(tmp_path, resume=True, steps=2)
        assert visible(RUN / "model") == new and not leftovers(RUN)
        assert metrics(RUN) == metrics(Path("whole"))
        assert (RUN / "loss.png").read_bytes().endswith(b"IEND\xaeB`\x82")
