"""The learning rate at each step, as a share of its peak."""

import math


def rate_factor(schedule: str, step: int, warmup: int, steps: int) -> float:
    """For step 1, 2, ... Each rises in a line. Those that fall in a line would reach 0 one step after the last."""
    if step <= warmup:
        return step / warmup
    if schedule == "cosine":  # down to a tenth
        return 0.55 + 0.45 * math.cos(math.pi * (step - warmup - 1) / max(steps - warmup - 1, 1))
    falling = {"constant": 1, "linear": steps - warmup, "wsd": min(steps // 5 + 1, steps - warmup)}[
        schedule
    ]
    return min((steps - step + 1) / falling, 1.0)
