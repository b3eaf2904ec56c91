"""Small environments and scripted models that several test files use."""

import json
import random
import re

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Setpoint(gym.Env):
    """Drive a value to `centre`, in units of `unit`, with a force in units of `force`."""

    def __init__(self, unit=1.0, centre=0.0, force=1.0):
        self.unit, self.centre, self.force = unit, centre, force
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = spaces.Box(-force, force, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.error, self.time = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def step(self, action):
        self.error += 0.5 * float(action[0]) / self.force
        self.time += 1
        return self.observe(), -abs(self.error), False, self.time >= 8, {}

    def observe(self):
        return np.array([self.centre + self.unit * self.error])


class Valley(Setpoint):
    """The best action is the observation's absolute value, which no linear policy gives."""

    def step(self, action):
        reward = -abs(action[0] / self.force - abs(self.error))
        self.error, self.time = self.np_random.uniform(-1, 1), self.time + 1
        return self.observe(), reward, False, self.time >= 4, {}


class Copycat(gym.Env):
    """Pays 1 for an action of minus the observation; both spaces have an offset."""

    observation_space = spaces.Discrete(3, start=-1)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = int(self.np_random.integers(-1, 2)), 0
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self.state = float(action == -self.state), int(self.np_random.integers(-1, 2))
        self.time += 1
        return self.state, reward, False, self.time >= 5, {}


def prompt_of(messages):
    return messages[-1]["content"]


def size_asked(prompt):
    return int(re.search(r"exactly (\d+)", prompt)[1])


def reply(params, reason="scripted"):
    return json.dumps({"params": list(params), "reason": reason})


def guesser(messages):
    """A useless model. Its reply depends only on the prompt, so that it resumes exactly."""
    prompt = prompt_of(messages)
    draw = random.Random(prompt)
    if choices := re.search(r"each from (-?\d+) to (-?\d+)", prompt):
        return reply(draw.randint(int(choices[1]), int(choices[2])) for _ in range(size_asked(prompt)))
    return reply(round(draw.uniform(-6, 6), 1) for _ in range(size_asked(prompt)))


def hill_climber(messages):
    """Reads the scored vectors in the prompt and perturbs the best: it learns only if the history is right."""
    prompt = prompt_of(messages)
    draw = random.Random(prompt)
    lines = re.findall(r"^(\[.*\]) -> (-?[\d.e+]+)$", prompt, re.MULTILINE)
    best = json.loads(max(lines, key=lambda line: float(line[1]))[0]) if lines else [0] * size_asked(prompt)
    return reply(round(value + draw.gauss(0, 1), 1) for value in best)


GOOD_CARTPOLE = [0, 0.1, 0, 0.5, 0, 5, 0, 1.5, 0, 0]
