"""Plays finished policies on common seeds in every scenario, and gives their figures with confidence intervals.

Held-out scores, `eval`, `compare` and reports all use it. The unit of every interval and bound is a seed, because a
seed's episodes in several scenarios are not independent.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.base.statistics import mean_interval, upper_bound
from reflectrl.evaluation.ranking import Rank, rank
from reflectrl.evaluation.settings import ProblemSettings
from reflectrl.evaluation.traces import StepTable, Trace, trace_of
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.episodes import MAX_INITIAL_FAILURES, Backend, Episodes, Trajectory
from reflectrl.rollouts.rig import Rig
from reflectrl.rollouts.scoring import play_verified
from reflectrl.rollouts.workers import trajectory
from reflectrl.tasks.limits import FAR, Limits
from reflectrl.tasks.linear.task_file import caveats
from reflectrl.tasks.scenarios import Scenario
from reflectrl.tasks.simulator.stepping import Outcome
from reflectrl.tasks.task import Task

RECORDED_VALUES = 20_000_000  # roughly the most numbers of trajectories that are held in memory at a time
MIN_BATCH = 20  # the fewest episodes in a batch
MAX_FAILED_IN_A_ROW = 6  # a policy has no score after this many failed episodes in a row
MAX_LISTED_SEEDS = 1000
UNNAMED = ""  # the name of the only scenario of a task that defines none

Figures = dict[str, Any]


@dataclass
class Played:
    """One policy's episodes in one scenario, as plain data that a journal can hold.

    The lists are in the order of the seeds. Runs of format 1 stored only the first three fields.
    """

    returns: list[float | None] = field(default_factory=list)  # None where the simulator failed
    lengths: list[int] = field(default_factory=list)  # 0 where the user of a rig reported only the return
    failure: str | None = None  # why the policy as a whole failed; it then has no episodes
    terminated: list[bool] = field(default_factory=list)
    first_fault: str | None = None  # the simulator's error in the first failed episode
    violations: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # the smallest margin to each limit
    saturated: dict[str, int] = field(default_factory=dict)  # steps on a bound, for each continuous action entry
    traces: dict[str, Trace] = field(default_factory=dict)  # the steps of the "median" and the "worst" episode
    notes: list[str] = field(default_factory=list)
    fingerprints: list[str | None] = field(default_factory=list)  # equal for identical episodes; None without steps

    def rank(self, place: int) -> Rank:
        """Return the sort key of one episode, in the order in which policies rank."""
        earned = self.returns[place]
        return rank(earned is None, self.violations[place] if self.violations else 0.0, earned or 0.0)


@dataclass(frozen=True)
class StepsToKeep:
    """What to keep of the episodes' steps, besides their margins to the limits."""

    traces: bool = False
    same_seeds_as: Played | None = None  # trace the seeds that were traced for this other policy, to draw both together
    each: Callable[[int, Trajectory], None] | None = None  # gets every seed and its trajectory


