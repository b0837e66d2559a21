"""Which of a folder's files are for training, and which are held out.

A data set's card says so where there is one. Otherwise the files' names do, by the patterns of
Hugging Face's `datasets`. That library leaves out whatever its patterns miss; here a folder that
leaves a doubt is refused.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from .files import DataFile, suffix_of

HELD_OUT = ("validation", "test")  # in the order in which --eval-data takes them
EVERYTHING = "all"
DOCUMENTS = (".md", ".rst", ".py")  # A project's test_x.py is no split.
_FILLER = {"of", "v", "data", "dataset", "set", "split", "part", "shard"}

Splits = dict[str, list[DataFile]]


class DatasetCard(NamedTuple):
    """What a data set's README.md says of the configuration that was chosen."""

    splits: dict[str, list[str]]  # each split's file patterns; empty if the names are to tell
    subfolder: str  # the configuration's, with a slash; or ""
    all_patterns: list[str]  # of all configurations
    asked: str | None  # the split that the user named

    def lists(self, name: str) -> bool:
        return bool(_matcher(*self.all_patterns)(name))


def one_split(
    folder: Path,
    files: list[DataFile],
    card: DatasetCard | None,
    choices: Sequence[str],
    held_out: bool,
) -> list[DataFile]:
    """Returns those of a folder's files that --data means, or with `held_out` --eval-data."""
    if card is None and len(choices) > 1:
        raise ValueError(f"{folder} has no README.md that lists configurations; give only a split")
    asked = card.asked if card else next(iter(choices), None)
    if card and card.splits:
        splits = _split_by_card(folder, files, card)
    else:
        subfolder = folder / card.subfolder if card else folder
        inside = [file for file in files if file.path.is_relative_to(subfolder)]
        if asked == EVERYTHING or (len(inside) == 1 and not asked):
            splits = {EVERYTHING: inside}
        else:
            splits = _split_by_names(subfolder, inside, asked)

    wanted = wanted_split(folder, list(splits) or [EVERYTHING], asked, held_out)
    taken = set(splits.get(wanted, ()))
    if not taken:
        raise ValueError(f"{folder} has no file of its {wanted} split that can be read")
    left_out = [file.path.relative_to(folder) for file in files if file not in taken]
    if left_out:
        warnings.warn(
            f"{folder} has splits: took its {wanted} split, and left out {len(left_out)} file(s), "
            f"such as {left_out[0]}",
            stacklevel=1,
        )
    return [file for file in files if file in taken]


def wanted_split(folder: Path, splits: Sequence[str], asked: str | None, held_out: bool) -> str:
    """Returns the split that was asked for, or else the training split or a held-out one."""
    if asked and asked in splits:
        return asked
    if asked is None and len(splits) == 1 and not (held_out and splits[0] == "train"):
        return splits[0]
    if not asked:
        for purpose in HELD_OUT if held_out else ("train",):
            if purpose in splits:
                return purpose
            candidates = [split for split in splits if _splits_named(split) == [purpose]]
            if len(candidates) == 1:
                return candidates[0]
            if candidates:
                break
    raise ValueError(
        f"{folder} has the splits {', '.join(splits):.300}; choose one, as in NAME:{splits[0]}"
    )


@cache
def _matcher(*patterns: str) -> Callable[[str], object]:
    from fsspec.utils import glob_translate

    return re.compile("|".join(map(glob_translate, patterns))).match


def _in_doubt(folder: Path, file: DataFile, doubt: str) -> ValueError:
    return ValueError(
        f"{file.path} {doubt}; name the files that you mean, or give {folder}:{EVERYTHING} for "
        f"all of them, or {folder}:train for that split alone"
    )


# By the data set's card


def read_card(folder: Path, choices: Sequence[str]) -> DatasetCard | None:
    """Reads the splits from a folder's README.md, if it lists any.

    `choices` may name a configuration, a split, or both in that order.
    """
    readme = folder / "README.md"
    if not readme.is_file() or not re.search(rb"(?m)^configs:", readme.read_bytes()):
        return None
    configs, name = _read_configs(readme)
    if choices and choices[0] in configs:
        name, *choices = choices
    if not configs or list(choices) == [EVERYTHING]:
        return None
    if name is None or len(choices) > 1:
        raise ValueError(
            f"{folder} has the configurations {', '.join(configs):.300}; "
            "choose one, as in NAME:CONFIG"
        )
    all_patterns = []
    for subfolder, splits in configs.values():
        if not splits:
            all_patterns.append(f"{subfolder}**")
        for patterns in splits.values():
            all_patterns += patterns
    subfolder, splits = configs[name]
    return DatasetCard(splits, subfolder, all_patterns, choices[0] if choices else None)


