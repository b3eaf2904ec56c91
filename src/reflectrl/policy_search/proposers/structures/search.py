"""The proposer of structures: when it probes, designs and grows, between the turns in which programs are tuned."""

from collections.abc import Iterator

from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.proposers.lineages import Lineages
from reflectrl.policy_search.proposers.memoryless import Memoryless
from reflectrl.policy_search.proposers.structures.evidence import Evidence
from reflectrl.policy_search.proposers.structures.rounds import Round, Rounds

LEAST_FOR_A_ROUND = 150  # episodes left; fewer are better spent on the constants of what there is
LEAST_TO_REDESIGN = 600
PLAIN_TURNS = 6  # it starts from nothing, so it needs longer to show what it can do
TUNING_PER_ROUND = 2  # episodes of tuning for each that a round took


class StructureSearch(Script):
    def __init__(self, context: Context, lineages: Lineages, plain: Memoryless | None) -> None:
        """The `plain` search gets a lineage only if the probes show no need for memory."""
        self._plain = plain
        self._standing, self._lineages, self._rounds = context.standing, lineages, Rounds(context)
        self._evidence: Evidence | None = None
        self._has_redesigned = False
        self._ended = self._cost = 0  # of the last round
        self._winners: list[Candidate] = []

    def turn(self) -> Iterator[Batch]:
        if not self._is_due():
            return
        began = self._standing.spent
        self._winners = yield from self._round()
        self._ended, self._cost = self._standing.spent, self._standing.spent - began
        for winner in self._winners:
            self._lineages.add(winner)
        if self._plain and self._evidence and not self._evidence.hides_state:
            self._lineages.enter(self._plain, self._plain.best, PLAIN_TURNS)
        self._plain = None

    def recommend(self) -> list[Candidate]:
        return self._winners[:1]

    def _is_due(self) -> bool:
        lineages, standing = self._lineages, self._standing
        if lineages.is_idle or not lineages.tuners:
            return True
        if lineages.has_newcomer or standing.remaining < LEAST_FOR_A_ROUND:
            return False
        return (standing.spent - self._ended) * lineages.share(lineages.tuners[0]) >= TUNING_PER_ROUND * self._cost

    def _round(self) -> Round[list[Candidate]]:
        rounds, tuners = self._rounds, self._lineages.tuners
        if self._evidence is None or not tuners:
            self._evidence = self._evidence or (yield from rounds.probe())
            return (yield from rounds.design(self._evidence, most=60, kept=3))
        if self._has_redesigned or not self._evidence.dynamics or self._standing.remaining < LEAST_TO_REDESIGN:
            return (yield from rounds.grow(self._evidence, tuners[0].best))
        self._has_redesigned = True
        closer = yield from rounds.probe_under(self._evidence, tuners[0].best)
        return (yield from rounds.design(closer, most=40, kept=1))
