"""A policy, where it came from, and what its episodes showed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reflectrl.policies.policy import Policy

MODEL_PROPOSERS = ("search", "critic")  # the language model's two roles
START = "start"  # the proposer of what the user handed in
IDLE = "idle"  # of the policy that does nothing


class Outcome(NamedTuple):
    """What one seed gave, over all scenarios."""

    returns: tuple[float, ...]  # one for each scenario
    steps: int = 0
    terminated: int = 0  # episodes that ended before the time limit
    failed: int = 0  # episodes in which the simulator failed
    violation: float = 0.0
    margins: tuple[float, ...] = ()  # the least of each limit


@dataclass(eq=False)
class Candidate:
    policy: Policy
    proposer: str
    reason: str = ""
    parent: "Candidate | None" = None  # what it was made from
    trusted: bool = False  # has more behind it than a final re-test can show, so it loses only clearly
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # by seed
    failure: str | None = None  # why it is out of the search
    fault: str | None = None  # why the simulator last failed under it
    digest: Any = None  # of its latest episodes
    id: int | None = None  # set once it is in the journal

    @property
    def is_from_model(self) -> bool:
        return self.proposer in MODEL_PROPOSERS

    @property
    def has_score(self) -> bool:
        return bool(self.outcomes) and not self.failure

    @property
    def steps(self) -> int:
        return sum(outcome.steps for outcome in self.outcomes.values())

    def lineage(self) -> Iterator["Candidate"]:
        """Itself, then its ancestors."""
        candidate: Candidate | None = self
        while candidate:
            yield candidate
            candidate = candidate.parent
