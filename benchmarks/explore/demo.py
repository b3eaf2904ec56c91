"""PDE against plain PPO and its ablations on `explore demo`, with discovery's episodes counted in the budget.

    python benchmarks/explore/demo.py [ARM ...]

Runs go to benchmarks/out/explore_demo/. Started again, it keeps finished runs and resumes the rest.
"""

import argparse
import statistics
from pathlib import Path

import reflectrl
from reflectrl.runs.stored import StoredRun

OUT = Path(__file__).parents[1] / "out" / "explore_demo"
SEEDS = range(5)  # the demo was designed on seeds from 100 up
SEES = "local:HuggingFaceTB/SmolVLM-256M-Instruct"

# An arm with a "pool" takes the discovery of that arm's run on the same seed, and is charged its episodes.
ARMS = {
    "pde": {"model": SEES},
    "ppo": {"method": "ppo"},
    "discovery-only": {"method": "discovery-only", "pool": "pde"},
    "no-mixed": {"original_weight": 0, "pool": "pde"},
    "best-prompt": {"method": "best-prompt", "pool": "pde"},
    "paraphrase": {"method": "paraphrase", "model": SEES},
    "ppo-eager": {"method": "ppo", "learning_rate": 1e-3, "entropy_bonus": 0.1},
}


def run(arm, seed):
    folder, options = OUT / f"{arm}-{seed}", dict(ARMS[arm])
    if (folder / "run.json").exists():
        return reflectrl.resume(folder)
    if "pool" in options:
        options["pool"] = run(options["pool"], seed).folder
    return reflectrl.explore("demo", seed=seed, out=folder, **options)


def episodes_to_target(result, target=0.8):
    """At the first checkpoint that reaches it."""
    stretches = (entry["data"] for entry in StoredRun(result.folder).entries("transfer"))
    return next((stretch["episodes"] for stretch in stretches if stretch["heldout"] >= target), None)


def print_arm(arm, results):
    print(f"\n{arm}")
    keys = ("heldout_before", "heldout_after", "heldout_best_prompt", "pool_size", "prompts_tried", "episodes", "steps")
    for key in keys:
        values = [result.summary[key] for result in results]
        if None not in values:
            print(f"  {key:<20} mean {statistics.mean(values):<10.5g} {values}")
    print(f"  {'episodes to 80%':<36} {[episodes_to_target(result) for result in results]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("arms", nargs="*", metavar="ARM", help=f"Default: all of {', '.join(ARMS)}.")
    arms = parser.parse_args().arms or list(ARMS)
    if unknown := set(arms) - set(ARMS):
        parser.error(f"unknown arm {unknown.pop()}")
    for arm in arms:
        print_arm(arm, [run(arm, seed) for seed in SEEDS])
