"""One run of an evolution strategy from one starting policy, with steps in whitened coordinates."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from reflectrl.policies.linear import LinearForm
from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.proposers.cma import Cma
from reflectrl.policy_search.proposers.nes import Nes
from reflectrl.policy_search.spaces.whitened import Whitening

WATCHED = 4  # samples of a generation whose states update the whitening
AVERAGED_CENTRES = 16
STAIR_STEP = 0.75  # the least step of a policy that only chooses, relative to its strength
STAIR_SHAPE_RATE = 0.03  # a shape that adapts fast collapses onto one stair
SETTLING, STAIR_SETTLING = 0.3, 0.05  # what the steps shrink to by the end of the budget
PLATEAU = 0.01  # of all that the search has gained


def only_chooses(form: PolicyForm) -> bool:
    """Whether every action is discrete. The return is then a staircase, which takes wide steps to smooth."""
    return all(form.action.counts)


def novelty(candidate: Candidate, context: Context) -> float:
    """Breaks ties while every return has been the same: how far from the familiar states it got."""
    return float(candidate.digest["reach"]) if context.standing.is_flat and candidate.digest else 0.0


class EsRun(Script):
    def __init__(
        self,
        context: Context,
        start: Policy,
        parent: Candidate | None,
        strategy: Cma | Nes,
        whitening: Whitening,
        random: np.random.Generator,
    ) -> None:
        assert isinstance(start.form, LinearForm)
        self._context, self._start, self._parent, self._random = context, start, parent, random
        self.form, self.strategy, self.whitening = start.form, strategy, whitening
        self.survival_bonus = 0.0  # taken off the return for each step, within this run only
        self.polishes = False  # it starts near a summit, so its steps are not kept wide
        self._centres = deque([start.params], AVERAGED_CENTRES if isinstance(strategy, Nes) else 1)
        self._has_moved = False
        self._settled = 1.0  # what `settle` has shrunk the steps to
        self._probing: tuple[float, float] | None = None
        self._levels: list[float] = []  # each generation's mean fitness
        self._milestone: Candidate | None = None  # the incumbent when the latest stretch began

    def turn(self) -> Iterator[Batch]:
        """One generation."""
        context, strategy, whitening, centre = self._context, self.strategy, self.whitening, self._centres[-1]
        objective, standing = context.objective, context.standing
        batch = self._samples = [self._candidate(each) for each in centre + whitening.fold(self.form, strategy.ask())]
        rows = context.seeds.rows(len(batch), strategy.group)
        yield Batch(batch, rows, whitening.digest, None if standing.is_flat else WATCHED)

        scores = objective.fitness(batch, step_cost=self.survival_bonus)
        if worked := objective.ranked(batch):
            if self._backs_off(batch):
                return
            tie_breaks = [novelty(each, context) for each in batch] + 1e-9 * self._random.random(len(batch))
            move = whitening.fold(self.form, strategy.tell(scores, tie_breaks))
            self._centres.append(centre + move)
            self._has_moved |= bool(move.any())
        if isinstance(strategy, Nes) and only_chooses(self.form) and not self.polishes:
            self._keep_steps_wide(strategy)
        self._levels.append(float(scores.mean()) if worked else standing.worst_return)
        if standing.is_flat or isinstance(strategy, Nes):
            self.whitening = whitening.updated([each.digest for each in batch])
        else:
            self.whitening = whitening.following([each.digest for each in worked if each.digest])

    def recommend(self) -> list[Candidate]:
        """The centre, and the best sample if it did what the incumbent never has."""
        objective, incumbent = self._context.objective, self._context.standing.incumbent
        best = objective.best(self._samples)
        remarkable = objective.reaches(best, self._context.task.facts.target) or not (
            incumbent and incumbent.has_score and objective.key(best) <= (0.0, objective.returns(incumbent).max())
        )
        return [self.answer(), best][: 1 + remarkable]

    def answer(self) -> Candidate:
        """The centre; under noise, the mean of the latest ones."""
        recent = list(self._centres)[-1 - len(self._levels) // 4 :]
        return self._candidate(np.mean(recent, axis=0) if self._has_moved else self._start.params)

    def probe(self, floor: float, widening: float) -> None:
        """Begin by halving the steps until their mean return reaches `floor`, undoing at most the `widening`."""
        self._probing = floor, widening

    def settle(self, share: float) -> None:
        """Shrink the steps, for a `share` of the budget's last stretch."""
        if isinstance(self.strategy, Nes):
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
        if isinstance(self.strategy, Cma) and not only_chooses(self.form):
            # Each generation has one seed, whose luck can hide a slow gain. It gets a standard error's grace.
            doubt = np.diff(levels[-2 * window :]).std() / np.sqrt(window)
        return bool(later - earlier + doubt <= PLATEAU * min(gained, 3 * abs(later - levels[0])))

    def end_stretch(self, incumbent: Candidate) -> Candidate | None:
        """If this generation ends a stretch, the incumbent with which it began."""
        if not self._levels or (len(self._levels) - 1) % self.strategy.patience:
            return None
        earlier, self._milestone = self._milestone, incumbent
        return earlier

    def _candidate(self, params: np.ndarray) -> Candidate:
        return Candidate(Policy(self.form, params), self.strategy.name, parent=self._parent)

    def _backs_off(self, batch: list[Candidate]) -> bool:
        if self._probing and isinstance(self.strategy, Nes):
            floor, widening = self._probing
            too_wide = widening >= 2 and (self._context.objective.mean(*batch) or 0.0) < floor
            self._probing = (floor, widening / 2) if too_wide else None
            self.strategy.spread /= 2 if too_wide else 1
        return self._probing is not None

    def _keep_steps_wide(self, strategy: Nes) -> None:
        """Scaling a policy changes none of its choices, so a centre that drifts outwards shrinks the steps unseen."""
        strategy.shape_rate = STAIR_SHAPE_RATE
        centre = self._centres[-1].copy()
        if not (strength := self.whitening.strength(self.form, centre)):
            return
        layers = self.form.layers(centre)
        for outputs in (layers.weights, layers.bias, layers.output_weights):
            outputs /= strength
        self._centres[-1] = centre
        to_least = STAIR_STEP * self._settled / np.sqrt((strategy.spread**2).sum() / self.form.size)
        strategy.spread = strategy.spread * (to_least if self._settled < 1 else max(to_least, 1 / strength))
