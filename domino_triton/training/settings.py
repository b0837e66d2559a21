"""The settings of a run. Each is a flag of `domino-triton train` and a key of its TOML file."""

import json
import math
import tomllib
import types
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..data.files import open_text

FORMAT_VERSION = 1
SAVED = "settings.toml"
DTYPES = ("float32", "bfloat16", "float16")


def _option(
    default: Any, text: str, least: float | None = None, choices: tuple[str, ...] = (), saved: bool = True
) -> Any:
    """What is not `saved` belongs to one launch, and a resumed run does not inherit it."""
    return field(default=default, metadata={"help": text, "least": least, "choices": choices, "saved": saved})


@dataclass(frozen=True)
class Settings:
    model: str = _option("tiny", "A hub name, a folder, or a preset to train from scratch.")
    tokenizer: str | None = _option(None, "Take the tokenizer from this model. Presets read bytes otherwise.")
    data: tuple[str, ...] = _option((), "Files or folders. By default, the Python standard library's source.")
    eval_data: tuple[str, ...] = _option((), "Held-out files or folders.")
    eval_every: int | None = _option(None, "Steps between evaluations. There is always one at the end.", 1)
    tp: int | None = _option(None, "Tensor-parallel ranks. By default 1, or all that torchrun's job leaves.", 1)
    dp: int | None = _option(
        None, "Data-parallel replicas. By default 1, or all that torchrun's job leaves.", 1, saved=False
    )
    steps: int = _option(100, "Optimizer steps in the whole run.", 1)
    batch: int = _option(8, "Sequences in a step, over all replicas.", 1)
    micro_batch: int | None = _option(
        None, "Sequences in one forward pass of a replica. By default, all of its own.", 1
    )
    seq: int | None = _option(None, "Tokens in a sequence. By default 128 on a CPU and 1024 on a GPU.", 2)
    lr: float | None = _option(None, "Peak learning rate. By default 5e-5; for presets 3e-4, and for tiny 3e-3.", 0)
    warmup: int | None = _option(
        None, "Steps of linear warm-up, before a cosine decay to a tenth. By default a tenth.", 0
    )
    weight_decay: float = _option(0.1, "AdamW's, on matrices only.", 0)
    clip: float = _option(1.0, "Largest gradient norm; 0 does not clip.", 0)
    seed: int = _option(0, "Sets fresh weights, the order of the data, and dropout.", 0)
    dtype: str | None = _option(None, "Of the matmuls. By default bfloat16 on a GPU. Masters are fp32.", choices=DTYPES)
    recompute: str = _option("off", "Trades time for memory.", choices=("off", "regather", "sublayers"))
    chunks: int | None = _option(None, "Pins the plan to this many chunks. By default it is tuned.", 1)
    graph: bool = _option(True, "On a GPU, capture the step in a CUDA graph.")
    out: str = _option("run", "The run's folder.", saved=False)
    save_every: int | None = _option(None, "Steps between checkpoints. There is always one at the end.", 1)
    keep: int = _option(3, "How many checkpoints to keep.", 1)
    tensorboard: bool = _option(False, "Also log to OUT/tensorboard.")
    resume: bool = _option(False, "Go on from OUT's last checkpoint, with its settings as the defaults.", saved=False)
    overwrite: bool = _option(False, "Replace the run in OUT.", saved=False)
    device: str | None = _option(None, "By default cuda where there is a GPU.", choices=("cpu", "cuda"), saved=False)
    share_gpu: bool = _option(False, "Let ranks share a card where there are too few. For trying things out.")
    timeout: float = _option(600.0, "Seconds that a rank waits for a dead or stalled peer.", 1)
    dry_run: bool = _option(False, "Print the split and the memory that a rank needs, and stop.", saved=False)

    def __post_init__(self) -> None:
        for each in fields(self):
            value, rule, flag = getattr(self, each.name), each.metadata, "--" + each.name.replace("_", "-")
            if value is not None and rule["least"] is not None and not rule["least"] <= value < math.inf:
                raise ValueError(f"{flag} {value} must be a number of at least {rule['least']}")
            if value is not None and rule["choices"] and value not in rule["choices"]:
                raise ValueError(f"{flag} {value} is not one of {', '.join(rule['choices'])}")
        if self.resume and self.overwrite:
            raise ValueError("--resume keeps the run and --overwrite replaces it; give one of them")
        if self.eval_every and not self.eval_data:
            raise ValueError("--eval-every needs --eval-data")

    def to_toml(self) -> str:
        def spelled(value: Any) -> str:  # JSON's strings, numbers and arrays are TOML's too, but for DEL.
            return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

        kept = {each.name for each in fields(self) if each.metadata["saved"]}
        values = {"version": FORMAT_VERSION} | {k: v for k, v in asdict(self).items() if k in kept and v is not None}
        return "".join(f"{name} = {spelled(value)}\n" for name, value in values.items())


def plain_type(name: str) -> Any:
    """A setting's type less its `| None`."""
    kind = typing.get_type_hints(Settings)[name]
    return typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _checked(name: str, value: Any, path: Path) -> Any:
    kind = plain_type(name)
    if typing.get_origin(kind) is tuple:
        values = [value] if isinstance(value, str) else value
        if isinstance(values, list) and all(isinstance(each, str) for each in values):
            return tuple(values)
        raise ValueError(f"{path}: {name} = {value!r} must be a path or a list of paths")
    if type(value) is not kind and not (kind is float and type(value) is int):
        raise ValueError(f"{path}: {name} = {value!r} must be of type {kind.__name__}")
    return kind(value)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with open_text(path) as file:
            given = {name.replace("-", "_"): value for name, value in tomllib.loads(file.read()).items()}
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    if (version := given.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade")
    if unknown := given.keys() - {each.name for each in fields(Settings)}:
        raise ValueError(f"{path}: {min(unknown)!r} is not a setting; see `domino-triton train --help`")
    return {name: _checked(name, value, path) for name, value in given.items()}


def combine(flags: Mapping[str, Any], file: Path | None) -> Settings:
    """Flags win over the file, and the file over the settings of the run that is resumed."""
    given = (read_toml(file) if file else {}) | dict(flags)
    saved = Path(given.get("out", Settings.out)).expanduser() / SAVED
    return Settings(**((read_toml(saved) if given.get("resume") and saved.is_file() else {}) | given))
