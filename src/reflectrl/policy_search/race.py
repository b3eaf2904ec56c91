"""`auto`'s incumbent. Challengers meet it on common seeds, and get more episodes only while they keep up."""

import math

import numpy as np

from reflectrl.policy_search.judge import Candidate, Judge, Stream
from reflectrl.policy_search.selection import MAX_LEADERS, confirms, lead, standard_error

MIN_DEPTH, MAX_DEPTH = 4, 64  # episodes that decide a race
SHARE = 0.08  # of all episodes, for the numeric search's routine challenges


class Race:
    def __init__(self, judge: Judge, target: float | None) -> None:
        self._judge, self.target = judge, target
        self._panel = judge.fresh_seeds(MAX_DEPTH, Stream.PANEL)
        self._past: list[Candidate] = []
        self._spent = 0
        self.incumbent: Candidate | None = None
        self.confirmed = False  # whether the incumbent has met the target on enough fresh episodes
        self.crowned_at = 0  # the episode count

    @property
    def leaders(self) -> list[Candidate]:
        """The incumbent, then the best of those before it."""
        others = sorted((each for each in self._past if each is not self.incumbent), key=Candidate.rank, reverse=True)
        return [each for each in (self.incumbent, *others) if each and not each.failure][:MAX_LEADERS]

    def affordable(self, near_target: bool = False) -> bool:
        return self._spent <= SHARE * (3 if near_target else 1) * self._judge.episodes

    def reaches_target(self, candidate: Candidate) -> bool:
        return self.target is not None and candidate.rank() >= self.target

    def statistically_at_target(self) -> bool:
        """Whether the incumbent's returns cannot be told from the target."""
        if self.target is None or self.incumbent is None or len(self.incumbent.scores) < MIN_DEPTH:
            return False
        return self.incumbent.rank() + standard_error(self.incumbent.returns) >= self.target

    def challenge(self, candidate: Candidate, at_least: int = 1) -> bool:
        """Whether the candidate became the incumbent. It is not judged on fewer episodes than `at_least`."""
        if self.confirmed:
            return False
        judge, order = self._judge, self._order(candidate)
        before = judge.episodes
        if not candidate.scores:
            judge.evaluate([candidate], order[:1])
        self.confirmed = confirms(judge, candidate, self.target)
        won = self.confirmed or self._outruns(candidate, order, at_least)
        if won:
            if self.incumbent or self.confirmed:  # being first is no achievement
                judge.wins[candidate.proposer] += 1
            self.incumbent, self.crowned_at = candidate, judge.episodes
            self._past.append(candidate)
            judge.enter(candidate)
        elif (former := max(self._past, key=Candidate.rank, default=None)) and former is not self.incumbent:
            # More episodes have made the incumbent look worse than one that it replaced.
            self.incumbent = former if self._outruns(former, self._order(former)) else self.incumbent
        # The model's challenges are limited by its calls, and must not crowd out the numeric search's.
        self._spent += 0 if candidate.is_from_model else judge.episodes - before
        return won

    def _order(self, candidate: Candidate) -> list[int]:
        """Seeds that either has met come first, being cheaper; shuffled, so that no lucky one guards the door."""
        order = np.random.default_rng([self._panel[0], self._judge.episodes]).permutation(self._panel).tolist()
        known = self.incumbent.scores if self.incumbent else {}
        return sorted(order, key=lambda seed: (seed not in candidate.scores, seed not in known))

    def _outruns(self, candidate: Candidate, order: list[int], count: int = 1) -> bool:
        rival = self.incumbent
        # Early on, differences are large and the incumbent changes often.
        depth = min(max(self._judge.episodes // 40, MIN_DEPTH, count), MAX_DEPTH)
        if rival and len(rival.scores) < depth // 2 and rival.returns.std():
            # A few lucky episodes must not keep the title for good.
            self._judge.evaluate([rival], [seed for seed in order if seed not in rival.scores][:2])
        while rival and not (candidate.failure or rival.failure):
            seeds = order[:count]
            for runner in (candidate, rival):
                self._judge.evaluate([runner], [seed for seed in seeds if seed not in runner.scores])
            if candidate.failure or rival.failure:
                break
            margin, error = lead(candidate, rival, seeds)
            if count < MIN_DEPTH:
                error = float(rival.returns.std()) / math.sqrt(count)
            if margin == error == 0 and (count >= MIN_DEPTH or candidate.is_from_model):
                return candidate.rank() > rival.rank() and len(candidate.scores) >= len(rival.scores)
            if margin < -0.5 * error:
                return False
            if count == depth or (count >= max(MIN_DEPTH, depth // 4) and margin > 4 * error):
                # A network is harder to read, so it must be clearly better.
                return margin > (2 * error if candidate.policy.form.hidden > rival.policy.form.hidden else 0)
            count = min(2 * count, depth)
        return not candidate.failure
