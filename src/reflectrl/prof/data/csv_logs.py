"""Reading a CSV log's rows, putting them in order, and finding where episodes end.

The user is told of every row that is moved or dropped, and of every episode that is split.
"""

from array import array
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from reflectrl.base.csv_files import (
    NumberReader,
    Table,
    data_rows,
    is_quantity,
    read_clock,
    read_table,
    without_units_row,
)
from reflectrl.base.errors import InputError
from reflectrl.prof.data.csv_columns import Columns, assign_columns, describe_columns, without_counters
from reflectrl.prof.data.dataset import Dataset, build_dataset, notice

WANTED = "the columns, such as episode, obs_0, obs_1, action_0"
HOUR = 3600


@dataclass(frozen=True)
class Log:
    """A file's rows. `values` has a matrix for each role, `step` and `time` among them where the file has those."""

    path: Path
    lines: np.ndarray
    episodes: np.ndarray | None  # the episode column's labels
    values: dict[str, np.ndarray]
    is_dated: bool  # whether `time` is the calendar's, and so never starts again

    def take(self, rows: np.ndarray) -> "Log":
        """Return the log with only these rows, in this order."""
        values = {role: matrix[rows] for role, matrix in self.values.items()}
        episodes = None if self.episodes is None else self.episodes[rows]
        return replace(self, lines=self.lines[rows], episodes=episodes, values=values)

    @property
    def clocks(self) -> dict[str, np.ndarray]:
        """The step and time columns, the more reliable first. Only dates show which episode came first."""
        roles = ("time", "step") if self.is_dated else ("step", "time")
        return {role: self.values[role][:, 0] for role in roles if role in self.values}

    @property
    def flagged(self) -> np.ndarray:
        """A mask of the rows that the file marks as terminal or as a timeout."""
        return (self.values["terminals"][:, 0] != 0) | (self.values["timeouts"][:, 0] != 0)

    # The properties below compare each row with the next, so they have an entry for each row but the last.

    @property
    def same_episode(self) -> np.ndarray:
        return np.ones(len(self.lines) - 1, bool) if self.episodes is None else self.episodes[:-1] == self.episodes[1:]

    @property
    def same_moment(self) -> np.ndarray:
        return np.all([self.same_episode, *(np.diff(clock) == 0 for clock in self.clocks.values())], axis=0)

    @property
    def same_values(self) -> np.ndarray:
        alike = [np.isclose(matrix[:-1], matrix[1:], 0, 0, True).all(axis=1) for matrix in self.values.values()]
        return np.all([self.same_episode, *alike], axis=0)


def read_csv_log(path: Path, chosen: Columns) -> Dataset:
    """Read a CSV file of plant data as a data set, or raise `InputError` with the line at fault."""
    table = without_units_row(read_table(path, chosen.knows, WANTED, chosen.encoding, case_matters=True))
    candidates = assign_columns(table, chosen)
    written = _read_rows(table, candidates)
    log = _in_order(written)
    ends = _episode_ends(log)
    ticks = np.diff(log.values["observations"], axis=0)[~(ends | log.flagged)[:-1]]
    roles = without_counters(table, candidates, chosen, [ticks, np.diff(written.values["observations"], axis=0)])
    notice(describe_columns(table, roles))
    values = {role: matrix for role, matrix in log.values.items() if role not in log.clocks}
    values["observations"] = values["observations"][:, np.isin(candidates["observations"], roles["observations"])]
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
    names = {f"{x[:-1]}_names": [table.header[place] for place in roles[x]] for x in ("observations", "actions")}
    starts_again = not log.is_dated and any((np.diff(clock) < 0).any() for clock in log.clocks.values())
    is_continuous = log.episodes is None and not (log.flagged.any() or starts_again)
    return replace(build_dataset(values | names, str(path)), is_continuous=is_continuous)


def _read_rows(table: Table, roles: dict[str, list[int]]) -> Log:
    """Read every row in the file's order, skipping summary rows such as totals."""
    _, first = next(table.rows())
    numeric = {role: places for role, places in roles.items() if role != "episode"}
    stamp = numeric.pop("time") if "time" in roles and not is_quantity(first[roles["time"][0]]) else []
    reader = NumberReader(table, [place for places in numeric.values() for place in places])
    lines, numbers, labels, stamps = array("q"), array("d"), [""], []
    for line, cells in data_rows(table):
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
    clock = read_clock(stamps, f"the column '{table.header[stamp[0]]}' of {table.path}") if stamp else None
    if stamp:
        values["time"] = np.full((len(lines), 1), np.nan) if clock is None else clock.seconds[:, None]
    for role in ("step", "time"):
        if role in values and not np.isfinite(values[role]).all():
            del values[role]
            notice(
                f"Not every cell of the column '{table.header[roles[role][0]]}' of {table.path} can be read as a "
                f"{role}, so it cannot show rows that are out of order or missing."
            )
    episodes = np.array(labels[1:], object) if "episode" in roles else None
    return Log(table.path, np.array(lines), episodes, values, bool(clock and clock.is_dated))


