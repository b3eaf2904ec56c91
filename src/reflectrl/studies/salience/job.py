"""Show the critic each proposal twice, with and without its worst rollout, and score both revisions.

The two prompts differ in nothing else, and all three policies meet the same seeds.
"""

from contextlib import closing
from typing import Any

import numpy as np

from reflectrl.models.adviser import open_adviser
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import policy_from_json
from reflectrl.policy_search.candidate import Candidate
from reflectrl.policy_search.evaluator import Evaluator
from reflectrl.policy_search.llm.vectors import History, Prompter
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.objective import Objective
from reflectrl.policy_search.problem import prepare
from reflectrl.policy_search.proposer import Batch, Context
from reflectrl.policy_search.state import Plan, Seeds, Standing
from reflectrl.rollouts.backends import open_backend
from reflectrl.runs.run import Run
from reflectrl.runs.stored import StoredRun
from reflectrl.studies.salience.measures import has_outlier
from reflectrl.studies.salience.settings import SalienceSettings
from reflectrl.tasks.task import Task


def execute(settings: SalienceSettings, run: Run) -> dict[str, Any]:
    _, task, limits, _ = prepare(settings)
    policies = _proposals(StoredRun(run.folder.parent / settings.source), task, settings.proposals)
    form = choose_form(task.observation, task.action, settings.policy, settings.hidden)
    coordinates = Coordinates(form, settings.projection, settings.seed)
    adviser = open_adviser(settings.for_critic() or settings, run)
    assert adviser is not None
    critic = Prompter(adviser, task, coordinates, settings)
    objective, standing = Objective(), Standing(Plan(settings.planned_episodes, settings.planned_calls))
    context = Context(task, form, settings, limits, objective, standing, settings.seed, Seeds(settings.seed), run)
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
    return identity | {"episodes": standing.episodes, **adviser.budget.summary()}


def without_worst(evidence: str) -> str:
    """The three-rollout evidence has a paragraph for each rollout, the worst first."""
    return evidence.partition("\n\n")[2]


def _proposals(source: StoredRun, task: Task, count: int) -> list[Policy]:
    """Spread evenly over the run, among those whose worst rollout differed from the median."""
    stored, eligible = {}, []
    for entry in source.entries("candidate", "iteration"):
        data = entry["data"]
        if entry["kind"] == "candidate":
            stored[data["id"]] = data["policy"]
        elif has_outlier(data.get("proposal_returns", [])):
            eligible.append(stored[data["proposal"]])
    places = np.linspace(0, len(eligible) - 1, min(count, len(eligible))).round().astype(int)
    return [policy_from_json(eligible[place], task.observation, task.action) for place in places]
