"""`auto`'s search over table policies: count the transitions seen, and plan optimistically on the counts.

It learns from trajectories alone, and never reads an environment's own transition table.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.table import TableForm
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.limits import Limits

MAX_SWEEPS = 300
BONUS = 0.5  # the bonus for exploring, in standard errors


def _state_values(action_values: np.ndarray) -> np.ndarray:
    """Return each state's largest action value, or 0 where no action has been tried."""
    values = action_values.max(axis=1)
    return np.where(values == -np.inf, 0.0, values)


class CountModel:
    """An empirical model of a finite task, made by counting transitions.

    A state-action pair has the index `state * actions + action`. Termination leads to an extra state, whose index is
    `states`.
    """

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
        """Return the transition counts, reward sums and limit violations of these episodes as JSON."""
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
        """Add results of `digest` to the model."""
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
        """Return, for each pair, the mean of `values` over the states that followed it."""
        return np.bincount(self._pairs, self._shares * np.append(values, 0)[self._successors], len(self.visits))

    def _solve(self, rewards: np.ndarray, carry: np.ndarray | float, horizon: int) -> np.ndarray:
        """Return action values by value iteration. `carry` weighs the next state's value for each pair.

        A table cannot count steps, so the discount is what makes it finish within the time limit.
        """
        sweeps = min(3 * horizon, MAX_SWEEPS)
        discount = 1 - 1 / max(horizon, 20)
        values = np.zeros(self.states)
        for _ in range(sweeps):
            action_values = (rewards + discount * carry * self._expected(values)).reshape(self.states, self.actions)
            previous, values = values, _state_values(action_values)
            if np.abs(values - previous).max() <= 1e-6 * np.abs(values).max():
                break
        return np.asarray(action_values)

    def action_values(self, horizon: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the estimated and the optimistic action values, each with a row for each state."""
        tried, visits = self.visits > 0, np.maximum(self.visits, 1)
        rewards = self._reward_sums / visits
        estimated = self._solve(np.where(tried, rewards, -np.inf), 1.0, horizon)
        values = _state_values(estimated)
        span = max(np.ptp(np.append(values, 0)), np.ptp(rewards)) or 1.0
        variance = self._expected(values**2) - self._expected(values) ** 2 + self._reward_squares / visits - rewards**2
        bonus = BONUS * np.sqrt(np.maximum(variance, 0) / visits)
        # Each pair is credited with one imagined visit that led somewhere better than anything known.
        trust = self.visits / (self.visits + 1 / np.sqrt(visits))
        optimistic = trust * (rewards + bonus) + (1 - trust) * (max(values.max(), 0) + span)
        if self._breaches.any():  # a step that breaks a limit costs more than any episode can earn
            charges = horizon * span * self._breaches / visits
            estimated, optimistic = (
                self._solve(np.where(tried, rewards - charges, -np.inf), 1.0, horizon),
                optimistic - charges,
            )
        return estimated, self._solve(optimistic, trust, horizon)


MAX_BATCH = 16
PLANS_BETWEEN_CHALLENGES = 4
WATCHED_EPISODES = 4  # the episodes that are recorded of an incumbent from another proposer


class TabularPlanner(GeneratorProposer):
    """Explores with the optimistic plan, and proposes the plan that is greedy for the estimated values."""

    def __init__(self, context: Context, form: TableForm) -> None:
        self._context, self._form = context, form
        self._random = np.random.default_rng(context.seed)
        self._counts = CountModel(form, context.limits)
        self._estimated = self._optimistic = np.zeros((form.size, len(form.choices)))
        self._recommended: set[bytes] = set()
        self._unwatched: list[Candidate] = []
        self._batches = 0

    def turn(self) -> Iterator[Batch]:
        context, state, counts = self._context, self._context.state, self._counts
        if self._unwatched and state.remaining > WATCHED_EPISODES:
            watched, self._unwatched = self._unwatched, []
            yield Batch(watched, context.seeds.fresh(WATCHED_EPISODES), counts.digest, details={"proposer": "planner"})
            self._learn(watched)
        self._batches += 1
        size = min(state.spent // 100 + 1, MAX_BATCH, state.remaining)
        self._batch = [Candidate(self._greedy(self._optimistic, self._random), "planner") for _ in range(size)]
        # Each gets its own seed, since the aim is to explore and not to compare.
        batch = Batch(self._batch, context.seeds.rows(size), counts.digest)
        yield batch
        self._learn(self._batch)
        batch.decisive = not state.leaders or not counts.visits.any()

    def recommend(self) -> list[Candidate]:
        """Every few turns, return the greedy plan if it is new, and otherwise a random edit of the incumbent."""
        incumbent = self._context.state.incumbent
        if incumbent and self._batches % PLANS_BETWEEN_CHALLENGES:
            return []
        if plan := self._new_plan():
            self._recommended.add(plan.policy.params.tobytes())
            return [plan]
        return [self._mutant(incumbent)] if incumbent and incumbent.policy.form == self._form else self._batch[:1]

    def adopt(self, incumbent: Candidate) -> None:
        """Queue an incumbent from another proposer to be played, so that the model learns its transitions."""
        if incumbent.proposer not in ("planner", "random") or incumbent in self._context.starts:
            self._unwatched = [incumbent]

    def finalists(self) -> list[Candidate]:
        """Return the plan from all counts. It is trusted unless there are limits, which it only penalises."""
        plan = Candidate(self._greedy(self._estimated), "planner", trusted=not self._context.limits)
        return [plan] if self._counts.visits.any() else []

    def _new_plan(self) -> Candidate | None:
        plan = Candidate(self._greedy(self._estimated), "planner")
        return plan if self._counts.visits.any() and plan.policy.params.tobytes() not in self._recommended else None

    def _learn(self, batch: list[Candidate]) -> None:
        self._counts.update([candidate.digest for candidate in batch])
        self._estimated, self._optimistic = self._counts.action_values(self._context.task.max_steps)

    def _mutant(self, parent: Candidate) -> Candidate:
        """Return the parent with a few actions redrawn. This helps where hidden state makes the counts misleading."""
        seen = np.flatnonzero(self._counts.visits.reshape(self._form.size, -1).any(axis=1))
        places = self._random.choice(seen if len(seen) else self._form.size, self._random.geometric(0.5))
        params = parent.policy.params.copy()
        params[places] = self._random.choice(self._form.choices, len(places))
        return Candidate(Policy(self._form, params), "random", parent=parent)

    def _greedy(self, action_values: np.ndarray, random: np.random.Generator | None = None) -> Policy:
        """Return the table of the best actions. Ties go to the first action, or at random if `random` is given."""
        best = action_values >= action_values.max(axis=1, keepdims=True)
        choice = (best * (1 + random.random(action_values.shape)) if random else best).argmax(axis=1)
        return Policy(self._form, choice + self._form.choices.start)
