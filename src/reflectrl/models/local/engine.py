"""A loaded model: from messages to tokens, and from tokens to a reply."""

import threading
from functools import cached_property, lru_cache
from logging import getLogger
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from jinja2 import TemplateError

from reflectrl.errors import InputError, RunError
from reflectrl.models.chat import Message, Reply, Request, encodable
from reflectrl.models.images import tile
from reflectrl.models.local.continuation import BlockStore, Continuation
from reflectrl.models.local.grammars import ANY_TEXT, grid_ends, schema_grammar
from reflectrl.models.local.linear import speed_up_for_cpu
from reflectrl.models.local.loading import CHAT_OPTIONS, load_causal_model, load_pretrained
from reflectrl.models.local.masking import Masker
from reflectrl.models.local.sampling import MAX_REASON_TOKENS, Sampler
from reflectrl.runs.checkpoints import choose_device

DEFAULT_TEMPERATURE = 0.7
IMAGE_SIDE = 512
_log = getLogger(__name__)


def load_engine(name: str, sees_images: bool = False, device: str = "auto") -> "Engine":
    """The model, kept for later runs in this process unless its folder has been written again."""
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
        if form := request.vector:  # it always ends, at a token a character at worst
            width = max(len(str(end)) for end in form.choices or grid_ends(form)) + form.decimals + 4
            limit = form.size * width + MAX_REASON_TOKENS + 32
        prompt, images = self.encode(request)
        prompt = self._fitted(prompt, context_tokens - limit, bool(images))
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
        """The prompt's tokens, and the network's other inputs for its images."""
        messages = [message | {"content": self._defused(message["content"])} for message in request.messages]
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
            # Left on, it enlarges the picture and reads it as 17 pieces.
            processor.image_processor.do_image_splitting = False
            processor.image_processor.size = {"longest_edge": IMAGE_SIDE}
        return processor

    def _defused(self, text: str) -> str:
        """Text that spells a special token, such as the end of a turn, stays text."""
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

    def _fitted(self, prompt: list[int], room: int, has_image: bool) -> list[int]:
        """An overlong prompt loses its middle: the task stands at the start and the question at the end."""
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
