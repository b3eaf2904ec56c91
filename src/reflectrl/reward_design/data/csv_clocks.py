"""A log's dates and times of day, as seconds. Only their order and spacing are used."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import product

import numpy as np

DAY = 86_400
DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?![\d.])|(\d\d?[- ][a-z]{3,9}|[a-z]{3,9} \d\d?),?[- ]\d\d", re.I)
TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?", re.I)
# As they look once `_plain` has made every separator a space.
DATE_FORMATS = [
    "%Y %m %d",
    *(f"{start} {year}" for year in ("%Y", "%y") for start in ("%d %m", "%m %d", "%d %b", "%d %B", "%b %d", "%B %d")),
    "",
]
TIME_FORMATS = [
    *(f"{hour}:%M{rest}{half}" for hour, half in (("%H", ""), ("%I", " %p")) for rest in (":%S %f", ":%S", "")),
    "",
]


def is_date(cell: str) -> bool:
    """With or without a time after it."""
    return bool(DATE.match(cell))


def is_time_of_day(cell: str) -> bool:
    return bool(TIME_OF_DAY.fullmatch(cell))


def read_times(cells: Sequence[str]) -> np.ndarray | None:
    """None if no format fits every cell. Of day first and month first, that in which the clock moves least."""
    readings = []
    for parse in _parsers(cells[0]):
        with suppress(ValueError):
            moments = map(parse, cells)
            readings.append(np.array([moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in moments]))
    if not readings:
        return None
    seconds = min(readings, key=lambda reading: np.abs(np.diff(reading)).sum())
    return seconds if is_date(cells[0]) else np.unwrap(seconds, period=DAY)  # past midnight


def _parsers(first: str) -> Iterator[Callable[[str], datetime]]:
    if re.match(r"\d{4}-\d\d-\d\d(?! \d:|.*[a-z]{2})", first, re.I):
        yield datetime.fromisoformat
        return
    for date, time in product(DATE_FORMATS, TIME_FORMATS):
        yield partial(_parse, f"{date} {time}".strip())


def _parse(layout: str, cell: str) -> datetime:
    plain = _plain(cell)
    try:
        return datetime.strptime(plain, layout)
    except ValueError:  # whole seconds and midnight are often written short
        return datetime.strptime(plain, layout.replace(" %f", "") if ":" in cell else layout.split(" %H")[0])


def _plain(cell: str) -> str:
    """Without a zone's name, and with a space for each separator but the colon."""
    return " ".join(re.findall(r"[\d:]+|[A-Za-z]+", re.sub(r"\s?(Z|UTC|GMT|[A-Z]{2,3}T)$", "", cell)))
