"""From cells to runs: every setting is checked, and the spending counted, before anything starts."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from logging import getLogger
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError, require_extra
from reflectrl.jobs import JOBS
from reflectrl.models.prompts import Prompts
from reflectrl.models.providers import find_model
from reflectrl.policies.kinds import choose_form
from reflectrl.policy_search.core.budget import plan as plan_search
from reflectrl.policy_search.problem import Problem, inherit, prepare
from reflectrl.policy_search.settings import DEFAULT_EPISODES
from reflectrl.policy_search.spaces.projected import Coordinates
from reflectrl.runs.settings import name_of
from reflectrl.runs.stored import SUMMARY
from reflectrl.studies.baselines.environment import mismatch
from reflectrl.studies.folders import PRICES, Contents, Folders
from reflectrl.studies.grid import SEARCH_ONLY_KEYS, Cell
from reflectrl.studies.manifest import Listing
from reflectrl.studies.salience.settings import SalienceSettings
from reflectrl.studies.settings import StudySettings
from reflectrl.tasks.loading import load_task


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
    listing = Listing(cell.task, cell.label, settings.method, model, 0, cell.job, "", threshold, cell.swept)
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
