"""`auto`'s numeric proposer for tables: count the transitions seen, plan optimistically, confirm by rollouts.

It learns from trajectories alone, and never reads an environment's own table.
"""

import numpy as np

from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.counts import Counts
from reflectrl.policy_search.judge import Candidate, Judge
from reflectrl.policy_search.race import Race

MAX_BATCH = 16
PLANS_BETWEEN_CHALLENGES = 4


class Planner:
    def __init__(self, form: PolicyForm, judge: Judge, race: Race, seed: int, horizon: int) -> None:
        self._form, self._judge, self._race, self._horizon = form, judge, race, horizon
        self._random = np.random.default_rng(seed)
        self._counts = Counts(form)
        self._plain = self._hoped = np.zeros((form.size, len(form.choices)))
        self._challenged: set[bytes] = set()
        self._batches = 0

    def step(self) -> list[Candidate]:
        """Propose and evaluate one batch."""
        judge = self._judge
        self._batches += 1
        size = min(judge.episodes // 100 + 1, MAX_BATCH, judge.remaining)
        batch = [Candidate(self._greedy(self._hoped, self._random), "planner") for _ in range(size)]
        # Each gets its own seed, since the aim is to see much, not to compare.
        judge.evaluate_in_groups(batch, 1, self._counts.digest, size)
        self._learn(batch)
        if self._batches % PLANS_BETWEEN_CHALLENGES == 0 or self._race.incumbent is None:
            self._challenge(batch)
        return batch

    def recentre(self, candidate: Candidate) -> None:
        """Learn from a proposal that beat everything so far."""
        self._judge.evaluate([candidate], self._judge.fresh_seeds(4), self._counts.digest)
        self._learn([candidate])

    def scales(self) -> str:
        return ""

    def finalists(self) -> tuple[list[Candidate], Candidate | None]:
        """Who enters the final re-test, and who keeps the title unless clearly beaten: the plan from all counts."""
        plan = self._plan()
        return [*filter(None, [plan]), *self._race.leaders], plan

    def _plan(self) -> Candidate | None:
        return Candidate(self._greedy(self._plain), "planner") if self._counts.visits.any() else None

    def _learn(self, batch: list[Candidate]) -> None:
        self._counts.update([candidate.digest for candidate in batch])
        self._plain, self._hoped = self._counts.action_values(self._horizon)

    def _challenge(self, batch: list[Candidate]) -> None:
        race = self._race
        plan = self._plan()
        if plan and plan.policy.params.tobytes() not in self._challenged:
            if race.affordable() or race.target is not None:
                self._challenged.add(plan.policy.params.tobytes())
                race.challenge(plan)
        elif race.incumbent is None:
            race.challenge(batch[0])
        elif race.affordable() or plan is None:
            race.challenge(self._mutant(race.incumbent.policy))

    def _mutant(self, policy: Policy) -> Candidate:
        """Where the observation hides part of the state, the counts mislead and only rollouts can tell."""
        seen = np.flatnonzero(self._counts.visits.reshape(self._form.size, -1).any(axis=1))
        places = self._random.choice(seen if len(seen) else self._form.size, self._random.geometric(0.5))
        params = policy.params.copy()
        params[places] = self._random.choice(self._form.choices, len(places))
        return Candidate(Policy(self._form, params), "random")

    def _greedy(self, worth: np.ndarray, random: np.random.Generator | None = None) -> Policy:
        best = worth >= worth.max(axis=1, keepdims=True)
        choice = (best * (1 + random.random(worth.shape)) if random else best).argmax(axis=1)
        return Policy(self._form, choice + self._form.choices.start)
