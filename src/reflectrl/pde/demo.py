"""The demo of `explore`: a BabyAI level, and a small policy that is cloned from BabyAI's bot on first use.

The policy reads free text through a frozen sentence encoder. It is cloned under many wordings of each goal, with one
deliberate fault for discovery to find a way round, and is kept in the user's cache folder.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from logging import getLogger
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_NAMES, COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.envs.babyai.core.roomgrid_level import RejectSampling, RoomGridLevel
from minigrid.envs.babyai.core.verifier import ObjDesc, PutNextInstr
from minigrid.utils.baby_ai_bot import BabyAIBot
from torch import Tensor, nn
from torch.distributions import Categorical

from reflectrl.base.files import cache_folder
from reflectrl.pde.task import PromptTask, seeded
from reflectrl.runs.checkpoints import load_state, save_state

LOADS = ("ball", "key")
ROOM_SIZE = 7
MAX_STEPS = 32
VIEW = 7


class DeliveryRoom(RoomGridLevel):
    """A level in which the ball or the key must be carried to one of two boxes. Putting anything down ends it.

    `goal` is what to carry and the colour of its box. Without it, every episode draws its own.
    """

    def __init__(self, goal: tuple[str, str] | None = None) -> None:
        self.goal = goal
        self.delivered: Any = None
        self._map: np.ndarray | None = None
        super().__init__(
            room_size=ROOM_SIZE, num_rows=1, num_cols=1, max_steps=MAX_STEPS, render_mode="rgb_array", highlight=False
        )

    def gen_mission(self) -> None:
        load, colour = self.goal or (self._rand_elem(LOADS), self._rand_color())
        self.other_colour = self._rand_elem([other for other in COLOR_NAMES if other != colour])
        things = [("box", colour), ("box", self.other_colour), *((kind, self._rand_color()) for kind in LOADS)]
        self.instrs = PutNextInstr(ObjDesc(load), ObjDesc("box", colour))
        self.delivered = self._map = None
        while True:
            self.place_agent()
            placed: list[Any] = [self.add_object(0, 0, *thing)[0] for thing in things]
            try:
                self.check_objs_reachable()
                self.validate_instrs(self.instrs)
                return
            except RejectSampling:  # caught here, because BabyAI would print every rejection
                for thing in placed:
                    column, row = thing.cur_pos
                    self.grid.set(column, row, None)

    def step(self, action: Any) -> Any:
        if action > self.actions.forward:  # it may change a cell
            self._map = None
        held = self.carrying
        observation, reward, terminated, truncated, info = super().step(int(action))
        self.delivered = None if self.carrying else held
        return observation, reward, terminated or self.delivered is not None, truncated, info

    def gen_obs(self) -> dict[str, Any]:
        """Return Minigrid's observation by slicing one array. That is exact, as only outer walls block the view."""
        if self._map is None:
            self._map = np.zeros((ROOM_SIZE + 2 * VIEW, ROOM_SIZE + 2 * VIEW, 3), np.uint8)
            self._map[VIEW:-VIEW, VIEW:-VIEW] = self.grid.encode()
        left, top = (VIEW + edge for edge in self.get_view_exts()[:2])
        image = np.rot90(self._map[left : left + VIEW, top : top + VIEW], -(self.agent_dir + 1)).copy()
        if self.carrying:
            image[VIEW // 2, -1] = self.carrying.encode()
        return {"image": image, "direction": self.agent_dir}


def caption(env: DeliveryRoom) -> str:
    """Return what the robot is doing, in words."""
    if env.carrying:
        return f"carries the {env.carrying.type}"
    if not env.delivered:
        return "walks"
    x, y = env.delivered.cur_pos
    around = [env.grid.get(*place) for place in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1))]
    boxes = [f"the {cell.color} box" for cell in around if cell and cell.type == "box"]
    return f"leaves the {env.delivered.type} next to {' and '.join(boxes) or 'no box'}"


ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDING = 384
CODES = len(OBJECT_TO_IDX) + len(COLOR_TO_IDX)
CHANNELS = 4
HIDDEN = 128


