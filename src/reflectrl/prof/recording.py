"""Recording a data set of mixed quality from the policies that a search tried."""

import io
from contextlib import closing
from logging import getLogger
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from reflectrl.base.errors import InputError, command
from reflectrl.base.files import write_outputs
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import policy_from_json
from reflectrl.rollouts.backends import open_general
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.rollouts.noise import noisy
from reflectrl.runs.run import derive_seed
from reflectrl.runs.settings import Settings
from reflectrl.runs.stored import FORMAT_VERSION, StoredRun
from reflectrl.tasks.loading import kept_task_file, task_of_run
from reflectrl.tasks.task import Task

FILES = DATA, EXPERT, DESCRIPTION = "data.npz", "expert.npz", "task.md"
WORST_QUANTILE = 0.05  # one disastrous policy must not stretch the scale


class RecordSettings(Settings):
    """The bounds of the arguments of `record`."""

    episodes: int = Field(ge=2, le=1_000_000)
    experts: int = Field(ge=1)
    noise: float = Field(ge=0, le=1)
    seed: int = Field(ge=0)


def record(
    folder: str | Path,
    *,
    out: str | Path,
    episodes: int = 200,
    experts: int = 1,
    noise: float = 0.1,
    seed: int = 0,
    task: Any = None,
) -> dict[str, Any]:
    """Write data.npz, expert.npz (its best episodes) and task.md. Give `task` if the search's was an object."""
    settings = RecordSettings.parse(episodes=episodes, experts=experts, noise=noise, seed=seed)
    if settings.experts >= settings.episodes:
        raise InputError("--experts must be fewer than --episodes, from which they are chosen.")
    stored, out = StoredRun(folder), Path(out).expanduser()
    if taken := [out / name for name in FILES if (out / name).exists()]:
        raise InputError(f"Recording would overwrite {taken[0]}. Move it, or choose another --out.")
    loaded = _task_of(stored, task)
    policies = _mixed_policies(stored, loaded, settings.episodes)
    trajectories = _play(loaded, policies, settings)
    returns = np.array([trajectory.rewards.sum() for trajectory in trajectories])
    best = np.argsort(-returns, kind="stable")[: settings.experts]
    write_outputs(
        {
            out / DATA: _packed(_arrays(trajectories, loaded)),
            out / EXPERT: _packed(_arrays([trajectories[index] for index in best], loaded)),
            out / DESCRIPTION: (loaded.facts.description or f"The task is {loaded.name}.") + "\n",
        }
    )
    return {
        "task": loaded.name,
        "episodes": len(returns),
        "transitions": sum(len(trajectory.rewards) for trajectory in trajectories),
        "lowest_return": float(returns.min()),
        "median_return": float(np.median(returns)),
        "expert_return": float(returns[best].mean()),
        "data": str(out / DATA),
        "expert": str(out / EXPERT),
        "describe": str(out / DESCRIPTION),
    }


def _task_of(stored: StoredRun, task: Any) -> Task:
    if stored.job != "search":
        raise InputError(f"{stored.folder} holds a run of `{stored.job}`. Give the folder of a `reflectrl search`.")
    return task_of_run(
        stored.settings, kept_task_file(stored) if task is None else task, run=stored if task is None else None
    )


def _mixed_policies(stored: StoredRun, task: Task, count: int) -> list[Policy]:
    """Return a policy of the search for each episode, with mean returns spread evenly from poor to best."""
    tried = [each for each in stored.data("candidate") if each.get("mean") is not None]
    if not tried:
        raise InputError(f"{stored.folder} has scored no policy yet. Go on with `{command('resume', stored.folder)}`.")
    means = np.array([candidate["mean"] for candidate in tried])
    levels = np.linspace(np.quantile(means, WORST_QUANTILE), means.max(), count)
    chosen = [tried[np.abs(means - level).argmin()] for level in levels]
    return [policy_from_json(candidate["policy"], task.observation, task.action) for candidate in chosen]


def _play(task: Task, policies: list[Policy], settings: RecordSettings) -> list[Trajectory]:
    """Play one noisy episode of each policy, in a random order. Those in which the simulator fails are left out."""
    order = np.random.default_rng(derive_seed(settings.seed, "recording")).permutation(len(policies)).tolist()
    players = [noisy(policies[index], settings.noise, derive_seed(settings.seed, "noise", index)) for index in order]
    seeds = np.array([[derive_seed(settings.seed, "recording", index)] for index in order])
    with closing(open_general(task)) as backend:
        played = backend.play(players, seeds, record=True)
    failures = [one.failure or one.failures[0] for one in played if one.failure or one.failures]
    if len(played) - len(failures) <= settings.experts:
        raise InputError(f"Recording {task.name} failed: {failures[0]}. Try `reflectrl check` on the task.")
    if failures:
        getLogger(__name__).warning(f"{len(failures)} of {len(played)} episodes are left out: {failures[0]}.")
    return [one.trajectories[0] for one in played if not (one.failure or one.failures)]


def _packed(arrays: dict[str, Any]) -> bytes:
    content = io.BytesIO()
    np.savez(content, format=FORMAT_VERSION, **arrays)
    return content.getvalue()


def _arrays(trajectories: list[Trajectory], task: Task) -> dict[str, np.ndarray]:
    """Return the trajectories as arrays in the D4RL layout."""
    lengths = [len(trajectory.rewards) for trajectory in trajectories]
    ends = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    terminals = ends & np.repeat([trajectory.terminated for trajectory in trajectories], lengths)
    return {
        "observations": np.concatenate([each.observations[:-1] for each in trajectories], dtype=np.float32),
        "actions": np.concatenate([each.actions for each in trajectories], dtype=np.float32),
        "next_observations": np.concatenate([each.observations[1:] for each in trajectories], dtype=np.float32),
        "rewards": np.concatenate([each.rewards for each in trajectories]),
        "terminals": terminals,
        "timeouts": ends & ~terminals,
        "observation_names": np.array(task.observation.names),
        "action_names": np.array(task.action.names),
    }
