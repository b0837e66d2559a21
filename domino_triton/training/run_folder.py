"""What a run keeps in its folder."""

import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

from .manifest import Manifest, saves_in
from .settings import SAVED, Settings

OURS = (SAVED, "metrics.jsonl", "checkpoints", "model", "overlap", "tensorboard", "loss.png")


def _replace_text(path: Path, text: str) -> None:
    (partial := path.with_name(f".{path.name}")).write_text(text, "utf-8")
    os.replace(partial, path)


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.metrics, self.checkpoints = self.path / "metrics.jsonl", self.path / "checkpoints"

    def check(self, settings: Settings) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"--out {self.path} is a file, not a folder")
        found = [self.path / name for name in OURS if (self.path / name).exists()]
        if found and not (settings.resume or settings.overwrite):
            raise ValueError(
                f"{self.path} already holds a run ({found[0].name}); add --resume or --overwrite, or use another --out"
            )
        if found and settings.resume and not (self.path / SAVED).is_file():
            raise ValueError(f"{self.path} has no {SAVED}, so it is not a run that can be resumed")
        for source in (settings.model, *settings.data, *settings.eval_data):
            if Path(source).exists() and any(Path(source).resolve().is_relative_to(path.resolve()) for path in found):
                raise ValueError(f"{source} lies in {self.path} and would be replaced; use another --out")

    def last_checkpoint(self) -> Manifest | None:
        return Manifest.read(self.checkpoints) if saves_in(self.checkpoints) else None

    def begin(self, settings: Settings, step: int) -> None:
        """Forgets whatever came after `step`, so that metrics.jsonl has each step once."""
        self.path.mkdir(parents=True, exist_ok=True)
        for path in (self.path / name for name in OURS if settings.overwrite):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        _replace_text(self.path / SAVED, settings.to_toml())
        _replace_text(self.metrics, "".join(json.dumps(line) + "\n" for line in self.history() if line["step"] <= step))

    def history(self) -> list[dict[str, Any]]:
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else ():
            try:
                lines.append(json.loads(text))
            except ValueError:  # A kill cut it short.
                continue
        return lines

    def append(self, line: dict[str, Any]) -> None:
        """JSON has no NaN, so a number that is not finite becomes null."""
        finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in line.items()}
        with self.metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")

    def plot_loss(self, title: str) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure, history = Figure(figsize=(7, 4), dpi=120, layout="constrained"), self.history()
        axes = figure.subplots()
        for key, label, style in ("loss", "training", "-"), ("eval_loss", "held out", "o-"):
            if points := [(line["step"], line[key]) for line in history if line.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", label=label, markersize=4)
                axes.legend(frameon=False)
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(self.path / "loss.png")
