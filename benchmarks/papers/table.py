"""R2PO and ProPS with a large model and 20 calls, beside their controls: a table of docs/results.md.

python benchmarks/papers/table.py
python benchmarks/papers/table.py --tasks Pong --methods r2po --seeds 0 --model relay:DIR

Without `--model`, it replays the replies kept in replies/. It resumes where it stopped, and prints all that its folder
holds. The controls `random` and `auto` use no model, and get the episodes that R2PO takes.
"""

import argparse
from pathlib import Path
from typing import Any

import reflectrl
from reflectrl.runs.stored import StoredRun

HERE = Path(__file__).resolve().parent
TASKS = ("CartPole", "MountainCarContinuous", "Pong")
ITERATIONS = {"r2po": 10, "props": 20}  # 20 calls each
CONTROLS, CONTROL_EPISODES = ("random", "auto"), 460


def options(task: str, method: str, seed: int, model: str | None) -> dict[str, Any]:
    if method in CONTROLS:
        return {"model": "none", "episodes": CONTROL_EPISODES}
    kept = HERE / "replies" / f"{task}-{method}-{seed}.json"
    return {"model": model or f"replay:{kept}", "iterations": ITERATIONS[method]}


def print_table(out: Path) -> None:
    methods = [*ITERATIONS, *CONTROLS]
    print("| task |", " | ".join(methods), "|\n" + "|---" * (1 + len(methods)) + "|")
    for task in TASKS:
        cells = [sorted(out.glob(f"{task}-{method}-*/summary.json")) for method in methods]
        returns = [[StoredRun(path.parent).summary["heldout_return"] for path in paths] for paths in cells]
        print(f"| {task} |", " | ".join(", ".join(f"{value:.3g}" for value in each) for each in returns), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="*", default=TASKS, choices=TASKS)
    parser.add_argument("--methods", nargs="*", default=[*ITERATIONS, *CONTROLS], choices=[*ITERATIONS, *CONTROLS])
    parser.add_argument("--seeds", nargs="*", type=int, default=range(3))
    parser.add_argument("--model")
    parser.add_argument("--out", type=Path, default=HERE.parent / "out" / "papers")
    flags = parser.parse_args()
    for task in flags.tasks:
        for method in flags.methods:
            for seed in flags.seeds:
                if ((folder := flags.out / f"{task}-{method}-{seed}") / "run.json").exists():
                    reflectrl.resume(folder)
                else:
                    chosen = options(task, method, seed, flags.model)
                    reflectrl.search(task, method=method, seed=seed, heldout_episodes=1000, out=folder, **chosen)
    print_table(flags.out)
