"""SmolLM2-1.7B-Instruct in R2PO and in program search, beside the same budget without a model: docs/results/search.md.

python benchmarks/plants/small_model.py
OPENAI_BASE_URL=http://127.0.0.1:8080/v1 python benchmarks/plants/small_model.py --model openai:NAME

Without `--model`, it replays the replies kept in replies/. It resumes where it stopped.
"""

import argparse
from pathlib import Path

from harness import HELDOUT, HERE, OUT, play, print_row, search
from table import MODEL_CALLS, MODEL_EPISODES

import reflectrl

R2PO_BUDGET = {"iterations": 10, "max_calls": 14}  # the kept prompts name ten iterations; the replies cover seven
TIMEOUT = 3600  # seconds; on a CPU, one call takes minutes


def cartpole(folder: Path, **options: object) -> reflectrl.Result:
    if (folder / "run.json").exists():
        return reflectrl.resume(folder)
    return reflectrl.search("CartPole", seed=0, heldout_episodes=1000, timeout=TIMEOUT, out=folder, **options)


def heater(folder: Path, **options: object) -> float:
    policy = search("heater", folder, policy="program", seed=0, episodes=MODEL_EPISODES, timeout=TIMEOUT, **options)
    return play("heater", policy, HELDOUT).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--out", type=Path, default=OUT / "small_model")
    flags = parser.parse_args()
    models = {name: flags.model or f"replay:{HERE / 'replies' / f'small-{name}.json'}" for name in ("r2po", "program")}
    print_row("search", "with the model", "without")
    print_row("---", "--:", "--:")
    r2po = cartpole(flags.out / "r2po", method="r2po", model=models["r2po"], **R2PO_BUDGET)
    random = cartpole(flags.out / "random", method="random", model="none", episodes=r2po.summary["episodes"])
    print_row("R2PO, or random search", f"{r2po.heldout_return:.0f}", f"{random.heldout_return:.0f}")
    asked = heater(flags.out / "program", model=models["program"], max_calls=MODEL_CALLS)
    print_row("programs", f"{asked:.1f}", f"{heater(flags.out / 'blocks'):.1f}")
