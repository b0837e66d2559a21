"""`make gpu`: the README's commands, the GPU tests and then the benchmarks, within a time limit.

What has no pass for the current code on this card goes first. Each part has a deadline, and each
result is written as it arrives. The exit status is 1 if anything failed or missed its own deadline.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from bench.outcomes import Outcomes
from bench.results_file import RESULTS, ROOT, read

COMMAND_SECONDS = 180
TESTS_SECONDS = 300
BENCHMARK_SECONDS = 420
LEAST_SECONDS = 20  # With less left, a part would not get past its imports.
MAX_WORKERS = 8  # Each runs up to four ranks on the one card.
README = "README: "
BENCHMARKS = (
    "step.py --parts fp8 --shapes llama3-8b",
    "step.py --parts layers --shapes llama3-8b",
    "step.py --parts fp8 --shapes llama3-70b",
    "step.py --parts layers --shapes llama3-70b",
    "rollouts.py --parts generate",
    "rollouts.py --parts grpo",
    "less_memory.py --parts qlora",
    "less_memory.py --parts offload",
    "pcie.py",
    "ragged.py",
    "step.py --parts one-gpu",
    "kernels.py",
    "accuracy.py --parts gradients",
    "accuracy.py --parts loss",
    "step.py --parts memory --shapes llama3-8b",
    "step.py --parts lora",
    "step.py --parts dpo",
    "models.py --parts gemma3",
    "models.py --parts moe",
    "models.py --parts moe-link",
    "qwen3_5.py --parts deltanet",
    "qwen3_5.py --parts hybrid",
    "qwen3_5.py --parts hybrid-link",
    "families.py --parts gpt-oss",
    "families.py --parts gemma4",
    "families.py --parts moe-fp8",
    "families.py --parts moe-whole",
    "step.py --parts dp",
    "step.py --parts whole --shapes llama3-8b",
    "step.py --parts whole --shapes gpt3-13b",
    "ablation.py --captured --shapes llama3-8b",
    "fit_link.py",
    "timeline.py",
    "step.py --parts fp8 --shapes gpt3-13b",
    "step.py --parts layers --shapes gpt3-13b",
    "step.py --parts layers --shapes llama3-8b --link nvlink-ring",
    "step.py --parts layers --shapes gpt3-13b --link nvlink-ring",
    "step.py --parts layers --shapes llama3-70b --link nvlink-ring",
    "pcie.py --link pcie-no-p2p",
    "cold.py --precision bf16",
    "cold.py --precision fp8",
    "step.py --parts recompute",
    "step.py --parts links --tokens 16384",
    "step.py --parts links --tokens 512",
    "step.py --parts links --tokens 65536",
    "ablation.py --shapes llama3-8b",
)
PARTS = ("readme", "tests", "benchmarks")


def readme_commands() -> list[str]:
    """Returns the commands that need none of the reader's own data. The tests train on chats."""
    text = (ROOT / "README.md").read_text().replace("\\\n", "")
    lines = re.findall(r"^domino-triton [^#\n]+", text, re.MULTILINE)
    return [line.strip() for line in lines if "--data" not in line]


