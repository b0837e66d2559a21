"""Learning rate schedules."""

import math


def rate_factor(schedule: str, step: int, warmup: int, steps: int) -> float:
    """Returns the learning rate of step 1, 2, ... `steps`, as a share of its peak.

    Every schedule warms up linearly. One that decays linearly would reach 0 a step after the last.
    """
    if step <= warmup:
        return step / warmup
    if schedule == "cosine":  # down to a tenth
        return 0.55 + 0.45 * math.cos(math.pi * (step - warmup - 1) / max(steps - warmup - 1, 1))
    decay_steps = {
        "constant": 1,
        "linear": steps - warmup,
        "wsd": min(steps // 5 + 1, steps - warmup),
    }
    return min((steps - step + 1) / decay_steps[schedule], 1.0)
