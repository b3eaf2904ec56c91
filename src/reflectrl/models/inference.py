"""Samples a reply from a loaded transformers model, under the request's grammar.

`Masker` and `Constraint` say which tokens the grammar allows next. They know nothing of the network, so training uses
them too. `Sampler` draws the reply, and tokens that the grammar forces cost it no forward pass. `Engine` turns messages
into tokens and runs the sampler. Two things make that quick on a CPU: `FastLinear` layers, and `Continuation`, which
reuses the attention cache of earlier prompts.
"""

import io
import json
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from logging import getLogger
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from jinja2 import TemplateError
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from PIL import Image, ImageOps
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from reflectrl.base.errors import InputError, RunError
from reflectrl.models.chat import Message, Reply, Request, VectorFormat, encodable
from reflectrl.models.grammars import ANY_TEXT, REST_OF_STRING, grid_ends, schema_grammar, vector_grammar
from reflectrl.models.local import CHAT_OPTIONS, load_causal_model, load_pretrained
from reflectrl.runs.checkpoints import choose_device
from reflectrl.runs.run import fingerprint


class Constraint:
    """The state of one reply in its grammar. Mask the logits with `allowed`, draw a token, and `advance` by it."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int) -> None:
        self._matcher, self._vocabulary_size = matcher, vocabulary_size

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> torch.Tensor:
        """Return a boolean mask of the tokens that may come next. End tokens are allowed where the reply may stop."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return torch.from_numpy(np.unpackbits(bits, count=self._vocabulary_size, bitorder="little").view(bool))

    def forced(self) -> list[int]:
        """Return the tokens that must come next, and so need no sampling. It does not advance."""
        return self._matcher.compute_ff_tokens()

    def advance(self, *tokens: int) -> None:
        self._matcher.consume_tokens(list(tokens))
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary_size)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"The reply's grammar cannot be enforced: {self._matcher.get_error()[:300]}. Simplify it.")


class Masker:
    """Makes constraints for one tokeniser. Building it takes about a second, so keep it."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, end_tokens: Sequence[int]) -> None:
        self._vocabulary_size = vocabulary_size
        self._tokenizer = from_tokenizer(tokenizer, max(vocabulary_size, len(tokenizer)), list(end_tokens))

    def start(self, grammar: str) -> Constraint:
        """Return a constraint at the start of `grammar`, which is in llguidance's Lark dialect."""
        constraint = Constraint(LLMatcher(self._tokenizer, grammar, log_level=0), self._vocabulary_size)
        constraint._check()
        return constraint

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens exactly as the grammar saw it."""
        return self._tokenizer.decode_str(list(tokens))

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text` as they would be in the middle of a reply."""
        return self._tokenizer.tokenize_str(text)


TOP_TOKENS = 50  # prose is drawn from the likeliest tokens only, as `generate` does
MAX_REASON_TOKENS = 24
COLDEST = 1e-4  # stands in for a temperature of zero, and still ranks the second choices
_SENTENCE_END = re.compile(r'"|[^\W\d]{2}[.!?]$')


@dataclass
class ChoiceNode:
    """A node in the tree of replies: the allowed tokens, and the log probability that is left under each."""

    tokens: np.ndarray
    log_mass: np.ndarray
    after: dict[int, "ChoiceNode"] = field(default_factory=dict)


