"""The base class of settings, whose fields also become the keyword arguments of a public function.

One settings class is the only definition of a job's options. It gives the defaults, the command's flags, the function's
arguments, and the configuration that is stored in the run folder.

The function still receives only what its caller gave. That matters, since a setting that is not given may take its
value from a task file or from a demo. Editors do not run this code: they read the stubs of scripts/write_stubs.py.
"""

import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError
from pydantic.fields import FieldInfo

from reflectrl.base.errors import InputError, nearest

PYTHON_OBJECT = "python:"


@dataclass(frozen=True)
class Accepts:
    """Marks an `Annotated` setting with the type that a caller may pass, where that differs from the stored type.

    `annotation` is source text, which may use the names that `reflectrl.api` imports or defines.
    """

    annotation: str


def _resolve_file_reference(value: Any) -> Any:
    """Make a file's path absolute, so that the run resumes from any directory."""
    if isinstance(value, Path):
        return str(value.expanduser().resolve())
    if not isinstance(value, str):
        return value
    file, _, attribute = value.rpartition(":")
    if file.endswith(".py"):
        return f"{Path(file).expanduser().resolve()}:{attribute}"
    if Path(value).suffix and Path(value).expanduser().is_file():
        return str(Path(value).expanduser().resolve())
    return value


def name_of(value: Any) -> Any:
    """Return a setting as it is recorded. Of an object only the name is kept, since its repr could hold a key."""
    if value is None or isinstance(value, str):
        return value
    return PYTHON_OBJECT + getattr(value, "__name__", type(value).__name__)


# Text on the command line; in Python also a live object, which `resume` must then be given again.
Reference = Annotated[Any, BeforeValidator(_resolve_file_reference), PlainSerializer(name_of)]
TaskReference = Annotated[Reference, Accepts("str | Path | Environment | Callable[..., Environment]")]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class Settings(BaseModel):
    """Immutable, validated settings. A field's description is its help text and its entry in the reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    @classmethod
    def parse(cls, /, **values: Any) -> Self:
        """Validate `values` and return the settings. The first fault is raised as an `InputError`."""
        for key in values:
            if key not in cls.model_fields:
                raise InputError(f"Unknown setting '{key}'. {nearest(key, cls.model_fields)}")
        try:
            return cls(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = ".".join(map(str, fault["loc"]))
            message = fault["msg"].removeprefix("Value error, ").rstrip(".")
            if fault["type"] == "missing":
                raise InputError(f"The setting '{name}' is missing. Add it.") from None
            # The value is not echoed: it could be a key.
            raise InputError(f"Bad value for '{name}': {message}." if name else f"{message}.") from None


Function = TypeVar("Function", bound=Callable[..., Any])
DOCSTRING_WIDTH = 108


def with_settings(settings: type[Settings]) -> Callable[[Function], Function]:
    """Return a decorator that replaces a function's `**settings` with these fields, in its signature and docstring.

    The docstring needs an `Args:` section, to which each field is added unless the function names it itself.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        named = {name: each for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD}
        fields = {name: field for name, field in ordered_fields(settings).items() if name not in named}
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_default(each), annotation=_accepted(each))
            for name, each in fields.items()
        ]
        function.__signature__ = signature.replace(parameters=[*named.values(), *added])  # type: ignore[attr-defined]
        before, heading, after = (inspect.getdoc(function) or "").partition("Args:\n")
        arguments, blank_line, rest = after.partition("\n\n")
        entries = [_docstring_entry(name, field) for name, field in fields.items()]
        function.__doc__ = before + heading + "\n".join([arguments, *entries]) + blank_line + rest
        return function

    return decorate


def ordered_fields(settings: type[Settings]) -> dict[str, FieldInfo]:
    """Return the fields of a settings class, with its own before those that it inherits."""
    own = [name for name in inspect.get_annotations(settings) if name in settings.model_fields]
    return {name: settings.model_fields[name] for name in [*own, *settings.model_fields]}


def describe(field: FieldInfo) -> str:
    """Return a field's description, followed by its default unless that is empty or the description gives it."""
    text, default = field.description or "", _default(field)
    if default in (None, (), {}, "", inspect.Parameter.empty) or "Default:" in text:
        return text
    return f"{text} Default: {default}."


def _default(field: FieldInfo) -> Any:
    return inspect.Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)


def _docstring_entry(name: str, field: FieldInfo) -> str:
    indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    return textwrap.fill(f"{name}: {describe(field)}", DOCSTRING_WIDTH, break_on_hyphens=False, **indents)


def _accepted(field: FieldInfo) -> str:
    """Return the type that a caller may pass for a field, as source text."""
    text = _type_text(Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation)
    return f"{text} | None" if field.default is None and not text.endswith("None") else text


def _type_text(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        marks = [each for each in arguments if isinstance(each, Accepts)]
        return marks[-1].annotation if marks else _type_text(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(map(_type_text, arguments))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin in (tuple, list):
        return f"Sequence[{_type_text(arguments[0])}]"
    if origin is dict:
        return f"dict[{', '.join(map(_type_text, arguments))}]"
    return {Path: "str | Path", NoneType: "None"}.get(annotation) or annotation.__name__
