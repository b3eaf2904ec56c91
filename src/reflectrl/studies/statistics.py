"""The statistics of a study. The unit is always a run, never an episode."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from reflectrl.intervals import FEW_SAMPLES, errors_for_95

RESAMPLES = 2000


def welch(first: Sequence[float], second: Sequence[float]) -> float | None:
    """The two-sided p of Welch's t-test; None unless each side has two runs.

    When neither side varies, t is undefined, and the exact permutation test stands in for it.
    """
    if min(len(first), len(second)) < 2:
        return None
    if np.ptp(first) == np.ptp(second) == 0:
        return 1.0 if first[0] == second[0] else 2 / math.comb(len(first) + len(second), len(first))
    moments = [moment for side in (first, second) for moment in (np.mean(side), np.std(side, ddof=1), len(side))]
    return float(stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down correction. A test that could not be made does not count."""
    ranked = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for rank, (p, place) in enumerate(ranked):
        largest = max(largest, min(1.0, p * (len(ranked) - rank)))
        corrected[place] = largest
    return corrected


def interquartile_mean(*tasks: Sequence[float]) -> tuple[float, tuple[float, float] | None]:
    """The mean of the middle half of all runs, and its 95% interval (Agarwal et al., arXiv 2108.13264).

    The bootstrap resamples the runs within each task, and gives the standard error. Its percentiles would not do: they
    never pass the runs seen, and with three runs cover 75%. There is no interval with a single run on some task, or
    with a few runs that do not differ.
    """
    samples = [np.asarray(runs, float) for runs in tasks]
    middle = float(_pooled_middle(*samples))
    fewest = min(map(len, samples))
    if fewest < 2 or (fewest < FEW_SAMPLES and not any(map(np.ptp, samples))):
        return middle, None
    with np.errstate(invalid="ignore"):
        error = stats.bootstrap(
            samples, _pooled_middle, n_resamples=RESAMPLES, method="percentile", vectorized=True, rng=0
        ).standard_error
    count = sum(len(runs) - 1 for runs in samples) + 1  # each task's own mean costs a degree of freedom
    margin = errors_for_95(count) * float(error) * math.sqrt(fewest / (fewest - 1))
    return middle, (middle - margin, middle + margin)


def _pooled_middle(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.asarray(stats.trim_mean(np.concatenate(samples, axis), 0.25, axis=axis))


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact two-sided p for paired yes-or-no outcomes, from the counts of the pairs that disagree."""
    return float(stats.binomtest(only_first, only_first + only_second).pvalue) if only_first + only_second else 1.0
