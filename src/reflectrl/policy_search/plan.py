"""What a search will spend at most, worked out before it starts."""

from dataclasses import dataclass

from reflectrl.errors import InputError
from reflectrl.policy_search.settings import DEFAULT_EPISODES, SearchSettings
from reflectrl.policy_search.variants import VARIANTS
from reflectrl.tasks.task import Task

PAPER_CALLS = 200
AUTO_CALLS = 20
RETEST_SHARE = 0.05


@dataclass(frozen=True)
class Plan:
    episodes: int  # a hard cap on all but the held-out episodes
    calls: int  # bad replies aside
    iterations: int | None
    warmup: int
    retest: int  # episodes kept back for choosing among the leaders

    def __str__(self) -> str:
        calls = f" and {self.calls:,} model calls" if self.calls else ""
        iterations = f" in {self.iterations:,} iterations" if self.iterations else ""
        return f"at most {self.episodes:,} episodes{calls}{iterations}"


def plan(settings: SearchSettings, task: Task) -> Plan:
    if settings.method in VARIANTS:
        return _plan_papers(settings, task)
    episodes = settings.episodes or DEFAULT_EPISODES
    calls = AUTO_CALLS if settings.max_calls is None else settings.max_calls
    uses_model = settings.method == "auto" and settings.model != "none"
    return Plan(episodes, calls if uses_model else 0, settings.iterations, 0, int(RETEST_SHARE * episodes))


def _plan_papers(settings: SearchSettings, task: Task) -> Plan:
    calls_each = VARIANTS[settings.method].calls
    episodes_each = calls_each * settings.rollouts
    warmup = task.facts.warmup if settings.warmup is None else settings.warmup
    limits = [] if settings.iterations is None else [settings.iterations]
    if settings.episodes is not None:
        if settings.warmup is None:
            warmup = min(warmup, settings.episodes // 4, max(0, settings.episodes - episodes_each))
        spare = settings.episodes - warmup
        if spare < episodes_each:
            raise InputError(
                f"--episodes {settings.episodes} buys no iteration of {settings.method}, which takes {episodes_each} "
                f"after a warm-up of {warmup}. Raise --episodes, or lower --rollouts."
            )
        limits.append(max(1, int(spare - RETEST_SHARE * settings.episodes) // episodes_each))
    iterations = min(limits or [PAPER_CALLS // calls_each])
    searching = warmup + iterations * episodes_each
    retest = max(2 * settings.rollouts, int(RETEST_SHARE * searching))
    episodes = min(searching + retest, settings.episodes or searching + retest)
    calls = iterations * calls_each
    if settings.max_calls is not None:
        if settings.max_calls < calls_each:
            raise InputError(f"An iteration of {settings.method} takes {calls_each} calls. Raise --max-calls.")
        calls = min(calls, settings.max_calls)
    return Plan(episodes, calls, iterations, warmup, episodes - searching)
