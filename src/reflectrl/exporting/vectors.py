"""Test vectors: observations, and what the Python policy answers to them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reflectrl.errors import InputError
from reflectrl.policies.actions import whole_entries
from reflectrl.policies.policy import Memory, Policy

EPISODES = 3
MAX_STEPS = 100  # of each episode
MAX_NUMBERS = 4000  # in all, since they go into the target's flash


@dataclass(frozen=True)
class Vectors:
    firsts: list[int]  # 1 where an episode starts
    observations: np.ndarray
    actions: np.ndarray
    origin: str


def record_vectors(policy: Policy, episodes: Sequence[np.ndarray], real: str) -> Vectors:
    """From the observations of real episodes or, if there are none, from random ones."""
    form, origin = policy.form, "held-out episodes of the simulator" if episodes else "random observations"
    steps = int(np.clip(MAX_NUMBERS // (EPISODES * (form.observation.size + form.action.size)), 1, MAX_STEPS))
    rows = []
    for seen in episodes[:EPISODES] or _random_episodes(policy, steps):
        memory: Memory = {}
        rounded = seen[:steps].astype(np.float32 if real == "float" else float).astype(float)
        # One bad reading, in the middle, shows that it is neither acted on nor remembered.
        for step, values in enumerate(np.insert(rounded, len(rounded) // 2, np.nan, axis=0)):
            try:
                action = policy.respond(memory, values)
            except InputError:  # the program failed, as the C will
                rows.append((step == 0, values, form.action_range.idle))
                break
            rows.append((step == 0, values, action))
    firsts, observations, actions = zip(*rows, strict=True)
    taken = np.array(actions, float)
    taken[:, whole_entries(form.action)] = np.rint(taken[:, whole_entries(form.action)])
    return Vectors([*map(int, firsts)], np.array(observations), taken, origin)


def _random_episodes(policy: Policy, steps: int) -> list[np.ndarray]:
    layout, random = policy.form.observation, np.random.default_rng(0)
    low = np.where(np.isfinite(layout.low), layout.low, np.minimum(layout.high, 1) - 2)
    high = np.where(np.isfinite(layout.high), layout.high, np.maximum(low, -1) + 2)
    drawn = random.uniform(low, high, (EPISODES, steps, layout.size))
    return list(np.where(layout.counts, np.rint(drawn), drawn))
