"""Lets a benchmark run to its end on a card with no values and no clock.

A process has this if SOFTCARD_REHEARSAL is set, and so do its children.
"""

import sys

import torch

# Longer than any window of a benchmark or the tuner, so that each times a single call.
MS_BETWEEN_EVENTS = 1000.0


def install():
    """Runs when the router's kernels have been imported, as they are by every benchmark."""
    torch.cuda.Event.elapsed_time = lambda start, end: MS_BETWEEN_EVENTS
    routing = sys.modules["domino_triton.kernels.routing"]
    routing.compiling_only = lambda: True  # The router then names expert 0, and not junk.
