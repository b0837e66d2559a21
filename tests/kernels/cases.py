"""Marks the cases that `make test` runs on the simulated card. `make test-all` runs every case."""

import pytest
import torch

from tests.compare import DTYPES


def main(*values):
    return pytest.param(*values, marks=pytest.mark.main)


dtypes = pytest.mark.parametrize(
    "dtype", [main(each) if each == torch.bfloat16 else each for each in DTYPES], ids=str
)
