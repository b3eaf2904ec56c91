"""Trying an environment briefly, so that its faults are named before a model is paid."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policies.program import ProgramForm
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.episodes import Backend
from reflectrl.rollouts.history import MAX_SIZE, history_helps
from reflectrl.rollouts.noise import wandering
from reflectrl.rollouts.repeats import doubt, try_episode
from reflectrl.rollouts.routing import Routed
from reflectrl.rollouts.workers.call import Episode, Player
from reflectrl.rollouts.workers.pool import Workers
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.loading import LEAST_OPENING_SECONDS, load_task
from reflectrl.tasks.scenarios import read_scenarios
from reflectrl.tasks.simulator.stepping import Fault, Outcome
from reflectrl.tasks.task import Task

TRIAL_POLICIES = 4
TRIAL_STEPS = 20
RANDOM_WALKS = 16  # two mazes may differ only far from the start
HINT_EPISODES, HINT_HOLD = 8, 3
CHECK_TIMEOUT = 120.0


def check(
    task: Any,
    *,
    env_kwargs: dict[str, Any] | None = None,
    max_steps: int | None = None,
    python: str | None = None,
    episode_timeout: float = CHECK_TIMEOUT,
) -> dict[str, Any]:
    """Run a few whole episodes of a task. Raises InputError on a fault; lesser findings are under `warnings`."""
    if not episode_timeout > 0:
        raise InputError("--episode-timeout is in seconds. Give a positive number.")
    loaded = load_task(task, seconds=episode_timeout, kwargs=env_kwargs, max_steps=max_steps, python=python)
    texts = [loaded.facts.limit] if isinstance(loaded.facts.limit, str) else loaded.facts.limit
    loaded = replace(loaded, info_keys=Limits(texts, loaded.observation, loaded.action).info_keys)
    read_scenarios(None, loaded.facts.scenario)  # refuses a slip in one
    form = choose_form(loaded.observation, loaded.action)
    with closing(open_backend(loaded, episode_timeout=episode_timeout)) as backend:
        policies, outcomes = _trial_policies(form), []
        for policy in policies:
            outcomes.append(try_episode(backend.general.first, Episode(Player.of(policy), 0), loaded.max_steps))
            if outcomes[-1].failure:
                raise _refusal(loaded, outcomes[-1])
            if len(outcomes) == 1:
                warnings = _doubts(backend.general, policies, loaded.max_steps, outcomes[0])
        if not warnings and (hint := memory_hint(backend, loaded)):
            warnings.append(hint)
    if not loaded.facts.description:
        warnings.append("There is no description, so a model knows nothing of the goal. Add one in a TOML task file.")
    return {
        "task": loaded.name,
        "observation": list(loaded.observation.names),
        "action": list(loaded.action.choice_names or loaded.action.names),
        "policy": form.kind,
        "parameters": form.size,
        "max_steps": loaded.max_steps,
        "backend": backend.name,
        "random_return": float(np.mean([outcome.total for outcome in outcomes])),
        "warnings": warnings,
    }


def preflight(backend: Backend, task: Task, form: PolicyForm, seconds: float | None = None) -> list[str]:
    """A few steps before a search. Refuses a task that fails under every policy; returns lesser findings.

    `seconds` is the time that the whole run may take.
    """
    if not isinstance(backend, Routed):
        return []
    general, max_steps = backend.general, min(task.max_steps, TRIAL_STEPS)
    worker, timeout, failures = general.first, general.first.timeout, []
    worker.timeout = min(timeout, max(seconds or timeout, LEAST_OPENING_SECONDS))
    try:
        # A program's own faults are not the environment's.
        for policy in _trial_policies(choose_form(task.observation, task.action) if form.has_memory else form):
            episode = Episode(Player.of(policy), 0)
            outcome = try_episode(worker, episode, max_steps)
            if not outcome.failure:
                general.diagnosis.note(episode, max_steps, outcome)
                return _doubts(general, [policy], max_steps, outcome)
            if outcome.culprit == "hang" and worker.timeout < timeout:
                raise InputError(
                    f"{task.name} hung: {max_steps} steps took over {worker.timeout:g} s. "
                    "Fix that in the environment, or raise --max-seconds."
                )
            failures.append(outcome)
    finally:
        worker.timeout = timeout
    raise _refusal(task, failures[0])


def memory_hint(backend: Backend, task: Task) -> str | None:
    """Advice to search programs, if a few episodes of random actions show a state that the observation hides.

    An environment object is spared, since it may drive a real plant.
    """
    is_small = task.observation.size + task.action.size <= MAX_SIZE
    if not (isinstance(backend, Routed) and is_small) or task.is_live or task.is_trusted:
        return None
    players = [wandering(task.action, seed, HINT_HOLD) for seed in range(HINT_EPISODES)]
    played = backend.general.play(players, np.arange(HINT_EPISODES)[:, None], record=True, alone=True)
    if not history_helps([path for episodes in played for path in episodes.trajectories]):
        return None
    return (
        f"The past of {task.name} tells more of its next observation than the present does, so a controller with "
        "memory may do better. Try --policy program."
    )


def clock_warnings(task: Task, policy: Policy, name: str, timeout: float) -> list[str]:
    """A warning if the user's own controller follows the computer's clock. One in the subset cannot read it."""
    if not isinstance(policy.form, ProgramForm) or policy.form.in_subset:
        return []
    arguments = {"runner": policy.form.runner, "params": policy.params, "max_steps": task.max_steps}
    try:
        with closing(task.open(min(timeout, CHECK_TIMEOUT))) as host:
            found = host.call("ask", question="reflectrl.tasks.simulator.clock:clock_read", arguments=arguments)
    except (InputError, Fault):  # scoring it will name the fault
        return []
    if not found:
        return []
    step = f"dt={task.facts.step_seconds:g}" if task.facts.step_seconds else "its dt"
    return [
        f"{name} reads the computer's clock ({' in '.join(filter(None, found))}). Simulated steps take no real time, "
        f"so its integrals and timers go wrong, and its score is not what it would earn on the plant. Give it the "
        f"time of one step instead, as {step}, or count the steps."
    ]


def _trial_policies(form: PolicyForm) -> list[Policy]:
    random = np.random.default_rng(0)
    return [Policy(form, form.random_params(random, scale)) for scale in np.linspace(0, 1, TRIAL_POLICIES)]


def _refusal(task: Task, failed: Outcome) -> InputError:
    if task.info_keys and "the info of step" in str(failed.failure):
        return InputError(f"A limit cannot be checked: {failed.failure}. Correct its name, or add that entry to info.")
    return InputError(f"{task.name} does not work: {failed.failure}. Fix that in the environment.")


def _doubts(general: Workers, policies: list[Policy], max_steps: int, first: Outcome) -> list[str]:
    episodes = [Episode(Player.of(policy), 0) for policy in policies]
    if general.task.observation.combinations:
        episodes += [Episode(wandering(general.task.action, seed), seed) for seed in range(RANDOM_WALKS)]
    general.doubt = doubt(general, episodes, max_steps, first)
    return [general.doubt.note] if general.doubt else []
