"""Your own simulator: an oven that must reach and hold a temperature. See oven.toml for how to run it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ROOM = 293.0  # kelvin


class Oven(gym.Env):
    observation_space = spaces.Dict(air=spaces.Box(0, 2000), element=spaces.Box(0, 2000), setpoint=spaces.Box(400, 500))
    action_space = spaces.Box(0, 3000)  # watts

    def __init__(self, seconds_per_step=10.0):
        self.seconds_per_step = seconds_per_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.air = self.element = ROOM
        self.setpoint = self.np_random.uniform(400, 500)
        return self._observe(), {}

    def step(self, action):
        into_air = 15 * (self.element - self.air)
        self.element += self.seconds_per_step * (float(action[0]) - into_air) / 1000
        self.air += self.seconds_per_step * (into_air - 4 * (self.air - ROOM)) / 1500
        return self._observe(), -abs(self.air - self.setpoint) / 100, False, False, {}

    def _observe(self):
        return {name: np.float32([getattr(self, name)]) for name in self.observation_space}
