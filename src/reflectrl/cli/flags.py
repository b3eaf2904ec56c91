"""Turning the fields of a settings class into flags, so that their names, defaults and help are written once."""

import inspect
import json
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from reflectrl.base.errors import InputError
from reflectrl.runs.settings import Settings, describe, ordered_fields

Command = Callable[..., None]


def with_flags(settings: type[Settings], only: str = "") -> Callable[[Command], Command]:
    """Return a decorator that gives a command a flag for each field, or for those that `only` names.

    The command's `**settings` receives only the flags that the user gave.
    """

    def decorate(function: Command) -> Command:
        named = {n: p for n, p in inspect.signature(function).parameters.items() if p.kind != p.VAR_KEYWORD}
        every = ordered_fields(settings)
        fields = {name: every[name] for name in only.split() or every if name not in named}

        def command(**values: Any) -> None:
            given = [name for name in fields if values[name] not in (None, [], ())]
            decoded = {name: _decode(name, values[name], fields[name]) for name in given}
            function(**{name: values[name] for name in named}, **decoded)

        flags = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_option(field))
            for name, field in fields.items()
        ]
        command.__signature__ = inspect.Signature([*named.values(), *flags])  # type: ignore[attr-defined]
        command.__name__, command.__doc__, command.__annotations__ = function.__name__, function.__doc__, {}
        return command

    return decorate


def argument_for(settings: type[Settings], name: str) -> Any:
    """Return the Typer argument that makes a field a command's positional argument."""
    return typer.Argument(help=settings.model_fields[name].description, metavar=name.upper())


def grouped_help(groups: dict[str, str]) -> type[TyperCommand]:
    """Return a command class whose help lists the flags under headings. `groups` gives each heading's flags."""

    class GroupedHelp(TyperCommand):
        def format_options(self, ctx: Any, formatter: Any) -> None:
            records = {each.name: each.get_help_record(ctx) for each in self.get_params(ctx)}
            sections = {heading: [records.pop(name) for name in names.split()] for heading, names in groups.items()}
            for heading, rows in (sections | {"Other": list(records.values())}).items():
                if rows:
                    with formatter.section(heading):
                        formatter.write_dl(rows)

    return GroupedHelp


def decode_json(name: str, text: str) -> dict[str, Any]:
    """Return the JSON object that was given as the flag `name`."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InputError(f"--{name.replace('_', '-')} takes a JSON object, such as '{{\"size\": 5}}'.")


def _bare(annotation: Any) -> Any:
    """Return the type without `| None` and without its validators."""
    if get_origin(annotation) in (Union, types.UnionType, Annotated):
        return _bare(get_args(annotation)[0])
    return annotation


def _option(field: FieldInfo) -> Any:
    """Return the annotation from which Typer makes a field's flag."""
    kind, text = _bare(field.annotation), describe(field)
    if get_origin(kind) in (list, tuple):
        return Annotated[list[str] | None, typer.Option(help=f"{text} Repeat the flag for each.", metavar="TEXT")]
    if get_origin(kind) is Literal:
        text += f" One of: {', '.join(map(str, get_args(kind)))}."
    flag_type = kind if kind in (int, float, bool, Path) else str
    metavar = "JSON" if get_origin(kind) is dict else None
    return Annotated[flag_type | None, typer.Option(help=text, metavar=metavar, show_default=False)]


def _decode(name: str, value: Any, field: FieldInfo) -> Any:
    kind = get_origin(_bare(field.annotation))
    if kind is Literal:
        return value.lower()
    return decode_json(name, value) if kind is dict else value
