"""Numbers as plants and spreadsheets write them: `2,694.9`, `2.694,9`, `50%`, `21.5 °C`, `ON`."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from reflectrl.errors import InputError
from reflectrl.tabular import Table

EARLY_ROWS = 100  # from which a column's kind and unit are told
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


def looks_like_number(cell: str) -> bool:
    return WORDS.get(cell.lower()) in (0, 1) or bool(re.match(rf"[-+{_MINUS}(]?[$€£¥]?[.,]?\d|nan$", cell, re.I))


class NumberReader:
    """Reads some columns of a table. Their cells share one decimal mark, and those of each column one unit."""

    def __init__(self, table: Table, places: Sequence[int]) -> None:
        self._table, self._places = table, places
        self._mark = self._decimal_mark()
        early = [cells for _, cells in islice(table.rows(), EARLY_ROWS)]
        self._units = {place: _first_unit(cells[place] for cells in early) for place in places}
        self._is_plain = self._mark == "." and not any(self._units.values())

    def row(self, cells: list[str], line: int) -> list[float]:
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
            remedy = "Write a plain number such as 1234.5, or choose the columns with --observation-columns."
            raise self._refusal(cell, line, place, remedy) from None

    def _decimal_mark(self) -> str:
        """A point, unless a cell shows otherwise. `1,300` alone shows nothing, and is refused."""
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


def _parts(cell: str) -> re.Match[str] | None:
    return CELL.fullmatch(re.sub(r"^\((.*)\)$", r"-\1", cell))  # accountants write -5 as (5)


def _unit(parts: re.Match[str]) -> str:
    return parts["currency"] + (parts["unit"] or "")


def _first_unit(cells: Iterable[str]) -> str:
    return next((_unit(parts) for parts in map(_parts, cells) if parts and parts[0] != "0"), "")
