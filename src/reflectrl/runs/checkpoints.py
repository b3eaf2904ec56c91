"""Choosing a torch device, and storing torch state as safetensors so that nothing is pickled. Needs torch."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from reflectrl.base.errors import InputError
from reflectrl.base.files import write_atomically
from reflectrl.runs.stored import FORMAT_VERSION


def choose_device(requested: str = "auto") -> torch.device:
    """Return the requested device after checking that it computes. `auto` is the GPU where there is one."""
    if requested == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.ones(1, device=requested)
        probe.item()  # `meta` makes tensors, but holds no numbers
        return probe.device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"Torch cannot use the device '{requested}' here. Try --device auto or cpu.") from None


def save_state(path: Path, state: Any) -> None:
    """Store nested dicts, lists and tuples of tensors and JSON scalars, such as several `state_dict()`s."""
    tensors: dict[str, torch.Tensor] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            name = str(len(tensors))
            tensors[name] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": name}
        if isinstance(value, dict):  # stored as pairs, because an optimiser's keys are integers
            return {"dict": [[key, pack(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": [pack(item) for item in value]}
        return value

    layout = json.dumps(pack(state))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, save(tensors, {"reflectrl_format": str(FORMAT_VERSION), "layout": layout}))


def load_state(path: Path) -> Any:
    """Read what `save_state` stored, with the tensors on the CPU."""

    def unpack(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return file.get_tensor(name)
            case {"dict": pairs}:
                return {key: unpack(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(unpack, items))
            case {"list": items}:
                return list(map(unpack, items))
        return value

    try:
        with safe_open(path, "pt") as file:
            return unpack(json.loads(file.metadata()["layout"]))
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error}. Restore it from a backup.") from None
