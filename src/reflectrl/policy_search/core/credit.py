"""Who proposed what: candidates' entries in the journal, and the credit that the summary gives."""

from collections.abc import Hashable
from typing import Any

from reflectrl.policies.storage import policy_to_json
from reflectrl.policy_search.core.candidate import MODEL_PROPOSERS, Candidate
from reflectrl.policy_search.core.proposer import Context


class Credit:
    def __init__(self, context: Context, new_bests: list[str]) -> None:
        """`new_bests` names the proposer of each that the run had before it went on."""
        self._context, self._new_bests = context, new_bests
        self._opening: Candidate | None = None
        self._first: dict[Hashable, Candidate] = {}
        self._entered = 0
        for candidate, _, _ in context.earlier:
            if candidate.id is not None:
                self._first.setdefault(candidate.policy.identity, candidate)
                self._entered += 1

    def enter(self, candidate: Candidate) -> int:
        """Give a candidate, and its ancestors before it, an id and a place in the journal."""
        context = self._context
        for each in reversed([each for each in candidate.lineage() if each.id is None]):
            each.id, self._entered = self._entered, self._entered + 1
            self._first.setdefault(each.policy.identity, each)
            context.run.record(
                "candidate",
                id=each.id,
                parent=each.parent and each.parent.id,
                proposer=each.proposer,
                policy=policy_to_json(context.protections.finished(each.policy)),
                mean=context.objective.mean(each),
                count=len(each.outcomes),
                episodes=context.standing.episodes,
                reason=each.reason,
                **({"violation": context.objective.violation(each)} if context.limits and each.has_score else {}),
            )
        assert candidate.id is not None
        return candidate.id

    def crown(self, candidate: Candidate, contested: bool) -> None:
        """Being the first incumbent is no achievement, unless the result turns out to stem from it."""
        self.enter(candidate)
        if contested:
            self._new_bests.append(self._original(candidate).proposer)
        else:
            self._opening = candidate

    def summary(self, winner: Candidate) -> dict[str, Any]:
        lineage = [self._original(each) for each in self._original(winner).lineage()][::-1]
        refiners = [each.proposer for each in dict.fromkeys(lineage)][1:]
        return {
            "found_by": lineage[-1].proposer,
            "proposed_by": lineage[0].proposer,
            "refined_by": [each for each in dict.fromkeys(refiners) if each != lineage[0].proposer],
        }

    def contribution(self, winner: Candidate) -> dict[str, int]:
        """What the model's proposals cost, and how many of the run's new bests they were."""
        standing, opening = self._context.standing, self._opening
        led_there = opening and opening in self._original(winner).lineage()
        new_bests = [*self._new_bests, opening.proposer] if opening and led_there else self._new_bests
        return {
            "proposals": sum(standing.proposals[role] for role in MODEL_PROPOSERS),
            "episodes": sum(standing.episodes_by_proposer[role] for role in (*MODEL_PROPOSERS, "evidence")),
            "new_bests": sum(proposer in MODEL_PROPOSERS for proposer in new_bests),
            "all_new_bests": len(new_bests),
        }

    def _original(self, candidate: Candidate) -> Candidate:
        """Whoever hands in a known policy again has not found it."""
        return self._first.get(candidate.policy.identity, candidate)
