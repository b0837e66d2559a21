"""The settings of a run. Each is a flag of `domino-triton train` and a key of its TOML file."""

import datetime
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from ..data.readers.files import read_text
from .overrides import as_toml, read_overrides

FORMAT_VERSION = 1
SETTINGS_FILE = "settings.toml"  # in a run's folder
LENGTHS = {"steps", "epochs"}  # two ways to say one thing
LARGE = 10**9  # No count or weight of a real job is greater.


def _as_tuple(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list | tuple) else value


def _date_as_string(value: Any) -> Any:
    return str(value) if type(value) is datetime.date else value  # TOML has dates of its own.


Paths = Annotated[tuple[str, ...], BeforeValidator(_as_tuple)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_as_tuple)]
Date = Annotated[str | None, BeforeValidator(_date_as_string)]
Overrides = dict[str, JsonValue]


def _option(
    default: Any,
    help_text: str,
    *,
    least: float | None = None,
    most: float = LARGE,
    saved: bool = True,
) -> Any:
    """Declares a setting. One that is not `saved` belongs to one launch, and is not resumed."""
    return Field(
        default,
        description=help_text,
        ge=least,
        le=None if least is None else most,
        exclude=not saved,
        repr=saved,
    )


@dataclass(
    frozen=True,
    config=ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True),
)
class Settings:
    """A run's settings, in the order of `train --help`."""

    # The model and its tokenizer
    model: str = _option("tiny", "A hub name, a folder, or a preset to train from scratch.")
    revision: str | None = _option(None, "The model's branch, tag or commit on the hub.")
    token: str | None = _option(
        None,
        "For gated and private models. By default HF_TOKEN, or your login.",
        saved=False,
    )
    set: Overrides = _option(
        {},
        "Override a field of the model's config, as in max_position_embeddings=131072. "
        "The value is JSON or plain text. Repeat it for each field.",
    )
    tokenizer: str | None = _option(
        None,
        "Take the tokenizer from this model or folder. Presets read bytes otherwise.",
    )
    chat_template: str | None = _option(
        None,
        "Take the chat template from this Jinja file or model; or chatml.",
    )
    template_date: Date = _option(
        None,
        "The date that a chat template prints, as 2026-01-31. By default today's.",
    )

    # The data
    data: Paths = _option(
        (),
        "Files, folders or data sets on the hub. By default, Python's own source.",
    )
    data_weights: Numbers = _option(
        (),
        "Each of --data's share of the sequences. By default they are put together.",
    )
    text_column: str | None = _option(None, "Train on this column of every record, as plain text.")
    eval_data: Paths = _option(
        (),
        "Held-out files, folders or data sets. They are never trained on.",
    )
    eval_every: int | None = _option(
        None,
        "Steps between evaluations. There is always one at the end.",
        least=1,
    )
    samples: int | None = _option(
        None,
        "Replies to held-out prompts to print at each evaluation, or 0. By default 3.",
        least=0,
        most=64,
    )
    sample_tokens: int | None = _option(
        None,
        "The most tokens in each of those replies. By default 48.",
        least=1,
    )

    # What is trained, on which ranks, and for how long
    objective: Literal["sft", "dpo", "reward"] = _option(
        "sft",
        "sft learns the data's tokens. dpo and reward learn from preference pairs; "
        "reward gives the model a score head.",
    )
    beta: float | None = _option(
        None,
        "DPO's beta. A greater one keeps the model nearer to its start. By default 0.1.",
        least=0,
    )
    lora: int | None = _option(
        None,
        "Freeze the model, and train a LoRA adapter of this rank on its layers.",
        least=1,
    )
    quantize: Literal["nf4"] | None = _option(
        None,
        "Keep the frozen layers in 4 bits, with double quantization. With --lora, that is QLoRA.",
    )
    tp: int | None = _option(
        None,
        "Tensor-parallel ranks. By default 1, or all that the launcher's job leaves. "
        "On GPUs, with no --dp either, the cheapest split that fits.",
        least=1,
        most=2**16,
    )
    dp: int | None = _option(
        None,
        "Data-parallel replicas. By default 1, or all that the launcher's job leaves.",
        least=1,
        most=2**16,
        saved=False,
    )
    steps: int | None = _option(
        None,
        "Optimizer steps in the whole run. By default one epoch, or with no --data 100.",
        least=1,
    )
    epochs: float | None = _option(None, "Passes over the data, in place of --steps.", least=0)
    batch: int = _option(
        8, "Sequences, or pairs, in a step over all replicas.", least=1, most=2**20
    )
    micro_batch: int | None = _option(
        None,
        "Sequences, or pairs, in one forward pass of a replica. By default, as many as fit.",
        least=1,
    )
    seq: int | None = _option(
        None,
        "Tokens in a sequence; longer examples are cut. "
        "By default 1024 (CPU: 128), or what they need.",
        least=2,
    )

    # The optimizer
    optimizer: Literal["adamw", "muon"] = _option(
        "adamw",
        "muon takes the layers' matrices, at AdamW's --lr, and leaves the rest to AdamW.",
    )
    lr: float | None = _option(
        None,
        "Peak learning rate. By default 5e-5, or 2e-4 with --lora; for dpo 1e-6 or 1e-5; "
        "for reward 1e-5 or 1e-4; for presets 3e-4, and for tiny 3e-3.",
        least=0,
    )
    warmup: int | None = _option(
        None,
        "Steps of linear warm-up. By default a tenth of them.",
        least=0,
    )
    schedule: Literal["cosine", "linear", "constant", "wsd"] = _option(
        "cosine",
        "How the rate falls after that.",
    )
    weight_decay: float = _option(0.1, "Decoupled, and on matrices only.", least=0)
    clip: float = _option(1.0, "Largest gradient norm; 0 does not clip.", least=0)
    router_aux_loss_coef: float | None = _option(
        None,
        "Weight of the experts' balancing loss. "
        "By default the config's if it has output_router_logits, or 0.",
        least=0,
    )
    selection_bias_rate: float = _option(
        0.0,
        "Balance the experts by moving each router's selection bias this far a step; "
        "DeepSeek-V3 used 0.001.",
        least=0,
    )
    seed: int = _option(
        0,
        "Sets fresh weights, the order of the data, and dropout.",
        least=0,
        most=2**63 - 1,
    )

    # Speed and memory
    dtype: Literal["float32", "bfloat16", "float16"] | None = _option(
        None,
        "Of weights and activations. By default bfloat16 on a GPU. Masters are fp32.",
    )
    precision: Literal["auto", "bf16", "fp8"] = _option(
        "auto",
        "Of the layers' matmuls; auto follows --dtype.",
    )
    recompute: Literal["auto", "off", "regather", "sublayers"] = _option(
        "auto",
        "Trades time for memory; auto does where the job needs it.",
    )
    offload: Literal["auto", "off", "activations", "optimizer", "both"] = _option(
        "auto",
        "What waits in the host's memory; auto offloads where the job needs it.",
    )
    shard_weights: bool | None = _option(
        None,
        "Shard the weights over dp too, which is ZeRO-3. By default, where the job needs it.",
    )
    partial_sums: Literal["exact", "fp8"] = _option(
        "exact",
        "fp8 rounds what tp ranks send to be summed, for slow links.",
    )
    whole_experts: bool = _option(
        False,
        "Give each tp rank some experts whole, in place of a slice of each. For narrow experts.",
    )
    chunks: int | None = _option(
        None,
        "Pins the plan to this many chunks. By default it is tuned.",
        least=1,
        most=256,
    )
    graph: bool = _option(True, "On a GPU, capture the step in a CUDA graph.")
    overlap_check: bool = _option(
        True,
        "After the second step, measure how much communication is hidden.",
    )

    # The run's folder and its logs
    out: str = _option("run", "The run's folder.", saved=False)
    save_every: int | None = _option(
        None,
        "Steps between checkpoints. There is always one at the end.",
        least=1,
    )
    keep: int = _option(3, "How many checkpoints to keep.", least=1)
    tensorboard: bool = _option(False, "Also log to OUT/tensorboard.")
    wandb: bool = _option(False, "Also log to Weights & Biases, as its WANDB_* variables say.")
    mlflow: bool = _option(
        False,
        "Also log to MLflow, as its MLFLOW_* variables say; by default to OUT/mlflow.",
    )
    resume: bool = _option(
        False,
        "Go on from OUT's last checkpoint, with its settings as the defaults.",
        saved=False,
    )
    overwrite: bool = _option(
        False,
        "Replace the run in OUT, once the new one has made a step.",
        saved=False,
    )

    # The launch
    device: Literal["cpu", "cuda"] | None = _option(
        None,
        "By default cuda where there is a GPU.",
        saved=False,
    )
    share_gpu: bool = _option(
        False,
        "Let ranks share a card where there are too few. For trying things out.",
    )
    card_memory: float | None = _option(
        None,
        "GiB of a card to plan for. By default, what is free on this machine's.",
        least=0.001,
        most=2**20,
        saved=False,
    )
    host_memory: float | None = _option(
        None,
        "GiB of a host to plan for. By default, what is free on this one.",
        least=0.001,
        most=2**20,
        saved=False,
    )
    timeout: float = _option(
        600.0,
        "Seconds that a rank waits for a dead or stalled peer.",
        least=1,
        most=10**7,
    )
    dry_run: bool = _option(
        False,
        "Print the split, the memory that a rank needs and whether it fits, and stop.",
        saved=False,
    )

    @property
    def adapter(self) -> dict[str, Any] | None:
        """What --lora asks for, as the fields of a peft `LoraConfig` but for its targets."""
        if not self.lora:
            return None
        adapter: dict[str, Any] = {"r": self.lora, "lora_alpha": 2 * self.lora}
        if self.objective == "reward":  # Then the score head is trained whole.
            adapter["task_type"] = "SEQ_CLS"
        return adapter

    @property
    def overrides(self) -> Overrides:
        """The config's fields that the run changes."""
        return self.set | ({"num_labels": 1} if self.objective == "reward" else {})

    def to_toml(self) -> str:
        saved = TypeAdapter(Settings).dump_python(self, exclude_none=True)
        del saved["set"]
        if self.set:
            saved["set"] = as_toml(self.set)
        return tomli_w.dumps({"version": FORMAT_VERSION} | saved)


