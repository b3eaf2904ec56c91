"""A cooled, stirred tank in which an exothermic reaction uses up a reactant. docs/tutorial.md works through it.

The equations and constants are those of pcgym's `cstr` model. Time is in minutes.
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

STEP_MINUTES, SUBSTEPS = 26 / 60, 6
STEPS_PER_SETPOINT = 20
NOISE = 0.001  # of each sensor, as a share of its reading


class Reactor(gym.Env):
    observation_space = Box(np.float64([0, 250, 0.8]), np.float64([1, 600, 0.95]), dtype=np.float64)
    action_space = Box(295.0, 302.0, dtype=np.float64)

    def __init__(self, feed=350.0, feed_spread=1.5, heat_transfer=5e4):
        self.feed, self.feed_spread, self.heat_transfer = feed, feed_spread, heat_transfer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.feed_now = self.feed + self.np_random.uniform(-1, 1) * self.feed_spread
        self.setpoints = self.np_random.uniform(0.85, 0.90, 3).tolist()
        self.concentration, self.temperature, self.steps = 0.8, 330.0, 0
        return self._observe(), {}

    def step(self, action):
        jacket, minutes = float(action[0]), STEP_MINUTES / SUBSTEPS
        for _ in range(SUBSTEPS):  # the midpoint rule
            gain, warming = self._rates(self.concentration, self.temperature, jacket)
            halfway = self.concentration + gain * minutes / 2, self.temperature + warming * minutes / 2
            gain, warming = self._rates(*halfway, jacket)
            self.concentration += gain * minutes
            self.temperature += warming * minutes
        self.steps += 1
        return self._observe(), -1e3 * (self.concentration - self._setpoint()) ** 2, False, False, {}

    def _rates(self, concentration, temperature, jacket):
        reaction = 7.2e10 * math.exp(-8750 / temperature) * concentration
        cooling = self.heat_transfer * (temperature - jacket) / 23_900
        return 1 - concentration - reaction, self.feed_now - temperature + 5e4 / 239 * reaction - cooling

    def _setpoint(self):
        return self.setpoints[self.steps // STEPS_PER_SETPOINT % 3]

    def _observe(self):
        errors = 1 + NOISE * self.np_random.standard_normal(2)
        return np.array([self.concentration * errors[0], self.temperature * errors[1], self._setpoint()])
