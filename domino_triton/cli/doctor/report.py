"""The doctor's lines, which are fit to paste into a public bug."""

import os
import re
import socket
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psutil

from ...messages import one_line
from ...scheduler.hazards import ALLOCATOR, Hazard

_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_RELEVANT_PREFIXES = (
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
# Variables that hold nothing private.
_HARMLESS = (
    *ALLOCATOR,
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_DEBUG",
    "NCCL_P2P_LEVEL",
    "NCCL_NET",
    "NCCL_IB_HCA",
)
_SMALL_NUMBERS = re.compile(r"(-?\d{1,4},?\b)*")
_MASKS = {
    "<url>": r"\w+://\S+",
    "<path>": r"(?<![\w<])~?(/[^\s/'\"]+){2,}",
    "<address>": r"\b(\d{1,3}\.){3}\d{1,3}\b|(?<![\w:])([0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b",
}


class Finding(NamedTuple):
    """What one check has to report."""

    lines: Sequence[str]
    hazards: Sequence[Hazard] = ()  # A fatal one fails the report.


def show(topic: str, finding: Finding) -> None:
    """Prints a finding in one write, so that those of several ranks do not mix."""
    lines = list(finding.lines)
    for hazard in finding.hazards:
        lines.append(f"{'FAILED' if hazard.fatal else 'warning'}: {hazard.cause}")
        lines.append(f"  fix: {hazard.fix}")
    text = ""
    for number, line in enumerate(lines):
        label = topic if number == 0 else ""
        text += f"{label:13}{one_line(line)}\n"
    sys.stdout.write(text)
    sys.stdout.flush()


def scrubbed(text: str) -> str:
    """Masks secrets, addresses, paths and the names of hosts and users in a library's error."""
    secrets = [
        value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) > 5
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "<secret>")
    for mask, pattern in _MASKS.items():
        text = re.sub(pattern, mask, text)
    names = [
        (os.environ.get("MASTER_ADDR"), "<host>"),
        (socket.gethostname(), "<host>"),
        (psutil.Process().username(), "<user>"),
    ]
    for name, mask in names:
        if name:
            text = re.sub(rf"\b{re.escape(name)}(\.[\w-]+)*\b", mask, text)
    return text


def settings_shown() -> list[str]:
    """Lists the variables that bear on a job.

    A value shows only if it is made of small numbers, or its variable is known to be harmless.
    """
    lines = []
    for name, value in sorted(os.environ.items()):
        if not name.startswith(_RELEVANT_PREFIXES) or _SECRET_NAME.search(name):
            continue
        harmless = name in _HARMLESS or name.endswith("_IFNAME") or _SMALL_NUMBERS.fullmatch(value)
        lines.append(f"{name}={scrubbed(value) if harmless else '<set>'}")
    return lines


def name_ranks(ranks: Iterable[int]) -> str:
    """Names rising ranks in a few words, such as "ranks 0-3, 8"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    noun = "ranks" if sum(map(len, runs)) > 1 else "rank"
    return f"{noun} {', '.join(spans)}"
