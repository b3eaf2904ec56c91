"""Gymnasium's interface for an environment written for Gym, of any version."""

from __future__ import annotations

import inspect
import random
from typing import Any

import numpy as np


class OldGym:
    def __init__(self, env: Any, innermost: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._reset_takes_seed = "seed" in inspect.signature(innermost.reset).parameters

    def reset(self, seed: int) -> Any:
        # Many simulators of that time draw from the global generators.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if self._reset_takes_seed:
            outcome = self.env.reset(seed=seed)
        else:
            if callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            outcome = self.env.reset()
        has_info = isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], dict)
        return outcome if has_info else (outcome, {})

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        if len(outcome) != 4:
            return outcome
        observation, reward, done, info = outcome
        truncated = isinstance(info, dict) and info.get("TimeLimit.truncated", False)
        return observation, reward, done and not truncated, truncated, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
