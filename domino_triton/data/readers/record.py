"""A record as it comes out of a file, and the limit on its size."""

from typing import Any, NamedTuple

RECORD_LIMIT = 2**24  # characters, also of one stretch of white space


class Passage(NamedTuple):
    """A stretch of a text file, which is one document however long it is."""

    text: str
    first: bool
    last: bool


class Record(NamedTuple):
    value: Any
    where: str
    size: int  # about, in characters
    columnar: bool = False  # A table fills in nulls for the keys that other rows have.


def check_size(characters: int, where: str) -> None:
    if characters > RECORD_LIMIT:
        raise ValueError(
            f"{where}: the record is over the limit of {RECORD_LIMIT:,} characters; split it"
        )


def check_blank(characters: int, where: str) -> None:
    if characters > RECORD_LIMIT:
        raise ValueError(
            f"{where}: the white space here is over the limit of {RECORD_LIMIT:,} characters; remove it"
        )
