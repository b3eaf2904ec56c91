"""Two measures of salience bias: whether a critic is misled by the worst rollout that it is shown.

`read_revisions` gives R2PO's measures (Abu Hara et al., arXiv 2605.08315) from a search's journal. The rest is the job
for the paired measure, which only a study starts. It shows the critic each proposal twice, with and without its worst
rollout, and scores both revisions. The two prompts differ in nothing else, and all three policies play the same seeds.
"""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from reflectrl.evaluation.problem import prepare
from reflectrl.models.adviser import open_adviser
from reflectrl.models.replies import strip_thoughts
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import policy_from_json
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.evaluator import Evaluator
from reflectrl.policy_search.llm.vectors import History, Prompter
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.objective import Objective
from reflectrl.policy_search.proposer import Batch, Context
from reflectrl.policy_search.settings import SearchSettings
from reflectrl.policy_search.state import Plan, SearchState, Seeds
from reflectrl.rollouts.backends import open_backend
from reflectrl.runs.blocks import Section, Table
from reflectrl.runs.run import Run
from reflectrl.runs.stored import Entry, StoredRun
from reflectrl.tasks.task import Task


@dataclass(frozen=True)
class Revision:
    """What came of one revision of a proposal by the critic."""

    evidence_mode: str
    regressed: bool
    salient: bool  # a regression after an outlier, where the critic wrote "worst"
    changes: list[float]  # the size of each edited parameter's change; NaN in a table, whose actions have no size


def has_outlier(returns: Any) -> bool:
    """Return whether the worst rollout earned less than the median."""
    return len(returns) > 0 and bool(np.min(returns) < np.median(returns))


def regressed(proposal: float, revision: float | None) -> bool:
    """Return whether the revision's mean is below the proposal's. One that failed has no mean, and counts as below."""
    return revision is None or revision < proposal


def read_revisions(entries: Iterable[Entry]) -> list[Revision]:
    """Return the revisions in a journal's entries of the kinds candidate, call and iteration."""
    candidates, words, revisions = {}, "", []
    for entry in entries:
        kind, data = entry["kind"], entry["data"]
        if kind == "candidate":
            candidates[data["id"]] = data
        elif kind == "call" and data["role"] == "critic":
            words = strip_thoughts(data["text"])
        elif kind == "iteration" and data.get("revision") is not None and data["evidence_mode"] != "none":
            proposal, revision = candidates[data["proposal"]], candidates[data["revision"]]
            worse = regressed(proposal["mean"], revision["mean"])
            salient = worse and has_outlier(data["proposal_returns"]) and "worst" in words.lower()
            sizes = np.abs(np.subtract(revision["policy"]["params"], proposal["policy"]["params"]))
            changes = sizes[sizes > 0] * (np.nan if proposal["policy"]["kind"] == "table" else 1)
            revisions.append(Revision(data["evidence_mode"], worse, salient, changes.tolist()))
    return revisions


class SalienceSettings(SearchSettings):
    """The settings of a paired replay: those of the search whose proposals it replays, and two more."""

    source: str = Field(description="The name of the search's folder, which lies beside this run's.")
    proposals: int = Field(ge=1, description="How many of its proposals to replay at most.")

    @property
    def planned_episodes(self) -> int:
        return 3 * self.proposals * self.rollouts  # the proposal and its two revisions

    @property
    def planned_calls(self) -> int:
        return 2 * self.proposals


def execute(settings: SalienceSettings, run: Run) -> dict[str, Any]:
    """Have the critic revise each proposal with and without its worst rollout, and record the three mean returns."""
    _, task, limits, _ = prepare(settings)
    policies = _proposals(StoredRun(run.folder.parent / settings.source), task, settings.proposals)
    form = choose_form(task.observation, task.action, settings.policy, settings.hidden)
    coordinates = Coordinates(form, settings.projection, settings.seed)
    adviser = open_adviser(settings.for_critic() or settings, run)
    assert adviser is not None
    critic = Prompter(adviser, task, coordinates, settings)
    objective, state = Objective(), SearchState(Plan(settings.planned_episodes, settings.planned_calls))
    context = Context(task, form, settings, limits, objective, state, settings.seed, Seeds(settings.seed), run)
    with closing(open_backend(task, workers=settings.workers, episode_timeout=settings.episode_timeout)) as backend:
        evaluator = Evaluator({"": backend}, context)
        for policy in policies:
            proposal, seeds = Candidate(policy, "search"), context.seeds.fresh(settings.rollouts)
            evaluator.play(Batch([proposal], seeds, lambda episodes: critic.evidence(episodes, "three")))
            if (mean := objective.mean(proposal)) is None or not has_outlier(objective.returns(proposal)):
                continue
            evidence = [proposal.digest, without_worst(proposal.digest)]
            tried = [coordinates.vector(policy).tolist()]
            shown, hidden = (critic.criticise(proposal, mean, text, History(), None, tried) for text in evidence)
            if shown and hidden:
                evaluator.play(Batch([shown, hidden], seeds))
                run.record("pair", proposal=mean, shown=objective.mean(shown), hidden=objective.mean(hidden))
    identity = {"task": task.name, "method": settings.method, "model": adviser.name, "seed": settings.seed}
    return identity | {"episodes": state.episodes, **adviser.budget.summary()}


def without_worst(evidence: str) -> str:
    """Return the three-rollout evidence without its first paragraph, which is about the worst rollout."""
    return evidence.partition("\n\n")[2]


def _proposals(source: StoredRun, task: Task, count: int) -> list[Policy]:
    """Return up to `count` proposals whose worst rollout was below the median, spread evenly over the run."""
    stored, eligible = {}, []
    for entry in source.entries("candidate", "iteration"):
        data = entry["data"]
        if entry["kind"] == "candidate":
            stored[data["id"]] = data["policy"]
        elif has_outlier(data.get("proposal_returns", [])):
            eligible.append(stored[data["proposal"]])
    places = np.linspace(0, len(eligible) - 1, min(count, len(eligible))).round().astype(int)
    return [policy_from_json(eligible[place], task.observation, task.action) for place in places]


def sections(run: StoredRun) -> list[Section]:
    """Return the report's content: the mean returns of each proposal and its two revisions."""
    rows = [[pair[key] for key in ("proposal", "shown", "hidden")] for pair in run.data("pair")]
    header = ["proposal", "revision, worst shown", "revision, worst hidden"]
    return [Section("Pairs", [Table(header, rows, "Mean returns on the same seeds.")])]
