"""The blocks that controllers are built from: linear ones first, then switching ones, then periodic ones.

Each command is a bias plus a gain times each of its blocks. A block can compute its value on a recorded episode and can
write itself as program text. A linear one can also join a `Controller`, to be tuned on the plant's model. To add a
block, write a class here and offer it in growth.py.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np
from scipy.signal import lfilter

from reflectrl.identification.loops import Controller
from reflectrl.policy_search.designs.constants import RATIO
from reflectrl.policy_search.designs.signals import Actuator, Cycle, Reading, Signal
from reflectrl.policy_search.designs.writer import Writer, minus, number
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.spaces import Layout


class Block(Hashable, Protocol):
    """One term of a controller, without its gain."""

    def series(self, episode: Trajectory) -> np.ndarray:
        """Return the block's value at each step of a recorded episode, for fitting or scaling its gain."""
        ...

    def gain_name(self, writer: Writer) -> str:
        """Return the name that the block's gain should have in the program."""
        ...

    def write(self, writer: Writer) -> str:
        """Add the lines that the block needs to `writer`, and return an expression for its value."""
        ...

    def describe(self, observation: Layout) -> str:
        """Return the block in words, for a report or a prompt."""
        ...


@dataclass(frozen=True)
class SignalBlock:
    """Base class of the blocks that act on one signal. `prefix` starts the gain's name, and `words` describes it."""

    signal: Signal
    prefix: ClassVar[str]
    words: ClassVar[str]

    def gain_name(self, writer: Writer) -> str:
        prefix = "k" if self.prefix == "kp" and isinstance(self.signal, Reading) else self.prefix
        return f"{prefix}_{self.signal.stem(writer)}"

    def describe(self, observation: Layout) -> str:
        return self.words.format(self.signal.describe(observation))

    def _values(self, episode: Trajectory) -> np.ndarray:
        return self.signal.series(episode.observations[:-1])

    def _name(self, writer: Writer, suffix: str) -> str:
        return f"{self.signal.stem(writer)}_{suffix}"


BLEND_RANGE = (0.01, 1.0)  # the weight of the newest value in a running average (varied)
RESET = 0.1  # the integral time of a loop about which nothing is known, as a share of an episode (varied)


Coefficients = tuple[list[float], list[float]]  # a filter's numerator and denominator, as SciPy's `lfilter` takes them


@dataclass(frozen=True)
class ReadingFilter(SignalBlock):
    """Base class of the linear filters of a reading's change since the episode began."""

    def coefficients(self) -> Coefficients:
        raise NotImplementedError

    def series(self, episode: Trajectory) -> np.ndarray:
        return np.asarray(lfilter(*self.coefficients(), self._values(episode) - self._values(episode)[0]))

    def linear(self, controller: Controller) -> np.ndarray:
        change = controller.readings[self.signal.index] - controller.first[self.signal.index]
        return controller.filtered(change, *self.coefficients())


@dataclass(frozen=True)
class CommandFilter:
    """Base class of the linear filters of an actuator's past commands, measured from its centre."""

    actuator: Actuator

    def coefficients(self) -> Coefficients:
        raise NotImplementedError

    def series(self, episode: Trajectory) -> np.ndarray:
        return np.asarray(lfilter(*self.coefficients(), episode.actions[:, self.actuator.index] - self.actuator.centre))

    def linear(self, controller: Controller) -> np.ndarray:
        command = controller.commands[self.actuator.index] - self.actuator.centre * controller.one
        return controller.filtered(command, *self.coefficients())


@dataclass(frozen=True)
class Proportional(SignalBlock):
    """The signal itself: proportional feedback, or feed-forward if the signal is a reference or a disturbance."""

    prefix, words = "kp", "{}"

    def series(self, episode: Trajectory) -> np.ndarray:
        return self._values(episode)

    def linear(self, controller: Controller) -> np.ndarray:
        return self.signal.linear(controller)

    def write(self, writer: Writer) -> str:
        return self.signal.write(writer)


@dataclass(frozen=True)
class Integral(Proportional):
    """The integral of a signal.

    `write` returns only the integrand. `Structure` sums all of an actuator's integrals in one variable, with
    anti-windup.
    """

    prefix, words = "ki", "the integral of {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        # An active integral removes the error, so it would sum only a part of the errors that were recorded without it.
        steps = max(RESET * len(episode.rewards), 2)
        return np.asarray(lfilter([0, 1], [1, 1 / steps - 1], self._values(episode)))


@dataclass(frozen=True)
class Rate(ReadingFilter):
    """A filtered derivative: the change of a reading's moving average. With a blend of 1 there is no filter."""

    blend: float = field(compare=False)
    prefix, words = "kd", "the rate of {}"

    def coefficients(self) -> Coefficients:
        return [self.blend, -self.blend], [1, self.blend - 1]

    def write(self, writer: Writer) -> str:
        value = writer.reading(self.signal.index)
        blend = writer.constant(Rate, "rate_blend", self.blend, BLEND_RANGE)
        smooth = writer.variable((self, "smooth"), self._name(writer, "smooth"))
        rate = f'@ = {blend} * ({value} - memory.setdefault("{smooth}", {value}))'
        return writer.variable(self, self._name(writer, "rate"), rate, f'memory["{smooth}"] += @')


