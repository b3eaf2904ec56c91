"""A candidate is a policy in a search, with its origin and the outcomes of its episodes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm

# Values of `Candidate.proposer` that the search treats specially.
MODEL_PROPOSERS = ("search", "critic")  # the language model's two roles
START = "start"  # the policy that the user gave with --start
IDLE = "idle"  # the policy that does nothing


class Disturbed(NamedTuple):
    """One disturbed episode, beside the undisturbed one of the same seed and scenario."""

    case: str  # the name of the disturbance
    earned: float
    undisturbed: float  # the return of the undisturbed episode
    steps: int  # the length of the undisturbed episode
    standing: float | None = None  # for a load, its effect late in the episode
    violation: float = 0.0
    ringing: float = 0.0  # for a delay, how far the commands stay from the undisturbed ones
    severity: float = 1.0  # how many times the default change of gain or delay the disturbance is

    def cost(self, good_reward: float) -> float:
        """Return how far the undisturbed episode is from earning `good_reward` at every step."""
        return max(good_reward * self.steps - self.undisturbed, 0.0)


class Outcome(NamedTuple):
    """The result of playing one policy from one seed.

    That is one episode in each scenario and, under margins, its disturbed ones. Those count only towards the limits and
    the last field.
    """

    returns: tuple[float, ...]  # the return in each scenario
    steps: int = 0  # the steps of those episodes together
    terminated: int = 0  # episodes that ended before the time limit
    failed: int = 0  # episodes in which the simulator failed
    violation: float = 0.0  # how far the limits were broken, summed over the steps
    margins: tuple[float, ...] = ()  # the smallest distance to each limit; negative if it was broken
    disturbed: tuple[Disturbed, ...] = ()  # as many for each scenario, in the scenarios' order

    @property
    def undisturbed_violation(self) -> float:
        """The part of `violation` that is from the undisturbed episodes."""
        return self.violation - sum(each.violation for each in self.disturbed)


@dataclass(eq=False)
class Candidate:
    """A policy that a proposer wants tried. The search fills in `outcomes` and `failure` as it plays the policy.

    Attributes:
        policy: The policy to play.
        proposer: The name that gets the credit in the summary. By default, that of the proposer's class.
        reason: Why it was proposed, for the report.
        parent: The candidate that it was derived from.
        outcomes: The result of each seed that it has played.
        failure: Why it was dropped from the search, such as an error in its program. None while it works.

    Examples:
        >>> first = reflectrl.Candidate(reflectrl.load_policy("runs/pole"))
        >>> doubled = first.with_params(2 * first.policy.params)
        >>> doubled.parent is first, doubled.has_score
        (True, False)
    """

    policy: Policy
    proposer: str = ""
    reason: str = ""
    parent: "Candidate | None" = None
    trusted: bool = False  # backed by more evidence than the final re-test has, so only a clear lead beats it there
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    failure: str | None = None
    fault: str | None = None  # the simulator's latest error while this policy played
    digest: Any = None  # what `Batch.digest` returned for its latest episodes
    digests: tuple[Any, ...] = ()  # the same for every scenario, where `digest` is that of the worst
    id: int | None = None  # set once it is in the journal

    @property
    def is_from_model(self) -> bool:
        """Whether the language model proposed it."""
        return self.proposer in MODEL_PROPOSERS

    @property
    def has_score(self) -> bool:
        """Whether it has played at least one seed and has not failed."""
        return bool(self.outcomes) and not self.failure

    @property
    def steps(self) -> int:
        """The simulator steps of all its episodes."""
        return sum(outcome.steps for outcome in self.outcomes.values())

    def with_params(self, params: ArrayLike) -> "Candidate":
        """Return a new candidate with the same structure and these parameters, derived from this one.

        A program's constant that has a range, as in `KP = 2.0  # in [0, 5]`, is clipped to it.
        """
        form = self.policy.form
        policy = Policy(form, params)
        if isinstance(form, ProgramForm):
            lows, highs = [each.low for each in form.constants], [each.high for each in form.constants]
            policy = Policy(form, np.clip(policy.params, lows, highs))
        return Candidate(policy, parent=None if self.proposer == IDLE else self)

    def ancestry(self) -> Iterator["Candidate"]:
        """Yield this candidate, then its parent, and so on back to the first ancestor."""
        candidate: Candidate | None = self
        while candidate:
            yield candidate
            candidate = candidate.parent
