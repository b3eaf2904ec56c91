"""The loop of R2PO (Abu Hara et al., arXiv 2605.08315). ProPS and the ablations are settings of it."""

from typing import Any

import numpy as np

from reflectrl.policy_search.coordinates import Coordinates
from reflectrl.policy_search.evidence import derive_tau, describe_path
from reflectrl.policy_search.history import History
from reflectrl.policy_search.judge import Candidate, Judge
from reflectrl.policy_search.prompting import Prompter
from reflectrl.policy_search.selection import keep_leaders, retest
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.policy_search.variants import VARIANTS
from reflectrl.rollouts.episodes import Episodes
from reflectrl.tasks.task import Task


class PaperSearch:
    def __init__(
        self,
        task: Task,
        coordinates: Coordinates,
        judge: Judge,
        searcher: Prompter,
        critic: Prompter,
        settings: SearchSettings,
    ) -> None:
        self._task, self._coordinates, self._judge, self._settings = task, coordinates, judge, settings
        self._searcher, self._critic = searcher, critic
        self._variant = VARIANTS[settings.method]
        self._shows_paths = settings.method == "props+" and coordinates.form.choices is not None
        self._history = History(settings.history)
        self._tried: list[list[float]] = []
        self._leaders: list[Candidate] = []
        self._latest_evidence = ""

    def run(self) -> tuple[Candidate | None, str]:
        """The policy chosen, and the reason for stopping."""
        judge = self._judge
        self._warm_up()
        while judge.iteration != judge.plan.iterations:
            if reason := self._searcher.adviser.budget.exhausted(self._variant.calls):
                break
            self._iterate()
        else:
            by_episodes = self._settings.episodes and judge.iteration != self._settings.iterations
            reason = "episodes" if by_episodes else "iterations"
        return retest(judge, self._leaders), reason

    def _warm_up(self) -> None:
        random = np.random.default_rng(self._settings.seed)
        drawn = [Candidate(self._coordinates.draw(random), "warm-up") for _ in range(self._judge.plan.warmup)]
        self._evaluate(drawn, self._judge.fresh_seeds(1), watch=self._shows_paths or self._variant.self_critique)
        for candidate in drawn:
            self._keep(candidate)

    def _iterate(self) -> None:
        judge, variant = self._judge, self._variant
        seeds = judge.fresh_seeds(self._settings.rollouts)
        proposal = self._search(evidence=self._latest_evidence)
        if proposal is None:
            judge.close_iteration(self._best, reward=None, proposer=None, verdict="no usable reply")
            return
        self._evaluate([proposal], seeds, watch=self._shows_paths or variant.evidence != "none")

        revision = self._revise(proposal)
        if revision:
            self._evaluate([revision], seeds)
        revised = revision and not revision.failure and (variant.always_revise or revision.rank() >= proposal.rank())
        kept = revision if revision and revised else proposal
        self._keep(kept)
        judge.close_iteration(self._best, **self._story(proposal, revision, kept))

    def _search(self, **context: str) -> Candidate | None:
        progress = f"This is iteration {self._judge.iteration + 1} of {self._judge.plan.iterations}."
        return self._searcher.search(self._history, self._tried, progress=progress, **context)

    def _revise(self, proposal: Candidate) -> Candidate | None:
        match self._variant.second_call:
            case "critic" if not proposal.failure:
                return self._critic.criticise(proposal, proposal.digest, self._history, self._tau(), self._tried)
            case "search":
                return self._search()
            case "informed search":
                return self._search(first_try=self._history.line(self._vector(proposal), proposal).text)
        return None

    def _tau(self) -> float | None:
        facts, judge = self._task.facts, self._judge
        if self._variant.evidence != "median":
            return None
        if facts.tau_c is None:
            return derive_tau(facts.optimum, judge.worst_return, judge.best_return)
        # A threshold above the optimum never applies, so the rule is left out.
        return None if facts.optimum is not None and facts.tau_c > facts.optimum else facts.tau_c

    def _evaluate(self, candidates: list[Candidate], seeds: list[int], watch: bool = False) -> None:
        self._judge.evaluate(candidates, seeds, self._observe if watch else None)
        for candidate in candidates:
            self._judge.enter(candidate)
            self._tried.append(self._vector(candidate).tolist())

    def _observe(self, episodes: Episodes) -> str:
        if self._shows_paths:
            return describe_path(episodes.trajectories[0], self._task) if episodes.trajectories else ""
        return self._critic.evidence(episodes, self._variant.evidence)

    def _keep(self, candidate: Candidate) -> None:
        self._history.add(self._vector(candidate), candidate, note=candidate.digest if self._shows_paths else "")
        self._leaders = keep_leaders(self._leaders, candidate)
        self._judge.wins[candidate.proposer] += self._best is candidate
        if self._variant.self_critique:
            self._latest_evidence = candidate.digest or ""

    def _story(self, proposal: Candidate, revision: Candidate | None, kept: Candidate) -> dict[str, Any]:
        criticised = self._variant.second_call == "critic" and not proposal.failure
        if kept.failure:
            verdict = f"failed: {kept.failure}"
        else:
            verdict = "revision kept" if kept is revision else "proposal kept"
        return {
            "reward": kept.mean,
            "proposer": kept.proposer,
            "verdict": verdict,
            "proposal": proposal.id,
            "revision": revision.id if revision else None,
            "proposal_returns": proposal.returns.tolist(),
            "evidence": proposal.digest if criticised else "",
            "evidence_mode": self._variant.evidence if criticised else "none",
            "shows_worst": self._variant.evidence == "three",
        }

    def _vector(self, candidate: Candidate) -> np.ndarray:
        return self._coordinates.vector(candidate.policy)

    @property
    def _best(self) -> Candidate | None:
        return self._leaders[0] if self._leaders else None
