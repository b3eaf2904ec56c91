"""A simulator that takes 100 microseconds of processor time a step. As a script, it prints a plain loop's rate."""

import time

import gymnasium as gym
import numpy as np

STEPS = 200


class Busy(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (4,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 4)
        return self.state, {}

    def step(self, action):
        end = time.process_time() + 100e-6
        while time.process_time() < end:
            pass
        return self.state, 1.0, False, False, {}


if __name__ == "__main__":
    env, weights, episodes, start = Busy(), np.zeros((4, 1)), 50, time.process_time()
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        for _ in range(STEPS):
            observation, *_ = env.step(np.clip(observation @ weights, -1, 1))
    print(episodes * STEPS / (time.process_time() - start))
