"""Starting a process with the card, and the settings that describe its machine."""

import json
import os
import sys
from ctypes import byref, c_int

import pynvml
import pytest
import torch

from tests import softcard
from tests.command import run
from tests.ranks import on_ranks
from tests.softcard import building, work
from tests.softcard.library import native
from tests.softcard.refusals import ones, refused

pytestmark = pytest.mark.softcard

BUSES = """
import ctypes, json
from tests import softcard
card = ctypes.CDLL(None)
count, bus, buses = ctypes.c_int(), ctypes.create_string_buffer(20), []
card.cudaGetDeviceCount(ctypes.byref(count))
for device in range(count.value):
    card.cudaDeviceGetPCIBusId(bus, 20, device)
    buses.append(int(bus.value[5:7], 16))
print(json.dumps([softcard.active(), buses]))
"""

A_STEP_AND_A_GRAPH = """
import torch
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
weight = torch.ones(256, 256, device="cuda", requires_grad=True)
(weight @ weight).sum().backward()
torch.optim.SGD([weight], lr=1 / 512).step()
assert not weight.any() and torch.cuda.max_memory_allocated() >= 3 * weight.nbytes
x = torch.ones(4, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = (x + 1) * 2
for value in 2, 3:
    x.fill_(value)
    graph.replay()
    print(y[0].item())
"""


def python(program, env, **options):
    return run("-c", program, program=[sys.executable], env=env, **options).stdout


@pytest.mark.parametrize(
    ("visible", "buses"),
    [
        (None, [1, 2, 3]),
        ("", []),
        ("2,0", [3, 1]),
        ("1,7,0", [2]),
        ("GPU-00000000-0000-0000-0000-000000000002", [2]),
    ],
)
def test_cuda_visible_devices_chooses_among_the_cards_from_any_folder(visible, buses, tmp_path):
    environment = softcard.environment(SOFTCARD_CARDS=3, CUDA_VISIBLE_DEVICES=visible)
    assert json.loads(python(BUSES, environment, cwd=tmp_path)) == [bool(buses), buses]


def test_the_command_gives_the_card_once_with_or_without_one_already():
    shows = (
        "import os; from tests import softcard; "
        "print(softcard.active(), os.environ.get('LD_PRELOAD'))"
    )
    assert python(shows, softcard.environment_without_card()).startswith("False")
    for environment in softcard.environment_without_card(), softcard.environment():
        shown = run(
            "-m", "tests.softcard", "python", "-c", shows, program=[sys.executable], env=environment
        ).stdout
        assert shown.startswith("True") and shown.count(building.LIBRARY_NAME) == 1


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(building, "BUILT", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(building.CannotBuild, match="needs a C\\+\\+ compiler"):
        building.build_library.__wrapped__()


@on_ranks(1)
def test_a_forked_rank_reads_its_own_settings():
    os.environ.update(
        SOFTCARD_CARDS="3", CUDA_VISIBLE_DEVICES="2,1", SOFTCARD_SM="80", SOFTCARD_SMS="108"
    )
    assert torch.cuda.device_count() == 2
    first, second = map(torch.cuda.get_device_properties, range(2))
    assert (first.major, first.minor, first.multi_processor_count) == (8, 0, 108)
    assert (first.pci_bus_id, second.pci_bus_id) == (3, 2)
    assert str(first.uuid) != str(second.uuid)


@on_ranks(1)
def test_the_memory_follows_its_setting_in_a_running_process():
    kept = torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
    os.environ["SOFTCARD_MIB"] = "64"
    assert torch.cuda.mem_get_info() == (24 << 20, 64 << 20)
    with refused("out of memory", torch.OutOfMemoryError):
        torch.empty_like(kept)
    os.environ["SOFTCARD_MIB"] = "80"
    torch.empty_like(kept)
    assert torch.cuda.mem_get_info() == (0, 80 << 20)


@pytest.mark.parametrize(("setting", "version"), [("", 13000), ("12020", 12020)])
def test_the_drivers_version(setting, version, monkeypatch):
    monkeypatch.setenv("SOFTCARD_DRIVER", setting)
    pynvml.nvmlInit()
    reported = c_int()
    native.cuDriverGetVersion(byref(reported))
    assert reported.value == version
    assert (
        pynvml.nvmlSystemGetCudaDriverVersion()
        == pynvml.nvmlSystemGetCudaDriverVersion_v2()
        == version
    )


def test_without_values_large_work_is_counted_and_not_done(monkeypatch):
    large = ones(2**20)
    monkeypatch.setenv("SOFTCARD_VALUES", "0")
    before = work.counts["aten"]
    large.add_(1)
    large[:1].add_(5)
    assert work.counts["aten"] == before + 2
    assert large[:2].tolist() == [6, 1]


def test_tensors_of_two_devices_do_not_mix():
    assert (ones(2) + torch.tensor(1.0)).tolist() == [2, 2]
    with refused("Expected all tensors to be on the same device"):
        ones(2) + torch.ones(2)


def test_the_stream_ordered_allocator_runs_a_step_and_a_graph():
    environment = softcard.environment(PYTORCH_ALLOC_CONF="backend:cudaMallocAsync")
    assert python(A_STEP_AND_A_GRAPH, environment).split() == ["6.0", "8.0"]
