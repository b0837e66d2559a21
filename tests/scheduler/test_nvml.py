import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch

from domino_triton.profiling import nvml


def refuse(code):
    def call(*arguments):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def driver(monkeypatch):
    """Two cards, of which torch's device 0 is the second."""
    threads = set()
    energy = iter(range(0, 10**6, 5000))

    def metrics(query):
        for metric in query.metrics[: query.numMetrics]:
            linked = metric.metricId in (
                pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
                pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
            )
            metric.value, metric.nvmlReturn = (
                (0.0, pynvml.NVML_ERROR_NOT_SUPPORTED) if linked else (62.0, 0)
            )
        return query

    fakes = {
        "nvmlInit": lambda: threads.add(threading.current_thread()),
        "nvmlDeviceGetHandleByUUID": {"GPU-aaaa": 100, "GPU-bbbb": 700}.__getitem__,
        "nvmlDeviceGetPowerUsage": lambda card: card * 1000,
        "nvmlDeviceGetClockInfo": refuse(pynvml.NVML_ERROR_NO_PERMISSION),
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda card: 0x5,
        "nvmlDeviceGetTotalEnergyConsumption": lambda card: next(energy),
        "nvmlGpmQueryDeviceSupport": lambda card: SimpleNamespace(isSupportedDevice=1),
        "nvmlGpmSampleAlloc": pynvml.c_nvmlGpmSample_t,
        "nvmlGpmSampleGet": lambda card, sample: sample,
        "nvmlGpmSampleFree": lambda sample: None,
        "nvmlGpmMetricsGet": metrics,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="bbbb")
    )
    return threads


def read(device="cuda:0"):
    with nvml.Sampler(torch.device(device)) as sampler:
        pass
    return nvml.with_energy_per_token(sampler.latest, 1400)


def test_it_reads_torchs_card_off_the_training_thread(driver):
    reading = read()
    assert driver and threading.current_thread() not in driver
    assert (reading["power_w"], reading["energy_j"], reading["energy_j_per_token"]) == (700, 5, 0.5)
    assert (reading["tensor_activity_percent"], reading["throttle_reasons"]) == (62, ["power cap"])
    assert reading["nvlink_tx_mib_per_s"] == "not available: Not Supported"
    assert reading["sm_clock_mhz"] == "not available: Insufficient Permissions"


def test_an_older_card_and_no_driver_are_no_errors(driver, monkeypatch):
    monkeypatch.setattr(
        pynvml, "nvmlGpmQueryDeviceSupport", lambda card: SimpleNamespace(isSupportedDevice=0)
    )
    assert "Hopper" in read()["tensor_activity_percent"] and read()["power_w"] == 700
    monkeypatch.setattr(pynvml, "nvmlInit", refuse(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert set(read().values()) == {"not available: NVML Shared Library Not Found"}
    assert set(read("cpu").values()) == {"not available: the run is on a CPU"}


@pytest.fixture
def amd(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    place = SimpleNamespace(pci_domain_id=0, pci_bus_id=0x2F, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: place)


def test_an_amd_card_is_read_with_amdsmi(amd, monkeypatch):
    def refused(*arguments):
        raise LookupError("Error code:\n\t2 | AMDSMI_STATUS_NOT_SUPPORTED")

    energy = iter(range(0, 10**9, 10**6))
    smi = SimpleNamespace(
        AmdSmiException=LookupError,
        AmdSmiClkType=SimpleNamespace(GFX=0),
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handle_from_bdf={"0000:05:00.0": 100, "0000:2f:00.0": 700}.__getitem__,
        amdsmi_get_power_info=lambda card: {
            "current_socket_power": "N/A",
            "average_socket_power": card,
        },
        amdsmi_get_clock_info=refused,
        amdsmi_get_energy_count=lambda card: {
            "energy_accumulator": next(energy),
            "counter_resolution": 15.0,
        },
    )
    monkeypatch.setitem(sys.modules, "amdsmi", smi)
    reading = read()
    assert (reading["power_w"], reading["energy_j"]) == (700, 15)
    assert reading["sm_clock_mhz"] == "not available: Error code: 2 | AMDSMI_STATUS_NOT_SUPPORTED"
    assert reading["tensor_activity_percent"] == "not available: we read it from NVML alone"


def test_without_amdsmi_every_counter_says_so(amd, monkeypatch):
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    assert all(
        value.startswith("not available: amdsmi cannot be imported") for value in read().values()
    )


@pytest.mark.gpu
@pytest.mark.real_gpu("it reads NVML's counters")
def test_a_real_card_answers():
    assert read()["power_w"] > 10
