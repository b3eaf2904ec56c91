"""What a search will spend at most, worked out before it starts."""

import math
from dataclasses import dataclass, replace

from reflectrl.errors import InputError
from reflectrl.policy_search.settings import DEFAULT_EPISODES, MAX_EPISODES, SearchSettings
from reflectrl.policy_search.variants import VARIANTS
from reflectrl.tasks.task import Task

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
        uses_model = settings.method == "auto" and settings.model != "none"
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
