"""Reinforcement learning in which a language model reads what happened and says what to try next."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reflectrl.api import design_reward as design_reward
    from reflectrl.api import explore as explore
    from reflectrl.api import search as search
    from reflectrl.api import train as train
    from reflectrl.errors import InputError as InputError
    from reflectrl.errors import RunError as RunError
    from reflectrl.jobs import Result as Result
    from reflectrl.jobs import resume as resume
    from reflectrl.runs.run import Event as Event

__version__ = "0.1.0"

# The public surface. Each name is imported on first use, so that `import reflectrl` stays instant.
_HOMES = {
    "search": "api",
    "design_reward": "api",
    "explore": "api",
    "train": "api",
    "resume": "jobs",
    "Result": "jobs",
    "Event": "runs.run",
    "InputError": "errors",
    "RunError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reflectrl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"reflectrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
