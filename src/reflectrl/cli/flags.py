"""Turns a settings class into a command, so that flags, defaults and help are written once."""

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
from reflectrl.cli.display import run_and_print
from reflectrl.jobs import Result
from reflectrl.runs.settings import Settings

FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The run folder.")]
WorkersFlag = Annotated[int | None, typer.Option(help="Processes for rollouts.")]
RayFlag = Annotated[str | None, typer.Option(help="Run rollouts on the Ray cluster at this address.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print only the summary, as JSON.")]
OutFlag = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one under ./runs.")]


class GroupedHelp(TyperCommand):
    """Lists a command's flags under the headings that `job_command` was given."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, tuple[str, ...]] = getattr(self.callback, "groups", {})
        if not groups:
            return super().format_options(ctx, formatter)
        records = {each.name: each.get_help_record(ctx) for each in self.get_params(ctx)}
        for heading, names in groups.items():
            with formatter.section(heading):
                formatter.write_dl([records[name] for name in names])


def job_command(
    function: Callable[..., Result],
    settings: type[Settings],
    argument: str,
    text: str,
    groups: dict[str, str] | None = None,
) -> Any:
    """A command with `argument` as its positional and a flag for every other field of `settings`.

    `groups` gives each heading of the help with the names of its flags.
    """

    def command(out: Path | None, as_json: bool, **flags: Any) -> None:
        given = {name: _decode(name, value, settings) for name, value in flags.items() if value not in (None, [], ())}
        run_and_print(lambda callback: function(out=out, callback=callback, **given), as_json)

    fields = settings.model_fields
    own_first = sorted(fields, key=lambda name: name not in inspect.get_annotations(settings))
    keyword = inspect.Parameter.KEYWORD_ONLY
    positional = Annotated[str, typer.Argument(help=fields[argument].description, metavar=argument.upper())]
    command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(argument, keyword, annotation=positional),
            inspect.Parameter("out", keyword, default=None, annotation=OutFlag),
            inspect.Parameter("as_json", keyword, default=False, annotation=JsonFlag),
            *(
                inspect.Parameter(name, keyword, default=None, annotation=_option(fields[name]))
                for name in own_first
                if name != argument
            ),
        ]
    )
    command.__annotations__ = {}
    command.__doc__ = text
    command.groups = {heading: tuple(names.split()) for heading, names in (groups or {}).items()}  # type: ignore[attr-defined]
    return command


def _bare(annotation: Any) -> Any:
    """The type without `| None` and without its validators."""
    if get_origin(annotation) in (Union, types.UnionType, Annotated):
        return _bare(get_args(annotation)[0])
    return annotation


def _option(field: FieldInfo) -> Any:
    kind = _bare(field.annotation)
    text = field.description or ""
    if get_origin(kind) is Literal:
        text += f" One of: {', '.join(map(str, get_args(kind)))}."
    if not field.is_required() and field.default_factory is None and field.default not in (None, (), ""):
        text += f" Default: {field.default}."
    if get_origin(kind) in (list, tuple):
        return Annotated[list[str] | None, typer.Option(help=f"{text} Repeat the flag for each.", metavar="TEXT")]
    flag_type = kind if kind in (int, float, bool, Path) else str
    metavar = "JSON" if get_origin(kind) is dict else None
    return Annotated[flag_type | None, typer.Option(help=text, metavar=metavar, show_default=False)]


def _decode(name: str, value: Any, settings: type[Settings]) -> Any:
    kind = get_origin(_bare(settings.model_fields[name].annotation))
    if kind is Literal:
        return value.lower()
    return decode_json(name, value) if kind is dict else value


def decode_json(name: str, text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InputError(f"--{name.replace('_', '-')} takes a JSON object, such as '{{\"size\": 5}}'.")
