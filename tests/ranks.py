"""Runs a test's body on real ranks: gloo on a CPU, or NCCL ranks that share the GPU."""

import functools
import importlib
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

import domino_triton as dt
from domino_triton.cli.launch import launch, preload
from domino_triton.scheduler.links import Late
from domino_triton.sharding.ranks import Ranks, ranks_of
from tests.command import ROOT

PRELOADED = ["tests.preloaded"]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def on_card(*parameters):
    """A case for the device "cuda", where only some of a test's cases need a card."""
    return pytest.param("cuda", *parameters, marks=pytest.mark.gpu)


def _body(module, name, arguments):
    torch.set_num_threads(1)
    torch.manual_seed(100 + rank())  # as in a job that nobody has seeded
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except Exception as error:
        # pytest cannot explain an assertion in another process, so show the values.
        frames = [
            f
            for f, _ in traceback.walk_tb(error.__traceback__)
            if f.f_globals["__name__"] == module
        ]
        values = {name: repr(value)[:80] for name, value in frames[-1].f_locals.items()}
        raise AssertionError(f"on rank {rank()}, with {values}") from error


def on_ranks(count):
    """Runs a test on `count` ranks: a number, or a function of the test's parameters.

    An assertion on any rank fails the test.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            ranks = count(arguments) if callable(count) else count
            preload(*PRELOADED)
            assert (
                launch(_body, [test.__module__, test.__name__, arguments], ranks, inline=False) == 0
            )

        return run

    return decorate


def _program(path, arguments, alone, environment, shown):
    if rank() == 0:
        os.dup2(os.open(shown, os.O_WRONLY), 1)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE") if alone else ():
        del os.environ[name]
    os.environ.update(environment)
    os.chdir(ROOT)
    sys.argv = [path, *arguments]
    try:
        if path.endswith(".py"):
            runpy.run_path(path, run_name="__main__")
        else:
            runpy.run_module(path, None, "__main__")
    except SystemExit as end:
        assert not end.code, end.code


def run_forked(path, *arguments, ranks=None, **environment):
    """Runs a script or a module with its imports already done: alone, or as under torchrun.

    Returns what it prints.
    """
    preload(*PRELOADED)
    with tempfile.NamedTemporaryFile() as shown:
        given = [path, list(map(str, arguments)), ranks is None, environment, shown.name]
        assert launch(_program, given, ranks or 1, inline=False) == 0
        return Path(shown.name).read_text()


def mesh(tp=None, device="cpu"):
    return dt.init(tp, device=device, share_gpu=True, timeout=120)


def late(mesh, seconds=0.001):
    ranks = ranks_of(mesh)
    return Ranks(Late(ranks.tp.group, seconds), Late(ranks.dp.group, seconds), ranks.device)


def gathered(value):
    """Every rank's value."""
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def rank():
    return int(os.environ["RANK"])
