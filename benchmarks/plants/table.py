"""Controllers found for each plant, against its tuned textbook controller: the main table of docs/results/programs.md.

python benchmarks/plants/table.py [--plants ...] [--columns ...] [--seeds 0 1 2 3 4]
python benchmarks/plants/table.py --columns model --plants heater --seeds 0 --model relay:DIR

It resumes where it stopped, and prints all that its folder holds. `--columns` with no name only prints. Without
`--model`, the column `model` replays the replies kept in replies/PLANT-SEED.json.
"""

import argparse
from pathlib import Path

import numpy as np
from harness import HERE, OUT, PLANTS, print_row, read_scores, save_score, search, textbook, tune_only

from reflectrl.policies.policy import Policy

EPISODES = 2000
MODEL_EPISODES, MODEL_CALLS = 600, 8
PLAIN = ("cma", "ars")
RIVALS = ("auto", *PLAIN, "program", "model", "openevolve")


def find(plant: str, column: str, seed: int, folder: Path, model: str | None) -> Policy:
    if column == "textbook":
        return tune_only(plant, folder, textbook(plant), seed=seed, episodes=EPISODES)
    if column == "model":
        model = model or f"replay:{HERE / 'replies' / f'{plant}-{seed}.json'}"
        budget = {"episodes": MODEL_EPISODES, "max_calls": MODEL_CALLS}
        return search(plant, folder, policy="program", model=model, seed=seed, **budget)
    if column in PLAIN:
        return search(plant, folder, method=column, seed=seed, episodes=EPISODES)
    return search(plant, folder, policy="program" if column == "program" else None, seed=seed, episodes=EPISODES)


def difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Of two means over runs (rows) and common episodes (columns), and twice its standard error from both."""
    paired = first.mean(axis=0) - second.mean(axis=0)
    by_run = sum(each.mean(axis=1).var(ddof=1) / len(each) for each in (first, second) if len(each) > 1)
    return paired.mean(), 2 * np.sqrt(paired.var(ddof=1) / len(paired) + by_run)


def versus(first: np.ndarray, second: np.ndarray) -> str:
    gap, noise = difference(first, second)
    verdict = "matches" if abs(gap) <= noise + 1e-9 else "ahead" if gap > 0 else "behind"
    return f"{gap:+.3g} \N{PLUS-MINUS SIGN} {noise:.2g}, {verdict}"


def lines_of(program: str) -> int:
    return sum(bool(line.strip()) and not line.strip().startswith("#") for line in program.splitlines())


def print_tables(out: Path) -> None:
    scores = {
        (each, column): read_scores(out, f"{each}-{column}-*.json")
        for each in PLANTS
        for column in ("textbook", *RIVALS)
    }
    returns = {key: np.array([run["returns"] for run in runs]) for key, runs in scores.items() if runs}
    for column, controls in ("auto", PLAIN), ("program", ("textbook", "auto")), ("model", ("textbook", "openevolve")):
        print()
        print_row("plant", *controls, column, *(f"less {each}" for each in controls), "lines", "runs")
        print_row("---", *["--:"] * 7)
        for plant in PLANTS:
            ours, theirs = returns.get((plant, column)), [returns.get((plant, each)) for each in controls]
            lines = sorted(lines_of(run["text"]) for run in scores[plant, column])
            print_row(
                plant,
                *("" if each is None else f"{each.mean():.4g}" for each in (*theirs, ours)),
                *("" if each is None or ours is None else versus(ours, each) for each in theirs),
                f"{lines[0]} to {lines[-1]}" if lines else "",
                ", ".join(str(len(scores[plant, each])) for each in (*controls, column)),
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plants", nargs="*", default=PLANTS, choices=PLANTS)
    parser.add_argument("--columns", nargs="*", default=["textbook", "auto", "program"])
    parser.add_argument("--seeds", nargs="*", type=int, default=range(5))
    parser.add_argument("--model")
    parser.add_argument("--out", type=Path, default=OUT / "table")
    flags = parser.parse_args()
    if unknown := set(flags.columns) - {"textbook", "auto", *PLAIN, "program", "model"}:
        parser.error(f"there is no column {unknown.pop()}; choose from textbook, auto, cma, ars, program and model")
    for seed in flags.seeds:
        for plant in flags.plants:
            for column in flags.columns:
                if not (file := flags.out / f"{plant}-{column}-{seed}.json").exists():
                    save_score(plant, find(plant, column, seed, file.with_suffix(""), flags.model), file)
    print_tables(flags.out)
