"""Maze and Nim, the two built-in environments that follow a transition table.

The maze is fixed, and is walked from the top left to the bottom right. Nim has one pile and a perfect opponent, and
whoever takes the last stick loses.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from reflectrl.tasks.envs.base import AGENT, GOAL, INK, Outcome, Step, TableEnv

MOVES = {"N": (0, -1), "S": (0, 1), "E": (1, 0), "W": (-1, 0)}  # in the order of the actions
OPEN_SIDES = {  # the open sides of each cell, row by row
    3: "SE EW SW / NS E NW / NE EW W",
    5: "E SEW SW E SW / S NS NS SE NSW / NE NW NS NS NS / SE SW NS NS NS / N NE NEW NW N",
}


class Maze(TableEnv):
    """The observation is (x, y), x growing east and y south. The actions are north, south, east and west."""

    horizon = 200  # as in the original, this step is a truncation even if it reaches the goal

    def __init__(self, size: int = 3, render_mode: str | None = None) -> None:
        if size not in OPEN_SIDES:
            raise ValueError(f"size must be {' or '.join(map(str, OPEN_SIDES))}, not {size!r}")
        super().__init__(render_mode)
        self.size = size
        self.open_sides = OPEN_SIDES[size].replace("/", "").split()
        self.observation_space = spaces.MultiDiscrete([size, size])
        self.action_space = spaces.Discrete(len(MOVES))
        self.P = {
            cell: {action: [self._move(cell, side)] for action, side in enumerate(MOVES)} for cell in range(size**2)
        }
        self.initial_state_distrib = np.eye(size**2)[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return super().reset(seed=seed)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, _, info = super().step(action)
        self._steps += 1
        truncated = self._steps >= self.horizon
        return observation, reward, terminated and not truncated, truncated, info

    def _move(self, cell: int, side: str) -> Outcome:
        east, south = MOVES[side] if side in self.open_sides[cell] else (0, 0)
        reached = cell + east + south * self.size
        at_goal = reached == self.size**2 - 1
        return 1.0, reached, 1.0 if at_goal else -0.1 / self.size**2, at_goal

    def _observe(self) -> np.ndarray:
        return np.array([self.s % self.size, self.s // self.size])

    def _draw(self, canvas: ImageDraw.ImageDraw) -> None:
        width = self.frame_size[0] / self.size
        half = width / 2
        centres = [(width * x + half, width * y + half) for y in range(self.size) for x in range(self.size)]
        for (x, y), open_sides in zip(centres, self.open_sides, strict=True):
            for side, (east, south) in MOVES.items():
                if side not in open_sides:
                    ends = [(x + half * (east or end), y + half * (south or end)) for end in (-1, 1)]
                    canvas.line(ends, INK, 7)
        canvas.circle(centres[-1], width / 3, GOAL)
        canvas.circle(centres[self.s], width / 5, AGENT)


PILE = 10
MOST = 3  # the most sticks in one move


def outcomes(pile: int, taken: int) -> list[Outcome]:
    """Return the outcomes of a move and the reply. The opponent leaves 1, 5 or 9 if it can, else plays at random."""
    if not 1 <= taken <= min(MOST, pile):
        return [(1.0, pile, -1.0, True)]
    left = pile - taken
    if left == 0:
        return [(1.0, 0, -1.0, True)]
    winning_reply = (left - 1) % (MOST + 1)
    replies = [winning_reply] if winning_reply else range(1, min(MOST, left) + 1)
    return [(1 / len(replies), left - reply, float(reply == left), reply == left) for reply in replies]


class Nim(TableEnv):
    """The observation is the size of the pile, and the action is the number of sticks taken."""

    frame_size = (440, 160)

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Discrete(PILE + 1)
        self.action_space = spaces.Discrete(MOST, start=1)
        self.P = {pile: {taken: outcomes(pile, taken) for taken in range(1, MOST + 1)} for pile in range(PILE + 1)}
        self.initial_state_distrib = np.eye(PILE + 1)[PILE]

    def _outcomes(self, action: int) -> list[Outcome]:
        return outcomes(self.s, action)  # a move outside the action space loses too

    def _draw(self, canvas: ImageDraw.ImageDraw) -> None:
        for stick in range(self.s):
            x = 40 * (stick + 1)
            canvas.line([(x, 35), (x, 135)], INK, 6)
            canvas.circle((x, 32), 8, GOAL)
