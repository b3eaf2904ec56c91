"""The job of `reflectrl reward`: read the logs, label them with rewards, and optionally train and score a policy."""

from contextlib import closing
from logging import getLogger
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError, require_extra
from reflectrl.base.files import read_text, refresh_outputs
from reflectrl.models.adviser import Adviser, Budget, open_adviser
from reflectrl.models.costs import Workload, announce_cost
from reflectrl.models.prompts import Prompts
from reflectrl.prof import labels
from reflectrl.prof import refinement as prof
from reflectrl.prof.briefing import Briefing, make_briefing
from reflectrl.prof.data.csv_columns import Columns
from reflectrl.prof.data.dataset import Dataset, Transitions, in_episodes
from reflectrl.prof.data.formats import load_dataset, load_expert, write_npz
from reflectrl.prof.offline import TrainingPlan
from reflectrl.prof.ranking import Candidate, Ranking, program_rewards, spearman
from reflectrl.prof.refinement import open_stage
from reflectrl.prof.settings import RewardSettings
from reflectrl.programs.subset import printable
from reflectrl.runs.run import Run
from reflectrl.runs.stored import StoredRun

PROGRAM, RELABELLED = "reward.py", "relabelled.npz"
MAX_DESCRIPTION_CHARACTERS = 20_000
MAX_PLOTTED_EPISODES = 500
TUNING_TRIALS = 200


def execute(settings: RewardSettings, run: Run) -> dict[str, Any]:
    """Run the job and return its summary. All input is checked before the first model call."""
    columns = Columns(settings.observation_columns, settings.action_columns, settings.encoding)
    dataset = load_dataset(settings.data, columns)
    given = None if settings.expert is None else load_expert(settings.expert, dataset, columns)
    dataset, expert = in_episodes(dataset, given, settings.episode_steps)
    data, experts = dataset.transitions, expert.transitions
    names = dataset.observation_names or expert.observation_names, dataset.action_names or expert.action_names
    success = settings.termination == "success"
    if settings.termination == "auto":
        success = labels.ends_in_success(data, experts)
    briefing = make_briefing(_read_description(settings), data, experts, names, success)
    _check_method(settings, dataset, briefing)
    prompts = Prompts("reflectrl.prof", settings.prompts)
    plan = TrainingPlan.make(dataset, names, settings) if settings.learner else None
    adviser = open_adviser(settings, run) if settings.method == "prof" else None

    run.emit("plan", text=_plan_text(settings, data))
    if adviser:
        announce_cost(run, *workloads(settings))
    facts = {"episodes": data.episode_count, "transitions": len(data)}
    facts |= {"expert_episodes": experts.episode_count} if settings.expert is not None else {}
    try:
        run.recall("data", [data.digest(), experts.digest()], lambda: facts)
    except InputError:
        raise InputError(
            "The logs have changed since this run began, or an earlier release read them differently. Restore the "
            "files, or start a new run. Nothing was overwritten."
        ) from None
    summary: dict[str, Any] = {"method": settings.method, "model": "none", "seed": settings.seed, **facts}

    if settings.method == "prof":
        rewards, outcome = _design(data, experts, success, briefing, adviser, prompts, settings, run)
        summary |= outcome | {"termination": "success" if success else "failure"}
    else:
        rewards = _baseline(settings.method, dataset, experts, success)
    if settings.method != "bc":
        stored_names = {key: own for key, own in zip(("observation_names", "action_names"), names, strict=True) if own}
        write_npz(run.folder / RELABELLED, data.arrays() | stored_names | {"rewards": rewards})
        if dataset.true_rewards is not None:
            summary |= _compare_with_true_rewards(data, rewards, dataset.true_rewards, run)
    return summary | (plan.train_and_score(rewards, run) if plan else {})


def _read_description(settings: RewardSettings) -> str:
    if settings.describe is None:
        return ""
    text = read_text(settings.describe).strip()
    if not 0 < len(text) <= MAX_DESCRIPTION_CHARACTERS:
        raise InputError(
            f"{settings.describe} has {len(text):,} characters. Describe the goal and the entries in 1 to "
            f"{MAX_DESCRIPTION_CHARACTERS:,}."
        )
    return text


def _check_method(settings: RewardSettings, dataset: Dataset, briefing: Briefing) -> None:
    """Raise `InputError` if the chosen method cannot work on this data."""
    if settings.method == "oracle" and dataset.true_rewards is None:
        raise InputError("--method oracle learns from the true rewards, and the data has none. Choose another method.")
    if settings.method == "otr":
        require_extra("offline", "ot")
    if settings.method == "prof":
        if dataset.transitions.episode_count < 2:
            raise InputError("The data holds one episode, and ranking needs many. Cut it with --episode-steps N.")
        if all(variable.low == variable.high for variable in briefing.variables):
            raise InputError("Every transition of the data is the same. Check that it is the right file.")


def workloads(settings: RewardSettings) -> list[Workload]:
    """Return the model calls that a run plans, with their rough size."""
    if settings.method != "prof" or settings.model == "none":
        return []
    return [Workload(settings, _planned_calls(settings), prompt_tokens=2_000, answer_tokens=600)]


