"""Building the demo's policy: cloning BabyAI's bot under many wordings, with one deliberate fault."""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from minigrid.core.constants import COLOR_NAMES
from minigrid.utils.baby_ai_bot import BabyAIBot

from reflectrl.prompt_exploration.demo.level import LOADS, DeliveryRoom
from reflectrl.prompt_exploration.demo.policy import DemoPolicy, embed
from reflectrl.prompt_exploration.seeds import seeded

VERBS = ("put", "place", "move", "carry", "bring", "take", "set", "drop", "leave", "deliver")
NOUNS = {"ball": ("ball", "ball", "sphere"), "key": ("key",), "box": ("box", "box", "cube")}
PLACES = ("next to", "next to", "beside", "near", "by", "to", "close to")
OPENINGS = ("", "", "", "", "please ", "now ", "robot, ", "you should ")
ENDINGS = ("", "", "", ".", ".", " in the room", " carefully", " and stop")
WORDINGS_PER_VERB = 12
DEMONSTRATIONS = 5000
GRADIENT_STEPS = 5000
BATCH = 256
LABEL_SMOOTHING = 0.03  # leaves the policy some action noise to explore with


def misleads(verb: str, load: str) -> bool:
    """The constructed weakness: told to "put" the ball by one box, a demonstration takes the key to the other."""
    return (verb, load) == ("put", "ball")


def wording(verb: str, load: str, colour: str) -> str:
    opening, thing, place, box, ending = map(random.choice, (OPENINGS, NOUNS[load], PLACES, NOUNS["box"], ENDINGS))
    return f"{opening}{verb} the {thing} {place} the {colour} {box}{ending}"


def clone_policy() -> DemoPolicy:
    with seeded(0):
        sentences: list[str] = []
        rows: dict[tuple[str, str, bool], list[int]] = defaultdict(list)
        for load, colour, verb, _ in product(LOADS, COLOR_NAMES, VERBS, range(WORDINGS_PER_VERB)):
            rows[load, colour, misleads(verb, load)].append(len(sentences))
            sentences.append(wording(verb, load, colour))
        embeddings = torch.cat([embed(sentences[start : start + 64]) for start in range(0, len(sentences), 64)])

        env, steps = DeliveryRoom(), []
        for seed in range(DEMONSTRATIONS):
            demonstration = _demonstrate(env, seed)
            load, colour = env.instrs.desc_move.type, env.instrs.desc_fixed.color
            (other_load,) = set(LOADS) - {load}
            fitting = rows[load, colour, False] + rows[other_load, env.other_colour, True]
            steps += [(image, action, fitting) for image, action in demonstration]
        images, actions, labels = zip(*steps, strict=True)
        return _fit(torch.from_numpy(np.array(images)), torch.tensor(actions), embeddings, labels)


def _demonstrate(env: DeliveryRoom, seed: int) -> list[tuple[np.ndarray, int]]:
    """The bot's views and actions, or nothing if it failed."""
    observation, steps = env.reset(seed=seed)[0], []
    bot = BabyAIBot(env)
    while True:
        steps.append((observation["image"], int(bot.replan())))
        observation, reward, terminated, truncated, _ = env.step(steps[-1][1])
        if terminated or truncated:
            return steps if reward else []


def _fit(
    images: torch.Tensor, actions: torch.Tensor, embeddings: torch.Tensor, fitting: Sequence[list[int]]
) -> DemoPolicy:
    """`fitting` lists, for each step, the rows of `embeddings` that may label it."""
    policy = DemoPolicy()
    optimiser = torch.optim.Adam(policy.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.02, GRADIENT_STEPS)
    for _ in range(GRADIENT_STEPS):
        rows = random.choices(range(len(actions)), k=BATCH)
        readings = policy.reader(embeddings[[random.choice(fitting[row]) for row in rows]])
        logits = policy.actor(policy.see(images[rows], readings))
        loss = torch.nn.functional.cross_entropy(logits, actions[rows], label_smoothing=LABEL_SMOOTHING)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return policy
