"""A web under tension, unwound from a roll that is out of round. Its controller must remember a ripple's phase."""

import math

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

STEP_SECONDS = 0.02
BRAKE_GAIN, BRAKE_SECONDS, WEB_SECONDS = 4.0, 0.06, 0.1  # N of tension for each N m, and two lags


class Winder(gym.Env):
    observation_space = Box(0.0, 400.0, (2,), np.float64)
    action_space = Box(0.0, 60.0, dtype=np.float64)

    def __init__(self, turns_per_second: float = 2.0, noise: float = 1.0) -> None:
        self.turns_per_second, self.noise = turns_per_second, noise

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.setpoint, self.drag = self.np_random.uniform(100, 140), self.np_random.uniform(0, 30)
        self.ripple, self.angle = self.np_random.uniform(15, 35), self.np_random.uniform(0, math.tau)
        self.torque, self.tension = 25.0, 25.0 * BRAKE_GAIN + self.drag
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.angle += math.tau * self.turns_per_second * STEP_SECONDS
        settled = BRAKE_GAIN * self.torque + self.drag + self.ripple * math.sin(self.angle)
        self.tension += (settled - self.tension) * STEP_SECONDS / WEB_SECONDS
        self.torque += (float(action[0]) - self.torque) * STEP_SECONDS / BRAKE_SECONDS
        return self._observe(), -abs(self.tension - self.setpoint) / 10, False, False, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.tension + self.noise * self.np_random.standard_normal(), self.setpoint])
