"""What every back end returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from reflectrl.policies.policy import Policy


@dataclass(frozen=True)
class Trajectory:
    """One episode of T steps, in the flat values of the task's layouts."""

    observations: np.ndarray  # (T + 1, observation size)
    actions: np.ndarray  # (T, action size)
    rewards: np.ndarray  # (T,)
    terminated: bool  # False if it was cut by a time limit


@dataclass(frozen=True)
class Episodes:
    """One policy's episodes, in the order of the seeds. A failure has a reason and no episodes."""

    returns: np.ndarray
    lengths: np.ndarray
    trajectories: Sequence[Trajectory] = ()
    failure: str | None = None

    @classmethod
    def failed(cls, reason: str) -> "Episodes":
        return cls(np.empty(0), np.empty(0, np.int64), failure=reason)


def seed_rows(policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray) -> np.ndarray:
    """A row for each policy, whether or not they share their seeds."""
    seeds = np.asarray(seeds, np.int64)
    return np.broadcast_to(seeds, (len(policies), seeds.shape[-1]))


class Backend(Protocol):
    name: str

    def evaluate(
        self, policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray, record: bool = False
    ) -> list[Episodes]:
        """Run every policy once from each `reset(seed=...)`. The policies may differ in form.

        Seeds lie in [0, 2**63). They are shared by the policies or, in a 2-D array, there is a row for each.
        """
        ...

    def close(self) -> None: ...