@dataclass(frozen=True)
class Delayed(ReadingFilter):
    """A reading minus its value `steps` ago. With a proportional term, this is delayed feed-forward."""

    steps: int
    prefix, words = "k_delayed", "an earlier value of {}"

    def coefficients(self) -> Coefficients:
        return [1, *[0] * (self.steps - 1), -1], [1]

    def write(self, writer: Writer) -> str:
        value = writer.reading(self.signal.index)
        lines = f'@ = memory.get("@", [{value}] * {self.steps})', f'memory["@"] = @[1:] + [{value}]'
        return f"({value} - {writer.variable(self, self._name(writer, 'past'), *lines)}[0])"


@dataclass(frozen=True)
class PendingCommands(CommandFilter):
    """Dead-time compensation: the sum of an actuator's last commands, which have not yet reached the output."""

    steps: int

    def coefficients(self) -> Coefficients:
        return [0, *[1] * self.steps], [1]

    def gain_name(self, writer: Writer) -> str:
        return "k_pending"

    def write(self, writer: Writer) -> str:
        command = writer.applied[self.actuator.index]
        line = f'@ = memory.get("@", [0.0] * {self.steps})'
        update = f'memory["@"] = @[1:] + [{minus(command, self.actuator.centre).strip("()")}]'
        return f"sum({writer.variable(self, f'{command}_pending', line, update=update)})"

    def describe(self, observation: Layout) -> str:
        return f"the last {self.steps} commands"


@dataclass(frozen=True)
class CommandAverage(CommandFilter):
    """The moving average of an actuator's past commands, which smooths them or gives a switch hysteresis."""

    blend: float = field(compare=False)

    def coefficients(self) -> Coefficients:
        return [0, self.blend], [1, self.blend - 1]

    def gain_name(self, writer: Writer) -> str:
        return "k_recent"

    def write(self, writer: Writer) -> str:
        command = writer.applied[self.actuator.index]
        blend = writer.constant(self, f"{command}_blend", self.blend, BLEND_RANGE)
        centre = self.actuator.centre
        line, update = f'@ = memory.get("@", {number(centre)})', f'memory["@"] = @ + {blend} * ({command} - @)'
        return minus(writer.variable((self, "value"), f"{command}_recent", line, update=update), centre)

    def describe(self, observation: Layout) -> str:
        return "the recent commands"


@dataclass(frozen=True)
class Schedule(SignalBlock):
    """Gain scheduling: the command's distance from `pivot` is multiplied by the exponential of this term.

    With `is_power` that is a power of the reading, as suits a flow. The reading is held within the range that was seen.
    """

    is_power: bool
    low: float = field(compare=False)
    high: float = field(compare=False)
    pivot: float = field(compare=False, default=0.0)
    prefix, words = "schedule", "a gain that varies with {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        values, middle = episode.observations[:-1, self.signal.index].clip(self.low, self.high), self._middle
        return np.asarray(np.log(values / middle) if self.is_power else (values - middle) / (self.high - middle))

    def write(self, writer: Writer) -> str:
        value = f"min(max({writer.reading(self.signal.index)}, {number(self.low)}), {number(self.high)})"
        if self.is_power:
            return f"math.log({value} / {number(self._middle)})"
        return f"{minus(value, self._middle)} / {number(self.high - self._middle)}"

    @property
    def _middle(self) -> float:
        return (self.low + self.high) / 2


@dataclass(frozen=True)
class Backlash:
    """The inverse of play in a linkage: the direction in which the sum of the other terms moves, as 1 or -1."""

    def series(self, episode: Trajectory) -> np.ndarray:
        return np.resize([1.0, -1.0], len(episode.rewards))

    def gain_name(self, writer: Writer) -> str:
        return "backlash"

    def write(self, writer: Writer) -> str:
        return "@"  # `Structure` puts the direction here, since it depends on the whole sum

    def describe(self, observation: Layout) -> str:
        return "the inverse of backlash"


@dataclass(frozen=True)
class Threshold(SignalBlock):
    """A switch: 1 (or the signal `passed`) while a signal is above `level` (or below it), and otherwise 0."""

    above: bool
    level: float = field(compare=False)
    leeway: float = field(compare=False)
    passed: Signal | None = None
    prefix, words = "k_when", "a threshold on {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        is_on = (self._values(episode) > self.level) == self.above
        return is_on * (self.passed.series(episode.observations[:-1]) if self.passed else 1.0)

    def gain_name(self, writer: Writer) -> str:
        if self.passed:
            return Proportional(self.passed).gain_name(writer)
        return f"{super().gain_name(writer)}_{'high' if self.above else 'low'}"

    def describe(self, observation: Layout) -> str:
        words = super().describe(observation)
        return f"{self.passed.describe(observation)}, switched by {words}" if self.passed else words

    def write(self, writer: Writer) -> str:
        value, shift = _uncentred(self.signal, writer)
        name = self._name(writer, "high" if self.above else "low")
        level = writer.position(self, name, self.level + shift, self.leeway)
        passed = self.passed.write(writer) if self.passed else "1.0"
        return f"({passed} if {value} {'>' if self.above else '<'} {level} else 0.0)"


