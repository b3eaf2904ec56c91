"""How `auto` shares its budget among optimisers.

Each one's answers are scored on the same seeds. Its forecast is its score, plus what the last doubling of its episodes
gained. Ranked by forecast, each gets a quarter as many episodes as the one above it. A difference counts only as far
as it exceeds the noise, and ties go to the member that is listed first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.objective import Objective
from reflectrl.policy_search.proposers.baselines import PlainSearch
from reflectrl.policy_search.proposers.es_run import EsRun

RATIO = 4
NOISE = 1.5  # standard errors


@dataclass(eq=False)
class Member:
    search: EsRun | PlainSearch
    answers: list[tuple[float, Candidate]]  # from its start on, each with the share of the budget spent on it by then
    charged: float = 0.0  # shares of the budget, each weighed by the rank at which it was spent

    @property
    def spent(self) -> float:
        return self.answers[-1][0]

    def charge(self, share: float, rank: int, answer: Candidate) -> None:
        self.answers.append((self.spent + share, answer))
        self.charged += share * RATIO**rank


@dataclass(frozen=True)
class Panel:
    """The seeds on which answers are compared."""

    objective: Objective
    seeds: Sequence[int]

    def lead(self, one: Candidate, other: Candidate) -> tuple[float, float]:
        """The least and the most by which `one` may be ahead, on the seeds that both have met."""
        if one.failure or other.failure:
            return (-math.inf, -math.inf) if one.failure else (math.inf, math.inf)
        seeds = [seed for seed in self.seeds if seed in one.outcomes and seed in other.outcomes]
        margin, error = self.objective.lead(one, other, seeds) if seeds else (0.0, math.inf)
        return margin - NOISE * error, margin + NOISE * error

    def keeps_up(self, one: Candidate, other: Candidate) -> bool:
        least, most = self.lead(one, other)
        return least >= -most

    def latest(self, member: Member) -> Candidate:
        """The better of its last two answers, since a centre wanders."""
        return self.objective.best([each for _, each in member.answers[1:][-2:] or member.answers], self.seeds)

    def gain(self, member: Member) -> tuple[float, float]:
        """The least and the most that the last doubling of its episodes may have gained."""
        earlier = [each for spent, each in member.answers if spent <= member.spent / 2]
        return self.lead(self.latest(member), self.objective.best(earlier, self.seeds))

    def ranked(self, members: Sequence[Member], reference: Candidate) -> list[Member]:
        def forecast(member: Member) -> float:
            (least, most), gain = self.lead(self.latest(member), reference), self.gain(member)[0]
            return min(max(least, 0.0), most) + (gain if 0 < gain < math.inf else 0.0)

        return sorted(members, key=forecast, reverse=True)
