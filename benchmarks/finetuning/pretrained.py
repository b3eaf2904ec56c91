"""R3L against GRPO on Simon Says with SmolLM2-135M-Instruct, at equal generated tokens.

It needs `pip install -r benchmarks/finetuning/requirements.txt`. The warmed-up model is made once. Runs are scored on
the game's test fold. --tune shows how the learning rate was chosen: on another seed, and on the dev fold.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import reflectrl
from benchmarks.finetuning.warm_up import PROMPTS, warm_up
from benchmarks.harness import finish, print_table

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def train(folder: Path, fold: str = "test", **settings: Any) -> dict[str, Any]:
    task, kwargs = f"{HERE / 'simon_says.py'}:SimonSays", {"length": GAME_LENGTH, "fold": fold}
    return finish(folder, reflectrl.train, task, task_kwargs=kwargs, reply_tokens=8, lora_rank=8, **settings).summary


def success(folder: Path, model: Path | str, fold: str) -> float:
    """Return the share of held-out games that the model wins, from a run that takes no training step."""
    return train(folder, fold, model=model, method="grpo", kl=0, steps=0, heldout_problems=HELDOUT_GAMES)[
        "heldout_after"
    ]


def main(out: Path, methods: Sequence[str] = (), seeds: Sequence[int] = range(3), tune: bool = False) -> None:
    warmed, fold = out / "warmed", "dev" if tune else "test"
    if not warmed.exists():
        warm_up(MODEL, warmed)

    def row(arm: str, rate: float, seed: int) -> list[object]:
        name = f"{arm}-{rate:g}-{seed}"
        summary = train(out / name, model=warmed, learning_rate=rate, seed=seed, **TRAINING | ARMS[arm])
        figures = success(out / f"{name}-{fold}", summary["checkpoint"], fold), *(summary[key] or 0 for key in COUNTS)
        return [arm, f"{rate:g}", seed, *(f"{figure:.4g}" for figure in figures)]

    if tune:
        cells = product(methods or ("r3l", "grpo"), TUNING_RATES, [TUNING_SEED])
    else:
        cells = product(methods or ARMS, [CHOSEN_RATE], seeds)
    print_table(["arm", "rate", "seed", "success", *COUNTS], (row(*cell) for cell in cells))
    if not tune:
        print(f"\nSuccess after the warm-up alone: {success(out / 'warmed-test', warmed, fold):g}")
