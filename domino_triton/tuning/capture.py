"""Whether a module's calls can be captured in graphs without being asked to."""

from collections.abc import Iterable

from ..planning.sublayer import Sublayer
from ..scheduler.collectives import backend_of
from ..scheduler.hazards import in_settings
from ..sharding.ranks import Ranks
from .cache import show_progress


def has_graphs(ranks: Ranks) -> bool:
    return ranks.device.type == "cuda"


def obstacle(ranks: Ranks, sublayers: Iterable[Sublayer]) -> str | None:
    if names := [type(sublayer).__name__ for sublayer in sublayers if not sublayer.capturable]:
        return f"a replay would skip the Python of dt.nn.{names[0]}"
    if ranks.pp.size > 1:
        return "this is a pipeline's stage"
    if ranks.tp.size > 1 and backend_of(ranks.tp.group, "cuda") == "gloo" and ranks.device.type == "cuda":
        return "gloo's collectives cannot be captured"
    hazards = in_settings(ranks.tp.nccl) if ranks.device.type == "cuda" else []
    return next((str(hazard) for hazard in hazards if hazard.fatal), None)


def can_capture(ranks: Ranks, sublayers: Iterable[Sublayer]) -> bool:
    """On a GPU, says why not."""
    if has_graphs(ranks) and (reason := obstacle(ranks, sublayers)):
        show_progress(f"calls are launched op by op, and not replayed from graphs: {reason}")
        return False
    return has_graphs(ranks)
