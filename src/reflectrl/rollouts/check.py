"""Trying an environment briefly, so that its faults are named before a model is paid."""

from contextlib import closing
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.episodes import Backend, Episodes
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.task import Task

TRIAL_POLICIES = 4


def check(task: Any, *, env_kwargs: dict[str, Any] | None = None, max_steps: int | None = None) -> dict[str, Any]:
    """Run a few whole episodes of a task. Raises InputError on a fault; lesser findings are under `warnings`."""
    loaded = load_task(task, kwargs=env_kwargs, max_steps=max_steps)
    form = choose_form(loaded.observation, loaded.action)
    with closing(open_backend(loaded)) as backend:
        policies = _trial_policies(form)
        results = backend.evaluate(policies, [0, 0], record=True)
        _refuse_failures(loaded, [result for result in results if result.failure])
        name = backend.name
    warnings = _doubts(loaded, results)
    if not loaded.facts.description:
        warnings.append("There is no description, so a model knows nothing of the goal. Add one in a TOML task file.")
    return {
        "task": loaded.name,
        "observation": list(loaded.observation.names),
        "action": list(loaded.action.choice_names or loaded.action.names),
        "policy": form.kind,
        "parameters": form.size,
        "max_steps": loaded.max_steps,
        "backend": name,
        "random_return": float(np.mean([result.returns[0] for result in results])),
        "warnings": warnings,
    }


def preflight(backend: Backend, task: Task, form: PolicyForm, seconds: float | None = None) -> list[str]:
    """A few steps before a search. Refuses a task that fails under every policy; returns lesser findings."""
    failures = []
    for policy in _trial_policies(form):
        [result] = backend.evaluate([policy], [0, 0], record=True)
        if not result.failure:
            return _doubts(task, [result])
        failures.append(result)
    _refuse_failures(task, failures)
    return []


def _trial_policies(form: PolicyForm) -> list[Policy]:
    random = np.random.default_rng(0)
    return [Policy(form, form.random_params(random, scale)) for scale in np.linspace(0, 1, TRIAL_POLICIES)]


def _refuse_failures(task: Task, failures: list[Episodes]) -> None:
    if failures:
        raise InputError(f"{task.name} does not work: {failures[0].failure}. Fix that in the environment.")


def _doubts(task: Task, results: list[Episodes]) -> list[str]:
    doubts = []
    pairs = [result.trajectories for result in results]
    if not all(
        np.array_equal(a.observations, b.observations) and np.array_equal(a.rewards, b.rewards) for a, b in pairs
    ):
        doubts.append(
            f"{task.name} gave two different episodes from one seed, so runs will not repeat. "
            "Call super().reset(seed=seed), and draw only from self.np_random."
        )
    return doubts