@dataclass
class Sampler:
    """Draws free text or a parameter vector from a function that gives next-token logits."""

    logits: Callable[[Sequence[int]], Tensor]  # returns the logits of the next token, given the reply so far
    masker: Masker
    end_tokens: Collection[int]
    temperature: float
    rng: np.random.Generator

    def text(
        self, grammar: str, limit: int, after: Sequence[int] = (), until: re.Pattern[str] | None = None
    ) -> tuple[list[int], bool]:
        """Return at most `limit` tokens that follow `after`, and whether the limit cut them off."""
        constraint = self.masker.start(grammar)
        reply: list[int] = []
        while not constraint.finished and not (until and until.search(self.masker.decode(reply))):
            if len(reply) >= limit:
                return reply[:limit], True
            if not (tokens := constraint.forced()):
                node = self._choice_node(constraint, [*after, *reply])
                likeliest = np.sort(np.argpartition(node.log_mass, -min(TOP_TOKENS, len(node.tokens)))[-TOP_TOKENS:])
                tokens = [int(node.tokens[likeliest[self._draw(node.log_mass[likeliest])]])]
                if tokens[0] in self.end_tokens:
                    break
            constraint.advance(*tokens)
            reply += tokens
        return reply, False

    def vector(self, form: VectorFormat) -> tuple[str, int]:
        """Return a whole JSON reply with a vector that was not tried, and its length in tokens."""
        tokens, params = self._untried_vector(form)
        tokens += self.masker.encode(' "')
        words, cut_off = self.text(REST_OF_STRING, MAX_REASON_TOKENS, after=tokens, until=_SENTENCE_END)
        reason = self.masker.decode(words).partition('"')[0].strip() + ("..." if cut_off else "")
        return json.dumps({"params": params, "reason": reason}, ensure_ascii=False), len(tokens) + len(words)

    def _untried_vector(self, form: VectorFormat) -> tuple[list[int], list[float]]:
        """Sample without replacement: a repeat's probability is taken out, and the draw is made again.

        This is the model's own distribution given that the vector is new. Masking a repeat as it is written
        would instead only ever change its last digit. Nodes that were already seen need no step.
        """
        tried = _excluded(form)
        start = self.masker.start(vector_grammar(form))
        root: dict[int, ChoiceNode] = {}
        while True:
            constraint, nodes, choice = start.copy(), root, 0
            reply: list[int] = []
            path: list[tuple[ChoiceNode, int]] = []
            while not constraint.finished:
                if not (tokens := constraint.forced()):
                    if choice not in nodes:
                        nodes[choice] = self._choice_node(constraint, reply)
                    node = nodes[choice]
                    choice, nodes = self._draw(node.log_mass), node.after
                    path.append((node, choice))
                    tokens = [int(node.tokens[choice])]
                constraint.advance(*tokens)
                reply += tokens
            params = json.loads(self.masker.decode(reply) + "null}")["params"]
            if tuple(params) not in tried:
                return reply, params
            _remove_probability(path)

    def _choice_node(self, constraint: Constraint, reply: list[int]) -> ChoiceNode:
        tokens = np.flatnonzero(constraint.allowed().numpy())
        if len(tokens) == 1:
            return ChoiceNode(tokens, np.zeros(1))
        scores = np.nan_to_num(self.logits(reply).numpy()[tokens]).astype(float) / max(self.temperature, COLDEST)
        scores -= scores.max()
        return ChoiceNode(tokens, scores - np.log(np.exp(scores).sum()))

    def _draw(self, log_mass: np.ndarray) -> int:
        return int(np.argmax(log_mass + self.rng.gumbel(size=len(log_mass))))


def _remove_probability(path: list[tuple[ChoiceNode, int]]) -> None:
    """Subtract one reply's probability from every node on its path."""
    log_share_left = -np.inf
    for node, choice in reversed(path):
        before = np.logaddexp.reduce(node.log_mass)
        node.log_mass[choice] += log_share_left
        log_share_left = np.logaddexp.reduce(node.log_mass) - before


def _excluded(form: VectorFormat) -> set[tuple[float, ...]]:
    """Return the tried vectors, rounded as a prompt shows them, or none if no other vector is possible."""
    low, high = grid_ends(form)
    tried = {tuple(round(float(value), form.decimals) for value in vector) for vector in form.tried}
    if form.choices is not None:
        values = len(set(form.choices))
        reachable = [vector for vector in tried if set(vector) <= set(form.choices)]
    else:
        values = high - low + 1
        reachable = [vector for vector in tried if all(low <= round(x * 10**form.decimals) <= high for x in vector)]
    return tried if len(reachable) < values**form.size else set()


FEW_ROWS = 6  # up to this many rows, the int8 kernel is the quicker one
KERNEL_WIDTH = 32  # the int8 kernel reads rows in vectors of this many entries


