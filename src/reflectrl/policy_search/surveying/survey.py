"""A survey roams the states, plans on the steps that it saw, and teaches the plan to a network.

Returns alone lead a climb to the nearest habit, such as spinning a pendulum. A plan sees past it.
"""

import math

import numpy as np

from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.judge import Candidate, Judge, Stream, mean_return
from reflectrl.policy_search.race import Race
from reflectrl.policy_search.surveying.atlas import ROAMERS, STRAYING, Atlas
from reflectrl.policy_search.surveying.steps import levels
from reflectrl.policy_search.whitening import Whitening

MAX_INPUTS = 8  # landmarks cannot fill more dimensions
MAX_CHOICES, MAX_HIDDEN = 27, 64
CLIMB_FIRST = 0.25  # of the budget, unless the climb stalls sooner
MAX_ROUNDS, PATIENCE = 8, 2
NETWORKS, TRIALS = 4, 6  # in a round, and episodes for each
FINALISTS, FINAL_TRIALS = 3, 12
ROUND_EPISODES = NETWORKS * (TRIALS + len(STRAYING))
CLOSING_EPISODES = (FINALISTS + 3) * FINAL_TRIALS
# Leads over the incumbent, as shares of its gain over chance. Between them, a network waits for the final re-test.
WORTH_PURSUING, WORTH_CROWNING = -0.5, 0.2


class Survey:
    def __init__(self, form: PolicyForm, judge: Judge, race: Race, whitening: Whitening, seed: int) -> None:
        self._form, self._judge, self._race, self._whitening, self._seed = form, judge, race, whitening, seed
        self._is_over = not _can_survey(form)
        self._trials = judge.fresh_seeds(TRIALS, Stream.SURVEY)
        self._begun: tuple[Atlas, Candidate] | None = None  # with a copy of the incumbent, to meet the trials
        self._gained = 0.0  # by the incumbent, over chance
        self._latest: list[Policy] = []
        self._leaders: list[Candidate] = []  # each round's best
        self.winner: Candidate | None = None  # once it is over, if it found anything worth pursuing

    @property
    def finalist(self) -> Candidate | None:
        """Its best network, even if the search stops in the middle of it."""
        best = max(self._leaders, key=lambda each: each.rank(self._trials), default=None)
        return self.winner if self._is_over else best

    def is_due(self, stalled: bool) -> bool:
        judge = self._judge
        if self._is_over or not (self._race.incumbent and self._whitening.is_measured):
            return False
        needed = ROUND_EPISODES + CLOSING_EPISODES + (0 if self._begun else ROAMERS + TRIALS)
        return judge.remaining >= needed and (stalled or judge.episodes > CLIMB_FIRST * judge.limit)

    def round(self) -> list[Candidate]:
        """See more of the states, plan again, and try the networks that learn the plan."""
        atlas, rival = self._begun = self._begun or self._begin()
        atlas.stray_from(self._latest or [rival.policy] * NETWORKS)
        self._latest = atlas.teach(NETWORKS)
        batch = [Candidate(policy, "planner") for policy in self._latest]
        self._judge.evaluate(batch, self._trials)
        if batch:
            self._leaders.append(best := max(batch, key=Candidate.rank))
            if self._race.reaches_target(best):
                self._race.challenge(best)

        scores = [each.rank(self._trials) for each in self._leaders] or [-np.inf]
        promising = max(scores) - rival.rank() > WORTH_PURSUING * self._gained
        gaining = len(scores) - 1 - int(np.argmax(scores)) < PATIENCE and len(scores) < MAX_ROUNDS
        self._is_over = not (batch and self.is_due(stalled=True) and (len(scores) == 1 or (promising and gaining)))
        if self._is_over and promising and not self._race.confirmed:
            self._close(rival)
        return batch

    def _begin(self) -> tuple[Atlas, Candidate]:
        incumbent = self._race.incumbent
        assert incumbent
        atlas = Atlas(self._form, self._judge, self._whitening, self._seed)
        self._gained = abs(incumbent.rank() - (mean_return(atlas.roam()) or 0.0))
        rival = Candidate(incumbent.policy, "planner")
        self._judge.evaluate([rival], self._trials)
        return atlas, rival

    def _close(self, rival: Candidate) -> None:
        field = sorted(self._leaders, key=lambda each: each.rank(self._trials), reverse=True)[:FINALISTS]
        fresh = self._judge.fresh_seeds(FINAL_TRIALS, Stream.SURVEY)
        self._judge.evaluate([*field, rival], fresh)
        seeds = self._trials + fresh
        self.winner = max((each for each in field if not each.failure), key=lambda each: each.rank(seeds), default=None)
        # A narrow lead may only mean that the linear policy is unfinished, and that one is easier to read.
        if self.winner and self.winner.rank(seeds) - rival.rank() > WORTH_CROWNING * self._gained:
            self._race.challenge(self.winner, at_least=FINAL_TRIALS)


def _can_survey(form: PolicyForm) -> bool:
    ranges = form.action.high - form.action.low
    small = form.inputs <= MAX_INPUTS and math.prod(levels(form.action)) <= MAX_CHOICES
    return small and 0 < form.hidden <= MAX_HIDDEN and bool(np.all(np.isfinite(ranges) & (ranges > 0)))
