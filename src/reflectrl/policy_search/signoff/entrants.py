"""From runs and controller files, as a user names them, to their policies and the bench that they meet on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError
from reflectrl.policies.controller_file import load_controller
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import load_policy
from reflectrl.policy_search.job import prepare
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.policy_search.signoff.bench import Bench
from reflectrl.runs.settings import PYTHON_OBJECT
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.scenarios import read_scenarios
from reflectrl.tasks.task import Task, is_live

MAX_EPISODES = 10_000_000
# The settings of a run that describe its plant.
KEPT = ("max_steps", "observation_names", "action_names", "limit", "robust", "failure_return", "episode_timeout")
KEPT_FOR_FACTORIES = ("env_kwargs", "scenario", "python")


@dataclass(frozen=True)
class Entrants:
    names: list[str]
    policies: list[Policy]
    bench: Bench
    warnings: list[str]


def is_controller_file(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".py" and not Path(path).expanduser().is_dir()


def seed_range(seed: int, episodes: int) -> range:
    if not 1 <= episodes <= MAX_EPISODES or not 0 <= seed < 2**62:
        raise InputError(f"Give 1 to {MAX_EPISODES:,} episodes, and a seed of 0 or more.")
    return range(seed, seed + episodes)


def load_entrants(paths: Sequence[str | Path], **plant: Any) -> Entrants:
    names = [str(path) for path in paths]
    runs = {name: (_search_run(name), load_policy(name)) for name in names if not is_controller_file(name)}
    bench, warnings = load_bench(runs, **plant)
    layouts = bench.task.observation, bench.task.action
    policies = [runs[name][1] if name in runs else load_controller(name, *layouts) for name in names]
    return Entrants(names, policies, bench, warnings)


def load_bench(
    runs: dict[str, tuple[StoredRun, Policy]], task: Any = None, limit: Any = None, scenario: Any = None, **options: Any
) -> tuple[Bench, list[str]]:
    """The first run's plant under all the runs' limits, and warnings about it.

    Whatever is given replaces the runs' own. `options` are settings of a search, and ignored if None.
    """
    stored = {name: run for name, (run, _) in runs.items()}
    given = {name: value for name, value in options.items() if value is not None}
    settings, loaded, limits, scenarios = prepare(_settings(list(stored.values()), task, given))
    for name, (_, policy) in runs.items():
        loaded = _with_names_of(policy, loaded, name)
    if limit is None:
        limit = [*limits.texts, *(text for run in stored.values() for text in _limits_of(run))]
    limits = Limits(limit, loaded.observation, loaded.action)
    scenarios = scenarios if scenario is None else read_scenarios(scenario)

    warnings = []
    for name, run in stored.items() if task is None else ():
        if run.settings["task"] != settings.task:
            warnings.append(f"{name} was found on another task, and is scored on {loaded.name}.")
        elif run.record.get("source_hash") not in (None, loaded.source_hash):
            warnings.append(f"The simulator's source has changed since {name} was found.")
    if hidden := sorted({key for each in scenarios for key in each.kwargs} & given.get("env_kwargs", {}).keys()):
        warnings.append(f"The scenarios override {', '.join(hidden)} of --env-kwargs. Give a --scenario of your own.")
    return Bench(replace(loaded, info_keys=limits.info_keys), scenarios, limits, settings), warnings


def _search_run(path: str | Path) -> StoredRun:
    run = StoredRun(Path(path).expanduser())
    if run.job != "search":
        raise InputError(
            f"{path} is a run of `{run.job}`, whose score is in its summary. Give a search, or a .py file."
        )
    return run


def _settings(runs: list[StoredRun], task: Any, given: dict[str, Any]) -> SearchSettings:
    if task is None and not runs:
        raise InputError("A controller file names no plant. Give one with --task, or task= in Python.")
    first = runs[0].settings if runs else {}
    if task is None and first["task"].startswith(PYTHON_OBJECT):
        raise InputError("This run's task was a Python object. Give it again with --task, or task= in Python.")
    scenario = next((run.settings["scenario"] for run in runs if run.settings.get("scenario")), None)
    inherited = first | {"scenario": scenario}
    kept = {
        name: inherited[name] for name in KEPT + (() if is_live(task) else KEPT_FOR_FACTORIES) if inherited.get(name)
    }
    kept |= {"failure_return": first.get("failure_return"), "task": first["task"] if task is None else task}
    return SearchSettings.parse(**kept | given, model="none")


def _limits_of(run: StoredRun) -> list[str]:
    """Also those that came from its task file."""
    return list(((run.summary or {}).get("heldout_violations") or {}).get("margins", run.settings.get("limit") or ()))


def _with_names_of(policy: Policy, task: Task, path: str | Path) -> Task:
    """A task that names no entries takes the policy's names, which the run's limits are written in."""
    form = policy.form
    if (task.observation.counts, task.action.parts) != (form.observation.counts, form.action.parts):
        raise InputError(f"The spaces of {task.name} are not those of {path}. Give the task that it was found on.")
    if not task.facts.observation_names:
        task = replace(task, observation=replace(task.observation, names=form.observation.names))
    return (
        task if task.facts.action_names else replace(task, action=replace(form.action, template=task.action.template))
    )
