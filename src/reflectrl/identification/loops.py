"""Close a loop around a fitted model: replay recorded episodes under other controllers, and find a loop's margins.

A replay takes the recorded readings, and adds the model's response to the difference between the new commands and the
recorded ones. So set points, loads, noise and the start are those of real episodes, and need no model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from reflectrl.identification.state_space import StateSpace

MAX_STATES, MAX_DELAY_MARGIN = 400, 10  # limits of size
GAIN_FACTORS = 2 ** (np.arange(1, 19) / 6)  # the gain margins that are told apart: up to 8, in steps of 1 dB
STABLE = 1.001  # the largest pole of a stable loop, which allows for a fitted integrator that no loop controls


class Controller:
    """A linear controller whose commands are clipped, built up from signals.

    A signal is a row of weights on the readings, the episode's first readings, a constant 1, the commands as clipped,
    and the controller's states, which start at zero. Set `wanted` to the commands' signals before clipping.
    """

    def __init__(self, readings: int, commands: int) -> None:
        self._inputs = 2 * readings + 1 + commands
        rows = np.eye(self._inputs, self._inputs + MAX_STATES)
        self.readings, self.first, (self.one,), self.commands = np.split(rows, np.cumsum([readings, readings, 1]))
        self.wanted = 0 * self.commands
        self._updates: list[np.ndarray] = []

    def states(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Add states. Return their signals, and the signals of their next values, for the caller to fill in."""
        states = np.eye(count, len(self.one), self._inputs + sum(map(len, self._updates)))
        if not states.any(axis=1).all():
            raise ValueError(f"A controller has at most {MAX_STATES} states.")
        self._updates.append(0 * states)
        return states, self._updates[-1]

    def filtered(self, signal: np.ndarray, numerator: Sequence[float], denominator: Sequence[float]) -> np.ndarray:
        """Return the signal after a filter from rest, as SciPy's `lfilter` computes it. `denominator[0]` must be 1."""
        b, a = np.zeros((2, max(len(numerator), len(denominator))))
        b[: len(numerator)], a[: len(denominator)] = numerator, denominator
        states, updates = self.states(len(b) - 1)
        output = b[0] * signal + states[0]
        updates[:] = np.outer(b[1:], signal) - np.outer(a[1:], output)
        updates[:-1] += states[1:]
        return np.asarray(output)

    def matrix(self) -> np.ndarray:
        """Return the signals of the wanted commands, and then those of the next states."""
        rows = np.vstack([self.wanted, *self._updates])
        return rows[:, : self._inputs + len(rows) - len(self.wanted)]


@dataclass(frozen=True)
class Recordings:
    """Episodes of equal length to replay, with one on each place of the last axis."""

    readings: np.ndarray  # [steps + 1, readings, episodes]
    commands: np.ndarray  # [steps, commands, episodes]
    factors: np.ndarray  # the plant's gain in each episode, over the model's
    gains: np.ndarray  # a further factor on the commands' distance from their mean
    delays: np.ndarray  # further steps of dead time


def replay(
    model: StateSpace, recorded: Recordings, controllers: Sequence[np.ndarray], low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the readings and commands of each controller [controllers, steps, entries, episodes].

    `controllers` are matrices of `Controller`, and `model` has an output for every reading.
    """
    (steps, m, episodes), k, count = recorded.commands.shape, len(model.c), len(controllers)
    own = np.array(model.delays)[:, None]
    before = int((own + recorded.delays).max())
    sent = np.tile(np.concatenate([recorded.commands[[0] * before], recorded.commands]), (count, 1, 1, 1))
    flat, places = sent.reshape(count, -1), np.arange(steps * m * episodes).reshape(steps, m, episodes)
    arriving = places + (before - own - recorded.delays) * m * episodes
    usual, slopes = recorded.commands.mean(axis=0), recorded.factors * recorded.gains
    offsets = recorded.factors * ((1 - recorded.gains) * usual - flat[0, places + (before - own) * m * episodes])

    # All controllers act at once, so each is padded to the size of the largest.
    own_states, first_state = max(map(len, controllers)) - m, 2 * k + 1 + m
    padded = np.zeros((count, m + own_states, first_state + own_states))
    for matrix, each in zip(padded, controllers, strict=True):
        matrix[: len(each), : each.shape[1]] = each
    wanted, updates = np.split(padded, [m], axis=1)
    signals, state = np.zeros((count, first_state + own_states, episodes)), np.zeros((count, len(model.a), episodes))
    signals[:, k : 2 * k], signals[:, 2 * k] = recorded.readings[0], 1
    readings, low, high = np.tile(recorded.readings, (count, 1, 1, 1)), low[:, None], high[:, None]
    with np.errstate(all="ignore"):  # an unstable loop may overflow
        for step in range(steps):
            signals[:, :k] = readings[:, step]
            commands = np.minimum(np.maximum(wanted @ signals, low), high)
            signals[:, first_state - m : first_state] = sent[:, before + step] = commands
            signals[:, first_state:] = updates @ signals
            state = model.a @ state + model.b @ (slopes * flat.take(arriving[step], axis=1) + offsets[step])
            readings[:, step + 1] += model.c @ state
    return readings, sent[:, before:]


class LoopMargins(NamedTuple):
    """How far the plant may differ from the model before the loop is unstable, in all commands at once."""

    low_gain: float
    high_gain: float
    delay: int  # whole steps


def margins(model: StateSpace, controller: np.ndarray) -> LoopMargins | None:
    """Return the margins of a controller's matrix on a model of every reading, or None if the loop is unstable."""
    (n, m), k = model.b.shape, len(model.c)
    own = len(controller) - m

    def is_stable(gain: float, delay: int = 0) -> bool:
        lags = np.array(model.delays) + delay
        plant, states, past = np.split(np.eye(n + own + m * lags.max()), [n, n + own])
        inner = controller[:, :k] @ model.c @ plant + controller[:, 2 * k + 1 + m :] @ states
        sent = np.vstack([inner[:m], past])
        moved = model.a @ plant + gain * model.b @ sent[lags * m + np.arange(m)]
        updates = inner[m:] + controller[m:, 2 * k + 1 : 2 * k + 1 + m] @ inner[:m]
        return bool(abs(np.linalg.eigvals(np.vstack([moved, updates, sent[:-m]]))).max() < STABLE)

    if not is_stable(1.0):
        return None
    low, high = ([1.0, *takewhile(is_stable, factors)][-1] for factors in (1 / GAIN_FACTORS, GAIN_FACTORS))
    delays = takewhile(lambda delay: is_stable(1.0, delay), range(MAX_DELAY_MARGIN + 1))
    return LoopMargins(float(low), float(high), max(delays))
