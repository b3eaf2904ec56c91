"""Makes a task from the log of a step test, as a historian or a spreadsheet saved it.

The log is read into evenly spaced rows. These give the task file to start from, and the fitted model or the reason why
there is none.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import median_filter

from reflectrl.base.csv_files import (
    CLOCK,
    EARLY_ROWS,
    MAYBE_CLOCK,
    NumberReader,
    data_rows,
    is_date,
    is_quantity,
    is_time_of_day,
    looks_like_number,
    notice,
    plain_name,
    read_clock,
    read_table,
    without_units_row,
)
from reflectrl.base.errors import InputError
from reflectrl.identification.process import OutputModel, Paths, fit_process
from reflectrl.runs.inputs import file_digest
from reflectrl.runs.settings import nearest
from reflectrl.tasks.set_points import find_set_points
from reflectrl.tasks.wiring import PlantKeys, by_full_name, in_formula, printable, task_file_text, toml_key

MIN_ROWS, MAX_ROWS = 30, 2_000_000
MAX_GRID_ROWS = 6_000  # a longer log is read at a longer interval, which keeps the fit to seconds
MAX_RECORDS, MIN_RECORD_ROWS = 12, 10
LONG_GAP = 30  # in sampling intervals; the log is cut there, since nobody knows what the plant did
MAX_CLOCK_RESETS = 20  # if the clock runs back more often, the rows are merely out of order
NO_READING = (-999.0, -999.25, -9999.0, -99999.0, -32768.0)  # what loggers write for a failed sensor
UNIT_IN_NAME = re.compile(r"(.+?)\s*(?:\((.+)\)|\[(?!\d+\])(.+)\])")
SECONDS = {
    "us|μs": 1e-6, "ms|msec|milliseconds": 1e-3, "s|secs?|seconds?": 1.0, "mins?|minutes?": 60.0,
    "h|hrs?|hours?": 3600.0, "d|days?": 86_400.0,
}  # fmt: skip


@dataclass(frozen=True)
class Records:
    """The unbroken stretches of a log, each as (inputs, outputs) with a row for each `interval` seconds."""

    parts: list[tuple[np.ndarray, np.ndarray]]
    interval: float

    @property
    def seconds(self) -> float:
        return self.interval * sum(len(inputs) - 2 for inputs, _ in self.parts)


class Log:
    """A CSV file with a column of times and a column for each signal.

    `wanted` are names that help to find the header. The header `Flow (l/min)` names the signal `Flow`, in l/min.
    """

    def __init__(self, path: Path, wanted: Sequence[str] = ()) -> None:
        stems = tuple(map(plain_name, wanted))

        def is_known(name: str) -> bool:
            return bool(name.startswith(stems) or CLOCK.fullmatch(name)) if stems else name[:1].isalpha()

        headed = read_table(path, is_known, ", ".join(["the time", *wanted[:8]]), case_matters=True)
        self.path, self._table = path, without_units_row(headed)
        self._early = [cells for _, cells in islice(self._table.rows(), EARLY_ROWS)]
        if len(self._early) < MIN_ROWS:
            raise InputError(f"{path} has only {len(self._early)} rows. Log at least {MIN_ROWS}, and better hundreds.")
        self.names, self.units = list(headed.header), [""] * len(headed.header)
        if self._table is not headed:
            self.units = [cell.strip("()[]-") for cell in next(headed.rows())[1]]
        found = {place: match for place, name in enumerate(self.names) if (match := UNIT_IN_NAME.fullmatch(name))}
        bare = [found[place][1] if place in found else name for place, name in enumerate(self.names)]
        for place, match in found.items():
            if bare.count(match[1]) == 1:
                self.names[place], self.units[place] = match[1], match[2] or match[3]

    def find(self, name: str) -> int | None:
        """Return the place of the column with this name. Case and punctuation count only where they tell two apart."""
        for names in (self._table.header, self.names):
            if name in names:
                return names.index(name)
        alike = [place for place, each in enumerate(self.names) if plain_name(each) == plain_name(name)]
        return alike[0] if len(alike) == 1 and alike[0] not in self.clock else None

    @property
    def signals(self) -> list[int]:
        """The places of the named columns of numbers, other than the time."""
        return [
            place
            for place, name in enumerate(self.names)
            if name and place not in self.clock and not _is_clock_name(name)
            if any(looks_like_number(cells[place]) and not _is_stamp(cells[place]) for cells in self._early)
        ]

    @cached_property
    def clock(self) -> list[int]:
        """The place of the column of times, or of a date and of a time of day."""
        first = self._early[0]
        dates, times = ([place for place, cell in enumerate(first) if test(cell)] for test in (is_date, is_time_of_day))
        named = [place for place, name in enumerate(self.names) if _is_clock_name(name) and is_quantity(first[place])]
        if named and (self._time_unit(named[0]) or not (dates or times)):
            return named[:1]
        if dates or times:
            return dates[:1] if dates and ":" in first[dates[0]] else dates[:1] + times[:1]
        # A capital T is more often a temperature, unless it has a unit of time.
        timed = [place for place in range(len(first)) if self._time_unit(place) and is_quantity(first[place])]
        if timed[:1] == [0] or "t" in self.names:
            return [0] if timed[:1] == [0] else [self.names.index("t")]
        raise InputError(f"{self.path} has no column of times. Add one named `time (s)`, or one of time stamps.")

    def records(self, inputs: Sequence[int], outputs: Sequence[int]) -> Records:
        """Return these columns at even intervals. An input holds until its next value; a missing output is NaN."""
        times, values = self._read([*inputs, *outputs])
        stretches = _rising_stretches(times)
        ticks = np.concatenate([np.diff(times[rows]) for rows in stretches])
        changed = np.concatenate([np.nan_to_num(np.diff(values[rows], axis=0)).any(axis=1) for rows in stretches])
        if (changed & (ticks == 0)).sum() > len(ticks) / 5 or not ticks.any():
            raise InputError(
                f"Many rows of {self.path} have the same time as the row before. Save it again with the seconds, and "
                "their fractions, shown."
            )
        usual = float(np.median(ticks[ticks > 0]))
        longest = max([LONG_GAP * usual, *np.sort(ticks)[-MAX_RECORDS : -MAX_RECORDS + 1]])
        pieces: list[tuple[int, np.ndarray]] = []  # each is the row whose inputs came before, and the rows
        for rows in stretches:
            values[rows, : len(inputs)] = _held(values[rows, : len(inputs)])
            cuts = np.flatnonzero(np.diff(times[rows]) > longest) + 1
            # A historian may log nothing until a step, so the input from before a gap is the one that was stepped from.
            pieces += zip(rows[[0, *(cuts - 1)]], np.split(rows, cuts), strict=True)
        pieces = [(before, rows) for before, rows in pieces if len(rows) >= MIN_RECORD_ROWS]
        pieces = [(before, rows) for before, rows in pieces if np.isfinite(values[rows, : len(inputs)]).all()]
        if not pieces:
            raise InputError(f"{self.path} has no unbroken stretch of {MIN_RECORD_ROWS} rows. Log at a steady rate.")
        interval = usual * np.ceil(sum(np.ptp(times[rows]) for _, rows in pieces) / usual / MAX_GRID_ROWS or 1)
        parts = [
            _resample(times[rows], values[rows], values[before, : len(inputs)], interval) for before, rows in pieces
        ]
        return Records(parts, float(interval))

    def _read(self, places: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's time in seconds, and its values. A value that is no reading is NaN."""
        table, is_stamped = self._table, _is_stamp(self._early[0][self.clock[0]])
        reader = NumberReader(table, places + self.clock * (not is_stamped), skips_text=True)
        numbers: list[list[float]] = []
        stamps = []
        for line, cells in data_rows(table):
            if len(numbers) == MAX_ROWS:
                raise InputError(f"{self.path} has over {MAX_ROWS:,} rows. Keep only those of the test.")
            if cells[self.clock[-1]]:
                numbers.append(reader.row(cells, line))
                stamps.append(" ".join(cells[place] for place in self.clock))
        values, column = np.array(numbers), f"the column '{table.header[self.clock[0]]}' of {self.path}"
        if not is_stamped:
            times, values = values[:, -1], values[:, :-1]
            # Spreadsheets count days from 1900, and some loggers count milliseconds from 1970.
            is_odd = times[0] > 1e11 or (30_000 < times[0] < 80_000 and np.nanmedian(np.abs(np.diff(times))) < 0.005)
            if is_odd and not self._time_unit(self.clock[0]):
                raise InputError(
                    f"The numbers in {column} do not look like seconds. Name it `time (days)` or `time (ms)`."
                )
            times = times * (self._time_unit(self.clock[0]) or 1.0)
        elif clock := read_clock(stamps, column):
            times = clock.seconds
        else:
            example = next((stamp for stamp in stamps if not read_clock([stamp], column)), stamps[-1])
            raise InputError(f"Cannot read '{example[:40]}' in {column}. Write times as in 2024-03-25 14:05:00.")
        values = np.where(np.isfinite(values) & ~np.isin(values, NO_READING), values, np.nan)[np.isfinite(times)]
        for place, known in zip(places, np.isfinite(values).T, strict=True):
            if not known.any():
                raise InputError(f"The column '{table.header[place]}' of {self.path} holds no numbers. Log it again.")
        if missing := int(np.isnan(values).sum()):
            notice(f"{self.path} has no reading in {missing:,} of {values.size:,} cells, which are left out.")
        return (times - np.nanmin(times))[np.isfinite(times)].round(6), values

    def _time_unit(self, place: int) -> float | None:
        """Return the seconds in the unit of a column of numbers, if its name, its unit or its cells give one."""
        suffix = re.sub(r"^[\d\W]+", "", self._early[-1][place])
        words = [self.units[place].casefold(), plain_name(self.names[place]).rpartition("_")[2], suffix]
        return next((each for word in words for unit, each in SECONDS.items() if re.fullmatch(unit, word)), None)


