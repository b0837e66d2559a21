"""`make gpu`: two commands, the benchmarks and then the GPU tests, within a time limit.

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
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from bench.entries import BENCHMARKS, FIRST, OTHERS, SECOND, WARM_UPS
from bench.outcomes import Outcomes
from bench.results_file import RESULTS, ROOT, check_folder, missing_keys, read

COMMAND_SECONDS = 180
TESTS_SECONDS = 300
BENCHMARK_SECONDS = 420
WARM_UP_SECONDS = 120  # What is not compiled by then is left to its benchmark.
LEAST_SECONDS = 20  # With less left, a part would not get past its imports.
MAX_WORKERS = 8  # Each runs up to four ranks on the one card.
README = "README: "
GRADIENT_CHECK = "domino-triton verify tiny --tp 2 --share-gpu --dtype bfloat16"
PEERS = ("megatron", "torchao", "liger_kernel", "fla", "bitsandbytes")
KINDS = {"readme": "tests", "benchmarks": "benchmarks", "tests": "tests"}  # of each part's outcomes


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
            "PYTHONHASHSEED": "0",  # torch.compile's cache keys hold a device mesh's hash.
        }
        # Triton's default. Unless it is set, torch.compile moves it, and ours would compile again.
        kernels = Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton", "cache")
        self.environment.setdefault("TRITON_CACHE_DIR", str(kernels))

    @contextmanager
    def _process(
        self,
        arguments: list[str],
        folder: Path,
        output: IO[str] | None = None,
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Starts Python. Leaving the block ends it, and its ranks too."""
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=self.environment,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    @contextmanager
    def warming_up(self, entries: Sequence[str]) -> Iterator[None]:
        """Runs the entries beside the block. None outlives it, since it would disturb a timing."""
        ends = min(time.monotonic() + WARM_UP_SECONDS, self.ends)
        with ExitStack() as stack:
            started = []
            for entry in entries:
                output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
                process = stack.enter_context(self._process(self._script(entry), ROOT, output))
                started.append((entry, process, output))
            yield
            for entry, process, output in started:
                try:
                    status = process.wait(max(ends - time.monotonic(), 0))
                except subprocess.TimeoutExpired:
                    print(f"== unfinished, so its benchmarks compile the rest: {entry}", flush=True)
                    continue
                if status:
                    output.seek(0)
                    print(output.read()[-2000:])
                    print(f"== failed, so its benchmarks compile the rest: {entry}", flush=True)

    def _script(self, entry: str) -> list[str]:
        return [*f"bench/{entry}".split(), "--out", str(self.out)]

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
        with self._process(arguments, folder) as process:
            try:
                outcome = "failed" if process.wait(min(deadline, left)) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "timed out" if deadline <= left else "cut off"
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
        keys: Sequence[str] = (),
    ) -> None:
        """Runs a part, which passes only if the results then have each of the headline's `keys`."""
        result = self._python(name, arguments, deadline, folder)
        if result is None:
            return
        outcome, seconds = result
        missing = missing_keys(self.out, keys)
        if outcome == "passed" and missing:
            print(f"== failed after all, since it wrote no {' and no '.join(missing)}", flush=True)
            outcome = "failed"
            self.failed = True
        self.outcomes.record(kind, name, outcome, seconds)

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
            arguments = self._script(name)
            self.part("benchmarks", name, arguments, BENCHMARK_SECONDS, keys=BENCHMARKS[name])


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


def run_in_order(runner: Runner, parts: Collection[str]) -> dict[str, list[str]]:
    """Runs those of `KINDS` that are in `parts`, and returns the names that each one has."""
    outcomes = runner.outcomes

    def due(part: str, names: Collection[str]) -> list[str]:
        return outcomes.open(KINDS[part], list(names)) if part in parts else []

    def due_in_order(part: str, names: Collection[str]) -> list[str]:
        return sorted(due(part, names), key=list(names).index)

    first_command, *later_commands = [README + command for command in readme_commands()]
    opening = [first_command, GRADIENT_CHECK]
    names = {"readme": opening + later_commands, "benchmarks": list(BENCHMARKS), "tests": []}
    outcomes.expect("benchmarks", names["benchmarks"])
    unpassed = {part: due(part, names[part]) for part in ("readme", "benchmarks")}
    first_benchmarks = due_in_order("benchmarks", FIRST)

    # 1. Whatever times nothing, side by side.
    lists_tests = "readme" in parts or "tests" in parts
    with ThreadPoolExecutor(1) as thread, runner.warming_up(WARM_UPS if first_benchmarks else ()):
        listing = thread.submit(gpu_tests) if lists_tests else None
        runner.commands(due_in_order("readme", opening))

    # 2. The first figures. Tests that cannot be listed end the run only after them.
    runner.benchmarks(first_benchmarks)
    if listing is not None:
        names["tests"] = listing.result()
        outcomes.expect("tests", names["readme"] + names["tests"])
    unpassed["tests"] = due("tests", names["tests"])

    # 3. The rest. What has never run goes before what has failed.
    runner.benchmarks(due_in_order("benchmarks", SECOND) + due("benchmarks", OTHERS))
    runner.commands(due("readme", later_commands))
    runner.tests(unpassed["tests"])

    # 4. What had a pass already, while there is time.
    runs = {"readme": runner.commands, "benchmarks": runner.benchmarks, "tests": runner.tests}
    for part, run in runs.items():
        if part in parts:
            run([name for name in names[part] if name not in unpassed[part]])
    return names


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--minutes", type=float, default=60, help="the time limit (default: 60)")
    options.add_argument("--parts", nargs="+", choices=KINDS, default=list(KINDS))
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
    card = _card()
    check_folder(given.out, card)
    runner = Runner(given.out.resolve(), card, given.minutes * 60 - (time.monotonic() - began))
    absent = [name for name in PEERS if find_spec(name) is None]
    if absent and "benchmarks" in given.parts:
        print(f"The benchmarks beside {', '.join(absent)} will fail: install the [bench] extra")

    names = run_in_order(runner, given.parts)

    print(f"\n{runner.outcomes.path}: {read(runner.outcomes.path)['headline']}")
    for part in given.parts:
        left = runner.outcomes.open(KINDS[part], names[part])
        if left:
            print(
                f"{part}: {len(left)} of {len(names[part])} have no pass for this code, "
                f"such as {left[0]}",
            )
    sys.exit(runner.failed)


if __name__ == "__main__":
    main()
