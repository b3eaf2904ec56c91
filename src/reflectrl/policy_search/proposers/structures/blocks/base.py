"""What every block can do."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from reflectrl.policy_search.proposers.structures.signals import Reading, Signal
from reflectrl.policy_search.proposers.structures.writer import Writer
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.tasks.spaces import Layout


class Block(Hashable, Protocol):
    def series(self, episode: Trajectory) -> np.ndarray:
        """Its value at each step, by which its gain is fitted or scaled."""
        ...

    def gain_name(self, writer: Writer) -> str: ...

    def write(self, writer: Writer) -> str:
        """An expression for its value, after any lines that this needs."""
        ...

    def describe(self, observation: Layout) -> str: ...


@dataclass(frozen=True)
class OfSignal:
    signal: Signal
    prefix: ClassVar[str]
    words: ClassVar[str]

    def gain_name(self, writer: Writer) -> str:
        prefix = "k" if self.prefix == "kp" and isinstance(self.signal, Reading) else self.prefix
        return f"{prefix}_{self.signal.stem(writer)}"

    def describe(self, observation: Layout) -> str:
        return self.words.format(self.signal.describe(observation))

    def _values(self, episode: Trajectory) -> np.ndarray:
        return self.signal.series(episode.observations[:-1])

    def _name(self, writer: Writer, suffix: str) -> str:
        return f"{self.signal.stem(writer)}_{suffix}"
