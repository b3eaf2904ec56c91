"""Any policy, with noise in its actions."""

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.workers.call import Player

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


def noisy(policy: Policy, noise: float, seed: int) -> Player:
    """A continuous action gets Gaussian noise of `noise` times half its range; a discrete one that chance of a swap."""
    action, (low, high, _) = policy.form.action, policy.form.action_range
    radius = np.nan_to_num((action.high - action.low) / 2, posinf=1.0)
    constants = low.tolist(), high.tolist(), radius.tolist(), action.counts
    return Player(policy.form.runner + NOISY_BUILD.format(constants=constants), np.append(policy.params, [noise, seed]))
