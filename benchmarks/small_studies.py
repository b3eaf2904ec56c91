"""Run a tiny version of each of the papers' studies with the smallest embedded model.

This shows that the study files work from end to end. It says nothing about the methods. Run it again to resume.
"""

from pathlib import Path

from reflectrl.studies.study import study

HERE = Path(__file__).parent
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

for name, keys in SMALL.items():
    file = HERE.parent / "examples" / "studies" / f"{name}.toml"
    print(study(file, out=HERE / "out" / "studies" / name, model=MODEL, **keys).summary, flush=True)
