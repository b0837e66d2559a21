import gc
import os
from contextlib import suppress

import pytest
import torch
from hypothesis import settings

from domino_triton.kernels import cards
from tests import softcard

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# For the commands that tests start, since tests already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
# Page faults are a sixth of a real model's test.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
# A thread that wakes then waits its turn. gloo's would interrupt a lock's holder, and spin on it.
if hasattr(os, "SCHED_BATCH"):
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.disable()  # A quarter of the time of the imports, and of what they leave nothing is garbage.


def _why_skipped(item):
    if not item.get_closest_marker("gpu"):
        return None
    if not torch.cuda.is_available():
        return "needs a GPU, or the simulated one: make test-all"
    real = item.get_closest_marker("real_gpu")
    if softcard.active() and real:
        return f"needs a real GPU: {real.args[0]}"
    if item.get_closest_marker("fp8") and not cards.of(torch.device("cuda")).fp8:
        return "this card has no fp8"
    return None


def pytest_collection_modifyitems(config, items):
    gc.freeze()
    gc.enable()
    if not softcard.active():
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("softcard")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("softcard")]
    for item in items:
        reason = _why_skipped(item)
        if reason:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DOMINO_TRITON_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("DOMINO_TRITON_TUNE", "0")
    monkeypatch.setenv("DOMINO_TRITON_CHECK", os.environ.get("DOMINO_TRITON_CHECK", "0"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def short_distilgpt2(tmp_path_factory):
    from tests.shortened import DISTILGPT2, save_shortened

    folder = tmp_path_factory.mktemp("short")
    save_shortened(DISTILGPT2, folder / DISTILGPT2, vocabulary=4096, layers=2)
    return folder / DISTILGPT2


@pytest.fixture
def workplace(request, tmp_path):
    """A working directory in which, for a test marked `hub`, distilgpt2 is the short one."""
    if request.node.get_closest_marker("hub"):
        (tmp_path / "distilbert").symlink_to(request.getfixturevalue("short_distilgpt2").parent)
    return tmp_path
