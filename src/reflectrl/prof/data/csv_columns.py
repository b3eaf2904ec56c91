"""Deciding the role of each column of a CSV log, such as observation, action or clock.

A column's name decides where it can, and otherwise its cells do.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np

from reflectrl.base.csv_files import (
    CLOCK,
    EARLY_ROWS,
    MAYBE_CLOCK,
    SWITCHES,
    Table,
    distinct_names,
    is_date,
    is_time_of_day,
    looks_like_number,
    plain_name,
)
from reflectrl.base.errors import InputError
from reflectrl.prof.data.dataset import SPELLINGS, notice
from reflectrl.runs.settings import nearest

MAX_LISTED = 40
MIN_COUNTED_STEPS = 8  # in fewer steps than this, a signal may rise by one at each step by chance
MIN_CLOCKED_STEPS = 100  # in fewer steps than this, a signal may rise by any constant by chance

# Patterns of plain names. Where a role has several, the first that any column matches decides.
_NUMBERED = "(_?(id|index|number|no|nr))?"
BOOKKEEPING = {
    "episode": [stem + _NUMBERED for stem in ("episode", "ep", "trajectory", "trial", "run", "batch")],
    "step": ["step" + _NUMBERED, "time_?step"],
    **{role: SPELLINGS[role] for role in ("terminals", "timeouts", "rewards")},
}
ACTION = [r"actions?(_?\d+)?", "actions?_.*", r"act(_?\d+)?", r"u_?\d+", r"a_?\d+", "act_.*"]
OBSERVATION = [r"(observations?|obs)(_.*|\d+)?"]
# Never observations unless asked for: a row's number says nothing of the state, and a return leaks the true reward.
IGNORED = re.compile(
    r"|index|unnamed_\d+|(.*_)?(rewards?|score)(_.*)?"
    r"|((ep|episode|episodic|total|cum|cumulative|discounted|true|mean)_)*returns?(_to_go)?"
)
# `id` is also a motor's d-axis current.
MAYBE_ID = re.compile(r"(.*_)?id|(row|record|sample|seq|line)" + _NUMBERED + "|no|nr|idx")
LABELS = {"terminals": "terminal", "timeouts": "timeout", "rewards": "true reward"}


@dataclass(frozen=True)
class Columns:
    """What the user said about a CSV file. The roles of columns that they did not name are guessed."""

    observations: Sequence[str] = ()
    actions: Sequence[str] = ()
    encoding: str = "UTF-8"
    of_data: Sequence[str] = ()  # for an expert's file: the observation columns of the data's file

    def knows(self, name: str) -> bool:
        """Return whether a cell with this plain name shows that its row is the header."""
        patterns = [
            *ACTION,
            *OBSERVATION,
            CLOCK.pattern,
            "t",
            *(each for role in BOOKKEEPING.values() for each in role),
        ]
        chosen = map(plain_name, (*self.observations, *self.actions))
        return bool(name) and (name in chosen or any(re.fullmatch(pattern, name) for pattern in patterns))


def assign_columns(table: Table, chosen: Columns) -> dict[str, list[int]]:
    """Return the positions of each role's columns. A role that has none is left out."""
    rows = [cells for _, cells in islice(table.rows(), EARLY_ROWS)]
    if not rows:
        raise InputError(f"{table.path} has a header but no rows. Add one row for each step.")
    early = [[cell for cell in column if cell] for column in zip(*rows, strict=True)]
    roles = {"observations": _named(table, chosen.observations), "actions": _named(table, chosen.actions)}
    free = {place: name for place, name in enumerate(table.names) if not any(place in own for own in roles.values())}

    def claim(places: list[int]) -> list[int]:
        return [place for place in places if free.pop(place, None) is not None]

    switches = {place: free.pop(place) for place in _matching(free, ["run"]) if _is_switch(table, place)}
    for role, patterns in BOOKKEEPING.items():
        roles[role] = claim([place for pattern in patterns for place in _matching(free, [pattern])])[:1]
    roles["time"] = _one_clock(claim(_clocks(table, free, early, bool(roles["step"]))), early)
    if switches:
        _explain_switch(table, next(iter(switches)), roles)
        free = dict(sorted((free | switches).items()))

    roles["actions"] = roles["actions"] or claim(_matching(free, ACTION))
    if not roles["actions"]:
        raise InputError(
            f"{table.path} has no action column. Start its name with 'action', or give --action-columns NAME."
        )
    signals = [place for place in free if _is_signal(table, place, early[place])]
    roles["observations"] = roles["observations"] or _matching(free, OBSERVATION) or signals
    if not roles["observations"]:
        raise InputError(f"{table.path} has no observation column. Add one, or give --observation-columns NAME.")
    following = {place: f"next_{table.header[place]}" for place in roles["observations"]}
    paired = [place for place, name in following.items() if plain_name(name) in free.values()]
    roles["next_observations"] = _named(table, [following[place] for place in paired])
    return {role: places for role, places in roles.items() if places}


