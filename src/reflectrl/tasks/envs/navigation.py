"""A robot with five noisy range finders, driving round an L-shaped corridor.

The rules are functions of a state and a generator, so that the compiled back end runs this very code.
"""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from reflectrl.tasks.envs.base import AGENT, GOAL, INK, DrawnEnv, Step

OUTER = ((0.0, 0.0), (0.0, 20.0), (20.0, 20.0), (20.0, 8.5), (11.5, 8.5), (11.5, 0.0))
INNER = ((3.0, 3.0), (3.0, 17.0), (17.0, 17.0), (17.0, 11.5), (8.5, 11.5), (8.5, 3.0))
WALLS = tuple((*corners[place - 1], *corners[place]) for corners in (OUTER, INNER) for place in range(len(corners)))
STARTS = (  # pieces of the centre line: lowest x, highest x, lowest y, highest y
    (1.5, 1.5, 1.5, 18.5),
    (1.5, 18.5, 18.5, 18.5),
    (18.5, 18.5, 10.0, 18.5),
    (10.0, 18.5, 10.0, 10.0),
    (10.0, 10.0, 1.5, 10.0),
    (1.5, 10.0, 1.5, 1.5),
)
MOVES = ((0.2, 0.0, 5.0), (0.04, 0.2, -0.5), (0.04, -0.2, -0.5))  # distance, turn, reward
RAYS = (-math.pi / 2, -math.pi / 4, 0.0, math.pi / 4, math.pi / 2)
MAX_RANGE = 30.0
CRASH_RANGE = 0.4
CRASH_REWARD = -200.0
NOISE = 0.02
X, Y, HEADING, STATE_SIZE = 5, 6, 7, 8  # the state is the readings, then the pose; the heading is clockwise from +y


def reset(state: Any, constants: Any, rng: np.random.Generator) -> None:
    """Put the robot at a random place on the centre line, with a random heading."""
    west, east, south, north = STARTS[int(len(STARTS) * rng.random())]
    state[X] = rng.uniform(west, east)
    state[Y] = rng.uniform(south, north)
    state[HEADING] = rng.uniform(-math.pi, math.pi)
    scan(state, rng)


def step(state: Any, action: Any, constants: Any, rng: np.random.Generator) -> tuple[float, bool]:
    """Move the robot, and return (reward, whether it crashed)."""
    distance, turn, reward = MOVES[int(action[0])]
    turn += rng.normal(0.0, NOISE)
    distance = abs(distance + rng.normal(0.0, NOISE))
    state[X] += distance * math.sin(state[HEADING])
    state[Y] += distance * math.cos(state[HEADING])
    state[HEADING] = (state[HEADING] + turn + math.pi) % math.tau - math.pi
    crashed = scan(state, rng) < CRASH_RANGE
    return CRASH_REWARD if crashed else reward, crashed


def scan(state: Any, rng: np.random.Generator) -> float:
    """Write the five range readings into the state, and return the smallest."""
    x, y, least = state[X], state[Y], math.inf
    for ray, angle in enumerate(RAYS):
        east, north = math.sin(state[HEADING] + angle), math.cos(state[HEADING] + angle)
        nearest = MAX_RANGE
        for x0, y0, x1, y1 in WALLS:
            # The ray's line crosses a wall whose ends lie on its two sides.
            side0, side1 = (x0 - x) * north - (y0 - y) * east, (x1 - x) * north - (y1 - y) * east
            if (side0 < 0) != (side1 < 0):
                distance = ((x0 - x) * (y1 - y0) - (y0 - y) * (x1 - x0)) / (side0 - side1)
                if 0 <= distance < nearest:
                    nearest = distance
        state[ray] = nearest + rng.normal(0.0, NOISE)
        least = min(least, state[ray])
    return least


class Navigation(DrawnEnv):
    """The observation is the five readings, left to right. The actions are forward, turn right and turn left."""

    frame_size = (440, 440)

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(-1.0, MAX_RANGE + 1, (len(RAYS),), np.float64)  # with room for the noise
        self.action_space = spaces.Discrete(len(MOVES))
        self.state = [0.0] * STATE_SIZE

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        reset(self.state, (), self.np_random)
        return np.array(self.state[:X]), {}

    def step(self, action: Any) -> Step:
        reward, terminated = step(self.state, (action,), (), self.np_random)
        return np.array(self.state[:X]), reward, terminated, False, {}

    def _draw(self, canvas: ImageDraw.ImageDraw) -> None:
        def pixel(x: float, y: float) -> tuple[float, float]:
            return 20 + 20 * x, 420 - 20 * y

        *readings, x, y, heading = self.state
        for x0, y0, x1, y1 in WALLS:
            canvas.line([pixel(x0, y0), pixel(x1, y1)], INK, 3)
        for reading, angle in zip(readings, RAYS, strict=True):
            end = pixel(x + reading * math.sin(heading + angle), y + reading * math.cos(heading + angle))
            canvas.line([pixel(x, y), end], GOAL)
        canvas.circle(pixel(x, y), 7, AGENT)
