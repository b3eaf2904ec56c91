"""Logs as a CSV file: one row a step, with columns known by their names."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from logging import getLogger
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.reward_design.data.dataset import SPELLINGS
from reflectrl.runs.settings import nearest
from reflectrl.tabular import Table, plain_name, read_table

ROLES = {
    "episode": ("episode", "episode_id", "episode_index", "episode_number", "ep", "trajectory", "trial", "run"),
    "step": ("step", "timestep", "time_step", "t"),
    **{role: SPELLINGS[role] for role in ("terminals", "timeouts", "rewards")},
}
# Never observations unless asked for: a clock says nothing of the state, and a return would leak the true reward.
IGNORED = re.compile(r"|index|unnamed_\d+|date|timestamp|time(_m?s)?|(.*_)?(rewards?|returns?|score)(_.*)?")
ACTION = re.compile(r"(actions?|act)(_.*|\d+)?|[au]_?\d+")
OBSERVATION = re.compile(r"(observations?|obs)(_.*|\d+)?")
NUMERIC = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d|(true|false|yes|no|nan)$", re.IGNORECASE)
WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0} | dict.fromkeys(("", "na", "n/a", "#n/a", "null"), np.nan)


@dataclass(frozen=True)
class Columns:
    """The names that the user gave. Where there are none, columns are found by their prefix."""

    observations: Sequence[str] = ()
    actions: Sequence[str] = ()


def read_csv_log(path: Path, chosen: Columns) -> dict[str, Any]:
    """The file as arrays in the D4RL layout."""
    known = {plain_name(name) for names in (chosen.observations, chosen.actions, *ROLES.values()) for name in names}
    table = read_table(
        path,
        lambda name: name in known or ACTION.fullmatch(name) or OBSERVATION.fullmatch(name),
        "the columns, such as episode, obs_0, obs_1, action_0",
    )
    groups = _assign_columns(table, chosen)
    episode_column = groups.pop("episode", [None])[0]
    lines, episodes, values = _read_cells(table, groups, episode_column)
    for role in ("terminals", "timeouts"):
        values[role] = np.nan_to_num(values.get(role, np.zeros((len(lines), 1))))[:, 0]
    last = _last_rows(table, lines, episodes, values)
    values["timeouts"] = np.where(last, values["terminals"] == 0, values["timeouts"])
    values.pop("step", None)

    # A last row without an action only holds the final observation.
    final = last & np.isnan(values["actions"]).all(axis=1)
    for role in values.keys() & {"observations", "actions", "next_observations"}:
        missing = ~np.isfinite(values[role]) & (~final[:, None] | (role == "observations"))
        if missing.any():
            row, column = np.argwhere(missing)[0]
            raise InputError(
                f"Line {lines[row]} of {path} has an empty, NaN or infinite value in the column "
                f"'{table.header[groups[role][column]]}'. Repair it, or remove that episode."
            )
    if final.any():
        if (final != last).any():
            raise InputError(
                f"Line {lines[final.argmax()]} of {path} has no action, but other episodes' last rows have one. "
                "Fill it in, or end every episode with a row that holds only its final observation."
            )
        values.setdefault("next_observations", np.roll(values["observations"], -1, axis=0))
        for role in ("terminals", "timeouts"):
            values[role] = np.maximum(values[role], np.roll(values[role] * final, -1))
        values = {role: column[~final] for role, column in values.items()}
    names = {f"{role[:-1]}_names": [table.header[i] for i in groups[role]] for role in ("observations", "actions")}
    return values | names


def _assign_columns(table: Table, chosen: Columns) -> dict[str, list[int]]:
    names = table.names
    early = [cells for _, cells in islice(table.rows(), 100)]
    reserved = {spelling for spellings in ROLES.values() for spelling in spellings}
    reserved -= set(map(plain_name, (*chosen.observations, *chosen.actions)))
    if "T" in table.header and not _counts_evenly([cells[table.header.index("T")] for cells in early]):
        reserved.discard("t")  # a temperature or a torque
    groups = {}
    for role, spellings in ROLES.items():
        if found := [names.index(spelling) for spelling in spellings if spelling in names and spelling in reserved]:
            groups[role] = found[:1]
    groups["actions"] = _named(table, chosen.actions) or _matching(names, ACTION)
    if not groups["actions"]:
        raise InputError(
            f"{table.path} has no action column. Start its name with 'action', or give --action-columns NAME."
        )
    others = [
        index
        for index, name in enumerate(names)
        if not (index in groups["actions"] or name in reserved or name.startswith("next_") or IGNORED.fullmatch(name))
        if not early or any(NUMERIC.match(cells[index]) for cells in early)  # not a column of remarks
    ]
    groups["observations"] = _named(table, chosen.observations) or _matching(names, OBSERVATION) or others
    if not groups["observations"]:
        raise InputError(f"{table.path} has no observation column. Add one, or give --observation-columns NAME.")
    following = [f"next_{names[index]}" for index in groups["observations"]]
    if any(name in names for name in following):
        groups["next_observations"] = _named(table, following)
    used = {index for indices in groups.values() for index in indices}
    if unused := [name for index, name in enumerate(table.header) if name and index not in used]:
        getLogger(__name__).warning(f"These columns of {table.path} are not used: {', '.join(unused)}.")
    return groups


def _counts_evenly(cells: list[str]) -> bool:
    """Whether each value is one tick after the last, or back at the first."""
    try:
        values = np.array([cell.replace(",", ".") for cell in cells], float)
    except ValueError:
        return False
    ticks = np.diff(values)[values[1:] != values[:1]]
    return bool(len(ticks) and ticks[0] > 0 and np.allclose(ticks, ticks[0], rtol=0.1))


def _named(table: Table, wanted: Sequence[str]) -> list[int]:
    names = table.names
    for name in wanted:
        if plain_name(name) not in names:
            raise InputError(f"{table.path} has no column '{name}'. {nearest(name, table.header)}")
    return [names.index(plain_name(name)) for name in wanted]


def _matching(names: list[str], pattern: re.Pattern[str]) -> list[int]:
    """In the file's order, unless the names are only numbered: obs_10 comes after obs_9 wherever it stands."""
    found = [index for index, name in enumerate(names) if pattern.fullmatch(name)]
    numbers = [int(match[1]) for index in found if (match := re.fullmatch(r"[a-z]+_?(\d{1,9})", names[index]))]
    return [index for _, index in sorted(zip(numbers, found, strict=True))] if len(numbers) == len(found) else found


