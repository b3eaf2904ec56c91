"""Where a search stands. The loop writes it, and proposers only read it."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from reflectrl.policy_search.core.budget import RETEST_SHARE, Plan
from reflectrl.policy_search.core.candidate import Candidate

LENGTH_MEMORY = 0.98  # of the running mean of an episode's length


class Standing:
    """`spent`, `remaining` and `limit` count seeds, each of which costs an episode in every scenario."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.incumbent: Candidate | None = None
        self.leaders: list[Candidate] = []  # the incumbent, then its best rivals
        self.crowned_at = 0  # what had been spent when the incumbent took over
        self.iteration = self.episodes = self.steps = 0
        self.episodes_by_proposer: Counter[str] = Counter()
        self.proposals: Counter[str] = Counter()
        self.worst_return, self.best_return = math.inf, -math.inf
        self.longest = self.time_limit = 0  # steps of the longest episode, and of the longest that was not terminated
        self.episode_limit = plan.episodes - plan.retest
        self.step_limit = (1 - RETEST_SHARE) * plan.steps
        self._length = 0.0

    @property
    def spent(self) -> int:
        return self.episodes // self.plan.scenarios

    @property
    def remaining(self) -> int:
        """An estimate under a budget of steps, since episodes vary in length."""
        by_steps = (self.step_limit - self.steps) / max(self._length, 1)
        return max(0, int(min(self.episode_limit - self.episodes, by_steps)) // self.plan.scenarios)

    @property
    def limit(self) -> int:
        return self.spent + self.remaining

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        return max(self.episodes / self.episode_limit, self.steps / self.step_limit)

    def charge(self, proposer: str, episodes: int, steps: int) -> None:
        self.episodes += episodes
        self.episodes_by_proposer[proposer] += episodes
        self.steps += steps
        memory = LENGTH_MEMORY**episodes if self._length else 0.0
        self._length = memory * self._length + (1 - memory) * steps / episodes

    def make_room(self, seeds: int) -> None:
        """Raise the cap, if need be, so that this many seeds remain."""
        more = max(self.episodes + seeds * self.plan.scenarios - self.episode_limit, 0)
        self.plan = replace(self.plan, episodes=self.plan.episodes + more)
        self.episode_limit += more

    def open_reserve(self) -> None:
        """From here on, what was kept back for the final re-test may be spent."""
        plan = self.plan
        self.episode_limit = min(plan.episodes, self.episodes + plan.retest)
        self.step_limit = min(plan.steps, self.steps + RETEST_SHARE * plan.steps)

    @contextmanager
    def holding_back(self, seeds: int) -> Iterator[None]:
        """Keeps this many seeds out of reach for a while."""
        limits, episodes = (self.episode_limit, self.step_limit), seeds * self.plan.scenarios
        self.episode_limit -= episodes
        self.step_limit -= episodes * self._length
        try:
            yield
        finally:
            self.episode_limit, self.step_limit = limits
