"""Draws timelines: a row a lane, a colour a chunk."""

from collections.abc import Mapping
from pathlib import Path

from ..scheduler.timeline import Timeline

COLOURS = ("#2f6fb5", "#e8912d", "#3d9a5f", "#b5517f", "#7a62b8", "#8c6d4f")
NO_CHUNK = "#9aa0a6"


def draw(timelines: Mapping[str, Timeline], title: str, path: Path) -> None:
    """One above another, on one time axis."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    heights = [len(timeline.lanes()) + 0.3 for timeline in timelines.values()]
    figure = Figure(
        figsize=(11, 1.2 + 0.33 * sum(heights) + 0.35 * len(heights)), dpi=130, layout="constrained"
    )
    panels = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (name, timeline) in zip(panels, timelines.items(), strict=True):
        lanes = timeline.lanes()
        for row, lane in enumerate(lanes):
            own = [i for i in timeline.intervals if i.lane == lane]
            bars = [(i.start - timeline.origin, i.end - i.start) for i in own]
            colours = [
                NO_CHUNK if i.chunk is None else COLOURS[i.chunk % len(COLOURS)] for i in own
            ]
            axes.broken_barh(
                bars, (row - 0.4, 0.8), facecolors=colours, edgecolors="white", linewidth=0.15
            )
        summary = (
            f"{timeline.step_ms:.1f} ms, {timeline.hidden_fraction:.0%} of collective time hidden"
        )
        axes.set_title(
            f"{name}: {summary if lanes else 'nothing was recorded'}",
            loc="left",
            fontsize=10,
            parse_math=False,
        )
        axes.set_yticks(range(len(lanes)), lanes)
        axes.set_ylim(len(lanes) - 0.45, -0.55)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[-1].set_xlabel("milliseconds")
    panels[-1].set_xlim(0, 1.01 * max(timeline.step_ms for timeline in timelines.values()) or 1)
    used = {i.chunk for timeline in timelines.values() for i in timeline.intervals}
    legend = [
        Patch(color=COLOURS[c % len(COLOURS)], label=f"chunk {c}")
        for c in sorted(c for c in used if c is not None)
    ]
    legend += [Patch(color=NO_CHUNK, label="whole batch")] if None in used else []
    figure.legend(
        handles=legend,
        loc="outside lower right",
        ncols=max(len(legend), 1),
        frameon=False,
        fontsize=9,
    )
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, parse_math=False)
    figure.savefig(path)
