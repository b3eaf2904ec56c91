"""`eval` and `compare`: score one policy on fresh seeds, or two on the same seeds, so that shared luck cancels out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.base.files import require_replaceable, write_outputs
from reflectrl.evaluation import wording
from reflectrl.evaluation.loading import LoadedPolicies, load_policies, seed_range
from reflectrl.evaluation.scorer import RESULT, UNNAMED, Scorecard
from reflectrl.evaluation.stress import require_continuous, stress_test
from reflectrl.evaluation.traces import StepTable
from reflectrl.rollouts.scoring import animation

MAX_TRACED_EPISODES = 10_000
SIDES = ("a", "b")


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
    fail_safe: Any = None,
    trace: str | Path | None = None,
    video: str | Path | None = None,
    stress: bool = False,
    python: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Score a search's run folder or a controller file. Episode i of each scenario starts from `reset(seed=seed + i)`.

    A file needs `task`. For a run, `task`, `env_kwargs`, `limit` and `scenario` replace its own. `trace` is a CSV file
    for every step, and `video` a GIF file for the first episode. `stress` adds the stress test.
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
    loaded = load_policies(
        [folder],
        **plant,
        max_steps=max_steps,
        failure_return=failure_return,
        fail_safe=fail_safe,
        workers=workers,
        ray=ray,
    )
    scorer, [policy] = loaded.scorer, loaded.policies
    if stress:
        require_continuous(scorer.task)
    steps = StepTable(scorer.task, scorer.limits) if trace else None
    card = scorer.score({RESULT: policy}, seeds, steps=steps)[RESULT]
    card.require_score(folder)
    if trace and steps:
        write_outputs({trace: steps.text()}, "--trace")
    if video:
        if not (film := animation(scorer.first_task, policy, seed)):
            raise InputError('The task gave no frames. It must accept render_mode="rgb_array"; or leave out --video.')
        write_outputs({video: film}, "--video")
    score = card.figures()
    returns = np.where(card.failed & (card.failure_return is None), np.nan, card.returns)
    warnings = wording.log_warnings([*wording.warnings(score, {}), *loaded.warnings, *card.notes])
    return {
        "task": scorer.task.name,
        "mean_return": score.pop("return"),
        **score,
        "episodes": episodes,
        "steps": card.steps,
        "returns": [None if np.isnan(earned) else earned for earned in returns.ravel().tolist()],
        "warnings": warnings,
    } | ({"stress": stress_test(scorer, {RESULT: policy}, seeds)[RESULT]} if stress else {})


def compare(
    a: str | Path, b: str | Path, *, episodes: int = 100, seed: int = 0, stress: bool = False, **plant: Any
) -> dict[str, Any]:
    """Play two runs or controller files on the same seeds. `difference` is A's mean return less B's, within `ci`.

    The plant is the one that the runs were found on. If they were found on different plants, `DifferentPlants` is
    raised unless `plant` chooses one. It takes these arguments of `evaluate`: task, env_kwargs, max_steps, limit,
    scenario, failure_return, fail_safe, python, workers and ray. `task` may be a run folder, which stands for that
    run's plant.
    """
    seeds = seed_range(seed, episodes)
    loaded = load_policies([a, b], **plant)
    if stress:
        require_continuous(loaded.scorer.task)
    comparison = play_pair(loaded, seeds)[0]
    if stress:
        for side, found in stress_test(loaded.scorer, dict(zip(SIDES, loaded.policies, strict=True)), seeds).items():
            comparison[side]["stress"] = found
    return comparison


def play_pair(
    loaded: LoadedPolicies, seeds: Sequence[int], traces: bool = False
) -> tuple[dict[str, Any], list[Scorecard]]:
    """Play two loaded policies, and return what `compare` returns with the two scorecards behind it."""
    cards = list(loaded.scorer.score(dict(zip(SIDES, loaded.policies, strict=True)), seeds, traces=traces).values())
    for name, card in zip(loaded.names, cards, strict=True):
        card.require_score(name)
    # Both policies use the same value, so that their means differ by `difference`.
    return_on_failure = min(card.return_on_failure for card in cards)
    first, second = cards = [replace(card, failure_return=return_on_failure) for card in cards]
    lead = first.against(second)
    scores = [{"name": name, **card.figures()} for name, card in zip(loaded.names, cards, strict=True)]
    by_scenario = {name: _pair(first.only(name), second.only(name)) for name in first.played if name != UNNAMED}
    worst = (
        _pair(first.only(first.worst_scenario), second.only(second.worst_scenario)) if len(by_scenario) > 1 else None
    )
    caveats = [caveat for score in scores for caveat in wording.caveats(score)]
    comparison = {
        "task": loaded.scorer.task.name,
        "verdict": wording.verdict(scores[0], scores[1], lead),
        **lead,
        "episodes": len(seeds),
        **dict(zip(SIDES, scores, strict=True)),
        "by_scenario": by_scenario or None,
        "worst_case": worst,
        "warnings": wording.log_warnings(
            list(dict.fromkeys([*loaded.warnings, *caveats, *first.notes, *second.notes]))
        ),
    }
    return comparison, cards


def _pair(first: Scorecard, second: Scorecard) -> dict[str, Any]:
    """Return both mean returns and the first's lead, for one row of the comparison's table."""
    means = {side: card.figures()["return"] for side, card in zip(SIDES, (first, second), strict=True)}
    return means | first.against(second)
