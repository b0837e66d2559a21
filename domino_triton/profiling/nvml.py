"""What the driver says of a stretch of time. A counter that is missing reads "not available: why", never 0."""

import statistics
import threading
from collections.abc import Callable
from typing import Any

import pynvml
import torch

from .amd_smi import AmdMeter, Unanswered, address_of

Reading = dict[str, float | str | list[str]]

# Classic utilisation reads 100% with only a collective running, so the check needs GPM (Hopper and later).
GPM = {
    "sm_activity_percent": "SM_UTIL",
    "tensor_activity_percent": "ANY_TENSOR_UTIL",
    "nvlink_tx_mib_per_s": "NVLINK_TOTAL_TX_PER_SEC",
    "nvlink_rx_mib_per_s": "NVLINK_TOTAL_RX_PER_SEC",
    "pcie_tx_mib_per_s": "PCIE_TX_PER_SEC",
    "pcie_rx_mib_per_s": "PCIE_RX_PER_SEC",
}
COUNTERS = (*GPM, "power_w", "sm_clock_mhz", "throttle_reasons", "energy_j")
THROTTLES = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}


def missing(reason: object) -> str:
    return f"not available: {reason}"


def unavailable(reason: object) -> Reading:
    return dict.fromkeys(COUNTERS, missing(reason))


def attempt(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except (pynvml.NVMLError, Unanswered) as error:
        return missing(error)


class NvidiaMeter:
    def __init__(self, uuid: str) -> None:
        pynvml.nvmlInit()
        self.card = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def watts(self) -> float:
        return pynvml.nvmlDeviceGetPowerUsage(self.card) / 1e3

    def megahertz(self) -> float:
        return pynvml.nvmlDeviceGetClockInfo(self.card, pynvml.NVML_CLOCK_SM)

    def joules(self) -> float:
        return pynvml.nvmlDeviceGetTotalEnergyConsumption(self.card) / 1e3

    def throttles(self) -> int:
        return pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self.card)

    def activity(self) -> Any:
        if not pynvml.nvmlGpmQueryDeviceSupport(self.card).isSupportedDevice:
            return missing("GPM counters need a Hopper or later card")
        return pynvml.nvmlGpmSampleGet(self.card, pynvml.nvmlGpmSampleAlloc())

    def driver(self) -> str:
        return pynvml.nvmlSystemGetDriverVersion()

    def link_to(self, other: "NvidiaMeter") -> str:
        status = pynvml.nvmlDeviceGetP2PStatus(
            self.card, other.card, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        )
        return "NVLink" if status == pynvml.NVML_P2P_STATUS_OK else "PCIe"


def identity_of(device: torch.device) -> str:
    """What the driver knows a card by: its own numbering ignores CUDA_VISIBLE_DEVICES."""
    return (
        address_of(device)
        if torch.version.hip
        else f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    )


def meter(identity: str) -> Any:
    return (AmdMeter if torch.version.hip else NvidiaMeter)(identity)


class Sampler:
    """Makes every call to the driver on a thread of its own, and sums up each `window` seconds in `latest`.

    With no window there is one reading, of the whole `with` block.
    """

    def __init__(
        self, device: torch.device, window: float | None = None, period: float = 0.1
    ) -> None:
        self.device, self.window, self.period = device, window, period
        self.latest: Reading = unavailable(
            "no reading yet" if device.type == "cuda" else "the run is on a CPU"
        )
        self._started, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="nvml", daemon=True)

    def __enter__(self) -> "Sampler":
        if self.device.type == "cuda":
            self._thread.start()
            self._started.wait()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        try:
            card = attempt(meter, identity_of(self.device))
            if isinstance(card, str):
                self.latest = dict.fromkeys(COUNTERS, card)
                return
            self.latest = self._observe(card)
            while not self._stop.is_set():
                self.latest = self._observe(card)
        finally:
            self._started.set()

    def _observe(self, card: Any) -> Reading:
        before, energy = attempt(card.activity), attempt(card.joules)
        self._started.set()
        power, clock, reasons = [], [], []
        while True:
            stopped = self._stop.wait(self.period)
            power.append(attempt(card.watts))
            clock.append(attempt(card.megahertz))
            reasons.append(attempt(card.throttles))
            if stopped or (self.window is not None and len(power) * self.period >= self.window):
                break
        reading = _gpm_between(before, attempt(card.activity))
        energies = [energy, attempt(card.joules)]
        return reading | {
            "power_w": _summary(power, statistics.fmean),
            "sm_clock_mhz": _summary(clock, statistics.fmean),
            "throttle_reasons": _summary(
                reasons, lambda rs: [n for b, n in THROTTLES.items() if any(r & b for r in rs)]
            ),
            "energy_j": _summary(
                energies, lambda both: both[1] - both[0] or missing("the counter has not moved")
            ),
        }


def _summary(samples: list[Any], combine: Callable[[list[Any]], Any]) -> Any:
    return next((sample for sample in samples if isinstance(sample, str)), None) or combine(samples)


def _gpm_between(before: Any, after: Any) -> Reading:
    def compare(samples: list[Any]) -> Any:
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(GPM)
        query.sample1, query.sample2 = samples
        for metric, name in zip(query.metrics, GPM.values(), strict=False):
            metric.metricId = getattr(pynvml, f"NVML_GPM_METRIC_{name}")
        return attempt(pynvml.nvmlGpmMetricsGet, query)

    result = _summary([before, after], compare)
    for sample in before, after:
        if not isinstance(sample, str):
            attempt(pynvml.nvmlGpmSampleFree, sample)
    if isinstance(result, str):
        return dict.fromkeys(GPM, result)
    return {
        name: missing(pynvml.NVMLError(metric.nvmlReturn)) if metric.nvmlReturn else metric.value
        for name, metric in zip(GPM, result.metrics, strict=False)
    }


def with_energy_per_token(reading: Reading, tokens_per_s: float) -> Reading:
    """`tokens_per_s` is this card's share of the job's."""
    power = reading["power_w"]
    return reading | {
        "energy_j_per_token": power / tokens_per_s if isinstance(power, float) else power
    }
