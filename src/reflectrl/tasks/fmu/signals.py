"""Set points, disturbances and parameters: values over time that the controller does not choose."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from reflectrl.errors import InputError

FORMS = (
    "a number, { range = [low, high] } with an optional every = SECONDS, or "
    "{ schedule = [[time, value], [time, low, high]] } with an optional ramp = true"
)
SLACK = 1e-9  # so that a change at 0.3 s is not missed by the step that ends at 0.29999999999999993


@dataclass(frozen=True)
class Signal:
    """From each of `times`, a value drawn between the `lows` and `highs` beside it."""

    times: tuple[float, ...]
    lows: tuple[float, ...]
    highs: tuple[float, ...]
    ramp: bool = False
    every: float | None = None  # then its one range is drawn from again and again

    @classmethod
    def parse(cls, name: str, written: Any) -> "Signal":
        rows: Any = None
        options: dict[Any, Any] = {}
        match written:
            case int() | float():
                rows = [[0, written]]
            case {"range": [low, high], **options} if options.keys() <= {"every"}:
                rows = [[0, low, high]]
            case {"schedule": [_, *_] as schedule, **options} if options.keys() <= {"ramp"}:
                rows = schedule
        is_valid = rows and all(
            isinstance(row, list | tuple) and len(row) in (2, 3) and are_numbers(row) for row in rows
        )
        every, ramp = options.get("every"), options.get("ramp", False)
        if not is_valid or not isinstance(ramp, bool) or not (every is None or (are_numbers([every]) and every > 0)):
            raise InputError(f"Cannot read the value of '{name}'. Give {FORMS}.")
        times, lows, highs = (tuple(float(row[place]) for row in rows) for place in (0, 1, -1))
        if any(low > high for low, high in zip(lows, highs, strict=True)):
            raise InputError(f"A range of '{name}' runs backwards. Write it as low, high.")
        if any(earlier >= later for earlier, later in pairwise(times)):
            raise InputError(f"The times in the schedule of '{name}' do not rise. Sort them, and give each once.")
        return cls(times, lows, highs, ramp, every)

    @property
    def varies(self) -> bool:
        return len(self.times) > 1 or self.every is not None

    def draw(self, generator: np.random.Generator, is_whole: bool) -> Callable[[float], float]:
        """One episode's value at each time. Times must be asked for in rising order."""

        def between(low: Any, high: Any) -> Any:
            return np.floor(generator.uniform(low, np.add(high, 1))) if is_whole else generator.uniform(low, high)

        if every := self.every:
            drawn: dict[int, float] = {}

            def redrawn(time: float) -> float:
                if (period := int(time / every + SLACK)) not in drawn:
                    drawn[period] = float(between(self.lows[0], self.highs[0]))
                return drawn[period]

            return redrawn
        values = between(self.lows, self.highs).tolist()
        if self.ramp:
            return lambda time: float(np.interp(time, self.times, values))
        return lambda time: float(values[max(bisect_right(self.times, time + SLACK * time) - 1, 0)])

    def __str__(self) -> str:
        values = [
            f"{a:g}" if a == b else f"drawn from {a:g} to {b:g}" for a, b in zip(self.lows, self.highs, strict=True)
        ]
        if len(values) == 1:
            return values[0] + (f" every {self.every:g} s" if self.every else "")
        points = [f"{value} at {time:g} s" for time, value in zip(self.times, values, strict=True)]
        shown = ", ".join(points[:8] + ["and so on"] * (len(points) > 8))
        return f"{'ramps' if self.ramp else 'steps'} through {shown}"


def are_numbers(values: Any) -> bool:
    return all(isinstance(value, int | float) and -1e300 < value < 1e300 for value in values)


def by_full_name(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `tank.area = 2` as a table in a table."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value and not value.keys() & {"range", "schedule"}:
            yield from by_full_name(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
