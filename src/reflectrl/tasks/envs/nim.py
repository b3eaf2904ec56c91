"""Nim with one pile, against a perfect opponent. Whoever takes the last stick loses."""

import numpy as np
from gymnasium import spaces
from PIL import ImageDraw

from reflectrl.tasks.envs.base import GOAL, INK, Outcome, TableEnv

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