def has_fast_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight matrix as int8 rows, and a bfloat16 scale for each row."""
    scales = (weight.abs().amax(1).float() / 127).clamp_min(1e-12).bfloat16()
    return (weight / scales.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8), scales


class FastLinear(nn.Module):
    """A quicker `nn.Linear` for float32 inference on a CPU. Each form of the weights is made when first needed.

    Writing a reply reads every weight once for each token, so it is bound by memory and uses int8 weights. Reading a
    prompt is bound by arithmetic and uses bfloat16 where the CPU has it. Activations are never rounded to int8: small
    models have outliers that it would wreck.
    """

    def __init__(self, linear: nn.Linear, use_bfloat16: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._stored = linear.weight.detach()
        self._use_bfloat16 = use_bfloat16
        self.bias = None if linear.bias is None else linear.bias.detach().float()

    @cached_property
    def weight(self) -> Tensor:
        return self._stored.float()

    @cached_property
    def _int8(self) -> tuple[Tensor, Tensor]:
        return quantise(self._stored)

    @cached_property
    def _packed(self) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(self._stored.bfloat16(), 64)
        return packed

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if rows.shape[0] <= FEW_ROWS:
            outputs = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), *self._int8)
        elif self._use_bfloat16:
            outputs = torch.ops.mkldnn._linear_pointwise(rows.bfloat16(), self._packed, None, "none", [], "")
        else:
            outputs = rows @ self.weight.T
        outputs = outputs.float().view(*inputs.shape[:-1], self.out_features)
        return outputs if self.bias is None else outputs + self.bias


def speed_up_for_cpu(network: nn.Module) -> None:
    """Swap in `FastLinear` layers, and run the rest in float32, whose attention is the quickest on a CPU."""
    use_bfloat16 = has_fast_bfloat16()
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.in_features % KERNEL_WIDTH == 0:
                setattr(parent, name, FastLinear(child, use_bfloat16))
    network.float()


BLOCK_TOKENS = 64
MAX_STORED_BYTES = 2**29

Block = list[tuple[Tensor, Tensor]]  # each layer's keys and values


class ReservedLayer(DynamicLayer):
    """One layer's attention cache in preallocated memory. The cache of transformers copies itself at every token."""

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
    """The attention caches of the prompt blocks used most recently, each under a hash of the prompt up to its end."""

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
    """Computes next-token logits after one prompt, reusing the work of earlier prompts that began the same way.

    A prompt is always read in the same fixed blocks, whether or not some are already stored. So reuse changes no
    arithmetic, and a resumed run, which starts with nothing stored, gets the same replies as an unbroken one.
    """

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
        """Return the logits of the token after `reply`, which may extend the previous reply or step back into it."""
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


DEFAULT_TEMPERATURE = 0.7
IMAGE_SIDE, IMAGE_GAP = 512, 4
_log = getLogger(__name__)


