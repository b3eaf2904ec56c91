"""A search's budget, its seeds, and how far it has come."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum

from reflectrl.base.errors import InputError
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.settings import DEFAULT_EPISODES, MAX_EPISODES, NUMERIC_METHODS, VARIANTS, SearchSettings
from reflectrl.rollouts.scoring import SEARCH_SEEDS
from reflectrl.runs.run import derive_seed
from reflectrl.tasks.task import Task

# What a search will spend at most, worked out before it starts.

PAPER_CALLS = 200
AUTO_CALLS = 20
RETEST_SHARE = 0.05
LIMITS_SHARE = 0.25  # in its place: a rare violation takes many episodes to show


@dataclass(frozen=True)
class Plan:
    episodes: int  # a hard cap on all but the held-out episodes
    calls: int  # bad replies aside
    iterations: int | None = None
    warmup: int = 0  # random policies
    retest: int = 0  # episodes kept back for choosing among the leaders
    scenarios: int = 1  # episodes that a seed costs
    steps: float = math.inf  # a hard cap too

    def __str__(self) -> str:
        steps = f"{self.steps:,} steps" if self.steps < math.inf else ""
        episodes = f"{self.episodes:,} episodes" if self.episodes < MAX_EPISODES or not steps else ""
        calls = f"{self.calls:,} model calls" if self.calls else ""
        iterations = f" in {self.iterations:,} iterations" if self.iterations else ""
        return f"at most {' and '.join(filter(None, [episodes, steps, calls]))}{iterations}"


def plan(settings: SearchSettings, task: Task, scenarios: int = 1) -> Plan:
    if settings.method in VARIANTS:
        planned = _plan_papers(settings, task, scenarios)
    else:
        episodes = settings.episodes or (MAX_EPISODES if settings.max_env_steps else DEFAULT_EPISODES)
        calls = AUTO_CALLS if settings.max_calls is None else settings.max_calls
        uses_model = settings.method not in NUMERIC_METHODS and settings.model != "none"
        share = LIMITS_SHARE if settings.limit or task.facts.limit else RETEST_SHARE
        least = scenarios if episodes >= 2 * scenarios else 0  # one seed, on which to try doing nothing
        retest = max(int(share * episodes), least)
        planned = Plan(episodes, calls if uses_model else 0, settings.iterations, 0, retest)
    steps = settings.max_env_steps or math.inf
    if planned.episodes - planned.retest < scenarios:
        raise InputError(f"One policy plays {scenarios} scenarios, which is more than the budget. Raise --episodes.")
    if (1 - RETEST_SHARE) * steps < scenarios * task.max_steps:
        raise InputError(
            f"One policy may take {scenarios * task.max_steps:,} steps, which leaves no room in --max-env-steps. "
            "Raise that, or lower --max-steps."
        )
    return replace(planned, scenarios=scenarios, steps=steps)


def _plan_papers(settings: SearchSettings, task: Task, scenarios: int) -> Plan:
    calls_each = VARIANTS[settings.method].calls
    seeds_each = calls_each * settings.rollouts
    budget = settings.episodes and settings.episodes // scenarios
    warmup = task.facts.warmup if settings.warmup is None else settings.warmup
    limits = [] if settings.iterations is None else [settings.iterations]
    if budget is not None:
        if settings.warmup is None:
            warmup = min(warmup, budget // 4, max(0, budget - seeds_each))
        if budget - warmup < seeds_each:
            raise InputError(
                f"--episodes {settings.episodes} buys no iteration of {settings.method}, which takes "
                f"{seeds_each * scenarios} after a warm-up of {warmup * scenarios}. Raise --episodes, or lower "
                "--rollouts."
            )
        limits.append(max(1, int(budget - warmup - RETEST_SHARE * budget) // seeds_each))
    iterations = min(limits or [PAPER_CALLS // calls_each])
    searching = warmup + iterations * seeds_each
    retest = max(2 * settings.rollouts, int(RETEST_SHARE * searching))
    seeds = min(searching + retest, budget or searching + retest)
    calls = iterations * calls_each
    if settings.max_calls is not None:
        if settings.max_calls < calls_each:
            raise InputError(f"An iteration of {settings.method} takes {calls_each} calls. Raise --max-calls.")
        calls = min(calls, settings.max_calls)
    return Plan(seeds * scenarios, calls, iterations, warmup, (seeds - searching) * scenarios)


# Where a search stands. The loop writes it, and proposers only read it.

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


# A search's seeds. They come in streams, so that what one purpose gets does not depend on the others.

SEEDS_PER_STREAM = 10**8
PANEL_SIZE = 64


class Stream(IntEnum):
    SEARCH = 0
    RETEST = 1
    PANEL = 2
    CONFIRM = 3
    EVIDENCE = 4
    PLANNING = 5


class Seeds:
    def __init__(self, seed: int) -> None:
        self._first = SEARCH_SEEDS[derive_seed("search", seed) % SEEDS_PER_STREAM]
        self._drawn: Counter[int] = Counter()
        self.panel = self.fresh(PANEL_SIZE, Stream.PANEL)  # on which every race is run

    def fresh(self, count: int, stream: Stream = Stream.SEARCH) -> list[int]:
        start = self._first + stream * SEEDS_PER_STREAM + self._drawn[stream]
        self._drawn[stream] += count
        return list(range(start, start + count))

    def rows(self, count: int, group: int = 1, stream: Stream = Stream.SEARCH) -> list[list[int]]:
        """One episode for each of `count` candidates, with a fresh seed for every `group` of them."""
        seeds = self.fresh(-(-count // group), stream)
        return [[seeds[place // group]] for place in range(count)]
