"""The page of one run or controller file, or of several side by side."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, command
from reflectrl.evaluation.entrants import is_controller_file
from reflectrl.jobs import JOBS
from reflectrl.reports.controller_page import controller_sections, pair_sections
from reflectrl.reports.html import Page
from reflectrl.runs.blocks import Block, Fold, Section, Table
from reflectrl.runs.stored import StoredRun


def run_page(run: StoredRun, plant: dict[str, Any]) -> Page:
    if unused := sorted(plant.keys() - ({"task", "python"} if run.job == "search" else set())):
        raise InputError(
            f"A run's page shows the episodes that the run played, so it has no use for '{unused[0]}'. Leave that "
            "out, or give a second policy to compare it with."
        )
    known = run.settings | (run.summary or {})
    facts = {name: str(known[name]) for name in ("method", "model", "seed") if known.get(name) is not None}
    title = Path(str(known.get("task") or known.get("data") or run.folder.resolve())).name
    unfinished = f"This run is unfinished. If it has stopped, go on with: {command('resume', run.folder)}"
    return Page(run.job, title, facts, _sections(run, **plant), "" if run.summary else unfinished)


def controller_page(path: Path, plant: dict[str, Any]) -> Page:
    return Page("controller", path.name, {}, controller_sections(path, **plant))


def comparison_page(paths: Sequence[Path], plant: dict[str, Any]) -> Page:
    """Two policies are played on common seeds. Runs that cannot be are still set side by side."""
    runs = [StoredRun(path) for path in paths if not is_controller_file(path)]
    must_play = bool(plant) or len(runs) < len(paths)
    if len(paths) > 2 and must_play:
        raise InputError("Policies are played against each other in pairs. Give two.")
    paired, warning = [], ""
    if len(paths) == 2 and (must_play or all(run.job == "search" for run in runs)):
        try:
            paired = pair_sections(paths, **plant)
        except InputError as error:
            if must_play:
                raise
            warning = f"The two were not played on common seeds. {error}"
    title = " against ".join(path.resolve().name for path in paths) if paired else f"{len(runs)} runs"
    sections = [*paired, *(_side_by_side(runs) if len(runs) > 1 else ())]
    sections += [Section(str(run.folder), [Fold(one.title, one.blocks) for one in _sections(run)]) for run in runs]
    return Page("comparison", title, {}, sections, warning)


def _side_by_side(runs: Sequence[StoredRun]) -> list[Section]:
    summaries = [run.summary or {"stop_reason": "unfinished"} for run in runs]
    names = {
        name: None for summary in summaries for name, value in summary.items() if isinstance(value, str | int | float)
    }
    heldout_first = sorted(names, key=lambda name: not name.startswith("heldout"))
    rows = [[name.replace("_", " "), *(summary.get(name) for summary in summaries)] for name in heldout_first]
    return [Section("Side by side", [Table(["", *(str(run.folder) for run in runs)], rows)])]


def _record(record: dict[str, Any]) -> list[Block]:
    given = {name: value for name, value in record["settings"].items() if value not in (None, [], {})}
    rows = [[name, value if isinstance(value, str) else json.dumps(value)] for name, value in given.items()]
    return [
        Fold("Settings", [Table(["setting", "value"], rows)]),
        Fold("Library versions", [Table(["library", "version"], list(record.get("versions", {}).items()))]),
    ]


def _sections(run: StoredRun, **plant: Any) -> list[Section]:
    if run.job not in JOBS:
        raise InputError(f"{run.folder} holds a '{run.job}' run, which this release does not know. Upgrade reflectrl.")
    own: list[Section] = JOBS[run.job].sections(run, **plant)
    return [*own, *_spending(run), Section("Record", _record(run.record))]


def _spending(run: StoredRun) -> list[Section]:
    by_role: dict[str, list[float]] = defaultdict(lambda: [0] * 4)
    for entry in run.entries("call"):
        call = entry["data"]
        spent = (1, call["prompt_tokens"], call["completion_tokens"], call.get("cost") or 0)
        for role in (call["role"], "total"):
            by_role[role] = [so_far + more for so_far, more in zip(by_role[role], spent, strict=True)]
    if not by_role:
        return []
    priced = any(run.settings.get(price) is not None for price in ("prompt_price", "completion_price"))
    roles = sorted(by_role, key=lambda role: role == "total")
    rows: list[list[Any]] = [[role, *by_role[role][:3], by_role[role][3] if priced else None] for role in roles]
    caption = "Cost is at the prices given." if priced else "For the cost, give --prompt-price and --completion-price."
    return [
        Section(
            "Tokens and cost", [Table(["role", "calls", "prompt tokens", "completion tokens", "cost"], rows, caption)]
        )
    ]
