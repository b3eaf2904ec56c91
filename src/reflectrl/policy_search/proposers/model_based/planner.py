"""Model-based planning: explore the states, plan on the transitions seen, and distil the plan into a network.

Returns alone lead an ES run to the nearest habit, such as spinning a pendulum. A plan sees past it.
"""

import math
from collections.abc import Iterator

import numpy as np

from reflectrl.policies.linear import LinearForm
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.core.seeds import Stream
from reflectrl.policy_search.proposers.model_based.buffer import EXPLORERS, STRAYING, TransitionBuffer
from reflectrl.policy_search.proposers.model_based.transitions import levels
from reflectrl.policy_search.spaces.scaled import Scales

MAX_INPUTS = 8  # landmarks cannot fill more dimensions
MAX_CHOICES, MAX_HIDDEN = 27, 64
MAX_ROUNDS, PATIENCE = 8, 2
NETWORKS, TRIALS = 4, 6  # in a round, and episodes for each
FINALISTS, FINAL_TRIALS = 3, 12
ROUND_EPISODES = NETWORKS * (TRIALS + len(STRAYING)) + (FINALISTS + 3) * FINAL_TRIALS  # with room for the last
WORTH_PURSUING = -0.5  # a lead over the incumbent, as a share of its gain over chance


class ModelBasedPlanner(Script):
    def __init__(self, context: Context, form: LinearForm, scales: Scales) -> None:
        self._context, self._form, self._scales, self._objective = context, form, scales, context.objective
        can_afford = context.standing.remaining >= EXPLORERS + TRIALS + ROUND_EPISODES
        self.is_over = bool(context.limits) or not (_can_plan(form) and can_afford and context.standing.incumbent)
        self._trials = context.seeds.fresh(TRIALS, Stream.PLANNING)
        self._latest: list[Candidate] = []
        self._leaders: list[Candidate] = []  # each round's best
        self.winner: Candidate | None = None  # once it is over, if it found anything worth pursuing

    def turn(self) -> Iterator[Batch]:
        """A round: see more of the states, plan again, and try the networks that learn the plan."""
        objective, standing, trials = self._objective, self._context.standing, self._trials
        if not self._leaders:
            yield from self._begin()
        followed = [each.policy for each in self._latest or [self._rival] * NETWORKS]
        yield from self._buffer.watch(self._buffer.neighbours(followed))
        self._latest = [Candidate(policy, "planner") for policy in self._buffer.networks(NETWORKS)]
        yield Batch(self._latest, trials, decisive=True)
        if not self._latest:
            self.is_over = True
            return
        self._leaders.append(objective.best(self._latest))

        rounds, leader = len(self._leaders), objective.best(self._leaders, trials)
        promising = objective.value(leader, trials) - objective.value(self._rival) > WORTH_PURSUING * self._gained
        gaining = rounds - 1 - self._leaders.index(leader) < PATIENCE and rounds < MAX_ROUNDS
        self.is_over = standing.remaining < ROUND_EPISODES or not (rounds == 1 or (promising and gaining))
        if self.is_over and promising:
            yield from self._close()

    def recommend(self) -> list[Candidate]:
        return [self.winner] if self.winner else []

    def finalists(self) -> list[Candidate]:
        """Its best network, even if the search stops in the middle of planning."""
        if self.is_over:
            return [self.winner] if self.winner else []
        return self._objective.ranked(self._leaders, self._trials)[:1]

    def _begin(self) -> Iterator[Batch]:
        incumbent = self._context.standing.incumbent
        assert incumbent
        self._buffer = TransitionBuffer(self._context, self._form, self._scales)
        yield from self._buffer.watch(explorers := self._buffer.explorers())
        self._gained = abs(self._objective.value(incumbent) - (self._objective.mean(*explorers) or 0.0))
        self._rival = Candidate(incumbent.policy, "planner")  # a copy, to meet the trials
        yield Batch([self._rival], self._trials)

    def _close(self) -> Iterator[Batch]:
        field = self._objective.ranked(self._leaders, self._trials)[:FINALISTS]
        fresh = self._context.seeds.fresh(FINAL_TRIALS, Stream.PLANNING)
        yield Batch(field, fresh, decisive=True)
        self.winner = next(iter(self._objective.ranked(field, self._trials + fresh)), None)


def _can_plan(form: LinearForm) -> bool:
    ranges = form.action.high - form.action.low
    small = form.inputs <= MAX_INPUTS and math.prod(levels(form.action)) <= MAX_CHOICES
    return small and 0 < form.hidden <= MAX_HIDDEN and bool(np.all(np.isfinite(ranges) & (ranges > 0)))
