"""`auto`'s incumbent. Challengers meet it on common seeds, and get more episodes only while they keep up."""

import math
from collections.abc import Sequence

import numpy as np

from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.evaluator import Evaluator
from reflectrl.policy_search.core.proposer import Batch, Context
from reflectrl.policy_search.core.seeds import PANEL_SIZE
from reflectrl.policy_search.core.selection import MAX_LEADERS, Selection

MIN_DEPTH = 4  # episodes that decide a race; at most the panel's
SHARE = 0.08  # of all episodes, for routine challenges


class Race(Selection):
    def __init__(self, context: Context, evaluator: Evaluator, target: float | None) -> None:
        super().__init__(context, evaluator, target)
        self._objective.by_merit = bool(context.limits)
        self._passed: Candidate | None = None  # has just met the target, so its challenge need not ask again
        self._confirming = 0  # spent on candidates that nobody recommended
        self._past: list[Candidate] = []
        self._spent = SHARE * context.standing.spent  # a run that goes on has no savings from before

    def admits(self, batch: Batch) -> bool:
        return batch.decisive or self._spent <= SHARE * self._standing.spent

    def confirmable(self, played: Sequence[Candidate]) -> list[Candidate]:
        """A lucky episode is common, so these confirmations have a share of their own."""
        wants_program = self._context.settings.policy == "program"
        eligible = [each for each in played if each.policy.form.has_memory == wants_program]
        reaching = [each for each in eligible if self._objective.reaches(each, self._target)]
        if self.confirmed or not reaching or self._confirming > 2 * SHARE * self._standing.spent:
            return []
        before, best = self._standing.spent, self._objective.best(reaching)
        self._passed = best if self._confirms(best) else None
        self._confirming += self._standing.spent - before
        return [best] if self._passed else []

    def challenge(self, candidate: Candidate) -> bool:
        standing, order = self._standing, self._order(candidate)
        before = standing.spent
        if not candidate.outcomes:
            self._evaluator.top_up([candidate], order[:1])
        self.confirmed = candidate is self._passed or self._confirms(candidate)
        # One that has played many episodes of its own is not dismissed on the luck of a few.
        proven = len(candidate.outcomes) > 4 * MIN_DEPTH
        won = self.confirmed or self._outruns(candidate, order, 3 * MIN_DEPTH if proven else 1)
        self._remember_if_safe(candidate)
        if won:
            standing.incumbent, standing.crowned_at = candidate, standing.spent
            self._past += [] if candidate in self._past else [candidate]
        elif self._past and (former := self._objective.best(self._past)) is not standing.incumbent:
            # More episodes have made the incumbent look worse than one that it replaced.
            standing.incumbent = former if self._outruns(former, self._order(former)) else standing.incumbent
        ranked = self._objective.ranked(self._past)
        standing.leaders = sorted(ranked, key=lambda each: each is not standing.incumbent)[:MAX_LEADERS]
        # The model's challenges are limited by its calls, and must not crowd out the numeric search's.
        self._spent += 0 if candidate.is_from_model else standing.spent - before
        return won

    def _order(self, candidate: Candidate) -> list[int]:
        """Seeds that either has met come first, being cheaper; shuffled, so that no lucky one guards the door."""
        panel, incumbent = self._seeds.panel, self._standing.incumbent
        order = np.random.default_rng([panel[0], self._standing.spent]).permutation(panel).tolist()
        known = incumbent.outcomes if incumbent else {}
        return sorted(order, key=lambda seed: (seed not in candidate.outcomes, seed not in known))

    def _outruns(self, candidate: Candidate, order: list[int], count: int = 1) -> bool:
        objective, rival = self._objective, self._standing.incumbent
        # Early on, differences are large and the incumbent changes often.
        depth = min(max(self._standing.spent // 40, MIN_DEPTH, count), PANEL_SIZE)
        if rival and len(rival.outcomes) < depth // 2 and objective.returns(rival).std():
            # A few lucky episodes must not keep the title for good.
            self._evaluator.top_up([rival], [seed for seed in order if seed not in rival.outcomes][:2])
        while rival and not (candidate.failure or rival.failure):
            self._evaluator.top_up([candidate, rival], order[:count])
            if candidate.failure or rival.failure:
                break
            margin, error = objective.lead(candidate, rival, order[:count])
            if count < MIN_DEPTH:
                error = float(objective.returns(rival).std()) / math.sqrt(count)
            if margin == error == 0 and (count >= MIN_DEPTH or candidate.is_from_model):
                is_tried = len(candidate.outcomes) >= len(rival.outcomes)
                return is_tried and objective.key(candidate) > objective.key(rival)
            if margin < -0.5 * error:
                return False
            if count == depth or (count >= max(MIN_DEPTH, depth // 4) and margin > 4 * error):
                # A network is harder to read, so it must be clearly better.
                return margin > (2 * error if candidate.policy.form.hidden > rival.policy.form.hidden else 0)
            count = min(2 * count, depth)
        return not candidate.failure
