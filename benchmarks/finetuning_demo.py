"""R3L, its ablations and GRPO on `demo`, at equal generated tokens with reflections counted.

    python benchmarks/finetuning_demo.py tune       the same learning rates for both methods, on seeds of their own
    python benchmarks/finetuning_demo.py compare    five other seeds, at each method's best rate
    python benchmarks/finetuning_demo.py longer     GRPO with three times the tokens

Run it again after an interruption: finished runs are read back.
"""

import sys
from pathlib import Path
from statistics import fmean, stdev

import reflectrl

OUT = Path(__file__).parent / "out" / "finetuning_demo"
TOKENS = 60_000
RATES = (5e-4, 1e-3, 2e-3)
TUNING_SEEDS, SEEDS = (100, 101), range(5)
VARIANTS = {
    "r3l": {"method": "r3l"},
    "grpo": {"method": "grpo"},
    "r3l, no amplification": {"method": "r3l", "amplify": False},
    "r3l, no pivot mask": {"method": "r3l", "pivot_mask": False},
    "r3l, no reflect and retry": {"method": "r3l", "retry": False},
}


def run(variant: str, rate: float, seed: int, tokens: int) -> reflectrl.Result:
    folder = OUT / f"{variant.replace(',', '').replace(' ', '-')}_{rate:g}_{tokens}_{seed}"
    if (folder / "run.json").exists():
        return reflectrl.resume(folder)
    options = {"learning_rate": rate, "seed": seed, "generated_tokens": tokens, "steps": 10_000, "eval_every": 10_000}
    return reflectrl.train("demo", out=folder, **options, **VARIANTS[variant])


def measure(variant: str, rate: float, seeds, tokens: int = TOKENS) -> float:
    results = [run(variant, rate, seed, tokens) for seed in seeds]
    scores = [result.heldout_after for result in results]
    before, spent = fmean(r.heldout_before for r in results), fmean(r.generated_tokens for r in results)
    after = f"{fmean(scores):.3f} ± {stdev(scores) / len(scores) ** 0.5:.3f}"
    print(f"{variant:26} rate {rate:<8g} {before:.3f} -> {after}  {scores}  {spent:,.0f} tokens", flush=True)
    return fmean(scores)


def main(stage: str) -> None:
    best = {method: max(RATES, key=lambda rate: measure(method, rate, TUNING_SEEDS)) for method in ("r3l", "grpo")}
    print(f"Best rates: {best}. An ablation takes R3L's.\n")
    if stage == "compare":
        for variant, options in VARIANTS.items():
            measure(variant, best[options["method"]], SEEDS)
    elif stage == "longer":
        measure("grpo", best["grpo"], SEEDS, 3 * TOKENS)


if __name__ == "__main__":
    if sys.argv[1:] not in (["tune"], ["compare"], ["longer"]):
        sys.exit(__doc__)
    main(sys.argv[1])
