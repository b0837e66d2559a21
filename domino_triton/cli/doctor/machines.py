"""What the doctor finds by looking: versions, cards, links and settings."""

import platform
from collections import defaultdict
from collections.abc import Hashable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
import triton

from ... import __version__
from ...cluster.hosts import host_identity, on_the_network
from ...cluster.slurm import started_by_srun, under_torchrun
from ...kernels import cards
from ...profiling.nvml import attempt, identity_of, meter
from ...scheduler import hazards
from ...scheduler.hazards import Hazard
from ...sharding.ranks import Ranks
from .report import Finding, name_ranks, scrubbed, settings_shown

T = TypeVar("T", bound=Hashable)
NETWORK, PCIE = "the network", "PCIe"


def software() -> str:
    """It needs no card and no peers, so it shows even where the ranks cannot start."""
    found = {
        "domino-triton": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
    }
    found |= {"triton": triton.__version__, "transformers": version("transformers")}
    if toolkit := torch.version.hip or torch.version.cuda:
        found["ROCm" if torch.version.hip else "CUDA"] = toolkit
    if dist.is_nccl_available():
        found["RCCL" if torch.version.hip else "NCCL"] = ".".join(
            map(str, torch.cuda.nccl.version())
        )
    return (
        ", ".join(f"{name} {number}" for name, number in found.items())
        + f", on {platform.machine()}"
    )


def _by_ranks(values: Iterable[T]) -> dict[T, str]:
    holders = defaultdict(list)
    for rank, value in enumerate(values):
        holders[value].append(rank)
    return {value: name_ranks(ranks) for value, ranks in holders.items()}


class Machines:
    """Every method is collective. Hosts are known by number, and cards not at all."""

    def __init__(self, ranks: Ranks, peers: dist.ProcessGroup | None) -> None:
        self.ranks, self.peers, self.gpu = ranks, peers, ranks.device.type == "cuda"
        self.hosts = self.everyones(host_identity())
        self.cards = self.everyones(identity_of(ranks.device) if self.gpu else "")

    def everyones(self, own: T) -> list[T]:
        values = [own] * dist.get_world_size()
        if self.peers is not None:
            dist.all_gather_object(values, own, self.peers)
        return values

    def layout(self) -> Finding:
        launcher = "torchrun" if under_torchrun() else "srun" if started_by_srun() else None
        started = f", started by {launcher}" if launcher else ""
        lines = [
            f"tp={self.ranks.tp.size} dp={self.ranks.dp.size} over {dist.get_backend()}{started}"
        ]
        lines += [
            f"host {number}: {ranks}" for number, ranks in enumerate(_by_ranks(self.hosts).values())
        ]
        others = list(_by_ranks(self.everyones(software())).items())[1:]
        fix = "give every host the same environment"
        return Finding(
            lines, [Hazard(f"other versions on {ranks}: {text}", fix) for text, ranks in others]
        )

    def _own_card(self) -> str:
        if not self.gpu:
            return "none, so the kernels' torch twins run on the CPU"
        card, found = (
            cards.of(self.ranks.device),
            torch.cuda.get_device_properties(self.ranks.device),
        )
        driver = scrubbed(attempt(lambda: meter(self.cards[dist.get_rank()]).driver()))
        size = f"{found.total_memory / 2**30:.0f} GiB, {card.sms} SMs"
        return f"{found.name} ({card.architecture}, {size}) with the {card.like}'s tiles; driver {driver}"

    def kinds_of_card(self) -> Finding:
        kinds = _by_ranks(self.everyones(self._own_card()))
        mixed = Hazard(
            "the cards or their drivers differ, and all ranks wait for the slowest",
            "ask for one kind",
        )
        return Finding(
            [f"{ranks}: {kind}" for kind, ranks in kinds.items()], [mixed] * (len(kinds) > 1)
        )

    def _link_to_next(self, group: dist.ProcessGroup) -> str:
        """The next rank in the group's ring."""
        own, other = dist.get_rank(), dist.get_global_rank(group, (group.rank() + 1) % group.size())
        if self.hosts[own] != self.hosts[other]:
            return NETWORK
        if self.cards[own] == self.cards[other]:
            return "a shared card" if self.gpu else "one host's memory"
        return scrubbed(attempt(lambda: meter(self.cards[own]).link_to(meter(self.cards[other]))))

    def links(self) -> Finding:
        lines, slow, local = [], [], min(map(self.hosts.count, self.hosts))
        fixes = {
            NETWORK: f"keep it inside a host with --tp {local} or less, and let dp span the hosts",
            PCIE: "use the smallest --tp that holds the model, or cards that NVLink or xGMI joins",
        }
        for name, each in ("tp", self.ranks.tp), ("dp", self.ranks.dp):
            if each.group is not None and each.size > 1:
                kinds = _by_ranks(self.everyones(self._link_to_next(each.group)))
                lines += [
                    f"{name}, from {ranks} to the next: {kind}" for kind, ranks in kinds.items()
                ]
                slow += [kind for kind in kinds if name == "tp" and kind in fixes]
        found = [Hazard(f"the tp group crosses a slow link, {kind}", fixes[kind]) for kind in slow]
        return Finding(lines or ["none, with one rank"], found)

    def _own_hazards(self) -> tuple[Hazard, ...]:
        found, ranks = hazards.in_settings(self.peers is not None), self.ranks
        if not self.gpu:
            return tuple(Hazard(f"on GPUs, {each.cause}", each.fix) for each in found)
        if ranks.tp.size > 1 and ranks.dp.size > 1 and (turns := hazards.taking_turns()):
            found.append(turns)
        if on_the_network(Path(triton.knobs.cache.dir)):
            cause = "Triton's cache is on a network file system, so each rank compiles into a folder of its own"
            found.append(Hazard(cause, "set TRITON_CACHE_DIR to a local disk"))
        return tuple(found)

    def settings(self) -> Finding:
        everyones = self.everyones(self._own_hazards())
        found = []
        for hazard in dict.fromkeys(hazard for each in everyones for hazard in each):
            holders = [rank for rank, each in enumerate(everyones) if hazard in each]
            where = f" ({name_ranks(holders)})" * (len(holders) < len(everyones))
            found.append(hazard._replace(cause=hazard.cause + where))
        return Finding(settings_shown() or ["none that we know of is set"], found)
