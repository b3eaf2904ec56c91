"""Logged episodes without their rewards, which is all that a method may see of the data."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

MAX_CHOICES = 64


@dataclass(frozen=True)
class Transitions:
    """Steps as rows, episode after episode. The last row of each episode is a terminal or a timeout."""

    observations: np.ndarray
    actions: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray

    def __len__(self) -> int:
        return len(self.actions)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(np.flatnonzero(self.terminals | self.timeouts), prepend=-1)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def episode_count(self) -> int:
        return len(self.lengths)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def returns(self, rewards: np.ndarray) -> np.ndarray:
        """Return the undiscounted sum of each episode's rewards."""
        return np.add.reduceat(rewards, self.starts, dtype=np.float64)

    def by_episode(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split an array that has a row for each step into one array for each episode."""
        return np.split(rows, self.starts[1:])

    def rows_of(self, episodes: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that belong to these episodes."""
        return np.repeat(np.isin(np.arange(self.episode_count), episodes), self.lengths)

    def select(self, episodes: np.ndarray) -> "Transitions":
        """Return only these episodes, in the data's order."""
        rows = self.rows_of(episodes)
        return Transitions(**{name: array[rows] for name, array in self.arrays().items()})

    def with_entries(self, observed: Any, acted: Any) -> "Transitions":
        """Return the transitions with the observation's and the action's entries in another order."""
        observations, following = self.observations[:, observed], self.next_observations[:, observed]
        return replace(self, observations=observations, next_observations=following, actions=self.actions[:, acted])

    def action_choices(self) -> np.ndarray | None:
        """Return the logged actions if they are a few whole numbers in one column, or else None."""
        if self.actions.shape[1] > 1 or (self.actions % 1).any():
            return None
        choices = np.unique(self.actions)
        return choices if len(choices) <= MAX_CHOICES else None

    def digest(self) -> str:
        """Return a hash of the contents, by which a resumed run notices that its data has changed."""
        digest = hashlib.sha256()
        for array in self.arrays().values():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
