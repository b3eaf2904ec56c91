"""The optional last stage of a reward run, which trains a policy on the labels and scores it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from reflectrl.base.csv_files import distinct_names
from reflectrl.base.errors import InputError, RunError, require_extra
from reflectrl.base.statistics import mean_interval
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.linear import MlpForm
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import save_policy
from reflectrl.prof.data.dataset import Dataset, Transitions, notice
from reflectrl.prof.settings import RewardSettings
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.check import preflight
from reflectrl.rollouts.scoring import heldout_seeds, play_verified
from reflectrl.runs.run import Run
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import Task

CLONED_SHARE = 0.1
MAX_CHOICE_SPAN = 128  # the network has an output for each whole number from the least choice to the greatest


@dataclass(frozen=True)
class TrainingPlan:
    """The data, the network and the task for training. It is made first, so that bad input costs nothing."""

    data: Transitions
    form: MlpForm
    task: Task | None
    settings: RewardSettings

    @classmethod
    def make(
        cls, dataset: Dataset, names: tuple[Sequence[str], Sequence[str]], settings: RewardSettings
    ) -> "TrainingPlan":
        """Check that the data, the learner and the environment fit each other, and choose the network."""
        require_extra("offline", "torch", "safetensors")
        from reflectrl.runs.checkpoints import choose_device

        choose_device(settings.device)
        task = None if settings.env is None else load_task(settings.env)
        data = dataset.transitions
        if task:
            observation, action = task.observation, task.action
            data = data.with_entries(
                _entry_order(dataset, "observation", observation), _entry_order(dataset, "action", action)
            )
        else:
            observation, action = _layouts_of(data, *names, allows_gaps=settings.learner != "td3+bc")
        _check_spaces(data, observation, action, settings)
        for role, given, layout in zip(("observation", "action"), names, (observation, action), strict=True):
            _check_order(role, given, layout.names)
        try:
            form = cast(MlpForm, choose_form(observation, action, "mlp", settings.hidden))
        except InputError as error:
            raise InputError(f"{str(error).partition('. ')[0]}. Lower --hidden.") from None
        if task:
            with closing(open_backend(task)) as backend:
                preflight(backend, task, form)
        return cls(data, form, task, settings)

    def train_and_score(self, rewards: np.ndarray, run: Run) -> dict[str, Any]:
        """Train and save the policy, score it if there is a task, and return the summary's figures.

        Behaviour cloning with labels imitates only the best tenth of the episodes.
        """
        from reflectrl.prof.learners import train_policy

        data, settings = self.data, self.settings
        if settings.learner == "bc" and settings.method != "bc":
            best = np.argsort(-data.returns(rewards), kind="stable")[: max(1, round(CLONED_SHARE * data.episode_count))]
            data, rewards = data.select(best), rewards[data.rows_of(best)]
        policy = train_policy(data, rewards, self.form, settings, run)
        save_policy(policy, run.folder)
        summary = {"learner": settings.learner, "updates": settings.updates}
        if task := self.task:
            summary |= run.recall("heldout", task.name, lambda: _score(policy, task, settings))
        return summary


def _layouts_of(
    data: Transitions, observation_names: Sequence[str], action_names: Sequence[str], allows_gaps: bool
) -> tuple[Layout, Layout]:
    """Infer the observation and action spaces from the logs, for a run that has no environment.

    Whole-numbered actions are choices. With `allows_gaps`, they need not be consecutive.
    """
    choices = data.action_choices()
    action: spaces.Space[Any]
    if choices is not None and np.ptp(choices) < (MAX_CHOICE_SPAN if allows_gaps else len(choices)):
        action = spaces.Discrete(int(np.ptp(choices)) + 1, start=int(choices[0]))
    else:
        if not (data.actions % 1).any():
            notice(
                "The logged actions are whole numbers, but are taken as continuous, so the policy may give values "
                "between them. If they are choices, log them as one column that counts 0, 1, 2."
            )
        action = spaces.Box(data.actions.min(axis=0), data.actions.max(axis=0), dtype=data.actions.dtype.type)
    observation = spaces.Box(-np.inf, np.inf, data.observations.shape[1:], np.float64)
    return (
        Layout.of(observation, "observation").named(observation_names, "observation_names"),
        Layout.of(action, "action").named(action_names, "action_names"),
    )


def _entry_order(dataset: Dataset, role: str, layout: Layout) -> list[int] | slice:
    """Return where each of the environment's entries lies in the data, if both keep their entries in a dict."""
    logged = dataset.keys.get(role)
    if logged is None:
        return slice(None)
    expected = [part.path for part in layout.parts for _ in range(part.size)]
    theirs, ours = (", ".join(dict.fromkeys(".".join(map(str, x)) for x in each)) for each in (expected, logged))
    if layout.template is None:
        notice(f"The data's {role} is a dict, and the environment's is flat. Its order is taken to be: {ours}.")
        return slice(None)
    if Counter(logged) != Counter(expected):
        raise InputError(
            f"The data's {role} holds {ours}, but the environment's holds {theirs}, or their sizes differ. "
            "Give the --env that the logs came from."
        )
    return [logged.index(part.path) + offset for part in layout.parts for offset in range(part.size)]


