"""Checks that try an environment briefly, so that its faults are reported before a model is paid.

They find out whether it runs, whether one seed always gives one episode, whether it has state that the observation does
not show, and whether a user's controller reads the computer's clock.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policies.program import ProgramForm
from reflectrl.rollouts.backends import RoutedBackend, open_backend
from reflectrl.rollouts.episodes import Backend, Trajectory
from reflectrl.rollouts.noise import random_actions
from reflectrl.rollouts.workers import Episode, Nondeterminism, Player, Worker, Workers
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.linear import is_log
from reflectrl.tasks.loading import MIN_LOADING_SECONDS, load_task
from reflectrl.tasks.scenarios import read_scenarios
from reflectrl.tasks.simulator.stepping import Outcome, SimulatorFault
from reflectrl.tasks.task import Task


def try_episode(worker: Worker, episode: Episode, max_steps: int) -> Outcome:
    """Play and record one episode. A crash is retried once, and after a failure the instance is replaced."""
    outcome = worker.play(episode, max_steps, record=True)
    if outcome.culprit == "crash":
        outcome = worker.play(episode, max_steps, record=True)
    if outcome.failure:
        worker.close()
    return outcome


def find_nondeterminism(
    general: Workers, episodes: list[Episode], max_steps: int, first: Outcome
) -> Nondeterminism | None:
    """Return why one seed does not always give one episode, or None if it does.

    `first` is the outcome of `episodes[0]`, which has just been played. That episode is played again on the same
    instance, and then all of them are compared between this instance and a new one.
    """
    task, worker = general.task, general.first
    again = try_episode(worker, episodes[0], max_steps)
    repeats_itself = is_same(first, again) or again.failure is not None
    if not repeats_itself and (wrapper := _stateful_wrapper(worker, episodes[0].seed, first)):
        return Nondeterminism(
            f"The wrapper {wrapper} of {task.name} carries state from one episode to the next, so a policy earns "
            "something else on a fresh instance than in the search. Remove the wrapper, since the search scales "
            "observations and rewards by itself, or give it fixed statistics."
        )
    instances_agree = repeats_itself
    if not (task.is_live or (task.is_trusted and repeats_itself)):
        ours = [first, *(try_episode(worker, episode, max_steps) for episode in episodes[1:] if repeats_itself)]
        general.close()
        theirs = [try_episode(worker, episode, max_steps) for episode in episodes[: len(ours)]]
        instances_agree = all(is_same(a, b) or a.failure or b.failure for a, b in zip(ours, theirs, strict=True))
    if repeats_itself and instances_agree:
        return None
    if repeats_itself:
        return Nondeterminism(
            f"Two instances of {task.name} differ: they gave different episodes from one seed, so a policy found on "
            "one may fail on the next. Draw what varies in reset(), from self.np_random, or fix it in the factory.",
            instances_differ=True,
        )
    remedy = "Call super().reset(seed=seed), and draw only from self.np_random."
    if instances_agree:
        remedy = "It carries state from one episode to the next: clear all of it in reset()."
    return Nondeterminism(f"{task.name} gave two different episodes from one seed, so runs will not repeat. {remedy}")


def is_same(a: Outcome, b: Outcome) -> bool:
    """Return whether two recorded episodes agree, apart from the last bits, in which a threaded solver may differ."""
    if a.length != b.length or not (a.recording and b.recording):
        return False
    return all(np.allclose(x, y, rtol=1e-9, atol=1e-12) for x, y in zip(a.recording[:3], b.recording[:3], strict=True))


def _stateful_wrapper(worker: Worker, seed: int, outcome: Outcome) -> str | None:
    with suppress(SimulatorFault):
        name: str | None = worker.opened().call("stateful_wrapper", actions=outcome.recording[1], seed=seed)
        return name
    worker.close()
    return None


MAX_STEPS, LEAST_STEPS = 1_200, 60
# The most entries of observation and action; with more, a few episodes cannot tell hidden state from nonlinearity.
MAX_SIZE = 9
PAST_OBSERVATIONS = 3
PAST_ACTIONS = (2, 16)  # how many past actions are tried: few for short episodes, many for a dead time
LEAST_UNEXPLAINED = 0.2  # an error below this share of an entry's typical change may be mere nonlinearity
MOST_LEFT = 0.7  # state counts as hidden if knowing the past cuts that error below this share


def history_helps(trajectories: Sequence[Trajectory]) -> bool:
    """Return whether a linear model of the past predicts some observation clearly better than any of the present.

    If so, the plant has hidden state. Models are fitted on every other step and scored on the rest. Too little data
    gives False.
    """
    episodes = [each for each in trajectories if len(each.rewards) > PAST_OBSERVATIONS]
    steps = sum(len(each.rewards) - PAST_OBSERVATIONS for each in episodes)
    if steps < LEAST_STEPS or _past(episodes[0], 1, 1).shape[1] > MAX_SIZE:
        return False
    rows = np.unique(np.linspace(0, steps - 1, MAX_STEPS).astype(int))

    def gathered(arrays: list[np.ndarray]) -> np.ndarray:
        values = np.vstack([each[PAST_OBSERVATIONS:] for each in arrays])[rows]
        return np.asarray((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12))

    changes = gathered([np.diff(each.observations, axis=0) for each in episodes])
    present = gathered([_past(each, 1, 1) for each in episodes])
    pasts = [gathered([_past(each, PAST_OBSERVATIONS, count) for each in episodes]) for count in PAST_ACTIONS]
    if not np.isfinite(changes).all() or not np.isfinite(pasts[-1]).all():
        return False

    linear, squares = 1 + present @ present.T, (present**2).sum(axis=1)
    distances = (squares[:, None] + squares - 2 * (linear - 1)) / present.shape[1]
    kernels = [linear, *(linear + np.exp(-distances / width) for width in (1, 8))]
    without = np.min([_error(kernel, changes) for kernel in kernels], axis=0)
    with_past = np.min([_error(1 + past @ past.T, changes) for past in pasts], axis=0)
    typical = np.quantile(abs(changes - np.median(changes, axis=0)), 0.6, axis=0)
    return bool(((typical > 1e-3) & (without > LEAST_UNEXPLAINED * typical) & (with_past < MOST_LEFT * without)).any())


def _past(episode: Trajectory, observations: int, actions: int) -> np.ndarray:
    """Return a row per step of the last few observations and actions. Before the start, the first is repeated."""
    steps = np.arange(len(episode.rewards))
    arrays = [(episode.observations, observations), (episode.actions, actions)]
    return np.hstack([array[np.maximum(steps - lag, 0)] for array, count in arrays for lag in range(count)])


def _error(kernel: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the typical error of kernel ridge regression on the half of the steps that it was not fitted to."""
    errors, is_odd = [], np.arange(len(targets)) % 2 == 1
    for known in (is_odd, ~is_odd):
        weights = np.linalg.solve(kernel[known][:, known] + 1e-4 * np.eye(known.sum()), targets[known])
        errors.append(abs(targets[~known] - kernel[~known][:, known] @ weights))
    return np.asarray(np.quantile(np.vstack(errors), 0.6, axis=0))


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
    """Play a few whole episodes of a task, and return its spaces, back end, random return and `warnings`.

    Raises InputError if the task does not work. A log alone is no task, and gives only a `task_file` to start from.
    """
    if not episode_timeout > 0:
        raise InputError("--episode-timeout is in seconds. Give a positive number.")
    if is_log(task):
        from reflectrl.tasks.linear.step_tests import starter_task_file

        return {"task_file": starter_task_file(Path(task).expanduser()), "warnings": []}
    loaded = load_task(task, seconds=episode_timeout, kwargs=env_kwargs, max_steps=max_steps, python=python)
    texts = [loaded.facts.limit] if isinstance(loaded.facts.limit, str) else loaded.facts.limit
    loaded = replace(loaded, info_keys=Limits(texts, loaded.observation, loaded.action).info_keys)
    read_scenarios(None, loaded.facts.scenario)  # raises for a mistake in a scenario
    form, is_program = choose_form(loaded.observation, loaded.action), loaded.facts.policy == "program"
    with closing(open_backend(loaded, episode_timeout=episode_timeout)) as backend:
        policies, outcomes = _trial_policies(form), []
        for policy in policies:
            outcomes.append(try_episode(backend.general.first, Episode(Player.of(policy), 0), loaded.max_steps))
            if outcomes[-1].failure:
                raise _refusal(loaded, outcomes[-1])
            if len(outcomes) == 1:
                warnings = _determinism_warnings(backend.general, policies, loaded.max_steps, outcomes[0])
        if not warnings and (hint := memory_hint(backend, loaded)):
            warnings.append(hint)
    if not loaded.facts.description:
        warnings.append("There is no description, so a model knows nothing of the goal. Add one in a TOML task file.")
    return {
        "task": loaded.name,
        "observation": list(loaded.observation.names),
        "action": list(loaded.action.choice_names or loaded.action.names),
        "policy": "program" if is_program else form.kind,
        "parameters": None if is_program else form.size,
        "max_steps": loaded.max_steps,
        "backend": backend.name,
        "random_return": float(np.mean([outcome.total for outcome in outcomes])),
        **(
            {"fitted_model": {key: fit[key] for key in fit if key != "variants"}}
            if (fit := loaded.fitted_model)
            else {}
        ),
        "warnings": warnings,
    }