def without_counters(
    table: Table, roles: dict[str, list[int]], chosen: Columns, ticks: Sequence[np.ndarray]
) -> dict[str, list[int]]:
    """Return the roles without the observations that only count rows.

    A column that the user named stays, and so does the only observation. Each of `ticks` holds the observations'
    changes from row to row, for one order of the rows.
    """
    places, following = roles["observations"], {table.names[place] for place in roles.get("next_observations", ())}
    names, of_data = distinct_names([table.header[place] for place in places]), distinct_names(chosen.of_data)
    kept, unpaired = [], []
    for column, place in enumerate(places):
        is_paired = plain_name(f"next_{table.header[place]}") in following
        is_named = chosen.observations or is_paired or re.fullmatch(OBSERVATION[0], table.names[place])
        # An expert's file may be too short to tell, so it follows the data's.
        counts = any(_counts_rows(each[:, column], is_suspect=bool(of_data)) for each in ticks)
        if is_named or names[column] in of_data or not counts:
            kept.append(place)
            unpaired += [] if is_paired else [table.header[place]]
    if following and unpaired:
        raise InputError(f"{table.path} has no column 'next_{unpaired[0]}'. Add it, or give --observation-columns.")
    return roles | {"observations": kept or places}


def describe_columns(table: Table, roles: dict[str, list[int]]) -> str:
    """Return a sentence that tells the user how each column is read."""
    used = {place for places in roles.values() for place in places}
    unused = [place for place, name in enumerate(table.header) if name and place not in used]
    parts = []
    for role, places in (roles | {"not used": unused}).items():
        more = f" and {len(places) - MAX_LISTED:,} more" if len(places) > MAX_LISTED else ""
        if names := ", ".join(table.header[place] for place in places[:MAX_LISTED]):
            parts.append(f"{LABELS.get(role, role.replace('_', ' '))}: {names}{more}")
    return f"The columns of {table.path} are read as {'; '.join(parts)}."


def _named(table: Table, wanted: Sequence[str]) -> list[int]:
    """Return the positions of the columns with these names, or raise `InputError` with the nearest name."""
    places, names = [], table.names
    for name in wanted:
        alike = [place for place, own in enumerate(names) if own == plain_name(name)]
        if len(alike) > 1:  # `Next P` beside `Next p`
            alike = [place for place in alike if table.header[place].endswith(name.removeprefix("next_"))]
        if len(alike) != 1:
            raise InputError(f"{table.path} has no column '{name}'. {nearest(name, table.header)}")
        places += alike
    return places


def _matching(names: dict[int, str], patterns: Sequence[str]) -> list[int]:
    """Return the positions of the columns that match the first pattern which any of them matches.

    They are in the file's order, unless all are numbered: obs_10 comes after obs_9 wherever it stands.
    """
    for pattern in patterns:
        if found := [place for place, name in names.items() if re.fullmatch(pattern, name)]:
            numbers = {place: int(m[1]) for place in found if (m := re.fullmatch(r"[a-z]+_?(\d{1,9})", names[place]))}
            return sorted(found, key=numbers.__getitem__) if len(numbers) == len(found) else found
    return []


