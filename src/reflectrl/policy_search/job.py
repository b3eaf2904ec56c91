"""`reflectrl search`: check the task, run the chosen method, and score its policy on held-out seeds."""

from contextlib import ExitStack, closing
from dataclasses import replace
from logging import getLogger
from typing import Any

from reflectrl.base.errors import InputError, RunError, command
from reflectrl.evaluation.fail_safe import with_fail_safe
from reflectrl.evaluation.heldout import check_scenarios, score_search
from reflectrl.evaluation.problem import (
    Problem,
    changes,
    inherit,
    is_same_problem,
    keep,
    prepare,
    problem_key,
    seen_seeds,
    stage_seeds,
    start_run,
)
from reflectrl.evaluation.scorer import Scorer
from reflectrl.evaluation.stress import stress_search
from reflectrl.models.adviser import Adviser, Budget, open_adviser
from reflectrl.models.providers import find_model
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy, PolicyForm
from reflectrl.policies.storage import policy_to_json, save_policy
from reflectrl.policy_search.candidate import START
from reflectrl.policy_search.llm.workload import announce_model
from reflectrl.policy_search.loop import Attribution, Loop
from reflectrl.policy_search.margins import schedule, warnings_about
from reflectrl.policy_search.methods import OwnMethod, find_method
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.objective import Objective
from reflectrl.policy_search.proposer import Context
from reflectrl.policy_search.protections import Protections
from reflectrl.policy_search.settings import NUMERIC_METHODS, VARIANTS, OwnMethodName, SearchSettings, includes_auto
from reflectrl.policy_search.state import SearchState, Seeds, plan
from reflectrl.policy_search.warm_start import EarlierStages, load_start, open_stage
from reflectrl.programs.constants import fits
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.check import clock_warnings, memory_hint, preflight
from reflectrl.rollouts.episodes import Backend
from reflectrl.rollouts.rig import Rig
from reflectrl.runs.run import Run, derive_seed
from reflectrl.runs.stored import StoredRun, update_record
from reflectrl.runs.user_code import is_factory_reference
from reflectrl.tasks.linear.task_file import usual_margins
from reflectrl.tasks.margins import OFF, Margins
from reflectrl.tasks.scenarios import Scenario
from reflectrl.tasks.simulator.making import EnvironmentCreationError
from reflectrl.tasks.simulator.stepping import continuous_commands
from reflectrl.tasks.task import Task


