"""R3L against GRPO on Simon Says with SmolLM2-135M-Instruct, at equal generated tokens: docs/results/train.md.

pip install -r benchmarks/finetuning/requirements.txt
python benchmarks/finetuning/pretrained.py          # three seeds at the chosen rate, scored on the test fold
python benchmarks/finetuning/pretrained.py --tune   # how the rate was chosen: another seed, on the dev fold

It makes the warmed-up model once, and resumes where it stopped.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

from warm_up import PROMPTS, warm_up

import reflectrl

HERE = Path(__file__).resolve().parent
OUT = HERE.parent / "out" / "finetuning_pretrained"
MODEL, WARMED = "HuggingFaceTB/SmolLM2-135M-Instruct", OUT / "warmed"
ARMS = {
    "r3l": {"method": "r3l"},
    "grpo": {"method": "grpo"},
    "r3l-no-retry": {"method": "r3l", "retry": False},
    "grpo-short": {"method": "grpo", "generated_tokens": 2000},  # what R3L has left for playing
}
CHOSEN_RATE = 6e-4  # the best for both methods
TUNING_RATES, TUNING_SEED = (2e-4, 6e-4, 2e-3), 100
GAME_LENGTH = 10  # at which the warmed-up model wins about one game in ten
HELDOUT_GAMES = 100
TRAINING = {
    "generated_tokens": 5000,
    "steps": 10_000,
    "problems": 2,
    "group_size": 4,
    "kl": 0,  # in both arms, which saves a pass over every episode
    "prompts": PROMPTS,
    "reflection_tokens": 96,
    "batch_tokens": 700,
    "heldout_problems": 0,  # `success` scores it, so that the warmed-up model is not scored anew in every run
}
COUNTS = ("episodes", "generated_tokens", "reflection_tokens", "flat_groups", "retries_helped")


def finish(name: str, fold: str = "test", **options: Any) -> dict[str, Any]:
    if (OUT / name / "run.json").exists():
        return reflectrl.resume(OUT / name).summary
    task, kwargs = f"{HERE / 'simon_says.py'}:SimonSays", {"length": GAME_LENGTH, "fold": fold}
    options |= {"reply_tokens": 8, "lora_rank": 8}
    return reflectrl.train(task, task_kwargs=kwargs, out=OUT / name, **options).summary


def success(name: str, model: Path | str, fold: str) -> float:
    scoring = {"method": "grpo", "kl": 0, "steps": 0, "heldout_problems": HELDOUT_GAMES}
    return finish(f"{name}-{fold}", fold, model=model, **scoring)["heldout_after"]


def print_run(arm: str, rate: float, seed: int, fold: str) -> None:
    name = f"{arm}-{rate:g}-{seed}"
    summary = finish(name, model=WARMED, learning_rate=rate, seed=seed, **TRAINING | ARMS[arm])
    figures = success(name, summary["checkpoint"], fold), *(summary[count] or 0 for count in COUNTS)
    print(f"| {arm} | {rate:g} | {seed} |", " | ".join(f"{figure:.4g}" for figure in figures), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arms", nargs="*", choices=list(ARMS))
    parser.add_argument("--seeds", nargs="*", type=int, default=range(3))
    parser.add_argument("--tune", action="store_true")
    flags = parser.parse_args()
    if not WARMED.exists():
        warm_up(MODEL, WARMED)
    print("| arm | rate | seed | success |", " | ".join(COUNTS), "|\n|---" + "|--:" * (3 + len(COUNTS)) + "|")
    if flags.tune:
        for arm, rate in product(flags.arms or ("r3l", "grpo"), TUNING_RATES):
            print_run(arm, rate, TUNING_SEED, "dev")
    else:
        for arm, seed in product(flags.arms or ARMS, flags.seeds):
            print_run(arm, CHOSEN_RATE, seed, "test")
        print(f"\nSuccess after the warm-up alone: {success('warmed', WARMED, 'test'):g}")
