"""A policy's fail-safe: which readings are bad, and what the commands then are."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.programs.runtime.supervisor import CODE_TOLERANCE
from reflectrl.runs.settings import nearest
from reflectrl.tasks.spaces import Layout

HOLD_STEPS = 5
ONE_SIDED_SPAN = 1000.0  # stands for the width of a range that has only one bound, unless that bound is larger
PLACEHOLDER_BOUND = 1e6  # a Box's bound of this size or more says nothing about the readings
NO_BOUND = {"lowest": -math.inf, "highest": math.inf, "usual_low": -math.inf, "usual_high": math.inf}
FAULT_CODES = (
    *(-32768.0, -32767.0, 32767.0, 65535.0),  # the ends of a 16-bit converter
    *(-3276.8, 3276.7, 6553.5),  # the same, in tenths
    *(-999.0, -999.25, -999.9, -9999.0, 9999.0, -99999.0),  # what loggers write
    *(-(2.0**31), 2.0**31, 2.0**32, -3.402823e38, 3.402823e38),  # the ends of 32 bits
    *(-9.9e37, 9.9e37, 9.91e37),  # an SCPI instrument's infinities and NaN
)
FORMS = (
    "Give hold, idle, or the commands, as in 0.3,1 or valve=1. With hold in front, as in hold,0.3, they follow a hold."
)


@dataclass(frozen=True)
class FailSafe:
    """On a bad reading, the last command is held for `hold` steps, and from then on the command is `values`.

    A reading is bad if it is NaN or infinite, or is not between its entries of `lowest` and `highest`. It is also
    bad if it jumps to one of `codes` that is not between its entries of `usual_low` and `usual_high`. A range that was
    guessed from episodes would instead stop the plant for good once a clock, a total or a new set point had left it.
    """

    values: tuple[float, ...]
    hold: int
    lowest: tuple[float, ...]
    highest: tuple[float, ...]
    usual_low: tuple[float, ...]
    usual_high: tuple[float, ...]
    codes: tuple[float, ...] = ()

    @classmethod
    def idle(cls, observation: Layout, action: Layout) -> "FailSafe":
        """Return the fail-safe that gives the idle action at once, and only on NaN and infinity."""
        everything = (-math.inf,) * observation.size, (math.inf,) * observation.size
        return cls(tuple(action.idle.tolist()), 0, *everything, *everything)

    @property
    def has_ranges(self) -> bool:
        """Whether a finite reading can be bad."""
        return self.has_codes or bool(np.isfinite([self.lowest, self.highest]).any())

    @property
    def has_codes(self) -> bool:
        """Whether a reading can be bad within its range."""
        return any(map(self.codes_of, range(len(self.lowest))))

    def codes_of(self, entry: int) -> list[float]:
        """Return the fault codes of one reading that its range does not already exclude."""
        in_range = (code for code in self.codes if self.lowest[entry] <= code <= self.highest[entry])
        return [code for code in in_range if not self.usual_low[entry] <= code <= self.usual_high[entry]]

    def surely_sound(self, entry: int) -> tuple[float, float]:
        """Return the range in which a reading is sound, whatever came before it."""
        edges = [code * (1 - 2 * CODE_TOLERANCE) for code in self.codes_of(entry)]
        low = max([self.lowest[entry], *(edge for edge in edges if edge < 0)])
        return low, min([self.highest[entry], *(edge for edge in edges if edge > 0)])

    def choosing(self, choice: str, action: Layout) -> "FailSafe":
        """Return a copy with the commands that `--fail-safe` gives. Raises InputError if they do not fit the action."""
        items = [each.strip() for each in re.split(r"[,;]", choice.strip().removeprefix("[").removesuffix("]"))]
        holds = items[0].lower() == "hold"
        items, values = items[holds:], action.idle.tolist()
        items = [] if [each.lower() for each in items] == ["idle"] else items
        if not all("=" in each for each in items):
            if len(items) != action.size or any("=" in each for each in items):
                names = ", ".join(action.names[:30])
                raise InputError(f"The fail-safe '{choice}' does not have one value for each of {names}. {FORMS}")
            items = [f"{name}={item}" for name, item in zip(action.names, items, strict=True)]
        for name, _, text in (item.rpartition("=") for item in items):
            place = _place(name.strip(), action, "The fail-safe")
            values[place] = _command(text.strip(), action, place)
        return replace(self, values=tuple(values), hold=HOLD_STEPS * holds)

    def within(self, observation: Layout) -> "FailSafe":
        """Return a copy for which a reading is bad if it is outside its Box by more than the Box's width.

        Simulators and real plants both stray a little beyond a declared range, and must then still be controlled.
        Fault codes are bad outside the declared range.
        """
        is_box = np.array(observation.kinds) == "box"
        low, high = np.where(is_box, observation.low, -np.inf), np.where(is_box, observation.high, np.inf)
        only_bound = np.minimum(abs(low), abs(high))
        span = np.where(np.isfinite(high - low) & (high > low), high - low, np.maximum(only_bound, ONE_SIDED_SPAN))
        lowest, highest, zeros = tuple((low - span).tolist()), tuple((high + span).tolist()), (0.0,) * observation.size
        ranged = FailSafe(self.values, self.hold, lowest, highest, zeros, zeros, FAULT_CODES)
        bounds = np.array([observation.low, observation.high])
        return ranged.taking_as_usual(np.where(abs(bounds) < PLACEHOLDER_BOUND, bounds, 0.0))

    def taking_as_usual(self, rows: np.ndarray) -> "FailSafe":
        """Return a copy that looks for no fault code between zero and these observations."""
        rows = np.vstack([rows, self.usual_low, self.usual_high])
        return replace(self, usual_low=tuple(rows.min(axis=0).tolist()), usual_high=tuple(rows.max(axis=0).tolist()))

    def stating(self, ranges: Mapping[str, Any], observation: Layout) -> "FailSafe":
        """Return a copy with exactly these ranges, each a [low, high] under a reading's name."""
        lowest, highest, usual_low, usual_high = map(list, (self.lowest, self.highest, self.usual_low, self.usual_high))
        for name, bounds in ranges.items():
            place = _place(name, observation, "sensor_range")
            match bounds:
                case [int() | float() as low, int() | float() as high] if low < high:
                    lowest[place], highest[place] = float(low), float(high)
                    usual_low[place], usual_high[place] = -math.inf, math.inf
                case _:
                    raise InputError(f'Give the range of a sensor from low to high: sensor_range."{name}" = [0, 150].')
        ranged = replace(self, lowest=tuple(lowest), highest=tuple(highest))
        return replace(ranged, usual_low=tuple(usual_low), usual_high=tuple(usual_high))

    def describe(self, observation: Layout, action: Layout) -> str:
        """Return what happens on which readings, in two sentences."""
        commands = _listed([f"{name} = {value:g}" for name, value in zip(action.names, self.values, strict=True)])
        seconds = f" ({self.hold * action.step_seconds:g} s)" if action.step_seconds else ""
        first = f"holds the last command for {self.hold} steps{seconds}, and then " * bool(self.hold)
        entries = list(zip(observation.names, self.lowest, self.highest, strict=True))
        ranges = [f"{name} outside [{low:g}, {high:g}]" for name, low, high in entries if high - low < math.inf]
        ranges += [f"{name} below {low:g}" for name, low, high in entries if -low < high == math.inf]
        ranges += [f"{name} above {high:g}" for name, low, high in entries if high < -low == math.inf]
        bad = ["NaN", "infinity", *[_listed(ranges)] * bool(ranges)]
        if coded := {name: codes for entry, name in enumerate(observation.names) if (codes := self.codes_of(entry))}:
            bad.append(f"and a jump to a fault code such as {next(iter(coded.values()))[0]:g} in {_listed([*coded])}")
        listed = ", ".join(bad) if self.has_ranges else "only NaN and infinity, since no reading has a range"
        return f"On a bad reading it {first}gives {commands}. Bad are {listed}."

    def to_json(self) -> dict[str, Any]:
        names = ["lowest", "highest", *["usual_low", "usual_high", "codes"] * self.has_codes]
        lists = {name: [x if math.isfinite(x) else None for x in getattr(self, name)] for name in names}
        return {"values": list(self.values), "hold": self.hold, **lists}

    @classmethod
    def from_json(cls, stored: dict[str, Any], observation: Layout, action: Layout) -> "FailSafe":
        """Return what `to_json` stored. Raises ValueError if that does not fit the spaces."""
        stored = {"usual_low": stored["lowest"], "usual_high": stored["highest"], "codes": []} | stored
        lowest, highest, usual_low, usual_high = (
            tuple(NO_BOUND[name] if each is None else float(each) for each in stored[name]) for name in NO_BOUND
        )
        values, codes = tuple(map(float, stored["values"])), tuple(map(float, stored["codes"]))
        fits = {len(stored[name]) for name in NO_BOUND} == {observation.size} and len(values) == action.size
        if not (fits and ((action.low <= values) & (values <= action.high)).all()):
            raise ValueError("its fail-safe does not fit its spaces")
        return cls(values, int(stored["hold"]), lowest, highest, usual_low, usual_high, codes)


