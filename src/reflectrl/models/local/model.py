"""The model `local[:NAME]`, which runs in this process."""

import os
from functools import cached_property
from typing import Any

from reflectrl.base.errors import InputError, RunError, require_extra
from reflectrl.models.chat import Reply, Request
from reflectrl.models.local.loading import load_config, load_pretrained
from reflectrl.models.settings import ModelSettings

TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_REPLY_TOKENS = 512
DEFAULT_CONTEXT_TOKENS = 32_768  # used when the model allows more, or does not say


class LocalModel:
    """A Hugging Face model that runs in this process. Its weights load only at the first call that is not replayed."""

    embedded = True

    def __init__(self, name: str, settings: ModelSettings, vision: bool = False) -> None:
        require_extra("local", "torch", "transformers", "llguidance")
        # Torch reads this when it is imported. By default its threads spin for milliseconds while they wait for
        # each other, which makes a reply over ten times slower once another process takes a core.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
        self._source = name or (VISION_MODEL if vision else TEXT_MODEL)
        self._settings, self._gets_images = settings, vision
        self._device: str = getattr(settings, "device", "auto")
        self.name = f"local:{self._source}"

    @cached_property
    def _config(self) -> Any:
        """The model's configuration. It is read when a run opens, so it checks what would fail at the first call."""
        import transformers

        from reflectrl.runs.checkpoints import choose_device

        choose_device(self._device)
        config = load_config(self._source)
        writers = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        names = " ".join(config.architectures or ["LMHead"])
        writes = any(ending in names for ending in ("CausalLM", "LMHead", "ConditionalGeneration"))
        if config.is_encoder_decoder or not writes or not any(type(config) in models for models in writers):
            raise InputError(f"'{self._source}' is not a causal language model. Choose one, such as {TEXT_MODEL}.")
        if self._gets_images and hasattr(config, "vision_config"):
            load_pretrained(transformers.AutoProcessor, self._source)
        return config

    @property
    def sees_images(self) -> bool:
        return hasattr(self._config, "vision_config")

    @property
    def context_tokens(self) -> int:
        wanted = self._settings.context_tokens or DEFAULT_CONTEXT_TOKENS
        return min(wanted, getattr(self._config.get_text_config(), "max_position_embeddings", None) or wanted)

    def complete(self, request: Request) -> Reply:
        from reflectrl.models.local.engine import load_engine

        try:
            engine = load_engine(self._source, self.sees_images, self._device)
        except InputError as error:  # by now the run has begun, and a broken download can be resumed
            raise RunError(str(error)) from None
        limit = self._settings.reply_tokens or request.max_tokens or DEFAULT_REPLY_TOKENS
        return engine.complete(request, min(limit, self.context_tokens // 2), self.context_tokens)
