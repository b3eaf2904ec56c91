"""Loading from the Hugging Face hub or a folder, with errors that name the remedy."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, require_extra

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
