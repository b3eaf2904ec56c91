"""A water heater at the far end of a pipe. Its controller must remember a load, and what is still in the pipe."""

from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

STEPS_PER_SETPOINT = 50
HEAT_CAPACITY = 4.18  # kJ/(kg K)


class Heater(gym.Env):
    observation_space = Box(0.0, 100.0, (2,), np.float64)
    action_space = Box(0.0, 30.0, dtype=np.float64)

    def __init__(self, delay_steps: int = 6, lag_steps: float = 8.0, flow: float = 0.1, noise: float = 0.1) -> None:
        self.delay_steps, self.lag_steps, self.flow, self.noise = delay_steps, lag_steps, flow, noise

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.mains, self.jump = self.np_random.uniform(5, 20), self.np_random.uniform(-5, 5)
        self.jump_at = int(self.np_random.integers(20, 130))
        self.setpoints = self.np_random.uniform(35, 55, 3).tolist()
        self.pipe = deque([self.mains] * (self.delay_steps + 1), self.delay_steps + 1)  # the tap comes first
        self.steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        mains = self.mains + self.jump * (self.steps >= self.jump_at)
        settled = mains + float(action[0]) / (self.flow * HEAT_CAPACITY)
        self.pipe.append(self.pipe[-1] + (settled - self.pipe[-1]) / self.lag_steps)
        cost = abs(self.pipe[0] - self._setpoint()) / 10
        self.steps += 1
        return self._observe(), -cost, False, False, {}

    def _setpoint(self) -> float:
        return self.setpoints[self.steps // STEPS_PER_SETPOINT % 3]

    def _observe(self) -> np.ndarray:
        return np.array([self.pipe[0] + self.noise * self.np_random.standard_normal(), self._setpoint()])