def _without_final_rows(values: dict[str, np.ndarray], final: np.ndarray) -> dict[str, np.ndarray]:
    """Drop the rows that hold only a final observation, and make each the end of the step before it."""
    values = {"next_observations": np.roll(values["observations"], -1, axis=0)} | values
    for role in ("terminals", "timeouts"):
        values[role] = np.maximum(values[role], np.roll(values[role] * final, -1))
    return {role: column[~final] for role, column in values.items()}


def _in_order(log: Log) -> Log:
    return _without_repeats(_sorted(log) if log.clocks else log)


def _episode_ends(log: Log) -> np.ndarray:
    """Return a mask of the rows after which the episode changes, the clock starts again, or rows are missing."""
    ends = ~log.same_episode
    if log.episodes is not None:
        _require_unbroken_episodes(log)
    for role, clock in log.clocks.items():
        ticks = np.diff(clock)
        open_ended = ~ends & ~log.flagged[:-1]
        restarts_are_usual = log.episodes is None and not (role == "time" and log.is_dated)
        longest = _longest_tick(ticks[open_ended], may_be_uneven=role == "time")
        jumps = open_ended & ((ticks > longest) | (ticks < 0) & (not restarts_are_usual))
        if jumps.any():
            notice(
                f"In {log.path}, the {role} jumps after line {log.lines[jumps.argmax()]} "
                f"({jumps.sum():,} in all). The episode is split at each gap, so that no transition spans one."
            )
        ends |= jumps | (ticks < 0)
    if log.is_dated and (mixed := _mixed_hour(log.clocks["time"])).any():
        notice(
            f"From line {log.lines[mixed.argmax()]} of {log.path}, the two hours of a clock change are sorted into "
            "each other. No row of them is joined to the next. To keep them, export the log in UTC."
        )
        ends |= mixed
    return np.append(ends, log.episodes is not None or ends.any())


def _mixed_hour(clock: np.ndarray) -> np.ndarray:
    """Return a mask of the ticks in an hour that has twice the usual rows.

    A historian that sorts by local time writes such an hour when the clocks go back.
    """
    ticks = np.diff(clock)
    mixed = np.zeros(len(ticks), bool)
    usual = np.median(ticks) if len(ticks) else 0
    if 0 < usual <= HOUR / 3:
        doubled = np.isclose(ticks[:-1] + ticks[1:], usual, rtol=0.2) & (np.minimum(ticks[:-1], ticks[1:]) >= 0)
        for first, last in np.flatnonzero(np.diff(doubled, prepend=False, append=False)).reshape(-1, 2):
            if abs(clock[last + 1] - clock[first] - HOUR) <= 2 * usual:
                mixed[max(first - 1, 0) : last + 2] = True
    return mixed


def _sorted(log: Log) -> Log:
    """Return the log in order of time, if its rows run newest first or are shuffled."""
    moves = {role: np.sign(np.diff(clock))[log.same_episode] for role, clock in log.clocks.items()}
    trends = {role: moves[role].sum() for role in ("step", "time") if role in moves}
    ends_with_an_end = log.flagged[-1] and not log.flagged[0]
    newest_first = max(trends.values(), key=abs) < 0 and (log.is_dated or not ends_with_an_end)
    ordered = log.take(np.arange(len(log.lines))[::-1]) if newest_first else log
    leading, own = next(iter(moves.items()))
    is_shuffled = min((own < 0).sum(), (own > 0).sum()) > max(len(own) / 4, 1)
    if not (is_shuffled or log.is_dated):
        countdowns = [role for role, trend in trends.items() if (trend > 0 if newest_first else trend < 0)]
        ordered = replace(ordered, values=ordered.values | {role: -ordered.values[role] for role in countdowns})
    # Without any of these, a clock that goes back is the start of the next episode.
    if log.episodes is not None or log.is_dated or is_shuffled:
        ordered = _by_episode_and_clock(ordered, newest_first)
    if not np.array_equal(ordered.lines, log.lines):
        fault = "run newest first" if newest_first and not is_shuffled else "are out of order"
        notice(f"The rows of {log.path} {fault}. They are put in order of their {leading}.")
    return ordered


