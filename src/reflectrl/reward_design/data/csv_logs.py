"""Logs as a CSV file: one row a step, with columns known by their names."""

import re
from array import array
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.reward_design.data.csv_cells import CELL, NumberReader, looks_like_number
from reflectrl.reward_design.data.csv_clocks import is_date, read_times
from reflectrl.reward_design.data.csv_columns import Columns, assign_columns, describe_columns
from reflectrl.reward_design.data.csv_order import Log, episode_ends, put_in_order
from reflectrl.reward_design.data.dataset import notice
from reflectrl.tabular import Table, read_table

WANTED = "the columns, such as episode, obs_0, obs_1, action_0"
FOOTER = re.compile(r"((grand |sub)?totals?|sum|average|mean|min(imum)?|max(imum)?|count):?$|end of |```|#", re.I)


def read_csv_log(path: Path, chosen: Columns) -> dict[str, Any]:
    """The file as arrays in the D4RL layout."""
    table = _without_units_row(read_table(path, chosen.knows, WANTED, chosen.encoding, case_matters=True))
    roles = assign_columns(table, chosen)
    notice(describe_columns(table, roles))
    log = put_in_order(_read_rows(table, roles))
    ends = episode_ends(log)
    values = {role: matrix for role, matrix in log.values.items() if role not in log.clocks}
    values |= {"terminals": values["terminals"][:, 0], "timeouts": np.where(ends, 1, values["timeouts"][:, 0])}

    # A last row without an action only holds the final observation.
    last = ends if log.episodes is not None else ends | log.flagged
    final = last & np.isnan(values["actions"]).all(axis=1)
    for role in values.keys() & {"observations", "actions", "next_observations"}:
        missing = ~np.isfinite(values[role]) & (~final[:, None] | (role == "observations"))
        if missing.any():
            row, column = np.argwhere(missing)[0]
            raise InputError(
                f"Line {log.lines[row]} of {path} has an empty, NaN or infinite value in the column "
                f"'{table.header[roles[role][column]]}'. Repair it, or remove that episode."
            )
    if final.any():
        marked = log.flagged if log.episodes is None else np.append(~log.same_episode, True)
        if (marked & ~final).any():
            raise InputError(
                f"Line {log.lines[final.argmax()]} of {path} has no action, but other episodes' last rows have one. "
                "Fill it in, or end every episode with a row that holds only its final observation."
            )
        values = _without_final_rows(values, last)
    return values | {
        f"{role[:-1]}_names": [table.header[place] for place in roles[role]] for role in ("observations", "actions")
    }


def _without_units_row(table: Table) -> Table:
    rows = list(islice(table.rows(), 2))
    if [any(map(looks_like_number, cells)) for _, cells in rows] != [False, True]:
        return table
    notice(f"Line {rows[0][0]} of {table.path} holds no number. It is taken for a row of units, and skipped.")
    return replace(table, header_line=rows[0][0])


def _read_rows(table: Table, roles: dict[str, list[int]]) -> Log:
    _, first = next(table.rows())
    numeric = {role: places for role, places in roles.items() if role != "episode"}
    stamp = numeric.pop("time") if "time" in roles and not _is_quantity(first[roles["time"][0]]) else []
    reader = NumberReader(table, [place for places in numeric.values() for place in places])
    lines, numbers, labels, stamps = array("q"), array("d"), [""], []
    for line, cells in table.rows():
        if FOOTER.match(cells[0]) and not FOOTER.match(first[0]):
            notice(f"Line {line} of {table.path} starts with '{cells[0][:40]}', so it is skipped as a summary.")
            continue
        lines.append(line)
        numbers.extend(reader.row(cells, line))
        if "episode" in roles:
            labels.append(cells[roles["episode"][0]] or labels[-1])
        if stamp:
            stamps.append(" ".join(cells[place] for place in stamp))

    edges = np.cumsum([len(places) for places in numeric.values()])[:-1]
    values = dict(zip(numeric, np.split(np.frombuffer(numbers).reshape(len(lines), -1), edges, axis=1), strict=True))
    for role in ("terminals", "timeouts"):
        values[role] = np.nan_to_num(values.get(role, np.zeros((len(lines), 1))))
    if stamp:
        times = read_times(stamps)
        values["time"] = np.full((len(lines), 1), np.nan) if times is None else times[:, None]
    for role in ("step", "time"):
        if role in values and not np.isfinite(values[role]).all():
            del values[role]
            notice(
                f"Not every cell of the column '{table.header[roles[role][0]]}' of {table.path} can be read as a "
                f"{role}, so it cannot show rows that are out of order or missing."
            )
    is_dated = bool(stamp) and "time" in values and is_date(stamps[0])
    episodes = np.array(labels[1:], object) if "episode" in roles else None
    return Log(table.path, np.array(lines), episodes, values, is_dated)


def _is_quantity(cell: str) -> bool:
    return bool(CELL.fullmatch(cell)) and not (is_date(cell) or ":" in cell)


def _without_final_rows(values: dict[str, np.ndarray], final: np.ndarray) -> dict[str, np.ndarray]:
    """Each final row becomes the next observation, and the end, of the step before it."""
    values = {"next_observations": np.roll(values["observations"], -1, axis=0)} | values
    for role in ("terminals", "timeouts"):
        values[role] = np.maximum(values[role], np.roll(values[role] * final, -1))
    return {role: column[~final] for role, column in values.items()}
