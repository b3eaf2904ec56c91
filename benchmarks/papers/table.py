"""R2PO, ProPS and `auto` with a large model and 20 calls, beside two controls without a model.

Without --model, it replays the replies kept for seeds 0 to 2. The methods are those of papers/study.toml.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.harness import Finished, entries, kept_replies, print_table, run_column
from reflectrl.runs.stored import StoredRun
from reflectrl.studies.salience import read_revisions

STUDY = Path(__file__).with_name("study.toml")
TASKS, METHODS = entries(STUDY, "task"), entries(STUDY, "method")
EPISODES = 460  # what R2PO's ten iterations take


def main(
    out: Path,
    tasks: Sequence[str] = tuple(TASKS),
    methods: Sequence[str] = tuple(METHODS),
    seeds: Sequence[int] = range(3),
    model: str = "",
) -> None:
    runs: list[Finished] = []
    for seed, method in product(seeds, entries(STUDY, "method", methods)):
        runs += run_column(STUDY, out, method, seed, {task: own_settings(task, method, seed, model) for task in tasks})

    def cell(task: str, method: str) -> list[Finished]:
        return [run for run in runs if (run.task, run.method) == (task, method)]

    def returns(task: str, method: str) -> str:
        return ", ".join(f"{run.summary['heldout_return']:.3g}" for run in cell(task, method))

    print_table(["method", *tasks], ([method, *(returns(task, method) for task in tasks)] for method in methods))
    if "r2po" in methods:
        header = ["R2PO on", "revisions", "regressed", "salient"]
        print_table(header, ([task, *count_revisions(cell(task, "r2po"))] for task in tasks))


def own_settings(task: str, method: str, seed: int, model: str) -> dict[str, Any]:
    """Return the model and the budget. A method whose table says `model = "none"` keeps that."""
    budget = {} if "iterations" in METHODS[method] else {"episodes": EPISODES}
    return budget | {"model": model or kept_replies("papers", f"{task}-{method}-{seed}")}


def count_revisions(runs: Sequence[Finished]) -> tuple[int, int, int]:
    journals = (StoredRun(run.folder).entries("candidate", "call", "iteration") for run in runs)
    revisions = [revision for journal in journals for revision in read_revisions(journal)]
    return len(revisions), sum(each.regressed for each in revisions), sum(each.salient for each in revisions)