FIELDS = Settings.__pydantic_fields__  # type: ignore[attr-defined]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def combine(flags: Mapping[str, Any], file: Path | None) -> Settings:
    """Makes a run's settings. Flags win over the file, and the file over a resumed run's."""
    if "set" in flags:
        flags = {**flags, "set": read_overrides(flags["set"], "--set")}
    given = _override(read_toml(file) if file else {}, flags)
    saved = Path(given.get("out", FIELDS["out"].default)).expanduser() / SETTINGS_FILE
    if given.get("resume") and saved.is_file():
        of_run = read_toml(saved)
        given = _override(of_run, given)
        if "offload" not in of_run:  # Its release chose nothing to make a job fit.
            whole_batch = given.get("batch", FIELDS["batch"].default)
            given = {"offload": "off", "shard_weights": False, "micro_batch": whole_batch} | given
    settings = _validate(given)
    _refuse_contradictions(settings)
    return settings


def read_toml(path: Path) -> dict[str, Any]:
    """Returns the settings that a file gives, once they are checked."""
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    given = {name.replace("-", "_"): value for name, value in table.items()}
    version = given.pop("version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade"
        )
    if "set" in given:
        given["set"] = read_overrides(given["set"], f"{path}: set")
    _validate(given, path)
    return given


def _override(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    dropped = set()
    if changes.keys() & LENGTHS:  # A length replaces one that was given the other way.
        dropped |= LENGTHS
    if "model" in changes and "model" in base and changes["model"] != base["model"]:
        dropped.add("revision")
    if "objective" in changes and "objective" in base and changes["objective"] != "dpo":
        dropped.add("beta")
    kept = {name: value for name, value in base.items() if name not in dropped}
    overrides = {"set": base.get("set", {}) | changes.get("set", {})}
    return kept | dict(changes) | overrides


def _validate(given: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Words pydantic's first error as one line about a flag, or about a key of `file`."""
    try:
        return Settings(**given)
    except ValidationError as error:
        details = error.errors()[0]
    name = str(details["loc"][0])
    if name not in FIELDS:
        raise ValueError(f"{file}: {name!r} is not a setting; see `domino-triton train --help`")
    subject = f"{file}: {name} = {given[name]!r}" if file else f"{flag_of(name)} {given[name]}"
    raise ValueError(f"{subject} {_complaint(name, details['type'], details.get('ctx', {}))}")


def _complaint(name: str, error_type: str, context: Mapping[str, Any]) -> str:
    if error_type in ("greater_than_equal", "finite_number"):
        least = next((rule.ge for rule in FIELDS[name].metadata if hasattr(rule, "ge")), None)
        return f"must be a number of at least {least or 0}"
    if error_type == "less_than_equal":
        return f"must be a number of at most {int(context['le']):,}"
    if error_type == "literal_error":
        return f"is not one of {context['expected']}"
    if error_type == "tuple_type" and name == "data_weights":
        return "must be a list of numbers"
    if error_type == "tuple_type":
        return "must be a path or a list of paths"
    return f"must be of type {error_type.removesuffix('_type')}"


def _refuse_contradictions(settings: Settings) -> None:
    if settings.resume and settings.overwrite:
        raise ValueError("--resume keeps the run and --overwrite replaces it; give one of them")
    if settings.steps and settings.epochs is not None:
        raise ValueError("--steps and --epochs both set the run's length; give one of them")
    if settings.epochs == 0:
        raise ValueError("--epochs 0 must be a number above 0")
    for name in "eval_every", "samples", "sample_tokens":
        if getattr(settings, name) and not settings.eval_data:
            raise ValueError(f"{flag_of(name)} needs --eval-data")
    _refuse_what_the_objective_lacks(settings)
    weights = settings.data_weights
    if weights and len(weights) != len(settings.data):
        raise ValueError(
            f"--data-weights has {len(weights)} number(s), and --data {len(settings.data)} "
            "name(s); give one for each"
        )
    if not all(1 / LARGE <= weight <= LARGE for weight in weights):
        raise ValueError(f"--data-weights must be numbers above 0, from {1 / LARGE:g} to {LARGE:g}")


def _refuse_what_the_objective_lacks(settings: Settings) -> None:
    objective = settings.objective
    if settings.beta is not None and objective != "dpo":
        raise ValueError("--beta needs --objective dpo")
    if settings.beta == 0:
        raise ValueError("--beta 0 must be a number above 0")
    if objective != "sft" and settings.text_column:
        raise ValueError(
            f"--text-column reads plain text, and --objective {objective} needs pairs; drop one"
        )
    if objective == "reward" and (settings.samples or settings.sample_tokens):
        flag = "--samples" if settings.samples else "--sample-tokens"
        raise ValueError(
            f"{flag} does not work with --objective reward, whose model writes no text"
        )
    if objective == "reward" and settings.router_aux_loss_coef:
        raise ValueError(
            "--router-aux-loss-coef does not work with --objective reward: as in transformers, "
            "a model with a score head has no balancing loss"
        )
