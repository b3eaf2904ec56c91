"""The proposer of structures: when it probes, designs and grows, between the turns in which programs are tuned."""

from collections.abc import Iterator

from reflectrl.policy_search.core.candidate import Candidate
from reflectrl.policy_search.core.clearance import Clips
from reflectrl.policy_search.core.proposer import Batch, Context, Script
from reflectrl.policy_search.proposers.lineages import Lineages
from reflectrl.policy_search.proposers.memoryless import Memoryless
from reflectrl.policy_search.proposers.structures.evidence import Evidence
from reflectrl.policy_search.proposers.structures.rounds import Round, Rounds

# Episodes that must be left for a round. Fewer are better spent on the constants of the programs that there are.
LEAST_TO_GUARD, LEAST_TO_GROW, LEAST_TO_DESIGN, LEAST_TO_REDESIGN = 40, 200, 300, 600
TUNING_BETWEEN_ROUNDS = 0.08  # of the budget
PLAIN_TURNS = 5  # it starts from nothing, so it needs longer to show what it can do
WELL_CONTROLLED = 0.75  # of the way from the probes' mean reward to their best


class StructureSearch(Script):
    def __init__(self, context: Context, lineages: Lineages, plain: Memoryless | None) -> None:
        self._objective, self._standing, self._starts = context.objective, context.standing, context.starts
        self._lineages, self._plain, self._rounds = lineages, plain, Rounds(context)
        self._evidence: Evidence | None = None
        self._has_designed = self._has_redesigned = False
        self._has_limits, self._guarded = bool(context.limits), set[Candidate]()
        self._ended = 0  # what had been spent when the last round ended
        self._winners: list[Candidate] = []

    def turn(self) -> Iterator[Batch]:
        if not self._is_due():
            return
        if self._plain and self._has_designed and self._evidence and not self._needs_guard():
            plain, self._plain = self._plain, None
            if self._may_do_without_memory(self._evidence):
                self._lineages.enter(plain, plain.best, PLAIN_TURNS)
                return
        self._winners = yield from self._round()
        self._ended = self._standing.spent
        for winner in self._winners:
            self._lineages.add(winner)

    def recommend(self) -> list[Candidate]:
        return self._winners[:1]

    def guards(self, candidate: Candidate, clips: Clips) -> list[Candidate]:
        if not self._evidence:
            return []
        if clips:
            return self._rounds.with_clips(self._evidence, candidate, clips)
        return self._rounds.with_bounds(self._evidence, candidate)

    def _is_due(self) -> bool:
        lineages, standing = self._lineages, self._standing
        if lineages.is_idle or not (lineages.tuners or lineages.has_newcomer):
            return True
        # A clip comes before any tuning, which would keep the limit by lowering the gains.
        if self._needs_guard() and (self._rounds.only_commands_limited or not lineages.has_newcomer):
            return True
        if lineages.has_newcomer or standing.remaining < (LEAST_TO_GROW if self._has_designed else LEAST_TO_DESIGN):
            return False
        tuned = (standing.spent - self._ended) * lineages.share(lineages.tuners[0])
        return not self._has_designed or tuned >= TUNING_BETWEEN_ROUNDS * standing.limit

    def _needs_guard(self) -> bool:
        """Whether there are limits, and neither the leader nor a forebear has been tried with a guard."""
        leaders = self._lineages.tuners[:1] if self._has_limits and self._standing.remaining >= LEAST_TO_GUARD else []
        return any(self._guarded.isdisjoint(each.start.lineage()) for each in leaders)

    def _may_do_without_memory(self, evidence: Evidence) -> bool:
        """Whether the observation seems to show the whole state, and the programs so far leave much to gain."""
        # Under limits, the incumbent may have given up return that the start shows to be within reach.
        scored = [each for each in (self._standing.incumbent, *self._starts) if each and each.has_score and each.steps]
        if not scored:
            return True
        leader = max(scored, key=self._objective.value)
        steps = leader.steps / sum(len(outcome.returns) for outcome in leader.outcomes.values())
        return not evidence.hides_state and evidence.progress(self._objective.value(leader), steps) < WELL_CONTROLLED

    def _round(self) -> Round[list[Candidate]]:
        rounds, tuners = self._rounds, self._lineages.tuners
        self._evidence = self._evidence or (yield from rounds.probe())
        if self._needs_guard():
            self._guarded.add(tuners[0].start)
            return (yield from rounds.guard(self._evidence, tuners[0].best))
        if not self._has_designed or not tuners:
            self._has_designed = True
            return (yield from rounds.design(self._evidence, most=60, kept=3))
        if self._has_redesigned or not self._evidence.dynamics or self._standing.remaining < LEAST_TO_REDESIGN:
            return (yield from rounds.grow(self._evidence, tuners[0].best))
        self._has_redesigned = True
        closer = yield from rounds.probe_under(self._evidence, tuners[0].best)
        return (yield from rounds.design(closer, most=40, kept=1))
