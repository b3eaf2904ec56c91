"""A small policy that reads free text through a frozen sentence encoder."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from torch import Tensor, nn
from torch.distributions import Categorical

from reflectrl.prompt_exploration.demo.level import VIEW

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDING = 384
CODES = len(OBJECT_TO_IDX) + len(COLOR_TO_IDX)
CHANNELS = 4
HIDDEN = 128


@cache
def _encoder() -> tuple[Callable, nn.Module]:
    from transformers import AutoModel, AutoTokenizer

    from reflectrl.models.local.loading import load_pretrained

    return load_pretrained(AutoTokenizer, ENCODER), load_pretrained(AutoModel, ENCODER).eval()


@torch.no_grad()
def embed(sentences: Sequence[str]) -> Tensor:
    """The mean of each sentence's token vectors, scaled so that its entries are about one in size."""
    tokenizer, model = _encoder()
    tokens = tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")
    sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
    return nn.functional.normalize(sums) * EMBEDDING**0.5


@cache
def _embed_one(sentence: str) -> Tensor:
    return embed([sentence])[0]


class DemoPolicy(nn.Module):
    """The prompt decides how each kind and colour of cell looks to a small network, which picks the action."""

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
        cells = images.flatten(1, 2).long()[:, None].expand(-1, CHANNELS, -1, -1)  # (batch, channel, cell, 3)
        looks = readings.view(-1, CHANNELS, CODES)
        kinds, colours = looks.gather(2, cells[..., 0]), looks.gather(2, cells[..., 1] + len(OBJECT_TO_IDX))
        return self.trunk((kinds + colours).relu().flatten(1))
