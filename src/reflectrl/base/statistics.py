"""All of the project's confidence intervals and significance tests. Every interval is at 95%."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # its submodules load on first use

FEW_SAMPLES = 10
RESAMPLES = 2000  # the number of bootstrap resamples


def standard_error(samples: np.ndarray) -> float:
    """Return the standard error of the samples' mean, which is infinite for a single sample."""
    return float(samples.std(ddof=1) / math.sqrt(len(samples))) if len(samples) > 1 else math.inf


def mean_interval(
    samples: Sequence[float] | np.ndarray, distinct: int | None = None
) -> tuple[float, list[float] | None]:
    """Return the mean and its Student's t interval. `distinct` of the samples are independent: by default all.

    There is no interval for one sample, or for a few that are all equal, since they say nothing about the spread.
    """
    mean, count = float(np.mean(samples)), distinct or len(samples)
    if count < 2 or (count < FEW_SAMPLES and not np.ptp(samples)):
        return mean, None
    margin = _t_factor(count) * float(np.std(samples) / np.sqrt(count - 1))
    return mean, [mean - margin, mean + margin]


def _t_factor(count: int) -> float:
    """Return how many standard errors lie between the mean of `count` samples and either end of its interval.

    Returns are mostly skewed, and with few samples Student's 95% interval then covers only 88%. Few samples therefore
    get the factor for 99%.
    """
    # The same as stats.t.ppf. Every search needs it, and scipy.stats is much slower to import.
    return float(scipy.special.stdtrit(count - 1, 0.995 if count < FEW_SAMPLES else 0.975))


def wilson_interval(count: int, total: int) -> list[float]:
    """Return Wilson's interval for `count` successes in `total` trials. It has a width even if none or all succeed."""
    return [float(end) for end in scipy.stats.binomtest(count, total).proportion_ci(method="wilson")]


def upper_bound(share: float, trials: int) -> float:
    """Return Clopper and Pearson's one-sided upper bound on a probability, from its share in independent trials.

    `share * trials` need not be whole, as it must be for `binomtest`: a seed may fail in only some of its scenarios.
    """
    return 1.0 if share >= 1 else float(scipy.special.betaincinv(share * trials + 1, (1 - share) * trials, 0.95))


def interquartile_mean(*tasks: Sequence[float]) -> tuple[float, tuple[float, float] | None]:
    """Return the mean of the middle half of all runs' scores, and its interval (Agarwal et al., arXiv 2108.13264).

    Each argument holds one task's runs. The bootstrap resamples within each task, and gives the standard error. Its
    percentiles are not used: they never lie outside the runs seen, and with three runs cover only 75%. There is no
    interval if some task has a single run, or if there are few runs and they do not differ.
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
    margin = _t_factor(count) * float(error) * math.sqrt(fewest / (fewest - 1))
    return middle, (middle - margin, middle + margin)


def _pooled_middle(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.asarray(scipy.stats.trim_mean(np.concatenate(samples, axis), 0.25, axis=axis))


def welch(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return the two-sided p-value of Welch's t-test, or None unless each side has at least two samples.

    When neither side varies, t is undefined, and the exact permutation test is used instead.
    """
    if min(len(first), len(second)) < 2:
        return None
    if np.ptp(first) == np.ptp(second) == 0:
        return 1.0 if first[0] == second[0] else 2 / math.comb(len(first) + len(second), len(first))
    moments = [moment for side in (first, second) for moment in (np.mean(side), np.std(side, ddof=1), len(side))]
    return float(scipy.stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue)


def mcnemar(only_first: int, only_second: int) -> float:
    """Return the exact two-sided p-value for paired yes-or-no outcomes, from the counts of the pairs that disagree."""
    disagreeing = only_first + only_second
    return float(scipy.stats.binomtest(only_first, disagreeing).pvalue) if disagreeing else 1.0


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Return the p-values after Holm's correction for multiple tests. None marks a test that was not made."""
    ranked = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    largest = 0.0
    for rank, (p, place) in enumerate(ranked):
        largest = max(largest, min(1.0, p * (len(ranked) - rank)))
        corrected[place] = largest
    return corrected
