"""`reflectrl compare`: two policies on common seeds, where the luck that they share cancels out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reflectrl.policy_search.signoff import wording
from reflectrl.policy_search.signoff.entrants import Entrants, load_entrants, seed_range
from reflectrl.policy_search.signoff.scorecard import UNNAMED, Scorecard

SIDES = ("a", "b")


def compare(a: str | Path, b: str | Path, *, episodes: int = 100, seed: int = 0, **plant: Any) -> dict[str, Any]:
    """Play two runs or controller files on the same seeds. `difference` is A's mean return less B's, within `ci`.

    The plant is that of the first run among them, unless `plant` says otherwise. It takes these arguments of
    `evaluate`: task, env_kwargs, max_steps, limit, scenario, failure_return, python, workers and ray.
    """
    seeds = seed_range(seed, episodes)
    return play_pair(load_entrants([a, b], **plant), seeds)[0]


def play_pair(entrants: Entrants, seeds: Sequence[int], traces: bool = False) -> tuple[dict[str, Any], list[Scorecard]]:
    """What `compare` returns, and the two scorecards behind it."""
    cards = list(entrants.bench.score(dict(zip(SIDES, entrants.policies, strict=True)), seeds, traces=traces).values())
    for name, card in zip(entrants.names, cards, strict=True):
        card.require_score(name)
    forfeit = min(card.forfeit for card in cards)  # one for both, so that their means differ by `difference`
    first, second = cards = [replace(card, failure_return=forfeit) for card in cards]
    lead = first.against(second)
    scores = [{"name": name, **card.figures()} for name, card in zip(entrants.names, cards, strict=True)]
    by_scenario = {name: _pair(first.only(name), second.only(name)) for name in first.played if name != UNNAMED}
    worst = (
        _pair(first.only(first.worst_scenario), second.only(second.worst_scenario)) if len(by_scenario) > 1 else None
    )
    doubts = [doubt for score in scores for doubt in wording.doubts(score)]
    comparison = {
        "task": entrants.bench.task.name,
        "verdict": wording.verdict(scores[0], scores[1], lead),
        **lead,
        "episodes": len(seeds),
        **dict(zip(SIDES, scores, strict=True)),
        "by_scenario": by_scenario or None,
        "worst_case": worst,
        "warnings": wording.announced(list(dict.fromkeys([*entrants.warnings, *doubts, *first.notes, *second.notes]))),
    }
    return comparison, cards


def _pair(first: Scorecard, second: Scorecard) -> dict[str, Any]:
    means = {side: card.figures()["return"] for side, card in zip(SIDES, (first, second), strict=True)}
    return means | first.against(second)