def execute(settings: SearchSettings, run: Run) -> dict[str, Any]:
    """Run or resume a search in its run folder, save the best policy, and return the summary."""
    problem, start, notices = _open_problem(settings, run)
    settings, task, limits, scenarios = problem
    settings, form = _choose_class(settings, task, start)
    margins = _choose_margins(settings, task)
    Coordinates(form, settings.projection)  # raises if the projection cannot be made
    protections = Protections(start, bool(settings.tune_only), StoredRun(run.folder).record.get("users_start", True))
    # Where only numbers may change, `auto` has no use for a model, which it asks only for a program's structure.
    if protections.tune_only_reason and settings.policy == "program" and settings.method == "auto":
        settings = settings.model_copy(update={"model": "none"})
    played = [each for each in scenarios if not each.heldout_only]
    state = SearchState(plan(settings, task, (len(played) or 1) * (1 + len(schedule(margins)))))
    call_cap = {} if settings.method in VARIANTS else {"max_calls": state.plan.calls}
    budget = Budget(settings.model_copy(update=call_cap), run)
    method = OwnMethod(settings) if isinstance(settings.method, OwnMethodName) else find_method(settings)

    with ExitStack() as stack:
        backends = _open_backends(stack, Problem(settings, task, limits, played), form, run)
        check_scenarios(task, scenarios, form, settings)
        stage, entries = open_stage(run, method.revision)
        earlier = EarlierStages.read(entries, task, state, budget)
        seed = derive_seed("stage", settings.seed, stage) if stage else settings.seed
        objective, starts = Objective(worst=settings.robust == "worst"), earlier.starts(protections)
        context = Context(task, form, settings, limits, objective, state, seed, Seeds(seed), run, protections, starts)
        adviser, critic = _open_models(settings, run, budget) if state.plan.calls else (None, None)
        context = replace(context, earlier=earlier.found, unused_calls=earlier.unused_calls, scenarios=list(backends))
        context = replace(context, margins=margins, adviser=adviser, critic=critic)
        attribution = Attribution(context, earlier.new_bests)
        loop = Loop(chosen := method.method(context), context, backends, budget, attribution)

        model, backend = adviser.name if adviser else "none", next(iter(backends.values())).name
        intent = f"{settings.method} on {task.name} with model {model}: {state.plan}."
        run.emit("plan", text="\n".join([intent, *([margins.describe()] if margins else []), *protections.describe()]))
        announce_model(run, settings, task, state.plan)
        run.recall("task", problem_key(problem), lambda: _facts(task, backend))
        if start:
            run.record(START, policy=policy_to_json(start))
        winner, stop_reason = loop.run()
        if winner is None:
            raise InputError(
                f"The search stopped ({stop_reason}) without one working policy. `{command('report', run.folder)}` "
                "shows what failed. Fix that or raise the budget, then start a new run."
            )
        attribution.record(winner)
        first = None if isinstance(settings.task, Rig) else lambda: next(iter(backends.values()))
        policy = with_fail_safe(protections.finished(winner.policy), task, settings.fail_safe, first)
        save_policy(policy, run.folder)
        best = objective.mean(winner)
        run.progress("episodes", state.episodes, state.episodes, iteration=state.iteration, best=best)
        seeds = list(stage_seeds(StoredRun(run.folder), stage))
        scored_start = with_fail_safe(start, task, settings.fail_safe, first) if start and seeds else start
        other = chosen.without_observer(winner)
        short = protections.finished(other.policy) if other else None
        heldout = score_search(run, backends, task, scenarios, limits, policy, scored_start, seeds, settings, short)
        run.record("result", id=winner.id)
        if seeds and settings.policy != "program":
            heldout["warnings"] += _memory_advice(run, next(iter(backends.values())), task)
        margins_summary = loop.margins_summary(winner)
        heldout["warnings"] += [*warnings_about(margins_summary), *notices]
        scorer = Scorer(task, scenarios, limits, settings, backends)
        heldout["stress"] = stress_search(run, scorer, policy, scored_start, seeds, heldout, state.episodes)
        keep(StoredRun(run.folder), problem, start)  # later warnings about changed files refer to this score

    has_model_roles = settings.method in VARIANTS or includes_auto(settings.method)
    return {
        "task": task.name,
        "method": str(settings.method),
        "model": model,
        "seed": settings.seed,
        **heldout,
        "heldout_first_seed": next(iter(seeds), None),
        "search_return": best,
        "policy_class": policy.form.kind,
        "params": policy.params.tolist(),
        "fail_safe": policy.chosen_fail_safe and policy.chosen_fail_safe.to_json(),
        "on_bad_reading": policy.chosen_fail_safe and policy.fail_safe.describe(task.observation, task.action),
        "protections": [each.text for each in protections.found],
        "margins": margins_summary,
        **attribution.summary(winner),
        "stop_reason": stop_reason,
        "iterations": state.iteration,
        "episodes": state.episodes,
        "steps": state.steps,
        **budget.summary(),
        "contribution": attribution.contribution(winner) if adviser and has_model_roles else None,
        "backend": backend,
    }


def _open_problem(settings: SearchSettings, run: Run) -> tuple[Problem[SearchSettings], Policy | None, list[str]]:
    """Return the problem, the start policy, and warnings about them.

    A new run stores its problem, and a resumed run reads the stored one.
    """
    stored = StoredRun(run.folder)
    if "margins" not in stored.settings:  # the run began before there were margins
        settings = settings.model_copy(update={"margins": OFF})
    try:
        problem = prepare(settings, stored) if run.replaying else inherit(prepare(settings))
    except EnvironmentCreationError as error:  # it worked when the run began, so this is an outage and not bad input
        raise RunError(error) if run.replaying else error from None
    if not is_same_problem(stored, problem):
        raise InputError(
            "The task's environment, arguments, step cap, limits or scenarios have changed since this run began. "
            f"Restore them, or begin a new run with --start {run.folder}. Nothing was overwritten."
        )
    settings, task = problem.settings, problem.task
    start = load_start(settings.start, task, run) if settings.start else None
    notices = changes(stored, task) if run.replaying else []
    if not run.replaying:
        keep(stored, problem, start)
        if parent := start_run(settings):
            # Only a user's own lines are protections, not those of a program that a search wrote from nothing.
            users_start = parent.record.get("users_start", any(parent.entries(START)))
            update_record(run.folder, seen_seeds=seen_seeds(parent), users_start=users_start)
    if start and not isinstance(settings.task, Rig):
        notices += clock_warnings(task, start, "The start", settings.episode_timeout)
    for notice in notices:
        getLogger(__name__).warning(notice)
    return problem, start, notices


