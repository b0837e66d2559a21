import pytest
import torch

from domino_triton.kernels import cards
from tests import interpreter
from tests.kernels.targets import TARGETS


@pytest.fixture(autouse=True, scope="session")
def _mended_interpreter():
    interpreter.mend()


@pytest.fixture(params=[name for name in TARGETS if name != "sm_90"])
def other_card(request, monkeypatch):
    """The interpreter takes that card's tiles and paths, but for its PTX."""
    if torch.cuda.is_available():
        pytest.skip("a GPU runs its own tiles")
    card = TARGETS[request.param].card._replace(sms=3)
    monkeypatch.setattr(cards, "of", lambda device: card)
    monkeypatch.setattr(cards.Card, "ptx", False)
    return card
