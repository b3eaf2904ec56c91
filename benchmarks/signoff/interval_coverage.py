"""How often a score's 95% interval holds the true mean, on simulated returns."""

import numpy as np

from benchmarks.harness import print_table
from reflectrl.base.statistics import mean_interval

SCORES = 20_000
SEEDS = (3, 5, 10, 30, 100, 300)


def main() -> None:
    random = np.random.default_rng(0)
    kinds = {
        "normal": (lambda size: random.normal(size=size), 0.0),
        "skewed (exponential)": (lambda size: -random.exponential(size=size), -1.0),
        "won in 70%, else lost": (lambda size: 1.0 * (random.random(size) < 0.7), 0.7),
        "a disaster in 1%": (lambda size: random.normal(size=size) - 1000 * (random.random(size) < 0.01), -10.0),
    }

    def coverage(draw, truth, seeds):
        intervals = filter(None, (mean_interval(returns)[1] for returns in draw((SCORES, seeds))))
        return f"{np.mean([low <= truth <= high for low, high in intervals]):.0%}"

    rows = ([name, *(coverage(*kind, seeds) for seeds in SEEDS)] for name, kind in kinds.items())
    print_table(["returns, by seeds", *SEEDS], rows)
