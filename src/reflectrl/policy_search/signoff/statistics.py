"""The statistics of a score. The unit is always a seed: its episodes in several scenarios are not independent."""

import numpy as np
from scipy.special import betaincinv

from reflectrl.rollouts.scoring import mean_interval


def mean_over_scenarios(table: np.ndarray) -> tuple[float, list[float] | None]:
    """The mean and 95% Student interval of a table with a row for each scenario and a column for each seed.

    NaN marks an episode to leave out. Every scenario keeps its weight, and needs at least one episode.
    """
    missing = np.isnan(table)
    filled = np.where(missing, np.nanmean(table, axis=1, keepdims=True), table)
    return mean_interval(filled[:, ~missing.all(axis=0)].mean(axis=0))


def mean_return(returns: np.ndarray) -> tuple[float, list[float] | None]:
    """As `mean_over_scenarios`, with the interval cut to the returns that were seen.

    A few disasters widen Student's interval on both sides, and its upper end would pass what any episode can earn.
    """
    mean, interval = mean_over_scenarios(returns)
    return mean, interval and np.clip(interval, np.nanmin(returns), np.nanmax(returns)).tolist()


def upper_bound(share: float, seeds: int) -> float:
    """Clopper and Pearson's one-sided 95% bound on a probability, from its share in so many independent trials."""
    return 1.0 if share >= 1 else float(betaincinv(share * seeds + 1, (1 - share) * seeds, 0.95))
