"""Rendering a report as one self-contained HTML page, and laying out its charts.

The template escapes every string, and the page also forbids scripts. A chart's marks are placed in shares of its frame,
so that its text keeps its size on a phone.
"""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from reflectrl import __version__
from reflectrl.runs.blocks import MISSING, Chart, Section, Series, Table, round_ticks, show, tick_label

GRID = 1000  # the frame's width and height in path coordinates
COLOURS = 10
POINT_CELL = (4, 10)  # points closer than this overlap anyway, so one of them is drawn
_STARTS_AS_NUMBER = re.compile(rf"[-+<>]? ?\.?\d[^a-zA-Z]*(e[-+]\d+)?$|{MISSING}$|$|never$")


@dataclass(frozen=True)
class Page:
    """All that a report shows. `facts` stand under its title, and `warning` above its sections."""

    kind: str  # what the page is about, such as "search" or "study"
    title: str
    facts: dict[str, str]
    sections: Sequence[Section]
    warning: str = ""


def render(page: Page) -> str:
    """Return the page as HTML."""
    return _template().render(page=page, version=__version__)


@cache
def _template() -> Template:
    templates = Environment(
        loader=PackageLoader("reflectrl.reports", "."),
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
    """Return the columns that hold only numbers, and so are aligned to the right."""
    columns = enumerate(zip(*table.rows, strict=False))
    return {place for place, cells in columns if all(_STARTS_AS_NUMBER.match(show(cell)) for cell in cells)}


@dataclass(frozen=True)
class Axis:
    """The range of values that one side of a chart spans."""

    low: float
    high: float

    @classmethod
    def around(cls, values: np.ndarray, margin: float) -> "Axis":
        """Return an axis that spans the finite values, and a share `margin` of their range more at each end."""
        values = values[np.isfinite(values)]
        low, high = float(values.min()), float(values.max())
        if high - low <= 1e-9 * max(abs(low), abs(high), 1e-100):
            return cls(low - abs(low) / 10, high + abs(low) / 10) if low else cls(-margin, 1.0)
        return cls(low - margin * (high - low), high + margin * (high - low))

    def share(self, values: Any) -> Any:
        """Return where the values lie on the axis, from 0 to 1."""
        return (values - self.low) / (self.high - self.low)

    def ticks(self, most: int, whole: bool = False) -> list[tuple[float, str]]:
        """Return each tick's place in percent, and its label."""
        ticks = [tick for tick in round_ticks(self.low, self.high, most) if not whole or tick.is_integer()]
        return [(round(100 * self.share(tick), 2), tick_label(tick)) for tick in ticks]


def lay_out(chart: Chart) -> dict[str, Any] | None:
    """Return what the template needs to draw the chart, or None if it has no data.

    An empty series is left out but keeps its colour, so that the others' colours are the same in every chart.
    """
    coloured = [(place if one.colour is None else one.colour, one) for place, one in enumerate(chart.series)]
    drawn = [(colour % COLOURS, one) for colour, one in coloured if np.isfinite(_floats(one.y)).any()]
    if not drawn:
        return None
    legend = list(dict.fromkeys((colour, one.style, one.label) for colour, one in drawn))
    are_bars = any(one.style == "bars" for _, one in drawn)
    return {"legend": legend, **(_bars(drawn, chart) if are_bars else _plot(drawn, chart))}


def _floats(values: Any) -> np.ndarray:
    return np.asarray(values, float).ravel()


def _heights(drawn: Sequence[tuple[int, Series]]) -> np.ndarray:
    return np.concatenate([_floats(part) for _, one in drawn for part in (one.y, *(one.band or ()))])


def _plot(drawn: Sequence[tuple[int, Series]], chart: Chart) -> dict[str, Any]:
    """Return the SVG paths and the ticks of a chart of lines, steps and points."""
    xs = np.concatenate([chart.span or (), *(_floats(one.x) for _, one in drawn)])
    across, up = Axis.around(xs, 0.015), Axis.around(_heights(drawn), 0.06)

    def place(one: Series, heights: Any) -> np.ndarray:
        points = np.column_stack([across.share(_floats(one.x)), 1 - up.share(_floats(heights))])
        points = np.rint(GRID * points[np.isfinite(points).all(axis=1)]).astype(int)
        if one.style == "points":
            return points[np.sort(np.unique(points // POINT_CELL, axis=0, return_index=True)[1])]
        points = _thinned(points)
        if one.style == "steps":
            return np.column_stack([points[:, 0].repeat(2)[1:], points[:, 1].repeat(2)[:-1]])
        return points

    bands, marks = [], []
    for colour, one in drawn:
        if one.band:
            bands.append((colour, "band", _line(np.vstack([place(one, one.band[0]), place(one, one.band[1])[::-1]]))))
        points = place(one, one.y)
        if one.style == "points" or len(points) == 1:
            marks.append((colour, "points", "".join(f"M{x} {y}h.1" for x, y in points)))
        else:
            marks.append((colour, "dashes" if one.style == "dashes" else "line", _line(points)))
    x_ticks = across.ticks(7, whole=bool((xs % 1 == 0).all()))
    few = up.ticks(4) if chart.strip else []
    return {"marks": bands + marks, "x_ticks": x_ticks, "y_ticks": few if len(few) > 1 else up.ticks(7)}


def _thinned(points: np.ndarray) -> np.ndarray:
    """Keep the first, lowest, highest and last point in each column of the grid, which draw the same line."""
    if len(points) <= 4 * GRID:
        return points
    columns = np.split(points, np.flatnonzero(np.diff(points[:, 0])) + 1)
    return np.vstack([column[np.r_[0, column[:, 1].argmin(), column[:, 1].argmax(), -1]] for column in columns])


def _line(points: np.ndarray) -> str:
    return "M" + " ".join(f"{x} {y}" for x, y in points)


def _bars(drawn: Sequence[tuple[int, Series]], chart: Chart) -> dict[str, Any]:
    """Return the bars, grouped by name. They are horizontal, which leaves room for long names."""
    axis = Axis.around(np.append(_heights(drawn), chart.span or 0), 0)

    def span(first: float, second: float) -> str:
        return f"left:{100 * axis.share(min(first, second)):.1f}%;width:{100 * abs(first - second) / size:.1f}%"

    size = axis.high - axis.low
    groups: dict[str, list[tuple[int, str, str | None, str]]] = {}
    for colour, one in drawn:
        for place, height in enumerate(_floats(one.y)):
            if np.isfinite(height):
                ends = [side[place] for side in one.band or ()]
                whisker = span(*ends) if ends and np.isfinite(ends).all() else None
                groups.setdefault(show(one.x[place]), []).append((colour, span(0, height), whisker, show(height)))
    return {"groups": groups}