def _is_clock_name(name: str) -> bool:
    plain = plain_name(name)
    return bool(
        CLOCK.fullmatch(plain) or (MAYBE_CLOCK.fullmatch(plain) and name[0] == "t") or plain in ("seconds", "minutes")
    )


def _is_stamp(cell: str) -> bool:
    return is_date(cell) or is_time_of_day(cell)


def _rising_stretches(times: np.ndarray) -> list[np.ndarray]:
    """Return the rows in the order of time. A clock that starts again, or is put back, begins a new stretch."""
    rows, ticks = np.arange(len(times)), np.diff(times)
    if (ticks < 0).sum() > (ticks > 0).sum():  # the newest row comes first
        rows, ticks = rows[::-1], -ticks[::-1]
    resets = np.flatnonzero(ticks < -MIN_RECORD_ROWS * np.median(np.abs(ticks))) + 1
    stretches: Iterable[np.ndarray] = np.split(rows, resets if len(resets) <= MAX_CLOCK_RESETS else [])
    return [each[np.argsort(times[each], kind="stable")] for each in stretches]


def _held(values: np.ndarray) -> np.ndarray:
    """Return the columns with each NaN replaced by the value before it, or by the first value."""
    known = np.isfinite(values)
    rows = np.maximum.accumulate(np.where(known, np.arange(len(values))[:, None], known.argmax(axis=0)))
    return np.take_along_axis(values, rows, axis=0)


