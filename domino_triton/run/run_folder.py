"""What a run keeps in its folder."""

import io
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..folders import writing
from ..models.hub import ADAPTER
from ..models.model_folder import Contents
from ..models.replacing import recover, replace_file
from ..training.manifest import Manifest, saves_in
from . import ownership
from .settings import SAVED, Settings

LOCK = ".domino-triton.lock"
LOCK_SECONDS = (
    2.0  # for the ranks of a run that was just killed to go, and for another launch's glance
)


def _as_json(line: dict[str, Any]) -> str:
    """JSON has no NaN, so a number that is not finite becomes null."""
    return (
        json.dumps(
            {
                k: None if isinstance(v, float) and not math.isfinite(v) else v
                for k, v in line.items()
            }
        )
        + "\n"
    )


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.metrics, self.checkpoints = self.path / "metrics.jsonl", self.path / "checkpoints"
        self.model, self.picture = self.path / "model", self.path / "loss.png"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however that happens."""
        try:
            lock = FileLock(self.path / LOCK).acquire(LOCK_SECONDS, poll_interval=0.01)
        except Timeout:
            raise ValueError(
                f"{self.path} is in use by another run; wait for it or end it, or use another --out"
            ) from None
        with lock:
            yield

    def refuse_if_held(self) -> None:
        """A glance that changes nothing, so that the refusal comes before the data is read."""
        if (self.path / LOCK).is_file():
            with (
                suppress(PermissionError),
                self._locked(),
            ):  # A finished run may have been made read-only.
                pass

    @contextmanager
    def held(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            try:
                yield
            finally:
                with suppress(OSError):  # A full disk has been reported already.
                    self._note_saves()

    def _note_saves(self) -> None:
        """So that a run whose checkpoints were deleted can be told from one that never had any."""
        note = self.path / ownership.HAS_SAVED
        if not note.exists() and saves_in(self.checkpoints):
            note.touch()

    def _refuse_lost_checkpoints(self) -> None:
        if saves_in(self.checkpoints):
            return
        if Contents.of(self.model).weights():
            raise ValueError(
                f"{self.path} has a finished model but no checkpoint to resume from; to train that model further, "
                f"start from {self.model} with another --out, or to start again and replace it, use --overwrite"
            )
        if (self.path / ownership.HAS_SAVED).exists() or self.picture.exists():
            raise ValueError(
                f"the run's saves are gone from {self.checkpoints}; put them back, or start again with --overwrite"
            )

    def check(self, settings: Settings) -> None:
        """Refuses a folder in which the run would lose something. It first tidies up after a kill."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out {self.path} is a file, not a folder")
        recover(self.path)
        recover(self.model)
        if not (found := ownership.taken(self.path)):
            return
        named = (
            settings.model,
            settings.tokenizer,
            settings.chat_template,
            *settings.data,
            *settings.eval_data,
        )
        for source in (Path(name).expanduser() for name in named if name):
            if source.exists() and any(
                source.resolve().is_relative_to(path.resolve()) for path in found
            ):
                raise ValueError(
                    f"{source} lies in {self.path} and would be replaced; use another --out"
                )
        if not ownership.is_run(self.path):
            cause = (
                f"{self.path} has no {SAVED} of a run's, so its {found[0].name} is someone else's"
            )
            raise ValueError(
                f"{cause} and is neither resumed nor replaced; move it, or use another --out"
            )
        if not (settings.resume or settings.overwrite):
            raise ValueError(
                f"{self.path} already holds a run; add --resume or --overwrite, or use another --out"
            )
        if strangers := ownership.in_the_way(self.path, overwriting=settings.overwrite):
            raise ValueError(
                f"the run did not write {strangers[0]}, which would be lost; move it, or use another --out"
            )
        if settings.resume:
            self._refuse_lost_checkpoints()

    def last_checkpoint(self) -> Manifest | None:
        return Manifest.read(self.checkpoints) if saves_in(self.checkpoints) else None

    def finished(self, step: int, evaluated: bool) -> bool:
        """Whether all that follows the last step was done. The picture goes when a run begins, and is drawn last."""
        last = (self.history() or [{}])[-1]
        done = last.get("step") == step and ("eval_loss" in last or not evaluated)
        return (
            done
            and self.picture.exists()
            and any((self.model / name).exists() for name in ("config.json", ADAPTER[0]))
        )

    def begin(self, settings: Settings, step: int) -> None:
        """Forgets whatever came after `step`, so that metrics.jsonl has each step once."""
        if settings.overwrite and ownership.is_run(self.path):
            self.check(settings)  # The first step may have taken minutes.
            ownership.replace_run(
                self.path, {SAVED: settings.to_toml().encode(), self.metrics.name: b""}
            )
            return
        self.picture.unlink(missing_ok=True)
        if step == 0:  # `rm -r FOLDER/*` leaves an earlier run's note.
            (self.path / ownership.HAS_SAVED).unlink(missing_ok=True)
        replace_file(self.path / SAVED, settings.to_toml().encode())
        self._replace_history(line for line in self.history() if line["step"] <= step)

    def _replace_history(self, lines: Iterable[dict[str, Any]]) -> None:
        replace_file(self.metrics, "".join(map(_as_json, lines)).encode())

    def history(self) -> list[dict[str, Any]]:
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            try:
                lines.append(json.loads(text))
            except ValueError:  # A kill cut it short.
                continue
        return lines

    def append(self, line: dict[str, Any]) -> None:
        with writing(self.metrics), self.metrics.open("a") as file:
            file.write(_as_json(line))
            self._note_saves()

    def amend(self, step: int, more: dict[str, Any]) -> None:
        self._replace_history(
            line | more if line["step"] == step else line for line in self.history()
        )

    def plot_loss(self, title: str) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure, history = Figure(figsize=(7, 4), dpi=120, layout="constrained"), self.history()
        axes = figure.subplots()
        for key, label, style in ("loss", "training", "-"), ("eval_loss", "held out", "o-"):
            if points := [
                (line["step"], line[key]) for line in history if line.get(key) is not None
            ]:
                axes.plot(
                    *zip(*points, strict=True),
                    style if len(points) > 1 else "o",
                    label=label,
                    markersize=4,
                )
                axes.legend(frameon=False)
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        replace_file(self.picture, picture.getvalue())
