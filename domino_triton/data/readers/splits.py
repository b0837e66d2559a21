"""Which of a folder's files are for training, and which are held out.

A data set's card says so where there is one. Otherwise the files' names do, by the patterns of Hugging Face's
`datasets`. That library leaves out whatever its patterns miss; here a folder that leaves a doubt is refused.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .files import DataFile, suffix_of

HELD_OUT = ("validation", "test")  # in the order in which --eval-data takes them
EVERYTHING = "all"
DOCUMENTS = (".md", ".rst", ".py")  # A project's test_x.py is no split.
_FILLER = {"of", "v", "data", "dataset", "set", "split", "part", "shard"}
Splits = dict[str, list[DataFile]]


class Card(NamedTuple):
    """What a data set's README.md says of the configuration that was chosen."""

    splits: dict[
        str, list[str]
    ]  # the patterns of each one's files; none if their names are to tell
    within: str  # the configuration's folder, with a slash; or nothing
    listed: list[str]  # the patterns of all configurations
    split: str | None  # the one that was asked for

    def lists(self, name: str) -> bool:
        return bool(_matcher(*self.listed)(name))


@cache
def _matcher(*patterns: str) -> Callable[[str], object]:
    from fsspec.utils import glob_translate

    return re.compile("|".join(map(glob_translate, patterns))).match


