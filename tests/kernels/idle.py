"""A card that runs nothing, and counts what Triton would have compiled, dispatched and launched."""

import os
from functools import cache
from types import SimpleNamespace

from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from domino_triton.kernels import launch
from tests.kernels.targets import TARGETS


@cache
def _binder(function, architecture):
    jit = function if isinstance(function, JITFunction) else JITFunction(function.fn, **function.kwargs)
    return create_function_from_signature(jit.signature, jit.params, make_backend(TARGETS[architecture].compiler))


def build_for(function, arguments, architecture="sm_90"):
    """Triton's own word on which code these arguments need."""
    return function.fn.__name__, str(_binder(function, architecture)(*map(launch._checked, arguments))[1])


class IdleCard:
    def __init__(self, monkeypatch):
        self.builds, self.launches, self.dispatches, self.device = set(), [], 0, 0
        active = SimpleNamespace(get_current_device=lambda: self.device, get_current_stream=lambda device: 7)
        monkeypatch.setattr(launch, "driver", SimpleNamespace(active=active))
        monkeypatch.setitem(os.environ, "TRITON_INTERPRET", "1")
        for kind in JITFunction, InterpretedFunction:
            monkeypatch.setattr(kind, "run", lambda *given, **named: self._dispatch(*given, **named))

    def _dispatch(self, function, *arguments, grid, warmup, **options):
        card, build = self, build_for(function, arguments)

        class Compiled:
            def __getitem__(self, grid):
                def run(*arguments, stream):
                    assert stream == 7 and len(grid) == 3 and build_for(function, arguments) == build
                    card.launches.append((build[0], grid))

                return run

        self.builds.add((*build, str(options)))
        self.launches.append((build[0], grid))
        self.dispatches += 1
        return Compiled()
