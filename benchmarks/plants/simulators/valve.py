"""A flow loop whose valve has play in its linkage. Its controller must remember which way it last moved."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

STEPS_PER_SETPOINT = 30
FLOW_SECONDS = 3.0


class Valve(gym.Env):
    observation_space = Box(0.0, 120.0, (2,), np.float64)
    action_space = Box(0.0, 100.0, dtype=np.float64)

    def __init__(self, play: float = 8.0, noise: float = 0.2) -> None:
        self.play, self.noise = play, noise

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.capacity = self.np_random.uniform(0.8, 1.2)  # flow for each percent, as the pressure has it
        self.setpoints = (45 + np.cumsum(self.np_random.uniform(-8, 8, 5))).tolist()
        self.opening, self.steps = 45.0, 0
        self.flow = self.measured = self.capacity * self.opening
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        command = float(action[0])
        self.opening = min(max(self.opening, command - self.play / 2), command + self.play / 2)
        self.measured = self.flow  # the meter is a step late
        self.flow += (self.capacity * self.opening - self.flow) / FLOW_SECONDS
        cost = abs(self.flow - self._setpoint()) / 10
        self.steps += 1
        return self._observe(), -cost, False, False, {}

    def _setpoint(self) -> float:
        return self.setpoints[self.steps // STEPS_PER_SETPOINT % 5]

    def _observe(self) -> np.ndarray:
        return np.array([self.measured + self.noise * self.np_random.standard_normal(), self._setpoint()])
