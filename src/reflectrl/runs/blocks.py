"""The blocks that make up a report, and the formatting of numbers for people.

A job describes its report as sections of blocks. Every string in them is plain text, which the renderer escapes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

MISSING = "\N{EN DASH}"


def show(value: str | float | None) -> str:
    """Format a value for reading: a number gets four significant digits, and no exponent at everyday sizes."""
    if isinstance(value, str | bool):
        return str(value)
    if value is None or math.isnan(value):
        return MISSING
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:.4g}"


def show_alike(*values: float) -> list[str]:
    """Format numbers with the same number of decimals, as a mean and its spread should have."""
    largest = max(map(abs, values))
    if not 1e-3 <= largest < 1e12:
        return [show(value) for value in values]
    decimals = max(0, 3 - max(0, math.floor(math.log10(largest)))) + (largest < 0.1)
    return [f"{value:z,.{decimals}f}" for value in values]


def round_ticks(low: float, high: float, most: int) -> list[float]:
    """Return up to about `most` axis ticks in [low, high], spaced by 1, 2 or 5 times a power of ten."""
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [count * step for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def tick_label(tick: float) -> str:
    """Format an axis tick without the noise of floating-point arithmetic."""
    return f"{tick + 0.0:,.10g}"


@dataclass(frozen=True)
class Paragraph:
    """A paragraph of text."""

    text: str


@dataclass(frozen=True)
class Alert:
    """A paragraph that is highlighted as a warning."""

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
    """A table, whose numbers the renderer formats with `show`."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    caption: str = ""


@dataclass(frozen=True)
class Series:
    """One labelled set of points in a chart. `band` gives the lower and upper edges of a shaded interval."""

    label: str
    x: Sequence[float] | Sequence[str]  # numbers, or the names of bars
    y: Sequence[float]
    style: Literal["line", "dashes", "steps", "points", "bars"] = "line"
    band: tuple[Sequence[float], Sequence[float]] | None = None
    colour: int | None = None  # an index into the page's ten colours; by default, the series' place in the chart


@dataclass(frozen=True)
class Chart:
    """One or more series on common axes."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    strip: bool = False  # a low chart, to stack with others on one time axis
    span: tuple[float, float] | None = None  # the least that the horizontal axis covers


@dataclass(frozen=True)
class Picture:
    """An image that is embedded in the page."""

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
    """A titled part of a report."""

    title: str
    blocks: Sequence[Block]
