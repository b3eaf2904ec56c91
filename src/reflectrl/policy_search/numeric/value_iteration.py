"""A dynamics model fitted to observed transitions, and fitted value iteration on it (Gordon, 1995)."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from reflectrl.policies.linear import LinearForm
from reflectrl.policy_search.numeric.coordinates import rounded
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.spaces import Layout

STEPS_KEPT = 48  # the steps that are kept of each episode
LARGEST_VALUE = 1e15  # the model computes in single precision


class Transitions(NamedTuple):
    """Observed steps, one in each row, with standardised states."""

    states: np.ndarray
    changes: np.ndarray
    actions: np.ndarray  # the actions, as `encode` gives them
    rewards: np.ndarray
    starts: np.ndarray  # whether each step began its episode
    ends: np.ndarray  # whether each step terminated its episode

    @classmethod
    def of(cls, digests: Sequence[dict[str, Any]]) -> "Transitions":
        """Join results of `digest`."""
        return cls(*(np.concatenate([digest[name] for digest in digests]) for name in cls._fields))


def digest(episodes: Episodes, form: LinearForm, mean: np.ndarray, deviation: np.ndarray) -> dict[str, Any] | None:
    """Return some transitions of the first episode as JSON, or None if there are none or their values are too large.

    They are spaced by the distance travelled, so that a long wait in one place counts once.
    """
    if not episodes.trajectories:
        return None
    path = episodes.trajectories[0]
    states = (form.features(path.observations) - mean) / deviation
    if not all(np.abs(values).max() < LARGEST_VALUE for values in (states, path.actions, path.rewards)):
        return None
    changes = np.diff(states, axis=0)
    travelled = np.cumsum(np.linalg.norm(changes, axis=1))
    last = len(changes) - 1
    kept = np.union1d(np.searchsorted(travelled, np.linspace(0, travelled[-1], STEPS_KEPT)), [last])
    return {
        "states": rounded(states[kept]),
        "changes": rounded(changes[kept]),
        "actions": rounded(encode(form.action, path.actions[kept])),
        "rewards": path.rewards[kept].tolist(),
        "starts": (kept == 0).astype(int).tolist(),
        "ends": ((kept == last) & path.terminated).astype(int).tolist(),
    }


def levels(action: Layout) -> list[int]:
    """Return how many values of each action entry planning tries. The more entries there are, the fewer values."""
    return [count or {1: 9, 2: 5}.get(action.size, 3) for count in action.counts]


def choices(action: Layout) -> np.ndarray:
    """Return every action that planning tries, encoded, one in each row."""
    values = map(np.linspace, action.low, action.high, levels(action))
    return encode(action, np.array(list(itertools.product(*values))))


def encode(action: Layout, values: np.ndarray) -> np.ndarray:
    """Return the policy outputs, between -1 and 1, that would give these actions. A discrete entry is one-hot."""
    columns = []
    for entry, (kind, low, high) in enumerate(zip(action.kinds, action.low, action.high, strict=True)):
        column = values[:, [entry]]
        if kind == "discrete":
            columns.append(np.where(column == np.arange(low, high + 1), 1.0, -1.0))
        else:
            columns.append(2 * (column - low) / (high - low) - 1)
    return np.hstack(columns)


FOURIER_FEATURES = 300  # the number of random Fourier features
FREQUENCIES = (0.3, 3.0)  # their lowest and highest frequency, per standard deviation of the states
ACTION_FREQUENCY = 0.7
LINEAR_WEIGHT = 3.0  # scales up the linear features, so that the ridge prefers them to the Fourier ones
RIDGE = 1e-5


class Dynamics:
    """Predicts a step's change of state and its reward.

    It is a ridge regression on random Fourier features (Rahimi and Recht, 2007).
    """

    def __init__(self, steps: Transitions, random: np.random.Generator) -> None:
        inputs, outputs = steps.states.shape[1], steps.actions.shape[1]
        by_state = random.normal(size=(inputs, FOURIER_FEATURES)) / np.sqrt(inputs)
        by_action = random.normal(size=(outputs, FOURIER_FEATURES)) * ACTION_FREQUENCY / np.sqrt(outputs)
        by_action *= random.random(FOURIER_FEATURES) < 0.5  # half of the features ignore the action
        frequencies = np.vstack([by_state, by_action]) * np.geomspace(*FREQUENCIES, FOURIER_FEATURES)
        self._frequencies = frequencies.astype(np.float32)
        self._phases = random.uniform(0, 2 * np.pi, FOURIER_FEATURES).astype(np.float32)

        # A terminal reward is too sharp to fit, so it is left out here and recovered by `reward_residuals`.
        fitted = steps.ends == 0 if steps.ends.mean() < 0.5 else slice(None)
        features = self._features(steps.states[fitted], steps.actions[fitted]).astype(float)
        outcomes = np.column_stack([steps.changes, steps.rewards])[fitted]
        self._mean, self._least, self._most = outcomes.mean(axis=0), outcomes.min(axis=0), outcomes.max(axis=0)
        penalty = RIDGE * len(features) * np.eye(features.shape[1])
        weights = np.linalg.solve(features.T @ features + penalty, features.T @ (outcomes - self._mean))
        self._weights = weights.astype(np.float32)

    def predict(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the changes of state and the rewards, clipped to the range that was observed."""
        outcomes = np.clip(self._features(states, actions) @ self._weights + self._mean, self._least, self._most)
        return outcomes[:, :-1], outcomes[:, -1]

    def reward_residuals(self, steps: Transitions) -> np.ndarray:
        """Return each step's reward minus the predicted reward."""
        return np.asarray(steps.rewards - self.predict(steps.states, steps.actions)[1])

    def _features(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = np.hstack([states, actions], dtype=np.float32)
        return np.hstack([np.cos(inputs @ self._frequencies + self._phases), LINEAR_WEIGHT * inputs])


LANDMARKS = 3000
NEIGHBOURS = 8
SHARPNESS = 3.0  # the farthest neighbour weighs exp(-3) of one at no distance
LONGEST_HOLD = 12  # the most steps for which one action is repeated
MAX_SWEEPS = 600
DISTILLED_STATES = 1000


class DistillationSet(NamedTuple):
    """Training examples for a network: states, the planned action in each, and each example's weight."""

    states: np.ndarray
    actions: np.ndarray
    weights: np.ndarray


def plan(steps: Transitions, choices: np.ndarray, horizon: int, random: np.random.Generator) -> DistillationSet:
    """Solve a model of the transitions by value iteration, and return the plan's actions where they matter most.

    A state's weight grows with how often the plan visits it, and with how much the action changes its value.
    """
    dynamics = Dynamics(steps, random)
    arrivals = steps.states + steps.changes
    picked = np.union1d(_farthest_points(arrivals), np.flatnonzero(steps.ends))
    landmarks = Landmarks(arrivals[picked])
    is_end, terminal_values = steps.ends[picked] == 1, dynamics.reward_residuals(steps)[picked]
    targets, rewards, discounts = _repeat_actions(dynamics, landmarks, choices, discount=1 - 2 / max(horizon, 4))
    moves = sparse.diags_array(discounts) @ landmarks.weights(targets)  # a row for each landmark and choice

    values = np.zeros(len(picked))
    for _ in range(min(2 * horizon, MAX_SWEEPS)):
        action_values = (rewards + moves @ values).reshape(len(picked), -1)
        values = np.where(is_end, terminal_values, action_values.max(axis=1))
    best = action_values.argmax(axis=1)

    onwards = moves[np.arange(len(picked)) * len(choices) + best].T
    occupancy, visits = landmarks.weights(steps.states[steps.starts == 1]).mean(axis=0), np.zeros(len(picked))
    for _ in range(min(horizon, MAX_SWEEPS)):
        occupancy *= ~is_end
        visits += occupancy
        occupancy = onwards @ occupancy
    # The square root gives rarely visited states more weight, since a network will deviate from the plan.
    weights = np.sqrt(visits) * np.ptp(action_values, axis=1)
    kept = np.argsort(-weights)[:DISTILLED_STATES]
    return DistillationSet(landmarks.states[kept], choices[best[kept]], weights[kept] / (weights[kept].sum() or 1.0))


class Landmarks:
    """The states at which values are stored. The value of any other state is interpolated between them."""

    def __init__(self, states: np.ndarray) -> None:
        self.states, self._tree = states, KDTree(states)
        self._ranks = list(range(1, min(NEIGHBOURS, len(states)) + 1))
        self.spacing = self._tree.query(states, self._ranks)[0][:, -1]

    def weights(self, states: np.ndarray) -> sparse.csr_array:
        """Return a row of interpolation weights over the landmarks for each state."""
        distances, nearest = self._tree.query(states, self._ranks)
        weights = np.exp(-SHARPNESS * (distances / (distances[:, -1:] + 1e-12)) ** 2)
        weights /= weights.sum(axis=1, keepdims=True)
        rows = np.arange(0, weights.size + 1, len(self._ranks))
        return sparse.csr_array((weights.ravel(), nearest.ravel(), rows), (len(states), len(self.states)))


def _farthest_points(states: np.ndarray) -> list[int]:
    """Return the indices of well-separated states, by farthest-point sampling."""
    columns = np.ascontiguousarray(states.T, np.float32)
    picked, gaps = [0], np.full(len(states), np.inf, np.float32)
    while len(picked) < LANDMARKS:
        np.minimum(gaps, ((columns - columns[:, picked[-1], None]) ** 2).sum(axis=0), out=gaps)
        if not gaps.any():
            break
        picked.append(int(gaps.argmax()))
    return picked


def _repeat_actions(
    dynamics: Dynamics, landmarks: Landmarks, choices: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the next state, the reward and the discount for each action from each landmark.

    An action is repeated until the state leaves the landmark's neighbourhood, since interpolation would blur a
    shorter move away.
    """
    origins = landmarks.states[:, None, :]
    low, high = landmarks.states.min(axis=0), landmarks.states.max(axis=0)
    states = np.repeat(origins, len(choices), axis=1)
    rewards, discounts = np.zeros(states.shape[:2]), np.ones(states.shape[:2])
    near = np.ones(len(states), bool)
    for _ in range(LONGEST_HOLD):
        for place, choice in enumerate(choices):
            changes, earned = dynamics.predict(states[near, place], np.tile(choice, (near.sum(), 1)))
            states[near, place] = np.clip(states[near, place] + changes, low, high)
            rewards[near, place] += discounts[near, place] * earned
        discounts[near] *= discount
        near &= np.linalg.norm(states - origins, axis=2).mean(axis=1) < landmarks.spacing
    return states.reshape(rewards.size, -1), rewards.ravel(), discounts.ravel()
