"""Which of many inputs matter: those that the actions move, and those that explain them or the reward."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reflectrl.policies.linear import LinearForm
from reflectrl.policy_search.proposers.structures.regression import fit, select
from reflectrl.policy_search.spaces.scaled import rounded
from reflectrl.rollouts.episodes import Trajectory

MANY_INPUTS = 24  # with fewer, searching them all costs less than wrongly dropping one
STEPS_KEPT = 16  # of an episode
EXPLAINED = 0.5  # the share of a variance that counts as explaining it


def sample_steps(path: Trajectory, form: LinearForm) -> dict[str, Any]:
    """A few steps of an episode, for `relevant_inputs`."""
    kept = np.unique(np.linspace(0, len(path.rewards) - 1, STEPS_KEPT).astype(int))
    states = form.features(path.observations)
    columns = states[kept], states[kept + 1] - states[kept], path.actions[kept], path.rewards[kept]
    return dict(zip(("states", "changes", "actions", "rewards"), map(rounded, columns), strict=True))


def relevant_inputs(samples: Sequence[dict[str, Any]]) -> np.ndarray:
    """All of them, unless fewer than half are enough to explain the reward."""
    states, changes, actions, rewards = (np.concatenate([each[key] for each in samples]) for key in samples[0])
    inputs, ones = states.shape[1], np.ones((len(states), 1))
    # An input that only decays or drifts explains its own change.
    changes = np.column_stack([fit(np.c_[ones, own], each)[1] for own, each in zip(states.T, changes.T, strict=True)])
    kept = np.zeros(inputs, bool)
    while (moved := _explains(np.c_[ones, actions, states[:, kept]], changes) & ~kept).any():
        kept |= moved
    if 2 * kept.sum() < inputs:
        terms, owners = np.c_[states, states**2], np.tile(np.arange(inputs), 2)
        known = np.c_[actions, actions**2, terms[:, kept[owners]]]
        for target in [rewards, *changes.T[kept]]:
            kept[owners[select(terms, target, known, range(2 * inputs), most=MANY_INPUTS // 4)]] = True
        if 0 < 2 * kept.sum() < inputs and _explains(np.c_[ones, known, terms[:, kept[owners]]], rewards):
            return kept
    return np.ones(inputs, bool)


def _explains(columns: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.asarray(fit(columns, targets)[1].var(axis=0) < (1 - EXPLAINED) * targets.var(axis=0))
