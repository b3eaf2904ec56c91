"""R3L, its ablations and GRPO on `demo`, at equal generated tokens with reflections counted.

The demo was designed on seeds from 100 up.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import reflectrl
from benchmarks.harness import finish, print_table
from reflectrl.r3l.settings import DEMO_DEFAULTS

TOKENS = 60_000
RATE = DEMO_DEFAULTS["learning_rate"]
VARIANTS = {
    "r3l": {"method": "r3l"},
    "grpo": {"method": "grpo"},
    "r3l, no amplification": {"method": "r3l", "amplify": False},
    "r3l, no pivot mask": {"method": "r3l", "pivot_mask": False},
    "r3l, no reflect and retry": {"method": "r3l", "retry": False},
}


def main(out: Path, seeds: Sequence[int] = range(5)) -> None:
    def run(variant: str, rate: float, seed: int) -> reflectrl.Result:
        folder = out / f"{variant.replace(',', '').replace(' ', '-')}_{rate:g}_{TOKENS}_{seed}"
        budget = {"generated_tokens": TOKENS, "steps": 10_000, "eval_every": 10_000}
        return finish(folder, reflectrl.train, "demo", learning_rate=rate, seed=seed, **budget, **VARIANTS[variant])

    def row(variant: str, rate: float) -> list[object]:
        results = [run(variant, rate, seed) for seed in seeds]
        scores = [result.heldout_after for result in results]
        before, spent = fmean(r.heldout_before for r in results), fmean(r.generated_tokens for r in results)
        error = f"{stdev(scores) / len(scores) ** 0.5:.3f}" if len(scores) > 1 else ""
        return [variant, f"{rate:g}", f"{before:.3f}", f"{fmean(scores):.3f}", error, scores, f"{spent:,.0f}"]

    cells = [*product(VARIANTS, [RATE]), *product(["r3l", "grpo"], [RATE / 2, RATE * 2])]
    header = ["method", "rate", "before", "after", "standard error", "each seed", "tokens"]
    print_table(header, (row(*cell) for cell in cells))
