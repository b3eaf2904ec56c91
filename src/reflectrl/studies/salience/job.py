"""Show the critic each proposal twice, with and without its worst rollout, and score both revisions.

The two prompts differ in nothing else, and all three policies meet the same seeds.
"""

from contextlib import closing
from typing import Any

import numpy as np

from reflectrl.models.adviser import open_adviser
from reflectrl.models.prompts import Prompts
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import policy_from_json
from reflectrl.policy_search.coordinates import Coordinates
from reflectrl.policy_search.history import History
from reflectrl.policy_search.job import task_of
from reflectrl.policy_search.judge import Candidate, Judge
from reflectrl.policy_search.plan import Plan
from reflectrl.policy_search.prompting import Prompter
from reflectrl.rollouts.backends import open_backend
from reflectrl.runs.run import Run
from reflectrl.runs.stored import StoredRun
from reflectrl.studies.salience.measures import has_outlier
from reflectrl.studies.salience.settings import SalienceSettings
from reflectrl.tasks.task import Task


def execute(settings: SalienceSettings, run: Run) -> dict[str, Any]:
    task = task_of(settings)
    policies = _proposals(StoredRun(run.folder.parent / settings.source), task, settings.proposals)
    form = choose_form(task.observation, task.action, settings.policy, settings.hidden)
    coordinates = Coordinates(form, settings.projection, settings.seed)
    adviser = open_adviser(settings.for_critic() or settings, run)
    assert adviser is not None
    critic = Prompter(adviser, Prompts("reflectrl.policy_search", settings.prompts), task, coordinates, settings)
    with closing(open_backend(task, workers=settings.workers, episode_timeout=settings.episode_timeout)) as backend:
        judge = Judge(backend, run, Plan(settings.planned_episodes, settings.planned_calls, None, 0, 0), settings.seed)
        for policy in policies:
            proposal, seeds = Candidate(policy, "search"), judge.fresh_seeds(settings.rollouts)
            judge.evaluate([proposal], seeds, lambda episodes: critic.evidence(episodes, "three"))
            if proposal.failure or not has_outlier(proposal.returns):
                continue
            evidence = [proposal.digest, without_worst(proposal.digest)]
            tried = [coordinates.vector(policy).tolist()]
            shown, hidden = (critic.criticise(proposal, text, History(), None, tried) for text in evidence)
            if shown and hidden:
                judge.evaluate([shown, hidden], seeds)
                run.record("pair", proposal=proposal.mean, shown=shown.mean, hidden=hidden.mean)
    identity = {"task": task.name, "method": settings.method, "model": adviser.name, "seed": settings.seed}
    return identity | {"episodes": judge.episodes, **adviser.budget.summary()}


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
