"""Prompt templates."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, PackageLoader, StrictUndefined, TemplateError

from reflectrl.base.errors import InputError
from reflectrl.runs.settings import nearest


@cache
def _own_templates(package: str) -> Environment:
    """Return a package's templates, each of which is compiled once for all the runs of this process."""
    loader = PackageLoader(package, "prompts")
    return Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, auto_reload=False
    )


class Prompts:
    """The Jinja templates in a package's `prompts` folder. Files in a user's `overrides` replace them by name."""

    def __init__(self, package: str, overrides: Path | None = None) -> None:
        self._templates = _own_templates(package)
        if overrides:
            ours, theirs = PackageLoader(package, "prompts"), FileSystemLoader(overrides, encoding="utf-8-sig")
            self._templates = self._templates.overlay(loader=ChoiceLoader([theirs, ours]))
            self._check(overrides, ours.list_templates())

    def render(self, name: str, /, **values: Any) -> str:
        """Fill the template `name`.jinja."""
        try:
            return self._templates.get_template(f"{name}.jinja").render(values).strip()
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"The template {name}.jinja failed: {error}. It may use: {', '.join(values)}.") from None

    def _check(self, overrides: Path, known: list[str]) -> None:
        names = [path.name for path in overrides.glob("*.jinja")]
        if not names:
            raise InputError(f"{overrides} holds no template. Add one of: {', '.join(known)}.")
        for name in names:
            if name not in known:
                raise InputError(f"{overrides / name} replaces no template. {nearest(name, known)}")
            try:
                self._templates.get_template(name)
            except (TemplateError, UnicodeDecodeError) as error:
                raise InputError(f"{overrides / name} is not a UTF-8 Jinja template: {error}. Fix it.") from None