def _choose_class(settings: SearchSettings, task: Task, start: Policy | None) -> tuple[SearchSettings, PolicyForm]:
    """Return the settings with the class of policy that a start implies, and the form of a policy without memory."""
    kind = settings.policy or (start.form.kind if start else None)
    if settings.tune_only and not (start and start.form.kind == kind):
        raise InputError("--tune-only changes the numbers of a start. Give --start, and leave out --policy.")
    settings = settings.model_copy(update={"policy": kind}) if settings.tune_only else settings
    if settings.max_constants and (kind != "program" or (start and not fits(start.describe(), settings.max_constants))):
        cause = "The start already has more. Raise it" if kind == "program" else "Add --policy program"
        raise InputError(f"--max-constants caps the numbers that a program names. {cause}, or leave it out.")
    if kind == "program" and settings.method in (*VARIANTS, *NUMERIC_METHODS):
        raise InputError(
            f"--method {settings.method} searches numbers, not programs. Leave it out, or give --policy linear."
        )
    if kind == "program":
        return settings.model_copy(update={"policy": kind}), choose_form(task.observation, task.action)
    form = choose_form(task.observation, task.action, kind, (start and start.form.hidden) or settings.hidden)
    if start and start.form != form:
        raise InputError(f"The start is a {start.form.kind} policy, not a {kind} one. Leave out --policy.")
    return settings, form


def _choose_margins(settings: SearchSettings, task: Task) -> Margins | None:
    """Return the margins that were asked for. By default only a program on the user's own simulator has any."""
    is_rig, is_continuous = isinstance(settings.task, Rig), continuous_commands(task.action).any()
    if settings.margins is None:
        # An FMU or a fitted model is made by an id of ours, which is not the one that the user gave.
        is_registered = task.source == task.facts.env and not is_factory_reference(task.facts.env)
        has_margins = settings.policy == "program" and is_continuous and not (is_rig or is_registered)
        return usual_margins(task) if has_margins else None
    margins = Margins.read(settings.margins)
    if margins and is_rig:
        raise InputError("Margins need a simulator whose loop the search can disturb. On a rig, give margins='off'.")
    if margins and not is_continuous:
        raise InputError(f"Margins are for continuous commands, and {task.name} has none. Give --margins off.")
    return margins


def _open_backends(
    stack: ExitStack, problem: Problem[SearchSettings], form: PolicyForm, run: Run
) -> dict[str, Backend]:
    """Open a back end for each scenario that the search plays, and try each before anything is spent."""
    settings, task, _, scenarios = problem
    backends: dict[str, Backend] = {}
    warnings: dict[str, None] = {}
    backend = None
    for scenario in scenarios or [Scenario("")]:
        if isinstance(settings.task, Rig):
            backends[scenario.name] = settings.task.for_scenario(scenario.name)
            continue
        variant, placement = scenario.apply(task), settings.model_dump(include={"workers", "ray", "episode_timeout"})
        try:
            backend = open_backend(variant, **placement, sharing=backend)
            backends[scenario.name] = stack.enter_context(closing(backend))
            warnings |= dict.fromkeys(preflight(backend, variant, form, seconds=settings.max_seconds))
        except InputError as error:
            # It worked when the run began, so for a resumed run this is an outage and not bad input.
            kind = RunError if run.replaying else InputError
            raise kind(f"In the scenario '{scenario.name}': {error}" if scenarios else str(error)) from None
    for warning in warnings:
        getLogger(__name__).warning(warning)
    return backends


def _memory_advice(run: Run, backend: Backend, task: Task) -> list[str]:
    """Return a warning if the task seems to need a policy with memory, which this search did not have."""
    hint = run.recall("advice", None, lambda: {"memory": memory_hint(backend, task)})["memory"]
    if hint:
        getLogger(__name__).warning(hint)
    return [hint] if hint else []


def _open_models(settings: SearchSettings, run: Run, budget: Budget) -> tuple[Adviser | None, Adviser | None]:
    """Return the model that proposes and the model that revises, which is the same unless --critic-model is given."""
    if critic_settings := settings.for_critic():
        find_model(critic_settings)
    searcher = open_adviser(settings, run, budget=budget)
    return searcher, (critic_settings and open_adviser(critic_settings, run, budget=budget)) or searcher


def _facts(task: Task, backend: str) -> dict[str, Any]:
    """Return what the journal records about the task, so that reports need not load it."""
    return {
        "name": task.name,
        "max_steps": task.max_steps,
        "backend": backend,
        **task.facts.model_dump(include={"optimum", "tau_c", "target"}),
        "observation": task.observation.to_json(),
        "action": task.action.to_json(),
    }
