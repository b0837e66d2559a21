"""The suite's signatures, and the variable that puts references in place of its kernels."""

import inspect
from typing import get_type_hints

import pytest

from domino_triton.kernels.suite import REFERENCE_KERNELS, TRITON_KERNELS, KernelSuite
from domino_triton.tuning.kernel_checks import KERNELS, KernelChecks, uncapturable_reference


def names_and_defaults(function):
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


def test_launchers_and_references_have_the_defaults_of_their_signature():
    """mypy checks the names and the types, but not the values of defaults."""
    for name, protocol in get_type_hints(KernelSuite).items():
        _self, *stated = names_and_defaults(protocol.__call__)
        assert names_and_defaults(getattr(REFERENCE_KERNELS, name)) == stated, name
        assert names_and_defaults(getattr(TRITON_KERNELS, name))[: len(stated)] == stated, name


def replaced_by(value, monkeypatch):
    monkeypatch.setenv("DOMINO_TRITON_REFERENCE", value)
    suite = KernelChecks(ranks=None, on=False).watched(TRITON_KERNELS)
    return {name for name in KERNELS if getattr(suite, name) is getattr(REFERENCE_KERNELS, name)}


@pytest.mark.parametrize(
    ("value", "kernels", "capturable"),
    [
        ("", set(), True),
        ("matmul,join", {"matmul", "add_norm_fwd", "add_norm_bwd"}, True),
        ("add_norm_bwd", {"add_norm_bwd"}, True),
        (" cross_entropy, ", {"cross_entropy_fwd", "cross_entropy_bwd"}, True),
        ("attention", {name for name in KERNELS if "attention" in name}, False),
        ("attention_bwd", {name for name in KERNELS if "attention_" in name}, False),
        ("deltanet_fwd", {"deltanet_fwd", "deltanet_bwd"}, False),
        ("experts", {name for name in KERNELS if name.startswith("grouped_")}, False),
    ],
)
def test_the_variable_takes_kernels_and_groups_of_them(value, kernels, capturable, monkeypatch):
    assert replaced_by(value, monkeypatch) == kernels
    assert (uncapturable_reference() is None) == capturable


def test_an_unknown_name_is_refused_with_the_known_ones(monkeypatch):
    with pytest.raises(ValueError, match=r"'joint', which is not one of matmul, .* groups .*join"):
        replaced_by("matmul,joint", monkeypatch)
