"""Lines on stderr that say what a first call is spending its time on."""

import sys

import torch.distributed as dist

CLEAR_LINE = "\r\x1b[K"


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def show_progress(text: str, passing: bool = False) -> None:
    """Prints on the first rank. A passing line shows only on a terminal, until the next one."""
    if not is_first_rank():
        return
    if sys.stderr.isatty():
        end = "\r" if passing else "\n"
        print(f"{CLEAR_LINE}tuning: {text}", end=end, file=sys.stderr, flush=True)
    elif not passing:
        print(f"tuning: {text}", file=sys.stderr, flush=True)
