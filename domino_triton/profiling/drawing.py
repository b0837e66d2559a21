"""Draws timelines, with a row for each lane and a colour for each chunk."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .timeline import Timeline

COLOURS = ("#2f6fb5", "#e8912d", "#3d9a5f", "#b5517f", "#7a62b8", "#8c6d4f")
NO_CHUNK = "#9aa0a6"


def draw(timelines: Mapping[str, Timeline], title: str, path: Path) -> None:
    """Draws the timelines one above another, on one time axis."""
    from matplotlib.figure import Figure

    heights = [len(timeline.lanes()) + 0.3 for timeline in timelines.values()]
    inches = 1.2 + 0.33 * sum(heights) + 0.35 * len(heights)
    figure = Figure(figsize=(11, inches), dpi=130, layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (name, timeline) in zip(panels, timelines.items(), strict=True):
        _draw_panel(axes, name, timeline)
    longest = max(timeline.step_ms for timeline in timelines.values())
    panels[-1].set_xlabel("milliseconds")
    panels[-1].set_xlim(0, 1.01 * longest or 1)
    _add_legend(figure, timelines.values())
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, parse_math=False)
    figure.savefig(path)


def _colour(chunk: int | None) -> str:
    return NO_CHUNK if chunk is None else COLOURS[chunk % len(COLOURS)]


def _draw_panel(axes: Any, name: str, timeline: Timeline) -> None:
    lanes = timeline.lanes()
    for row, lane in enumerate(lanes):
        own = [each for each in timeline.intervals if each.lane == lane]
        axes.broken_barh(
            [(each.start - timeline.origin, each.end - each.start) for each in own],
            (row - 0.4, 0.8),
            facecolors=[_colour(each.chunk) for each in own],
            edgecolors="white",
            linewidth=0.15,
        )
    summary = "nothing was recorded"
    if lanes:
        hidden = timeline.hidden_fraction
        summary = f"{timeline.step_ms:.1f} ms, {hidden:.0%} of collective time hidden"
    axes.set_title(f"{name}: {summary}", loc="left", fontsize=10, parse_math=False)
    axes.set_yticks(range(len(lanes)), lanes)
    axes.set_ylim(len(lanes) - 0.45, -0.55)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _add_legend(figure: Any, timelines: Iterable[Timeline]) -> None:
    from matplotlib.patches import Patch

    used = {each.chunk for timeline in timelines for each in timeline.intervals}
    chunks = sorted(chunk for chunk in used if chunk is not None)
    patches = [Patch(color=_colour(chunk), label=f"chunk {chunk}") for chunk in chunks]
    if None in used:
        patches.append(Patch(color=NO_CHUNK, label="whole batch"))
    figure.legend(
        handles=patches,
        loc="outside lower right",
        ncols=max(len(patches), 1),
        frameon=False,
        fontsize=9,
    )
