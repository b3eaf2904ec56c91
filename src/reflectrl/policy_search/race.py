"""`auto`'s incumbent. Challengers meet it on common seeds, and get more episodes only while they keep up."""

import math

import numpy as np

from reflectrl.policy_search.judge import Candidate, Judge
from reflectrl.policy_search.selection import MAX_LEADERS, lead, standard_error

PANEL_STREAM, CONFIRM_STREAM = 2, 3
CONFIRMING_EPISODES = 50
MAX_CONFIRMING_EPISODES = 400
MIN_DEPTH, MAX_DEPTH = 4, 64
SHARE = 0.15  # of all episodes, for the numeric search's routine challenges


class Race:
    def __init__(self, judge: Judge, target: float | None) -> None:
        self._judge, self.target = judge, target
        self._panel = judge.fresh_seeds(MAX_DEPTH, PANEL_STREAM)
        self._past: list[Candidate] = []
        self._spent = 0
        self.incumbent: Candidate | None = None
        self.confirmed = False  # whether the incumbent has met the target on enough fresh episodes
        self.crowned_at = 0  # the episode count

    @property
    def affordable(self) -> bool:
        return self._spent <= SHARE * self._judge.episodes

    @property
    def leaders(self) -> list[Candidate]:
        """The latest incumbents, the present one first."""
        return self._past[::-1][:MAX_LEADERS]

    def best_linear(self) -> Candidate | None:
        return next((each for each in reversed(self._past) if not each.policy.form.hidden and not each.failure), None)

    def reaches_target(self, candidate: Candidate) -> bool:
        return self.target is not None and candidate.rank() >= self.target

    def statistically_at_target(self) -> bool:
        """Whether the incumbent's returns cannot be told from the target."""
        if self.target is None or self.incumbent is None or len(self.incumbent.scores) < MIN_DEPTH:
            return False
        return self.incumbent.rank() + standard_error(self.incumbent.returns) >= self.target

    def challenge(self, candidate: Candidate) -> bool:
        """Whether the candidate became the incumbent."""
        if self.confirmed:
            return False
        if self.target is not None and not candidate.scores:
            self._extend(candidate, self._panel[:1])
        if self.reaches_target(candidate) and self._confirms(candidate):
            self.crown(candidate)
            self.confirmed = True
            return True
        before = self._judge.episodes
        won = self._outruns(candidate)
        self._spent += self._judge.episodes - before
        if won:
            self.crown(candidate)
        return won

    def crown(self, candidate: Candidate) -> None:
        self.incumbent, self.crowned_at = candidate, self._judge.episodes
        self._past.append(candidate)
        self._judge.wins[candidate.proposer] += 1
        self._judge.enter(candidate)

    def _outruns(self, candidate: Candidate) -> bool:
        rival = self.incumbent
        # Early on, differences are large and the incumbent changes often.
        depth = min(max(self._judge.episodes // 40, MIN_DEPTH), MAX_DEPTH)
        count = 1
        while True:
            seeds = self._panel[:count]
            self._extend(candidate, seeds)
            if rival and not candidate.failure:
                self._extend(rival, seeds)
            if candidate.failure or rival is None or rival.failure:
                return not candidate.failure
            margin, error = lead(candidate, rival, seeds)
            if count < MIN_DEPTH:
                error = float(np.std(rival.returns)) / math.sqrt(count)
            if margin < -0.5 * error or (count >= MIN_DEPTH and margin == error == 0):
                return self._breaks_tie(candidate, rival) and margin == 0
            if count == depth or (count >= max(MIN_DEPTH, depth // 4) and margin > 4 * error):
                return margin > 0
            count = min(2 * count, depth)

    def _breaks_tie(self, candidate: Candidate, rival: Candidate) -> bool:
        return candidate.rank() > rival.rank() and len(candidate.scores) >= len(rival.scores)

    def _confirms(self, candidate: Candidate) -> bool:
        assert self.target is not None
        seeds: list[int] = []
        while len(seeds) < MAX_CONFIRMING_EPISODES:
            count = min(len(seeds) // 3 + 1, max(CONFIRMING_EPISODES - len(seeds), 0) or 25)
            fresh = self._judge.fresh_seeds(count, CONFIRM_STREAM)
            if count > self._judge.remaining - MIN_DEPTH:
                return False
            self._judge.evaluate([candidate], fresh)
            seeds += fresh
            if not self.reaches_target(candidate):
                return False
            returns = np.array([candidate.scores[seed] for seed in seeds])
            if len(seeds) >= CONFIRMING_EPISODES and returns.mean() - 2 * standard_error(returns) >= self.target - 1e-9:
                return True
        return False

    def _extend(self, candidate: Candidate, seeds: list[int]) -> None:
        self._judge.evaluate([candidate], [seed for seed in seeds if seed not in candidate.scores])