def play(
    backend: Backend, task: Task, limits: Limits, policy: Policy, seeds: Sequence[int], keep: StepsToKeep
) -> Played:
    """Play one policy from each seed in one scenario, in batches small enough that their steps fit in memory."""
    width = task.observation.size + task.action.size
    batch = max(MIN_BATCH, RECORDED_VALUES // (task.max_steps * width))
    played, in_a_row = Played(), 0
    while (first := len(played.returns)) < len(seeds):
        some = seeds[first : first + batch]
        episodes, notes = play_verified(backend, task, policy, some, record=True)
        in_a_row = in_a_row + MAX_INITIAL_FAILURES if episodes.failure else 0
        if cause := episodes.failure:
            if episodes.by_policy or isinstance(backend, Rig) or in_a_row >= MAX_FAILED_IN_A_ROW:
                return Played(failure=cause)
            # A back end gives up when the first episodes fail, which may be chance.
            some = some[:MAX_INITIAL_FAILURES]
            episodes = _failed_episodes(task, len(some), cause)
        _add_outcomes(played, episodes, [*caveats(task), *notes])
        if episodes.trajectories:
            _add_steps(played, task, limits, episodes.trajectories)
            if keep.traces:
                for label, place in _to_trace(played, range(first, first + len(some)), keep.same_seeds_as).items():
                    trace = trace_of(task, limits, seeds[place], episodes.trajectories[place - first])
                    played.traces[label] = trace | {"place": place}
            if keep.each:
                for seed, path in zip(some, episodes.trajectories, strict=True):
                    keep.each(seed, path)
    return played


def _failed_episodes(task: Task, count: int, cause: str) -> Episodes:
    paths = [trajectory(Outcome(), task)] * count
    return Episodes(
        np.full(count, np.nan), np.zeros(count, np.int64), paths, failures=dict.fromkeys(range(count), cause)
    )


def _fingerprint(path: Trajectory) -> str | None:
    """Return a hash of an episode's steps.

    It is taken in single precision, since a solver with several threads may differ from itself in the last bits.
    """
    if not len(path.actions):
        return None
    with np.errstate(over="ignore"):
        parts = [path.observations, path.actions, path.rewards, *path.info.values()]
        return hashlib.sha256(b"".join(part.astype(np.float32).tobytes() for part in parts)).hexdigest()[:12]


def _add_outcomes(played: Played, episodes: Episodes, notes: Collection[str]) -> None:
    played.returns += [earned if math.isfinite(earned) else None for earned in episodes.returns.tolist()]
    played.lengths += episodes.lengths.tolist()
    played.terminated += episodes.terminated.tolist()
    played.first_fault = played.first_fault or next(iter(episodes.failures.values()), None)
    played.notes += [note for note in notes if note not in played.notes]


def _add_steps(played: Played, task: Task, limits: Limits, paths: Sequence[Trajectory]) -> None:
    """Add what needs the trajectories: fingerprints, violations, margins and the count of saturated steps."""
    played.fingerprints += map(_fingerprint, paths)
    if limits:
        measures = [limits.measure(path.observations, path.actions, path.info) for path in paths]
        played.violations += [violation for violation, _ in measures]
        so_far = [played.margins] if played.margins else []
        played.margins = np.min([*so_far, *(least for _, least in measures)], axis=0).tolist()
    actions = np.vstack([path.actions.reshape(-1, task.action.size) for path in paths])
    on_bound = ((actions <= task.action.low) | (actions >= task.action.high)).sum(axis=0)
    for name, kind, steps in zip(task.action.names, task.action.kinds, on_bound.tolist(), strict=True):
        if kind == "box":
            played.saturated[name] = played.saturated.get(name, 0) + steps


def _to_trace(played: Played, batch: range, same_seeds_as: Played | None) -> dict[str, int]:
    """Return the places of the latest batch's episodes that should be traced, by label.

    The median is taken from the first batch only.
    """
    if same_seeds_as:
        return {label: trace["place"] for label, trace in same_seeds_as.traces.items() if trace["place"] in batch}
    worst = min(batch, key=played.rank)
    if batch.start:
        return {"worst": worst} if played.rank(worst) < played.rank(played.traces["worst"]["place"]) else {}
    finished = [place for place in batch if played.returns[place] is not None] or [worst]
    return {
        "median": sorted(finished, key=lambda place: -played.rank(place).earned)[len(finished) // 2],
        "worst": worst,
    }


def count_distinct(plays: Sequence[Played], seeds: int) -> int:
    """Return how many of the seeds gave different episodes.

    A copy of another seed's episodes is no further evidence.
    """
    if any(len(played.fingerprints) != seeds for played in plays):
        return seeds
    columns = zip(*(played.fingerprints for played in plays), strict=True)
    return len({place if None in column else column for place, column in enumerate(columns)})


@dataclass(frozen=True)
class Scorecard:
    """A policy's episodes in every scenario, and the figures that they give, alone or paired with another policy's."""

    seeds: Sequence[int]
    played: dict[str, Played]  # the episodes, by the name of their scenario
    limits: Sequence[str] = ()
    failure_return: float | None = None  # what a failed episode earns; by default the worst return seen

    @cached_property
    def failure(self) -> str | None:
        """The reason why the policy has no score, or None if it has one."""
        for name, played in self.played.items():
            is_void = self.failure_return is None and all(earned is None for earned in played.returns)
            if played.failure or is_void:
                cause = played.failure or played.first_fault or "no return was finite"
                return f"in the scenario '{name}', {cause}" if name else cause
        return None

    @cached_property
    def failed(self) -> np.ndarray:
        """Whether each episode failed, with a row for each scenario and a column for each seed."""
        return np.isnan(self._table("returns"))

    @cached_property
    def return_on_failure(self) -> float:
        """The return that a failed episode is given."""
        return float(np.nanmin(self._table("returns"))) if self.failure_return is None else self.failure_return

    @cached_property
    def returns(self) -> np.ndarray:
        """Each episode's return, in the shape of `failed`. A failed episode has `return_on_failure`."""
        return np.where(self.failed, self.return_on_failure, self._table("returns"))

    @cached_property
    def distinct(self) -> int:
        """The number of seeds that count in an interval or a bound."""
        return count_distinct(list(self.played.values()), len(self.seeds))

    @property
    def steps(self) -> int:
        """The simulator steps of all episodes."""
        return sum(sum(played.lengths) for played in self.played.values())

    @property
    def notes(self) -> list[str]:
        """Warnings about the episodes themselves, such as that a seed did not repeat."""
        return list(dict.fromkeys(note for played in self.played.values() for note in played.notes))

    @property
    def worst_scenario(self) -> str:
        """The name of the scenario with the lowest mean return."""
        return list(self.played)[self.returns.mean(axis=1).argmin()]

    def require_score(self, name: object) -> None:
        """Raise `InputError` if the policy, which the user calls `name`, has no score."""
        if self.failure:
            raise InputError(f"{name} cannot be scored: {self.failure}. Fix that in the controller or the environment.")

    def only(self, scenario: str) -> "Scorecard":
        """Return the scorecard of one scenario, in which a failed episode earns the same as here."""
        return Scorecard(self.seeds, {scenario: self.played[scenario]}, self.limits, self.return_on_failure)

    def figures(self) -> Figures:
        """Return the score as JSON. A figure that does not apply, or is not known, is None."""
        mean, interval = mean_interval(self.returns.mean(axis=0), self.distinct)
        violations, terminated = self._violations(), self._table("terminated")
        by_scenario = dict(zip(self.played, self.returns.mean(axis=1).tolist(), strict=True))
        return {
            "return": mean,
            "ci": interval,
            "sample": {"seeds": len(self.seeds), "distinct": self.distinct, "may_miss": upper_bound(0, self.distinct)},
            "by_scenario": None if UNNAMED in self.played else by_scenario,
            "violation_rate": violations and violations["count"] / violations["episodes"],
            "violations": violations,
            "failures": self._failures(),
            "terminated_rate": float(terminated.mean()) if terminated.size and self.steps else None,
            "length": self.steps / self.returns.size or None,
        }

    def against(self, other: "Scorecard", robust: str = "mean") -> Figures:
        """Return this policy's lead on common seeds, with its interval and the counts of wins, losses and ties.

        The lead is over all scenarios or, if `robust` is "worst", between each policy's own worst scenario. A failed
        episode earns the lower `return_on_failure` of the two, and loses to any episode that finished.
        """
        if robust == "worst":
            return self.only(self.worst_scenario).against(other.only(other.worst_scenario))
        return_on_failure = min(self.return_on_failure, other.return_on_failure)
        leads = np.where(self.failed, return_on_failure, self.returns) - np.where(
            other.failed, return_on_failure, other.returns
        )
        distinct = count_distinct([*self.played.values(), *other.played.values()], len(self.seeds))
        difference, interval = mean_interval(leads.mean(axis=0), distinct)
        ahead = np.where(self.failed == other.failed, leads, np.where(self.failed, -1, 1))
        counts = {"wins": ahead > 0, "losses": ahead < 0, "ties": ahead == 0}
        return {"difference": difference, "ci": interval} | {name: int(each.sum()) for name, each in counts.items()}

    def _table(self, field: str) -> np.ndarray:
        return np.array([getattr(played, field) for played in self.played.values()], float)

    def _violations(self) -> Figures | None:
        violations = self._table("violations")
        if not violations.size:
            return None
        least = self._table("margins").min(axis=0).tolist()
        broken = (violations > 0) | self.failed
        is_untested = min(least) >= FAR and not broken.any()
        return self._tally(broken) | {
            "failed": int(self.failed.sum()),
            "upper_bound": None if is_untested else upper_bound(float(broken.mean()), self.distinct),
            "margins": {text: each if each < FAR else None for text, each in zip(self.limits, least, strict=True)},
        }

    def _failures(self) -> Figures | None:
        cause = next((played.first_fault for played in self.played.values() if played.first_fault), None)
        return (
            self._tally(self.failed) | {"cause": cause, "earn": self.return_on_failure} if self.failed.any() else None
        )

    def _tally(self, marked: np.ndarray) -> Figures:
        """Return the number of marked episodes, in all and by scenario, and their seeds."""
        seeds = [int(self.seeds[place]) for place in np.flatnonzero(marked.any(axis=0))[:MAX_LISTED_SEEDS]]
        tally = {"count": int(marked.sum()), "episodes": marked.size, "seeds": seeds}
        by_scenario = dict(zip(self.played, marked.sum(axis=1).tolist(), strict=True))
        return tally if UNNAMED in self.played else tally | {"by_scenario": by_scenario}


# The roles of the policies that are scored together. The first is the one under test.
RESULT, START, IDLE = "result", "start", "doing_nothing"

# Takes a role, a scenario's name and a function that plays the episodes. A search answers from its journal if it can.
Recall = Callable[[str, str, Callable[[], Played]], Played]


@dataclass(frozen=True)
class Scorer:
    """Scores policies on one task, with its scenarios and limits."""

    task: Task
    scenarios: Sequence[Scenario]
    limits: Limits
    settings: ProblemSettings
    backends: Mapping[str, Backend] = field(default_factory=dict)  # back ends that are already open, by scenario

    def score(
        self,
        policies: Mapping[str, Policy],
        seeds: Sequence[int],
        *,
        traces: bool = False,
        steps: StepTable | None = None,
        recall: Recall = lambda role, scenario, work: work(),
    ) -> dict[str, Scorecard]:
        """Play every policy from every seed in every scenario, and return a scorecard under each policy's key.

        With `traces`, the first policy's median and worst episodes are kept for charts, and the others' episodes from
        the same seeds. `steps` gets every step.
        """
        played: dict[str, dict[str, Played]] = {role: {} for role in policies}
        for scenario in self.variants:
            task, leader = self.task_in(scenario), None
            on_steps = partial(steps.add, scenario.name) if steps else None
            with self.opened(scenario) as backend:
                for role, policy in policies.items():
                    keep = StepsToKeep(traces and role != IDLE, leader, on_steps)
                    work = partial(self._play, backend, task, policy, seeds, keep)
                    played[role][scenario.name] = recall(role, scenario.name, work)
                    leader = leader or played[role][scenario.name]
        return {
            role: Scorecard(seeds, each, self.limits.texts, self.settings.failure_return)
            for role, each in played.items()
        }

    @property
    def first_task(self) -> Task:
        """The task as it is in the first scenario."""
        return self.task_in(self.variants[0])

    @property
    def variants(self) -> Sequence[Scenario]:
        """The scenarios, or a single unnamed one if there are none."""
        return self.scenarios or [Scenario(UNNAMED)]

    def task_in(self, scenario: Scenario) -> Task:
        """Return the task with a scenario's arguments. A rig applies its scenarios itself."""
        return self.task if isinstance(self.settings.task, Rig) else scenario.apply(self.task)

    @contextmanager
    def opened(self, scenario: Scenario) -> Iterator[Callable[[], Backend]]:
        """Yield a function that returns the scenario's back end.

        It is started only when called, since a resumed run may find all its episodes in the journal.
        """
        with ExitStack() as ours:

            @cache
            def backend() -> Backend:
                if scenario.name in self.backends:
                    return self.backends[scenario.name]
                if isinstance(self.settings.task, Rig):
                    return self.settings.task.for_scenario(scenario.name)
                placement = self.settings.model_dump(include={"workers", "ray", "episode_timeout"})
                return ours.enter_context(closing(open_backend(self.task_in(scenario), **placement)))

            yield backend

    def _play(
        self, backend: Callable[[], Backend], task: Task, policy: Policy, seeds: Sequence[int], keep: StepsToKeep
    ) -> Played:
        return play(backend(), task, self.limits, policy, seeds, keep)
