"""A release of transformers, TRL or accelerate that has changed what we override is refused."""

import importlib.util
import inspect
import sys
from pathlib import Path

import accelerate
import pytest
import transformers
import trl

import domino_triton as dt
from domino_triton.integrations import overrides
from domino_triton.integrations.replicas import Replicas
from domino_triton.integrations.trl_kinds import SUPPORTED
from domino_triton.integrations.vllm_server import ServerGeneration

TRAINERS = [getattr(trl, name) for name in SUPPORTED]


def methods_of(*classes):
    return {name for each in classes for name in vars(each) if not name.startswith("__")}


def test_every_override_is_checked():
    listed = {name for names in overrides.OVERRIDDEN.values() for name in names}
    ours = methods_of(*dt.TrainerMixin.__mro__[:-1])
    overriding = {name for name in ours for trainer in TRAINERS if hasattr(trainer, name)}
    overriding |= methods_of(ServerGeneration) & methods_of(ServerGeneration.__base__)
    assert overriding == listed
    assert {name for name in methods_of(Replicas) if hasattr(accelerate.Accelerator, name)} == {
        *overrides.OF_ACCELERATOR
    }


def test_a_renamed_method_is_refused_by_name(monkeypatch):
    for key, names in overrides.OVERRIDDEN.items():
        ours = getattr(dt, key[1], ServerGeneration)
        for name in names:
            with monkeypatch.context() as patch:
                patch.delattr(ours.__bases__[-1], name)
                with pytest.raises(
                    ImportError, match=f"{key[1]} of {key[0]} .* has no {name}, .*pip install"
                ):
                    ours(None, None)
    monkeypatch.delattr(accelerate.Accelerator, "prepare_data_loader")
    with pytest.raises(ImportError, match="has no prepare_data_loader"):
        overrides.check_accelerator(Replicas)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self._save_rng_state(", "self._save_generators(", "no longer calls _save_rng_state"),
        (
            "def _load_scaler(self, checkpoint",
            "def _load_scaler(self, strict, checkpoint",
            "_load_scaler other arg",
        ),
        ("self._get_output_dir(", "self._run_folder(", "has no _get_output_dir"),
    ],
)
def test_a_method_that_is_left_but_used_in_another_way_is_refused(
    old, new, message, tmp_path, monkeypatch
):
    path = tmp_path / "newer.py"
    path.write_text(Path(inspect.getfile(transformers.Trainer)).read_text().replace(old, new))
    spec = importlib.util.spec_from_file_location("transformers.newer", path)
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    newer = type("Newer", (dt.TrainerMixin, sys.modules[spec.name].Trainer), {})
    with pytest.raises(ImportError, match=message):
        newer(None)
