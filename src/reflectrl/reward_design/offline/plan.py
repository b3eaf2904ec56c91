"""The optional last stage: which policy is trained and on what, checked before anything is spent."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from reflectrl.errors import InputError, RunError, require_extra
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.mlp import MlpForm
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import save_policy
from reflectrl.reward_design.data.transitions import Transitions
from reflectrl.reward_design.settings import RewardSettings
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.check import preflight
from reflectrl.rollouts.scoring import heldout_seeds, mean_interval
from reflectrl.runs.run import Run
from reflectrl.tabular import plain_name
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import Task

CLONED_SHARE = 0.1


@dataclass(frozen=True)
class TrainingPlan:
    data: Transitions
    form: MlpForm
    task: Task | None
    settings: RewardSettings

    @classmethod
    def make(cls, data: Transitions, names: tuple[Sequence[str], ...], settings: RewardSettings) -> "TrainingPlan":
        require_extra("offline", "torch", "safetensors")
        from reflectrl.runs.checkpoints import choose_device

        choose_device(settings.device)
        task = None if settings.env is None else load_task(settings.env)
        observation, action = (task.observation, task.action) if task else _layouts_of(data, *names)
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

    def carry_out(self, rewards: np.ndarray, run: Run) -> dict[str, Any]:
        from reflectrl.reward_design.offline.training import train_policy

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
    data: Transitions, observation_names: Sequence[str], action_names: Sequence[str]
) -> tuple[Layout, Layout]:
    """Without an environment, the actions are those within the range of the logs."""
    choices = data.action_choices()
    action: spaces.Space[Any]
    if choices is not None and np.ptp(choices) + 1 == len(choices):
        action = spaces.Discrete(len(choices), start=int(choices[0]))
    else:
        action = spaces.Box(data.actions.min(axis=0), data.actions.max(axis=0), dtype=data.actions.dtype.type)
    observation = spaces.Box(-np.inf, np.inf, data.observations.shape[1:], np.float64)
    return (
        Layout.of(observation, "observation").named(observation_names, "observation_names"),
        Layout.of(action, "action").named(action_names, "action_names"),
    )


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
    ours, theirs = ([plain_name(name) for name in names] for names in (logged, expected))
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise InputError(
            f"The data's {role} is {', '.join(logged)}, but the environment's is {', '.join(expected)}. Put the "
            f"columns in the environment's order; for a CSV file, by giving --{role}-columns once for each."
        )


def _score(policy: Policy, task: Task, settings: RewardSettings) -> dict[str, Any]:
    with closing(open_backend(task)) as backend:
        (episodes,) = backend.evaluate([policy], heldout_seeds(settings.seed, settings.heldout_episodes))
    if episodes.failure:
        raise RunError(f"The policy is saved, but {task.name} could not score it: {episodes.failure}.")
    mean, interval = mean_interval(episodes.returns)
    return {"heldout_return": mean, "heldout_ci": interval}
