"""One ascent from one starting policy."""

from collections import deque

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policy_search.judge import Candidate, Judge
from reflectrl.policy_search.strategies import MeanStrategy, RankStrategy
from reflectrl.policy_search.whitening import Whitening

WATCHED = 4  # samples of a generation whose states update the whitening
AVERAGED_CENTRES = 16
PLATEAU = 0.01  # of all that the search has gained


def novelty(candidate: Candidate, judge: Judge) -> float:
    """Breaks ties while every return has been the same: how far from the familiar states it got."""
    return float(candidate.digest["reach"]) if judge.is_flat and candidate.digest else 0.0


class Climb:
    def __init__(self, start: Policy, strategy: RankStrategy | MeanStrategy, wage: float = 0.0) -> None:
        """`wage` is taken off the return for each step, within this climb only."""
        self.form, self.strategy, self.wage = start.form, strategy, wage
        self._centres = deque([start.params], AVERAGED_CENTRES if isinstance(strategy, MeanStrategy) else 1)
        self._levels: list[float] = []  # each generation's mean score

    def answer(self) -> Candidate:
        """The centre; under noise, the mean of the latest ones."""
        recent = list(self._centres)[-1 - len(self._levels) // 4 :]
        return Candidate(Policy(self.form, np.mean(recent, axis=0)), self.strategy.name)

    def generation(self, judge: Judge, whitening: Whitening, random: np.random.Generator) -> list[Candidate]:
        strategy, centre = self.strategy, self._centres[-1]
        samples = centre + whitening.fold(self.form, strategy.ask())
        batch = [Candidate(Policy(self.form, params), strategy.name) for params in samples]
        judge.evaluate_in_groups(batch, strategy.group, whitening.digest, len(batch) if judge.is_flat else WATCHED)

        scores = np.array([each.rank() - self.wage * each.steps for each in batch])
        worked = np.isfinite(scores)
        if worked.any():
            # A failure has no return. To steer away from it, it counts as worse than the rest.
            scores[~worked] = scores[worked].min() - (np.ptp(scores[worked]) or 1.0)
            tie_breaks = [novelty(each, judge) for each in batch] + 1e-9 * random.random(len(batch))
            self._centres.append(centre + whitening.fold(self.form, strategy.tell(scores, tie_breaks)))
        self._levels.append(float(scores.mean()) if worked.any() else judge.worst_return)
        whitening.update([each.digest for each in batch])
        return batch

    def stalled(self, gained: float) -> bool:
        """Whether the latest stretch added next to nothing, beside what the search has `gained` over chance."""
        window, levels = self.strategy.patience, self._levels
        if self.strategy.converged or len(levels) < 2 * window:
            return self.strategy.converged
        earlier, later = np.mean(levels[-2 * window : -window]), np.mean(levels[-window:])
        return bool(later - earlier <= PLATEAU * min(gained, 3 * abs(later - levels[0])))
