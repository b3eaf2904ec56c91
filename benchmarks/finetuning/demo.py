"""R3L, its ablations and GRPO on `demo`, at equal generated tokens with reflections counted.

    python benchmarks/finetuning/demo.py

Run it again after an interruption: finished runs are read back.
"""

from pathlib import Path
from statistics import fmean, stdev

import reflectrl
from reflectrl.r3l.settings import DEMO_DEFAULTS

OUT = Path(__file__).parents[1] / "out" / "finetuning_demo"
TOKENS = 60_000
RATE = DEMO_DEFAULTS["learning_rate"]
SEEDS = range(5)  # the demo was designed on seeds from 100 up
VARIANTS = {
    "r3l": {"method": "r3l"},
    "grpo": {"method": "grpo"},
    "r3l, no amplification": {"method": "r3l", "amplify": False},
    "r3l, no pivot mask": {"method": "r3l", "pivot_mask": False},
    "r3l, no reflect and retry": {"method": "r3l", "retry": False},
}


def run(variant: str, rate: float, seed: int) -> reflectrl.Result:
    folder = OUT / f"{variant.replace(',', '').replace(' ', '-')}_{rate:g}_{TOKENS}_{seed}"
    if (folder / "run.json").exists():
        return reflectrl.resume(folder)
    options = {"learning_rate": rate, "seed": seed, "generated_tokens": TOKENS, "steps": 10_000, "eval_every": 10_000}
    return reflectrl.train("demo", out=folder, **options, **VARIANTS[variant])


def measure(variant: str, rate: float) -> None:
    results = [run(variant, rate, seed) for seed in SEEDS]
    scores = [result.heldout_after for result in results]
    before, spent = fmean(r.heldout_before for r in results), fmean(r.generated_tokens for r in results)
    after = f"{fmean(scores):.3f} ± {stdev(scores) / len(scores) ** 0.5:.3f}"
    print(f"{variant:26} rate {rate:<8g} {before:.3f} -> {after}  {scores}  {spent:,.0f} tokens", flush=True)


if __name__ == "__main__":
    for variant in VARIANTS:
        measure(variant, RATE)
    for rate in (RATE / 2, RATE * 2):
        for variant in ("r3l", "grpo"):
            measure(variant, rate)
