"""The statistics of a score. The unit is always a seed: its episodes in several scenarios are not independent."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from reflectrl.policy_search.signoff.playing import Played
from reflectrl.rollouts.scoring import mean_interval


def mean_over_scenarios(table: np.ndarray, distinct: int | None = None) -> tuple[float, list[float] | None]:
    """The mean and 95% interval of a table with a row for each scenario and a column for each seed."""
    return mean_interval(table.mean(axis=0), distinct)


def count_distinct(plays: Sequence[Played], seeds: int) -> int:
    """How many of the seeds gave episodes of their own in some play. Copies are no further evidence."""
    if any(len(played.fingerprints) != seeds for played in plays):
        return seeds
    columns = zip(*(played.fingerprints for played in plays), strict=True)
    return len({place if None in column else column for place, column in enumerate(columns)})


def upper_bound(share: float, seeds: int) -> float:
    """Clopper and Pearson's one-sided 95% bound on a probability, from its share in so many independent trials."""
    return 1.0 if share >= 1 else float(betaincinv(share * seeds + 1, (1 - share) * seeds, 0.95))
