"""The claims about `auto` that need many seeds or long searches. It fails if one misses its bound.

It runs about 400 searches in one process, with the scripted models of the tests.
"""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import reflectrl

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from toy_tasks import GOOD_CARTPOLE, Valley, guesser, reply

FOLLOW_THE_BALL = [1, -1, 0, 0, 0, 0, -1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]  # a perfect policy for Pong
# This misses the target by itself. At 0.8 the best random policy often beats it, so that would not be near.
NEARLY_FOLLOW_THE_BALL = [0.92, -0.92, *FOLLOW_THE_BALL[2:]]

Checks = Iterator[tuple[str, object, bool]]  # each claim, what was measured, and whether the claim holds


def search(task: Any, **options: Any) -> dict[str, Any]:
    """Run one search, by default without a model, and return its summary."""
    with TemporaryDirectory() as folder:
        return reflectrl.search(task, **{"model": "none", "workers": 1, "out": Path(folder) / "run"} | options).summary


def linear_searches(task: str, model: Any, seeds: int) -> list[dict[str, Any]]:
    """Search linear policies, which a model can write, once with each seed."""
    return [search(task, model=model, seed=seed, policy="linear", heldout_episodes=0) for seed in range(seeds)]


def episodes(summaries: list[dict[str, Any]]) -> int:
    return sum(each["episodes"] for each in summaries)


def check_cost_of_a_model(task: str, good: list[float], seeds: int) -> Checks:
    """Compare the episodes needed to reach the target with a useless model, with a good one and with none."""
    alone = episodes(linear_searches(task, "none", seeds))
    ratio = episodes(linear_searches(task, guesser, seeds)) / alone
    yield f"{task}: a useless model costs at most 1.1 times the episodes", round(ratio, 3), ratio <= 1.1
    ratio = episodes(linear_searches(task, lambda _: reply(good), seeds)) / alone
    yield f"{task}: a good model needs at most 0.5 times the episodes", round(ratio, 3), ratio <= 0.5


def check_nearly_right_proposal() -> Checks:
    """Check that the numeric search continues from a proposal that just misses the target."""
    advised = linear_searches("Pong", lambda _: reply(NEARLY_FOLLOW_THE_BALL), 6)
    ratio = episodes(advised) / episodes(linear_searches("Pong", "none", 6))
    yield "Pong: a nearly right proposal needs under 0.5 times the episodes", round(ratio, 3), ratio < 0.5
    finders = [each["found_by"] for each in advised]
    yield "Pong: an evolution strategy finishes such a proposal", finders, bool({"cma", "nes"} & set(finders))


def check_long_searches() -> Checks:
    """Check the results of searches that plan for several rounds."""
    first, second = (search("MountainCar", episodes=2000, heldout_episodes=1000) for _ in range(2))
    score, spent = first["heldout_return"], first["episodes"]
    yield "MountainCar: at least -125 within 2,000 episodes", (score, spent), score >= -125 and spent <= 2000
    yield "MountainCar: one seed gives one result", second["heldout_return"], first == second
    for seed in range(3):
        found = search(Valley(), seed=seed)
        kind, score = found["policy_class"], found["heldout_return"]
        yield f"Valley, seed {seed}: a network earns over -0.5", (kind, score), kind == "mlp" and score > -0.5


def all_checks() -> Checks:
    yield from check_nearly_right_proposal()
    yield from check_long_searches()
    yield from check_cost_of_a_model("CartPole", GOOD_CARTPOLE, 30)
    # On Pong, a processor's rounding sends a search another way, and the ratio's standard error is 0.45 / sqrt(seeds).
    yield from check_cost_of_a_model("Pong", FOLLOW_THE_BALL, 96)


def main() -> None:
    logging.disable(logging.WARNING)
    missed = 0
    for claim, measured, holds in all_checks():
        print(f"{'ok' if holds else 'MISSED':6} {claim}: {measured}", flush=True)
        missed += not holds
    sys.exit(f"{missed} checks missed their bounds." if missed else 0)
