"""What a job can show in a report, and numbers as a person reads them. Every string is plain text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# Numbers as a person reads them.

MISSING = "\N{EN DASH}"


def show(value: str | float | None) -> str:
    """Four significant digits, with no exponent at everyday sizes."""
    if isinstance(value, str | bool):
        return str(value)
    if value is None or math.isnan(value):
        return MISSING
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:.4g}"


def show_alike(*values: float) -> list[str]:
    """With the same decimals, as a mean and its spread should have."""
    largest = max(map(abs, values))
    if not 1e-3 <= largest < 1e12:
        return [show(value) for value in values]
    decimals = max(0, 3 - max(0, math.floor(math.log10(largest)))) + (largest < 0.1)
    return [f"{value:z,.{decimals}f}" for value in values]


def round_ticks(low: float, high: float, most: int) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten that lie in [low, high]: about `most` of them at most."""
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [count * step for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def tick_label(tick: float) -> str:
    return f"{tick + 0.0:,.10g}"


# What a job can show in a report. Every string is plain text: the renderer escapes all of it.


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
