"""Base classes of the built-in environments: one that renders frames, and one that steps by a transition table."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.utils import categorical_sample
from PIL import Image, ImageDraw

PAPER, INK, AGENT, GOAL = "#f7f5f0", "#30343f", "#2a6fdb", "#e07a1f"

Outcome = tuple[float, int, float, bool]  # probability, next state, reward, terminated
Step = tuple[Any, float, bool, bool, dict[str, Any]]


class DrawnEnv(gym.Env[Any, Any]):
    """An environment that renders RGB frames with Pillow. A subclass implements `_draw`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    frame_size = (400, 400)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        frame = Image.new("RGB", self.frame_size, PAPER)
        self._draw(ImageDraw.Draw(frame))
        return np.array(frame)

    def _draw(self, canvas: ImageDraw.ImageDraw) -> None:
        raise NotImplementedError


class TableEnv(DrawnEnv):
    """An environment that follows the transition table `P`, with the attributes and draws of Gymnasium's toy text."""

    metadata = DrawnEnv.metadata | {"render_fps": 2}
    P: dict[int, dict[int, list[Outcome]]]
    initial_state_distrib: np.ndarray
    s: int

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.s = int(categorical_sample(self.initial_state_distrib, self.np_random))
        return self._observe(), {}

    def step(self, action: Any) -> Step:
        outcomes = self._outcomes(int(action))
        _, self.s, reward, terminated = outcomes[categorical_sample([each[0] for each in outcomes], self.np_random)]
        return self._observe(), reward, terminated, False, {}

    def _outcomes(self, action: int) -> list[Outcome]:
        return self.P[self.s][action]

    def _observe(self) -> Any:
        return self.s
