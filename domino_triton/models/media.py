"""Finds images, videos and sound in records and batches. Only text is trained on."""

import math
import re
from collections.abc import Mapping
from typing import Any

# The keywords by which transformers' models take them.
MODEL_INPUTS = (
    "pixel_values",
    "pixel_values_videos",
    "image_grid_thw",
    "video_grid_thw",
    "image_sizes",
    "image_position_ids",
    "video_position_ids",
    "num_frames_per_video",
    "input_features",
    "input_features_mask",
)
# The fields of a record that hold them.
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios", *MODEL_INPUTS)
_LINK = re.compile(r"(image|video|audio)s?_(url|path|file|bytes|base64)s?")
_PART = re.compile(r"(input_|output_)?(image|video|audio)(_url|_file)?")


def refuse_media_inputs(inputs: dict[str, Any]) -> None:
    """Checks the keywords of a model's call, and removes those of `MODEL_INPUTS` that are None."""
    for name in MODEL_INPUTS:
        if inputs.pop(name, None) is not None:
            raise ValueError(
                f"the batch has {name}, and only the text model runs here; "
                "leave out the records with images, videos or sound"
            )


def is_media_name(name: Any, links: bool = True) -> bool:
    """Whether a field of that name holds media, or with `links`, says where they are."""
    if not isinstance(name, str):
        return False
    return name in MEDIA_FIELDS or bool(links and _LINK.fullmatch(name))


def media_field(fields: Mapping[Any, Any], links: bool = True) -> str | None:
    """Returns the name of a record's or a message's first field that has media in it."""
    for name, value in fields.items():
        if is_media_name(name, links) and not _is_empty(value):
            return name
    return None


def media_part(content: Any) -> str | None:
    """Returns the type of the first part of a message's content that is media."""
    for part in content if isinstance(content, list) else ():
        if not isinstance(part, Mapping):
            continue
        kind = part.get("type")
        found = kind if isinstance(kind, str) and _PART.fullmatch(kind) else media_field(part)
        if found:
            return found
    return None


def _is_empty(value: Any) -> bool:
    """Whether it is one of the ways in which JSON and tables say that a record has none."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, list | tuple):
        return all(map(_is_empty, value))
    if isinstance(value, Mapping):
        return all(map(_is_empty, value.values()))
    if isinstance(value, int | float):
        return not value or math.isnan(value)
    return value is None or 0 in getattr(value, "shape", ())
