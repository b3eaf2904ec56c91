"""Blocks that limit, switch or multiply."""

from dataclasses import dataclass, field

import numpy as np

from reflectrl.policy_search.proposers.structures.blocks.base import OfSignal
from reflectrl.policy_search.proposers.structures.signals import Reading, Signal
from reflectrl.policy_search.proposers.structures.writer import Writer
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.spaces import Layout


@dataclass(frozen=True)
class Limited(OfSignal):
    """A signal that counts only up to a limit, like the speed asked of an inner loop."""

    limit: float = field(compare=False)
    prefix, words = "kp", "{} up to a limit"

    def series(self, episode: Trajectory) -> np.ndarray:
        return np.clip(self._values(episode), -self.limit, self.limit)

    def write(self, writer: Writer) -> str:
        limit = writer.constant(self, self._name(writer, "limit"), self.limit)
        return f"min(max({self.signal.write(writer)}, -{limit}), {limit})"


@dataclass(frozen=True)
class Threshold(OfSignal):
    """While a signal is above a level, or below it: 1, or the signal `passed`. Otherwise 0."""

    above: bool
    level: float = field(compare=False)
    leeway: float = field(compare=False)
    passed: Signal | None = None
    prefix, words = "k_when", "a threshold on {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        is_on = (self._values(episode) > self.level) == self.above
        return is_on * (self.passed.series(episode.observations[:-1]) if self.passed else 1.0)

    def gain_name(self, writer: Writer) -> str:
        return f"{super().gain_name(writer)}_{'high' if self.above else 'low'}"

    def write(self, writer: Writer) -> str:
        value, shift = _uncentred(self.signal, writer)
        name = self._name(writer, "high" if self.above else "low")
        level = writer.position((self.signal, self.above), name, self.level + shift, self.leeway)
        passed = self.passed.write(writer) if self.passed else "1.0"
        return f"({passed} if {value} {'>' if self.above else '<'} {level} else 0.0)"


@dataclass(frozen=True)
class Override(OfSignal):
    """How far a reading has gone past a level on its way to a limit. Short of that level, 0."""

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
class Latch(OfSignal):
    """A mode that comes on above one level and stays on until the signal falls below another."""

    level: float = field(compare=False)
    band: float = field(compare=False)  # half the distance between the two
    prefix, words = "k_mode", "a mode that latches on {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        values = self._values(episode) - self.level
        last_switch = np.maximum.accumulate(np.where(abs(values) > self.band, np.arange(len(values)), 0))
        return np.asarray(values[last_switch] > self.band, float)

    def write(self, writer: Writer) -> str:
        value, shift = _uncentred(self.signal, writer)
        on, off = (
            writer.position((self, word), self._name(writer, word), self.level + shift + band, 3 * self.band)
            for word, band in (("on", self.band), ("off", -self.band))
        )
        line = f'memory["@"] = 1.0 if {value} > {on} else 0.0 if {value} < {off} else memory.get("@", 0.0)'
        return f'memory["{writer.variable(self, self._name(writer, "mode"), line)}"]'


@dataclass(frozen=True)
class Product(OfSignal):
    """A gain that is scheduled on another signal, or a square."""

    other: Signal
    prefix = "k_product"

    def series(self, episode: Trajectory) -> np.ndarray:
        return self._values(episode) * self.other.series(episode.observations[:-1])

    def write(self, writer: Writer) -> str:
        return f"{self.signal.write(writer)} * {self.other.write(writer)}"

    def describe(self, observation: Layout) -> str:
        return f"{self.signal.describe(observation)} times {self.other.describe(observation)}"


def _uncentred(signal: Signal, writer: Writer) -> tuple[str, float]:
    """A signal and what must be added to a level of it, so that a reading's threshold is in the reading's units."""
    return (writer.reading(signal.index), signal.centre) if isinstance(signal, Reading) else (signal.write(writer), 0.0)
