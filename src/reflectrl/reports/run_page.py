"""The reports of one run, of a controller file, and of several runs or policies side by side.

A run's page shows the episodes that the run stored. A controller file, and a pair of policies, are played for the page.
`plant` holds the arguments that say on what: the task, limits, scenarios and number of episodes.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, command
from reflectrl.evaluation import wording
from reflectrl.evaluation.commands import SIDES, play_pair
from reflectrl.evaluation.heldout import summarise
from reflectrl.evaluation.loading import is_controller_file, load_policies, seed_range
from reflectrl.evaluation.scorer import IDLE, RESULT
from reflectrl.jobs import JOBS
from reflectrl.policies.kinds import idle_policy
from reflectrl.reports.html import Page
from reflectrl.reports.policy_page import (
    animated_episode,
    episode_details,
    headline,
    policy_text,
    return_spread,
    sensitivity,
    signal_charts,
)
from reflectrl.runs.blocks import Alert, Block, Columns, Figures, Fold, Paragraph, Section, Stack, Table, show
from reflectrl.runs.stored import StoredRun


def run_page(run: StoredRun, plant: dict[str, Any]) -> Page:
    """Return the page of one run of any job, finished or not."""
    if unused := sorted(plant.keys() - ({"task", "python"} if run.job == "search" else set())):
        raise InputError(
            f"A run's page shows the episodes that the run played, so it has no use for '{unused[0]}'. Leave that "
            "out, or give a second policy to compare it with."
        )
    known = run.settings | (run.summary or {})
    facts = {name: str(known[name]) for name in ("method", "model", "seed") if known.get(name) is not None}
    title = Path(str(known.get("task") or known.get("data") or run.folder.resolve())).name
    unfinished = f"This run is unfinished. If it has stopped, go on with: {command('resume', run.folder)}"
    return Page(run.job, title, facts, _run_sections(run, **plant), "" if run.summary else unfinished)


def controller_page(path: Path, plant: dict[str, Any]) -> Page:
    """Play a controller file on the plant, and return its page."""
    return Page("controller", path.name, {}, _controller_sections(path, **plant))


def comparison_page(paths: Sequence[Path], plant: dict[str, Any]) -> Page:
    """Return the page of several runs or controller files.

    Two policies are played on common seeds. Runs that cannot be played so still have their summaries compared.
    """
    runs = [StoredRun(path) for path in paths if not is_controller_file(path)]
    must_play = bool(plant) or len(runs) < len(paths)
    if len(paths) > 2 and must_play:
        raise InputError("Policies are played against each other in pairs. Give two.")
    paired, warning = [], ""
    if len(paths) == 2 and (must_play or all(run.job == "search" for run in runs)):
        try:
            paired = _pair_sections(paths, **plant)
        except InputError as error:
            if must_play:
                raise
            warning = f"The two were not played on common seeds. {error}"
    title = " against ".join(path.resolve().name for path in paths) if paired else f"{len(runs)} runs"
    sections = [*paired, *(_side_by_side(runs) if len(runs) > 1 else ())]
    sections += [Section(str(run.folder), [Fold(one.title, one.blocks) for one in _run_sections(run)]) for run in runs]
    return Page("comparison", title, {}, sections, warning)


def _controller_sections(path: Path, episodes: int = 100, seed: int = 0, **plant: Any) -> list[Section]:
    seeds, loaded = seed_range(seed, episodes), load_policies([path], **plant)
    scorer, [policy] = loaded.scorer, loaded.policies
    idle = idle_policy(scorer.task.observation, scorer.task.action)
    cards = scorer.score({RESULT: policy, IDLE: idle}, seeds, traces=True)
    cards[RESULT].require_score(path)
    summary, shown = summarise(cards, scorer.settings.robust or "mean"), {path.name: cards[RESULT]}
    account = Paragraph(f"On {scorer.task.name}, from the seeds {seed} to {seeds[-1]}.")
    replays = [animated_episode(scorer.first_task, policy, seed), *sensitivity(scorer, policy, seeds)]
    return [
        Section("Result", [*map(Alert, loaded.warnings), *headline(summary, "Mean return"), account]),
        Section("The controller at work", signal_charts(shown)),
        Section("Episodes", episode_details(summary, shown)),
        Section("Policy", [policy_text(policy), *replays]),
    ]


def _pair_sections(paths: Sequence[Path], episodes: int = 100, seed: int = 0, **plant: Any) -> list[Section]:
    """Play two policies on common seeds, and return the verdict, their signals, their returns and their texts."""
    seeds, loaded = seed_range(seed, episodes), load_policies(paths, **plant)
    comparison, cards = play_pair(loaded, seeds, traces=True)
    scores = {side.upper(): comparison[side] for side in SIDES}
    figures = {"A less B": show(comparison["difference"]), "95% interval": wording.ends(comparison["ci"])}
    figures |= {f"{side}: {score['name']}": show(score["return"]) for side, score in scores.items()}
    caption = f"{episodes:,} common seeds on {comparison['task']}. A win is an episode in which A earned more."
    verdict: list[Block] = [*map(Alert, comparison["warnings"]), Figures(figures), Paragraph(comparison["verdict"])]
    verdict.append(Table(*wording.comparison_table(comparison), caption))
    for side, score in scores.items():
        if score["violations"]:
            verdict.append(Paragraph(f"{side} broke a limit in {wording.violations(score['violations'])}."))
        if score["failures"]:
            verdict.append(Paragraph(f"Under {side} the simulator failed in {wording.failures(score['failures'])}."))
    shown = dict(zip(scores, cards, strict=True))
    texts = [Stack(side, [policy_text(policy)]) for side, policy in zip(scores, loaded.policies, strict=True)]
    return [
        Section("Verdict", verdict),
        Section(
            "The controllers at work", [Paragraph("A's episodes, with B's on the same seeds."), *signal_charts(shown)]
        ),
        Section("Episodes", return_spread(shown)),
        Section("Policies", [Columns(texts)]),
    ]


def _side_by_side(runs: Sequence[StoredRun]) -> list[Section]:
    """Return a table of the runs' summaries, with a column for each run."""
    summaries = [run.summary or {"stop_reason": "unfinished"} for run in runs]
    names = {
        name: None for summary in summaries for name, value in summary.items() if isinstance(value, str | int | float)
    }
    heldout_first = sorted(names, key=lambda name: not name.startswith("heldout"))
    rows = [[name.replace("_", " "), *(summary.get(name) for summary in summaries)] for name in heldout_first]
    return [Section("Side by side", [Table(["", *(str(run.folder) for run in runs)], rows)])]


