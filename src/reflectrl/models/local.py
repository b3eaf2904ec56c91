"""Loads the model `local[:NAME]`, which runs in this process, from the Hugging Face hub or a folder.

Training loads its models with the same functions. Running one needs the `local` extra, but importing this does not.
"""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, RunError, require_extra
from reflectrl.models.chat import Reply, Request
from reflectrl.models.settings import ModelSettings

# Training and the embedded model must write a chat alike. Qwen3 thinks unless it is told not to.
CHAT_OPTIONS = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}


def load_pretrained(loader_class: Any, name: str, **kwargs: Any) -> Any:
    """Return `loader_class.from_pretrained(name, **kwargs)`. What is already on disk loads without the network."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    kwargs.setdefault("trust_remote_code", False)
    # A file that is missing from the cache surfaces as any of several errors, and the second try reports it.
    with suppress(Exception):
        return loader_class.from_pretrained(name, local_files_only=True, **kwargs)
    try:
        return loader_class.from_pretrained(name, **kwargs)
    except ImportError as error:  # such as torchvision, for the images of Qwen-VL
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        raise InputError(f"The model '{name}' needs a missing library: {cause}. Install it with pip.") from None
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot load the model '{name}': {cause}. Give the id of a public model on huggingface.co, with a "
            "working connection for its first download, or a folder written by save_pretrained."
        ) from None


def is_adapter(name: str) -> bool:
    """Return whether `name` is a folder with a LoRA adapter, such as `reflectrl train --lora-rank` writes."""
    return Path(name, "adapter_config.json").is_file()


def load_config(name: str) -> Any:
    """Load the configuration of a model, or of the base model of an adapter."""
    from transformers import AutoConfig

    if is_adapter(name):
        require_extra("train", "peft")
        from peft import PeftConfig

        name = load_pretrained(PeftConfig, name).base_model_name_or_path
    return load_pretrained(AutoConfig, name)


def load_causal_model(name: str, dtype: Any) -> Any:
    """Load a causal language model, with its adapter merged in if `name` is one."""
    from transformers import AutoModelForCausalLM

    if not is_adapter(name):
        return load_pretrained(AutoModelForCausalLM, name, dtype=dtype)
    require_extra("train", "peft")
    from peft import AutoPeftModelForCausalLM

    # In the stored half precision, merging would round a small adapter away.
    adapted = load_pretrained(AutoPeftModelForCausalLM, name, dtype="float32" if dtype == "auto" else dtype)
    return adapted.merge_and_unload().requires_grad_(True)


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
        from reflectrl.models.inference import load_engine

        try:
            engine = load_engine(self._source, self.sees_images, self._device)
        except InputError as error:  # by now the run has begun, and a broken download can be resumed
            raise RunError(str(error)) from None
        limit = self._settings.reply_tokens or request.max_tokens or DEFAULT_REPLY_TOKENS
        return engine.complete(request, min(limit, self.context_tokens // 2), self.context_tokens)
