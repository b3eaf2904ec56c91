"""The dominance score, which measures how clearly a reward prefers the expert.

The paper's equations were not available, so these formulas are our reconstruction.
"""

from dataclasses import dataclass

import numpy as np

GAMING_GAP = 0.1
GAMING_STANDARD_ERRORS = 3
_ROUNDING = 1e-9  # equal returns that were summed in another order must still tie


@dataclass(frozen=True)
class Returns:
    """The return of each episode under one reward."""

    experts: np.ndarray
    data: np.ndarray
    copies: np.ndarray  # noisy copies of the experts
    originals: np.ndarray  # for each copy, the return of the expert episode that it copies
    extremes: np.ndarray | None = None  # the least and the most that a transition of the data earns
    offset: float = 0.0  # the part of the lowest expert return that rescaling added


@dataclass(frozen=True)
class Dominance:
    """The two halves of the score, from the data and from noisy copies, and the agreement with nearness."""

    data: float
    noise: float
    agreement: float

    @property
    def score(self) -> float:
        return (self.data + self.noise) / 2


def data_dominance(experts: np.ndarray, data: np.ndarray, delta: float, offset: float = 0.0) -> float:
    """Return the share of episodes with G <= G_e + delta |G_e - offset|, where G_e is the lowest expert return.

    The margin leaves out the offset. Otherwise one rare penalty would widen it until the expert beat every episode.
    """
    level = experts.min()
    return float(np.mean(data <= level + delta * abs(level - offset) + _ROUNDING * abs(level)))


def noise_dominance(originals: np.ndarray, copies: np.ndarray) -> float:
    """Return the share of copies that earn strictly less than their original. A constant reward gets 0."""
    return float(np.mean(copies < originals - _ROUNDING * np.abs(originals)))


def spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return the rank correlation, or None if either side is all ties."""
    from scipy.stats import rankdata

    return float(np.corrcoef(rankdata(first), rankdata(second))[0, 1]) if np.ptp(first) and np.ptp(second) else None


def dominance(returns: Returns, delta: float, nearness: np.ndarray) -> Dominance:
    """Return both halves of the score, and the rank correlation of the returns with `nearness` to the expert.

    That correlation, the agreement, is our addition. The score only asks that the expert comes first, so many rewards
    tie on it however they order the other episodes.
    """
    return Dominance(
        data_dominance(returns.experts, returns.data, delta, returns.offset),
        noise_dominance(returns.originals, returns.copies),
        spearman(returns.data, nearness) or 0.0,
    )


def games_ranking(fitted: Dominance, heldout: Dominance, episodes: int, copies: int) -> bool:
    """Return whether either half of the score falls on the held-out sample by more than chance explains.

    `episodes` and `copies` are the sizes of that sample.
    """
    for seen, unseen, count in ((fitted.data, heldout.data, episodes), (fitted.noise, heldout.noise, copies)):
        share = (seen + unseen) / 2
        if seen - unseen > GAMING_GAP + GAMING_STANDARD_ERRORS * np.sqrt(share * (1 - share) / count):
            return True
    return False
