"""ProPS's fine-tuning of the searcher, and `search --method props` with the model before and after it."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import reflectrl
from benchmarks.harness import finish, print_table
from reflectrl.r3l.settings import DEFAULT_MODEL

TRAINING = {"lora_rank": 8, "learning_rate": 1e-3, "kl": 0, "steps": 20, "problems": 2, "reply_tokens": 32}
SEARCH = {"task": "MountainCarContinuous", "method": "props", "warmup": 1, "iterations": 5}


def main(out: Path, seeds: Sequence[int] = range(5)) -> None:
    trained = finish(out / "train", reflectrl.train, "searcher", eval_temperature=0.7, **TRAINING)

    def row(label: str, model: str) -> list[object]:
        results = [
            finish(out / f"{label}-{seed}", reflectrl.search, model=f"local:{model}", seed=seed, **SEARCH)
            for seed in seeds
        ]
        returns = [round(result.heldout_return, 1) for result in results]
        improving = trained.summary[f"heldout_{label}"]
        return [label, f"{improving:.3g}", f"{fmean(returns):.1f}", returns, [each.found_by for each in results]]

    header = ["model", "proposals that improve", "held-out return", "each seed", "found by"]
    print_table(header, [row("before", DEFAULT_MODEL), row("after", trained.checkpoint)])
