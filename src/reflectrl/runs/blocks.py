"""What a job can show in a report. Every string is plain text: the renderer escapes all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Alert:
    """A paragraph that must not be missed."""

    text: str


@dataclass(frozen=True)
class Figures:
    """Headline numbers, as label and formatted value."""

    values: dict[str, str]


@dataclass(frozen=True)
class Code:
    """Preformatted text: a prompt, a reply, a program or a unified diff."""

    text: str
    title: str = ""
    diff: bool = False


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    caption: str = ""


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float] | Sequence[str]  # names, for bars
    y: Sequence[float]
    style: Literal["line", "dashes", "steps", "points", "bars"] = "line"
    band: tuple[Sequence[float], Sequence[float]] | None = None
    colour: int | None = None  # of the page's ten; by default, its place in the chart


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    strip: bool = False  # a low chart, to stack with others on one time axis
    span: tuple[float, float] | None = None  # the least that the horizontal axis covers


@dataclass(frozen=True)
class Picture:
    content: bytes
    caption: str
    media_type: Literal["image/png", "image/gif", "image/jpeg", "image/webp"] = "image/png"


@dataclass(frozen=True)
class Columns:
    """Blocks side by side; stacked on a phone."""

    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Stack:
    """Blocks under a heading, which stay together in one of the `Columns`."""

    title: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Fold:
    """Blocks hidden behind one line until it is clicked."""

    summary: str
    blocks: Sequence["Block"]


Block = Paragraph | Alert | Figures | Code | Table | Chart | Picture | Columns | Stack | Fold


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
