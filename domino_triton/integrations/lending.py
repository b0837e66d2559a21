"""Attributes that an object has only while a trainer needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def lent(target: object, **attributes: Any) -> Iterator[None]:
    """Inside the block the target has these attributes, which hide any methods by their names."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
