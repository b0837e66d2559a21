"""Makes a command's flags from the run's settings."""

import inspect
import types
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..run.settings import FIELDS, combine, flag_of

Command = Callable[..., None]


def _option(name: str) -> Any:
    """Choices and bounds are left to the settings, which check a TOML file's values too."""
    field, flag = FIELDS[name], flag_of(name)
    optional = typing.get_origin(field.annotation) in (types.UnionType, typing.Union)
    kind, metavar = typing.get_args(field.annotation)[0] if optional else field.annotation, None
    if typing.get_origin(kind) is Literal:
        kind, metavar = str, "|".join(typing.get_args(kind))
    elif typing.get_origin(kind) is tuple:
        numbers = typing.get_args(kind)[0] is float
        kind, metavar = (list[float], "NUMBER...") if numbers else (list[str], "PATH...")
    text = field.description + (
        "" if field.default in (None, ()) or kind is bool else f" By default {field.default}."
    )
    spelling = f"{flag}/--no-{flag[2:]}" if kind is bool and not field.exclude else flag
    return Annotated[kind | None, typer.Option(spelling, help=text, metavar=metavar)]


def with_settings(names: Iterable[str]) -> Callable[[Command], Command]:
    """The command's first parameter gets the settings. A flag defaults to None, so that it yields to the TOML file."""
    options = {
        "config": Annotated[
            Path | None, typer.Option(help="A TOML file of train's settings. Flags win.")
        ]
    }
    options |= {name: _option(name) for name in names}

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[1:]

        def call(config: Path | None = None, **flags: Any) -> None:
            others = {each.name: flags.pop(each.name) for each in own}
            command(
                combine({name: v for name, v in flags.items() if v not in (None, [])}, config),
                **others,
            )

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [
            *(
                inspect.Parameter(name, kind, default=None, annotation=a)
                for name, a in options.items()
            ),
            *own,
        ]
        call.__name__, call.__doc__ = command.__name__, command.__doc__
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        vars(call)["__signature__"] = inspect.Signature(parameters)
        return call

    return decorate