@dataclass(frozen=True)
class Override(SignalBlock):
    """An override near a limit: how far a reading is beyond `level`, or 0 if it has not reached that level."""

    above: bool
    level: float = field(compare=False)
    leeway: float = field(compare=False)
    prefix, words = "k_override", "an override near the limit on {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        return np.maximum((self._values(episode) - self.level) * (1 if self.above else -1), 0)

    def write(self, writer: Writer) -> str:
        value = self.signal.write(writer)
        level = writer.position(self, self._name(writer, "high" if self.above else "low"), self.level, self.leeway)
        return f"max({value} - {level}, 0.0)" if self.above else f"max({level} - {value}, 0.0)"


@dataclass(frozen=True)
class Latch(SignalBlock):
    """A relay with hysteresis: it turns on above `level + band` and off below `level - band`."""

    level: float = field(compare=False)
    band: float = field(compare=False)  # half the distance between the two switching levels
    prefix, words = "k_mode", "a mode that latches on {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        values = self._values(episode) - self.level
        last_switch = np.maximum.accumulate(np.where(abs(values) > self.band, np.arange(len(values)), 0))
        return np.asarray(values[last_switch] > self.band, float)

    def write(self, writer: Writer) -> str:
        value, shift = _uncentred(self.signal, writer)
        on, off = (
            writer.position((self, word), self._name(writer, word), self.level + shift + band, RATIO * self.band)
            for word, band in (("on", self.band), ("off", -self.band))
        )
        line = f'memory["@"] = 1.0 if {value} > {on} else 0.0 if {value} < {off} else memory.get("@", 0.0)'
        return f'memory["{writer.variable(self, self._name(writer, "mode"), line)}"]'


def _uncentred(signal: Signal, writer: Writer) -> tuple[str, float]:
    """Return a signal's expression without its centring, and the centre, so that thresholds are in sensor units."""
    return (writer.reading(signal.index), signal.centre) if isinstance(signal, Reading) else (signal.write(writer), 0.0)


@dataclass(frozen=True)
class Wave:
    """A sinusoid that peaks `harmonic` times in each cycle, first at `peak`."""

    cycle: Cycle
    harmonic: int
    peak: float = field(compare=False)

    @property
    def _period(self) -> float:
        return self.cycle.period / self.harmonic

    def series(self, episode: Trajectory) -> np.ndarray:
        return np.cos(math.tau * (self.cycle.series(episode.observations[:-1]) - self.peak) / self._period)

    def gain_name(self, writer: Writer) -> str:
        return "k_wave"

    def write(self, writer: Writer) -> str:
        peak = writer.position(self, "wave_peak", self.peak, self._period / RATIO)
        return f"math.cos(2 * math.pi * ({self.cycle.write(writer)} - {peak}) / {number(self._period)})"

    def describe(self, observation: Layout) -> str:
        return f"harmonic {self.harmonic} of {self.cycle.describe(observation)}"


@dataclass(frozen=True)
class Resonance(SignalBlock):
    """A resonant controller, which learns to cancel a disturbance that repeats every `period` steps.

    It integrates the signal's cosine and sine components. As for `Integral`, `write` returns only the integrand.
    """

    period: float
    shift: float  # the phase shift, in radians
    prefix, words = "k_repeat", "the periodic part of {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        turn = np.exp(1j * math.tau / self.period)
        fading = 1 - 1 / (2 * self.period)  # the sum fades, since an active term would remove the error that it sums
        return np.asarray((lfilter([1], [1, -fading * turn], self._values(episode)) * np.exp(1j * self.shift)).real)

    def linear(self, controller: Controller) -> np.ndarray:
        turn = math.tau / self.period
        numerator = [math.cos(self.shift), -math.cos(turn - self.shift)]
        return controller.filtered(self.signal.linear(controller), numerator, [1, -2 * math.cos(turn), 1])

    def write(self, writer: Writer) -> str:
        return self.signal.write(writer)

    def write_term(self, writer: Writer, gain: str, actuator: Actuator) -> str:
        """Return the whole term, gain included, with anti-windup.

        The two sums are amplitudes in the command's units, clamped to the actuator's span. That is twice the largest
        amplitude that the actuator can deliver, and a literal, which the tuner cannot change.
        """
        value, step, limit = self.write(writer), writer.step(self.period), number(actuator.span)
        angle = writer.variable((self.period, "angle"), "angle", f"@ = 2 * math.pi * {step} / {number(self.period)}")
        shift = writer.position(self, self._name(writer, "shift"), self.shift, math.pi / 2)
        parts = []
        for wave in ("cos", "sin"):
            total = f'memory.get("@", 0.0) + {gain} * {value} * math.{wave}({angle})'
            line = f'memory["@"] = min(max({total}, -{limit}), {limit})'
            amplitude = writer.variable((self, actuator, wave), self._name(writer, wave), line)
            parts.append(f'memory["{amplitude}"] * math.{wave}({angle} + {shift})')
        return f"({' + '.join(parts)})"
