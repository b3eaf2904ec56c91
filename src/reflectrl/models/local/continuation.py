"""Next-token logits after a prompt, reusing the work of earlier prompts that began the same way.

A prompt is always read in the same fixed blocks, whether or not some are already stored. So reuse changes no
arithmetic, and a resumed run, which starts with nothing stored, gets the same replies as an unbroken one.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from reflectrl.runs.run import fingerprint

BLOCK_TOKENS = 64
MAX_STORED_BYTES = 2**29

Block = list[tuple[Tensor, Tensor]]  # each layer's keys and values


class ReservedLayer(DynamicLayer):
    """A layer's keys and values in reserved memory, where transformers' own copies all of them at every token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._memory: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._memory = [new.new_empty(*new.shape[:2], self._capacity, new.shape[3]) for new in (keys, values)]
        self._memory[0][:, :, start:end] = keys
        self._memory[1][:, :, start:end] = values
        self.keys, self.values = (memory[:, :, :end] for memory in self._memory)
        return self.keys, self.values


class BlockStore:
    """The blocks used most recently, each under a hash of the prompt up to its end."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._blocks: OrderedDict[str, Block] = OrderedDict()
        self._max_bytes = max_bytes

    def get(self, key: str) -> Block | None:
        return self._blocks.get(key)

    def keep(self, blocks: dict[str, Block]) -> None:
        """Store one prompt's blocks. Its end is dropped before its beginning, which more prompts share."""
        for key, block in reversed(blocks.items()):
            self._blocks[key] = block
            self._blocks.move_to_end(key)
            block_bytes = sum(keys.nbytes + values.nbytes for keys, values in block)
            while len(self._blocks) * block_bytes > self._max_bytes:
                self._blocks.popitem(last=False)


class Continuation:
    """One prompt and whatever reply is being tried after it."""

    def __init__(
        self, network: Any, store: BlockStore, prompt: list[int], room: int, images: dict[str, Tensor] | None = None
    ) -> None:
        self._network, self._prompt, self._images = network, prompt, images or {}
        self._read: list[int] = []
        if hasattr(network.base_model, "rope_deltas"):
            network.base_model.rope_deltas = None  # Qwen-VL would shift this prompt's positions by the last image's
        self._cache = DynamicCache(config=network.config)
        # Sliding windows and recurrent layers forget, so they can neither be stored in blocks nor step back.
        self._keeps_all = all(type(layer) is DynamicLayer for layer in self._cache.layers)
        if self._keeps_all:
            self._cache.layers = [ReservedLayer(len(prompt) + room) for _ in self._cache.layers]
            if not images:
                self._read_blocks(store)

    def logits(self, reply: Sequence[int]) -> Tensor:
        """The logits of the token after `reply`, which may go on from the last one or step back into it."""
        tokens = [*self._prompt, *reply]
        shared = min(len(self._read), len(tokens) - 1)
        while tokens[:shared] != self._read[:shared]:
            shared -= 1
        if shared < len(self._read):
            if self._keeps_all:
                self._cache.crop(shared - len(self._read))
                del self._read[shared:]
            else:
                self._cache, self._read = DynamicCache(config=self._network.config), []
        if not self._read and (self._images or not self._keeps_all):
            logits = self._forward(self._prompt, **self._images)
        while unread := tokens[len(self._read) :]:
            logits = self._forward(unread if self._keeps_all else unread[:1])
        return logits

    def _read_blocks(self, store: BlockStore) -> None:
        key, blocks = "", {}
        for start in range(0, len(self._prompt) - BLOCK_TOKENS, BLOCK_TOKENS):
            tokens = self._prompt[start : start + BLOCK_TOKENS]
            key = fingerprint([key, tokens])
            if block := store.get(key):
                for layer, (keys, values) in zip(self._cache.layers, block, strict=True):
                    layer.update(keys, values)
                self._read += tokens
            else:
                self._forward(tokens)
                block = [
                    (layer.keys[:, :, start:].clone(), layer.values[:, :, start:].clone())
                    for layer in self._cache.layers
                ]
            blocks[key] = block
        store.keep(blocks)

    def _forward(self, tokens: list[int], **images: Tensor) -> Tensor:
        ids = torch.tensor([tokens], device=self._network.device)
        output = self._network(input_ids=ids, cache=self._cache, use_cache=True, logits_to_keep=1, **images)
        self._read += tokens
        logits: Tensor = output.logits[0, -1]
        return logits.float().cpu()