def _by_episode_and_clock(log: Log, is_reversed: bool) -> Log:
    """Return the log sorted by episode and clock, or unchanged if sorting is needless or ambiguous."""
    clock, *finer = log.clocks.values()
    labels = np.zeros(len(clock)) if log.episodes is None else log.episodes
    names, episodes = np.unique(labels, return_inverse=True)
    goes_back = (np.diff(clock) < 0) & log.same_episode
    if not (is_reversed or goes_back.any() or (~log.same_episode).sum() >= len(names)):
        return log
    starts = np.full(len(names), np.inf)
    np.minimum.at(starts, episodes, clock)
    lengths = np.char.str_len(names.astype(str))  # so that episode 10 follows episode 9
    by_episode = (episodes, lengths[episodes], starts[episodes] * log.is_dated)
    grouped, result = log.take(np.lexsort(by_episode)), log.take(np.lexsort((*finer, clock, *by_episode)))
    if next(iter(log.clocks)) == "time" and _repeats_an_hour(grouped):
        return grouped
    outlives_its_end = result.flagged[:-1] & ~result.flagged[1:] & result.same_episode
    is_doubtful = _ties(result) > _ties(log) or (log.episodes is not None and outlives_its_end.any())
    return log if is_doubtful else result


def _repeats_an_hour(log: Log) -> bool:
    """Return whether the clock passes through some time twice, as in autumn. Sorting would mix the passes."""
    clock = log.clocks["time"]
    ticks = np.diff(clock)[log.same_episode]
    back = ticks[ticks < 0]
    if not 0 < len(back) <= len(ticks) / 4:  # the rows are in order already, or are shuffled
        return False
    if log.is_dated and ((back + HOUR > 0) & (back + HOUR <= _longest_tick(ticks, may_be_uneven=True))).any():
        return True
    # Putting back a misplaced row or block parts at most three neighbours. Mixing two passes parts many more.
    episodes = np.cumsum(np.append(0, ~log.same_episode))
    _, rows = np.unique(np.column_stack([episodes, clock]), axis=0, return_index=True)  # sorted, without repeats
    parted = (np.diff(np.argsort(np.argsort(rows))) != 1) & (np.diff(episodes[rows]) == 0)
    return bool(parted.sum() > 4 * len(back))


def _ties(log: Log) -> int:
    """Return the number of rows with the clock reading of the row before, but other values."""
    return int((log.same_moment & ~log.same_values).sum())


def _without_repeats(log: Log) -> Log:
    """Drop rows that were written twice.

    A steady plant repeats its values too, so a row counts as a duplicate only under a fine clock, or if every row is
    doubled.
    """
    repeats, ties = log.same_values, _ties(log) if log.clocks else 0
    if not log.clocks or ties > len(repeats) / 100:
        is_doubled = len(repeats) % 2 and repeats[::2].all() and not repeats.all()
        repeats = (np.arange(len(repeats)) % 2 == 0) & bool(is_doubled)
    if ties:
        notice(
            f"In {log.path}, {ties:,} rows have the clock reading of the row before, but other values. They are read "
            "as consecutive steps. If they come from several machines, name the machine's column 'episode'."
        )
    if not repeats.any():
        return log
    notice(
        f"Line {log.lines[repeats.argmax() + 1]} of {log.path} is a duplicate. "
        f"Such rows are dropped ({repeats.sum():,} in all)."
    )
    return log.take(np.flatnonzero(np.append(True, ~repeats)))


def _longest_tick(ticks: np.ndarray, may_be_uneven: bool) -> float:
    """Return the longest time between rows that is not a gap: 1.5 usual ticks, or more for an uneven clock."""
    if not (ticks > 0).any():
        return np.inf
    median, usual = np.quantile(ticks[ticks > 0], [0.5, 0.8 if may_be_uneven else 0.5], method="lower")
    return float(1.5 * usual + 3 * (usual - median))


def _require_unbroken_episodes(log: Log) -> None:
    """Raise `InputError` if an episode's rows are scattered, or its steps start again."""
    assert log.episodes is not None
    last = np.append(~log.same_episode, True)
    restarts = np.append(np.diff(log.clocks.get("step", log.lines * 0)) < 0, False) & ~log.flagged
    seen = set()
    for row in np.flatnonzero(last | restarts):
        if log.episodes[row] in seen or not last[row]:
            raise InputError(
                f"Near line {log.lines[row]} of {log.path}, the rows of episode '{log.episodes[row][:40]}' are out of "
                "order. Give each episode its own number, and sort the file by episode, then by step."
            )
        seen.add(log.episodes[row])
