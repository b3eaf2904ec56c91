"""One ascent from one starting policy."""

from collections import deque

import numpy as np

from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.judge import Candidate, Judge, mean_return
from reflectrl.policy_search.strategies import MeanStrategy, RankStrategy
from reflectrl.policy_search.whitening import Whitening

WATCHED = 4  # samples of a generation whose states update the whitening
AVERAGED_CENTRES = 16
STAIR_STEP = 0.75  # the least step of a policy that only chooses, relative to its strength
STAIR_SHAPE_RATE = 0.03  # a shape that adapts fast collapses onto one stair
SETTLING, STAIR_SETTLING = 0.3, 0.05  # what the steps shrink to by the end of the budget
PLATEAU = 0.01  # of all that the search has gained


def only_chooses(form: PolicyForm) -> bool:
    """Whether every action is discrete. The return is then a staircase, which takes wide steps to smooth."""
    return all(form.action.counts)


def novelty(candidate: Candidate, judge: Judge) -> float:
    """Breaks ties while every return has been the same: how far from the familiar states it got."""
    return float(candidate.digest["reach"]) if judge.is_flat and candidate.digest else 0.0


class Climb:
    def __init__(
        self, start: Policy, strategy: RankStrategy | MeanStrategy, wage: float = 0.0, polishes: bool = False
    ) -> None:
        """`wage` is taken off the return for each step, within this climb only.

        One that `polishes` starts near a summit, so its steps are not kept wide.
        """
        self.form, self.strategy, self.wage, self._polishes = start.form, strategy, wage, polishes
        self._centres = deque([start.params], AVERAGED_CENTRES if isinstance(strategy, MeanStrategy) else 1)
        self._settled = 1.0  # what `settle` has shrunk the steps to
        self._probing: tuple[float, float] | None = None
        self._levels: list[float] = []  # each generation's mean score
        self._milestone: Candidate | None = None  # the incumbent when the latest stretch began

    @property
    def age(self) -> int:
        """In generations."""
        return len(self._levels)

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
            if self._backs_off(batch):
                return batch
            tie_breaks = [novelty(each, judge) for each in batch] + 1e-9 * random.random(len(batch))
            self._centres.append(centre + whitening.fold(self.form, strategy.tell(scores, tie_breaks)))
        if isinstance(strategy, MeanStrategy) and only_chooses(self.form) and not self._polishes:
            self._keep_steps_wide(strategy, whitening)
        self._levels.append(float(scores.mean()) if worked.any() else judge.worst_return)
        if judge.is_flat or isinstance(strategy, MeanStrategy):
            whitening.update([each.digest for each in batch])
        else:
            whitening.follow([each.digest for each in sorted(batch, key=Candidate.rank, reverse=True) if each.digest])
        return batch

    def probe(self, floor: float, widening: float) -> None:
        """Begin by halving the steps until their mean return reaches `floor`, undoing at most the `widening`."""
        self._probing = floor, widening

    def settle(self, share: float) -> None:
        """Shrink the steps, for a `share` of the budget's last stretch."""
        if isinstance(self.strategy, MeanStrategy):
            factor = (STAIR_SETTLING if only_chooses(self.form) else SETTLING) ** share
            self._settled *= factor
            self.strategy.spread *= factor

    def stalled(self, gained: float) -> bool:
        """Whether the latest stretch added next to nothing, beside what the search has `gained` over chance."""
        window, levels = self.strategy.patience, self._levels
        if self.strategy.converged or len(levels) < 2 * window:
            return self.strategy.converged
        earlier, later = np.mean(levels[-2 * window : -window]), np.mean(levels[-window:])
        doubt = 0.0
        if isinstance(self.strategy, RankStrategy) and not only_chooses(self.form):
            # Each generation has one seed, whose luck can hide a slow climb. It gets a standard error's grace.
            doubt = np.diff(levels[-2 * window :]).std() / np.sqrt(window)
        return bool(later - earlier + doubt <= PLATEAU * min(gained, 3 * abs(later - levels[0])))

    def end_stretch(self, incumbent: Candidate) -> Candidate | None:
        """If this generation ends a stretch, the incumbent with which it began."""
        if not self.age or (self.age - 1) % self.strategy.patience:
            return None
        earlier, self._milestone = self._milestone, incumbent
        return earlier

    def _backs_off(self, batch: list[Candidate]) -> bool:
        if self._probing and isinstance(self.strategy, MeanStrategy):
            floor, widening = self._probing
            too_wide = widening >= 2 and (mean_return(batch) or 0.0) < floor
            self._probing = (floor, widening / 2) if too_wide else None
            self.strategy.spread /= 2 if too_wide else 1
        return self._probing is not None

    def _keep_steps_wide(self, strategy: MeanStrategy, whitening: Whitening) -> None:
        """Scaling a policy changes none of its choices, so a centre that drifts outwards shrinks the steps unseen."""
        strategy.shape_rate = STAIR_SHAPE_RATE
        centre = self._centres[-1].copy()
        if not (strength := whitening.strength(self.form, centre)):
            return
        layers = self.form.layers(centre)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs /= strength
        self._centres[-1] = centre
        to_least = STAIR_STEP * self._settled / np.sqrt((strategy.spread**2).sum() / self.form.size)
        strategy.spread = strategy.spread * (to_least if self._settled < 1 else max(to_least, 1 / strength))
