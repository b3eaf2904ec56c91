"""`reflectrl search`: check the task, run the chosen method, and score its policy on held-out seeds."""

from contextlib import closing
from logging import getLogger
from pathlib import Path
from typing import Any

from reflectrl.errors import InputError, command
from reflectrl.models.adviser import open_adviser
from reflectrl.models.budget import Budget
from reflectrl.models.prompts import Prompts
from reflectrl.models.providers import find_model
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.storage import save_policy
from reflectrl.policy_search.auto import AutoSearch
from reflectrl.policy_search.baselines import run_baseline
from reflectrl.policy_search.coordinates import Coordinates
from reflectrl.policy_search.judge import MODEL_PROPOSERS, Candidate, Judge
from reflectrl.policy_search.papers import PaperSearch
from reflectrl.policy_search.plan import Plan, plan
from reflectrl.policy_search.prompting import Prompter, PromptTooLong
from reflectrl.policy_search.rig import Rig
from reflectrl.policy_search.settings import NUMERIC_METHODS, SearchSettings
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.check import preflight
from reflectrl.rollouts.scoring import heldout_seeds, mean_interval
from reflectrl.runs.run import Run
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.task import Task

_log = getLogger(__name__)


def task_of(settings: SearchSettings) -> Task:
    """The task, with what the flags say about it."""
    told = ("description", "observation_names", "action_names", "hint", "max_steps", "optimum", "target", "tau_c")
    stepped = not isinstance(settings.task, Rig)
    reference = settings.task if stepped else settings.task.task
    return load_task(reference, stepped, kwargs=settings.env_kwargs, **{name: getattr(settings, name) for name in told})


def execute(settings: SearchSettings, run: Run) -> dict[str, Any]:
    task = task_of(settings)
    form = choose_form(task.observation, task.action, settings.policy, settings.hidden)
    coordinates = Coordinates(form, settings.projection, settings.seed)
    spending = plan(settings, task)
    rig = settings.task if isinstance(settings.task, Rig) else None
    placement: dict[str, Any] = settings.model_dump(include={"workers", "ray", "episode_timeout"})
    with closing(rig or open_backend(task, **placement)) as backend:
        for doubt in [] if rig else preflight(backend, task, form):
            _log.warning(doubt)
        auto_cap = {"max_calls": spending.calls} if settings.method == "auto" else {}
        budget = Budget(settings.model_copy(update=auto_cap), run)
        roles = _open_roles(settings, run, budget, task, coordinates) if spending.calls else None
        model = roles[0].adviser.name if roles else "none"
        _announce(run, task, settings, model, spending, backend.name)
        judge = Judge(backend, run, spending, settings.seed, singly=rig is not None)
        if settings.method == "auto":
            winner, stop_reason = AutoSearch(task, form, judge, budget, roles, settings).run()
        elif settings.method in NUMERIC_METHODS:
            winner, stop_reason = run_baseline(coordinates, judge, budget, settings, task.facts.target)
        else:
            assert roles is not None
            winner, stop_reason = PaperSearch(task, coordinates, judge, *roles, settings).run()
        if winner is None:
            raise InputError(
                f"The search stopped ({stop_reason}) without one working policy. `{command('report', run.folder)}` "
                "shows what failed. Fix that or raise the budget, then start a new run."
            )
        judge.enter(winner)
        save_policy(winner.policy, run.folder)
        run.progress("episodes", judge.episodes, judge.episodes, iteration=judge.iteration, best=winner.mean)
        heldout = _score_heldout(judge, winner, settings)

    return {
        "task": task.name,
        "method": settings.method,
        "model": model,
        "seed": settings.seed,
        **heldout,
        "search_return": winner.mean,
        "policy_class": winner.policy.form.kind,
        "params": winner.policy.params.tolist(),
        "found_by": winner.proposer,
        "stop_reason": stop_reason,
        "iterations": judge.iteration,
        "episodes": judge.episodes,
        "steps": judge.steps,
        **budget.summary(),
        "contribution": _contribution(judge) if roles else None,
        "backend": backend.name,
    }


def _open_roles(
    settings: SearchSettings, run: Run, budget: Budget, task: Task, coordinates: Coordinates
) -> tuple[Prompter, Prompter] | None:
    """The searcher and the critic."""
    prompts = Prompts("reflectrl.policy_search", settings.prompts)
    critic_settings = settings.for_critic()
    if critic_settings:
        find_model(critic_settings)
    searcher = open_adviser(settings, run, budget=budget)
    assert searcher is not None
    critic = (critic_settings and open_adviser(critic_settings, run, budget=budget)) or searcher
    try:
        return Prompter(searcher, prompts, task, coordinates, settings), Prompter(
            critic, prompts, task, coordinates, settings
        )
    except PromptTooLong:
        if settings.method != "auto":
            raise
        _log.warning(f"{coordinates.size} parameters do not fit a prompt for {searcher.name}, so it is not used.")
        return None


def _announce(run: Run, task: Task, settings: SearchSettings, model: str, spending: Plan, backend: str) -> None:
    run.emit("plan", text=f"{settings.method} on {task.name} with model {model}: {spending}.")
    facts = {
        "name": task.name,
        "max_steps": task.max_steps,
        "backend": backend,
        **task.facts.model_dump(include={"optimum", "tau_c", "target"}),
        "observation": task.observation.to_json(),
        "action": task.action.to_json(),
    }
    # The key stops a resumed run whose task file has been edited since. A factory's file may have moved.
    problem = [Path(task.facts.env).name, task.max_steps, task.facts.model_dump(mode="json", include={"kwargs"})]
    run.recall("task", problem, lambda: facts)


def _score_heldout(judge: Judge, winner: Candidate, settings: SearchSettings) -> dict[str, Any]:
    score: dict[str, Any] = {"heldout_return": None, "heldout_ci": None, "heldout_episodes": settings.heldout_episodes}
    if settings.heldout_episodes:
        seeds = heldout_seeds(settings.seed, settings.heldout_episodes).tolist()
        [result] = judge.roll_out("heldout", [winner], [seeds])
        if result["failure"]:
            _log.warning(f"The policy has no held-out score, because {result['failure']}.")
            return score | {"heldout_failure": result["failure"]}
        score["heldout_return"], score["heldout_ci"] = mean_interval(result["returns"])
    return score


def _contribution(judge: Judge) -> dict[str, int]:
    """What the model's proposals cost, and how many of the run's new bests they were."""
    return {
        "proposals": sum(judge.proposals[role] for role in MODEL_PROPOSERS),
        "episodes": sum(judge.episodes_by_proposer[role] for role in (*MODEL_PROPOSERS, "evidence")),
        "new_bests": sum(judge.wins[role] for role in MODEL_PROPOSERS),
        "all_new_bests": judge.wins.total(),
    }
