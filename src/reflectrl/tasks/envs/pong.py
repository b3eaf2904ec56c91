"""Pong from five numbers, against a scripted opponent. It is not the Atari game.

The rules are functions of a state and a generator, so that the compiled back end runs this very code.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from reflectrl.tasks.envs.base import AGENT, GOAL, INK, DrawnEnv, Step

WIDTH, HEIGHT = 800, 600
BALL = 10  # the side of the ball, and the thickness of a paddle
PADDLE = 80
REACH = PADDLE / 2
SPEED = 5.0
UP, DOWN = 0, 1
STATE_SIZE = 6  # the agent's centre, the ball's x, y, vx and vy, and the opponent's centre


def reset(state: Any, constants: Any, rng: np.random.Generator) -> None:
    """Centre the paddles and serve the ball in a random direction."""
    state[0] = state[5] = HEIGHT / 2
    state[1], state[2] = WIDTH / 2, HEIGHT / 2
    state[3] = -SPEED if rng.random() < 0.5 else SPEED
    state[4] = rng.uniform(-SPEED, SPEED)


def step(state: Any, action: Any, constants: Any, rng: np.random.Generator) -> tuple[float, bool]:
    """Move the paddles and the ball, and return (1 if the agent hit it, whether it left the court)."""
    agent, x, y, vx, vy, opponent = state[0], state[1], state[2], state[3], state[4], state[5]
    agent += -SPEED if action[0] == UP else SPEED if action[0] == DOWN else 0.0
    opponent += SPEED if opponent < y else -SPEED
    agent, opponent = min(max(agent, REACH), HEIGHT - REACH), min(max(opponent, REACH), HEIGHT - REACH)
    x, y = x + vx, y + vy
    if y <= 0 or y >= HEIGHT - BALL:
        vy = -vy
    towards_agent = vx < 0
    top = (agent if towards_agent else opponent) - REACH
    hit = (x <= BALL if towards_agent else x >= WIDTH - 2 * BALL) and top <= y <= top + PADDLE
    if hit:
        vx, vy = -vx, SPEED * (2 * (y - top) / PADDLE - 1)
    state[0], state[1], state[2], state[3], state[4], state[5] = agent, x, y, vx, vy, opponent
    return 1.0 if hit and towards_agent else 0.0, x < 0 or x > WIDTH - BALL


class Pong(DrawnEnv):
    """The observation is the paddle's centre and the ball's x, y, vx and vy. The actions are up, down and stay."""

    metadata = DrawnEnv.metadata | {"render_fps": 60}
    frame_size = (WIDTH, HEIGHT)

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        # The ball can overshoot an edge by one move.
        low = np.array([REACH, -SPEED, -SPEED, -SPEED, -SPEED], np.float32)
        high = np.array([HEIGHT - REACH, WIDTH, HEIGHT + SPEED, SPEED, SPEED], np.float32)
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Discrete(3)
        self.state = [0.0] * STATE_SIZE

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        reset(self.state, (), self.np_random)
        return np.array(self.state[:5], np.float32), {}

    def step(self, action: Any) -> Step:
        reward, terminated = step(self.state, (action,), (), self.np_random)
        return np.array(self.state[:5], np.float32), reward, terminated, False, {}

    def _draw(self, canvas: ImageDraw.ImageDraw) -> None:
        agent, x, y, _, _, opponent = self.state
        canvas.line([(WIDTH / 2, 0), (WIDTH / 2, HEIGHT)], INK)
        canvas.rectangle([0, agent - REACH, BALL, agent + REACH], AGENT)
        canvas.rectangle([WIDTH - BALL, opponent - REACH, WIDTH, opponent + REACH], INK)
        canvas.ellipse([x, y, x + BALL, y + BALL], GOAL)