class Runner:
    """Runs each part in a process of its own, and records its outcome.

    State:
        ends    When the time limit is reached, by `time.monotonic`.
        failed  Whether any part has failed or missed its own deadline.
    """

    def __init__(self, out: Path, card: str, seconds: float) -> None:
        self.out = out
        self.card = card
        self.ends = time.monotonic() + seconds
        self.outcomes = Outcomes(out, card)
        self.failed = False
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
        }

    def _python(
        self,
        name: str,
        arguments: list[str],
        deadline: float,
        folder: Path,
    ) -> tuple[str, float] | None:
        """Returns the outcome and its seconds, or None if the overall time limit came first."""
        began = time.monotonic()
        left = self.ends - began
        if left < min(LEAST_SECONDS, deadline):
            return None
        print(f"\n== {name}", flush=True)
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=folder, env=self.environment, process_group=0)
        try:
            outcome = "failed" if process.wait(min(deadline, left)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out" if deadline <= left else "cut off"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its ranks too.
            process.wait()
        seconds = time.monotonic() - began
        print(f"== {outcome} after {seconds:.0f} s: {name}", flush=True)
        self.failed |= outcome in ("failed", "timed out")
        return None if outcome == "cut off" else (outcome, seconds)

    def part(
        self,
        kind: str,
        name: str,
        arguments: list[str],
        deadline: float,
        folder: Path = ROOT,
    ) -> None:
        result = self._python(name, arguments, deadline, folder)
        if result is not None:
            self.outcomes.record(kind, name, *result)

    def commands(self, names: list[str]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name in names:
                arguments = ["-m", "domino_triton", *shlex.split(name.removeprefix(README))[1:]]
                self.part("tests", name, arguments, COMMAND_SECONDS, Path(folder))

    def tests(self, names: list[str], folder: Path = ROOT) -> None:
        workers = min(max(len(os.sched_getaffinity(0)) // 2, 1), MAX_WORKERS, len(names))
        plugin = ["-p", "bench.outcomes", f"--outcomes={self.out}", f"--card={self.card}"]
        options = [
            "-q",
            "--tb=short",
            f"-n{workers}",
            "--dist=worksteal",
            f"--timeout={TESTS_SECONDS * 2 // 3}",
        ]
        # A slow machine misses the deadline, and then goes on with those that are left.
        while names:
            arguments = ["-m", "pytest", *plugin, *options, *names]
            self._python(f"{len(names)} tests", arguments, TESTS_SECONDS, folder)
            left = self.outcomes.unrun("tests", names)
            names = left if len(left) < len(names) else []

    def benchmarks(self, names: list[str]) -> None:
        for name in names:
            arguments = [*f"bench/{name}".split(), "--out", str(self.out)]
            self.part("benchmarks", name, arguments, BENCHMARK_SECONDS)


def _output(*arguments: str) -> str:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout


def gpu_tests() -> list[str]:
    listing = _output("-m", "pytest", "--collect-only", "-q", "-m", "gpu")
    return [line for line in listing.splitlines() if line.startswith("tests/")]


def _card() -> str:
    """Asks another process for the GPU's name, so that this one holds none of its memory."""
    script = "from torch import cuda; print(cuda.get_device_name() if cuda.is_available() else '')"
    name = _output("-c", script).strip()
    if not name:
        raise SystemExit("torch sees no GPU here; `make test` runs everything that needs none")
    return name


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--minutes", type=float, default=60, help="the time limit (default: 60)")
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options.add_argument(
        "--out",
        type=Path,
        default=RESULTS,
        help="the folder for results (default: bench/results)",
    )
    given = options.parse_args()
    began = time.monotonic()
    # So that the part under way is ended too.
    signal.signal(signal.SIGTERM, lambda *frame: sys.exit(143))
    runner = Runner(given.out.resolve(), _card(), given.minutes * 60 - (time.monotonic() - began))

    names = {
        "readme": [README + command for command in readme_commands()],
        "benchmarks": list(BENCHMARKS),
    }
    if {"readme", "tests"} & set(given.parts):
        names["tests"] = gpu_tests()
        runner.outcomes.expect("tests", names["readme"] + names["tests"])
    runner.outcomes.expect("benchmarks", names["benchmarks"])

    runs = {"readme": runner.commands, "tests": runner.tests, "benchmarks": runner.benchmarks}
    kinds = {part: "tests" if part == "readme" else part for part in PARTS if part in given.parts}
    first = {part: runner.outcomes.open(kind, names[part]) for part, kind in kinds.items()}
    again = {part: [name for name in names[part] if name not in first[part]] for part in kinds}
    for part, chosen in *first.items(), *again.items():
        runs[part](chosen)

    print(f"\n{runner.outcomes.path}: {read(runner.outcomes.path)['headline']}")
    for part, kind in kinds.items():
        left = runner.outcomes.open(kind, names[part])
        if left:
            print(
                f"{part}: {len(left)} of {len(names[part])} have no pass for this code, "
                f"such as {left[0]}",
            )
    sys.exit(runner.failed)


if __name__ == "__main__":
    main()
