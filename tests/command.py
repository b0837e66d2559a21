"""Runs the command as a user would."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "domino_triton"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def run(*arguments, status=0, program=COMMAND, **options):
    result = subprocess.run(
        [*program, *map(str, arguments)], capture_output=True, text=True, **{"cwd": ROOT} | options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def metrics(folder, key="loss"):
    return [
        json.loads(line).get(key) for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]


def torchrun(ranks):
    rendezvous = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    return [*TORCHRUN, "--nproc-per-node", str(ranks), *rendezvous]
