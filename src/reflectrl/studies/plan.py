"""From cells to runs: each is checked, counted, and given a folder named by all that decides its result."""

import inspect
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.resources import files
from logging import getLogger
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, require_extra
from reflectrl.base.files import read_text, read_toml
from reflectrl.evaluation.entrants import is_controller_file
from reflectrl.jobs import JOBS, MOVABLE_SETTINGS
from reflectrl.models.prompts import Prompts
from reflectrl.models.providers import find_model
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.storage import data_files, load_controller, load_policy, policy_to_json
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.own_method import OwnMethod
from reflectrl.policy_search.problem import Problem, inherit, prepare
from reflectrl.policy_search.settings import DEFAULT_EPISODES, OwnMethodName
from reflectrl.policy_search.state import plan as plan_search
from reflectrl.runs.inputs import Inputs
from reflectrl.runs.run import fingerprint
from reflectrl.runs.settings import name_of
from reflectrl.runs.stored import RECORD, SUMMARY, StoredRun
from reflectrl.studies.baselines.environment import mismatch
from reflectrl.studies.grid import SEARCH_ONLY_KEYS, Cell, StudySettings
from reflectrl.studies.outcomes import Listing
from reflectrl.studies.salience.settings import SalienceSettings
from reflectrl.tasks.loading import is_task_file, load_task
from reflectrl.tasks.task import Task

# Naming a run's folder by all that decides its result, so that a study reuses only the runs it still asks for.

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
        if isinstance(settings.method, OwnMethodName):
            parts.append(OwnMethod(settings).REVISION)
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


# From cells to runs: every setting is checked, and the spending counted, before anything starts.


@dataclass(frozen=True)
class Assignment:
    """One run, and the most that it will spend."""

    listing: Listing
    settings: Any
    episodes: int
    calls: int

    def is_finished(self, folder: Path) -> bool:
        return (folder / self.listing.folder / SUMMARY).exists()


@dataclass
class Plan:
    # Each chain is a run and, where asked for, the paired replay that needs it.
    chains: list[list[Assignment]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def assignments(self) -> list[Assignment]:
        return [assignment for chain in self.chains for assignment in chain]


def make_plan(study: StudySettings, cells: list[Cell], out: Path = Path()) -> Plan:
    """`out` is the study's folder, which may hold some of the runs."""
    plan, folders = Plan(), Folders(out)
    budgets: dict[str, list[int]] = defaultdict(list)
    unfit: dict[tuple[str, str], list[str]] = defaultdict(list)
    for cell in cells:
        try:
            checked = _check(cell, study)
        except InputError as error:
            raise InputError(f"{cell.label} on {cell.task}: {error}") from None
        if isinstance(checked, str):
            unfit[cell.label, checked].append(cell.task)
            continue
        first, contents = checked
        budgets[cell.task].append(first.episodes)
        for seed in study.seeds:
            settings = first.settings.model_copy(update={"seed": seed})
            listing = replace(first.listing, seed=seed, folder=folders.name(settings, contents))
            plan.chains.append([replace(first, listing=listing, settings=settings)])
            if proposals := cell.analysis.salience_proposals:
                plan.chains[-1].append(_paired_replay(plan.chains[-1][0], proposals))
    for (label, need), tasks in unfit.items():
        plan.skipped.append(f"{label} is left out on {', '.join(tasks)}: it needs {need}.")
    if not plan.chains:
        raise InputError(" ".join(["The study has no run.", *plan.skipped, "Choose other methods, or set a model."]))
    if unmatched := [task for task, episodes in budgets.items() if min(episodes) < 0.9 * max(episodes)]:
        getLogger(__name__).warning(
            f"On {', '.join(unmatched)}, `iterations` leaves some methods fewer episodes than others. "
            "For matched budgets, set only `episodes`."
        )
    return plan


def _check(cell: Cell, study: StudySettings) -> tuple[Assignment, Contents] | str:
    """The cell's run for any seed, or what its method needs and its task lacks."""
    budget = {"episodes": DEFAULT_EPISODES} if cell.job == "search" and "iterations" not in cell.values else {}
    settings: Any = JOBS[cell.job].parse(budget | cell.values)
    threshold, task, problem = cell.analysis.threshold, None, None
    if cell.job == "function":
        episodes, calls = 0, settings.iterations if settings.method == "props" else 0
    else:
        # Without the method's own settings: a sweep of tau_c must not move the threshold.
        task = load_task(settings.task, kwargs=settings.env_kwargs, max_steps=settings.max_steps)
        marks = (threshold, task.facts.tau_c, task.facts.target, task.facts.optimum)
        threshold = next((mark for mark in marks if mark is not None), None)
        demands = [key for key in SEARCH_ONLY_KEYS if key in cell.demands or getattr(task.facts, key)]
        if cell.job == "baseline" and demands:
            return f"a task without `{demands[0]}`"
        if cell.job == "baseline" and (lack := mismatch(settings.method, task)):
            return lack
        if cell.job == "search":
            problem = inherit(prepare(settings))
            task = problem.task
        episodes, calls = _check_search(problem) if problem else _check_baseline(settings)
    if calls:
        find_model(settings)
        Prompts(f"reflectrl.{JOBS[cell.job].package}", settings.prompts)
        if study.max_cost is not None and any(getattr(settings, price) is None for price in PRICES):
            raise InputError("max_cost needs prompt_price and completion_price, each for a million tokens. Add them.")
    model = name_of(settings.model) if calls else "none"
    listing = Listing(cell.task, cell.label, str(settings.method), model, 0, cell.job, "", threshold, cell.swept)
    return Assignment(listing, settings, episodes, calls), Contents.of(cell.job, settings, task, problem, bool(calls))


def _check_search(problem: Problem) -> tuple[int, int]:
    settings, task, _, scenarios = problem
    Coordinates(choose_form(task.observation, task.action, settings.policy, settings.hidden), settings.projection)
    if critic := settings.for_critic():
        find_model(critic)
    spending = plan_search(settings, task, sum(not each.heldout_only for each in scenarios) or 1)
    return spending.episodes, spending.calls


def _check_baseline(settings: Any) -> tuple[int, int]:
    require_extra("baselines", "stable_baselines3", "sb3_contrib")
    if settings.options:
        JOBS["baseline"].load("job", "learner_class")(settings)
    return settings.episodes, 0


def _paired_replay(search: Assignment, proposals: int) -> Assignment:
    settings = SalienceSettings(**dict(search.settings), source=Path(search.listing.folder).name, proposals=proposals)
    listing = replace(search.listing, job="salience", folder=f"{search.listing.folder}-salience{proposals}")
    return Assignment(listing, settings, settings.planned_episodes, settings.planned_calls)
