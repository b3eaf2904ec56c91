"""Blocks that are linear in the observations and in past commands."""

from dataclasses import dataclass, field

import numpy as np
from scipy.signal import lfilter

from reflectrl.policy_search.proposers.structures.blocks.base import OfSignal
from reflectrl.policy_search.proposers.structures.signals import Actuator
from reflectrl.policy_search.proposers.structures.writer import Writer, less, number
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.spaces import Layout

BLEND_RANGE = (0.02, 1.0)  # the weight of the newest value in a running average


def _average(values: np.ndarray, blend: float) -> np.ndarray:
    """The running average of the values before each step, which starts at zero."""
    return np.asarray(lfilter([0, blend], [1, blend - 1], values))


@dataclass(frozen=True)
class Level(OfSignal):
    """Proportional feedback, or feed-forward if the signal comes from outside."""

    prefix, words = "kp", "{}"

    def series(self, episode: Trajectory) -> np.ndarray:
        return self._values(episode)

    def write(self, writer: Writer) -> str:
        return self.signal.write(writer)


@dataclass(frozen=True)
class Integral(Level):
    """Writes its signal: the structure sums an actuator's integrals in one place, where it stops their windup."""

    prefix, words = "ki", "the integral of {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        # Once the term acts, it removes the error, so only a part of the recorded errors would pile up.
        steps = max(len(episode.rewards) / 10, 3)
        return steps * _average(self._values(episode), 1 / steps)


@dataclass(frozen=True)
class Rate(OfSignal):
    """The change of a reading's running average. With a blend of 1, it is the change since the last step."""

    blend: float = field(compare=False)
    prefix, words = "kd", "the rate of {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        values = self._values(episode) - self._values(episode)[0]
        return self.blend * (values - _average(values, self.blend))

    def write(self, writer: Writer) -> str:
        value = writer.reading(self.signal.index)
        blend = writer.constant(Rate, "rate_blend", self.blend, BLEND_RANGE)
        smooth = writer.variable((self, "smooth"), self._name(writer, "smooth"))
        rate = f'@ = {blend} * ({value} - memory.setdefault("{smooth}", {value}))'
        return writer.variable(self, self._name(writer, "rate"), rate, f'memory["{smooth}"] += @')


@dataclass(frozen=True)
class Deviation(OfSignal):
    """How far a reading is from its own slow average: whether a price is high, whatever its usual level."""

    blend: float = field(compare=False)
    prefix, words = "k_deviation", "the distance of {} from its average"

    def series(self, episode: Trajectory) -> np.ndarray:
        return Rate(self.signal, self.blend).series(episode) / self.blend

    def write(self, writer: Writer) -> str:
        value, blend = (
            writer.reading(self.signal.index),
            writer.constant(self, self._name(writer, "blend"), self.blend, (0.001, 1.0)),
        )
        lines = f'@ = memory.get("@", {value})', f'memory["@"] = @ + {blend} * ({value} - @)'
        return f"({value} - {writer.variable((self, 'value'), self._name(writer, 'average'), *lines)})"


@dataclass(frozen=True)
class Delayed(OfSignal):
    """How far a reading has moved since `steps` ago. With its level, this is a delayed feed-forward."""

    steps: int
    prefix, words = "k_delayed", "an earlier value of {}"

    def series(self, episode: Trajectory) -> np.ndarray:
        values = self._values(episode)
        return values - values[np.maximum(np.arange(len(values)) - self.steps, 0)]

    def write(self, writer: Writer) -> str:
        value = writer.reading(self.signal.index)
        lines = f'@ = memory.get("@", [{value}] * {self.steps})', f'memory["@"] = @[1:] + [{value}]'
        return f"({value} - {writer.variable(self, self._name(writer, 'past'), *lines)}[0])"


@dataclass(frozen=True)
class Pending:
    """The sum of an actuator's last commands, which a dead time has not yet let through."""

    actuator: Actuator
    steps: int

    def series(self, episode: Trajectory) -> np.ndarray:
        commands = episode.actions[:, self.actuator.index] - self.actuator.centre
        return np.asarray(lfilter([0] + [1] * self.steps, [1], commands))

    def gain_name(self, writer: Writer) -> str:
        return "k_pending"

    def write(self, writer: Writer) -> str:
        command = writer.commands[self.actuator.index]
        line = f'@ = memory.get("@", [0.0] * {self.steps})'
        update = f'memory["@"] = @[1:] + [{less(command, self.actuator.centre).strip("()")}]'
        return f"sum({writer.variable(self, f'{command}_pending', line, update=update)})"

    def describe(self, observation: Layout) -> str:
        return f"the last {self.steps} commands"


@dataclass(frozen=True)
class Recent:
    """The running average of an actuator's commands. It smooths them, or gives a switch its hysteresis."""

    actuator: Actuator
    blend: float = field(compare=False)

    def series(self, episode: Trajectory) -> np.ndarray:
        return _average(episode.actions[:, self.actuator.index] - self.actuator.centre, self.blend)

    def gain_name(self, writer: Writer) -> str:
        return "k_recent"

    def write(self, writer: Writer) -> str:
        command = writer.commands[self.actuator.index]
        blend = writer.constant(self, f"{command}_blend", self.blend, BLEND_RANGE)
        centre = self.actuator.centre
        line, update = f'@ = memory.get("@", {number(centre)})', f'memory["@"] = @ + {blend} * ({command} - @)'
        return less(writer.variable((self, "value"), f"{command}_recent", line, update=update), centre)

    def describe(self, observation: Layout) -> str:
        return "the recent commands"
