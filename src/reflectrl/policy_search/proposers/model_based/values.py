"""Value iteration on landmarks among the states seen, with the rest interpolated (Gordon, 1995)."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from reflectrl.policy_search.proposers.model_based.dynamics import Dynamics
from reflectrl.policy_search.proposers.model_based.transitions import Transitions

LANDMARKS = 3000
NEIGHBOURS = 8
SHARPNESS = 3.0  # the farthest neighbour weighs exp(-3) of one at no distance
LONGEST_HOLD = 12  # steps
MAX_SWEEPS = 600
DISTILLED_STATES = 1000


class DistillationSet(NamedTuple):
    """The planned action in each state, and how much it matters there."""

    states: np.ndarray
    actions: np.ndarray
    weights: np.ndarray


def plan(steps: Transitions, choices: np.ndarray, horizon: int, random: np.random.Generator) -> DistillationSet:
    dynamics = Dynamics(steps, random)
    arrivals = steps.states + steps.changes
    picked = np.union1d(_spread_out(arrivals), np.flatnonzero(steps.ends))
    landmarks = Landmarks(arrivals[picked])
    is_end, prizes = steps.ends[picked] == 1, dynamics.surprise(steps)[picked]
    targets, rewards, discounts = _hold(dynamics, landmarks, choices, discount=1 - 2 / max(horizon, 4))
    moves = sparse.diags_array(discounts) @ landmarks.weights(targets)  # a row for each landmark and choice

    values = np.zeros(len(picked))
    for _ in range(min(2 * horizon, MAX_SWEEPS)):
        worth = (rewards + moves @ values).reshape(len(picked), -1)
        values = np.where(is_end, prizes, worth.max(axis=1))
    best = worth.argmax(axis=1)

    onwards = moves[np.arange(len(picked)) * len(choices) + best].T
    presence, visits = landmarks.weights(steps.states[steps.starts == 1]).mean(axis=0), np.zeros(len(picked))
    for _ in range(min(horizon, MAX_SWEEPS)):
        presence *= ~is_end
        visits += presence
        presence = onwards @ presence
    # The root gives the plan's fringes a say, since a network will stray from it.
    weights = np.sqrt(visits) * np.ptp(worth, axis=1)
    kept = np.argsort(-weights)[:DISTILLED_STATES]
    return DistillationSet(landmarks.states[kept], choices[best[kept]], weights[kept] / (weights[kept].sum() or 1.0))


class Landmarks:
    def __init__(self, states: np.ndarray) -> None:
        self.states, self._tree = states, KDTree(states)
        self._ranks = list(range(1, min(NEIGHBOURS, len(states)) + 1))
        self.spacing = self._tree.query(states, self._ranks)[0][:, -1]

    def weights(self, states: np.ndarray) -> sparse.csr_array:
        """Each state as a mixture of its nearest landmarks."""
        distances, nearest = self._tree.query(states, self._ranks)
        weights = np.exp(-SHARPNESS * (distances / (distances[:, -1:] + 1e-12)) ** 2)
        weights /= weights.sum(axis=1, keepdims=True)
        rows = np.arange(0, weights.size + 1, len(self._ranks))
        return sparse.csr_array((weights.ravel(), nearest.ravel(), rows), (len(states), len(self.states)))


def _spread_out(states: np.ndarray) -> list[int]:
    """Places of states, each the farthest from those before it."""
    columns = np.ascontiguousarray(states.T, np.float32)
    picked, gaps = [0], np.full(len(states), np.inf, np.float32)
    while len(picked) < LANDMARKS:
        np.minimum(gaps, ((columns - columns[:, picked[-1], None]) ** 2).sum(axis=0), out=gaps)
        if not gaps.any():
            break
        picked.append(int(gaps.argmax()))
    return picked


def _hold(
    dynamics: Dynamics, landmarks: Landmarks, choices: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each choice leads from each landmark, its reward and its discount.

    A choice is held until it leaves the neighbourhood, since interpolation would blur a shorter move away.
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
