"""A plant small enough to score by hand, for the tests of limits, scenarios and comparisons."""

import gymnasium as gym
import numpy as np

STEPS = 10
TASK = f"""
env = "{{path}}:Tank"
max_steps = {STEPS}
step_seconds = 60.0
observation_names = ["level", "level_setpoint"]
action_names = ["valve"]
"""
CONTROLLER = "GAIN = {gain}\n\n\ndef act(obs, memory):\n    return GAIN * (obs[1] - obs[0])\n"


class Tank(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, leak=0.0, trips=False, fails_every=0, jams=False):
        self.leak, self.trips, self.fails_every, self.jams = leak, trips, fails_every, jams

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.setpoint = 0.0, self.np_random.uniform(1, 3)
        self.doomed = self.fails_every and seed % self.fails_every == self.fails_every - 1
        return np.array([self.level, self.setpoint]), {}

    def step(self, action):
        if self.doomed and self.level:
            raise ArithmeticError("the solver diverged")
        self.level += (0 if self.jams else float(action[0])) - self.leak
        tripped = self.trips and abs(action[0]) > 0.2
        reward = -abs(self.level - self.setpoint) - self.trips
        return np.array([self.level, self.setpoint]), reward, tripped, False, {"flow": abs(float(action[0]))}


def by_hand(act, seed, **kwargs):
    """An episode's return, and its levels after each step."""
    tank, total, levels = Tank(**kwargs), 0.0, []
    observation, _ = tank.reset(seed=seed)
    for _ in range(STEPS):
        observation, reward, *_ = tank.step(np.clip(np.ravel(act(observation)), -1, 1))
        total, levels = total + reward, [*levels, observation[0]]
    return total, levels


def proportional(gain):
    return lambda observation: gain * (observation[1] - observation[0])