def _check_spaces(data: Transitions, observation: Layout, action: Layout, settings: RewardSettings) -> None:
    for name, layout, array in (("observation", observation, data.observations), ("action", action, data.actions)):
        if layout.size != array.shape[1]:
            raise InputError(
                f"The environment's {name} has {layout.size} entries, but the data's has {array.shape[1]}. "
                "Give the --env that the logs came from."
            )
    if action.kinds == ("discrete",):
        if settings.learner == "td3+bc":
            raise InputError("TD3+BC needs continuous actions, and these are discrete. Use --train iql or bc.")
        if not np.isin(data.actions, action.low + np.arange(action.counts[0])).all():
            raise InputError("The data holds actions that the environment lacks. Give the --env that it came from.")
    elif any(action.counts):
        raise InputError("Training needs continuous actions, or one discrete choice. Leave out --train.")


def _check_order(role: str, logged: Sequence[str], expected: Sequence[str]) -> None:
    """Raise `InputError` if the data has the environment's names in another order."""
    ours, theirs = distinct_names(logged), distinct_names(expected)
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise InputError(
            f"The data's {role} is {', '.join(logged)}, but the environment's is {', '.join(expected)}. Put the "
            f"columns in the environment's order; for a CSV file, by giving --{role}-columns once for each."
        )


def _score(policy: Policy, task: Task, settings: RewardSettings) -> dict[str, Any]:
    """Play the policy on held-out seeds, and return its mean return and any failures for the summary."""
    seeds = heldout_seeds(settings.seed, settings.heldout_episodes)
    with closing(open_backend(task)) as backend:
        episodes, notes = play_verified(backend, task, policy, seeds)
    earned = episodes.returns[np.isfinite(episodes.returns)]
    if not len(earned):
        cause = episodes.failure or next(iter(episodes.failures.values()), "no return was finite")
        raise RunError(f"The policy is saved, but {task.name} could not score it: {cause}.")
    # As in a search, a failed episode earns the worst return seen.
    mean, interval = mean_interval(np.where(np.isfinite(episodes.returns), episodes.returns, earned.min()))
    summary: dict[str, Any] = {"heldout_return": mean, "heldout_ci": interval}
    if failed := episodes.failures:
        cause = next(iter(failed.values()))
        notes.append(
            f"The simulator failed in {len(failed)} of {len(seeds)} episodes, which count as the worst: {cause}."
        )
        tally = {"count": len(failed), "episodes": len(seeds), "seeds": seeds[sorted(failed)[:20]].tolist()}
        summary["heldout_failures"] = tally | {"cause": cause}
    for note in notes:
        notice(note)
    return summary | ({"warnings": notes} if notes else {})
