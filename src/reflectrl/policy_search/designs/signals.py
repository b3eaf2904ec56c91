"""The inputs and outputs of blocks: readings, errors, cycles, bounds on set points, and actuators.

Tunable fields are left out of equality, so that a signal is still the same one after tuning.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from reflectrl.identification.loops import Controller
from reflectrl.policy_search.designs.writer import Writer, minus
from reflectrl.tasks.spaces import Layout

UNBOUNDED_SPAN = 100  # the span of an actuator without bounds, in multiples of its reach (varied)


@dataclass(frozen=True)
class Actuator:
    """One entry of the action. A discrete entry is commanded by rank: 0 for the first of its `choices`, and so on."""

    index: int
    low: float = field(compare=False)
    high: float = field(compare=False)
    centre: float = field(compare=False)  # it was probed from centre - reach to centre + reach
    reach: float = field(compare=False)
    choices: tuple[int, ...] = field(default=(), compare=False)

    @property
    def levels(self) -> list[float]:
        """The commands that may mean something to the plant: zero if it is allowed, the bounds, and their middle."""
        found = {self.low, self.high, (self.low + self.high) / 2, min(max(0.0, self.low), self.high)}
        return sorted(filter(math.isfinite, found))

    @property
    def span(self) -> float:
        """The width of the command's range. Where a bound is missing, a width far above what the probes used."""
        return self.high - self.low if math.isfinite(self.high - self.low) else UNBOUNDED_SPAN * self.reach


@dataclass(frozen=True)
class Reading:
    """One entry of the observation, minus its typical value `centre`."""

    index: int
    centre: float = field(default=0.0, compare=False)

    def series(self, observations: np.ndarray) -> np.ndarray:
        return observations[:, self.index] - self.centre

    def linear(self, controller: Controller) -> np.ndarray:
        return np.asarray(controller.readings[self.index] - self.centre * controller.one)

    def stem(self, writer: Writer) -> str:
        return writer.stem(self.index)

    def write(self, writer: Writer) -> str:
        return minus(writer.reading(self.index), self.centre)

    def describe(self, observation: Layout) -> str:
        return observation.names[self.index]


@dataclass(frozen=True)
class Error:
    """A control error: a reference observation or a tuned target, minus a measurement or a signed sum of several."""

    added: tuple[int, ...]
    subtracted: tuple[int, ...] = ()
    reference: int | None = None
    target: float = field(default=0.0, compare=False)
    leeway: float = field(default=0.0, compare=False)  # how far the tuner may move the target

    @property
    def index(self) -> int:
        return self.added[0]

    def series(self, observations: np.ndarray) -> np.ndarray:
        aim = self.target if self.reference is None else observations[:, self.reference]
        return aim - observations[:, self.added].sum(axis=1) + observations[:, list(self.subtracted)].sum(axis=1)

    def linear(self, controller: Controller) -> np.ndarray:
        aim = self.target * controller.one if self.reference is None else controller.readings[self.reference]
        added, subtracted = (sum(controller.readings[i] for i in each) for each in (self.added, self.subtracted))
        return np.asarray(aim - added + subtracted)

    def stem(self, writer: Writer) -> str:
        return writer.stem(self.index) if len(self.added + self.subtracted) == 1 else "stock"

    def write_aim(self, writer: Writer) -> str:
        if self.reference is None:
            return writer.position(self, f"{self.stem(writer)}_target", self.target, self.leeway)
        return writer.reading(self.reference)

    def write(self, writer: Writer) -> str:
        measured = " - ".join([" + ".join(writer.readings(self.added)), *writer.readings(self.subtracted)])
        line = f"@ = {self.write_aim(writer)} - {f'({measured})' if ' ' in measured else measured}"
        return writer.variable((self, "value"), f"{self.stem(writer)}_error", line)

    def describe(self, observation: Layout) -> str:
        names = observation.names
        measured = " - ".join([" + ".join(names[i] for i in self.added), *(names[i] for i in self.subtracted)])
        return f"the error of {measured}" + ("" if self.reference is None else f" from {names[self.reference]}")


Signal = Reading | Error


@dataclass(frozen=True)
class Bound:
    """A ceiling or a floor that is applied to a set point before the controller reads it."""

    index: int
    word: str  # "ceiling" or "floor"
    level: float = field(compare=False)
    leeway: float = field(compare=False)

    def write(self, writer: Writer, observation: str = "obs") -> str:
        """Declare the bound's constant, and return the statement that applies it."""
        name = writer.position(self, f"{writer.stem(self.index)}_{self.word}", self.level, self.leeway)
        entry = f"{observation}[{self.index}]"
        return f"{entry} = {'min' if self.word == 'ceiling' else 'max'}({entry}, {name})"


@dataclass(frozen=True)
class Cycle:
    """A repeating cycle. `period` is in the units of the observation at index `clock`, or in steps if that is None."""

    clock: int | None
    period: float

    def series(self, observations: np.ndarray) -> np.ndarray:
        return np.arange(len(observations)) if self.clock is None else observations[:, self.clock]

    def write(self, writer: Writer) -> str:
        return writer.step(self.period) if self.clock is None else writer.reading(self.clock)

    def describe(self, observation: Layout) -> str:
        unit = "steps" if self.clock is None else f"in {observation.names[self.clock]}"
        return f"a cycle of {self.period:g} {unit}"
