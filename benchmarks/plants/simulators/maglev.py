"""A ball under an electromagnet. It is unstable, and its controller must work out a speed from a noisy position."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

STEP_SECONDS, SUBSTEPS = 0.004, 4
STEPS_PER_SETPOINT = 70
GRAVITY = 9810.0  # mm/s^2
PULL = 0.02 * GRAVITY * (14 / 0.8) ** 2  # 0.8 A holds 20 g at a gap of 10 mm
CORE_DEPTH = 4.0  # mm from the magnet's face to where its pull seems to come from


class Maglev(gym.Env):
    observation_space = Box(0.0, 25.0, (2,), np.float64)
    action_space = Box(0.0, 2.0, dtype=np.float64)

    def __init__(self, mass: float = 0.02, coil_seconds: float = 0.003, noise: float = 0.02) -> None:
        self.mass, self.coil_seconds, self.noise = mass, coil_seconds, noise

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.ball = self.mass * self.np_random.uniform(0.8, 1.2)
        self.setpoints = self.np_random.uniform(8.5, 11.5, 3).tolist()
        self.gap, self.speed, self.current, self.steps = self.np_random.uniform(9, 11), 0.0, 0.8, 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        asked, seconds = float(action[0]), STEP_SECONDS / SUBSTEPS
        for _ in range(SUBSTEPS):
            self.current += (asked - self.current) * seconds / self.coil_seconds
            self.speed += (GRAVITY - PULL / self.ball * (self.current / (self.gap + CORE_DEPTH)) ** 2) * seconds
            self.gap = max(self.gap + self.speed * seconds, 0.0)
        reward = max(1 - abs(self.gap - self._setpoint()) / 2, 0.0)
        self.steps += 1
        return self._observe(), reward, not 3 < self.gap < 20, False, {}

    def _setpoint(self) -> float:
        return self.setpoints[self.steps // STEPS_PER_SETPOINT % 3]

    def _observe(self) -> np.ndarray:
        return np.array([self.gap + self.noise * self.np_random.standard_normal(), self._setpoint()])
