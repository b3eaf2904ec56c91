"""Any task in the spaces that Stable-Baselines3 takes."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from reflectrl.rollouts.remote import RemoteEnvironment
from reflectrl.tasks.task import Task

MAX_CHOICES = 4096


def mismatch(algorithm: str, task: Task) -> str | None:
    """What the algorithm needs and the task lacks, if anything."""
    action = task.action
    discrete = 0 < action.combinations <= MAX_CHOICES
    continuous = not any(action.counts) and bool(np.isfinite([action.low, action.high]).all())
    if algorithm == "dqn":
        return None if discrete else "discrete actions"
    if algorithm in ("sac", "td3", "ddpg"):
        return None if continuous else "bounded continuous actions"
    return None if discrete or continuous else "actions that are all discrete, or all continuous and bounded"


class FlatEnvironment(gym.Env[np.ndarray, Any]):
    """Flat observations, actions numbered from zero or in one Box, and the task's cap on steps."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._inner = RemoteEnvironment(task)
        self._return, self._steps = 0.0, 0
        self.returns: list[float] = []  # of the finished episodes
        self.total_steps = 0
        observation, action = task.observation, task.action
        # As Gymnasium flattens: a discrete entry is one-hot.
        is_discrete = np.array(observation.kinds) == "discrete"
        widths = np.where(is_discrete, observation.counts, 1)
        self._entry = np.repeat(np.arange(observation.size), widths)
        self._is_one_hot = is_discrete[self._entry]
        self._value = observation.low[self._entry] + np.concatenate([np.arange(width) for width in widths])
        self.observation_space = spaces.Box(-np.inf, np.inf, self._entry.shape)
        if action.combinations:
            self.action_space = spaces.Discrete(action.combinations)
        else:
            self.action_space = spaces.Box(action.low.astype(np.float32), action.high.astype(np.float32))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._return, self._steps = 0.0, 0
        # Every episode gets a seed, as in a search, since some environments reseed at every reset.
        observation = self._inner.reset(int(self.np_random.integers(2**31)) if seed is None else seed)
        return self._flat(observation), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        layout = self._task.action
        values = layout.values_at(int(action)) if layout.combinations else np.asarray(action, float)
        observation, reward, terminated, truncated = self._inner.step(values)
        self._return += reward
        self._steps += 1
        self.total_steps += 1
        truncated = truncated or self._steps >= self._task.max_steps
        if terminated or truncated:
            self.returns.append(self._return)
        return self._flat(observation), reward, terminated, truncated, {}

    def close(self) -> None:
        self._inner.close()

    def _flat(self, values: np.ndarray) -> np.ndarray:
        spread = values[self._entry]
        return np.where(self._is_one_hot, spread == self._value, spread).astype(np.float32)
