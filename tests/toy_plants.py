"""Small plants that need memory or a schedule, with unnamed observations, for the tests of program search."""

import math

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from reflectrl.rollouts.episodes import Trajectory


class Plant(gym.Env):
    STEPS = 40
    observation_space = Box(-np.inf, np.inf, (3,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin(self.np_random.uniform)
        return np.array(self.observe(), float), {}

    def step(self, action):
        reward = self.advance(np.ravel(action)[0].item())
        self.time += 1
        return np.array(self.observe(), float), reward, False, self.time == self.STEPS, {}


class Pipe(Plant):
    """A heater in kelvin, with a dead time and an unmeasured load. It shows the set point, noise, and the outlet."""

    DELAY = 3
    action_space = Box(0, 10, (1,), np.float64)

    def begin(self, uniform):
        self.outlet, self.setpoint, self.load = 330.0, uniform(326, 334), uniform(-4, 4)
        self.on_the_way = [5.0] * self.DELAY

    def observe(self):
        return self.setpoint, self.np_random.normal(), self.outlet

    def advance(self, power):
        self.on_the_way.append(power)
        self.outlet += (320 + self.load + 2 * self.on_the_way.pop(0) - self.outlet) / 4
        return -abs(self.outlet - self.setpoint)


class Store(Plant):
    """Buys and sells at a price that comes round every 12 steps. It shows its charge, noise, and the hour."""

    action_space = Box(-1, 1, (1,), np.float64)

    def begin(self, uniform):
        self.charge = 0.0

    def observe(self):
        return self.charge, self.np_random.normal(), self.time % 12

    def advance(self, power):
        bought = min(max(power, -self.charge), 3 - self.charge)
        self.charge += bought
        return -bought * (2 + math.sin(2 * math.pi * (self.time - 5) / 12))


class Chain(Plant):
    """A shop whose orders take two days. It shows its stock and what is on the way."""

    DEMAND = 10
    action_space = Box(0, 30, (1,), np.float64)

    def begin(self, uniform):
        self.places = [20.0, 0.0, 0.0]

    def observe(self):
        return self.places

    def advance(self, order):
        stock, due, later = self.places
        self.places = [stock + due - self.np_random.poisson(self.DEMAND), later, order]
        return -max(0.2 * self.places[0], -self.places[0])


class Thermostat(Plant):
    """Off (0), heating (1) or cooling (2). It shows the room, the set point and the weather."""

    action_space = Discrete(3)

    def begin(self, uniform):
        self.room, self.setpoint, self.weather = uniform(15, 25), uniform(18, 22), uniform(5, 35)

    def observe(self):
        return self.room, self.setpoint, self.weather

    def advance(self, choice):
        self.room += (self.weather - self.room) / 50 + (0, 0.5, -0.5)[choice]
        return -((self.room - self.setpoint) ** 2)


def play(plant, policy, seed):
    observations, actions, rewards, memory = [plant.reset(seed=seed)[0]], [], [], {}
    for _ in range(plant.STEPS):
        actions.append(policy.step(memory, observations[-1]))
        observation, reward, *_ = plant.step(policy.form.action.element(actions[-1]))
        observations.append(observation)
        rewards.append(reward)
    return Trajectory(np.array(observations), np.array(actions), np.array(rewards), False)
