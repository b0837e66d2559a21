import os
import re
import shutil
import sys
import zipfile
from dataclasses import fields

import pytest

import domino_triton as dt
from domino_triton.run.settings import Settings
from tests.command import ROOT, run


def test_every_public_name_and_flag_is_in_the_manual():
    library, command = ((ROOT / "docs" / page).read_text() for page in ("library.md", "command.md"))
    assert all(getattr(dt, name) and f"dt.{name}" in library for name in dt.__all__)
    assert all(f"dt.nn.{name}" in library for name in dt.nn.__all__)
    assert {"--" + each.name.replace("_", "-") for each in fields(Settings)} <= set(
        re.findall(r"--[a-z-]+", command)
    )


@pytest.fixture
def clone(tmp_path):
    for name in "domino_triton", "kernels", "scheduler":
        shutil.copytree(
            ROOT / name,
            tmp_path / "clone" / name,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout(clone, tmp_path):
    run(
        "--wheel",
        "--outdir",
        tmp_path,
        clone,
        program=[sys.executable, "-m", "build"],
        cwd=tmp_path,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {
            "domino_triton/py.typed",
            "domino_triton/kernels/matmul.py",
            "domino_triton/scheduler/plan.py",
        } <= {*wheel.namelist()}
        wheel.extractall(tmp_path / "site")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert (
        str(tmp_path)
        in run(
            "-c",
            "import domino_triton as dt; print(dt.__file__)",
            program=[sys.executable],
            **options,
        ).stdout
    )
    assert "step 2/2" in run("train", "--steps", 2, "--tp", 2, "--device", "cpu", **options).stdout


def test_a_clone_without_symlinks_says_so(clone):
    (clone / "domino_triton/kernels").unlink()
    (clone / "domino_triton/kernels").write_text("../kernels")
    assert "core.symlinks=true" in run("--version", status=1, cwd=clone).stderr
