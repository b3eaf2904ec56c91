"""Single steps of episodes, and the actions that planning chooses among."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from reflectrl.policies.linear import LinearForm
from reflectrl.policy_search.spaces.scaled import rounded
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.spaces import Layout

STEPS_KEPT = 48  # of an episode
LARGEST_VALUE = 1e15  # the model computes in single precision


class Transitions(NamedTuple):
    """A row for each step."""

    states: np.ndarray
    changes: np.ndarray
    actions: np.ndarray  # as `encode` gives them
    rewards: np.ndarray
    starts: np.ndarray  # whether it began its episode
    ends: np.ndarray  # whether it terminated it

    @classmethod
    def of(cls, digests: Sequence[dict[str, Any]]) -> "Transitions":
        return cls(*(np.concatenate([digest[name] for digest in digests]) for name in cls._fields))


def digest(episodes: Episodes, form: LinearForm, mean: np.ndarray, deviation: np.ndarray) -> dict[str, Any] | None:
    """Some steps of the first episode, spaced by distance so that a long wait in one place counts once."""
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
    """How many values of each entry planning tries. With more entries, fewer of each."""
    return [count or {1: 9, 2: 5}.get(action.size, 3) for count in action.counts]


def choices(action: Layout) -> np.ndarray:
    """Every combination of those values, encoded."""
    values = map(np.linspace, action.low, action.high, levels(action))
    return encode(action, np.array(list(itertools.product(*values))))


def encode(action: Layout, values: np.ndarray) -> np.ndarray:
    """A policy's outputs that would give these actions, scaled to lie between -1 and 1."""
    columns = []
    for entry, (kind, low, high) in enumerate(zip(action.kinds, action.low, action.high, strict=True)):
        column = values[:, [entry]]
        if kind == "discrete":
            columns.append(np.where(column == np.arange(low, high + 1), 1.0, -1.0))
        else:
            columns.append(2 * (column - low) / (high - low) - 1)
    return np.hstack(columns)
