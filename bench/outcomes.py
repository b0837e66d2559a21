"""gpu-tests.json: what has passed on a GPU, and at which code.

This is also the pytest plugin that fills that file.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

from bench import results_file

FORMAT_VERSION = 1
_FOLDERS = ("sharding", "cluster", "profiling", "planning", "graphs", "tuning", "nn")
_FOLDERS += ("generation", "models")
_ENGINE = (
    "kernels/*.py",
    "scheduler/*.py",
    *(f"domino_triton/{name}/**/*.py" for name in _FOLDERS),
)
_ABOVE_MODELS = ("domino_triton/training/*.py", "domino_triton/integrations/*.py")
DEPENDS_ON = {
    "tests": (*_ENGINE, "domino_triton/**/*.py", "domino_triton/**/*.jinja", "tests/**/*.py"),
    "benchmarks": (*_ENGINE, *_ABOVE_MODELS, "bench/*.py"),
}


class Outcomes:
    """The file's entries for one card. Every change is written at once.

    `kind` is "benchmarks" or "tests". The README's commands count as tests.
    """

    def __init__(self, folder: Path, card: str) -> None:
        self.path = folder / "gpu-tests.json"
        self.commit = results_file.commit()
        self.current = {
            kind: {"code": results_file.code_of(files), "card": card}
            for kind, files in DEPENDS_ON.items()
        }

    def _passed(self, kind: str, entry: dict[str, Any]) -> bool:
        return entry.get("outcome") == "passed" and self.current[kind].items() <= entry.items()

    def open(self, kind: str, names: list[str]) -> list[str]:
        """Returns the names with no pass for this code on this card, the never run ones first."""
        held = results_file.read(self.path).get(kind, {})
        unsettled = [name for name in names if not self._passed(kind, held.get(name, {}))]
        return sorted(unsettled, key=lambda name: "commit" in held.get(name, {}))

    def unrun(self, kind: str, names: list[str]) -> list[str]:
        """Returns the names with no outcome at all for this code on this card."""
        held = results_file.read(self.path).get(kind, {})
        return [
            name for name in names if not self.current[kind].items() <= held.get(name, {}).items()
        ]

    def expect(self, kind: str, names: list[str]) -> None:
        """Lists exactly these names, so that one which never ran counts as not passed."""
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
        contents: dict[str, Any] = {"version": FORMAT_VERSION, "headline": {}}
        contents |= results_file.read(self.path)
        contents[kind] = entries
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
        self.outcomes = outcomes
        self.phases = defaultdict[str, list[Any]](list)

    def pytest_runtest_logreport(self, report: Any) -> None:
        """A test has passed once its teardown has too. A worker that crashes sends no teardown."""
        phases = self.phases[report.nodeid]
        phases.append(report)
        if report.when == "teardown" or report.failed:
            worst_first = ("failed", "skipped", "passed")
            worst = min((phase.outcome for phase in phases), key=worst_first.index)
            seconds = sum(phase.duration for phase in phases)
            self.outcomes.record("tests", report.nodeid, worst, seconds)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", type=Path, help="the folder of gpu-tests.json")
    parser.addoption("--card", help="the name of the GPU")


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports here.
        outcomes = Outcomes(config.getoption("outcomes"), config.getoption("card"))
        config.pluginmanager.register(_Recorder(outcomes))
