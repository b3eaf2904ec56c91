"""Three small tasks whose declared spaces mislead a search."""

import gymnasium as gym
import numpy as np


class NoBounds(gym.Env):
    """Bring a point in the plane to the origin in 30 steps. The action is a velocity, and has no bounds."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(-2, 2, 2), 0
        return self.position, {}

    def step(self, action):
        self.position, self.steps = self.position + 0.3 * action, self.steps + 1
        return self.position, -float(np.abs(self.position).sum()), False, self.steps == 30, {}


class WideBounds(NoBounds):
    """The same, with bounds that are ten thousand times too wide."""

    action_space = gym.spaces.Box(-1e4, 1e4, (2,))


class SpareSensors(gym.Env):
    """Bring four levels to zero in 50 steps. The other 96 readings drift, and have no bearing on them."""

    observation_space = gym.spaces.Box(-50, 50, (100,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.readings, self.steps = self.np_random.uniform(-1, 1, 100), 0
        return self.readings, {}

    def step(self, action):
        self.readings = self.readings + np.r_[0.1 * action, self.np_random.normal(0, 0.02, 96)]
        self.steps += 1
        return self.readings, -float(np.square(self.readings[:4]).sum()), False, self.steps == 50, {}
