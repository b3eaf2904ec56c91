"""Scoring a stored search's policy again."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.files import write_atomically
from reflectrl.policies.storage import load_policy
from reflectrl.policy_search.job import task_of
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.scoring import animation, mean_interval
from reflectrl.runs.settings import PYTHON_OBJECT
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.task import is_live

MAX_EPISODES = 10_000_000


def evaluate(
    folder: str | Path,
    *,
    episodes: int = 100,
    seed: int = 0,
    task: Any = None,
    env_kwargs: dict[str, Any] | None = None,
    video: str | Path | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Score a search's policy. Episode i starts from `reset(seed=seed + i)`.

    `task` replaces the run's own, and must have the same spaces. The run's `env_kwargs` hold unless others are given,
    or the task is an environment object. `video` is a GIF file for the first episode.
    """
    if not 1 <= episodes <= MAX_EPISODES or not 0 <= seed < 2**62 or (workers is not None and workers < 1):
        raise InputError(f"Give 1 to {MAX_EPISODES:,} episodes, a seed of 0 or more, and 1 or more workers.")
    if video and Path(video).suffix.lower() != ".gif":
        raise InputError("The video is a GIF. Give a file name that ends in .gif.")
    stored = StoredRun(folder)
    if stored.job != "search":
        raise InputError(f"{folder} is a run of `{stored.job}`, whose score is in its summary. `eval` takes a search.")
    policy = load_policy(folder)
    if task is None and stored.settings["task"].startswith(PYTHON_OBJECT):
        raise InputError("This run's task was a Python object. Give it again with --task, or task= in Python.")
    kept = stored.settings if task is None else {"task": task, "max_steps": stored.settings["max_steps"]}
    if env_kwargs is None:
        env_kwargs = {} if is_live(task) else stored.settings["env_kwargs"]
    kept = kept | {"env_kwargs": env_kwargs}
    settings = SearchSettings.parse(**kept | {"model": "none", "method": "auto", "projection": None})
    loaded = task_of(settings)
    form = policy.form
    if (loaded.observation.counts, loaded.action.parts) != (form.observation.counts, form.action.parts):
        raise InputError(
            f"The spaces of {loaded.name} are not those of this policy. Give the task that it was found on."
        )
    with closing(open_backend(loaded, workers=workers, ray=ray, episode_timeout=settings.episode_timeout)) as backend:
        [result] = backend.evaluate([policy], seed + np.arange(episodes))
    if result.failure:
        raise InputError(f"The policy cannot be scored: {result.failure}. Fix that in the environment.")
    if video:
        _write_video(Path(video), animation(loaded, policy, seed))
    mean, interval = mean_interval(result.returns)
    return {
        "task": loaded.name,
        "mean_return": mean,
        "ci": interval,
        "episodes": episodes,
        "steps": int(result.lengths.sum()),
    }


def _write_video(path: Path, content: bytes | None) -> None:
    if content is None:
        raise InputError('The task gave no frames. It must accept render_mode="rgb_array"; or leave out --video.')
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --video.") from None