def _read_cells(
    table: Table, groups: dict[str, list[int]], episode_column: int | None
) -> tuple[list[int], list[str], dict[str, np.ndarray]]:
    columns = [index for indices in groups.values() for index in indices]
    lines: list[int] = []
    episodes: list[str] = []
    numbers = array("d")
    marks = _DecimalMarks(table)
    for line, cells in table.rows():
        lines.append(line)
        if episode_column is not None:
            episodes.append(cells[episode_column] or (episodes[-1] if episodes else ""))
        try:
            numbers.extend([float(cells[index]) for index in columns])
        except ValueError:
            numbers.extend([marks.read(cells[index], line, index) for index in columns])
    if not lines:
        raise InputError(f"{table.path} has a header but no rows. Add one row for each step.")
    marks.require_one_reading(columns)
    edges = np.cumsum([len(indices) for indices in groups.values()])[:-1]
    blocks = np.split(np.frombuffer(numbers).reshape(len(lines), -1), edges, axis=1)
    return lines, episodes, dict(zip(groups, blocks, strict=True))


class _DecimalMarks:
    """Reads the cells that `float` cannot, and refuses a file in which 1,234 could mean two things."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._first_comma: str | None = None
        self._comma_is_decimal = False

    def read(self, cell: str, line: int, column: int) -> float:
        if cell.lower() in WORDS:
            return WORDS[cell.lower()]
        if "," in cell:
            self._first_comma = self._first_comma or f"Line {line} of {self._table.path} has '{cell[:40]}'"
            self._comma_is_decimal |= not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell)
        try:
            return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            raise InputError(
                f"Line {line} of {self._table.path} has '{cell[:40]}' in the column '{self._table.header[column]}'. "
                "Write a plain number such as 1234.5, or choose the columns with --observation-columns."
            ) from None

    def require_one_reading(self, columns: list[int]) -> None:
        if self._first_comma is None:
            return
        if not self._comma_is_decimal or any("." in cells[i] for _, cells in self._table.rows() for i in columns):
            raise InputError(f"{self._first_comma}, where the comma is ambiguous. Write numbers such as 1234.5.")


def _last_rows(table: Table, lines: list[int], episodes: list[str], values: dict[str, np.ndarray]) -> np.ndarray:
    """Where the episode column changes, else where the flags say so, else where the step count starts again."""
    steps = values["step"][:, 0] if "step" in values else np.arange(len(lines))
    restarts = np.append(np.diff(steps) < 0, True)
    flagged = (values["terminals"] != 0) | (values["timeouts"] != 0)
    if not episodes:
        return flagged if flagged.any() else restarts & restarts[:-1].any()
    last = np.append(np.array(episodes[:-1]) != np.array(episodes[1:]), True)
    seen = set()
    for row in np.flatnonzero(last | (restarts & ~flagged)):
        if episodes[row] in seen or not last[row]:
            raise InputError(
                f"Near line {lines[row]} of {table.path}, the rows of episode '{episodes[row][:40]}' are out of "
                "order. Sort the file by episode, then by step."
            )
        seen.add(episodes[row])
    return last
