"""What a peft `LoraConfig` asks for, and which of a model's modules it means. peft itself need not be installed."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
)

# These describe the file or the base, or serve only an option that is refused.
_NO_EFFECT = {
    *(
        "auto_mapping",
        "base_model_name_or_path",
        "fan_in_fan_out",
        "inference_mode",
        "megatron_core",
        "modules_to_tie",
    ),
    *("peft_version", "qalora_group_size", "revision", "runtime_config"),
}


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


def _distinct(ids: list[int]) -> list[int]:
    repeated = [token for token, count in Counter(ids).items() if count > 1]
    if repeated:
        raise ValueError(f"token {repeated[0]} is listed twice")
    return ids


def _tokens_shape(value: Any) -> str:
    return "dict" if isinstance(value, Mapping) else "list"


Pattern = Annotated[str, AfterValidator(_pattern)]
Names = Annotated[
    list[str], AfterValidator(sorted)
]  # peft keeps them in a set, whose order differs between ranks.
Rank = Annotated[int, Field(ge=1, le=2**14)]
TokenIds = Annotated[
    list[Annotated[int, Field(ge=0)]], Field(min_length=1), AfterValidator(_distinct)
]
Tokens = Annotated[
    Annotated[TokenIds, Tag("list")] | Annotated[dict[str, TokenIds], Tag("dict")],
    Discriminator(_tokens_shape),
]


def _none_if_empty(value: Any) -> Any:
    return None if isinstance(value, list | dict) and not value else value


def _ends_with(module: str, names: list[str]) -> bool:
    return any(module == name or module.endswith(f".{name}") for name in names)


def _named(module: str, names: str | list[str] | None) -> bool:
    return (
        bool(re.fullmatch(names, module))
        if isinstance(names, str)
        else _ends_with(module, names or [])
    )


def _looked_up(module: str, patterns: Mapping[str, Any], default: Any) -> Any:
    return next(
        (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)),
        default,
    )


class LoraSettings(BaseModel):
    """With peft's names and defaults."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM", "SEQ_CLS"] | None = None
    r: Rank = 8
    lora_alpha: int | float = 8
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    use_rslora: bool = False
    rank_pattern: Annotated[dict[Pattern, Rank], BeforeValidator(lambda value: value or {})] = {}
    alpha_pattern: Annotated[
        dict[Pattern, int | float], BeforeValidator(lambda value: value or {})
    ] = {}
    target_modules: Pattern | Names | None = None
    exclude_modules: Pattern | Names | None = None
    layers_to_transform: Annotated[list[int] | None, BeforeValidator(_as_list)] = None
    layers_pattern: Annotated[list[Pattern] | None, BeforeValidator(_as_list)] = None
    modules_to_save: Names | None = None
    trainable_token_indices: Annotated[Tokens | None, BeforeValidator(_none_if_empty)] = None
    ensure_weight_tying: bool = False
    init_lora_weights: Literal[True, False, "gaussian"] = True
    bias: Literal["none"] = "none"

    @classmethod
    def of(cls, config: Any, source: str = "the LoraConfig") -> Self:
        """From a `peft.LoraConfig`, or the same as a dict."""
        if not (isinstance(config, Mapping) or hasattr(config, "peft_type")):
            raise TypeError(f"a {type(config).__name__} is not a peft.LoraConfig")
        given = dict(config if isinstance(config, Mapping) else config.to_dict())
        given |= {name: value.value for name, value in given.items() if isinstance(value, Enum)}
        try:
            settings = cls(**given)
        except ValidationError as error:
            name, why = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
            raise ValueError(
                f"{source} has {name}={given[name]!r:.80}, which is not supported: {why}"
            ) from None
        for name, value in given.items():
            if value and name not in cls.model_fields and name not in _NO_EFFECT:
                raise ValueError(
                    f"{source} has {name}={value!r:.80}, which is not supported; we have plain LoRA"
                )
        if settings.layers_to_transform and isinstance(settings.target_modules, str):
            raise ValueError(
                f"{source} has layers_to_transform, which needs target_modules to be a list of names"
            )
        if settings.layers_pattern and settings.layers_to_transform is None:
            raise ValueError(f"{source} has layers_pattern, which needs layers_to_transform")
        return settings

    @property
    def all_linear(self) -> bool:
        return isinstance(self.target_modules, str) and self.target_modules.lower() == "all-linear"

    def saves(self, module: str) -> bool:
        """Whether it is, or lies inside, one of `modules_to_save`."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save or ())

    def token_ids(self, modules: Mapping[str, str]) -> dict[str, list[int]]:
        """The trainable tokens of "embedding" and then of "head", where named. `modules` has peft's names for both."""
        given = self.trainable_token_indices or {}
        if isinstance(given, list):
            return {"embedding": given}
        ids = {}
        for role, module in modules.items():
            names = [name for name in given if _ends_with(module, [name])]
            if len(names) > 1:
                raise ValueError(
                    f"trainable_token_indices names {module} twice, as {names[0]!r} and {names[1]!r}"
                )
            if names:
                ids[role] = given[names[0]]
        for name in given:
            if not any(_ends_with(module, [name]) for module in modules.values()):
                raise ValueError(
                    f"trainable_token_indices has {name!r}, which is neither the embedding nor the head; "
                    f"this model has {' and '.join(modules.values())}"
                )
        return ids

    def selects(self, module: str, linear: bool) -> bool:
        """Whether it is a target. `linear` says that it is one of the layers' matrices."""
        targets = self.target_modules
        if self.saves(module) or _named(module, self.exclude_modules):
            return False
        if isinstance(targets, str):
            return linear if self.all_linear else _named(module, targets)
        if module in (targets or ()) or not self.layers_to_transform:
            return _named(module, targets)
        places = (
            re.search(rf"(?:^|\.)(?:{name})\.(?P<n>\d+)\.", module)
            for name in self.layers_pattern or [r"\w+"]
        )
        place = next(filter(None, places), None)
        return (
            _named(module, targets)
            and place is not None
            and int(place["n"]) in self.layers_to_transform
        )

    def rank_of(self, module: str) -> int:
        return _looked_up(module, self.rank_pattern, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _looked_up(module, self.alpha_pattern, self.lora_alpha) / (
            math.sqrt(rank) if self.use_rslora else rank
        )
