"""`auto`'s search over tables: count the transitions seen, plan optimistically, confirm by rollouts.

It learns from trajectories alone, and never reads an environment's own table.
"""

from collections.abc import Iterator

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.table import TableForm
from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.proposers.tabular.counts import Counts

MAX_BATCH = 16
PLANS_BETWEEN_CHALLENGES = 4
WATCHED_EPISODES = 4  # of an incumbent from elsewhere


class TabularPlanner(Script):
    def __init__(self, context: Context, form: TableForm) -> None:
        self._context, self._form = context, form
        self._random = np.random.default_rng(context.seed)
        self._counts = Counts(form, context.limits)
        self._plain = self._hoped = np.zeros((form.size, len(form.choices)))
        self._recommended: set[bytes] = set()
        self._unwatched: list[Candidate] = []
        self._batches = 0

    def turn(self) -> Iterator[Batch]:
        context, standing, counts = self._context, self._context.standing, self._counts
        if self._unwatched and standing.remaining > WATCHED_EPISODES:
            watched, self._unwatched = self._unwatched, []
            yield Batch(watched, context.seeds.fresh(WATCHED_EPISODES), counts.digest, story={"proposer": "planner"})
            self._learn(watched)
        self._batches += 1
        size = min(standing.spent // 100 + 1, MAX_BATCH, standing.remaining)
        self._batch = [Candidate(self._greedy(self._hoped, self._random), "planner") for _ in range(size)]
        # Each gets its own seed, since the aim is to see much, not to compare.
        batch = Batch(self._batch, context.seeds.rows(size), counts.digest)
        yield batch
        self._learn(self._batch)
        batch.decisive = not standing.leaders or not counts.visits.any()

    def recommend(self) -> list[Candidate]:
        incumbent = self._context.standing.incumbent
        if incumbent and self._batches % PLANS_BETWEEN_CHALLENGES:
            return []
        if plan := self._new_plan():
            self._recommended.add(plan.policy.params.tobytes())
            return [plan]
        return [self._mutant(incumbent)] if incumbent and incumbent.policy.form == self._form else self._batch[:1]

    def adopt(self, incumbent: Candidate) -> None:
        if incumbent.proposer not in ("planner", "random") or incumbent in self._context.starts:
            self._unwatched = [incumbent]

    def finalists(self) -> list[Candidate]:
        """The plan from all counts is trusted, unless there are limits, on which it only puts a price."""
        plan = Candidate(self._greedy(self._plain), "planner", trusted=not self._context.limits)
        return [plan] if self._counts.visits.any() else []

    def _new_plan(self) -> Candidate | None:
        plan = Candidate(self._greedy(self._plain), "planner")
        return plan if self._counts.visits.any() and plan.policy.params.tobytes() not in self._recommended else None

    def _learn(self, batch: list[Candidate]) -> None:
        self._counts.update([candidate.digest for candidate in batch])
        self._plain, self._hoped = self._counts.action_values(self._context.task.max_steps)

    def _mutant(self, parent: Candidate) -> Candidate:
        """Where the observation hides part of the state, the counts mislead and only rollouts can tell."""
        seen = np.flatnonzero(self._counts.visits.reshape(self._form.size, -1).any(axis=1))
        places = self._random.choice(seen if len(seen) else self._form.size, self._random.geometric(0.5))
        params = parent.policy.params.copy()
        params[places] = self._random.choice(self._form.choices, len(places))
        return Candidate(Policy(self._form, params), "random", parent=parent)

    def _greedy(self, worth: np.ndarray, random: np.random.Generator | None = None) -> Policy:
        best = worth >= worth.max(axis=1, keepdims=True)
        choice = (best * (1 + random.random(worth.shape)) if random else best).argmax(axis=1)
        return Policy(self._form, choice + self._form.choices.start)
