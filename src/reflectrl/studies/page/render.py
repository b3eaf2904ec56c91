"""From sections to HTML. The template escapes every string, and the page forbids scripts besides."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from reflectrl import __version__
from reflectrl.runs.blocks import Section, Table
from reflectrl.runs.numbers import MISSING, show
from reflectrl.studies.page.charts import lay_out

_STARTS_AS_NUMBER = re.compile(rf"[-+<>]? ?\.?\d[^a-zA-Z]*(e[-+]\d+)?$|{MISSING}$|$|never$")


@dataclass(frozen=True)
class Page:
    kind: str  # what the page is about, such as "search" or "study"
    title: str
    facts: dict[str, str]
    sections: Sequence[Section]
    warning: str = ""


def render(page: Page) -> str:
    return _template().render(page=page, version=__version__)


@cache
def _template() -> Template:
    templates = Environment(
        loader=PackageLoader("reflectrl.studies.page", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "kind": lambda block: type(block).__name__,
        "base64": lambda content: base64.b64encode(content).decode(),
        "show": show,
        "lay_out": lay_out,
        "numeric_columns": numeric_columns,
    }
    return templates.get_template("page.html.jinja")


def numeric_columns(table: Table) -> set[int]:
    """The columns that hold only numbers, and so are aligned to the right."""
    columns = enumerate(zip(*table.rows, strict=False))
    return {place for place, cells in columns if all(_STARTS_AS_NUMBER.match(show(cell)) for cell in cells)}
