import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import driver

from domino_triton.kernels import cards
from tests import softcard
from tests.kernels import stamps
from tests.kernels.targets import TARGETS

FEW_SMS = 3  # so that persistent loops go round


def pytest_collection_modifyitems(config, items):
    """Leaves out a test that takes `built_architecture` if it has passed on these kernels."""

    def has_passed(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return "built_architecture" in parameters and stamps.is_current(
            parameters["built_architecture"]
        )

    passed = [item for item in items if has_passed(item)]
    config.hook.pytest_deselected(items=passed)
    items[:] = [item for item in items if item not in passed]


@pytest.fixture(autouse=True)
def _few_sms_on_the_simulated_card(request, monkeypatch):
    if request.node.get_closest_marker("gpu") and softcard.active():
        card = cards.of(torch.device("cuda"))._replace(sms=FEW_SMS)
        monkeypatch.setattr(cards, "of", lambda device: card)


@pytest.fixture
def compile_for(monkeypatch):
    """Gives a function that makes Triton take the simulated card for another of NVIDIA's.

    Its argument is a compute capability, such as 80 for an A100.
    """

    def switch(capability, device=None):
        monkeypatch.setenv("SOFTCARD_SM", str(capability))
        monkeypatch.setattr(
            driver.active, "get_current_target", lambda: GPUTarget("cuda", capability, 32)
        )
        # Triton keeps kernels and limits by device number, so that card has a number of its own.
        monkeypatch.setattr(driver.active, "get_current_device", lambda: device or capability)
        monkeypatch.setattr(
            driver.active,
            "get_current_stream",
            lambda device: torch.cuda.current_stream().cuda_stream,
        )

    return switch


@pytest.fixture(params=[name for name in TARGETS if name != "sm_90"])
def other_card(request, monkeypatch, compile_for, _few_sms_on_the_simulated_card):
    """For tests marked `softcard`: the kernels take that card's tiles, paths and types.

    gfx942's go through NVIDIA's compiler, which is let accept its fp8 type. test_build.py uses
    AMD's compiler.
    """
    card = TARGETS[request.param].card._replace(sms=FEW_SMS)
    monkeypatch.setattr(cards, "of", lambda device: card)
    if card.amd:
        compile_for(80, device=942)
        monkeypatch.setattr(
            CUDAOptions, "supported_fp8_dtypes", (*CUDAOptions.supported_fp8_dtypes, "fp8e4b8")
        )
    else:
        compile_for(int(card.architecture.removeprefix("sm_")))
    return card
