"""Policies whose actions are partly or wholly random, for recording data and for probing a plant."""

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.workers import Player
from reflectrl.tasks.spaces import Layout

NOISY_BUILD = """
import numpy as np

build_exact = build


def build(params):
    exact, noise, random = build_exact(params[:-2]), params[-2], np.random.default_rng(int(params[-1]))
    low, high, radius, counts = map(np.array, {constants})

    def step(memory, values):
        chosen = exact(memory, values)
        shaken = chosen + noise * radius * random.standard_normal(len(low))
        if counts.any():
            swap, pick = random.random((2, len(low)))
            shaken = np.where(counts, np.where(swap < noise, low + np.floor(pick * counts), chosen), shaken)
        return np.clip(shaken, low, high)

    return step
"""
RANDOM_BUILD = """
import numpy as np


def build(params):
    random, hold = np.random.default_rng(params[0]), params[1]
    low, high, counts = map(np.array, {constants})

    def step(memory, values):
        memory["steps"] = memory.get("steps", -1) + 1
        if memory["steps"] % hold == 0:
            share = random.random(len(low))
            memory["action"] = low + np.where(counts, np.floor(share * counts), share * (high - low))
        return memory["action"]

    return step
"""


def noisy(policy: Policy, noise: float, seed: int) -> Player:
    """Return the policy with noise on its actions.

    A continuous action gets Gaussian noise of `noise` times half its range. A discrete one is replaced by a random
    choice with probability `noise`.
    """
    action, (low, high, _) = policy.form.action, policy.form.action_range
    radius = np.nan_to_num((action.high - action.low) / 2, posinf=1.0)
    constants = low.tolist(), high.tolist(), radius.tolist(), action.counts
    return Player(policy.form.runner + NOISY_BUILD.format(constants=constants), np.append(policy.params, [noise, seed]))


def random_actions(action: Layout, seed: int, hold: int = 1) -> Player:
    """Return a policy that draws actions uniformly and holds each for `hold` steps. An unbounded range gets width 2."""
    low = np.where(np.isfinite(action.low), action.low, np.minimum(action.high, 1.0) - 2)
    high = np.where(np.isfinite(action.high), action.high, low + 2)
    return Player(RANDOM_BUILD.format(constants=(low.tolist(), high.tolist(), action.counts)), np.array([seed, hold]))
