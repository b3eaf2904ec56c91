"""ProPS's fine-tuning of the searcher, and `search --method props` with the model before and after it.

    python benchmarks/finetuning/searcher.py

Run it again after an interruption: finished runs are read back.
"""

from pathlib import Path
from statistics import fmean

import reflectrl
from reflectrl.r3l.settings import DEFAULT_MODEL

OUT = Path(__file__).parents[1] / "out" / "finetuning_searcher"
TRAINING = {"lora_rank": 8, "learning_rate": 1e-3, "kl": 0, "steps": 20, "problems": 2, "reply_tokens": 32}
SEARCH = {"method": "props", "warmup": 1, "iterations": 5}
SEEDS = range(5)


def run(job, task, name, **options):
    folder = OUT / name
    return reflectrl.resume(folder) if (folder / "run.json").exists() else job(task, out=folder, **options)


if __name__ == "__main__":
    trained = run(reflectrl.train, "searcher", "train", eval_temperature=0.7, **TRAINING)
    print({key: value for key, value in trained.summary.items() if key.startswith("heldout")}, flush=True)
    for label, model in (("before", DEFAULT_MODEL), ("after", trained.checkpoint)):
        results = [
            run(
                reflectrl.search,
                "MountainCarContinuous",
                f"{label}-{seed}",
                model=f"local:{model}",
                seed=seed,
                **SEARCH,
            )
            for seed in SEEDS
        ]
        returns = [round(result.heldout_return, 1) for result in results]
        print(f"{label:7} {fmean(returns):6.1f}  {returns}  found by {[r.found_by for r in results]}", flush=True)
