"""Which of TRL's trainers a class is, and how to stand in for a function that its module calls."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

SFT = "SFTTrainer"
DPO = "DPOTrainer"
KTO = "KTOTrainer"
REWARD = "RewardTrainer"
GRPO = "GRPOTrainer"
RLOO = "RLOOTrainer"
SUPPORTED = (SFT, DPO, KTO, REWARD, GRPO, RLOO)
ONLINE = (GRPO, RLOO)  # They train on completions that they generate.


def _bases_in_trl(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.startswith("trl.")]


def trl_trainer(kind: type) -> str | None:
    """Returns which of TRL's trainers a class is, if any. It refuses those that cannot work."""
    names = [base.__name__ for base in _bases_in_trl(kind)]
    for name in names:
        if name in SUPPORTED:
            return name
    if names:
        raise TypeError(f"TRL's {names[0]} is not supported; {', '.join(SUPPORTED)} are")
    return None


@contextmanager
def replaced_in_trl(owner: Any, **replacements: Any) -> Iterator[None]:
    """Replaces these global names in the modules of TRL that define the owner's class.

    It is for what TRL does in the middle of a long method, with no method of its own to override.
    overrides.py checks that TRL still uses the names.
    """
    modules = {sys.modules[base.__module__] for base in _bases_in_trl(type(owner))}
    with ExitStack() as stack:
        for module in modules:
            for name, replacement in replacements.items():
                if hasattr(module, name):
                    stack.enter_context(patch.object(module, name, replacement))
        yield
