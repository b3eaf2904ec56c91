"""Scores a search's result on seeds that the search never used, beside its start and the policy that does nothing."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.evaluation import wording
from reflectrl.evaluation.scorer import IDLE, RESULT, START, UNNAMED, Figures, Played, Scorecard, Scorer
from reflectrl.evaluation.settings import ProblemSettings
from reflectrl.policies.kinds import idle_policy
from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policies.program import ProgramForm
from reflectrl.rollouts.check import preflight
from reflectrl.rollouts.episodes import Backend
from reflectrl.rollouts.rig import Rig
from reflectrl.rollouts.scoring import heldout_seeds
from reflectrl.runs.run import Run
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.scenarios import Scenario
from reflectrl.tasks.task import Task

SHORT = "without_observer"
NO_SCORE = dict.fromkeys(
    ("return", "ci", "sample", "by_scenario", "violation_rate", "violations", "failures", "terminated_rate", "length")
)


def check_scenarios(task: Task, scenarios: Sequence[Scenario], form: PolicyForm, settings: ProblemSettings) -> None:
    """Try the scenarios that are only for the held-out score, so that a mistake in one is found before the search."""
    scorer = Scorer(task, scenarios, Limits((), task.observation, task.action), settings)
    for scenario in scenarios:
        if scenario.heldout_only and not isinstance(settings.task, Rig):
            try:
                with scorer.opened(scenario) as backend:
                    preflight(backend(), scorer.task_in(scenario), form)
            except InputError as error:
                raise InputError(f"In the scenario '{scenario.name}': {error}") from None


def score_search(
    run: Run,
    backends: Mapping[str, Backend],
    task: Task,
    scenarios: Sequence[Scenario],
    limits: Limits,
    policy: Policy,
    start: Policy | None,
    seeds: Sequence[int],
    settings: ProblemSettings,
    short: Policy | None = None,
) -> dict[str, Any]:
    """Play the held-out episodes through the run's journal, and return the summary's keys about the result.

    `short` is the best program without an observer, if the result has one. A rig is not asked to play that, nor the
    policy that does nothing, which might harm a real plant.
    """
    seeds = [int(seed) for seed in seeds]
    idle = None if isinstance(settings.task, Rig) else idle_policy(task.observation, task.action)
    policies = {
        role: each for role, each in {RESULT: policy, START: start, SHORT: idle and short, IDLE: idle}.items() if each
    }

    def recall(role: str, scenario: str, work: Callable[[], Played]) -> Played:
        # The key uses single precision, since two machines' linear algebra may differ in the last bits.
        key = [[zlib.crc32(policies[role].params.astype(np.float32).tobytes())], [seeds], *filter(None, [scenario])]
        facts = {"proposers": [role], "scenario": scenario, "seeds": seeds, "limits": limits.texts}
        kind = "heldout" if role == RESULT else "reference"
        entry: dict[str, Any] = run.recall(kind, key, lambda: facts | {"results": [vars(work())]})
        return Played(**entry["results"][0])

    scorer = Scorer(task, scenarios, limits, settings, backends)
    cards = scorer.score(policies, seeds, traces=True, recall=recall) if seeds else {}
    summary = summarise(cards, settings.robust or "mean")
    wording.log_warnings(summary["warnings"])
    return summary | _program(policy) | ({"program_without_observer": short.describe()} if short else {})


def summarise(cards: Mapping[str, Scorecard], robust: str) -> dict[str, Any]:
    """Return the summary's held-out keys and warnings, from the scorecards of the result and its references."""
    card = cards.get(RESULT)
    counted: dict[str, Any] = {"heldout_episodes": len(card.seeds) if card else 0}
    if not card or card.failure:
        blank = {f"heldout_{name}": value for name, value in NO_SCORE.items()} | counted
        if not card:
            return blank | {"warnings": []}
        return blank | {"heldout_failure": card.failure, "warnings": [f"There is no held-out score: {card.failure}."]}
    score = card.figures()
    references = {role: _reference(card, cards[role], robust) for role in wording.REFERENCES if role in cards}
    scored = {role: figures for role, figures in references.items() if figures}
    warnings = [*wording.warnings(score, scored), *card.notes]
    for role, name in wording.REFERENCES.items():
        if role in cards and cards[role].failure:
            warnings.append(f"{name} has no held-out score: {cards[role].failure}.")
    return {f"heldout_{name}": value for name, value in score.items()} | counted | references | {"warnings": warnings}


def stored_scorecards(run: StoredRun) -> dict[str, Scorecard]:
    """Return the scorecards of the latest held-out episodes in a finished run's journal, by role."""
    cards: dict[str, Scorecard] = {}
    for entry in run.entries("heldout", "reference"):
        data = entry["data"]
        role = RESULT if entry["kind"] == "heldout" else data["proposers"][0]
        seeds = data.get("seeds") or heldout_seeds(run.settings["seed"], run.settings["heldout_episodes"]).tolist()
        if role == RESULT and cards and cards[RESULT].seeds != seeds:  # the run was given more budget
            cards = {}
        summary = run.summary or {}
        tally = summary.get("heldout_failures") if role == RESULT else (summary.get(role) or {}).get("failures")
        failure_return = (tally or {}).get("earn")
        card = cards.setdefault(role, Scorecard(seeds, {}, data.get("limits", ()), failure_return))
        card.played[data.get("scenario", UNNAMED)] = Played(**data["results"][0])
    return cards


def _reference(result: Scorecard, other: Scorecard, robust: str) -> Figures | None:
    """Return a reference policy's figures with the result's gain over it, or None if it has no score."""
    robust = robust if len(result.played) > 1 else "mean"
    if other.failure:
        return None
    lead, figures = result.against(other, robust), other.figures()
    own = {name: figures[name] for name in ("return", "by_scenario", "violation_rate", "failures", "length")}
    return own | {"gain": lead["difference"], "gain_ci": lead["ci"], "gain_over": robust}


def _program(policy: Policy) -> dict[str, Any]:
    """Return the summary's keys `program` and `constants`, which are None for other kinds of policy."""
    if not isinstance(policy.form, ProgramForm):
        return {"program": None, "constants": None}
    values = zip(policy.form.constants, policy.params.tolist(), strict=True)
    return {
        "program": policy.describe(),
        "constants": {constant.name: round(value) if constant.integer else value for constant, value in values},
    }