def _planned_calls(settings: RewardSettings) -> int:
    """Return the number of model calls if no reply is rejected: one for each program, and two for each critique."""
    return settings.candidates * (settings.rounds + 1) + 2 * settings.rounds


def _plan_text(settings: RewardSettings, data: Transitions) -> str:
    """Return the sentences that tell the user what was read and what the run will spend."""
    text = f"Read {len(data):,} transitions in {data.episode_count:,} episodes."
    if settings.method == "prof":
        programs = settings.candidates * (settings.rounds + 1)
        if settings.model == "none":
            text += f" With no model, {programs} programs are drawn at random."
        else:
            calls = _planned_calls(settings)
            text += f" {programs} programs take {calls} model calls, and up to {3 * calls} if replies are rejected."
    return text + (f" Then {settings.learner} trains for {settings.updates:,} updates." if settings.learner else "")


def _design(
    data: Transitions,
    experts: Transitions,
    success: bool,
    briefing: Briefing,
    adviser: Adviser | None,
    prompts: Prompts,
    settings: RewardSettings,
    run: Run,
) -> tuple[np.ndarray, dict[str, Any]]:
    """Run PROF and write reward.py. Return the reward of every transition, and PROF's part of the summary."""
    budget = adviser.budget if adviser else Budget(settings, run)
    if settings.tuning is None:  # a capable model's constants are better than those that raise the score
        settings = settings.model_copy(update={"tuning": 0 if adviser and not adviser.embedded else TUNING_TRIALS})
    if "noise" not in StoredRun(run.folder).settings:  # a run from before this setting keeps its ranking
        settings = settings.model_copy(update={"noise": "independent"})
    with closing(Ranking(data, experts, success, settings, run)) as ranking:
        ranking.check_sandbox()
        author = (
            prof.ModelAuthor(adviser, prompts, briefing, ranking)
            if adviser
            else prof.RandomAuthor(briefing, ranking, settings.seed)
        )
        stop_reason = prof.design(author, ranking, budget, settings, run, open_stage(run))
    best, model = ranking.best, adviser.name if adviser else "none"
    found_by = ("model" if adviser else "random") + (" and tuning" if best.author == "tuning" else "")
    if best.gaming:
        getLogger(__name__).warning("Every reward did much worse on the episodes kept aside. Do not trust this one.")
    values = program_rewards(best.source, data, settings.code_seconds)
    scaling = labels.Scaling.fit(values, success)
    program = _header(best, found_by, model, briefing) + scaling.wrap_source(best.source)
    refresh_outputs({run.folder / PROGRAM: program})
    outcome = {
        "model": model,
        "candidates": len(ranking.candidates),
        "rejected": len(ranking.rejections),
        "best_candidate": best.number,
        "found_by": found_by,
        "score": best.fitted.score,
        "data_score": best.fitted.data,
        "noise_score": best.fitted.noise,
        "agreement": best.fitted.agreement,
        "heldout_score": best.heldout and best.heldout.score,
        "gaming": best.gaming,
        "reward_scale": scaling.scale,
        "reward_offset": scaling.offset,
        **budget.summary(),
        "stop_reason": stop_reason,
    }
    return scaling.apply(values), outcome


def _header(best: Candidate, found_by: str, model: str, briefing: Briefing) -> str:
    """Return the comment at the top of reward.py."""
    # Python reads an encoding from the first two lines, so they hold nothing that a model or a user wrote.
    lines = [
        f"A reward from reflectrl: candidate {best.number}, with a dominance score of {best.fitted.score:.3f}.",
        "The score says that it prefers the expert, not that it is right: read it before you rely on it.",
        f"Found by: {found_by}. Model: {model}.",
        *(f"{x.group}[{x.index}]: {label}" for x, label in briefing.labelled if label != f"{x.group}_{x.index}"),
    ]
    return "".join(f"# {printable(line)}\n" for line in lines) + "\n"


def _baseline(method: str, dataset: Dataset, experts: Transitions, success: bool) -> np.ndarray:
    """Return the labels of a baseline method. Behaviour cloning uses none, and gets zeros."""
    data = dataset.transitions
    if method == "otr":
        return labels.otr_rewards(data, experts, success)
    if method == "seabo":
        return labels.seabo_rewards(data, experts, success)
    if method == "oracle" and dataset.true_rewards is not None:
        return labels.scale_return_range(dataset.true_rewards, data)
    return np.zeros(len(data))


def _compare_with_true_rewards(data: Transitions, rewards: np.ndarray, true: np.ndarray, run: Run) -> dict[str, Any]:
    """Compare the finished labels with the true rewards, which nothing before this has seen."""
    learned, truth = data.returns(rewards), data.returns(true)
    figures = {"spearman": spearman(learned, truth)}
    shown = slice(None, None, -(-len(truth) // MAX_PLOTTED_EPISODES))
    run.record("judged", **figures, learned=learned[shown].tolist(), true=truth[shown].tolist())
    return figures
