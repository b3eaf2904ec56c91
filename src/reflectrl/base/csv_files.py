"""Reads users' CSV files, however a spreadsheet or a plant saved them.

A file becomes a header and rows of text. Its cells then become times, or numbers from such as `2.694,9`, `50%` or `ON`.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice
from logging import getLogger
from pathlib import Path
from typing import NamedTuple

import numpy as np
from dateutil import parser

from reflectrl.base.errors import InputError
from reflectrl.base.files import read_text

MAX_TABLE_BYTES = 500_000_000
SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 30


def plain_name(name: str) -> str:
    """Return a column's name in the form used for matching: `Next Obs-1` becomes `next_obs_1`."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def distinct_names(names: Sequence[str]) -> list[str]:
    """Return the plain names, but keep the original spelling where two would collide, as `P` and `p` do."""
    counts = Counter(map(plain_name, names))
    return [plain_name(name) if counts[plain_name(name)] == 1 else name for name in names]


@dataclass(frozen=True)
class Table:
    """A CSV file whose header has been found. Its rows are parsed on demand."""

    path: Path
    header: list[str]  # as written; empty for a column without a name
    header_line: int
    separator: str
    text: str = field(repr=False)

    @property
    def names(self) -> list[str]:
        return [plain_name(name) for name in self.header]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and its cells, one per column. Empty rows and repeated headers are skipped."""
        width = len(self.header)
        try:
            for line, cells in _records(self.text, self.separator, strict=True):
                if line <= self.header_line or cells == self.header:
                    continue
                if any(cells[width:]):
                    raise InputError(
                        f"Line {line} of {self.path} has {len(cells)} cells, but the header has {width}. "
                        f"Put quotes around cells that hold {self.separator!r}."
                    )
                yield line, cells[:width] + [""] * (width - len(cells))
        except csv.Error as error:
            raise InputError(f"{self.path} is not valid CSV: {error}. Close each quote, or save it again.") from None


def read_table(
    path: str | Path,
    is_known: Callable[[str], object],
    wanted: str,
    encoding: str | None = None,
    case_matters: bool = False,
) -> Table:
    """Read a CSV file. The header is the early row with the most `plain_name`s that `is_known` accepts.

    `wanted` ends the sentence "Add a header row that names ...", for a file with no such row. Where
    `case_matters`, `P` may stand beside `p`.
    """
    path = Path(path)
    text = read_text(path, MAX_TABLE_BYTES, encoding)
    best, best_rank = None, (1, 0)
    for separator in SEPARATORS:
        for line, cells in _first_records(text, separator):
            rank = (sum(bool(is_known(plain_name(cell))) for cell in cells), sum(map(bool, cells)))
            if rank > best_rank:
                best, best_rank = Table(path, cells, line, separator, text), rank
    if best is None:
        raise InputError(f"{path} has no header that reflectrl knows. Add a header row that names {wanted}.")
    for name, count in Counter(best.header if case_matters else best.names).items():
        if name and count > 1:
            raise InputError(f"{path} has two columns named '{name}'. Rename or remove one.")
    return best


def _first_records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    try:
        yield from islice(_records(text[:1_000_000], separator, strict=False), MAX_TITLE_ROWS + 1)
    except csv.Error:
        return  # the file does not use this separator


def _records(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # StringIO would take four bytes a character
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"{error} in the row that starts on line {line}") from None


def inert(cell: object) -> object:
    """Return a cell that is safe to write to a CSV file. Text that would run as a formula gets a leading apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


notice = getLogger(__name__).warning

EARLY_ROWS = 100  # a column's kind and unit are inferred from this many first rows
SWITCHES = dict.fromkeys(("1", "1.0", "true", "yes", "on", "open", "running"), 1.0)
SWITCHES |= dict.fromkeys(("0", "0.0", "false", "no", "off", "closed", "stopped"), 0.0)
WORDS = SWITCHES | dict.fromkeys(("", "-", "na", "nan", "n/a", "#n/a", "null", "none"), np.nan)

_MINUS = "\N{MINUS SIGN}"
_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
CELL = re.compile(
    rf"(?P<sign>[-+{_MINUS}]?)(?P<currency>[$€£¥]?)\s?(?P<digits>[.,]?\d(?:[\d.,{_SPACERS}]*\d)?)"
    rf"(?P<exponent>[eE][-+{_MINUS}]?\d+)?\s?(?P<unit>(?:[%°$€£¥]|[^\W\d_]).{{0,11}})?"
)
# The digits of a number, by its decimal mark. Thousands may be grouped by the other mark.
DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+)([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}

FOOTER = re.compile(r"((grand |sub)?totals?|sum|average|mean|min(imum)?|max(imum)?|count):?$|end of |```|#", re.I)
# Patterns of the plain names of a column of times.
_UNIT = "(_(in_)?([mnuμ]?s|secs?|seconds|mins?|minutes|h|hrs?|hours|days))?"
_ZONE = "(_(utc|gmt|local|unix|epoch))?"
CLOCK = re.compile(
    rf"((sim|simulation|elapsed|local|utc|unix|log|sample)_?)?(date|(date_?(and_)?)?time(_?stamp)?|elapsed){_ZONE}{_UNIT}"
)
MAYBE_CLOCK = re.compile("t" + _UNIT)  # `t` may also be a temperature or a torque

DAY = 86_400
DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}(?![\d.])|(\d\d?[- ][a-z]{3,9}|[a-z]{3,9} \d\d?),?[- ]\d\d", re.I)
TIME_OF_DAY = re.compile(r"(\d+):([0-5]\d)(?::(\d\d)(?:[.,:](\d+))?)?(?:\s?([ap])m)?", re.I)
NUMERIC_DATE = re.compile(r"(?<!\d)(\d\d?)[-/. ](\d\d?)[-/. ](\d{4}|\d\d)(?![\d:])")
DATE_ORDERS = {"day first": ("day", "month"), "month first": ("month", "day"), "year first": ("year", "month")}
NO_DATE = datetime(1904, 1, 1)  # fills in what a cell leaves out; a leap year


