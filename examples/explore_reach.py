"""Your own environment and torch policy, with continuous actions.

    reflectrl explore examples/explore_reach.py:make --rounds 1 --episodes 1000 --learning-rate 0.01

A hand on a table must reach a button. The policy's weakness is constructed: the word "press" makes it back away.
"""

import re
import zlib

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import reflectrl

PROMPT = "press the red button"
VOCABULARY = 1024


class Table(gym.Env):
    observation_space = gym.spaces.Box(-2, 2, (2,), np.float32)  # the button, seen from the hand
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.hand, self.button = np.zeros(2), 0.7 * np.array([np.cos(angle), np.sin(angle)])
        return self.observe(), {}

    def step(self, action):
        self.hand = np.clip(self.hand + 0.15 * action, -1, 1)
        pressed = bool(np.linalg.norm(self.button - self.hand) < 0.15)
        return self.observe(), float(pressed), pressed, False, {}

    def observe(self):
        return (self.button - self.hand).astype(np.float32)

    def render(self):
        frame = np.full((72, 72, 3), 230, np.uint8)
        for place, colour in ((self.button, (220, 30, 30)), (self.hand, (30, 60, 200))):
            x, y = (32 * (place + 1)).astype(int)
            frame[y : y + 8, x : x + 8] = colour
        return frame


def word_numbers(prompt):
    return [zlib.crc32(word.encode()) % VOCABULARY for word in re.findall(r"\w+", prompt.lower())]


class Policy(nn.Module):
    """Heads for the button, or away from it, as the prompt's words add up."""

    def __init__(self):
        super().__init__()
        self.pull = nn.Parameter(torch.zeros(VOCABULARY))
        self.pull.data[word_numbers("press")] = -2.0

    def forward(self, observations, prompts):
        pull = {prompt: torch.tanh(1 + self.pull[word_numbers(prompt)].sum()) for prompt in dict.fromkeys(prompts)}
        heading = torch.stack([pull[prompt] for prompt in prompts])[:, None] * nn.functional.normalize(observations)
        return torch.distributions.Normal(heading, 0.5)  # with a critic, return (distribution, values)


def make():
    return reflectrl.PromptTask(
        env=Table,
        policy=Policy(),
        prompt=PROMPT,
        description="The robot's hand is the blue square, seen from above.",
        caption=lambda env: f"{np.linalg.norm(env.observe()):.1f} m from the button",
        max_steps=12,
    )
