"""`auto`'s numeric proposer for tables: count the transitions seen, plan optimistically, confirm by rollouts.

It learns from trajectories alone, and never reads an environment's own table.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policy_search.judge import Candidate, Judge
from reflectrl.policy_search.race import Race
from reflectrl.rollouts.episodes import Episodes

MAX_SWEEPS = 300
MAX_BATCH = 16
BONUS = 0.5
PLANS_BETWEEN_CHALLENGES = 4


class Counts:
    """The empirical model. A pair is state * actions + action; the state after the last is `states`."""

    def __init__(self, form: PolicyForm) -> None:
        self._form = form
        self.states, self.actions = form.size, len(form.choices)
        self.visits = np.zeros(self.states * self.actions)
        self.starts = np.zeros(self.states)
        self._reward_sums = np.zeros_like(self.visits)
        self._reward_squares = np.zeros_like(self.visits)
        self._moves: dict[int, int] = {}  # pair * (states + 1) + next state -> count
        self._pairs = self._successors = np.empty(0, np.int64)
        self._shares = np.empty(0)

    def digest(self, episodes: Episodes) -> dict[str, Any] | None:
        if not episodes.trajectories:
            return None
        moves, starts = [], []
        for path in episodes.trajectories:
            states = self._form.observation.index(path.observations)
            starts.append(int(states[0]))
            if path.terminated:
                states[-1] = self.states
            pairs = states[:-1] * self.actions + self._form.action.index(path.actions)
            moves.append(pairs * (self.states + 1) + states[1:])
        rewards = np.concatenate([path.rewards for path in episodes.trajectories])
        distinct, places, counts = np.unique(np.concatenate(moves), return_inverse=True, return_counts=True)
        return {
            "starts": starts,
            "moves": distinct.tolist(),
            "counts": counts.tolist(),
            "rewards": np.bincount(places, rewards).tolist(),
            "squares": np.bincount(places, rewards**2).tolist(),
        }

    def update(self, digests: Sequence[dict[str, Any] | None]) -> None:
        for digest in filter(None, digests):
            pairs = np.array(digest["moves"]) // (self.states + 1)
            np.add.at(self.starts, digest["starts"], 1)
            np.add.at(self.visits, pairs, digest["counts"])
            np.add.at(self._reward_sums, pairs, digest["rewards"])
            np.add.at(self._reward_squares, pairs, digest["squares"])
            for move, count in zip(digest["moves"], digest["counts"], strict=True):
                self._moves[move] = self._moves.get(move, 0) + count
        self._pairs, self._successors = np.divmod(np.fromiter(self._moves, np.int64), self.states + 1)
        self._shares = np.fromiter(self._moves.values(), float) / self.visits[self._pairs]

    def _expected(self, values: np.ndarray) -> np.ndarray:
        """For each pair, the mean of `values` over the states that followed it."""
        return np.bincount(self._pairs, self._shares * np.append(values, 0)[self._successors], len(self.visits))

    def _solve(self, rewards: np.ndarray, carry: np.ndarray | float, horizon: int) -> np.ndarray:
        """Value iteration. The discount makes a table, which cannot count steps, prefer to finish in time."""
        sweeps = min(3 * horizon, MAX_SWEEPS)
        discount = 1 - 1 / max(horizon, 20)
        values = np.zeros(self.states)
        for _ in range(sweeps):
            worth = (rewards + discount * carry * self._expected(values)).reshape(self.states, self.actions)
            previous, values = values, np.nan_to_num(worth.max(axis=1), neginf=0)
            if np.abs(values - previous).max() <= 1e-6 * np.abs(values).max():
                break
        return np.asarray(worth)

    def action_values(self, horizon: int) -> tuple[np.ndarray, np.ndarray]:
        """By state and action: what the counts promise, and what they cannot yet rule out."""
        tried, visits = self.visits > 0, np.maximum(self.visits, 1)
        rewards = self._reward_sums / visits
        plain = self._solve(np.where(tried, rewards, -np.inf), 1.0, horizon)
        values = np.nan_to_num(plain.max(axis=1), neginf=0)
        span = max(np.ptp(np.append(values, 0)), np.ptp(rewards)) or 1.0
        variance = self._expected(values**2) - self._expected(values) ** 2 + self._reward_squares / visits - rewards**2
        bonus = BONUS * np.sqrt(np.maximum(variance, 0) / visits)
        # Each pair is credited with one imagined visit that led somewhere better than anything known.
        trust = self.visits / (self.visits + 1 / np.sqrt(visits))
        hoped = trust * (rewards + bonus) + (1 - trust) * (max(values.max(), 0) + span)
        return plain, self._solve(hoped, trust, horizon)


class Planner:
    def __init__(self, form: PolicyForm, judge: Judge, race: Race, seed: int, horizon: int) -> None:
        self._form, self._judge, self._race, self._horizon = form, judge, race, horizon
        self._random = np.random.default_rng(seed)
        self._counts = Counts(form)
        self._plain = self._hoped = np.zeros((form.size, len(form.choices)))
        self._challenged: set[bytes] = set()
        self._batches = 0

    def step(self) -> tuple[str, float | None]:
        """One batch of proposals. Returns their proposer and their mean return."""
        judge = self._judge
        self._batches += 1
        batch = []
        for _ in range(min(judge.episodes // 100 + 1, MAX_BATCH)):
            # Each gets its own seed, since the aim is to see much, not to compare.
            batch.append(Candidate(self._greedy(self._hoped, self._random), "planner"))
            judge.evaluate(batch[-1:], judge.fresh_seeds(1), self._counts.digest)
        self._learn(batch)
        if self._batches % PLANS_BETWEEN_CHALLENGES == 0 or self._race.incumbent is None:
            self._challenge(batch)
        means = [candidate.mean for candidate in batch if candidate.mean is not None]
        return "planner", float(np.mean(means)) if means else None

    def recentre(self, candidate: Candidate) -> None:
        """Learn from a proposal that beat everything so far."""
        self._judge.evaluate([candidate], self._judge.fresh_seeds(4), self._counts.digest)
        self._learn([candidate])

    def scales(self) -> str:
        return ""

    def favourite(self) -> Candidate | None:
        """The plan that rests on every transition seen."""
        return Candidate(self._greedy(self._plain), "planner") if self._counts.visits.any() else None

    def _learn(self, batch: list[Candidate]) -> None:
        self._counts.update([candidate.digest for candidate in batch])
        self._plain, self._hoped = self._counts.action_values(self._horizon)

    def _challenge(self, batch: list[Candidate]) -> None:
        race = self._race
        plan = self.favourite()
        if plan and plan.policy.params.tobytes() not in self._challenged:
            if race.affordable or race.target is not None:
                self._challenged.add(plan.policy.params.tobytes())
                race.challenge(plan)
        elif race.incumbent is None:
            race.challenge(batch[0])
        elif race.affordable or plan is None:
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
