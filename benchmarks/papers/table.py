"""R2PO and ProPS with a large model and 20 calls, beside their controls: a table of docs/results/search.md.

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
from reflectrl.studies.salience.measures import read_revisions

HERE = Path(__file__).resolve().parent
TASKS = ("CartPole", "MountainCarContinuous", "Pong")
ITERATIONS = {"r2po": 10, "props": 20}  # 20 calls each
CONTROLS, EPISODES = ("random", "auto"), 460
ARMS = (*ITERATIONS, "auto+model", *CONTROLS)


def options(task: str, arm: str, seed: int, model: str | None) -> dict[str, Any]:
    if arm in CONTROLS:
        return {"method": arm, "model": "none", "episodes": EPISODES}
    model = model or f"replay:{HERE / 'replies' / f'{task}-{arm}-{seed}.json'}"
    if arm in ITERATIONS:
        return {"method": arm, "model": model, "iterations": ITERATIONS[arm]}
    return {"model": model, "episodes": EPISODES, "max_calls": 20}


def print_table(out: Path) -> None:
    print("| task |", " | ".join(ARMS), "|\n" + "|---" * (1 + len(ARMS)) + "|")
    for task in TASKS:
        cells = [sorted(out.glob(f"{task}-{method}-*/summary.json")) for method in ARMS]
        returns = [[StoredRun(path.parent).summary["heldout_return"] for path in paths] for paths in cells]
        print(f"| {task} |", " | ".join(", ".join(f"{value:.3g}" for value in each) for each in returns), "|")


def print_salience(out: Path) -> None:
    print("\n| task | revisions | regressed | salient |\n|---|---|---|---|")
    for task in TASKS:
        runs = [StoredRun(path.parent) for path in out.glob(f"{task}-r2po-*/summary.json")]
        revisions = [each for run in runs for each in read_revisions(run.entries("candidate", "call", "iteration"))]
        counts = len(revisions), sum(each.regressed for each in revisions), sum(each.salient for each in revisions)
        print(f"| {task} |", " | ".join(map(str, counts)), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="*", default=TASKS, choices=TASKS)
    parser.add_argument("--methods", nargs="*", default=ARMS, choices=ARMS)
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
                    reflectrl.search(task, seed=seed, heldout_episodes=1000, out=folder, **chosen)
    print_table(flags.out)
    print_salience(flags.out)
