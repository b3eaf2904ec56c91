"""Held-out returns of `auto`, `cma` and `ars`: the tables of docs/results/search.md.

python benchmarks/search_table.py [--methods ...] [--tasks ...] [--seeds N] [--model SPEC] [--jobs N]

It resumes where it stopped, and prints every finished run in its folder. LunarLander needs `pip install box2d`,
and the last five tasks `pip install -r benchmarks/unseen/requirements.txt`.
"""

import argparse
import re
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import reflectrl
from reflectrl.runs.stored import StoredRun

HERE = Path(__file__).resolve().parent


class Row(NamedTuple):
    episodes: int | None = 4000
    steps: int | None = None
    heldout: int = 1000
    seeds: int = 5
    source: str | None = None  # if the row's name is not the task's


def mujoco(steps: int) -> Row:
    return Row(None, steps, heldout=100, seeds=3)


TASKS = {
    **dict.fromkeys(["CartPole", "Pong", "FrozenLake", "Nim", "Maze", "Taxi-v4", "Blackjack-v1"], Row()),
    **dict.fromkeys(["Pendulum-v1", "Acrobot-v1", "MountainCar", "MountainCarContinuous"], Row()),
    **dict.fromkeys(["Navigation", "CliffWalking"], Row(8000)),
    "oven": Row(heldout=200, source=f"{HERE.parent}/examples/oven.toml"),
    **{
        name: Row(heldout=200, source=f"{HERE}/awkward.py:{name}")
        for name in ("NoBounds", "WideBounds", "SpareSensors")
    },
    **dict.fromkeys(["InvertedPendulum", "InvertedDoublePendulum"], Row(heldout=100, seeds=3)),
    "Reacher": Row(8000, seeds=3),
    **dict.fromkeys(["LunarLander-v3", "LunarLanderContinuous-v3"], Row(heldout=200)),
    "Swimmer": mujoco(2_000_000),
    "Hopper": mujoco(7_000_000),
    "HalfCheetah-v5": mujoco(12_000_000),
    "Walker2d": mujoco(20_000_000),
    "Ant-v5": mujoco(15_000_000),
    **{
        name: Row(1000, heldout=200, seeds=3, source=f"{HERE}/unseen/tasks.py:{name}")
        for name in ("flappy_bird", "reservoir", "point_maze", "breakout", "stocks")
    },
}


def run(folder: Path, task: str, row: Row, **options: Any) -> dict[str, Any]:
    """The summary."""
    if (folder / "summary.json").exists():
        return StoredRun(folder).summary
    if (folder / "run.json").exists():
        return reflectrl.resume(folder).summary
    budget = {"episodes": row.episodes, "max_env_steps": row.steps, "heldout_episodes": row.heldout}
    return reflectrl.search(row.source or task, workers=1, out=folder, **budget, **options).summary


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def spread(values: list[float]) -> str:
    """The mean and the standard deviation."""
    return f"{np.mean(values):.4g} \N{PLUS-MINUS SIGN} {np.std(values, ddof=min(1, len(values) - 1)):.2g}"


def print_table(out: Path) -> None:
    cells = defaultdict(list)
    for path in sorted(out.glob("*/*/summary.json")):
        summary = StoredRun(path.parent).summary
        cells[path.parents[1].name, summary["method"], summary["model"]].append(summary)
    print_row("task", "method", "model", "seeds", "return", "worst", "idle", "episodes", "calls", "by model", "MLP")
    print_row(*["---"] * 11)
    for key, runs in sorted(cells.items()):
        returns = [each["heldout_return"] for each in runs]
        print_row(
            *key,
            len(runs),
            spread(returns),
            f"{min(returns):.4g}",
            f"{np.mean([each['doing_nothing']['return'] for each in runs]):.4g}",
            f"{np.median([each['episodes'] for each in runs]):.0f}",
            f"{np.mean([each['model_calls'] for each in runs]):.3g}",
            sum(each["found_by"] in ("search", "critic") for each in runs),
            sum(each["policy_class"] == "mlp" for each in runs),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="*", default=["auto", "cma", "ars"])
    parser.add_argument("--tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, help="default: 5, and 3 for MuJoCo")
    parser.add_argument("--model", default="none")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--out", type=Path, default=HERE / "out" / "search")
    flags = parser.parse_args()
    with ProcessPoolExecutor(flags.jobs) as pool:
        started = []
        for task in flags.tasks:
            row = TASKS.get(task, Row())
            for seed in range(flags.seeds or row.seeds):
                for method in flags.methods:
                    names = [re.sub(r"\W+", "-", each) for each in (task, f"{method} {flags.model} {seed}")]
                    options = {"method": method, "model": flags.model, "seed": seed}
                    started.append(pool.submit(run, flags.out.joinpath(*names), task, row, **options))
        for each in started:
            each.result()
    print_table(flags.out)
