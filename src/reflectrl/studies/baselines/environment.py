"""Any task in the spaces that Stable-Baselines3 takes."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from reflectrl.errors import RunError
from reflectrl.tasks.task import Task, is_live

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
        self._inner = task.make()
        self._return, self._steps = 0.0, 0
        self.returns: list[float] = []  # of the finished episodes
        self.total_steps = 0
        size, action = spaces.flatdim(self._inner.observation_space), task.action
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,))
        if action.combinations:
            self.action_space = spaces.Discrete(action.combinations)
        else:
            self.action_space = spaces.Box(action.low.astype(np.float32), action.high.astype(np.float32))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._return, self._steps = 0.0, 0
        # Every episode gets a seed, as in a search, since some environments reseed at every reset.
        observation, _ = self._inner.reset(seed=int(self.np_random.integers(2**31)) if seed is None else seed)
        return self._flat(observation), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        layout = self._task.action
        values = layout.values_at(int(action)) if layout.combinations else np.asarray(action, float)
        observation, paid, terminated, truncated, _ = self._inner.step(layout.element(values))
        flat, reward = self._flat(observation), np.asarray(paid, float).item()
        self._return += reward
        self._steps += 1
        self.total_steps += 1
        if not (math.isfinite(reward) and np.isfinite(flat).all()):
            raise RunError(f"{self._task.name} gave a reward or observation that is not finite at step {self._steps}.")
        truncated = truncated or self._steps >= self._task.max_steps
        if terminated or truncated:
            self.returns.append(self._return)
        return flat, reward, bool(terminated), bool(truncated), {}

    def close(self) -> None:
        if not is_live(self._task.source) and hasattr(self._inner, "close"):
            self._inner.close()

    def _flat(self, observation: Any) -> np.ndarray:
        return np.asarray(spaces.flatten(self._inner.observation_space, observation), np.float32)
