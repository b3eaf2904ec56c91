"""pcgym's stirred reactor, with set points and a feed temperature drawn from each episode's seed.

pcgym builds a new integrator at every step. Here its model and its solver (CVODES) are put together once, which gives
the same states in a third of the time.
"""

import warnings

import casadi
import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

with warnings.catch_warnings(action="ignore"):
    from pcgym.model_classes import cstr

STEP_MINUTES = 26 / 60
STEPS_PER_SETPOINT = 20
NOISE = 0.001


class Reactor(gym.Env):
    observation_space = Box(np.float64([0, 250, 0.8]), np.float64([1, 600, 0.95]), dtype=np.float64)
    action_space = Box(295.0, 302.0, dtype=np.float64)

    def __init__(self, feed: float = 350.0, feed_spread: float = 1.5, heat_transfer: float = 5e4) -> None:
        self.feed, self.feed_spread = feed, feed_spread
        state, inputs = casadi.SX.sym("state", 2), casadi.SX.sym("inputs", 3)
        with warnings.catch_warnings(action="ignore"):
            rates = casadi.vertcat(*cstr(UA=heat_transfer, int_method="casadi")(state, inputs))
        self.advance = casadi.integrator("advance", "cvodes", {"x": state, "p": inputs, "ode": rates}, 0, STEP_MINUTES)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.feed_now = self.feed + self.np_random.uniform(-1, 1) * self.feed_spread
        self.setpoints = self.np_random.uniform(0.85, 0.90, 3)
        self.state, self.steps = np.array([0.8, 330.0]), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.state = np.array(self.advance(x0=self.state, p=[action[0], self.feed_now, 1.0])["xf"].nonzeros())
        self.steps += 1
        observation = self._observe()
        return observation, -1e3 * (self.state[0] - observation[2]) ** 2, False, False, {"T": self.state[1]}

    def _observe(self) -> np.ndarray:
        measured = self.state * (1 + NOISE * self.np_random.standard_normal(2))
        return np.append(measured, self.setpoints[self.steps // STEPS_PER_SETPOINT % 3])
