"""peft's folder: adapter_config.json and adapter_model.safetensors."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..sharding.full_tensors import finish_pending, gather_full, load_slices, placements
from ..sharding.placement import Placement
from .adapter import ORIGINAL, Adapter
from .checksums import CONFIG_KEY, verify_weights
from .decoder import Decoder
from .hub import ADAPTER, TOKENIZER_FILES, fetch, read_json, read_tokenizer_files
from .lora_settings import LoraSettings
from .model_folder import Origin, replace_model
from .multimodal import VISION, is_text_model, name_in_base, text_name
from .tokenizer_files import with_adapter
from .trainable_tokens import BASE_LAYER

PREFIX = "base_model.model."


def _ends(decoder: Decoder, embedding: bool) -> dict[Tensor, Placement]:
    """The frozen matrices that an adapter's file holds, since no file of the base need have them.

    A score head is always among them. The vocabulary's are if `embedding`, as after a resize.
    """
    ends = [decoder.embedding] if embedding else []
    if embedding or not decoder.family.vocabulary_head:
        ends.append(decoder.head)
    every = placements(decoder.module)
    return {end.weight: every[end.weight] for end in ends}


def _with_aliases(
    decoder: Decoder, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        yield name, tensor
        yield from (
            (alias, tensor.clone()) for alias, tied in decoder.tied_names.items() if tied == name
        )


def adapter_tensors(decoder: Decoder, adapter: Adapter) -> Iterator[tuple[str, Tensor]]:
    """Whole, and one at a time. Every rank of the tp group takes part."""
    finish_pending(decoder.module)
    own = {
        p: placement for p, placement in placements(decoder.module).items() if p in adapter.trained
    }
    for parameter, placement in (own | _ends(decoder, decoder.source.resized)).items():
        for name, tensor in _with_aliases(
            decoder, gather_full(placement.boxes(parameter), decoder.ranks.tp)
        ):
            yield name_in_base(decoder.config, adapter.tokens.stored_name(name)), tensor


def adapter_config(decoder: Decoder, adapter: Adapter) -> dict[str, Any]:
    vision = (
        VISION if is_text_model(decoder.config) else None
    )  # It has modules with the text model's names.
    return adapter.settings.model_dump() | {
        "exclude_modules": adapter.settings.exclude_modules or vision,
        "task_type": decoder.family.task_type,
        "base_model_name_or_path": decoder.config.name_or_path or None,
        "revision": decoder.source.revision,
        "fan_in_fan_out": decoder.family.transposed,
        "inference_mode": True,
    }


def write_adapter(
    folder: Path, config: Mapping[str, Any], tensors: Iterable[tuple[str, Tensor]], origin: Origin
) -> None:
    stored = {PREFIX + name: tensor.cpu() for name, tensor in tensors}
    replace_model(
        folder, origin, settings=config, files={ADAPTER[1]: stored}, tensors=iter(stored.items())
    )


def find_adapter(
    name: str | os.PathLike[str], revision: str | None, token: str | bool | None
) -> tuple[LoraSettings, Path]:
    """Its settings, and the file of its tensors."""
    folder = fetch(name, [*ADAPTER, *TOKENIZER_FILES], revision=revision, token=token, config=False)
    config, weights = (folder / file for file in ADAPTER)
    if not config.is_file():
        raise FileNotFoundError(f"{name} has no {config.name}, so it is no adapter")
    if not weights.is_file():
        raise FileNotFoundError(
            f"{name} has no {weights.name}; pickled weights (.bin, .pt) are never loaded"
        )
    return LoraSettings.of(read_json(config), str(config)), weights


def load_adapter_tensors(decoder: Decoder, adapter: Adapter, path: Path) -> None:
    """Loads an adapter's tensors, and takes the tokenizer that lies beside them.

    A rank reads only its own slices. Nothing changes unless every checksum, name and shape fits.
    """
    try:
        opened = safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a safetensors file: {error}") from None
    with opened as file:
        config = path.with_name(ADAPTER[0])
        mapping = read_json(config).get("auto_mapping")
        verify_weights(
            [path],
            decoder.ranks,
            config,
            mapping.get(CONFIG_KEY) if isinstance(mapping, dict) else None,
        )
        # Some releases of peft store a saved module a second time, and its original too.
        stored = [name for name in file.keys() if ORIGINAL not in name]  # noqa: SIM118
        names = {
            name: text_name(name.removeprefix(PREFIX).replace(".modules_to_save.", "."))
            for name in stored
        }
        names = {name: ours.replace(BASE_LAYER, "") for name, ours in names.items()}
        slices = {
            ours: file.get_slice(name)
            for name, ours in names.items()
            if ours not in adapter.tokens.aliases()
        }
        wanted = {
            p: placement
            for p, placement in placements(decoder.module).items()
            if p in adapter.trained
        }
        extra = {
            p: each
            for p, each in _ends(decoder, embedding=True).items()
            if each.pieces[0].name in slices and p not in wanted
        }
        shapes = {name: part.get_shape() for name, part in slices.items()}
        load_slices(
            decoder.module,
            shapes,
            lambda box: slices[box.name][box.slices],
            str(path),
            only=wanted | extra,
        )
        decoder.source.resized |= any(
            end.weight in extra for end in decoder.vocabulary_ends.values()
        )
    files = with_adapter(decoder.source.tokenizer_files, read_tokenizer_files(path.parent))
    decoder.source.take_files(files, decoder.config)