def _spelled(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _splits_named(part: str) -> list[str]:
    """The splits whose words are in the name of one file or folder."""
    from datasets.data_files import DEFAULT_PATTERNS_SPLIT_IN_FILENAME as PATTERNS

    return [
        str(split)
        for split, patterns in PATTERNS.items()
        if _matcher(*patterns)(_spelled(part) + ".")
    ]


def is_held_out(name: str) -> bool:
    return any(split in HELD_OUT for split in _splits_named(name))


def _subject(part: str) -> frozenset[str]:
    """What a name says beyond its split, its numbers and its format: of wiki.valid-01.txt.gz, wiki."""
    bare = re.sub(r"[0-9a-f]{8,}", "", _spelled(part)).rsplit(suffix_of(Path(part)) or "/", 1)[0]
    return frozenset(
        word
        for word in re.findall(r"[^\W\d_]+", bare)
        if word not in _FILLER and not _splits_named(word)
    )


def _prefix(folder: str | None) -> str:
    return "".join(f"{part}/" for part in Path(folder or "").parts)


def read_card(folder: Path, choices: Sequence[str]) -> Card | None:
    """The card's splits, if it lists any. `choices` may name a configuration, a split, or both in that order."""
    readme = folder / "README.md"
    if not readme.is_file() or not re.search(rb"(?m)^configs:", readme.read_bytes()):
        return None
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    try:
        listed = MetadataConfigs.from_dataset_card_data(DatasetCard.load(readme).data)
        name = listed.get_default_config_name()
        folders = {config: _prefix(fields.get("data_dir")) for config, fields in listed.items()}
        configs = {
            config: {
                split: [folders[config] + Path(pattern).as_posix() for pattern in patterns]
                for split, patterns in sanitize_patterns(fields.get("data_files") or {}).items()
            }
            for config, fields in listed.items()
        }
    except Exception as error:  # YAML's, or any of the card's checks
        raise ValueError(
            f"{readme} lists its data set's files, but cannot be read: {error}"
        ) from None
    if choices and choices[0] in configs:
        name, *choices = choices
    if not configs or list(choices) == [EVERYTHING]:
        return None
    if name is None or len(choices) > 1:
        raise ValueError(
            f"{folder} has the configurations {', '.join(configs):.300}; choose one, as in NAME:CONFIG"
        )
    every = [
        pattern
        for splits in configs.values()
        for patterns in splits.values()
        for pattern in patterns
    ]
    every += [f"{folders[config]}**" for config, splits in configs.items() if not splits]
    return Card(configs[name], folders[name], every, choices[0] if choices else None)


def wanted_split(folder: Path, splits: Sequence[str], asked: str | None, held_out: bool) -> str:
    """The split that was asked for; or else that for training, or for --eval-data the first that is held out."""
    if asked in splits or (
        asked is None and len(splits) == 1 and not (held_out and splits[0] == "train")
    ):
        return asked or splits[0]
    for kind in () if asked else HELD_OUT if held_out else ("train",):
        named = (
            [kind]
            if kind in splits
            else [split for split in splits if _splits_named(split) == [kind]]
        )
        if len(named) == 1:
            return named[0]
        if named:
            break
    raise ValueError(
        f"{folder} has the splits {', '.join(splits):.300}; choose one, as in NAME:{splits[0]}"
    )


def _in_doubt(folder: Path, file: DataFile, doubt: str) -> ValueError:
    return ValueError(
        f"{file.path} {doubt}; name the files that you mean, or give {folder}:{EVERYTHING} for all of them, or "
        f"{folder}:train for that split alone"
    )


def _by_card(folder: Path, files: list[DataFile], card: Card) -> Splits:
    names = {file: file.path.relative_to(folder).as_posix() for file in files}
    for file, name in names.items():
        if card.split is None and file.kind != "text" and not card.lists(name):
            raise _in_doubt(folder, file, "is in none of the splits that README.md lists")
    return {
        split: [f for f in files if _matcher(*patterns)(names[f])]
        for split, patterns in card.splits.items()
    }


def _by_names(folder: Path, files: list[DataFile], asked: str | None) -> Splits:
    """A name holds a file out if it says nothing else, as dev.jsonl, or has a twin, as chats_dev.jsonl has in chats."""
    named: dict[
        DataFile, tuple[str, list[str]]
    ] = {}  # the first part of its path that names splits, and those
    splits_named, subject = cache(_splits_named), cache(_subject)
    for file in files:
        parts = file.path.relative_to(folder).parts
        for part in parts[:-1] if suffix_of(file.path) in DOCUMENTS else parts:
            if splits_named(part):
                named[file] = part, splits_named(part)
                break
    training = [file for file in files if file not in named or named[file][1] == ["train"]]
    if not any(file in named and suffix_of(file.path) in DOCUMENTS for file in training):
        named = {
            file: found for file, found in named.items() if suffix_of(file.path) not in DOCUMENTS
        }
    subjects = {subject(part) for file in training for part in file.path.relative_to(folder).parts}
    subjects.add(frozenset())

    splits: Splits = {}
    doubtful = []
    for file, (part, found) in named.items():
        if found == ["train"] or (len(found) == 1 and (not training or subject(part) in subjects)):
            splits.setdefault(found[0], []).append(file)
        elif file.kind != "text":  # Among documents, the word is a part of a title.
            doubtful.append(file)
    if doubtful and asked is None and len(files) > 1:
        raise _in_doubt(folder, doubtful[0], "may be held out, by its name")
    assigned = {*doubtful, *(file for own in splits.values() for file in own)}
    unnamed = [
        file for file in files if file not in assigned and file.path.name.lower() != "readme.md"
    ]
    if asked is None and splits.keys().isdisjoint(HELD_OUT):
        return {EVERYTHING: files}
    if unnamed and "train" in splits and asked is None:
        raise _in_doubt(
            folder, unnamed[0], "lies beside a data set's splits, and is in none of them"
        )
    return {"train": unnamed} | splits if unnamed else splits


def one_split(
    folder: Path, files: list[DataFile], card: Card | None, choices: Sequence[str], held_out: bool
) -> list[DataFile]:
    """Those of a folder's files that --data means, or with `held_out` those that --eval-data means."""
    if card is None and len(choices) > 1:
        raise ValueError(f"{folder} has no README.md that lists configurations; give only a split")
    asked = card.split if card else next(iter(choices), None)
    if card and card.splits:
        splits = _by_card(folder, files, card)
    else:
        within = folder / card.within if card else folder
        own = [file for file in files if file.path.is_relative_to(within)]
        whole = asked == EVERYTHING or (len(own) == 1 and not asked)
        splits = {EVERYTHING: own} if whole else _by_names(within, own, asked)
    wanted = wanted_split(folder, list(splits) or [EVERYTHING], asked, held_out)
    taken = set(splits.get(wanted, ()))
    if not taken:
        raise ValueError(f"{folder} has no file of its {wanted} split that can be read")
    if left := [file.path.relative_to(folder) for file in files if file not in taken]:
        warnings.warn(
            f"{folder} has splits: took its {wanted} split, and left out {len(left)} file(s), such as {left[0]}",
            stacklevel=1,
        )
    return [file for file in files if file in taken]
