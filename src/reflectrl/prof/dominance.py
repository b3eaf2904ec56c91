"""Reward preference ranking. The paper's equations were not available, so all of these are our reconstruction."""

from dataclasses import dataclass

import numpy as np

GAMING_GAP = 0.1
GAMING_STANDARD_ERRORS = 3
_ROUNDING = 1e-9  # equal returns that were summed in another order must still tie


@dataclass(frozen=True)
class Returns:
    """What one reward pays in total for each episode."""

    experts: np.ndarray
    data: np.ndarray
    copies: np.ndarray  # noisy copies of the experts
    originals: np.ndarray  # for each copy, the return of the expert episode that it copies
    extremes: np.ndarray | None = None  # the least and the most that a transition of the data earns
    offset: float = 0.0  # the part of the lowest expert return that rescaling added


@dataclass(frozen=True)
class Dominance:
    data: float
    noise: float
    agreement: float

    @property
    def score(self) -> float:
        return (self.data + self.noise) / 2


def data_dominance(experts: np.ndarray, data: np.ndarray, delta: float, offset: float = 0.0) -> float:
    """The share of episodes with G <= G_e + delta |G_e - offset|, where G_e is the lowest expert return.

    With the offset in it, one rare penalty would widen the margin until the expert beat every episode.
    """
    level = experts.min()
    return float(np.mean(data <= level + delta * abs(level - offset) + _ROUNDING * abs(level)))


def noise_dominance(originals: np.ndarray, copies: np.ndarray) -> float:
    """The share of copies that earn strictly less than their original, so that a constant reward gets 0."""
    return float(np.mean(copies < originals - _ROUNDING * np.abs(originals)))


def spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    """Rank correlation, or None if either side is all ties."""
    from scipy.stats import rankdata

    return float(np.corrcoef(rankdata(first), rankdata(second))[0, 1]) if np.ptp(first) and np.ptp(second) else None


def dominance(returns: Returns, delta: float, nearness: np.ndarray) -> Dominance:
    """Both halves of the score, and how far the data's returns agree with its `nearness` to the expert.

    Agreement is our addition. The score only asks that the expert comes first, so many rewards tie on it
    however they order the rest.
    """
    return Dominance(
        data_dominance(returns.experts, returns.data, delta, returns.offset),
        noise_dominance(returns.originals, returns.copies),
        spearman(returns.data, nearness) or 0.0,
    )


def games_ranking(fitted: Dominance, heldout: Dominance, episodes: int, copies: int) -> bool:
    """Whether either half falls, on the `episodes` and `copies` kept aside, by more than chance explains."""
    for seen, unseen, count in ((fitted.data, heldout.data, episodes), (fitted.noise, heldout.noise, copies)):
        share = (seen + unseen) / 2
        if seen - unseen > GAMING_GAP + GAMING_STANDARD_ERRORS * np.sqrt(share * (1 - share) / count):
            return True
    return False
