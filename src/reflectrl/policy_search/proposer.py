"""What a proposer is, what it may know, and how it asks for episodes."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reflectrl.models.adviser import Adviser
from reflectrl.policies.policy import PolicyForm
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.objective import Objective
from reflectrl.policy_search.protections import Protections
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.policy_search.state import Seeds, Standing
from reflectrl.rollouts.episodes import Episodes
from reflectrl.runs.run import Run
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.task import Task

# Boils one policy's trajectories down to the JSON that a proposer needs. Only that is journalled.
Digest = Callable[[Episodes], Any]


@dataclass(frozen=True)
class Context:
    task: Task
    form: PolicyForm  # of a policy without memory
    settings: SearchSettings
    limits: Limits
    objective: Objective
    standing: Standing
    seed: int
    seeds: Seeds
    run: Run  # `recall` keeps a costly computation in the journal
    protections: Protections = field(default_factory=Protections)  # the start's; every policy is played inside them
    starts: Sequence[Candidate] = ()  # the user's start, and the best of what the run had found before it went on
    earlier: Sequence[tuple[Candidate, float | None, int]] = ()  # all that it had found, with mean and episodes
    unread: Sequence[dict[str, Any]] = ()  # a call that was paid for, but whose reply never became a candidate
    scenarios: Sequence[str] = ()  # the names of those that the search plays
    adviser: Adviser | None = None
    critic: Adviser | None = None

    def random(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])


@dataclass
class Batch:
    """Episodes that a proposer asks for. When it is told, they are in each candidate's `outcomes`."""

    candidates: Sequence[Candidate]
    seeds: Sequence[int] | Sequence[Sequence[int]] = ()  # shared, or a row for each candidate
    digest: Digest | None = None
    watched: int | None = None  # how many of the best candidates get a digest; by default all
    listed: bool = False  # whether each candidate is named in the journal, as every new incumbent is
    decisive: bool = False  # whether this turn's recommendations race even if races have had their share
    story: dict[str, Any] = field(default_factory=dict)  # for the journal's "iteration" entry


class Proposer:
    """A source of candidates. It plays no episode, never sets the incumbent, and reads no clock."""

    def ask(self) -> Batch | None:
        """The batch that begins its turn, or None to pass."""
        return None

    def tell(self, batch: Batch) -> Batch | None:
        """Learn from a batch that has been played. Returning another goes on with the turn."""
        return None

    def recommend(self) -> list[Candidate]:
        """After its turn: who should challenge the incumbent."""
        return []

    def adopt(self, incumbent: Candidate) -> None:
        """There is a new incumbent, whoever proposed it."""

    def finalists(self) -> list[Candidate]:
        """At the end: who should enter the final re-test beside the leaders."""
        return []


class Script(Proposer):
    """A proposer whose turn reads top to bottom, as a generator. A turn that yields nothing is a pass."""

    def turn(self) -> Iterator[Batch]:
        raise NotImplementedError

    def ask(self) -> Batch | None:
        self._turn = self.turn()
        return next(self._turn, None)

    def tell(self, batch: Batch) -> Batch | None:
        return next(self._turn, None)
