"""Fit a linear (ARX) model of the plant to the probes, and design a linear-quadratic regulator for it.

The model only suggests first designs. Real episodes decide among them.
"""

from collections.abc import Hashable, Sequence
from itertools import product

import numpy as np
from scipy.linalg import solve_discrete_are
from scipy.special import fdtrc

from reflectrl.policy_search.designs.signals import Actuator, Signal
from reflectrl.rollouts.episodes import Trajectory


def fit(columns: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return least-squares coefficients and residuals.

    Columns may be collinear, all zero, or of very different scales.
    """
    sizes = np.linalg.norm(columns, axis=0)
    sizes[sizes == 0] = 1
    scaled = columns / sizes
    coefficients = np.linalg.solve(scaled.T @ scaled + 1e-9 * np.eye(len(sizes)), scaled.T @ target)
    return (coefficients.T / sizes).T, target - scaled @ coefficients


def lagged(values: np.ndarray, count: int, before: np.ndarray | float) -> np.ndarray:
    """Return a matrix whose row t holds rows t, t - 1, ... t - count + 1 of `values`, padded with `before`."""
    padded = np.vstack([np.broadcast_to(before, (count, values.shape[1])), values])
    return np.hstack([padded[count - lag : len(padded) - lag] for lag in range(count)])


def select(
    columns: np.ndarray,
    target: np.ndarray,
    given: np.ndarray,
    groups: Sequence[Hashable],
    *,
    most: int,
    favour: np.ndarray | float = 1.0,
    sign: int = 0,
    least_gain: float = 0.1,
    enough: float = 0.002,
) -> list[int]:
    """Choose by stepwise regression up to `most` columns that explain what the `given` columns leave of `target`.

    At most one column of each group is chosen. A column must remove the share `least_gain` of the remaining variance,
    with a coefficient of the given `sign` if that is not 0. Selection ends when only the share `enough` of the variance
    is left. Near ties go to the column with more `favour`.
    """
    numbers = {group: number for number, group in enumerate(groups)}
    group_of = np.array([numbers[group] for group in groups])
    columns = columns - columns.mean(axis=0)
    squares = np.einsum("ij,ij->j", columns, columns)

    def best_beside(others: list[int]) -> tuple[int, float, float]:
        """Return the best column to add, the variance that it removes, and the variance before it."""
        known = np.column_stack([np.ones(len(target)), given, columns[:, others]])
        axes, sizes, _ = np.linalg.svd(known / (np.linalg.norm(known, axis=0) + 1e-300), full_matrices=False)
        axes = axes[:, sizes > 1e-7]
        left = target - axes @ (axes.T @ target)
        agreement, novelty = left @ columns, squares - ((axes.T @ columns) ** 2).sum(axis=0)
        is_open = (novelty > 1e-6 * squares) & (agreement * sign >= 0) & ~np.isin(group_of, group_of[others])
        gains = np.divide(agreement**2, novelty, out=np.zeros(len(squares)), where=is_open)
        remains = left @ left
        best = int(np.argmax(is_open * favour / (remains * (1 + 1e-4) - gains + 1e-300)))
        return best, gains[best], remains

    chosen: list[int] = []
    total = len(target) * target.var()
    while len(chosen) < most and len(groups):
        best, gain, remains = best_beside(chosen)
        if gain <= least_gain * remains or remains <= enough * total:
            break
        chosen.append(best)
        # Choose each one again given the others, since an early choice may only have been a proxy for a later one.
        for place in range(len(chosen) - 1):
            chosen[place] = best_beside(chosen[:place] + chosen[place + 1 :])[0]
    return chosen


READING_LAGS = (1, 2, 3)
COMMAND_LAGS = (1, 2, 4, 8, 12, 18, 26, 40)
MAX_PAST_COMMANDS = 80  # the most past commands in the model, for all actuators together
SIGNIFICANCE = 1e-4
DISCOUNT = 0.99  # the discount of the regulator's cost in each step
# Noise on the commands, as a share of their reach. It separates the effect of past commands from that of the readings
# which caused them.
DITHER = 0.1


def _commands(episode: Trajectory, actuators: Sequence[Actuator]) -> np.ndarray:
    return (episode.actions - [each.centre for each in actuators]) / [each.reach for each in actuators]


def find_driven(episodes: Sequence[Trajectory], actuators: Sequence[Actuator], indices: Sequence[int]) -> list[int]:
    """Return the observations that past commands help to predict, by an F-test. The commands must be random."""
    commands = [_commands(each, actuators) for each in episodes]
    pasts = [np.vstack([lagged(each[:, [one.index]], 32, 0) for each in commands]) for one in actuators]

    def is_driven(index: int) -> bool:
        series = [each.observations[:, [index]] - each.observations[0, index] for each in episodes]
        changes = np.concatenate([np.diff(values[:, 0]) for values in series])
        starts = np.concatenate([[[1, each.observations[0, index]]] * len(each.rewards) for each in episodes])
        own = np.hstack([starts, np.vstack([lagged(values[:-1], 3, 0) for values in series])])
        alone = (fit(own, changes)[1] ** 2).sum()
        for past, lags in product(pasts, (2, 8, 32)):
            left = (fit(np.hstack([own, past[:, :lags]]), changes)[1] ** 2).sum()
            freedom = len(changes) - lags - own.shape[1]
            if freedom > 0 and left and fdtrc(lags, freedom, (alone - left) / lags / (left / freedom)) < SIGNIFICANCE:
                return True
        return False

    return list(filter(is_driven, indices))


class Dynamics:
    """A state-space model, `next = a @ state + b @ commands`, whose lags are chosen by a penalised loss.

    The state is the last readings, the last commands and a constant 1, all scaled. Only the `driven` readings depend on
    the commands. Each other reading is modelled as decaying at its measured rate.
    """

    def __init__(
        self, episodes: Sequence[Trajectory], actuators: Sequence[Actuator], used: Sequence[int], driven: Sequence[int]
    ) -> None:
        self._episodes, self._actuators, self._used = episodes, actuators, list(used)
        seen = np.vstack([each.observations for each in episodes])
        self._centre, self._spread = seen.mean(axis=0), seen.std(axis=0)
        self._rows = [self._used.index(index) for index in driven]
        longest = max(len(each.rewards) for each in episodes)
        most = max(min(longest // 2, MAX_PAST_COMMANDS // len(actuators)), 1)
        fits = {lags: self._fit(*lags) for lags in product(READING_LAGS, COMMAND_LAGS) if lags[1] <= most}
        self._lags = min(fits, key=lambda lags: fits[lags][0])
        self._a, self._b = self._matrices(fits[self._lags][1])

    def step_response(self, actuator: Actuator, signal: Signal, steps: int) -> np.ndarray:
        """Return the signal's change at each step after the command rises by one of its own units."""
        state, row, response = np.zeros(len(self._a)), self._row(signal), []
        for _ in range(steps):
            state = np.clip(self._a @ state + self._b[:, actuator.index] / actuator.reach, -1e30, 1e30)
            response.append(row @ state)
        return np.array(response)

    def regulate(
        self, costs: dict[Signal, float], effort: float, random: np.random.Generator
    ) -> tuple[list[Trajectory], np.ndarray] | None:
        """Simulate the model under its linear-quadratic regulator, with the disturbances of the probes' episodes.

        The regulator minimises the sum of `cost * signal**2` and `effort * commands**2`. Returns the simulated episodes
        and the regulator's commands before dither and clipping, or None if no feedback can stabilise the model.
        """
        rows = np.array([np.sqrt(cost) * self._row(signal) for signal, cost in costs.items()])
        try:
            feedback = self._feedback(rows.T @ rows, effort)
        except ValueError:  # LinAlgError is a ValueError too
            return None
        low, high, centre, reach = np.array([(a.low, a.high, a.centre, a.reach) for a in self._actuators]).T
        low, high = (low - centre) / reach, (high - centre) / reach
        replays, wanted = [], []
        for episode in self._episodes:
            states, commands = self._states(episode, *self._lags), _commands(episode, self._actuators)
            disturbances = states[1:] - states[:-1] @ self._a.T - commands @ self._b.T
            for step, dither in enumerate(random.normal(0, DITHER, commands.shape)):
                commands[step] = np.minimum(np.maximum(feedback @ states[step] + dither, low), high)
                states[step + 1] = np.clip(
                    self._a @ states[step] + self._b @ commands[step] + disturbances[step], -1e3, 1e3
                )
            observations = episode.observations.copy()
            observations[:, self._used] = (
                self._centre[self._used] + self._spread[self._used] * states[:, : len(self._used)]
            )
            replays.append(Trajectory(observations, centre + reach * commands, episode.rewards, False))
            wanted.append(centre + reach * (states[:-1] @ feedback.T))
        return replays, np.vstack(wanted)

    def _feedback(self, costs: np.ndarray, effort: float) -> np.ndarray:
        """Return the LQR gain. The cost is discounted, since no command moves the constant state or a disturbance."""
        a, b, r = np.sqrt(DISCOUNT) * self._a, np.sqrt(DISCOUNT) * self._b, effort * np.eye(len(self._actuators))
        cost_to_go = solve_discrete_are(a, b, costs, r, balanced=False)
        return -np.linalg.solve(r + b.T @ cost_to_go @ b, b.T @ cost_to_go @ a)

    def _row(self, signal: Signal) -> np.ndarray:
        """Return the row vector for which `row @ state` is the signal."""
        values = signal.series(self._centre + np.vstack([np.diag(self._spread)[self._used], 0 * self._spread]))
        row = np.zeros(len(self._a))
        row[: len(self._used)], row[-1] = values[:-1] - values[-1], values[-1]
        return row

    def _states(self, episode: Trajectory, reading_lags: int, command_lags: int) -> np.ndarray:
        readings = (episode.observations - self._centre)[:, self._used] / self._spread[self._used]
        commands = _commands(episode, self._actuators)
        past = lagged(np.vstack([commands, commands[:1]]), command_lags, 0)[:, commands.shape[1] :]
        return np.hstack([lagged(readings, reading_lags, readings[0]), past, np.ones((len(readings), 1))])

    def _fit(self, reading_lags: int, command_lags: int) -> tuple[float, np.ndarray]:
        """Fit the model with these lags. Return its penalised loss, and the coefficients of the readings' changes."""
        inputs, changes = [], []
        for episode in self._episodes:
            states = self._states(episode, reading_lags, command_lags)
            skipped = min(max(READING_LAGS), len(states) - 1) - 1  # the first steps have no real history
            inputs.append(np.hstack([states[:-1], _commands(episode, self._actuators)])[skipped:])
            changes.append(np.diff(states[:, self._rows], axis=0)[skipped:])
        # Each episode has its own intercept, or a steady unmeasured load would pass for slow dynamics.
        within = [np.vstack([each - each.mean(axis=0) for each in arrays]).round(9) for arrays in (inputs, changes)]
        coefficients, residuals = fit(*within)
        coefficients[states.shape[1] - 1] = (np.vstack(changes) - np.vstack(inputs) @ coefficients).mean(axis=0)
        unexplained = residuals.var(axis=0) / (within[1].var(axis=0) + 1e-300)
        penalty = len(coefficients) * (np.log(len(residuals)) / len(residuals) + 0.002)
        return float(np.log(unexplained + 1e-3).mean() + penalty), coefficients.T

    def _matrices(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `a` and `b`, in companion form."""
        readings, commands = len(self._used), len(self._actuators)
        size, first_command = coefficients.shape[1] - commands, readings * self._lags[0]
        both = np.zeros((size, size + commands))
        states = [self._states(each, 1, 1)[:, :-1] for each in self._episodes]
        now, then = np.vstack([each[:-1] for each in states]), np.vstack([each[1:] for each in states])
        persistence = np.clip((now * then).sum(axis=0) / ((now * now).sum(axis=0) + 1e-300), 0, 1)
        persistence[self._rows] = 1
        both[:readings, :readings] = np.diag(persistence)
        both[self._rows] += coefficients
        for row in range(readings, first_command):
            both[row, row - readings] = 1
        for place, row in enumerate(range(first_command, size - 1)):
            both[row, size + place if place < commands else row - commands] = 1
        both[size - 1, size - 1] = 1
        return both[:, :size], both[:, size:]
