"""A cold store with an on-off compressor that wears at each start. Its controller must remember a mode."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

LEAK = 0.008  # of the difference to the outside, each minute
COIL_MINUTES = 4.0
DOOR_CHANCE, DOOR_MINUTES, DOOR_LEAK = 0.015, 4, 0.012


class ColdStore(gym.Env):
    observation_space = Box(-30.0, 40.0, (2,), np.float64)
    action_space = Discrete(2)

    def __init__(
        self, outside: float = 22.0, cooling: float = 0.4, start_cost: float = 3.0, noise: float = 0.15
    ) -> None:
        self.outside, self.cooling, self.start_cost, self.noise = outside, cooling, start_cost, noise

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.outside_now = self.outside + self.np_random.uniform(-4, 4)
        self.setpoint = self.np_random.uniform(2, 5)
        self.temperature = self.setpoint + self.np_random.uniform(-1, 1)
        self.coil, self.running, self.door_minutes = 0.0, 0, 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        started, self.running = int(action) > self.running, int(action)
        self.door_minutes = DOOR_MINUTES if self.np_random.random() < DOOR_CHANCE else max(self.door_minutes - 1, 0)
        self.coil += (self.running * self.cooling - self.coil) / COIL_MINUTES
        leak = LEAK + DOOR_LEAK * (self.door_minutes > 0)
        self.temperature += leak * (self.outside_now - self.temperature) - self.coil
        cost = (self.temperature - self.setpoint) ** 2 / 10 + self.start_cost * started
        return self._observe(), -cost, False, False, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.temperature + self.noise * self.np_random.standard_normal(), self.setpoint])
