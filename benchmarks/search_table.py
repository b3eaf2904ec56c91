"""Held-out returns of `auto`, `cma` and `ars` on the papers' 15 tasks: the tables of docs/results.md.

python benchmarks/search_table.py [--methods ...] [--tasks ...] [--seeds N] [--model SPEC]

It resumes where it stopped, and prints every finished run in its folder. Several may run at once, on different tasks.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

import reflectrl
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.loading import catalogue

LONG_BUDGET = ("CliffWalking", "Reacher", "Hopper", "Walker2d", "Navigation")
THREE_SEEDS = ("Swimmer", "Hopper", "Walker2d")
# A whole budget on these takes minutes, so every method stops once it has confirmed this return.
STOP_AT = {"Swimmer": 350, "Hopper": 2500, "Walker2d": 2000}
SLOW_EPISODES = (*STOP_AT, "InvertedPendulum", "InvertedDoublePendulum")


def run(out: Path, task: str, method: str, model: str, seed: int) -> None:
    folder = out / re.sub(r"\W+", "-", f"{task}-{method}-{model}-{seed}")
    if (folder / "run.json").exists():
        reflectrl.resume(folder)
        return
    reflectrl.search(
        task,
        method=method,
        model=model,
        seed=seed,
        episodes=8000 if task in LONG_BUDGET else 4000,
        target=STOP_AT.get(task),
        heldout_episodes=100 if task in SLOW_EPISODES else 500 if task in ("Reacher", "Navigation") else 2000,
        workers=1,
        out=folder,
    )


def print_table(out: Path) -> None:
    cells = defaultdict(list)
    for path in sorted(out.glob("*/summary.json")):
        summary = StoredRun(path.parent).summary
        cells[summary["task"], summary["method"], summary["model"]].append(summary)
    print(
        "| task | method | model | seeds | held-out return | sd | worst | median episodes | calls | model found | MLP |"
    )
    print("|---" * 11 + "|")
    for (task, method, model), runs in sorted(cells.items()):
        returns = [each["heldout_return"] for each in runs]
        figures = (
            len(runs),
            f"{np.mean(returns):.5g}",
            f"{np.std(returns, ddof=min(1, len(runs) - 1)):.3g}",
            f"{min(returns):.5g}",
            f"{np.median([each['episodes'] for each in runs]):.0f}",
            f"{np.mean([each['model_calls'] for each in runs]):.3g}",
            sum(each["found_by"] in ("search", "critic") for each in runs),
            sum(each["policy_class"] == "mlp" for each in runs),
        )
        print("|", " | ".join(map(str, (task, method, model, *figures))), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="*", default=["auto", "cma", "ars"])
    parser.add_argument("--tasks", nargs="*", default=list(catalogue()))
    parser.add_argument("--seeds", type=int, help="default: 10, and 3 for Swimmer, Hopper and Walker2d")
    parser.add_argument("--model", default="none")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out" / "search")
    flags = parser.parse_args()
    for task in flags.tasks:
        for seed in range(flags.seeds or (3 if task in THREE_SEEDS else 10)):
            for method in flags.methods:
                run(flags.out, task, method, flags.model, seed)
    print_table(flags.out)