def is_date(cell: str) -> bool:
    """Return whether the cell begins with a date. A time may follow it."""
    return bool(DATE.match(cell))


def is_time_of_day(cell: str) -> bool:
    return bool(TIME_OF_DAY.fullmatch(cell))


def looks_like_number(cell: str) -> bool:
    """Return whether the cell begins like a number, or is a word for on or off."""
    return WORDS.get(cell.lower()) in (0, 1) or bool(re.match(rf"[-+{_MINUS}(]?[$€£¥]?[.,]?\d|nan$", cell, re.I))


def is_quantity(cell: str) -> bool:
    """Return whether the cell is a number, perhaps with a unit, and not a date or a time of day."""
    return bool(CELL.fullmatch(cell)) and not (is_date(cell) or ":" in cell)


def without_units_row(table: Table) -> Table:
    """Skip the row under the header if it holds no number, since it then gives the units."""
    rows = list(islice(table.rows(), 2))
    if [any(map(looks_like_number, cells)) for _, cells in rows] != [False, True]:
        return table
    notice(f"Line {rows[0][0]} of {table.path} holds no number. It is taken for a row of units, and skipped.")
    return replace(table, header_line=rows[0][0])


def data_rows(table: Table) -> Iterator[tuple[int, list[str]]]:
    """Yield the table's rows, except summaries such as totals."""
    _, first = next(table.rows(), (0, [""]))
    for line, cells in table.rows():
        if FOOTER.match(cells[0]) and not FOOTER.match(first[0]):
            notice(f"Line {line} of {table.path} starts with '{cells[0][:40]}', so it is skipped as a summary.")
        else:
            yield line, cells


class NumberReader:
    """Reads some columns of a table. Their cells share one decimal mark, and those of each column one unit.

    With `skips_text`, a cell such as `Bad Input` or `#DIV/0!` is a missing value, and not a mistake.
    """

    def __init__(self, table: Table, places: Sequence[int], skips_text: bool = False) -> None:
        self._table, self._places, self._skips_text = table, places, skips_text
        self._mark = self._decimal_mark()
        early = [cells for _, cells in islice(table.rows(), EARLY_ROWS)]
        self._units = {place: _first_unit(cells[place] for cells in early) for place in places}
        self._is_plain = self._mark == "." and not any(self._units.values())

    def row(self, cells: list[str], line: int) -> list[float]:
        """Return the numbers in a row's chosen columns. An empty cell gives NaN."""
        if self._is_plain:
            try:
                return [float(cells[place]) for place in self._places]
            except ValueError:
                pass
        return [self._cell(cells[place], line, place) for place in self._places]

    def _cell(self, cell: str, line: int, place: int) -> float:
        if cell.lower() in WORDS:
            return WORDS[cell.lower()]
        found = _parts(cell)
        if found and DIGITS[self._mark].fullmatch(found["digits"]):
            digits = re.sub(rf"[^\d{self._mark}]", "", found["digits"]).replace(",", ".")
            number = float((found["sign"] + digits + (found["exponent"] or "")).replace(_MINUS, "-"))
            if number and _unit(found) != self._units[place]:
                earlier = f"in {self._units[place]}" if self._units[place] else "plain numbers"
                raise self._refusal(cell, line, place, f"Earlier rows are {earlier}. Write a column in one unit.")
            return number
        try:
            return float(cell)
        except ValueError:
            if self._skips_text and not looks_like_number(cell):
                return np.nan
            choose = "" if self._skips_text else ", or choose the columns with --observation-columns"
            raise self._refusal(cell, line, place, f"Write a plain number such as 1234.5{choose}.") from None

    def _decimal_mark(self) -> str:
        """Return the file's decimal mark, which is a point unless a cell shows otherwise.

        A comma that could also group thousands, as in `1,300`, is refused unless another cell decides it.
        """
        table = self._table
        if ('"' if table.separator == "," else ",") not in table.text:
            return "."
        # The first cell with each mark, by the decimal marks under which it is a number.
        examples: dict[tuple[str, str], tuple[str, int, int]] = {}
        for line, cells in table.rows():
            for place in self._places:
                if found := CELL.search(cells[place]):
                    readings = "".join(mark for mark in ".," if DIGITS[mark].fullmatch(found["digits"]))
                    for mark in set(".,") & set(found["digits"]) if readings else ():
                        examples.setdefault((mark, readings), (cells[place], line, place))
        if (",", ",") in examples:
            groups_thousands = (".", ",") in examples
            doubtful = (".", ".") in examples or ((".", ".,") in examples and not groups_thousands)
            mark, doubt = ",", examples[",", ","] if doubtful else None
        else:
            mark, doubt = ".", None if (",", ".") in examples else examples.get((",", ".,"))
        if doubt:
            raise self._refusal(*doubt, "The comma is ambiguous in this file. Write numbers such as 1234.5.")
        return mark

    def _refusal(self, cell: str, line: int, place: int, remedy: str) -> InputError:
        table = self._table
        return InputError(
            f"Line {line} of {table.path} has '{cell[:40]}' in the column '{table.header[place]}'. {remedy}"
        )


