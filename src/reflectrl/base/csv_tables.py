"""Reading users' CSV files into a header and rows of text, however a spreadsheet saved them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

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
