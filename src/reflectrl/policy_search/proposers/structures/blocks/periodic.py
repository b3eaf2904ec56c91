"""Blocks that follow a cycle."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.signal import lfilter

from reflectrl.policy_search.proposers.structures.blocks.base import OfSignal
from reflectrl.policy_search.proposers.structures.signals import Cycle
from reflectrl.policy_search.proposers.structures.writer import Writer, number
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.spaces import Layout


@dataclass(frozen=True)
class Wave:
    """A sine that peaks `harmonic` times in a cycle, first at `peak`."""

    cycle: Cycle
    harmonic: int
    peak: float = field(compare=False)

    @property
    def _period(self) -> float:
        return self.cycle.period / self.harmonic

    def series(self, episode: Trajectory) -> np.ndarray:
        return np.cos(2 * math.pi * (self.cycle.series(episode.observations[:-1]) - self.peak) / self._period)

    def gain_name(self, writer: Writer) -> str:
        return "k_wave"

    def write(self, writer: Writer) -> str:
        peak = writer.position(self, "wave_peak", self.peak, self._period / 3)
        return f"math.cos(2 * math.pi * ({self.cycle.write(writer)} - {peak}) / {number(self._period)})"

    def describe(self, observation: Layout) -> str:
        return f"harmonic {self.harmonic} of {self.cycle.describe(observation)}"


@dataclass(frozen=True)
class Window:
    """1 during a part of each cycle, and 0 for the rest."""

    cycle: Cycle
    start: float
    length: float = field(compare=False)

    def series(self, episode: Trajectory) -> np.ndarray:
        since = (self.cycle.series(episode.observations[:-1]) - self.start) % self.cycle.period
        return np.asarray(since < self.length, float)

    def gain_name(self, writer: Writer) -> str:
        return "k_window"

    def write(self, writer: Writer) -> str:
        period = self.cycle.period
        start = writer.position((self, "start"), "window_start", self.start, period / 4)
        length = writer.position((self, "length"), "window_length", self.length, period / 4)
        return f"(1.0 if ({self.cycle.write(writer)} - {start}) % {number(period)} < {length} else 0.0)"

    def describe(self, observation: Layout) -> str:
        return f"a window in {self.cycle.describe(observation)}"


@dataclass(frozen=True)
class Resonance(OfSignal):
    """An integrator for one frequency: it learns to cancel a disturbance that repeats every `period` steps."""

    period: float
    shift: float = field(compare=False)  # radians
    prefix, words = "k_repeat", "the periodic part of {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        turn = np.exp(2j * math.pi / self.period)
        fading = 1 - 1 / (2 * self.period)  # as for an integral, the term would remove what it sums
        return np.asarray((lfilter([1], [1, -fading * turn], self._values(episode)) * np.exp(1j * self.shift)).real)

    def write(self, writer: Writer) -> str:
        value, step = self.signal.write(writer), writer.step()
        angle = writer.variable((self, "angle"), "angle", f"@ = 2 * math.pi * {step} / {number(self.period)}")
        shift = writer.position(self, self._name(writer, "shift"), self.shift, math.pi / 2)
        parts = []
        for wave in ("cos", "sin"):
            line = f'memory["@"] = memory.get("@", 0.0) + {value} * math.{wave}({angle})'
            total = writer.variable((self, wave), self._name(writer, wave), line)
            parts.append(f'memory["{total}"] * math.{wave}({angle} + {shift})')
        return f"({' + '.join(parts)})"
