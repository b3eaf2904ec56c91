"""`auto`'s search over tables: count the transitions seen, and plan optimistically on the counts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.table import TableForm
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.proposer import Batch, Context, Script
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.limits import Limits

# A model of a finite task, made by counting the transitions in its trajectories.

MAX_SWEEPS = 300
BONUS = 0.5  # standard errors of optimism


def _best(worth: np.ndarray) -> np.ndarray:
    """Each state's value; 0 where no action has been tried."""
    values = worth.max(axis=1)
    return np.where(values == -np.inf, 0.0, values)


class Counts:
    """The empirical model. A pair is state * actions + action; termination leads to the extra state `states`."""

    def __init__(self, form: TableForm, limits: Limits) -> None:
        self._form, self._limits = form, limits
        self.states, self.actions = form.size, len(form.choices)
        self.visits = np.zeros(self.states * self.actions)
        self.starts = np.zeros(self.states)
        self._reward_sums = np.zeros_like(self.visits)
        self._reward_squares = np.zeros_like(self.visits)
        self._breaches = np.zeros_like(self.visits)  # steps that broke a limit
        self._moves: dict[int, int] = {}  # pair * (states + 1) + next state -> count
        self._pairs = self._successors = np.empty(0, np.int64)
        self._shares = np.empty(0)

    def digest(self, episodes: Episodes) -> dict[str, Any] | None:
        if not episodes.trajectories:
            return None
        moves, starts, broken = [], [], []
        for path in episodes.trajectories:
            states = self._form.observation.index(path.observations)
            starts.append(int(states[0]))
            if path.terminated:
                states[-1] = self.states
            pairs = states[:-1] * self.actions + self._form.action.index(path.actions)
            moves.append(pairs * (self.states + 1) + states[1:])
            if self._limits:
                broken.append((self._limits.margins(path.observations, path.actions, path.info) < 0).any(axis=1))
        rewards = np.concatenate([path.rewards for path in episodes.trajectories])
        distinct, places, counts = np.unique(np.concatenate(moves), return_inverse=True, return_counts=True)
        return {
            "starts": starts,
            "moves": distinct.tolist(),
            "counts": counts.tolist(),
            "rewards": np.bincount(places, rewards).tolist(),
            "squares": np.bincount(places, rewards**2).tolist(),
        } | ({"breaches": np.bincount(places, np.concatenate(broken)).tolist()} if broken else {})

    def update(self, digests: Sequence[dict[str, Any] | None]) -> None:
        for digest in filter(None, digests):
            pairs = np.array(digest["moves"]) // (self.states + 1)
            np.add.at(self.starts, digest["starts"], 1)
            np.add.at(self.visits, pairs, digest["counts"])
            np.add.at(self._reward_sums, pairs, digest["rewards"])
            np.add.at(self._reward_squares, pairs, digest["squares"])
            np.add.at(self._breaches, pairs, digest.get("breaches", 0))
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
            previous, values = values, _best(worth)
            if np.abs(values - previous).max() <= 1e-6 * np.abs(values).max():
                break
        return np.asarray(worth)

    def action_values(self, horizon: int) -> tuple[np.ndarray, np.ndarray]:
        """By state and action: what the counts promise, and what they cannot yet rule out."""
        tried, visits = self.visits > 0, np.maximum(self.visits, 1)
        rewards = self._reward_sums / visits
        plain = self._solve(np.where(tried, rewards, -np.inf), 1.0, horizon)
        values = _best(plain)
        span = max(np.ptp(np.append(values, 0)), np.ptp(rewards)) or 1.0
        variance = self._expected(values**2) - self._expected(values) ** 2 + self._reward_squares / visits - rewards**2
        bonus = BONUS * np.sqrt(np.maximum(variance, 0) / visits)
        # Each pair is credited with one imagined visit that led somewhere better than anything known.
        trust = self.visits / (self.visits + 1 / np.sqrt(visits))
        hoped = trust * (rewards + bonus) + (1 - trust) * (max(values.max(), 0) + span)
        if self._breaches.any():  # a step that breaks a limit costs more than any episode can earn
            charges = horizon * span * self._breaches / visits
            plain, hoped = self._solve(np.where(tried, rewards - charges, -np.inf), 1.0, horizon), hoped - charges
        return plain, self._solve(hoped, trust, horizon)


# `auto`'s search over tables: count the transitions seen, plan optimistically, confirm by rollouts.
#
# It learns from trajectories alone, and never reads an environment's own table.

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
