"""Controllers found for nine plants, against each plant's tuned textbook controller.

It needs `pip install -r benchmarks/plants/requirements.txt`. The methods are those of plants/study.toml. Without
--model, kept replies are replayed: those of `model` are for the heater, maglev and winder, and those of
`model-off` for seeds 0 to 2 on all, from older prompts. `program` and `model` have the default margins, which cost some
return here; `program-off`, `model-off` and the textbook have none. The tables show all that --out holds, so --methods
with no name only prints.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import reflectrl
from benchmarks.harness import entries, kept_replies, print_table, run_column
from benchmarks.plants.scoring import CONTINUOUS, PLANTS, STUDY, read_scores, save_score, textbook

MODEL_EPISODES, MODEL_CALLS = 600, entries(STUDY, "method")["model"]["max_calls"]
CONTROLS = {
    "program-off": ("textbook", "auto"),
    "program": ("textbook", "program-off"),
    "model-off": ("textbook", "openevolve"),
    "model": ("textbook", "openevolve"),
    "auto": ("cma", "ars"),
}


def main(
    out: Path,
    tasks: Sequence[str] = PLANTS,
    methods: Sequence[str] = ("textbook", "program-off", "program"),
    seeds: Sequence[int] = range(3),
    model: str = "",
) -> None:
    for seed, method in product(seeds, methods):
        search_missing(out, tasks, method, seed, model)
    for method, controls in CONTROLS.items():
        print_comparison(out, method, controls)


def search_missing(out: Path, tasks: Sequence[str], method: str, seed: int, model: str) -> None:
    """Run one method on those plants that have no score in `out` yet, and keep their scores there."""
    if missing := [plant for plant in tasks if not (out / f"{plant}-{method}-{seed}.json").exists()]:
        settings = {plant: own_settings(plant, method, seed, model) for plant in missing}
        for run in run_column(STUDY, out, method, seed, settings):
            save_score(run.task, reflectrl.load_policy(run.folder), out / f"{run.task}-{method}-{seed}.json")


def own_settings(plant: str, method: str, seed: int, model: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"start": str(textbook(plant))} if method == "textbook" else {}
    if method in ("program", "model") and plant in CONTINUOUS:
        settings["margins"] = "on"  # every plant stands for a user's own, even one that has an id in the registry
    if method.startswith("model"):
        kept = kept_replies("plants", f"{plant}-margins-{seed}" if method == "model" else f"{plant}-{seed}")
        settings |= {"model": model or kept, "episodes": MODEL_EPISODES}
    return settings


def print_comparison(out: Path, method: str, controls: Sequence[str]) -> None:
    """Print one method beside those of its controls that have been run."""
    controls = [each for each in controls if any(out.glob(f"*-{each}-[0-9]*.json"))]
    rows = []
    for plant in PLANTS:
        scores = [read_scores(out, f"{plant}-{each}-[0-9]*.json") for each in (*controls, method)]
        if scores[-1]:
            *theirs, ours = (np.array([run["returns"] for run in runs]) for runs in scores)
            means = [f"{each.mean():.4g}" if each.size else "" for each in (*theirs, ours)]
            leads = [versus(ours, each) if each.size else "" for each in theirs]
            lines = [lines_of(run["text"]) for run in scores[-1]]
            runs = ", ".join(str(len(each)) for each in scores)
            rows.append([plant, *means, *leads, f"{min(lines)} to {max(lines)}", runs])
    if rows:
        print_table(["plant", *controls, method, *(f"less {each}" for each in controls), "lines", "runs"], rows)


def versus(first: np.ndarray, second: np.ndarray) -> str:
    """Compare two means over runs (rows) and common episodes (columns), within two standard errors from both."""
    paired = first.mean(axis=0) - second.mean(axis=0)
    by_run = sum(each.mean(axis=1).var(ddof=1) / len(each) for each in (first, second) if len(each) > 1)
    gap, noise = paired.mean(), 2 * np.sqrt(paired.var(ddof=1) / len(paired) + by_run)
    verdict = "matches" if abs(gap) <= noise + 1e-9 else "ahead" if gap > 0 else "behind"
    return f"{gap:+.3g} \N{PLUS-MINUS SIGN} {noise:.2g}, {verdict}"


def lines_of(program: str) -> int:
    return sum(bool(line.strip()) and not line.strip().startswith("#") for line in program.splitlines())