def _is_signal(table: Table, place: int, cells: list[str]) -> bool:
    """Return whether a column with no other role is a measurement, and not an id, a return or a remark."""
    name = plain_name(table.header[place])
    if IGNORED.fullmatch(name) or (name.startswith("next_") and name.removeprefix("next_") in table.names):
        return False
    if MAYBE_ID.fullmatch(name) and all(cell.isdigit() for cell in cells):
        return False
    return any(map(looks_like_number, cells))  # not a column of remarks


def _counts_rows(ticks: np.ndarray, is_suspect: bool) -> bool:
    """Return whether these are the changes of a row number, which may skip or wrap, or of an unnamed clock."""
    if len(ticks) < (1 if is_suspect else MIN_COUNTED_STEPS):
        return False
    ticks = ticks * np.sign(np.median(ticks))
    if not (ticks % 1).any() and (ticks == 1).mean() > 0.8 and (ticks >= 1).mean() > 0.97:
        return True  # a counter; the hour of the day would wrap too often to pass this test
    is_long = is_suspect or len(ticks) >= MIN_CLOCKED_STEPS
    return bool(is_long and ticks[0] > 0 and np.allclose(ticks, ticks[0], rtol=1e-6, atol=0))


def _is_switch(table: Table, place: int) -> bool:
    """Return whether a column goes on and off, as a pump's `run` does and the number of a run does not."""
    states = (SWITCHES.get(cells[place].lower()) for _, cells in table.rows() if cells[place])
    changes = [state for state, _ in islice(groupby(states), 3)]
    return len(changes) == 3 and None not in changes


def _explain_switch(table: Table, place: int, roles: dict[str, list[int]]) -> None:
    """Tell the user that `run` is read as a signal, or raise `InputError` if nothing else marks episodes."""
    cause = f"The column '{table.header[place]}' of {table.path} switches on and off, so it cannot number the episodes"
    if not any(roles[role] for role in ("episode", "step", "terminals", "timeouts")):
        raise InputError(f"{cause}, and no other column marks them. Add a column 'episode', or one named 'done'.")
    notice(f"{cause}. It is taken for a signal.")


def _clocks(table: Table, free: dict[int, str], early: list[list[str]], has_steps: bool) -> list[int]:
    """Return the columns that hold a time, judged by their names and their first cells."""
    found = []
    for place, name in free.items():
        cells, without_unit = early[place], plain_name(re.sub(r"[(\[].*", "", table.header[place]))
        stamped = cells and all(is_date(cell) or is_time_of_day(cell) for cell in cells)
        if stamped or CLOCK.fullmatch(name) or CLOCK.fullmatch(without_unit):
            found.append(place)
    for place, name in free.items():
        if MAYBE_CLOCK.fullmatch(name) and place not in found:
            ticks, is_lower = _ticks(early[place]), table.header[place].startswith("t")
            is_even = len(ticks) and np.isclose(ticks, np.median(ticks), rtol=0.1).mean() > 0.8
            if is_even or (is_lower and (ticks > 0).all()):
                found.append(place)
            elif table.header[place] == "t" and not (found or has_steps):
                raise InputError(
                    f"The column 't' of {table.path} does not count steadily. If it is a clock, name it 'time'; "
                    "if it is a signal, rename it or give --observation-columns."
                )
    return found


def _ticks(cells: list[str]) -> np.ndarray:
    """Return how far a column moves from row to row in its main direction, except where it starts again."""
    try:
        values = np.array([cell.replace(",", ".") for cell in cells], float)
    except ValueError:
        return np.array([np.nan])
    if np.sign(np.diff(values)).sum() < 0:
        values = values[::-1]
    ticks = np.diff(values)[values[1:] != values.min(initial=np.inf)]
    return ticks[ticks != 0]


def _one_clock(places: list[int], early: list[list[str]]) -> list[int]:
    """Return the clock column that orders the rows best, or a date column and a time column that do so together."""
    firsts = {place: early[place][0] for place in places if early[place]}
    dates = [place for place, cell in firsts.items() if is_date(cell)]
    stamps = [place for place in dates if ":" in firsts[place]]
    hours = [place for place, cell in firsts.items() if is_time_of_day(cell)]
    if stamps or hours:
        return stamps[:1] or dates[:1] + hours[:1]
    return [place for place, cell in firsts.items() if place not in dates][:1] or dates[:1]
