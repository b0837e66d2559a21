"""How errors and warnings reach the terminal: one line each, with a user's text kept as text."""

import sys
import warnings
from typing import Any

EXPECTED = (
    ValueError,
    OSError,
    MemoryError,
    FloatingPointError,
)  # These name their cause, and need no traceback.


def one_line(text: object) -> str:
    return "".join(
        c if c.isprintable() else " " if c.isspace() else repr(c)[1:-1] for c in str(text)
    )


def in_words(error: object) -> str:
    """An error's message. Python's own MemoryError has none."""
    return str(error) or (
        "out of memory" if isinstance(error, MemoryError) else type(error).__name__
    )


def print_error(error: object) -> None:
    print(f"error: {one_line(in_words(error))}", file=sys.stderr, flush=True)


def plain_warnings() -> None:
    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        print(f"warning: {one_line(message)}", file=sys.stderr, flush=True)

    warnings.showwarning = show
