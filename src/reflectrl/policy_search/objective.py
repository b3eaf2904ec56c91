"""How a search ranks candidates, and the penalties for coming near a limit."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from reflectrl.base.statistics import standard_error as standard_error
from reflectrl.evaluation.ranking import Rank, rank
from reflectrl.policy_search.candidate import Candidate, Outcome
from reflectrl.tasks.limits import FAR

# How near a limit a rare episode comes, from the margins of a few.
#
# A search that only avoids the violations that it sees ends on the limit, and breaks it in every episode that is a
# little harder. So the least margin seen is carried on along a normal tail.

RARE = 3.2  # standard deviations: one episode in 1,500
MIN_SEEDS = 4  # from which a tail can be told


def backoff(margins: np.ndarray) -> float:
    """How far below the least of one limit's margins that of a rare episode is expected."""
    margins = np.sort(margins[margins < FAR])
    if len(margins) < MIN_SEEDS or margins[-1] <= 0:  # a limit such as `cost == 0` leaves no room to ask for
        return 0.0
    lowest = margins[: max(round(1.5 * len(margins) ** 0.5), MIN_SEEDS)]
    scores = _normal_scores(len(margins))[: len(lowest)]
    width = (scores - scores.mean()) @ (lowest - lowest[0]) / (len(scores) * scores.var())
    return float(width * max(RARE + scores[0], 0))


@cache
def _normal_scores(count: int) -> np.ndarray:
    """Where the sorted values of so many normal draws are expected (Blom, 1958)."""
    return np.array([NormalDist().inv_cdf((rank + 0.625) / (count + 0.25)) for rank in range(count)])


# What it costs a policy to come near each limit while a search lasts, as in an augmented Lagrangian.
#
# Ranking safe policies first from the start favours those that are safe by doing little. A price lets the search find
# what controls the plant well. The price, and the room that is charged for, then rise while the incumbent is unsafe.
# Margins come as a table, with a row for each seed and a column for each limit.

MARKUPS, MILD_MARKUPS = (2.0, 16.0), (1.0, 4.0)  # the first and the last price, over the going rate
ROOM_GAIN = 0.5  # the share of a shortfall that one revision makes up
CEILING = 1.0  # on an episode's charge, in spans of all returns seen; beyond it, crashing at once would pay


class Prices:
    def __init__(self, limits: int = 0, is_mild: bool = False) -> None:
        """Mild prices suit programs, whose constants can be corrected one by one at the end."""
        first, self._last_markup = MILD_MARKUPS if is_mild else MARKUPS
        self.has_limits = limits > 0
        self._rates = np.ones(limits)  # the going rate: the return that trials differ by, for each unit of margin
        self._markups = np.full(limits, first)
        self._room = np.zeros(limits)
        self._ceiling = np.inf

    def charges(self, margins: np.ndarray, violations: np.ndarray) -> np.ndarray:
        """One for each seed."""
        depths = np.maximum(-margins, 0).sum(axis=1)
        durations = violations / np.where(depths, depths, 1.0)  # about the steps that a breach lasted
        nearness = np.maximum(self._room - margins, 0) * (margins != 0)  # right on a limit, a clip holds it there
        charges = nearness @ (self._rates * self._markups) * (1 + np.log1p(durations))
        return np.asarray(charges / (1 + charges / self._ceiling))

    def rescale(self, gaps: np.ndarray, span: float) -> None:
        """`gaps` has a row for each pair of trials on common seeds: their difference in return, then in margins."""
        self._ceiling = CEILING * span if span > 0 else np.inf
        returns, *margins = np.abs(gaps).T
        for limit, column in enumerate(margins):
            if (telling := (returns > 0) & (column > 0) & (column < FAR / 1000)).any():
                self._rates[limit] = np.median(returns[telling]) / np.median(column[telling])

    def revise(self, margins: np.ndarray) -> None:
        """By the incumbent's margins."""
        self._markups = (self._markups * np.where(margins.min(axis=0) < 0, 2, 1)).clip(max=self._last_markup)
        for limit, column in enumerate(margins.T):
            if len(column := column[column < FAR]) >= MIN_SEEDS:
                low, middle, high = np.percentile(column, [25, 50, 75])
                column = np.maximum(column, low - 1.5 * (high - low))  # a disaster says nothing of the room needed
                rare = column.min() - backoff(column)
                # An optimiser settles where some, but under half, of its episodes are charged.
                self._room[limit] = np.clip(self._room[limit] - ROOM_GAIN * rare, (low - rare) / 2, middle - rare)
                self._room[limit] *= column.max() > 0


# The one place where a search's episodes become a ranking, in the order of `ranking.rank`.
#
# That order chooses every result. On the way there, optimisers and `auto`'s races go by merit, which puts a price on
# the limits instead. Failed episodes have no price.

Seeds = Sequence[int] | None  # None stands for all that a candidate has met


