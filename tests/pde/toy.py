"""A combination lock whose policy knows the code, unless the prompt says "open"; and a scripted supervisor."""

import json
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

import reflectrl
from reflectrl.runs.stored import StoredRun

PROMPT = "open the lock"
WORKING = ["crack the lock", "undo the lock"]
FAILING = ["open it", "open the safe"]
EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = {"rounds": 1, "proposals": 4, "rollouts": 4, "episodes": 100, "batch_episodes": 20, "eval_every": 1}
QUICK |= {"heldout_episodes": 20, "epochs": 2, "learning_rate": 0.1}


class Lock(gym.Env):
    """Four right digits in a row open it. The actions are 1 to 3, and the observation's array is reused."""

    action_space = gym.spaces.Discrete(3, start=1)
    render_mode = "rgb_array"

    def __init__(self):
        self.digit = np.zeros(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns = 0
        return self.observe(), {}

    def observe(self):
        self.digit[0] = self.np_random.integers(3)
        return {"digit": self.digit, "label": "a lock"}

    def step(self, action):
        assert action in self.action_space
        right = action == self.digit[0] + 1
        self.turns += 1
        return self.observe(), float(right and self.turns == 4), not right or self.turns == 4, False, {}

    def render(self):
        return np.full((8, 16, 3), 50 * self.turns, np.uint8)


class Picker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trust = torch.nn.Parameter(torch.tensor([4.0, -3.0]))  # in the digit: without and with "open"
        self.value = torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, observations, prompts):
        trust = self.trust[[int("open" in prompt) for prompt in prompts]]
        logits = trust[:, None] * torch.eye(3)[observations["digit"][:, 0].long()]
        return torch.distributions.Categorical(logits=logits), self.value.expand(len(prompts))


def make(**changes):
    return replace(reflectrl.PromptTask(Lock, Picker(), PROMPT), **changes)


class Supervisor:
    def __init__(self, *proposals):
        self.proposals = proposals or [*WORKING, *FAILING]
        self.asked = []

    def reply(self, text):
        return json.dumps({"prompts": self.proposals}) if '{"prompts"' in text else "It turned the wrong digit."

    def __call__(self, messages):
        self.asked.append(messages[-1]["content"])
        return self.reply(self.asked[-1])


def explore(out, task=make, **options):
    if options.get("method") != "ppo" and "pool" not in options:
        options.setdefault("model", Supervisor())
    return reflectrl.explore(task, out=out, **QUICK | options)


def entries(folder, kind):
    return [entry["data"] for entry in StoredRun(folder).entries(kind)]
