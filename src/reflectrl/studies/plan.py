"""Planning a study's runs. Every setting is checked, and the spending counted, before anything starts.

Each run's folder is named by a hash of all that decides its result, so a study reuses only the runs that it still asks
for.
"""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from logging import getLogger
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, require_extra
from reflectrl.base.files import read_text, read_toml
from reflectrl.evaluation.loading import is_controller_file
from reflectrl.evaluation.problem import Problem, inherit, prepare
from reflectrl.jobs import JOBS, MOVABLE_SETTINGS
from reflectrl.models.costs import Workload, require_prices
from reflectrl.models.prompts import Prompts
from reflectrl.models.providers import find_model
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.storage import data_files, load_controller, load_policy, policy_to_json
from reflectrl.policy_search.llm.workload import workloads
from reflectrl.policy_search.methods import OwnMethod
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.settings import DEFAULT_EPISODES, OwnMethodName, SearchSettings
from reflectrl.policy_search.state import plan as plan_search
from reflectrl.runs.inputs import Inputs, files_given, files_named_in, neighbours
from reflectrl.runs.run import fingerprint
from reflectrl.runs.settings import name_of
from reflectrl.runs.stored import RECORD, SUMMARY, StoredRun
from reflectrl.runs.user_code import is_factory_reference, split_reference
from reflectrl.studies.baselines import learner_class, unmet_need
from reflectrl.studies.grid import SEARCH_ONLY_KEYS, Cell, StudySettings
from reflectrl.studies.kinds import kind_of
from reflectrl.studies.outcomes import ListedRun
from reflectrl.studies.salience import SalienceSettings
from reflectrl.tasks.loading import is_task_file, load_task
from reflectrl.tasks.task import Task

RUNS = "runs"
SIMULATOR_JOBS = ("search", "baseline")
PRICES = ("prompt_price", "completion_price")


@dataclass(frozen=True)
class PlannedRun:
    """One run, with its checked settings and the most episodes and calls that it will spend."""

    listing: ListedRun
    settings: Any
    episodes: int
    calls: int
    workloads: tuple[Workload, ...] = ()  # the rough size of those calls

    def is_finished(self, folder: Path) -> bool:
        return (folder / self.listing.folder / SUMMARY).exists()