def _resample(times: np.ndarray, values: np.ndarray, before: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs' mean over each step and the outputs at its start, after a row with the inputs `before`."""
    grid = times[0] + step * np.arange(round(np.ptp(times) / step) + 2)
    edges, inputs, outputs = np.append(times, grid[-1] + step), [], []
    for held, start in zip(values.T, before, strict=False):
        areas = np.append(0, np.cumsum((held - start) * np.diff(edges)))
        moves = np.diff(np.interp(grid, edges, areas)) / step
        inputs.append(start + np.append(0, moves.round(9 - int(np.log10(np.abs(moves).max() or 1)))))
    for column in values.T[len(before) :]:
        at, readings = times[np.isfinite(column)], column[np.isfinite(column)]
        smooth = median_filter(readings, 9, mode="mirror") if len(at) else readings
        # A reading that leaps further than the signal moves in the whole log is a fault of the sensor.
        is_sound = np.abs(readings - smooth) <= (np.ptp(smooth) if len(at) else 0)
        at, readings, output = at[is_sound], readings[is_sound], np.full(len(grid), np.nan)
        nearest = np.unique(np.rint((at - grid[0]) / step).astype(int))
        output[nearest + 1] = np.interp(grid[nearest], at, readings) if len(at) else []
        outputs.append(output)
    return np.reshape(inputs, (-1, len(grid))).T, np.reshape(outputs, (-1, len(grid))).T


VARIANTS = 32  # the models drawn from the fit's uncertainty, of which each episode has one
MAX_SIGNALS = 12  # of inputs, and of outputs
LEAST_FIT = 0.5  # below this, the model's errors are over half as large as the output's own moves
MOST_GAIN_ERROR = 0.25  # above this, the gain's 95% interval is wider than the default gain margin of 1.5
MOST_SHARED = 0.98  # the share of an input's variance that the others may explain: a variance inflation of 50
COMMAND_WORDS = re.compile(r"(?<![a-z])(op|mv|co|u|q|valve|heater|power|pwm|duty|command|cmd|input)(?![a-z])", re.I)


def fit_log(path: Path, keys: PlantKeys, formulas: str) -> dict[str, Any]:
    """Fit a model to a log, and return it as JSON. Raises InputError with the reason if the log cannot give one.

    The outputs are the columns that are observed, or that `formulas` name.
    """
    driven, given = ([name for name, _ in by_full_name(table)] for table in (keys.drive, keys.set))
    log = Log(path, [*driven, *keys.observe])
    # A closed loop's set point moves the output only through the inputs, even if it was logged.
    measured = [name for name in given if log.find(name) is not None and not _is_set_point(name)]
    inputs, taken = [*driven, *measured], {log.find(name) for name in (*driven, *given)} | {*log.clock}
    outputs = [name for name in keys.observe if name not in (*driven, *given, "t", "time")]
    taken |= set(map(log.find, outputs))
    unobserved = [log.names[place] for place in log.signals if place not in taken]
    outputs += [name for name in unobserved if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", formulas)]
    places = {name: _place(log, name) for name in (*inputs, *outputs)}
    if not outputs or max(len(inputs), len(outputs)) > MAX_SIGNALS:
        raise InputError(
            f"A model of {path.name} needs 1 to {MAX_SIGNALS} inputs and outputs. Check drive and observe."
        )

    records = log.records([places[name] for name in inputs], [places[name] for name in outputs])
    moves, readings = (np.vstack(each) for each in zip(*records.parts, strict=True))
    for name, count in zip(outputs, np.isfinite(readings).sum(axis=0), strict=True):
        if count < MIN_ROWS:
            raise InputError(f"{path.name} has only {count} usable readings of '{name}'. Log at least {MIN_ROWS}.")
    _require_excitation(path, inputs, np.vstack([each - each.mean(axis=0) for each, _ in records.parts]))
    models = dict(zip(outputs, fit_process(_causal(records.parts), records.interval).outputs, strict=True))
    _require_explanation(path, inputs, len(driven), models)

    def texts(paths: Paths) -> dict[str, str]:
        return {name: str(each) for name, each in zip(inputs, paths, strict=True) if each}

    rng = np.random.default_rng(0)
    return {
        "digest": file_digest(path),
        "seconds": records.seconds,
        "dead_seconds": min(each.dead_time for model in models.values() for each in model.paths[: len(driven)] if each),
        "units": {name: log.units[place] for name, place in places.items()},
        "tested": {name: [float(each.min()), float(each.max())] for name, each in zip(inputs, moves.T, strict=True)},
        "rest": dict(zip(places, _rounded(_rest(moves[0], list(models.values()))), strict=True)),
        "outputs": {
            name: dict(zip(("fit", "noise", "load", "load_seconds"), _rounded(_figures(model)), strict=True))
            | {"transfer": texts(model.paths)}
            | {"gain_errors": {x: round(y.gain_error, 4) for x, y in zip(inputs, model.paths, strict=True) if y}}
            for name, model in models.items()
        },
        "variants": [{name: texts(model.draw(rng)) for name, model in models.items()} for _ in range(VARIANTS)],
    }


def _figures(model: OutputModel) -> list[float]:
    drift = model.load if model.load > model.noise / 10 else 0.0  # less is lost in the noise
    return [model.fit, model.noise, drift, model.load_time]


def _rounded(numbers: Sequence[float] | np.ndarray, digits: int = 6) -> list[float]:
    return [float(f"{number:.{digits}g}") for number in numbers]


def _is_set_point(name: str) -> bool:
    return bool(find_set_points([name, "measurement"]))


def _place(log: Log, name: str) -> int:
    if (place := log.find(name)) is None:
        raise InputError(f"{log.path.name} has no column '{name}'. {nearest(name, list(filter(None, log.names)))}")
    return place


def _causal(parts: list[tuple[np.ndarray, np.ndarray]]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Move an input one row earlier if an output already jumps in the rows that first show its steps.

    It was then stepped between two readings. The delay may come out up to a row too long, which is the safe side.
    """
    moves, jumps = (np.abs(np.vstack([np.diff(part[side], axis=0) for part in parts])) for side in (0, 1))
    jumps, is_early = np.nan_to_num(jumps), []
    for column in moves.T:
        steps = np.flatnonzero(column)
        usual = np.maximum(np.quantile(jumps, 0.9, axis=0), jumps[steps - 1].mean(axis=0))
        is_early.append(len(steps) < len(column) / 10 and (jumps[steps].mean(axis=0) > 4 * usual).any())
    return [(np.where(is_early, np.vstack([inputs[1:], inputs[-1:]]), inputs), outputs) for inputs, outputs in parts]


def _rest(first: np.ndarray, models: list[OutputModel]) -> np.ndarray:
    """Return the inputs and outputs at rest: the log's first inputs, moved as little as stops every integrator."""
    gains = np.array([[path.gain if path else 0.0 for path in model.paths] for model in models])
    rates = gains * [[bool(path and path.integrator) for path in model.paths] for model in models]
    shift = np.linalg.lstsq(rates, [-model.slope for model in models])[0]
    return np.append(first + shift, [model.level for model in models] + (gains - rates) @ shift)


def _require_excitation(path: Path, inputs: list[str], moves: np.ndarray) -> None:
    """Raise InputError unless each input moves, and not in step with the others."""
    for name, column in zip(inputs, moves.T, strict=True):
        if np.ptp(column) <= 1e-9 * max(np.abs(column).max(), 1):
            raise InputError(
                f"'{name}' never moves in {path.name}, so its effect is unknown. Log a step of it, with some rows from "
                "before the step, or leave it out of the task file."
            )
    moves = moves / moves.std(axis=0)
    for place, name in enumerate(inputs):
        others = np.delete(moves, place, axis=1)
        weights = np.linalg.lstsq(others, moves[:, place])[0]
        if np.var(moves[:, place] - others @ weights) < 1 - MOST_SHARED:
            partner = np.delete(inputs, place)[np.abs(weights).argmax()]
            raise InputError(
                f"'{name}' and '{partner}' move together in {path.name}, so their effects cannot be told apart. Log a "
                "test that steps them at different times."
            )


def _require_explanation(path: Path, inputs: list[str], driven: int, models: dict[str, OutputModel]) -> None:
    """Raise InputError unless the model explains each output, and knows an effect of the first `driven` inputs."""
    for name, model in models.items():
        if model.fit < LEAST_FIT:
            raise InputError(
                f"A linear model of {', '.join(inputs)} does not explain '{name}' in {path.name}: its fit to rows that "
                f"were left out is {max(model.fit, 0):.0%}, and {LEAST_FIT:.0%} is needed. Make the steps larger than "
                "the noise and the loads, list any logged disturbance under `set`, or stay near one operating point."
            )
    for place, name in enumerate(inputs[:driven]):
        errors = [each.gain_error for model in models.values() if (each := model.paths[place])]
        if min(errors, default=np.inf) > MOST_GAIN_ERROR:
            found = (
                f"gives the gain of '{name}' only within {min(errors):.0%}"
                if errors
                else f"shows no effect of '{name}'"
            )
            raise InputError(f"{path.name} {found}. Log larger steps of it, and hold each until the plant has settled.")


def starter_task_file(path: Path) -> str:
    """Return a log's columns as comments, and a task file that guesses which of them are inputs and outputs."""
    log = Log(path)
    places = log.signals
    records = log.records(places, [])
    columns = dict(zip(places, np.vstack([inputs for inputs, _ in records.parts]).T, strict=True))
    changes = {place: int(np.count_nonzero(np.diff(column))) for place, column in columns.items()}
    rows = [["column", "unit", "min", "max", "changes"]]
    rows += [[log.names[x], log.units[x], f"{y.min():g}", f"{y.max():g}", str(changes[x])] for x, y in columns.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{path.name}: {records.seconds:g} s, read every {records.interval:g} s", ""]
    lines += ["  ".join(map(str.ljust, row, widths)) for row in rows]

    # A counter of rows changes by the same amount every time.
    moving = [x for x in places if (changes[x] and np.ptp(np.diff(columns[x][1:])) > 0) or changes[x] == 1]
    moving = [place for place in moving if not _is_set_point(log.names[place])]
    if len(moving) < 2:
        raise InputError(
            f"A step test needs an input and an output that move, but in {path.name} "
            f"{f'only {log.names[moving[0]]} does' if moving else 'nothing does'}. Log both, from before a step."
        )
    most = max(changes[place] for place in moving)
    inputs = [x for x in moving if changes[x] < most / 10] or [x for x in moving if COMMAND_WORDS.search(log.names[x])]
    inputs = inputs if 0 < len(inputs) < len(moving) else [min(moving, key=changes.__getitem__)]
    outputs = [place for place in moving if place not in inputs]
    # Whoever made the test held each step about as long as the plant takes to settle.
    hold = records.seconds / min(max(changes[place] for place in inputs) + 1, 8)
    [step] = _rounded([max(records.interval, hold / 80)], 1)
    low, high = np.quantile(columns[outputs[0]], [0, 1])
    held, set_point = in_formula(log.names[outputs[0]]), "setpoint"
    reward, drives = f"-abs({held} - {set_point})", []
    for place in inputs:
        name, column = in_formula(log.names[place]), columns[place]
        is_percent = log.units[place] == "%" and 0 <= column.min() <= column.max() <= 100
        bounds = [0, 100] if is_percent else _rounded([column.min(), column.max()])
        drives.append((f"drive.{toml_key(log.names[place])}", bounds, "a guess: list a disturbance under `set`"))
        [weight] = _rounded([0.2 * (high - low) / np.ptp(column)], 1)
        reward += f" - {weight:g} * abs({name} - {in_formula('previous.' + log.names[place])})"
    targets = _rounded([low + (high - low) / 4, high - (high - low) / 4], 4)
    entries = [
        ("env", str(path), "or relative to this file"),
        ("description", f"Hold {log.names[outputs[0]]} at its set point.", "tell the model the goal"),
        ("step_seconds", step, "between two actions"),
        ("max_steps", 3 * (steps := max(int(_rounded([hold / step], 1)[0]), 20)), "in an episode"),
        ("observe", [*(log.names[place] for place in outputs), set_point], ""),
        *drives,
        (f"set.{set_point}", {"range": targets, "every": _rounded([steps * step])[0]}, "a guess"),
        ("reward", reward, "a guess"),
    ]
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines) + "\n" + task_file_text(entries)