class Clock(NamedTuple):
    """A column of dates or times of day, in seconds."""

    seconds: np.ndarray  # only their order and spacing mean anything
    is_dated: bool


def read_clock(cells: Sequence[str], column: str) -> Clock | None:
    """Return the cells as seconds, or None unless all are dates or all are times of day.

    `column` names the cells in a message.
    """
    # dateutil takes 50 microseconds a call, so it is given each day once, and not each row.
    days: dict[str, int] = {}
    places, seconds = np.empty(len(cells), int), np.empty(len(cells))
    for row, cell in enumerate(cells):
        day, seconds[row] = _split_off_time(cell)
        places[row] = days.setdefault(day, len(days))
    readings = {}
    for order in DATE_ORDERS if NUMERIC_DATE.search(cells[0]) else [""]:
        with suppress(ValueError, OverflowError):
            midnights = [_midnight(day, order) for day in days]
            [is_dated] = {midnight.date() != NO_DATE.date() for midnight in midnights}
            readings[order] = np.array([midnight.timestamp() for midnight in midnights])[places] + seconds
    if not readings:
        return None
    chosen = _choose_date_order(readings, f"{column}, such as '{cells[0][:40]}',")
    return Clock(chosen if is_dated else np.unwrap(chosen, period=DAY), is_dated)  # the clock may pass midnight


def _split_off_time(cell: str) -> tuple[str, float]:
    """Return the cell with its time set to midnight, and the seconds since midnight."""
    if not (found := TIME_OF_DAY.search(cell)):
        return cell, 0.0
    hours, minutes, seconds, fraction, half = found.groups("0")
    hour = float(hours) if half == "0" else float(hours) % 12 + 12 * (half in "pP")
    midnight = f"{cell[: found.start()]}00:00{cell[found.end() :]}"
    return midnight, 3600 * hour + 60 * int(minutes) + float(f"{seconds}.{fraction}")


def _midnight(day: str, order: str) -> datetime:
    """Parse a date with its numbers in the given order, and raise `ValueError` if they do not fit that order."""
    text = re.sub(r"(UTC|GMT)(?=[-+])", "", day)  # dateutil would read GMT+2 as two hours west
    options = {"dayfirst": order == "day first", "yearfirst": order == "year first"}
    moment: datetime = parser.parse(text, default=NO_DATE, tzinfos=lambda name, offset: offset or 0, **options)
    if order:  # dateutil takes the order as a hint, and swaps the numbers where it does not fit
        found = NUMERIC_DATE.search(day)
        if not found or [getattr(moment, part) % 100 for part in DATE_ORDERS[order]] != [int(found[1]), int(found[2])]:
            raise ValueError(day)
    return moment


def _choose_date_order(readings: dict[str, np.ndarray], column: str) -> np.ndarray:
    """Return the times under the order of day and month in which the clock moves least.

    Raise `InputError` if another order is nearly as likely and would sort the rows differently.
    """
    travel = {order: np.abs(np.diff(seconds)).sum() for order, seconds in readings.items()}
    best, *others = sorted(readings, key=travel.__getitem__)
    ticks = np.diff(readings[best])
    others = [order for order in others if not np.allclose(np.diff(readings[order]), ticks, rtol=0, atol=1)]
    for order in others:
        if travel[order] < 2 * travel[best] and (np.diff(readings[order]) * ticks < 0).any():
            raise InputError(f"The dates in {column} can be read {best} or {order}. Write them as in 2024-03-25.")
    if others:
        notice(f"The dates in {column} are read {best}, which keeps them closest. They could be {others[0]} too.")
    return readings[best]


def _parts(cell: str) -> re.Match[str] | None:
    return CELL.fullmatch(re.sub(r"^\((.*)\)$", r"-\1", cell))  # accountants write -5 as (5)


def _unit(parts: re.Match[str]) -> str:
    return parts["currency"] + (parts["unit"] or "")


def _first_unit(cells: Iterable[str]) -> str:
    return next((_unit(parts) for parts in map(_parts, cells) if parts and parts[0] != "0"), "")
