"""The interface of a back end, and the episodes that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.tasks.simulator.stepping import Disturbance

MAX_INITIAL_FAILURES = 3  # a policy has failed as a whole if this many of its first episodes all fail

Seeds = Sequence[int] | np.ndarray
Disturbances = Sequence[Disturbance | None] | Sequence[Sequence[Disturbance | None]] | np.ndarray | None


@dataclass(frozen=True)
class Trajectory:
    """One episode of T steps, in the flat values of the task's layouts."""

    observations: np.ndarray  # (T + 1, observation size)
    actions: np.ndarray  # (T, action size), as the policy sent them, even if the loop was disturbed
    rewards: np.ndarray  # (T,)
    terminated: bool  # False if it was cut by a time limit
    info: dict[str, np.ndarray] = field(default_factory=dict)  # (T,) for each of the task's `info_keys`


@dataclass(frozen=True)
class Episodes:
    """One policy's episodes, in the order of the seeds.

    An episode in which the simulator failed has a return of NaN, and a reason under its place in `failures`. A policy
    that fails as a whole has a `failure` and no episodes: its own code raised, or its first few episodes all failed.
    """

    returns: np.ndarray
    lengths: np.ndarray
    trajectories: Sequence[Trajectory] = ()
    failure: str | None = None
    terminated: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    failures: dict[int, str] = field(default_factory=dict)
    by_policy: bool = False  # whether `failure` was raised by the policy's own code

    def __post_init__(self) -> None:
        if len(self.terminated) != len(self.returns):  # a rig need not say why its episodes ended
            told = [path.terminated for path in self.trajectories] or [False] * len(self.returns)
            object.__setattr__(self, "terminated", np.array(told, bool))

    @classmethod
    def failed(cls, reason: str, by_policy: bool = False) -> "Episodes":
        """Return the result of a policy that failed as a whole."""
        return cls(np.empty(0), np.empty(0, np.int64), failure=reason, by_policy=by_policy)

    def without_failures(self) -> "Episodes":
        """Return only the episodes in which the simulator did not fail."""
        if not self.failures:
            return self
        kept = [place for place in range(len(self.returns)) if place not in self.failures]
        paths = [self.trajectories[place] for place in kept] if self.trajectories else []
        return Episodes(self.returns[kept], self.lengths[kept], paths, terminated=self.terminated[kept])


def join(parts: Sequence[Episodes]) -> Episodes:
    """Concatenate one policy's episodes from consecutive ranges of seeds.

    If a part failed as a whole, return the first.
    """
    if failed := [part for part in parts if part.failure]:
        return failed[0]
    starts = np.cumsum([0, *(len(part.returns) for part in parts)]).tolist()
    return Episodes(
        np.concatenate([np.empty(0), *(part.returns for part in parts)]),
        np.concatenate([np.empty(0, np.int64), *(part.lengths for part in parts)]),
        [path for part in parts for path in part.trajectories],
        terminated=np.concatenate([np.empty(0, bool), *(part.terminated for part in parts)]),
        failures={
            start + place: why
            for start, part in zip(starts, parts, strict=False)
            for place, why in part.failures.items()
        },
    )


def seed_rows(policies: Sequence[Policy], seeds: Seeds) -> np.ndarray:
    """Return the seeds with a row for each policy, whether or not the policies share them."""
    seeds = np.asarray(seeds, np.int64)
    return np.broadcast_to(seeds, (len(policies), seeds.shape[-1]))


def disturbance_rows(policies: Sequence[Policy], seeds: Seeds, disturbances: Disturbances) -> np.ndarray:
    """Return each episode's `Disturbance` or None, in an array of the same shape as `seed_rows` gives."""
    return np.broadcast_to(np.array(disturbances, object), (len(policies), np.shape(seeds)[-1]))


class Backend(Protocol):
    """Anything that plays policies on a task."""

    name: str

    def evaluate(
        self, policies: Sequence[Policy], seeds: Seeds, record: bool = False, disturbances: Disturbances = None
    ) -> list[Episodes]:
        """Run every policy once from each `reset(seed=...)`. The policies may differ in form.

        Seeds lie in [0, 2**63). They are shared by the policies or, in a 2-D array, there is a row for each.
        `disturbances` has one entry for each seed, and is likewise shared or in rows.
        """
        ...

    def close(self) -> None: ...


class EpisodeGrid:
    """The result arrays of one `evaluate` call, which the compiled and MuJoCo back ends fill in.

    Episode `number` belongs to policy `number // width`, and to that policy's seed `number % width`.
    """

    def __init__(self, policies: Sequence[Policy], seeds: Seeds, record: bool) -> None:
        self.seeds, self.record = seed_rows(policies, seeds), record
        (self.policies, self.width), self.size = self.seeds.shape, self.seeds.size
        self.returns, self.lengths = np.empty(self.size), np.empty(self.size, np.int64)
        self.terminated = np.empty(self.size, bool)
        self.trajectories: dict[int, Trajectory] = {}

    def keep(
        self, number: int, rows: np.ndarray, observation_size: int, info: dict[str, np.ndarray] | None = None
    ) -> None:
        """Store a copy of a trajectory. Each row is an observation, the action taken on it, and the reward for that."""
        observations, actions, rewards = rows[:, :observation_size], rows[:-1, observation_size:-1], rows[:-1, -1]
        terminated, info = bool(self.terminated[number]), {} if info is None else info
        self.trajectories[number] = Trajectory(observations.copy(), actions.copy(), rewards.copy(), terminated, info)

    def episodes(self) -> list[Episodes | None]:
        """Return each policy's episodes.

        A policy with a non-finite return gets None, for the general back end to explain.
        """
        returns, lengths = self.returns.reshape(self.seeds.shape), self.lengths.reshape(self.seeds.shape)
        terminated = self.terminated.reshape(self.seeds.shape)
        finite = np.all(np.isfinite(returns), axis=1)
        return [
            Episodes(returns[row], lengths[row], self._recorded(row), terminated=terminated[row])
            if finite[row]
            else None
            for row in range(self.policies)
        ]

    def _recorded(self, row: int) -> list[Trajectory]:
        count = self.width if self.record else 0
        return [self.trajectories[number] for number in range(row * count, (row + 1) * count)]
