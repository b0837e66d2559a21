"""Whether a module's calls can be captured in graphs without being asked to."""

from collections.abc import Iterable

from ..planning.sublayer import Sublayer
from ..progress import show_progress
from ..scheduler.collectives import backend_of
from ..scheduler.hazards import caching_allocator, in_settings
from ..sharding.ranks import Ranks
from .kernel_checks import uncapturable_reference


def obstacle(ranks: Ranks, sublayers: Iterable[Sublayer]) -> str | None:
    """For ranks on GPUs."""
    if names := [type(sublayer).__name__ for sublayer in sublayers if not sublayer.capturable]:
        return f"a replay would skip the Python of dt.nn.{names[0]}"
    if ranks.pp.size > 1:
        return "this is a pipeline's stage"
    if ranks.tp.size > 1 and backend_of(ranks.tp.group, "cuda") == "gloo":
        return "gloo's collectives cannot be captured"
    if not caching_allocator():
        return "under the allocator's backend:cudaMallocAsync, graphs cannot share memory; leave that setting out"
    fatal = (str(hazard) for hazard in in_settings(ranks.tp.nccl) if hazard.fatal)
    return uncapturable_reference() or next(fatal, None)


def can_capture(ranks: Ranks, sublayers: Iterable[Sublayer]) -> bool:
    """On a GPU, says why not."""
    if ranks.device.type != "cuda":
        return False
    if reason := obstacle(ranks, sublayers):
        show_progress(f"calls are launched op by op, and not replayed from graphs: {reason}")
    return reason is None
