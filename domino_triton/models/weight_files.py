"""The tensors in a Hugging Face folder, under the names that transformers' model has for them."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from ..scheduler.collectives import Collectives
from ..sharding.full_tensors import load_slices, placements
from .checksums import CONFIG_KEY, verify_weights, written_by_us
from .decoder import Decoder
from .families import family_of
from .family import Family
from .hub import CONFIG, WEIGHTS, read_json, shards
from .multimodal import is_text_model, text_tensors
from .stored import as_in_memory
from .tensor_files import Files

COMPARED_VALUES = 2**22  # at a time
T = TypeVar("T")


def weight_files(folder: Path) -> list[Path]:
    single, index = WEIGHTS[:2]
    if (folder / single).is_file():
        return [folder / single]
    if not (folder / index).is_file():
        raise FileNotFoundError(
            f"{folder} has no {single}; pickled weights (.bin, .pt) are never loaded"
        )
    files = [folder / name for name in shards(folder)]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is listed in {index}, but is not there")
    return files


def text_model_of(config: Any, tensors: dict[str, T]) -> dict[str, T]:
    """Leaves out the vision tower, if the checkpoint has one."""
    if not is_text_model(config):
        return tensors
    text = text_tensors(tensors)
    if len(text) < len(tensors):
        warnings.warn(
            "only the text model of this checkpoint is loaded, and an export has only that",
            stacklevel=1,
        )
    return text


@dataclass(frozen=True, kw_only=True)
class StoredWeights:
    """A folder's tensors, not yet read."""

    folder: Path
    family: Family
    slices: dict[str, Any]  # the model's own
    attached: dict[str, Any]  # those of the modules that a user had attached to it

    @classmethod
    def of(cls, folder: Path, family: Family, config: Any, cut: bool = False) -> Self:
        """`cut` leaves out the layers beyond the config's last."""
        paths = weight_files(folder)
        files = Files()
        stored = {name: part for path in paths for name, part in files.contents(path).items()}
        in_memory = as_in_memory(family, text_model_of(config, stored), str(folder))

        head = f"{family.names['head']}."
        lm_head = f"{family_of(config).names['head']}."
        layer = re.compile(re.escape(family.layer_prefix).replace(r"\{\}", r"(\d+)"))
        ours = all(written_by_us(path) for path in paths)
        slices: dict[str, Any] = {}
        attached = {}
        for name, part in in_memory.items():
            if name.startswith(lm_head) and not family.vocabulary_head:
                if config.tie_word_embeddings:  # The file may have only this name for the two.
                    slices.setdefault(f"{family.names['embedding']}.weight", part)
                continue
            if not name.startswith((family.base, head)):
                if ours:  # We never leave out the base's prefix.
                    attached[name] = part
                    continue
                name = family.base + name
            match = layer.match(name)
            beyond = cut and match is not None and int(match[1]) >= config.num_hidden_layers
            if not beyond and not name.endswith(family.ignored):
                slices[name] = part
        return cls(folder=folder, family=family, slices=slices, attached=attached)

    @property
    def head(self) -> Any:
        return self.slices.get(f"{self.family.names['head']}.weight")

    def first_dtype(self) -> torch.dtype:
        part = next(iter(self.slices.values()), None)
        if part is None:
            return torch.float32
        first_value = (slice(0, 1),) * len(part.get_shape())
        return part[first_value].dtype

    def has_own_head(self, tp: Collectives, device: torch.device) -> bool:
        """Whether a vocabulary head is stored that differs from the embedding.

        The tp ranks share the comparison between them.
        """
        head = self.head
        embedding = self.slices.get(f"{self.family.names['embedding']}.weight")
        if head is None or embedding is None or not self.family.vocabulary_head:
            return False
        shape = head.get_shape()
        if shape != embedding.get_shape() or len(shape) != 2:
            return True
        step = max(COMPARED_VALUES // max(shape[1], 1), 1)
        blocks = [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
        same = all(torch.equal(head[rows], embedding[rows]) for rows in blocks[tp.rank :: tp.size])
        return tp.any(not same, device)

    def load_into(self, decoder: Decoder, without_head: bool = False) -> None:
        """Every rank of the tp group calls it. `without_head` leaves the head's matrix alone."""
        wanted = placements(decoder.module, buffers=True)
        if without_head:
            del wanted[decoder.head.weight]
        names = {piece.name for placement in wanted.values() for piece in placement.pieces}
        slices = self.slices | {name: part for name, part in self.attached.items() if name in names}
        left_out = sorted(self.attached.keys() - names)
        if left_out:
            warnings.warn(
                f"{self.folder} also has {', '.join(left_out[:4])}, which a user had attached to "
                "the model; attach such a module again, and fill it from the safetensors file",
                stacklevel=1,
            )

        config = self.folder / CONFIG
        stamp = read_json(config).get(CONFIG_KEY) if config.is_file() else None
        used = {name for part in slices.values() for name in part.stored_names()}
        verify_weights(weight_files(self.folder), decoder.ranks, config, stamp, used)

        for alias, name in decoder.tied_names.items():
            if alias in slices:
                slices.setdefault(name, slices[alias])
        load_slices(
            decoder.module,
            {name: part.get_shape() for name, part in slices.items()},
            lambda box: slices[box.name][box.slices],
            str(self.folder),
            only=wanted,
        )