@cache
def _encoder() -> tuple[Callable, nn.Module]:
    from transformers import AutoModel, AutoTokenizer

    from reflectrl.models.local import load_pretrained

    return load_pretrained(AutoTokenizer, ENCODER), load_pretrained(AutoModel, ENCODER).eval()


@torch.no_grad()
def embed(sentences: Sequence[str]) -> Tensor:
    """Return the mean of each sentence's token vectors, scaled so that its entries are about one in size."""
    tokenizer, model = _encoder()
    tokens = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
    sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return nn.functional.normalize(sums) * EMBEDDING**0.5


@cache
def _embed_one(sentence: str) -> Tensor:
    return embed([sentence])[0]


class DemoPolicy(nn.Module):
    """A small network that picks an action from the view. The prompt sets the features of each kind and colour."""

    def __init__(self) -> None:
        super().__init__()
        self.reader = nn.Sequential(nn.Linear(EMBEDDING, 64), nn.ReLU(), nn.Linear(64, CODES * CHANNELS))
        self.trunk = nn.Sequential(
            nn.Linear(VIEW * VIEW * CHANNELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
        )
        self.actor = nn.Linear(HIDDEN, len(Actions))
        self.critic = nn.Linear(HIDDEN, 1)

    def forward(self, observations: dict[str, Tensor], prompts: list[str]) -> tuple[Categorical, Tensor]:
        images = observations["image"]
        rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        readings = self.reader(torch.stack([_embed_one(prompt) for prompt in rows]).to(images.device))
        hidden = self.see(images, readings[[rows[prompt] for prompt in prompts]])
        # Detached, so that the untrained critic does not disturb the cloned skill.
        return Categorical(logits=self.actor(hidden), validate_args=False), self.critic(hidden.detach())

    def see(self, images: Tensor, readings: Tensor) -> Tensor:
        """Return the hidden features of a batch of views, given each one's cell features from its prompt."""
        cells = images.flatten(1, 2).long()[:, None].expand(-1, CHANNELS, -1, -1)  # (batch, channel, cell, 3)
        looks = readings.view(-1, CHANNELS, CODES)
        kinds, colours = looks.gather(2, cells[..., 0]), looks.gather(2, cells[..., 1] + len(OBJECT_TO_IDX))
        return self.trunk((kinds + colours).relu().flatten(1))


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
    """Return whether a wording has the deliberate fault.

    Told to "put" the ball, the bot takes the key to the other box.
    """
    return (verb, load) == ("put", "ball")


def wording(verb: str, load: str, colour: str) -> str:
    """Return a random phrasing of an instruction with this verb."""
    opening, thing, place, box, ending = map(random.choice, (OPENINGS, NOUNS[load], PLACES, NOUNS["box"], ENDINGS))
    return f"{opening}{verb} the {thing} {place} the {colour} {box}{ending}"


def clone_policy() -> DemoPolicy:
    """Train the demo's policy by behaviour cloning on the bot's demonstrations."""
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
    """Return the bot's views and actions in one episode, or nothing if it failed."""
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
    """Fit a policy to the actions. `fitting` lists, for each step, the rows of `embeddings` that may be its prompt."""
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


RECIPE = 1  # raise it whenever the level, the policy or the cloning changes
PROMPT = "put the ball next to the blue box"
DESCRIPTION = "The robot is the red triangle, seen from above. The room holds a ball, a key and two boxes."


def demo_task() -> PromptTask:
    """Return the demo's task, building its policy first if the cache does not hold it."""
    path = cache_folder() / f"explore-demo-{RECIPE}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            getLogger(__name__).warning("Building the demo's policy, once, into %s.", path)
            save_state(path, clone_policy().state_dict())
    policy = DemoPolicy()
    policy.load_state_dict(load_state(path))
    return PromptTask(partial(DeliveryRoom, ("ball", "blue")), policy, PROMPT, DESCRIPTION, caption)