def _place(name: str, layout: Layout, setting: str) -> int:
    if name not in layout.names:
        raise InputError(f"{setting} names '{name}', which the task does not have. {nearest(name, layout.names)}")
    return layout.names.index(name)


def _command(text: str, action: Layout, place: int) -> float:
    """Return the value of one command, which is given as a number or as the name of a choice."""
    low, high, name = action.low[place], action.high[place], action.names[place]
    try:
        value = low + action.choice_names.index(text) if text in action.choice_names else float(text)
    except ValueError:
        raise InputError(f"The fail-safe value '{text}' is not a number. {FORMS}") from None
    if not abs(value) < 1e30:
        raise InputError(f"The fail-safe value of {name} is {text}. Give a finite number.")
    row = np.where(np.arange(action.size) == place, value, action.idle)
    # This is the value as the plant would get it: 0.1 is within a float32 range that ends at 0.1.
    taken = float(action.as_held(row[None])[0, place])
    if not (low <= taken <= high and math.isclose(taken, value, rel_tol=1e-6)):
        raise InputError(
            f"{name} cannot take the fail-safe value {text}. Give one that it can, from {low:g} to {high:g}."
        )
    return float(np.clip(value, low, high))


def _listed(texts: list[str]) -> str:
    return ", ".join(texts[:8] + [f"and {len(texts) - 8} more"] * (len(texts) > 8))
