"""Runs a command with the simulated card: python -m tests.softcard COMMAND..."""

import os
import sys

from tests.softcard import environment
from tests.softcard.building import CannotBuild


def main(command):
    if not command:
        sys.exit(__doc__)
    try:
        os.execvpe(command[0], command, environment())
    except CannotBuild as error:
        sys.exit(f"softcard: {error}")
    except OSError as error:
        sys.exit(f"softcard: cannot run {command[0]}: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
