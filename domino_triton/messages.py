"""How errors and warnings reach the terminal: one line each, with a user's text kept as text."""

import sys
import warnings
from typing import Any

# These name their cause, and need no traceback.
EXPECTED = (ValueError, OSError, MemoryError, FloatingPointError)


def one_line(text: object) -> str:
    """Turns line breaks into spaces, and spells out control characters such as ESC."""
    return "".join(map(_printable, str(text)))


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else repr(character)[1:-1]


def in_words(error: object) -> str:
    """Returns an error's message. Python's own MemoryError has none."""
    if str(error):
        return str(error)
    return "out of memory" if isinstance(error, MemoryError) else type(error).__name__


def print_error(error: object) -> None:
    print(f"error: {one_line(in_words(error))}", file=sys.stderr, flush=True)


def plain_warnings() -> None:
    """Has this process print each warning as one line, without its source."""

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        print(f"warning: {one_line(message)}", file=sys.stderr, flush=True)

    warnings.showwarning = show
