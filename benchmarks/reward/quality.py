"""PROF against its ablations and baselines, and the offline learners on true rewards.

Each part records the logs and runs the study file of its name. Without --model, PROF replays the replies kept for seeds
3 to 5. `independent` needs those of `reward-relays`, and also lists the rank correlation of every program that the
model wrote, with the winner in bold.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from benchmarks.harness import entries, print_study, print_table
from benchmarks.reward.logs import HERE, files
from benchmarks.reward.planted import POOR
from reflectrl.prof.data.formats import load_dataset
from reflectrl.prof.ranking import spearman
from reflectrl.prof.sandbox_worker import Reward
from reflectrl.runs.stored import StoredRun


def programs_of(run: StoredRun) -> Iterator[str]:
    """Yield the name of a run's data, and then each round's rank correlations with the true return."""
    logs = load_dataset(run.settings["data"])
    data, rounds = logs.transitions, {}
    batch = tuple(part.T.astype(float, order="C") for part in (data.observations, data.actions, data.next_observations))
    for each in (entry["data"] for entry in run.entries("candidate") if "rejection" not in entry["data"]):
        figure = spearman(data.returns(Reward(each["source"])(batch)), data.returns(logs.true_rewards))
        mark = "**" * (each["number"] == run.summary["best_candidate"])
        rounds.setdefault(each["round"], []).append(f"{mark}{figure:.3f}{mark}")
    yield Path(run.settings["data"]).parent.name
    yield from map(", ".join, rounds.values())


def main(
    out: Path,
    parts: Sequence[Literal["ablations", "policies", "learners", "independent"]] = ("ablations", "policies"),
    tasks: Sequence[str] = (),
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (),
    model: str = "",
) -> None:
    logging.getLogger("reflectrl").setLevel(logging.ERROR)  # a replay under other settings says so at length
    for part in parts:
        for task in entries(HERE / f"{part}.toml", "task", tasks):
            files(task.removesuffix(POOR))
        print_study(HERE / f"{part}.toml", out / part, tasks, methods, seeds, model)
        if part == "independent":
            runs = [StoredRun(file.parent) for file in sorted((out / part).glob("runs/*/summary.json"))]
            refined = [run for run in runs if run.summary.get("model_calls") and run.settings["rounds"]]
            print_table(["data", "drafts", "revisions"], map(programs_of, refined))