@dataclass
class Objective:
    worst: bool = False  # whether the worst scenario counts, or the mean of all
    by_merit: bool = False  # whether `key` and `lead` go by merit too, and not only `fitness`
    prices: Prices = field(default_factory=Prices)
    impassable: set[int] = field(default_factory=set)  # seeds on which every policy has failed, doing nothing too

    def returns(self, candidate: Candidate, seeds: Seeds = None) -> np.ndarray:
        """One for each seed."""
        return np.array(self._returns(candidate, seeds))

    def value(self, candidate: Candidate, seeds: Seeds = None) -> float:
        """The mean return, and below any return if there is none."""
        if not candidate.has_score:
            return -math.inf
        returns = self._returns(candidate, seeds)
        return sum(returns) / len(returns)

    def mean(self, *candidates: Candidate) -> float | None:
        """For the journal: the mean value of those that have one."""
        values = [self.value(each) for each in candidates if each.has_score]
        return sum(values) / len(values) if values else None

    def failures(self, candidate: Candidate, seeds: Seeds = None) -> float:
        """Failed episodes for each seed. Unless the seeds are given, having met an impassable one is only bad luck."""
        if not candidate.has_score:
            return math.inf
        if not candidate.fault:
            return 0.0
        counted = candidate.outcomes.keys() - self.impassable if seeds is None else seeds
        return sum(candidate.outcomes[seed].failed for seed in counted) / (len(counted) or 1)

    def violation(self, candidate: Candidate, seeds: Seeds = None) -> float:
        """0 if it kept the limits."""
        if not candidate.has_score:
            return math.inf
        outcomes = _outcomes(candidate, seeds)
        return sum(outcome.violation for outcome in outcomes) / len(outcomes)

    def margins(self, candidate: Candidate, seeds: Seeds = None) -> np.ndarray:
        """A row for each seed, with the least margin of each limit."""
        return np.array([outcome.margins for outcome in _outcomes(candidate, seeds) if outcome.margins], ndmin=2)

    def key(self, candidate: Candidate, seeds: Seeds = None) -> Rank:
        """Higher is better."""
        failures = self.failures(candidate, seeds)
        if self.by_merit and candidate.has_score:
            return rank(failures, 0.0, self._merit(candidate, seeds))
        return rank(failures, self.violation(candidate, seeds), self.value(candidate, seeds))

    def ranked(self, candidates: Iterable[Candidate], seeds: Seeds = None) -> list[Candidate]:
        """Those that have not failed, best first. Ties keep their order."""
        working = (each for each in candidates if not each.failure)
        return sorted(working, key=lambda each: self.key(each, seeds), reverse=True)

    def best(self, candidates: Iterable[Candidate], seeds: Seeds = None) -> Candidate:
        return max(candidates, key=lambda each: self.key(each, seeds))

    def reaches(self, candidate: Candidate, target: float | None) -> bool:
        if target is None:
            return False
        return rank(self.failures(candidate), self.violation(candidate), self.value(candidate)) >= rank(0, 0, target)

    def lead(self, candidate: Candidate, rival: Candidate, seeds: Sequence[int]) -> tuple[float, float]:
        """How far `candidate` is ahead on common seeds, and the standard error. Infinite unless returns decide."""
        if gap := self.failures(rival, seeds) - self.failures(candidate, seeds):
            return math.copysign(math.inf, gap), 0.0
        if not self.by_merit and (gap := self.violation(rival, seeds) - self.violation(candidate, seeds)):
            return math.copysign(math.inf, gap), 0.0
        differences = self.returns(candidate, seeds) - self.returns(rival, seeds)
        if self.by_merit:
            differences -= self._charges(candidate, seeds) - self._charges(rival, seeds)
        return float(differences.mean()), standard_error(differences)

    def fitness(self, candidates: Sequence[Candidate], seeds: Seeds = None, step_cost: float = 0.0) -> np.ndarray:
        """Finite merits for an optimiser, with failures last. `step_cost` is taken off for each step."""
        scores = np.array([self._merit(each, seeds) - step_cost * _length(each) for each in candidates])
        worked = np.isfinite(scores)
        if not worked.any():
            return np.zeros(len(scores))
        span = np.ptp(scores[worked]) or 1.0
        _, tiers = np.unique([self.failures(each, seeds) for each in candidates], return_inverse=True)
        scores -= 2 * span * tiers
        return np.where(worked, scores, scores[worked].min() - span)

    def rescale_prices(self, trials: Iterable[tuple[Candidate, list[int]]], span: float) -> None:
        """From the latest trials with their seeds, and the span of all returns seen."""
        rows = [
            (seeds, np.append(self.value(each, seeds), self.margins(each, seeds).mean(axis=0)))
            for each, seeds in trials
            if each.has_score
        ]
        if gaps := [one - other for (seeds, one), (others, other) in pairwise(rows) if seeds == others]:
            self.prices.rescale(np.array(gaps), span)

    def _merit(self, candidate: Candidate, seeds: Seeds) -> float:
        """The mean return, less the price of coming near the limits."""
        value = self.value(candidate, seeds)
        is_charged = candidate.has_score and self.prices.has_limits
        return value - float(np.mean(self._charges(candidate, seeds))) if is_charged else value

    def _charges(self, candidate: Candidate, seeds: Seeds) -> np.ndarray | float:
        if not (margins := self.margins(candidate, seeds)).size:
            return 0.0
        violations = np.array([outcome.violation for outcome in _outcomes(candidate, seeds)])
        return self.prices.charges(margins, violations)

    def _returns(self, candidate: Candidate, seeds: Seeds) -> list[float]:
        rows = [outcome.returns for outcome in _outcomes(candidate, seeds)]
        if self.worst or (rows and len(rows[0]) == 1):  # a lone scenario is its own worst, and this way is faster
            return list(min(zip(*rows, strict=True), key=sum, default=()))
        return [sum(row) / len(row) for row in rows]


def _outcomes(candidate: Candidate, seeds: Seeds) -> list[Outcome]:
    return list(candidate.outcomes.values()) if seeds is None else [candidate.outcomes[seed] for seed in seeds]


def _length(candidate: Candidate) -> float:
    """The mean steps of an episode."""
    return candidate.steps / (sum(len(outcome.returns) for outcome in candidate.outcomes.values()) or 1)