def tile(images: Sequence[bytes], side: int) -> Image.Image:
    """Return the frames as one square picture, in reading order, since a small model has time for only one."""
    columns = math.ceil(math.sqrt(len(images)))
    cell = side // columns
    inner = max(cell - IMAGE_GAP, 1) if columns > 1 else cell
    sheet = Image.new("RGB", (side, side), "white")
    for index, content in enumerate(images):
        frame = ImageOps.contain(Image.open(io.BytesIO(content)).convert("RGB"), (inner, inner))
        sheet.paste(frame, (index % columns * cell, index // columns * cell))
    return sheet


def load_engine(name: str, sees_images: bool = False, device: str = "auto") -> "Engine":
    """Load a model, and keep it for later runs in this process unless its folder has been written again."""
    written = max((file.stat().st_mtime_ns for file in Path(name).glob("*.safetensors")), default=0)
    return _load_engine(name, sees_images, device, written)


@lru_cache(maxsize=2)  # a search model and a critic
def _load_engine(name: str, sees_images: bool, device: str, written: int) -> "Engine":
    if sees_images:
        network = load_pretrained(transformers.AutoModelForImageTextToText, name, dtype="auto")
    else:
        network = load_causal_model(name, "auto")
    network.to(choose_device(device)).eval()
    if network.device.type == "cpu":
        speed_up_for_cpu(network)
    return Engine(name, network, load_pretrained(transformers.AutoTokenizer, name), sees_images)


class Engine:
    """A network and its tokeniser, which answer one request at a time."""

    def __init__(self, name: str, network: Any, tokenizer: Any, sees_images: bool = False) -> None:
        self.name, self.network, self.tokenizer, self._sees_images = name, network, tokenizer, sees_images
        ends = network.generation_config.eos_token_id
        self._end_tokens = sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})
        self._masker = Masker(tokenizer, network.config.get_text_config().vocab_size, self._end_tokens)
        self._markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.store = BlockStore()
        self._lock = threading.Lock()
        self._warned = False

    def complete(self, request: Request, limit: int, context_tokens: int) -> Reply:
        """Sample a reply of at most `limit` tokens in the request's format. A vector is always written to its end."""
        if form := request.vector:  # a vector always ends, and takes at most one token for each character
            width = max(len(str(end)) for end in form.choices or grid_ends(form)) + form.decimals + 4
            limit = form.size * width + MAX_REASON_TOKENS + 32
        prompt, images = self.encode(request)
        prompt = self._truncate(prompt, context_tokens - limit, bool(images))
        temperature = DEFAULT_TEMPERATURE if request.temperature is None else request.temperature
        try:
            with self._lock, torch.inference_mode():
                logits = Continuation(self.network, self.store, prompt, limit, images).logits
                rng = np.random.default_rng(request.seed)
                sampler = Sampler(logits, self._masker, self._end_tokens, temperature, rng)
                if form:
                    text, length = sampler.vector(form)
                    return Reply(text, len(prompt), length)
                grammar = request.grammar or (schema_grammar(request.schema) if request.schema else ANY_TEXT)
                tokens, cut_off = sampler.text(grammar, limit)
                return Reply(self._masker.decode(tokens), len(prompt), len(tokens), cut_off)
        except torch.OutOfMemoryError:
            raise RunError(f"{self.name} ran out of memory on {self.network.device}. Free some.") from None

    def encode(self, request: Request) -> tuple[list[int], dict[str, torch.Tensor]]:
        """Return the prompt's tokens, and the network's other inputs for its images."""
        messages = [
            message | {"content": self._escape_special_tokens(message["content"])} for message in request.messages
        ]
        if not request.images:
            return self.tokenizer.encode(self._render(messages, self.tokenizer), add_special_tokens=False), {}
        text = self._render(messages, self._processor, with_image=True)
        picture = tile(request.images, IMAGE_SIDE)
        inputs = dict(self._processor(text=text, images=[picture], add_special_tokens=False, return_tensors="pt"))
        prompt = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        return prompt, {key: value.to(self.network.device) for key, value in inputs.items()}

    @cached_property
    def _processor(self) -> Any:
        processor = load_pretrained(transformers.AutoProcessor, self.name)
        if getattr(processor.image_processor, "do_image_splitting", False):
            # With splitting on, the processor enlarges the picture and reads it as 17 pieces.
            processor.image_processor.do_image_splitting = False
            processor.image_processor.size = {"longest_edge": IMAGE_SIDE}
        return processor

    def _escape_special_tokens(self, text: str) -> str:
        """Break up text that spells a special token, such as the end of a turn, so that it stays text."""
        for marker in self._markers:
            text = text.replace(marker, f"{marker[0]} {marker[1:]}")
        return encodable(text)

    def _render(self, messages: list[Message], template: Any, with_image: bool = False) -> str:
        if not template.chat_template:
            turns = "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in messages)
            return f"{self.tokenizer.bos_token or ''}{turns}Assistant:\n"
        chat: list[dict[str, Any]] = [dict(message) for message in messages]
        if self._sees_images:
            for turn in chat:
                image = [{"type": "image"}] if with_image and turn is chat[-1] else []
                turn["content"] = [*image, {"type": "text", "text": turn["content"]}]
        try:
            return str(template.apply_chat_template(chat, **CHAT_OPTIONS))
        except TemplateError as error:
            if len(messages) < 2 or messages[0]["role"] != "system":
                raise InputError(f"The chat template of {self.name} failed: {error}. Choose another model.") from None
            system, first, *others = messages  # some templates have no system role
            merged = first | {"content": f"{system['content']}\n\n{first['content']}"}
            return self._render([merged, *others], template, with_image)

    def _truncate(self, prompt: list[int], room: int, has_image: bool) -> list[int]:
        """Cut the middle out of an overlong prompt, since the task stands at its start and the question at its end."""
        if len(prompt) <= room:
            return prompt
        problem = f"A prompt of {len(prompt):,} tokens and its reply do not fit the context of {self.name}"
        remedy = "Shorten the description, use fewer parameters, or choose a model with a longer context."
        if has_image or room < 64:
            raise InputError(f"{problem}. {remedy}")
        if not self._warned:
            self._warned = True
            _log.warning("%s, so the prompt's middle is left out. %s", problem, remedy)
        return prompt[: room // 2] + prompt[-(room // 2) :]