def preflight(backend: Backend, task: Task, form: PolicyForm, seconds: float | None = None) -> list[str]:
    """Play a few steps before a search, and return warnings. Raises InputError if every trial policy fails.

    `seconds` is the time that the whole run may take.
    """
    if not isinstance(backend, RoutedBackend):
        return []
    general, max_steps = backend.general, min(task.max_steps, TRIAL_STEPS)
    worker, timeout, failures = general.first, general.first.timeout, []
    worker.timeout = min(timeout, max(seconds or timeout, MIN_LOADING_SECONDS))
    try:
        # A program's own faults are not the environment's.
        for policy in _trial_policies(choose_form(task.observation, task.action) if form.has_memory else form):
            episode = Episode(Player.of(policy), 0)
            outcome = try_episode(worker, episode, max_steps)
            if not outcome.failure:
                general.failure_checker.note(episode, max_steps, outcome)
                return _determinism_warnings(general, [policy], max_steps, outcome)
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
    """Return advice to search for programs, if episodes of random actions show state that the observation hides.

    An environment instance is not tested, since it may drive a real plant.
    """
    is_small = task.observation.size + task.action.size <= MAX_SIZE
    if not (isinstance(backend, RoutedBackend) and is_small) or task.is_live or task.is_trusted:
        return None
    players = [random_actions(task.action, seed, HINT_HOLD) for seed in range(HINT_EPISODES)]
    played = backend.general.play(players, np.arange(HINT_EPISODES)[:, None], record=True, alone=True)
    if not history_helps([path for episodes in played for path in episodes.trajectories]):
        return None
    return (
        f"The past of {task.name} tells more of its next observation than the present does, so a controller with "
        "memory may do better. Try --policy program."
    )


def clock_warnings(task: Task, policy: Policy, name: str, timeout: float) -> list[str]:
    """Return a warning if the user's controller depends on the computer's clock. The subset cannot read it."""
    if not isinstance(policy.form, ProgramForm) or policy.form.in_subset:
        return []
    arguments = {"runner": policy.form.runner, "params": policy.params, "max_steps": task.max_steps}
    try:
        with closing(task.open(min(timeout, CHECK_TIMEOUT))) as host:
            found = host.call("ask", question="reflectrl.tasks.simulator.clock:clock_read", arguments=arguments)
    except (InputError, SimulatorFault):  # scoring it will name the fault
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


def _determinism_warnings(general: Workers, policies: list[Policy], max_steps: int, first: Outcome) -> list[str]:
    """Test whether the task is deterministic, record the finding on `general`, and return it as warnings."""
    episodes = [Episode(Player.of(policy), 0) for policy in policies]
    if general.task.observation.combinations:
        episodes += [Episode(random_actions(general.task.action, seed), seed) for seed in range(RANDOM_WALKS)]
    general.nondeterminism = find_nondeterminism(general, episodes, max_steps, first)
    return [general.nondeterminism.note] if general.nondeterminism else []
