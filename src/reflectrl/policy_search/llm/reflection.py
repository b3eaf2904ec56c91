"""R2PO (Abu Hara et al., arXiv 2605.08315). ProPS and the paper's ablations are variants of the same iteration."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.llm.evidence import derive_tau, describe_path
from reflectrl.policy_search.llm.review import describe_breach
from reflectrl.policy_search.llm.vectors import History, Prompter, score_text, vector_text
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.proposer import Batch, Context, GeneratorProposer
from reflectrl.policy_search.settings import VARIANTS
from reflectrl.rollouts.episodes import Episodes


class Reflection(GeneratorProposer):
    """Runs the warm-up in its first turn, and one iteration of the method in each later turn."""

    def __init__(self, context: Context) -> None:
        assert context.adviser and context.critic
        settings = context.settings
        self._context, self._objective, self._variant = context, context.objective, VARIANTS[settings.method]
        self._coordinates = Coordinates(context.form, settings.projection, settings.seed)
        self._searcher = Prompter(context.adviser, context.task, self._coordinates, settings, context.limits.texts)
        self._critic = Prompter(context.critic, context.task, self._coordinates, settings, context.limits.texts)
        self._shows_paths = settings.method == "props+" and context.form.choices is not None
        self._history = History(settings.history)
        self._tried: list[list[float]] = []
        self._kept: list[Candidate] = []
        self._unused = self._searcher.reread(context.unused_calls)
        self._is_warm = False
        self._latest_evidence = ""

    def turn(self) -> Iterator[Batch]:
        self._kept = []
        yield from self._iterate() if self._is_warm else self._warm_up()
        self._is_warm = True

    def recommend(self) -> list[Candidate]:
        return self._kept

    def _warm_up(self) -> Iterator[Batch]:
        """Fill the history with the starts and random policies, or with the policies of the run's earlier stages."""
        context, random = self._context, np.random.default_rng(self._context.seed)
        known = context.earlier or [(each, self._objective.mean(each), len(each.outcomes)) for each in context.starts]
        for candidate, mean, count in known:
            if candidate.policy.form == context.form:
                self._history.add(self._vector(candidate), mean, score_text(mean, count))
        count = 0 if context.earlier else min(context.state.plan.warmup, context.state.remaining)
        drawn = [Candidate(self._coordinates.draw(random), "warm-up") for _ in range(count)]
        yield self._batch(drawn, context.seeds.fresh(1), watch=self._shows_paths or self._variant.self_critique)
        for candidate in drawn:
            self._keep(candidate)

    def _iterate(self) -> Iterator[Batch]:
        """Play a proposal and any revision of it on the same seeds, and keep one of the two."""
        variant, seeds = self._variant, self._context.seeds.fresh(self._context.settings.rollouts)
        proposal = self._unused.pop() if self._unused else self._search(evidence=self._latest_evidence)
        if proposal is None:
            yield Batch([], details={"verdict": "no usable reply"})
            return
        yield (batch := self._batch([proposal], seeds, watch=self._shows_paths or variant.evidence != "none"))

        kept = proposal
        if revision := self._revise(proposal):
            yield self._batch([revision], seeds)
            if not revision.failure:
                kept = revision if variant.always_revise else self._objective.best([revision, proposal])
        self._keep(kept)
        batch.details = self._story(proposal, revision, kept)

    def _search(self, **context: str) -> Candidate | None:
        state = self._context.state
        progress = f"This is iteration {state.iteration + 1} of {state.plan.iterations}."
        return self._searcher.search(self._history, self._tried, progress=progress, **context)

    def _revise(self, proposal: Candidate) -> Candidate | None:
        """Make the iteration's second call, if the variant has one, and return its candidate."""
        if proposal.proposer == "critic":  # the unused reply of an earlier stage, which ends its iteration
            return None
        mean = self._objective.mean(proposal)
        match self._variant.second_call:
            case "critic" if mean is not None:
                return self._critic.criticise(proposal, mean, proposal.digest, self._history, self._tau(), self._tried)
            case "search":
                return self._search()
            case "informed search":
                return self._search(first_try=f"{vector_text(self._vector(proposal))} -> {self._score(proposal)}")
        return None

    def _tau(self) -> float | None:
        """Return R2PO's threshold tau_c for the critic's prompt, or None to leave its rule out."""
        facts, state = self._context.task.facts, self._context.state
        if self._variant.evidence != "median":
            return None
        if facts.tau_c is None:
            return derive_tau(facts.optimum, state.worst_return, state.best_return)
        # A threshold above the optimum never applies, so the rule is left out.
        return None if facts.optimum is not None and facts.tau_c > facts.optimum else facts.tau_c

    def _batch(self, candidates: list[Candidate], seeds: list[int], watch: bool = False) -> Batch:
        self._tried += [self._vector(candidate).tolist() for candidate in candidates]
        return Batch(candidates, seeds, self._observe if watch else None, listed=True)

    def _observe(self, episodes: Episodes) -> str:
        """Describe the episodes for a later prompt."""
        if self._shows_paths:
            return describe_path(episodes.trajectories[0], self._context.task) if episodes.trajectories else ""
        evidence = self._critic.evidence(episodes, self._variant.evidence)
        return "\n\n".join(
            filter(None, [evidence, describe_breach(episodes, self._context, self._critic.evidence_tokens // 2)])
        )

    def _keep(self, candidate: Candidate) -> None:
        """Add the candidate to the history, and to this turn's recommendations."""
        note = candidate.digest if self._shows_paths else ""
        self._history.add(self._vector(candidate), self._objective.mean(candidate), self._score(candidate), note)
        self._kept.append(candidate)
        if self._variant.self_critique:
            self._latest_evidence = candidate.digest or ""

    def _story(self, proposal: Candidate, revision: Candidate | None, kept: Candidate) -> dict[str, Any]:
        """Return the details of this iteration for the journal."""
        criticised = self._variant.second_call == "critic" and not proposal.failure
        if kept.failure:
            verdict = f"failed: {kept.failure}"
        else:
            verdict = "revision kept" if kept is revision else "proposal kept"
        return {
            "reward": self._objective.mean(kept),
            "proposer": kept.proposer,
            "verdict": verdict,
            "proposal": proposal,
            "revision": revision,
            "proposal_returns": [] if proposal.failure else self._objective.returns(proposal).tolist(),
            "evidence": proposal.digest if criticised else "",
            "evidence_mode": self._variant.evidence if criticised else "none",
            "shows_worst": self._variant.evidence == "three",
        }

    def _score(self, candidate: Candidate) -> str:
        broken = sum(each.violation > 0 for each in candidate.outcomes.values())
        note = f", but broke a limit on {broken} of {len(candidate.outcomes)} seeds" if broken else ""
        return score_text(self._objective.mean(candidate), len(candidate.outcomes)) + note

    def _vector(self, candidate: Candidate) -> np.ndarray:
        return self._coordinates.vector(candidate.policy)
