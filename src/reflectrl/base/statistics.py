"""Confidence intervals and tests, for scores over seeds and for studies over runs."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import scipy  # its submodules load on first use

# Confidence intervals: of a share, such as a success rate, and of a mean.

Z_95 = NormalDist().inv_cdf(0.975)
FEW_SAMPLES = 10


def errors_for_95(count: int) -> float:
    """How many standard errors reach from the mean of `count` samples to either end of its 95% interval.

    This is Student's t. A few samples cannot show that they are skewed, as returns mostly are, and then it covers only
    88%. Their interval is therefore Student's at 99%.
    """
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.995 if count < FEW_SAMPLES else 0.975))


def wilson_interval(count: int, total: int) -> list[float]:
    """Wilson's 95% interval for `count` in `total`. It has some width even when none or all succeed."""
    centre = count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(count * (total - count) / total + Z_95**2 / 4)
    low, high = ((centre + sign * margin) / (total + Z_95**2) for sign in (-1, 1))
    return [0.0 if count == 0 else low, 1.0 if count == total else high]


# The statistics of a study. The unit is always a run, never an episode.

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
    return float(scipy.stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue)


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
        error = scipy.stats.bootstrap(
            samples, _pooled_middle, n_resamples=RESAMPLES, method="percentile", vectorized=True, rng=0
        ).standard_error
    count = sum(len(runs) - 1 for runs in samples) + 1  # each task's own mean costs a degree of freedom
    margin = errors_for_95(count) * float(error) * math.sqrt(fewest / (fewest - 1))
    return middle, (middle - margin, middle + margin)


def _pooled_middle(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.asarray(scipy.stats.trim_mean(np.concatenate(samples, axis), 0.25, axis=axis))


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact two-sided p for paired yes-or-no outcomes, from the counts of the pairs that disagree."""
    return (
        float(scipy.stats.binomtest(only_first, only_first + only_second).pvalue) if only_first + only_second else 1.0
    )
