"""Lines on stderr that say what a first call is spending its time on."""

import sys

import torch.distributed as dist


def is_first_rank() -> bool:
    return not (dist.is_initialized() and dist.get_rank())


def show_progress(text: str, passing: bool = False) -> None:
    """On the first rank. A passing line shows only on a terminal, where the next one replaces it."""
    if not is_first_rank():
        return
    if sys.stderr.isatty():
        print(f"\r\x1b[Ktuning: {text}", end="\r" if passing else "\n", file=sys.stderr, flush=True)
    elif not passing:
        print(f"tuning: {text}", file=sys.stderr, flush=True)
