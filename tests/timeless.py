"""Spares the simulated card the work whose only result is a time."""

import os
from contextlib import nullcontext
from unittest import mock


def without_values(function, but_first=0):
    """The simulated card gives no times, so what only the tuner's clock sees is not computed."""

    def wrapped(*arguments):
        calls.append(None)
        with (
            mock.patch.dict(os.environ, SOFTCARD_VALUES="0")
            if len(calls) > but_first
            else nullcontext()
        ):
            return function(*arguments)

    calls = []
    return wrapped
