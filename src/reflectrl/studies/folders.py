"""Naming a run's folder by all that decides its result, so that a study reuses only the runs it still asks for."""

import inspect
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from reflectrl.files import read_text, read_toml
from reflectrl.jobs import JOBS, MOVABLE_SETTINGS
from reflectrl.policies.controller_file import data_files, load_controller
from reflectrl.policies.storage import load_policy, policy_to_json
from reflectrl.policy_search.problem import Problem
from reflectrl.policy_search.signoff.entrants import is_controller_file
from reflectrl.runs.inputs import Inputs
from reflectrl.runs.run import fingerprint
from reflectrl.runs.settings import name_of
from reflectrl.runs.stored import RECORD, StoredRun
from reflectrl.tasks.loading import is_task_file
from reflectrl.tasks.task import Task

RUNS = "runs"
PRICES = ("prompt_price", "completion_price")


@dataclass(frozen=True)
class Contents:
    """What a cell's runs read besides their settings."""

    key: str
    source_hash: str | None
    was_recorded: bool  # format 2 recorded enough to tell whether one of its runs read the same

    @classmethod
    def of(cls, job: str, settings: Any, task: Task | None, problem: Problem | None, calls_model: bool) -> "Contents":
        inputs, parts = task.inputs if task else Inputs(), [_code_of(settings.task)]
        was_recorded = not parts[0] and all(path.lower().endswith((".py", ".fmu")) for path in inputs.files)
        if problem:
            parts += [problem.limits.texts, [each.flag for each in problem.scenarios]]
        if problem and (path := problem.settings.start):
            layouts = problem.task.observation, problem.task.action
            start = load_controller(path, *layouts) if is_controller_file(path) else load_policy(path)
            parts.append(stored := policy_to_json(start))
            inputs |= Inputs.of_files(data_files(start))
            was_recorded &= bool(settings.start) and Path(path).is_file() and "unchecked_file" not in stored
        if calls_model:
            folders = [files(f"reflectrl.{JOBS[job].package}") / "prompts", settings.prompts]
            templates = {file.name: file for each in folders if each for file in Path(str(each)).glob("*.jinja")}
            parts.append(sorted((name, read_text(file)) for name, file in templates.items()))
            was_recorded &= not settings.prompts
        return cls(fingerprint([parts, inputs.identity]), task.source_hash if task else None, was_recorded)


class Folders:
    """Hands out the folders of the study in `out`, relative to it."""

    def __init__(self, out: Path) -> None:
        self._out, self._taken = out, Counter[str]()

    def name(self, settings: Any, contents: Contents) -> str:
        decisive = settings.model_dump(mode="json", exclude_defaults=True, exclude={*MOVABLE_SETTINGS, *PRICES})
        if is_task_file(settings.task):
            decisive["task file"] = str(sorted(read_toml(settings.task).items()))
        if isinstance(start := decisive.get("start"), str) and Path(start).is_file():
            decisive["start file"] = read_text(start)
        in_format_2 = self._take(settings, decisive)
        is_there = contents.was_recorded and (self._out / in_format_2 / RECORD).is_file()
        if is_there and StoredRun(self._out / in_format_2).record.get("source_hash") == contents.source_hash:
            return in_format_2
        return self._take(settings, decisive | {"contents": contents.key})

    def _take(self, settings: Any, decisive: dict[str, Any]) -> str:
        task = re.sub(r"\W+", "-", Path(name_of(settings.task)).name, flags=re.ASCII).strip("-")[:40] or "task"
        name = f"{task}-{settings.method}-seed{settings.seed}-{fingerprint(sorted(decisive.items()))[:8]}"
        self._taken[name] += 1
        return f"{RUNS}/{name}" + (f"-{self._taken[name]}" if self._taken[name] > 1 else "")


def _code_of(task: Any) -> Any:
    """Of a task that is a Python object, whose settings hold only its name."""
    with suppress(OSError, TypeError):
        if not isinstance(task, str):
            return inspect.getsource(task if callable(task) else type(getattr(task, "unwrapped", task)))
    return None
