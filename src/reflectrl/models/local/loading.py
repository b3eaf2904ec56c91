"""Loading from the Hugging Face hub or a folder, with errors that name the remedy."""

import os
from contextlib import suppress
from typing import Any

from reflectrl.errors import InputError


def load_pretrained(loader_class: Any, name: str, **kwargs: Any) -> Any:
    """`loader_class.from_pretrained(name, **kwargs)`. What is already on disk loads without the network."""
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
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot load the model '{name}': {cause}. Give the id of a public model on huggingface.co, with a "
            "working connection for its first download, or a folder written by save_pretrained."
        ) from None
