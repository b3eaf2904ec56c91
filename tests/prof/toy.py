"""A point on a line that should be brought to zero, and a model that answers from a script."""

import gymnasium as gym
import numpy as np

STEPS = 20
GOAL = "Bring the point to zero. obs[0] is its position, and obs[1] is noise."
GOOD = "def reward(obs, action, next_obs):\n    return -1.0 * abs(next_obs[0])\n"
POOR = "def reward(obs, action, next_obs):\n    return next_obs[0] ** 2\n"


class Point(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.choice([-2.0, 2.0]), 0
        return self._observe(), {}

    def step(self, action):
        self.position += 0.3 * float(np.clip(action[0], -1, 1))
        self.steps += 1
        return self._observe(), -abs(self.position), False, self.steps == STEPS, {}

    def _observe(self):
        return np.array([self.position, self.np_random.normal()])


class SteppedPoint(Point):
    action_space = gym.spaces.Discrete(3, start=-1)

    def step(self, action):
        return super().step([action])


def episodes(gains, noise, generator):
    """One episode of a noisy proportional controller for each gain."""
    env, rows = Point(), []
    for gain in gains:
        obs, _ = env.reset(seed=int(generator.integers(2**31)))
        for _ in range(STEPS):
            action = np.clip([-3 * gain * obs[0] / (1 + abs(obs[0])) + noise * generator.normal()], -1, 1)
            following, reward, terminal, timeout, _ = env.step(action)
            rows.append((obs, action, following, reward, terminal, timeout))
            obs = following
    keys = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")
    return dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))


class Script:
    """Gives its replies in turn, and then the last one again. An exception among them is raised."""

    def __init__(self, *replies):
        self.replies, self.prompts = replies, []

    def __call__(self, messages):
        self.prompts.append("\n".join(message["content"] for message in messages))
        reply = self.replies[min(len(self.prompts), len(self.replies)) - 1]
        if isinstance(reply, BaseException):
            raise reply
        return reply
