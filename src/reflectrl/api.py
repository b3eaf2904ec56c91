"""One function for each job. `options` are the command's flags, with `_` for `-`."""

from pathlib import Path
from typing import Any

from reflectrl.jobs import Result, start
from reflectrl.runs.run import Callback


def search(task: Any, *, out: str | Path | None = None, callback: Callback | None = None, **options: Any) -> Result:
    """Search for a small policy.

    `task` is a catalogue name, a Gymnasium id, `file.py:factory`, a TOML file, an environment or a factory.
    `model` is a spec such as `ollama:gpt-oss:20b`, or any callable from messages to text.
    """
    return start("search", {"task": task, **options}, out, callback)


def design_reward(
    data: Any, *, out: str | Path | None = None, callback: Callback | None = None, **options: Any
) -> Result:
    """Write reward code from logs without rewards, given `expert=` episodes and a `describe=` file."""
    return start("reward", {"data": data, **options}, out, callback)


def explore(task: Any, *, out: str | Path | None = None, callback: Callback | None = None, **options: Any) -> Result:
    """Find instructions under which a policy succeeds, and transfer that skill to its original instruction."""
    return start("explore", {"task": task, **options}, out, callback)


def train(task: Any, *, out: str | Path | None = None, callback: Callback | None = None, **options: Any) -> Result:
    """Fine-tune a language-model agent on a text task."""
    return start("train", {"task": task, **options}, out, callback)
