"""PDE against blind paraphrases and plain PPO on detour.py: a table of docs/results/explore.md.

python benchmarks/explore/detour_table.py
python benchmarks/explore/detour_table.py --methods pde --seeds 3 --model relay:DIR

Without `--model`, it replays the replies kept in replies/. Run it again to go on after an interruption.
"""

import argparse
from pathlib import Path

import reflectrl

HERE = Path(__file__).resolve().parent
METHODS = ("pde", "paraphrase", "ppo")
SIZES = {"episodes": 3000, "rounds": 3, "proposals": 4, "rollouts": 4, "envs": 64}


def run(method: str, seed: int, model: str | None) -> reflectrl.Result:
    folder = HERE.parent / "out" / "detour" / f"{method}-{seed}"
    if (folder / "run.json").exists():
        return reflectrl.resume(folder)
    model = "none" if method == "ppo" else model or f"replay:{HERE / 'replies' / f'{method}-{seed}.json'}"
    return reflectrl.explore(f"{HERE}/detour.py:make", method=method, model=model, seed=seed, out=folder, **SIZES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="*", default=METHODS, choices=METHODS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[3, 4, 5])  # the task was designed on others
    parser.add_argument("--model")
    flags = parser.parse_args()
    print("| method | success | prompts that worked |\n|---|--:|--:|")
    for method in flags.methods:
        results = [run(method, seed, flags.model) for seed in flags.seeds]
        successes = ", ".join(f"{each.heldout_after:.0%}" for each in results)
        print(f"| {method} | {successes} | {', '.join(str(each.pool_size) for each in results)} |")
