"""`auto` with one mechanism taken out at a time: the ablation of docs/results/search.md.

python benchmarks/search_ablation.py [--without ...] [--tasks ...] [--seeds N] [--jobs N]

It resumes where it stopped, and prints every finished run in its folder. Its seeds are not those of search_table.py.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
from search_table import HERE, TASKS, mujoco, print_row, run, spread

from reflectrl.policy_search.numeric import evolution as es_run
from reflectrl.policy_search.numeric import planning as planner
from reflectrl.policy_search.numeric import portfolio, screening
from reflectrl.policy_search.numeric import portfolio as shares
from reflectrl.runs.stored import StoredRun

FIRST_SEED = 1000
CHOOSING = ("Acrobot-v1", "MountainCar", "Pong", "Navigation")
COMPILED = (*CHOOSING, "Pendulum-v1", "MountainCarContinuous")
ROWS = {name: TASKS[name] for name in (*COMPILED, "WideBounds", "SpareSensors")} | {"Hopper": mujoco(2_000_000)}

# Each mechanism's tasks, and the replacements that take it out.
WITHOUT = {
    "nothing": (tuple(ROWS), []),
    "planning": (COMPILED, [(planner, "_can_plan", lambda form: False)]),
    "refiner": (COMPILED, [(portfolio.Portfolio, "_refine", lambda self: ())]),
    "plain-optimisers": (COMPILED, [(portfolio, "PLAIN", ()), (portfolio, "PLAIN_FOR_CHOICES", ())]),
    "unequal-shares": (COMPILED, [(shares, "RATIO", 1)]),
    "scales-of-the-best": (COMPILED, [(es_run, "WATCHED", None), (screening, "WATCHED", None)]),
    "wide-steps": (CHOOSING, [(es_run, "STAIR_STEP", 0)]),
    "action-scale": (("WideBounds",), [(screening.Screening, "_ladder", lambda self: ())]),
    "input-relevance": (("SpareSensors",), [(screening, "MANY_INPUTS", np.inf)]),
    "survival-bonus": (("Hopper",), [(screening.Screening, "survival_bonus", lambda self: 0.0)]),
}


def run_without(mechanism: str, task: str, seed: int, out: Path) -> None:
    with ExitStack() as stack:
        for replacement in WITHOUT[mechanism][1]:
            stack.enter_context(patch.object(*replacement))
        run(out / mechanism / task / str(seed), task, ROWS[task], model="none", seed=seed)


def print_table(out: Path) -> None:
    print_row("without", *ROWS)
    print_row(*["---"] * (1 + len(ROWS)))
    for mechanism in WITHOUT:
        cells = [sorted(out.glob(f"{mechanism}/{task}/*/summary.json")) for task in ROWS]
        returns = [[StoredRun(path.parent).summary["heldout_return"] for path in paths] for paths in cells]
        print_row(mechanism, *(f"{spread(each)} ({len(each)})" if each else "" for each in returns))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--without", nargs="*", default=list(WITHOUT), choices=list(WITHOUT))
    parser.add_argument("--tasks", nargs="*", default=list(ROWS), choices=list(ROWS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--out", type=Path, default=HERE / "out" / "ablation")
    flags = parser.parse_args()
    with ProcessPoolExecutor(flags.jobs) as pool:
        started = [
            pool.submit(run_without, mechanism, task, FIRST_SEED + seed, flags.out)
            for seed in range(flags.seeds)
            for mechanism in flags.without
            for task in WITHOUT[mechanism][0]
            if task in flags.tasks
        ]
        for each in started:
            each.result()
    print_table(flags.out)
