import pytest

from tests import interpreter


@pytest.fixture(autouse=True, scope="session")
def _mended_interpreter():
    interpreter.mend()