def _read_configs(readme: Path) -> tuple[dict[str, tuple[str, dict[str, list[str]]]], str | None]:
    """Returns each configuration's subfolder and splits, and the name of the default one."""
    import huggingface_hub
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    configs = {}
    try:
        card = huggingface_hub.DatasetCard.load(readme)
        listed = MetadataConfigs.from_dataset_card_data(card.data)
        default = listed.get_default_config_name()
        for name, fields in listed.items():
            subfolder = "".join(f"{part}/" for part in Path(fields.get("data_dir") or "").parts)
            splits = {
                split: [subfolder + Path(pattern).as_posix() for pattern in patterns]
                for split, patterns in sanitize_patterns(fields.get("data_files") or {}).items()
            }
            configs[name] = (subfolder, splits)
    except Exception as error:  # YAML's, or any of the card's checks
        raise ValueError(
            f"{readme} lists its data set's files, but cannot be read: {error}"
        ) from None
    return configs, default


def _split_by_card(folder: Path, files: list[DataFile], card: DatasetCard) -> Splits:
    names = {file: file.path.relative_to(folder).as_posix() for file in files}
    for file, name in names.items():
        if card.asked is None and file.kind != "text" and not card.lists(name):
            raise _in_doubt(folder, file, "is in none of the splits that README.md lists")
    return {
        split: [file for file in files if _matcher(*patterns)(names[file])]
        for split, patterns in card.splits.items()
    }


# By the files' names


def is_held_out(name: str) -> bool:
    return any(split in HELD_OUT for split in _splits_named(name))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


@lru_cache(2**12)
def _splits_named(name: str) -> list[str]:
    """Returns the splits whose words are in the name of one file or folder."""
    from datasets.data_files import DEFAULT_PATTERNS_SPLIT_IN_FILENAME

    return [
        str(split)
        for split, patterns in DEFAULT_PATTERNS_SPLIT_IN_FILENAME.items()
        if _matcher(*patterns)(_snake_case(name) + ".")
    ]


def _subject(name: str) -> frozenset[str]:
    """Returns a name's words but for its split, numbers and format: wiki, of wiki.valid-01.txt."""
    without_hashes = re.sub(r"[0-9a-f]{8,}", "", _snake_case(name))
    stem = without_hashes.rsplit(suffix_of(Path(name)) or "/", 1)[0]
    words = re.findall(r"[^\W\d_]+", stem)
    return frozenset(word for word in words if word not in _FILLER and not _splits_named(word))


def _is_document(file: DataFile) -> bool:
    return suffix_of(file.path) in DOCUMENTS


def _split_names(folder: Path, files: list[DataFile]) -> dict[DataFile, str]:
    """For each file whose path names a split, returns the first part of it that does."""
    names = {}
    for file in files:
        parts = file.path.relative_to(folder).parts
        for part in parts[:-1] if _is_document(file) else parts:
            if _splits_named(part):
                names[file] = part
                break
    return names


def _split_by_names(folder: Path, files: list[DataFile], asked: str | None) -> Splits:
    """Sorts files into the splits that their names tell.

    A name holds a file out if it says nothing else, as dev.jsonl, or if it has the subject of a
    training file, as chats_dev.jsonl beside chats.jsonl.
    """
    names = _split_names(folder, files)
    training = [
        file for file in files if file not in names or _splits_named(names[file]) == ["train"]
    ]
    # A folder's name holds documents out only where another folder has those for training.
    if not any(file in names and _is_document(file) for file in training):
        names = {file: name for file, name in names.items() if not _is_document(file)}
    training_parts = {part for file in training for part in file.path.relative_to(folder).parts}
    subjects = {frozenset(), *map(_subject, training_parts)}

    splits: Splits = {}
    doubtful = []
    for file, name in names.items():
        named = _splits_named(name)
        if named == ["train"] or (len(named) == 1 and (not training or _subject(name) in subjects)):
            splits.setdefault(named[0], []).append(file)
        elif file.kind != "text":  # Among documents, the word is a part of a title.
            doubtful.append(file)
    if doubtful and asked is None and len(files) > 1:
        raise _in_doubt(folder, doubtful[0], "may be held out, by its name")
    if asked is None and splits.keys().isdisjoint(HELD_OUT):
        return {EVERYTHING: files}

    assigned = set(doubtful).union(*splits.values())
    unnamed = [
        file for file in files if file not in assigned and file.path.name.lower() != "readme.md"
    ]
    if not unnamed:
        return splits
    if "train" in splits and asked is None:
        doubt = "lies beside a data set's splits, and is in none of them"
        raise _in_doubt(folder, unnamed[0], doubt)
    return {"train": unnamed} | splits
