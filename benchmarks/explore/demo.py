"""PDE against plain PPO and its ablations on `explore demo`, with discovery's episodes counted in the budget.

The demo was designed on seeds from 100 up.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path

import reflectrl
from benchmarks.harness import finish, print_table
from reflectrl.runs.stored import StoredRun

VISION_MODEL = "local:HuggingFaceTB/SmolVLM-256M-Instruct"

# An arm with a "pool" takes the discovery of that arm's run on the same seed, and is charged its episodes.
ARMS = {
    "pde": {"model": VISION_MODEL},
    "ppo": {"method": "ppo"},
    "discovery-only": {"method": "discovery-only", "pool": "pde"},
    "no-mixed": {"original_weight": 0, "pool": "pde"},
    "best-prompt": {"method": "best-prompt", "pool": "pde"},
    "paraphrase": {"method": "paraphrase", "model": VISION_MODEL},
    "ppo-eager": {"method": "ppo", "learning_rate": 1e-3, "entropy_bonus": 0.1},
}
FIGURES = ("heldout_before", "heldout_after", "heldout_best_prompt", "pool_size", "prompts_tried", "episodes", "steps")


def run(out, arm, seed):
    options = dict(ARMS[arm])
    if "pool" in options:
        options["pool"] = run(out, options["pool"], seed).folder
    return finish(out / f"{arm}-{seed}", reflectrl.explore, "demo", seed=seed, **options)


def episodes_to_target(result, target=0.8):
    """Return the episodes spent at the first checkpoint that reaches the target."""
    stretches = (entry["data"] for entry in StoredRun(result.folder).entries("transfer"))
    return next((stretch["episodes"] for stretch in stretches if stretch["heldout"] >= target), None)


def row(arm, results):
    columns = [[result.summary[key] for result in results] for key in FIGURES]
    means = ["" if None in values else f"{statistics.mean(values):.5g}" for values in columns]
    lowest = min(result.heldout_after for result in results)
    return [arm, *means, f"{lowest:.3g}", ", ".join(str(episodes_to_target(result)) for result in results)]


def main(out: Path, methods: Sequence[str] = tuple(ARMS), seeds: Sequence[int] = range(5)) -> None:
    rows = (row(arm, [run(out, arm, seed) for seed in seeds]) for arm in methods)
    print_table(["arm", *FIGURES, "lowest seed", "episodes to 80%"], rows)
