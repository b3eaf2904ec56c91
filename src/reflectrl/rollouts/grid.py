"""The episodes of one call, numbered policy by policy, as the back ends that batch them fill them in."""

from collections.abc import Sequence

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.rollouts.episodes import Episodes, Trajectory, seed_rows


class Grid:
    """Episode `number` belongs to policy `number // width`, and to that policy's seed `number % width`."""

    def __init__(self, policies: Sequence[Policy], seeds: Sequence[int] | np.ndarray, record: bool) -> None:
        self.seeds, self.record = seed_rows(policies, seeds), record
        (self.policies, self.width), self.size = self.seeds.shape, self.seeds.size
        self.returns, self.lengths = np.empty(self.size), np.empty(self.size, np.int64)
        self.terminated = np.empty(self.size, bool)
        self.trajectories: dict[int, Trajectory] = {}

    def keep(self, number: int, rows: np.ndarray, observation_size: int) -> None:
        """Copy out a trajectory. A row is an observation, the action taken on it and the reward for that."""
        observations, actions, rewards = rows[:, :observation_size], rows[:-1, observation_size:-1], rows[:-1, -1]
        terminated = bool(self.terminated[number])
        self.trajectories[number] = Trajectory(observations.copy(), actions.copy(), rewards.copy(), terminated)

    def episodes(self) -> list[Episodes | None]:
        """None for a policy with a return that is not finite: the plain loop has to say what went wrong."""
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
