"""Models of what a collective costs, and real collectives slowed down to match one."""

import json
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import Collectives

KINDS = ("all_reduce", "reduce_scatter", "all_gather")
FORMAT_VERSION = 1
Cost = tuple[float, float]  # microseconds to start, then GB/s over the full tensor


@dataclass(frozen=True)
class Link:
    name: str
    sms: int  # held while a collective runs; 0 makes collectives free
    all_reduce: Cost
    reduce_scatter: Cost
    all_gather: Cost
    source: str

    @classmethod
    def from_all_reduce(cls, name: str, sms: int, cost: Cost, source: str) -> "Link":
        """An all-reduce is a reduce-scatter and an all-gather, so each gets half its time."""
        half = cost[0] / 2, cost[1] * 2
        return cls(name, sms, cost, half, half, source)

    def seconds(self, kind: str, full_bytes: int) -> float:
        start, rate = getattr(self, kind)
        return start * 1e-6 + full_bytes / (rate * 1e9) if self.sms else 0.0

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")


_TOKENWEAVE = "8 x H100: microsoft/tokenweave, artifact/csvs/"
_PRESETS = (
    Link("nvlink-ring", 24, (65, 231), (42, 387), (47, 387), _TOKENWEAVE + "figure_6.csv"),
    Link.from_all_reduce(
        "nvlink-multimem", 16, (14, 276), _TOKENWEAVE + "figure_6.csv and figure_7.csv"
    ),
    Link.from_all_reduce(
        "infiniband", 16, (103, 184), "2 x 8 H100: drmysore/nebius-h100-16gpu-benchmark, one run"
    ),
    Link.from_all_reduce(
        "pcie", 2, (0, 14.75), "6 x RTX 4090: tinygrad/open-gpu-kernel-modules README, one size"
    ),
    Link.from_all_reduce("none", 0, (0, 1), "no communication"),
)
PRESETS = MappingProxyType({link.name: link for link in _PRESETS})


def find_link(name: str) -> Link:
    """A preset, or a file that `Link.save` wrote."""
    if name in PRESETS:
        return PRESETS[name]
    if not Path(name).is_file():
        raise ValueError(
            f"link {name!r} is neither a file nor a preset; the presets are {', '.join(PRESETS)}"
        )
    try:
        saved = json.loads(Path(name).read_bytes())
        if saved["version"] != FORMAT_VERSION:
            raise ValueError(f"version {saved['version']} is not {FORMAT_VERSION}")
        costs = [(float(start), float(rate)) for start, rate in (saved[kind] for kind in KINDS)]
        if not all(0 <= start < 1e9 and rate > 0 for start, rate in costs) or int(saved["sms"]) < 0:
            raise ValueError("a time or an SM count is negative, or a rate is not above zero")
        return Link(
            str(saved["name"]),
            int(saved["sms"]),
            costs[0],
            costs[1],
            costs[2],
            str(saved["source"]),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{name} is not a link file: {error!r}") from None


def fit_cost(sizes: list[int], seconds: list[float]) -> Cost:
    """The line through timings of one collective that has the least relative error."""
    slope, start = np.polyfit(sizes, seconds, 1, w=1 / np.asarray(seconds))
    if slope <= 0:
        raise ValueError(f"times {seconds} do not grow with sizes {sizes}; measure larger tensors")
    return max(float(start), 0.0) * 1e6, 1e-9 / float(slope)


def link_near(compute_ms: float, reduced_bytes: int) -> Link:
    """For a CPU, where there would otherwise be little to hide: a step's all-reduces take 60% of its compute time."""
    rate = reduced_bytes / (0.6e-3 * compute_ms) / 1e9
    return Link.from_all_reduce("a delay near the compute time", 1, (0, rate), "measured")


class Delayed(Collectives):
    """Real gloo collectives, each longer by the link's time."""

    def __init__(self, group: dist.ProcessGroup | None, link: Link) -> None:
        super().__init__(group)
        self.link = link

    def transfer(self, kind: str, out: Tensor, source: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        super().transfer(kind, out, source, op)
        time.sleep(self.link.seconds(kind, max(out.nbytes, source.nbytes)))


class Still(Collectives):
    """Moves nothing, not even the copies of a free link: the floor for any transport. For timing only.

    A gather gives what the first of its shape gave. Memory that nobody wrote would turn to NaN, which draws less power.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__(group)
        self.gathered: dict[tuple[Any, ...], Tensor] = {}

    def all_reduce(self, partial: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        return partial

    def reduce_scatter(self, partial: Tensor) -> Tensor:
        return self.shard(partial)

    def all_gather(self, full: Tensor) -> Tensor:
        if (kind := (full.shape, full.dtype)) not in self.gathered:
            self.gathered[kind] = torch.cat([self.shard(full)] * self.size)
        return self.gathered[kind]


class Late(Collectives):
    """Real collectives that finish late, with NaN in their output until then, so that a missing wait shows."""

    def __init__(self, group: dist.ProcessGroup | None, seconds: float = 0.002) -> None:
        super().__init__(group)
        self.seconds = seconds

    def together(self) -> AbstractContextManager[Any]:
        return nullcontext()  # `transfer` reads each result at once.

    def transfer(self, kind: str, out: Tensor, source: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        result = out.clone()
        super().transfer(kind, result, source.clone(), op)
        if out.is_floating_point():
            out.fill_(torch.nan)
        if out.is_cuda:
            torch.cuda._sleep(int(self.seconds * 1.5e9))
        else:
            time.sleep(self.seconds)
        out.copy_(result)
