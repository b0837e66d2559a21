import gc
import os

import pytest
import torch
from hypothesis import settings

from domino_triton.kernels import cards

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so before any is imported.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the commands that tests start; tests already fill the cores
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # Page faults are a sixth of a real model's test.
gc.disable()  # A quarter of the time of the imports, and of what they leave nothing is garbage.


def _on_a_card_without_fp8(item):
    on_gpu = torch.cuda.is_available() and (item.get_closest_marker("gpu") or item.get_closest_marker("kernel"))
    return on_gpu and not cards.of(torch.device("cuda")).fp8


def pytest_collection_modifyitems(items):
    gc.freeze()
    gc.enable()
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("fp8") and _on_a_card_without_fp8(item):
            item.add_marker(pytest.mark.skip(reason="this card has no fp8"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DOMINO_TRITON_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("DOMINO_TRITON_TUNE", "0")
    torch.manual_seed(0)
