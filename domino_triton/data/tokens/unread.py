"""Refuses a record with a field that bears on what is learnt, and that its form would leave unread."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from ..fields import field_name

MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# With one of these words, a field describes another, as input_length does.
_DESCRIBING = re.compile(
    r"(^|_)(ids?|idx|index|len|length|size|count|num|tokens?|quality|score|type|name|source|lang|language|format|"
    r"category|configs?|generator|model|hash|url|file|path|mask|fingerprint|version)(_|$)"
)


def refuse_preferences(record: dict[str, Any], where: str) -> None:
    if any("rejected" in key and key.replace("rejected", "chosen") in record for key in record):
        raise ValueError(
            f"{where}: this is preference data, with a chosen and a rejected reply, and train learns from one reply; "
            "use TRL's DPOTrainer with dt.TrainerMixin, or rename 'chosen' to 'completion' or 'messages' to learn that"
        )


@lru_cache(2**10)
def _topics(key: str) -> frozenset[str]:
    """The words of a field's name, in the singular; none if it describes another field."""
    name = field_name(key)
    return (
        frozenset()
        if _DESCRIBING.search(name)
        else frozenset(w.rstrip("s") for w in re.findall("[a-z]+", name))
    )


def _texts(value: Any) -> list[str]:
    """The strings in a field. Of a message that is its text alone."""
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key not in ("role", "from", "type")]
    if isinstance(value, list):
        return [text for each in value for text in _texts(each)]
    return [value.strip()] if isinstance(value, str) and value.strip() not in ("[]", "{}") else []


def refuse_unread(
    record: dict[str, Any], topics: Collection[str], read: list[str], where: str
) -> None:
    """A field whose name has one of `topics` must be among the texts that are `read`.

    It is there if it was read, and also if the prompt was made from it, as `datasets.map` leaves it.
    """
    if media := next((field for field in MEDIA if record.get(field)), None):
        raise ValueError(
            f"{where}: the record has {media!r}, and only text is learnt; remove the field to learn that"
        )
    wanted = {topic.rstrip("s") for topic in topics}
    for key, value in record.items():
        if _topics(key) & wanted and not all(
            any(text in each for each in read) for text in _texts(value)
        ):
            raise ValueError(
                f"{where}: {key!r} would not reach the model; put its text into the prompt or the messages, "
                "or remove the field"
            )
