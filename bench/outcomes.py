"""gpu-tests.json: what has passed on a GPU, and at which code. It is also the pytest plugin that fills that file."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from bench import results_file

FORMAT_VERSION = 1
_FLOORS = ("sharding", "planning", "tuning", "nn", "models")
_ENGINE = ("kernels/*.py", "scheduler/*.py", *(f"domino_triton/{name}/*.py" for name in _FLOORS))
DEPENDS_ON = {
    "tests": (*_ENGINE, "domino_triton/**/*.py", "domino_triton/**/*.jinja", "tests/**/*.py"),
    "benchmarks": (*_ENGINE, "domino_triton/training/*.py", "bench/*.py"),
}


class Outcomes:
    """Every change goes to the file at once. `kind` is "benchmarks" or "tests", the README's commands among them."""

    def __init__(self, folder: Path, card: str) -> None:
        self.path, self.commit = folder / "gpu-tests.json", results_file.commit()
        self.current = {
            kind: {"code": results_file.code_of(files), "card": card}
            for kind, files in DEPENDS_ON.items()
        }

    def _passed(self, kind: str, entry: dict[str, Any]) -> bool:
        return entry.get("outcome") == "passed" and self.current[kind].items() <= entry.items()

    def open(self, kind: str, names: list[str]) -> list[str]:
        """Those with no pass for this code on this card: the ones never run first, and then in the given order."""
        held = results_file.read(self.path).get(kind, {})
        unsettled = [name for name in names if not self._passed(kind, held.get(name, {}))]
        return sorted(unsettled, key=lambda name: "commit" in held.get(name, {}))

    def unrun(self, kind: str, names: list[str]) -> list[str]:
        """Those with no outcome at all for this code on this card."""
        held = results_file.read(self.path).get(kind, {})
        return [
            name for name in names if not self.current[kind].items() <= held.get(name, {}).items()
        ]

    def expect(self, kind: str, names: list[str]) -> None:
        """Lists them all, so that one which never ran counts against the share, and forgets those that are gone."""
        held = results_file.read(self.path).get(kind, {})
        self._write(kind, {name: held.get(name, {"outcome": "not run"}) for name in names})

    def record(self, kind: str, name: str, outcome: str, seconds: float) -> None:
        entry = {
            "outcome": outcome,
            "commit": self.commit,
            **self.current[kind],
            "seconds": round(seconds, 1),
        }
        self._write(kind, results_file.read(self.path).get(kind, {}) | {name: entry})

    def _write(self, kind: str, entries: dict[str, Any]) -> None:
        contents = (
            {"version": FORMAT_VERSION, "headline": {}}
            | results_file.read(self.path)
            | {kind: entries}
        )
        tests = contents.get("tests", {})
        passed = sum(self._passed("tests", entry) for entry in tests.values())
        contents["headline"] = {
            "share_passed": passed / max(len(tests), 1),
            "passed": passed,
            "tests": len(tests),
        }
        results_file.write(self.path, contents)


class _Recorder:
    def __init__(self, outcomes: Outcomes) -> None:
        self.outcomes, self.phases = outcomes, defaultdict[str, list[Any]](list)

    def pytest_runtest_logreport(self, report: Any) -> None:
        """A test has passed once its teardown has too. A worker that crashes sends no teardown."""
        (phases := self.phases[report.nodeid]).append(report)
        if report.when == "teardown" or report.failed:
            worst = min(
                (phase.outcome for phase in phases), key=("failed", "skipped", "passed").index
            )
            self.outcomes.record(
                "tests", report.nodeid, worst, sum(phase.duration for phase in phases)
            )


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", type=Path, help="the folder of gpu-tests.json")
    parser.addoption("--card", help="the name of the GPU")


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports here.
        config.pluginmanager.register(
            _Recorder(Outcomes(config.getoption("outcomes"), config.getoption("card")))
        )
