"""`reflectrl eval`: scoring a search's policy, or a controller file, on fresh episodes."""

from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.errors import InputError
from reflectrl.files import require_replaceable, write_outputs
from reflectrl.policy_search.signoff import wording
from reflectrl.policy_search.signoff.bench import RESULT
from reflectrl.policy_search.signoff.entrants import load_entrants, seed_range
from reflectrl.policy_search.signoff.traces import StepTable
from reflectrl.rollouts.scoring import animation

MAX_TRACED_EPISODES = 10_000


def evaluate(
    folder: str | Path,
    *,
    episodes: int = 100,
    seed: int = 0,
    task: Any = None,
    env_kwargs: dict[str, Any] | None = None,
    max_steps: int | None = None,
    limit: Any = None,
    scenario: Any = None,
    failure_return: float | None = None,
    trace: str | Path | None = None,
    video: str | Path | None = None,
    python: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Score a search's run folder or a controller file. Episode i of each scenario starts from `reset(seed=seed + i)`.

    A file needs `task`. For a run, `task`, `env_kwargs`, `limit` and `scenario` replace its own. `trace` is a CSV file
    for every step, and `video` a GIF file for the first episode.
    """
    seeds = seed_range(seed, episodes)
    trace, video = (Path(path).expanduser() if path else None for path in (trace, video))
    for flag, path, suffix in (("--video", video, ".gif"), ("--trace", trace, ".csv")):
        if path and path.suffix.lower() != suffix:
            raise InputError(f"{flag} writes a {suffix[1:].upper()}. Give a file name that ends in {suffix}.")
        require_replaceable([path] if path else [], flag)
    if trace and episodes > MAX_TRACED_EPISODES:
        raise InputError(f"--trace takes at most {MAX_TRACED_EPISODES:,} episodes. Ask for fewer.")
    plant = {"task": task, "env_kwargs": env_kwargs, "limit": limit, "scenario": scenario, "python": python}
    entrants = load_entrants(
        [folder], **plant, max_steps=max_steps, failure_return=failure_return, workers=workers, ray=ray
    )
    bench, [policy] = entrants.bench, entrants.policies
    steps = StepTable(bench.task, bench.limits) if trace else None
    card = bench.score({RESULT: policy}, seeds, steps=steps)[RESULT]
    card.require_score(folder)
    if trace and steps:
        write_outputs({trace: steps.text()}, "--trace")
    if video:
        if not (film := animation(bench.first_task, policy, seed)):
            raise InputError('The task gave no frames. It must accept render_mode="rgb_array"; or leave out --video.')
        write_outputs({video: film}, "--video")
    score = card.figures()
    returns = np.where(card.failed & (card.failure_return is None), np.nan, card.returns)
    warnings = wording.announced([*wording.warnings(score, {}), *entrants.warnings, *card.notes])
    return {
        "task": bench.task.name,
        "mean_return": score.pop("return"),
        **score,
        "episodes": episodes,
        "steps": card.steps,
        "returns": [None if np.isnan(earned) else earned for earned in returns.ravel().tolist()],
        "warnings": warnings,
    }
