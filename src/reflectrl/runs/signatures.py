"""Showing the fields of a settings class as the keyword arguments of a function.

The function still receives only what its caller gave. That matters, since a setting that is not given may take its
value from a task file or from a demo. Editors do not run this code: they read the stubs of scripts/write_stubs.py.
"""

import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from reflectrl.runs.settings import Accepts, Settings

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
