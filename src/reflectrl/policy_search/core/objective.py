"""The one place where episodes become a ranking: failures last, then by violation of the limits, then by return."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from reflectrl.policy_search.core.candidate import Candidate, Outcome

Seeds = Sequence[int] | None  # None stands for all that a candidate has met


def standard_error(samples: np.ndarray) -> float:
    return float(samples.std(ddof=1) / math.sqrt(len(samples))) if len(samples) > 1 else math.inf


@dataclass(frozen=True)
class Objective:
    worst: bool = False  # whether the worst scenario counts, or the mean of all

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

    def violation(self, candidate: Candidate, seeds: Seeds = None) -> float:
        """0 if it kept the limits."""
        if not candidate.has_score:
            return math.inf
        outcomes = _outcomes(candidate, seeds)
        return sum(outcome.violation for outcome in outcomes) / len(outcomes)

    def key(self, candidate: Candidate, seeds: Seeds = None) -> tuple[float, float]:
        """Higher is better."""
        return -self.violation(candidate, seeds), self.value(candidate, seeds)

    def ranked(self, candidates: Iterable[Candidate], seeds: Seeds = None) -> list[Candidate]:
        """Those that have not failed, best first. Ties keep their order."""
        working = (each for each in candidates if not each.failure)
        return sorted(working, key=lambda each: self.key(each, seeds), reverse=True)

    def best(self, candidates: Iterable[Candidate], seeds: Seeds = None) -> Candidate:
        return max(candidates, key=lambda each: self.key(each, seeds))

    def reaches(self, candidate: Candidate, target: float | None) -> bool:
        return target is not None and self.key(candidate) >= (0.0, target)

    def lead(self, candidate: Candidate, rival: Candidate, seeds: Sequence[int]) -> tuple[float, float]:
        """How far `candidate` is ahead on common seeds, and the standard error. Infinite where the limits decide."""
        if gap := self.violation(rival, seeds) - self.violation(candidate, seeds):
            return math.copysign(math.inf, gap), 0.0
        differences = self.returns(candidate, seeds) - self.returns(rival, seeds)
        return float(differences.mean()), standard_error(differences)

    def fitness(self, candidates: Sequence[Candidate], seeds: Seeds = None, step_cost: float = 0.0) -> np.ndarray:
        """Finite numbers in the order of `key`, for an optimiser. `step_cost` is taken off for each step."""
        scores = np.array([self.value(each, seeds) - step_cost * _length(each) for each in candidates])
        violations = np.array([self.violation(each, seeds) for each in candidates])
        worked = np.isfinite(scores)
        if not worked.any():
            return np.zeros(len(scores))
        floor, span = scores[worked].min(), np.ptp(scores[worked]) or 1.0
        broke = violations > 0  # failures too, whose violation is infinite
        levels, places = np.unique(violations[broke], return_inverse=True)
        scores[broke] = floor - span * (places + 1) / len(levels)
        return scores

    def _returns(self, candidate: Candidate, seeds: Seeds) -> list[float]:
        rows = [outcome.returns for outcome in _outcomes(candidate, seeds)]
        if self.worst:
            return list(min(zip(*rows, strict=True), key=sum, default=()))
        return [sum(row) / len(row) for row in rows]


def _outcomes(candidate: Candidate, seeds: Seeds) -> list[Outcome]:
    return list(candidate.outcomes.values()) if seeds is None else [candidate.outcomes[seed] for seed in seeds]


def _length(candidate: Candidate) -> float:
    """The mean steps of an episode."""
    return candidate.steps / (sum(len(outcome.returns) for outcome in candidate.outcomes.values()) or 1)