@dataclass
class Plan:
    """The runs of a study, and a sentence for each method that is left out on some task."""

    # Each chain is a run and, where asked for, the paired replay that needs it.
    chains: list[list[PlannedRun]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def runs(self) -> list[PlannedRun]:
        return [run for chain in self.chains for run in chain]


def make_plan(study: StudySettings, cells: list[Cell], out: Path = Path()) -> Plan:
    """Check each cell and return its runs, one for each seed. The study's folder `out` may hold some already."""
    plan, folders = Plan(), FolderNames(out)
    budgets: dict[str, list[int]] = defaultdict(list)
    left_out: dict[tuple[str, str], list[str]] = defaultdict(list)
    checker = _Checker(study)
    for cell in cells:
        checked = None
        for seed in study.seeds:
            if checked is None or "{seed}" in "".join(cell.templates.values()):
                checked = checker.check(cell, seed)
            if isinstance(checked, str):
                left_out[cell.label, checked].append(cell.task)
                break
            first, inputs = checked
            budgets[cell.task] += [first.episodes] if cell.job in SIMULATOR_JOBS else []
            settings = first.settings.model_copy(update={"seed": seed})
            listing = replace(first.listing, seed=seed, folder=folders.name(cell.job, settings, inputs))
            plan.chains.append([replace(first, listing=listing, settings=settings)])
            if proposals := cell.analysis.salience_proposals:
                plan.chains[-1].append(_paired_replay(plan.chains[-1][0], proposals))
    for (label, need), tasks in left_out.items():
        plan.skipped.append(f"{label} is left out on {', '.join(tasks)}: it needs {need}.")
    if not plan.chains:
        raise InputError(" ".join(["The study has no run.", *plan.skipped, "Choose other methods, or set a model."]))
    if unmatched := [task for task, episodes in budgets.items() if episodes and min(episodes) < 0.9 * max(episodes)]:
        getLogger(__name__).warning(
            f"On {', '.join(unmatched)}, `iterations` or the papers' number of calls leaves some methods fewer "
            "episodes than others. For matched budgets, set only `episodes`."
        )
    return plan


class _Checker:
    """Checks a study's cells. What many of them share, such as the hash of a model's weights, is found only once."""

    def __init__(self, study: StudySettings) -> None:
        self._study = study
        self._tasks: dict[tuple[str, ...], Any] = {}
        self._inputs_of: Callable[[str], Inputs] = cache(_inputs_of)

    def check(self, cell: Cell, seed: int) -> tuple[PlannedRun, "InputHash"] | str:
        """Check a cell, and return its run for this seed, or what the method needs if it does not suit the task."""
        try:
            return self._check(cell, JOBS[cell.job].parse(cell.values_for(seed)))
        except InputError as error:
            raise InputError(f"{cell.label} on {cell.task}: {error}") from None

    def _check(self, cell: Cell, settings: Any) -> tuple[PlannedRun, "InputHash"] | str:
        kind, threshold, task, problem = kind_of(cell.job), cell.analysis.target_success, None, None
        row = cell.task, *sorted(cell.values.keys() & kind.task_keys)  # a method may use only some of its keys
        if cell.job in SIMULATOR_JOBS:
            # The task is loaded without the method's settings, so that a sweep of tau_c (the return above which R2PO's
            # critic changes little) does not move the threshold.
            task = load_task(settings.task, kwargs=settings.env_kwargs, max_steps=settings.max_steps)
            candidates = (cell.analysis.threshold, task.facts.tau_c, task.facts.target, task.facts.optimum)
            threshold = next((value for value in candidates if value is not None), None)
            search_only = [key for key in SEARCH_ONLY_KEYS if key in cell.search_only_keys or getattr(task.facts, key)]
            if cell.job == "baseline" and search_only:
                return f"a task without `{search_only[0]}`"
            if cell.job == "baseline" and (need := unmet_need(settings.method, task)):
                return need
            if cell.job == "search":
                if not (settings.episodes or settings.iterations or "max_env_steps" in search_only):
                    settings = settings.model_copy(update={"episodes": DEFAULT_EPISODES})
                problem = inherit(prepare(settings))
                task = problem.task
            episodes, work = _check_search(problem) if problem else (_check_baseline(settings), [])
            # Of a search's other files, `InputHash` knows which count.
            named = [getattr(settings, key) for key in cell.templates]
        else:
            if row not in self._tasks:
                self._tasks[row] = kind.check_task(settings)
            episodes, work = kind.episodes(settings), kind.workloads(settings)
            named = [] if cell.job == "function" else list(settings.model_dump(mode="json").values())
        calls, model = sum(each.calls for each in work), "none"
        if calls:
            find_model(work[0].settings)
            Prompts(f"reflectrl.{JOBS[cell.job].package}", settings.prompts)
            for each in work if self._study.max_cost is not None else ():
                require_prices(each.settings)
            model = cell.templates.get("reflector") or cell.templates.get("model") or name_of(work[0].settings.model)
        read = Inputs.of_files(files_given([each for each in named if isinstance(each, dict)], []))
        for text in filter(lambda each: isinstance(each, str), named):
            read |= self._inputs_of(text)
        listing = ListedRun(cell.task, cell.label, str(settings.method), model, 0, cell.job, "", threshold, cell.swept)
        inputs = InputHash.of(cell.job, settings, task, problem, bool(calls), read, self._tasks.get(row))
        return PlannedRun(listing, settings, episodes, calls, tuple(work)), inputs


def _inputs_of(setting: str) -> Inputs:
    """Return the files that a checked setting names: a factory's modules and data, kept replies, a file or a folder."""
    if is_factory_reference(setting):
        file, _ = split_reference(setting)
        sources = {file: read_text(file)} | dict(neighbours(read_text(file), file).values())
        return Inputs.of_files([*sources, *files_named_in(sources)])
    path = Path(setting.removeprefix("replay:"))
    if not path.is_absolute():
        return Inputs()
    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path, which is relative to the study file.")
    return Inputs.of_files(each for each in [path, *path.rglob("*")] if each.suffix != ".html")  # a report is no input


def _check_search(problem: Problem[SearchSettings]) -> tuple[int, list[Workload]]:
    """Check the policy class and the critic's model. Return the most episodes, and the calls with their size."""
    settings, task, _, scenarios = problem
    Coordinates(choose_form(task.observation, task.action, settings.policy, settings.hidden), settings.projection)
    if critic := settings.for_critic():
        find_model(critic)
    spending = plan_search(settings, task, sum(not each.heldout_only for each in scenarios) or 1)
    return int(min(spending.episodes, spending.steps)), workloads(settings, task, spending)


def _check_baseline(settings: Any) -> int:
    """Check that the learner is installed and takes the options, and return its episodes."""
    require_extra("baselines", "stable_baselines3", "sb3_contrib")
    if settings.options:
        learner_class(settings)
    return int(settings.episodes)


def _paired_replay(search: PlannedRun, proposals: int) -> PlannedRun:
    """Return the run that tests whether the worst rollout misleads the critic (salience bias).

    It has the critic revise each of `proposals` of the search's proposals twice: with and without that rollout.
    """
    settings = SalienceSettings(**dict(search.settings), source=Path(search.listing.folder).name, proposals=proposals)
    listing = replace(search.listing, job="salience", folder=f"{search.listing.folder}-salience{proposals}")
    critic = replace(search.workloads[-1], calls=settings.planned_calls)
    return PlannedRun(listing, settings, settings.planned_episodes, settings.planned_calls, (critic,))


@dataclass(frozen=True)
class InputHash:
    """A hash of what a cell's runs read besides their settings: the task's files, the start and the prompts."""

    key: str
    source_hash: str | None
    can_reuse_format_2: bool  # whether a run of format 2 recorded enough to show that it had the same inputs

    @classmethod
    def of(
        cls,
        job: str,
        settings: Any,
        task: Task | None,
        problem: Problem[SearchSettings] | None,
        calls_model: bool,
        files_read: Inputs,
        task_identity: Any,
    ) -> "InputHash":
        inputs = files_read | (task.inputs if task else Inputs())
        parts = [_source_of(getattr(settings, kind_of(job).task_setting)), *[task_identity] * bool(task_identity)]
        if isinstance(settings.method, OwnMethodName):
            parts.append(OwnMethod(settings).revision)
        can_reuse_format_2 = not parts[0] and all(path.lower().endswith((".py", ".fmu")) for path in inputs.files)
        if problem:
            parts += [problem.limits.texts, [each.flag for each in problem.scenarios]]
        if problem and (path := problem.settings.start):
            layouts = problem.task.observation, problem.task.action
            start = load_controller(path, *layouts) if is_controller_file(path) else load_policy(path)
            parts.append(stored := policy_to_json(start))
            inputs |= Inputs.of_files(data_files(start))
            can_reuse_format_2 &= bool(settings.start) and Path(path).is_file() and "unchecked_file" not in stored
        if calls_model:
            folders = [files(f"reflectrl.{JOBS[job].package}") / "prompts", settings.prompts]
            templates = {file.name: file for each in folders if each for file in Path(str(each)).glob("*.jinja")}
            parts.append(sorted((name, read_text(file)) for name, file in templates.items()))
            can_reuse_format_2 &= not settings.prompts
        return cls(fingerprint([parts, inputs.identity]), task.source_hash if task else None, can_reuse_format_2)


class FolderNames:
    """Names the folder of each run of the study in `out`, relative to it."""

    def __init__(self, out: Path) -> None:
        self._out, self._taken = out, Counter[str]()

    def name(self, job: str, settings: Any, inputs: InputHash) -> str:
        """Return the folder for a run with these settings and inputs.

        Format 2 hashed the settings only. A stored run with such a name is reused if its record shows the same inputs.
        """
        hashed = settings.model_dump(mode="json", exclude_defaults=True, exclude={*MOVABLE_SETTINGS, *PRICES})
        task = getattr(settings, kind_of(job).task_setting)
        if is_task_file(task):
            hashed["task file"] = str(sorted(read_toml(task).items()))
        if isinstance(start := hashed.get("start"), str) and Path(start).is_file():
            hashed["start file"] = read_text(start)
        in_format_2 = self._unique_name(task, settings, hashed)
        exists = inputs.can_reuse_format_2 and (self._out / in_format_2 / RECORD).is_file()
        if exists and StoredRun(self._out / in_format_2).record.get("source_hash") == inputs.source_hash:
            return in_format_2
        return self._unique_name(task, settings, hashed | {"contents": inputs.key})

    def _unique_name(self, task: Any, settings: Any, hashed: dict[str, Any]) -> str:
        """Return the name for these settings, with a number added if the study has the same run more than once."""
        task = re.sub(r"\W+", "-", Path(name_of(task)).name, flags=re.ASCII).strip("-")[:40] or "task"
        name = f"{task}-{settings.method}-seed{settings.seed}-{fingerprint(sorted(hashed.items()))[:8]}"
        self._taken[name] += 1
        return f"{RUNS}/{name}" + (f"-{self._taken[name]}" if self._taken[name] > 1 else "")


def _source_of(task: Any) -> Any:
    """Return the source of a task that is a Python object, since the settings hold only its name."""
    with suppress(OSError, TypeError):
        if not isinstance(task, str):
            return inspect.getsource(task if callable(task) else type(getattr(task, "unwrapped", task)))
    return None
