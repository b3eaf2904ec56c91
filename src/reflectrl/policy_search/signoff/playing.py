"""Playing one policy in one scenario, and boiling its episodes down to what a journal can hold."""

import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policy_search.ranking import Rank, rank
from reflectrl.policy_search.signoff.traces import Trace, trace_of
from reflectrl.rollouts.episodes import HOPELESS, Backend, Episodes, Trajectory
from reflectrl.rollouts.fresh import play_verified
from reflectrl.rollouts.rig import Rig
from reflectrl.rollouts.workers.call import trajectory
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.simulator.stepping import Outcome
from reflectrl.tasks.task import Task

RECORDED_VALUES = 20_000_000  # held in memory at a time, about
MIN_BATCH = 20  # episodes
MAX_FAILED_IN_A_ROW = 6  # episodes, after which a policy has no score


@dataclass
class Played:
    """Plain data. Lists follow the seeds; format 1 stored only the first three fields."""

    returns: list[float | None] = field(default_factory=list)  # None where the simulator failed
    lengths: list[int] = field(default_factory=list)  # 0 where a rig told only the return
    failure: str | None = None  # of the policy as a whole, which then has no episodes
    terminated: list[bool] = field(default_factory=list)
    first_fault: str | None = None  # why the first failed episode did
    violations: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # the least of each limit
    saturated: dict[str, int] = field(default_factory=dict)  # steps on a bound, for each continuous action entry
    traces: dict[str, Trace] = field(default_factory=dict)  # "median" and "worst"
    notes: list[str] = field(default_factory=list)
    fingerprints: list[str | None] = field(default_factory=list)  # equal for identical episodes; None without steps

    def rank(self, place: int) -> Rank:
        """Orders episodes as a search orders policies."""
        earned = self.returns[place]
        return rank(earned is None, self.violations[place] if self.violations else 0.0, earned or 0.0)


@dataclass(frozen=True)
class Watch:
    """What to keep of the steps, beside the limits' verdict."""

    traces: bool = False
    like: Played | None = None  # trace the seeds that this one has, to draw the two together
    each: Callable[[int, Trajectory], None] | None = None  # gets every seed and its trajectory


def play(backend: Backend, task: Task, limits: Limits, policy: Policy, seeds: Sequence[int], watch: Watch) -> Played:
    width = task.observation.size + task.action.size
    batch = max(MIN_BATCH, RECORDED_VALUES // (task.max_steps * width))
    played, in_a_row = Played(), 0
    while (first := len(played.returns)) < len(seeds):
        some = seeds[first : first + batch]
        episodes, notes = play_verified(backend, task, policy, some, record=True)
        in_a_row = in_a_row + HOPELESS if episodes.failure else 0
        if cause := episodes.failure:
            if episodes.by_policy or isinstance(backend, Rig) or in_a_row >= MAX_FAILED_IN_A_ROW:
                return Played(failure=cause)
            # A back end gives up when the first episodes fail, which may be chance.
            some = some[:HOPELESS]
            episodes = _failed_episodes(task, len(some), cause)
        _add_outcomes(played, episodes, notes)
        if episodes.trajectories:
            _add_steps(played, task, limits, episodes.trajectories)
            if watch.traces:
                for label, place in _to_trace(played, range(first, first + len(some)), watch.like).items():
                    trace = trace_of(task, limits, seeds[place], episodes.trajectories[place - first])
                    played.traces[label] = trace | {"place": place}
            if watch.each:
                for seed, path in zip(some, episodes.trajectories, strict=True):
                    watch.each(seed, path)
    return played


def _failed_episodes(task: Task, count: int, cause: str) -> Episodes:
    paths = [trajectory(Outcome(), task)] * count
    return Episodes(
        np.full(count, np.nan), np.zeros(count, np.int64), paths, failures=dict.fromkeys(range(count), cause)
    )


def _fingerprint(path: Trajectory) -> str | None:
    """Single precision forgives the last bits in which a solver with several threads may differ from itself."""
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


def _to_trace(played: Played, batch: range, like: Played | None) -> dict[str, int]:
    """Which episodes of the latest batch to trace, by label. The median is the first batch's."""
    if like:
        return {label: trace["place"] for label, trace in like.traces.items() if trace["place"] in batch}
    worst = min(batch, key=played.rank)
    if batch.start:
        return {"worst": worst} if played.rank(worst) < played.rank(played.traces["worst"]["place"]) else {}
    finished = [place for place in batch if played.returns[place] is not None] or [worst]
    return {
        "median": sorted(finished, key=lambda place: -played.rank(place).earned)[len(finished) // 2],
        "worst": worst,
    }