def _settings_and_versions(record: dict[str, Any]) -> list[Block]:
    given = {name: value for name, value in record["settings"].items() if value not in (None, [], {})}
    rows = [[name, value if isinstance(value, str) else json.dumps(value)] for name, value in given.items()]
    return [
        Fold("Settings", [Table(["setting", "value"], rows)]),
        Fold("Library versions", [Table(["library", "version"], list(record.get("versions", {}).items()))]),
    ]


def _run_sections(run: StoredRun, **plant: Any) -> list[Section]:
    """Return the job's own sections, then the spending and the settings, which every job has."""
    if run.job not in JOBS:
        raise InputError(f"{run.folder} holds a '{run.job}' run, which this release does not know. Upgrade reflectrl.")
    own: list[Section] = JOBS[run.job].sections(run, **plant)
    return [*own, *_spending(run), Section("Record", _settings_and_versions(run.record))]


def _spending(run: StoredRun) -> list[Section]:
    """Return a table of the calls, tokens and cost of each role, or nothing if the run made no call."""
    by_role: dict[str, list[float]] = defaultdict(lambda: [0] * 4)
    for entry in run.entries("call"):
        call = entry["data"]
        spent = (int(call.get("counts", 1)), call["prompt_tokens"], call["completion_tokens"], call.get("cost") or 0)
        for role in (call["role"], "total"):
            by_role[role] = [so_far + more for so_far, more in zip(by_role[role], spent, strict=True)]
    if not by_role:
        return []
    given = any(run.settings.get(price) is not None for price in ("prompt_price", "completion_price"))
    priced = given or by_role["total"][3] > 0
    roles = sorted(by_role, key=lambda role: role == "total")
    rows: list[list[Any]] = [[role, *by_role[role][:3], by_role[role][3] if priced else None] for role in roles]
    caption = "Cost is at the prices given." if given else "Cost is in dollars, at list prices."
    caption = caption if priced else "For the cost, give --prompt-price and --completion-price."
    caption = f"{caption} {(run.summary or {}).get('model_failure', '')}".strip()
    return [
        Section(
            "Tokens and cost", [Table(["role", "calls", "prompt tokens", "completion tokens", "cost"], rows, caption)]
        )
    ]
