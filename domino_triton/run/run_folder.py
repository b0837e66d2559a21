"""A run's folder: its lock, its metrics, and the checks that keep a run from losing anything."""

import io
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..folders import writing
from ..models.files.hub import ADAPTER, CONFIG
from ..models.files.model_folder import FolderContents
from ..models.files.replacing import recover, replace_file
from ..training.manifest import Manifest, saves_in
from . import ownership
from .settings import SETTINGS_FILE, Settings

LOCK = ".domino-triton.lock"
# Enough for the ranks of a run that was just killed to go, and for another launch's check.
LOCK_SECONDS = 2.0

Metrics = dict[str, Any]  # a line of metrics.jsonl


class RunFolder:
    """The files under --out. The object holds only their paths.

    settings.toml and metrics.jsonl are there once a run has begun, and checkpoints/ grows as it
    goes. model/ and then loss.png come at its end, so the picture says that it has finished.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.picture = self.path / "loss.png"

    # The lock

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The system drops the lock when its process ends, however that happens.
        try:
            lock = FileLock(self.path / LOCK).acquire(LOCK_SECONDS, poll_interval=0.01)
        except Timeout:
            raise ValueError(
                f"{self.path} is in use by another run; wait for it or end it, or use another --out"
            ) from None
        with lock:
            yield

    def refuse_if_locked(self) -> None:
        """Tries the lock and changes nothing, so that a refusal comes before the data is read."""
        if (self.path / LOCK).is_file():
            # A finished run may have been made read-only.
            with suppress(PermissionError), self._locked():
                pass

    @contextmanager
    def locked_for_run(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            try:
                yield
            finally:
                with suppress(OSError):  # A full disk has been reported already.
                    self._note_saves()

    # Before a run

    def check(self, settings: Settings) -> None:
        """Refuses a folder in which the run would lose something. It first tidies up any kill."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out {self.path} is a file, not a folder")
        recover(self.path)
        recover(self.model)
        occupied = ownership.occupied_paths(self.path)
        if not occupied:
            return
        self._refuse_inputs_among(occupied, settings)
        if not ownership.is_run(self.path):
            raise ValueError(
                f"{self.path} has no {SETTINGS_FILE} of a run's, so its {occupied[0].name} is "
                "someone else's and is neither resumed nor replaced; move it, or use another --out"
            )
        if not (settings.resume or settings.overwrite):
            raise ValueError(
                f"{self.path} already holds a run; add --resume or --overwrite, "
                "or use another --out"
            )
        foreign = ownership.foreign_files(self.path, overwriting=settings.overwrite)
        if foreign:
            raise ValueError(
                f"the run did not write {foreign[0]}, which would be lost; "
                "move it, or use another --out"
            )
        if settings.resume:
            self._refuse_lost_checkpoints()

    def _refuse_inputs_among(self, occupied: list[Path], settings: Settings) -> None:
        names = [settings.model, settings.tokenizer, settings.chat_template]
        names += settings.data + settings.eval_data
        for name in filter(None, names):
            source = Path(name).expanduser()
            if not source.exists():
                continue
            if any(source.resolve().is_relative_to(path.resolve()) for path in occupied):
                raise ValueError(
                    f"{source} lies in {self.path} and would be replaced; use another --out"
                )

    def _refuse_lost_checkpoints(self) -> None:
        if saves_in(self.checkpoints):
            return
        if FolderContents.of(self.model).weights():
            raise ValueError(
                f"{self.path} has a finished model but no checkpoint to resume from; to train that "
                f"model further, start from {self.model} with another --out, or to start again and "
                "replace it, use --overwrite"
            )
        if (self.path / ownership.HAS_SAVED).exists() or self.picture.exists():
            raise ValueError(
                f"the run's saves are gone from {self.checkpoints}; put them back, "
                "or start again with --overwrite"
            )

    def last_checkpoint(self) -> Manifest | None:
        return Manifest.read(self.checkpoints) if saves_in(self.checkpoints) else None

    def finished(self, step: int, evaluated: bool) -> bool:
        """Whether all that follows the last step was done; with `evaluated`, its evaluation too."""
        history = self.history()
        last = history[-1] if history else {}
        if last.get("step") != step or (evaluated and "eval_loss" not in last):
            return False
        exported = (self.model / CONFIG).exists() or (self.model / ADAPTER[0]).exists()
        return exported and self.picture.exists()

    # During a run

    def begin(self, settings: Settings, step: int) -> None:
        """Writes the settings, and forgets whatever came after `step`, so no step is in twice."""
        saved = settings.to_toml().encode()
        if settings.overwrite and ownership.is_run(self.path):
            self.check(settings)  # The first step may have taken minutes.
            ownership.replace_run(self.path, {SETTINGS_FILE: saved, self.metrics.name: b""})
            return
        self.picture.unlink(missing_ok=True)
        if step == 0:  # `rm -r FOLDER/*` leaves an earlier run's note.
            (self.path / ownership.HAS_SAVED).unlink(missing_ok=True)
        replace_file(self.path / SETTINGS_FILE, saved)
        self._replace_history(line for line in self.history() if line["step"] <= step)

    def history(self) -> list[Metrics]:
        if not self.metrics.is_file():
            return []
        lines = []
        for text in self.metrics.read_bytes().splitlines():
            with suppress(ValueError):  # A kill cut it short.
                lines.append(json.loads(text))
        return lines

    def append(self, line: Metrics) -> None:
        with writing(self.metrics), self.metrics.open("a") as file:
            file.write(_json_line(line))
            self._note_saves()

    def amend(self, step: int, more: Metrics) -> None:
        """Adds numbers to a step's line."""
        lines = (line | more if line["step"] == step else line for line in self.history())
        self._replace_history(lines)

    def _replace_history(self, lines: Iterable[Metrics]) -> None:
        replace_file(self.metrics, "".join(map(_json_line, lines)).encode())

    def _note_saves(self) -> None:
        """Leaves a note, to tell a run whose checkpoints were deleted from one that had none."""
        note = self.path / ownership.HAS_SAVED
        if not note.exists() and saves_in(self.checkpoints):
            note.touch()

    def plot_loss(self, title: str) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        history = self.history()
        figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
        axes = figure.subplots()
        for key, label, style in ("loss", "training", "-"), ("eval_loss", "held out", "o-"):
            lines = [line for line in history if line.get(key) is not None]
            if not lines:
                continue
            steps = [line["step"] for line in lines]
            losses = [line[key] for line in lines]
            axes.plot(steps, losses, style if len(lines) > 1 else "o", label=label, markersize=4)
            axes.legend(frameon=False)
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        replace_file(self.picture, picture.getvalue())


def _json_line(line: Metrics) -> str:
    """Spells a line of metrics.jsonl. JSON has no NaN, so a number that is not finite is null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in line.items()
    }
    return json.dumps(finite) + "\n"
