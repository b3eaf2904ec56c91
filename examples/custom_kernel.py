"""Give your own environment a compiled kernel, and its episodes run as machine code.

    python examples/custom_kernel.py
    reflectrl search examples/custom_kernel.py:Tank --max-steps 200 --model none

The rules are written once, as two functions on a vector. The environment calls them from Python, and
`register_kernel` hands them to Numba, so they may use only what Numba supports: numbers, arrays, `math` and `rng`.
"""

import math

import gymnasium as gym
import numpy as np

import reflectrl

ERROR, SETPOINT = 0, 1  # the state begins with the observation; here that is all of it


def reset(state, constants, rng):
    state[SETPOINT] = rng.uniform(0.5, 1.5)
    state[ERROR] = rng.uniform(0.0, 2.0) - state[SETPOINT]


def step(state, action, constants, rng):
    level = state[SETPOINT] + state[ERROR]
    level += 0.1 * (action[0] - constants[0] * math.sqrt(level)) + rng.normal(0.0, 0.005)
    state[ERROR] = max(level, 0.0) - state[SETPOINT]
    overflowed = level > 3.0
    return -500.0 if overflowed else -abs(state[ERROR]), overflowed


class Tank(gym.Env):
    """A pump must hold the level of a leaking tank at a set point."""

    observation_space = gym.spaces.Box(-4.0, 4.0, (2,), np.float64)
    action_space = gym.spaces.Box(0.0, 1.0, (1,), np.float64)

    def __init__(self, leak=0.5):
        self.constants = [leak]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(2)
        reset(self.state, self.constants, self.np_random)
        return self.state.copy(), {}

    def step(self, action):
        reward, terminated = step(self.state, action, self.constants, self.np_random)
        return self.state.copy(), reward, terminated, False, {}


reflectrl.register_kernel(Tank, reset=reset, step=step, state_size=2, constants=lambda tank: tank.constants)

if __name__ == "__main__":
    summary = reflectrl.search(Tank, model="none", max_steps=200, episodes=20_000).summary
    print(f"{summary['steps']:,} steps on the {summary['backend']} back end")
    print(f"held-out return: {summary['heldout_return']:.2f}")
