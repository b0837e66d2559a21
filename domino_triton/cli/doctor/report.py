"""The doctor's lines, which are fit to paste into a public bug."""

import os
import re
import socket
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import psutil

from ...messages import one_line
from ...scheduler.hazards import ALLOCATOR, Hazard

_SECRET = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_RELEVANT = (
    "NCCL_",
    "RCCL_",
    "TORCH_NCCL_",
    "GLOO_",
    "CUDA_",
    "HIP_",
    "ROCR_",
    "PYTORCH_",
    "TRITON_",
    "DOMINO_TRITON_",
)
_HARMLESS = (
    *ALLOCATOR,
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_DEBUG",
    "NCCL_P2P_LEVEL",
    "NCCL_NET",
    "NCCL_IB_HCA",
)
_PLACES = (
    (r"\w+://\S+", "<url>"),
    (r"(?<![\w<])~?(/[^\s/'\"]+){2,}", "<path>"),
    (r"\b(\d{1,3}\.){3}\d{1,3}\b|(?<![\w:])([0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b", "<address>"),
)


class Finding(NamedTuple):
    lines: Sequence[str]
    hazards: Sequence[Hazard] = ()  # A fatal one fails the report.


def scrubbed(text: str) -> str:
    """A library's error, without secrets, addresses, paths or the names of hosts and users."""
    secrets = [
        value for name, value in os.environ.items() if _SECRET.search(name) and len(value) > 5
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "<secret>")
    for pattern, mask in _PLACES:
        text = re.sub(pattern, mask, text)
    names = [(os.environ.get("MASTER_ADDR"), "<host>"), (socket.gethostname(), "<host>")]
    for name, mask in [*names, (psutil.Process().username(), "<user>")]:
        text = re.sub(rf"\b{re.escape(name)}(\.[\w-]+)*\b", mask, text) if name else text
    return text


def settings_shown() -> list[str]:
    """A value shows only if it is made of small numbers, or the variable is known to hold nothing private."""

    def shown(name: str, value: str) -> str:
        harmless = (
            name in _HARMLESS
            or name.endswith("_IFNAME")
            or re.fullmatch(r"(-?\d{1,4},?\b)*", value)
        )
        return f"{name}={scrubbed(value) if harmless else '<set>'}"

    return [
        shown(*each)
        for each in sorted(os.environ.items())
        if each[0].startswith(_RELEVANT) and not _SECRET.search(each[0])
    ]


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "ranks 0-3, 8"."""
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"rank{'s' * (sum(map(len, runs)) > 1)} {', '.join(spans)}"


def show(topic: str, finding: Finding) -> None:
    lines = list(finding.lines)
    for hazard in finding.hazards:
        lines += [
            f"{'FAILED' if hazard.fatal else 'warning'}: {hazard.cause}",
            f"  fix: {hazard.fix}",
        ]
    sys.stdout.write(
        "".join(f"{'' if n else topic:13}{one_line(line)}\n" for n, line in enumerate(lines))
    )
    sys.stdout.flush()
