"""Refuses a trainer's records that have images, videos or sound.

The trainer would drop such a column as unused, and a chat template would print a placeholder for
such a part. What is checked in advance, every rank refuses. A record that is made as it is read may
reach only one replica, which then tells the others; see `refusing_together`.
"""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from ..models.media import MEDIA_FIELDS, is_media_name, media_field, media_part
from ..sharding.consistency import Activity, fail_replicas
from ..sharding.device_errors import ErrorKind
from ..sharding.ranks import Ranks

# The columns in which TRL looks for messages.
CHATS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")


class MediaError(ValueError):
    """A record has an image, a video or sound."""


@contextmanager
def refusing_together(ranks: Ranks) -> Iterator[None]:
    """Tells the other replicas if a batch that is read within has media.

    They must call `require_replicas` with `Activity.TRAINER` when they have read theirs.
    """
    try:
        yield
    except MediaError:
        fail_replicas(ranks.dp, ranks.device, Activity.TRAINER, ErrorKind.MEDIA.code)
        raise


def text_only(dataset: Any, name: str) -> Any:
    """Checks a data set, or a dict of them, and returns what to use in its place.

    One of the `datasets` library's loses its empty columns for media, by whose names TRL would take
    it for images. If it is a stream, each record is checked as it is read. Of any other kind that
    is made as it is read, only the first record is checked here, and the others by
    `TextOnlyCollator`.
    """
    if isinstance(dataset, dict):
        return {key: text_only(each, f"{name}[{key!r}]") for key, each in dataset.items()}
    if type(dataset).__module__.startswith("datasets."):
        return _checked_table(dataset, name)
    if isinstance(dataset, list | tuple):
        for record in dataset:
            check_record(record, name)
    elif isinstance(dataset, Sized) and not isinstance(dataset, str | IterableDataset) and dataset:
        check_record(dataset[0], name)  # type: ignore[index]
    return dataset


@dataclass(frozen=True)
class TextOnlyCollator:
    """Checks a batch's records, before `collate` drops the fields that the model does not take."""

    collate: Callable[[Any], Any]

    def __call__(self, records: Any) -> Any:
        for record in records if isinstance(records, list) else [records]:
            check_record(record, "the data set")
        return self.collate(records)


def check_record(record: Any, name: str) -> None:
    found = _media_in(record) if isinstance(record, Mapping) else None
    if found:
        raise MediaError(
            f"a record of {name} has {found}, and only text is trained on; "
            "leave out such records, or remove that from them"
        )


def _media_in(record: Mapping[str, Any]) -> str | None:
    chats = [record[column] for column in CHATS if isinstance(record.get(column), list)]
    field = media_field(record, links=bool(chats))
    if field:
        return repr(field)
    for messages in chats:
        for message in messages:
            if not isinstance(message, Mapping):
                break
            kind = media_field(message) or media_part(message.get("content"))
            if kind:
                return f"a message with {kind!r}"
    return None


def _checked_table(dataset: Any, name: str) -> Any:
    import datasets

    features = dataset.features
    columns = [column for column in features or () if _may_have_media(column, features[column])]
    if features is not None and not columns:
        return dataset
    if isinstance(dataset, datasets.IterableDataset):
        dataset = dataset.filter(_is_text, fn_kwargs={"name": name})
    else:
        # As Arrow's values, so that nothing is decoded, and no transform runs.
        for batch in dataset.select_columns(columns).with_format("arrow").iter(batch_size=64):
            for record in batch.to_pylist():
                check_record(record, name)
    empty = [column for column in MEDIA_FIELDS if features is None or column in features]
    return dataset.remove_columns(empty) if empty else dataset


def _may_have_media(column: str, feature: Any) -> bool:
    return is_media_name(column) or (column in CHATS and getattr(feature, "dtype", "") != "string")


def _is_text(record: Mapping[str, Any], name: str) -> bool:
    check_record(record, name)
    return True
