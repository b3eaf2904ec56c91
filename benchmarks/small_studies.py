"""A tiny version of each of the papers' studies, with the smallest embedded model.

This shows that the study files work from end to end. It says nothing about the methods.
"""

from pathlib import Path

import reflectrl
from benchmarks.harness import ROOT, print_table

MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
SIX_CALLS = {"seeds": [0], "episodes": 36, "rollouts": 5, "warmup": 4, "evidence": "compact", "heldout_episodes": 20}
SMALL = {
    "r2po": SIX_CALLS | {"tasks": ["CartPole"], "seeds": [0, 1]},
    "r2po-ablations": SIX_CALLS | {"tasks": ["CartPole"]},
    "r2po-tau": SIX_CALLS,
    "props": SIX_CALLS | {"tasks": ["InvertedPendulum"]},
    "props-hints": SIX_CALLS | {"tasks": ["MountainCarContinuous"]},
    "props-history": SIX_CALLS | {"history": [1000, 1]},
    "props-functions": {"seeds": [0], "dimensions": [2, 16], "iterations": 3},
}


def main(out: Path, model: str = MODEL) -> None:
    def row(name: str) -> list[object]:
        result = reflectrl.study(ROOT / "examples/studies" / f"{name}.toml", out=out / name, model=model, **SMALL[name])
        return [name, result.runs, result.finished, result.model_calls]

    print_table(["study", "runs", "finished", "model calls"], map(row, SMALL))
